//! Tactics, and what the board really sees of them.

use std::cell::Cell;
use std::collections::BTreeSet;

use fastrand::Rng;
use ork_conformance::Case;
use ork_driver_api::{Cancelled, Driver, Fault, Host, Residency, Shape};
use ork_npu::{FullK, NpuConfig};
use ork_npu_sim::{Board, Profile};
use ork_tensor::WeightType::{F16, I8, Q4_K, Q8_0};
use ork_tensor::{ElementType, OpKind, Precision, WeightSpec};

use crate::rig::{FourWorkers, KERNELS, Loaded, Rig};

fn one_core(full_k: FullK) -> Rig {
    let config = NpuConfig { full_k, cores: 1.try_into().ok(), ..NpuConfig::default() };
    Rig::on(Board::new(Profile::Rk3588), &config)
}

#[test]
fn the_gate_picks_the_tactic_and_the_bank_split() {
    let rigs = [FullK::Pow2, FullK::Extended, FullK::Off].map(one_core);
    let [pow2, extended, off] = &rigs;
    let cases: &[(_, _, _, _, &[(usize, usize)])] = &[
        (pow2, I8, [128, 2048], "full-k", &[(8, 4)]),
        (pow2, I8, [64, 4096], "full-k", &[(8, 4)]),
        (pow2, I8, [1, 4096], "full-k", &[(1, 11)]),
        (pow2, F16, [128, 1024], "full-k", &[(8, 4)]),
        (pow2, I8, [8, 6144], "k-split", &[(8, 4), (4, 8)]),
        (pow2, I8, [8, 8192], "k-split", &[(8, 4)]),
        (pow2, F16, [8, 2048], "k-split", &[(4, 8)]),
        (pow2, I8, [8, 1536], "k-split", &[(2, 10), (1, 11)]),
        (extended, I8, [192, 1536], "full-k", &[(9, 3)]),
        (extended, I8, [128, 2560], "full-k", &[(5, 7)]),
        (extended, I8, [64, 3584], "full-k", &[(7, 5)]),
        (off, I8, [320, 2048], "k-split", &[(10, 2)]),
    ];
    for &(rig, ty, [m, k], tactic, splits) in cases {
        let weight = Loaded::random(&rig.npu, ty, k, 64).unwrap();
        rig.board.take_bank_splits();
        weight.check(m).unwrap();
        assert_eq!(weight.plan(m).tactic, tactic, "{ty} {m}x{k}");
        assert_eq!(weight.plan(m).passed_over.is_some(), tactic == "k-split");
        assert_eq!(
            rig.board.take_bank_splits(),
            BTreeSet::from_iter(splits.to_vec()),
            "{ty} {m}x{k}"
        );
    }
}

#[test]
fn a_large_integer_product_is_one_submit_as_explained() {
    let rig = Rig::new(Profile::Rk3588);
    let weight = Loaded::random(&rig.npu, I8, 2048, 2048).unwrap();
    let facts = rig.npu.explain(&weight.shape(512), &weight.plan(512));
    let fact = |name: &str| facts[name].parse::<usize>().unwrap();
    assert_eq!([fact("submits"), fact("cores"), fact("host_accumulation_bytes")], [1, 3, 0]);
    assert_eq!([fact("weight_bytes_streamed"), fact("host_bytes")], [4 * (4 << 20), 5 << 20]);

    weight.check(512).unwrap();
    let before = rig.board.counters();
    weight.check(512).unwrap();
    let after = rig.board.counters();
    assert_eq!([after.submits - before.submits, after.tasks - before.tasks], [1, fact("tasks")]);
    assert_eq!(after.weight_bytes - before.weight_bytes, fact("weight_bytes_streamed"));
    assert_eq!(after.core_jobs, before.core_jobs.map(|jobs| jobs + 1));
    assert_eq!(after.creates, before.creates, "a repeated shape allocates nothing");
}

#[test]
fn int8_is_exact_on_thousands_of_shapes() {
    let rng = &mut Rng::with_seed(1);
    for rig in KERNELS.map(Rig::new) {
        let mut size = |bits: u32| {
            let bit = 1usize << rng.u32(..=bits);
            rng.usize(bit..2 * bit)
        };
        for _ in 0..250 {
            let k = size(13);
            let n = size(16 - k.ilog2().max(6));
            let weight = Loaded::random(&rig.npu, I8, k, n).unwrap();
            for _ in 0..4 {
                weight.check(size(20 - (k.max(32) * n.max(32)).ilog2().min(19))).unwrap();
            }
        }
    }
}

#[test]
fn weights_that_are_not_resident_are_converted_for_each_call() {
    for rig in KERNELS.map(Rig::new) {
        let stack = WeightSpec::stacked(Q4_K, 5, 70, 512).unwrap();
        let experts = Shape::new(OpKind::MatmulId, stack, 24, ElementType::F32, Precision::Auto);
        let cases = [
            Case::matmul(I8, [5, 4100, 1700]),
            Case::matmul(Q8_0, [33, 576, 200]),
            Case::matmul(F16, [7, 1100, 90]).at(Precision::High),
            Case { outputs_per_input: 2, ..Case::of(experts) },
        ];
        for case in cases {
            let plan =
                rig.harness().run(Case { residency: Residency::PerCall, ..case }).unwrap().plan;
            assert!(plan.copy.is_none());
            assert!(plan.cost > rig.npu.plan(&case.shape, Residency::Resident).unwrap().cost);
        }
        assert_eq!(rig.fact("weight_buffer_bytes"), "0");
    }
}

#[test]
fn experts_and_weights_that_share_an_input_share_a_submit() {
    let rig = Rig::new(Profile::Rk3588);
    let stack = WeightSpec::stacked(I8, 16, 64, 256).unwrap();
    let experts =
        Case::of(Shape::new(OpKind::MatmulId, stack, 40, ElementType::I8, Precision::High));
    let projections = [192, 96, 96].map(|n| Case::matmul(Q8_0, [1, 576, n]));
    for cases in [&[experts][..], &projections] {
        let before = rig.board.counters().submits;
        rig.harness().run_together(cases).unwrap();
        assert_eq!(rig.board.counters().submits - before, 1);
    }
}

#[test]
fn more_rows_than_are_converted_at_once() {
    for rig in KERNELS.map(Rig::new) {
        Loaded::random(&rig.npu, I8, 20, 5).unwrap().check(8192 + 7).unwrap();
        let stack = WeightSpec::stacked(I8, 3, 2, 8).unwrap();
        let shape = Shape::new(OpKind::MatmulId, stack, 2 * 8200, ElementType::I8, Precision::High);
        rig.harness().run(Case { outputs_per_input: 2, ..Case::of(shape) }).unwrap();
    }
}

#[test]
fn a_long_product_can_be_overtaken_or_cancelled_between_jobs() {
    let config = NpuConfig {
        job_ms: 1.try_into().unwrap(),
        cores: 1.try_into().ok(),
        ..NpuConfig::default()
    };
    for rig in KERNELS.map(|profile| Rig::on(Board::new(profile), &config)) {
        let long = Loaded::random(&rig.npu, I8, 2048, 1024).unwrap();
        let short = Loaded::random(&rig.npu, F16, 64, 32).unwrap();
        let visits = Cell::new(0);
        let overtake = || {
            visits.set(visits.get() + 1);
            short.check(4).map_err(|_| Cancelled)
        };
        long.check_on(520, &Host::new(&FourWorkers, &overtake)).unwrap();
        assert!(visits.get() > 0);

        let cancelled = long.check_on(520, &Host::new(&FourWorkers, &|| Err(Cancelled)));
        assert_eq!((cancelled, rig.board.counters().jobs_in_flight), (Err(Fault::Cancelled), 0));
        long.check(3).unwrap();

        // So narrow that each lot of converted rows is one job.
        let narrow = Loaded::random(&rig.npu, I8, 1, 1).unwrap();
        let (before, host) =
            (rig.board.counters().submits, Host::new(&FourWorkers, &|| Err(Cancelled)));
        assert_eq!(narrow.check_on(4 * 8192, &host), Err(Fault::Cancelled));
        assert!(rig.board.counters().submits - before <= 2);
    }
}

#[test]
fn what_the_npu_cannot_do_is_declined_by_name() {
    let rig = Rig::new(Profile::Rk3588);
    let plan = |op, m, k, n| {
        let weight = WeightSpec::new(F16, n, k).unwrap();
        rig.npu.plan(
            &Shape::new(op, weight, m, ElementType::F32, Precision::High),
            Residency::Resident,
        )
    };
    assert_eq!(plan(OpKind::GetRows, 1, 32, 32).unwrap_err().clause, "operation");
    assert_eq!(plan(OpKind::Matmul, 1, 1 << 20, 32).unwrap_err().clause, "k-too-deep");
    assert_eq!(plan(OpKind::Matmul, 1, 4096, 1 << 24).unwrap_err().clause, "weight-too-large");
    assert_eq!(plan(OpKind::Matmul, 1, 1, 1 << 24).unwrap_err().clause, "copy-too-fragmented");
    assert!(plan(OpKind::Matmul, 1 << 24, 1 << 17, 1 << 10).is_ok());
    assert!(plan(OpKind::Matmul, 1 << 24, 1, 1 << 21).is_ok());
}

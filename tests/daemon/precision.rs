//! Every row of a result keeps its precision, whatever the operands are.

use fastrand::Rng;
use ork_client::WeightType::{F16, F32, Q8_0};
use ork_client::graph::{Arithmetic, DataType, Graph, Operator};
use ork_client::{Backend, BackendState, OpReport, Options, WeightSpec, WeightType};
use ork_cpu::Cpu;
use ork_driver_api::{Driver, Host, Inline, Input, Op, Output, Residency, Shape, Task};
use ork_tensor::Precision::{Auto, High};
use ork_tensor::{ElementType, OpKind, reference, synthetic};

use crate::hard_numbers::{
    Case, known_cases_keep_their_precision, random_cases_keep_their_precision, redone_rows,
    row_limit,
};
use crate::npu::{Rig, on_both_kernels, on_npu};
use crate::support::{Known, backend_status, clause, connect, cpu_daemon, eventually};

const CASES: u64 = 300;

fn redone(report: &OpReport) -> Vec<(Backend, &str, u64)> {
    report.redone.iter().map(|it| (it.backend, &*it.tactic, it.rows)).collect()
}

#[test]
fn the_cpu_keeps_its_precision_on_hard_operands() {
    let daemon = cpu_daemon("");
    known_cases_keep_their_precision(&connect(&daemon), Options::default(), [64, 1024]);
    // With fewer rows, nothing is rotated.
    known_cases_keep_their_precision(&connect(&daemon), Options::default(), [32, 128]);
    random_cases_keep_their_precision(&connect(&daemon), Options::default(), CASES);
}

#[test]
fn the_npu_keeps_its_precision_on_hard_operands_and_is_not_blamed() {
    on_both_kernels(|board| {
        let rig = Rig::favouring(board, "");
        known_cases_keep_their_precision(&rig.client, on_npu(), [64, 1024]);
        // Unnamed, each weight is new to the NPU, which converts it for the one call.
        known_cases_keep_their_precision(&rig.client, Options::default(), [16, 128]);
        random_cases_keep_their_precision(&rig.client, on_npu(), CASES);
        assert_eq!((rig.npu().faults, rig.npu().state), (0, BackendState::Ready));
        rig.finish();
    });
}

#[test]
fn the_random_operands_are_too_hard_for_a_driver_with_no_guard() {
    let cpu = Cpu::new(Some(1));
    let fails = |&seed: &u64| {
        let case = Case::random(&mut Rng::with_seed(seed));
        let (spec, m) = (case.spec, case.x.len() / case.spec.k);
        let shape = Shape::new(OpKind::Matmul, spec, m, ElementType::F32, Auto);
        let (weight, mut y) = (cpu.pack(spec, &case.weight).unwrap(), vec![0.0; m * spec.n]);
        let planned = (shape, cpu.plan(&shape, Residency::Resident).unwrap());
        let op = Op::Matmul { x: Input::dense(&case.x, spec.k) };
        let task = Task::new(planned, op, &weight, None, Output::dense(&mut y, spec.n));
        cpu.run(&mut [task], &Host::uninterrupted(&Inline)).unwrap();
        case.worst_error(&y) > row_limit(Auto, spec.ty)
    };
    assert!((0..CASES).filter(fails).count() > 30);
}

#[test]
fn ordinary_rows_are_computed_once() {
    on_both_kernels(|board| {
        let rig = Rig::plain(board);
        for &ty in WeightType::ALL {
            let known = Known::load(&rig.client, ty, 100, 512, 1);
            let mut x = synthetic::floats(20 * 512, 2);
            (x[0], x[512]) = (f32::NAN, f32::INFINITY);
            x[1024..1536].fill(0.0);
            for backend in [Backend::Cpu, Backend::Npu] {
                for (precision, x) in [(Auto, &x[..]), (High, &x), (High, &x[19 * 512..])] {
                    let options = Options::default().backend(backend).precision(precision);
                    let report = known.weight.matmul_with(x, options).unwrap().report;
                    assert_eq!(redone(&report), [], "{ty} at {precision}: {report:?}");
                }
            }
        }
        for &ty in WeightType::ALL {
            let (known, x) =
                (Known::load(&rig.client, ty, 100, 512, 1), synthetic::floats(64 * 512, 2));
            let report = known
                .weight
                .matmul_with(&x, Options::default().backend(Backend::Cpu))
                .unwrap()
                .report;
            assert_eq!(redone(&report), [], "{ty} in a prompt: {report:?}");
        }
        let zeros = rig.client.load(WeightSpec::new(F16, 64, 64).unwrap(), &[0u16; 4096]).unwrap();
        let y = zeros.matmul_with(&[1f32; 64], Options::default()).unwrap();
        assert_eq!((redone_rows(&y.report), y.values), (0, vec![0.0; 64]));
        rig.finish();
    });
}

#[test]
fn every_type_is_right_in_f64() {
    let daemon = cpu_daemon("");
    let client = connect(&daemon);
    for &ty in WeightType::ALL {
        let k = if ty.block_weights() == 1 { 531 } else { 768 };
        let Known { weight, bytes } = Known::load(&client, ty, 37, k, 1);
        let x = Vec::from_iter(synthetic::floats(35 * k, 2).iter().map(|value| value * 1e-30));
        let y = weight.matmul_with(&x, Options::default()).unwrap();
        let exact = reference::matmul(&x, weight.spec(), &bytes);
        assert!(reference::relative_error(&y.values, &exact) < 2e-7, "{ty}");
        assert_eq!(redone(&y.report), [(Backend::Cpu, "f64", 35)]);
    }
}

/// Rows 1, 3 and 4 have an outlier of 10⁴, and row 6 one that spoils even 24 bits.
fn some_hard_rows() -> Case {
    let mut case = Case::outlier(Q8_0, [8, 64], 1e12);
    for (row, size) in [1.0, 1e4, 1.0, 1e4, 1e4, 1.0, 1e9, 1.0].into_iter().enumerate() {
        case.x[1024 * row + 7] = size;
    }
    case
}

#[test]
fn only_the_rows_that_miss_are_redone_and_the_report_and_the_profile_count_them() {
    let daemon = cpu_daemon("");
    let (client, case) = (connect(&daemon), some_hard_rows());
    let (y, report) = case.multiply(&client, Options::default());
    assert_eq!(redone(&report), [(Backend::Cpu, "q24-gemm", 3), (Backend::Cpu, "f64", 1)]);
    assert!(case.errors(&y).iter().all(|&error| error < 0.02));
    let [counts] = &backend_status(&client, Backend::Cpu).tactics[..] else { panic!() };
    assert_eq!(
        (&*counts.tactic, counts.calls, counts.rows, counts.redone_rows),
        ("q8-gemm", 1, 8, 4)
    );
}

#[test]
fn a_named_npu_redoes_the_rows_that_it_can() {
    on_both_kernels(|board| {
        let (rig, case) = (Rig::favouring(board, ""), Case::offset(F16, [4, 256], 20.0));
        let (_, named) = case.multiply(&rig.client, on_npu());
        assert_eq!(
            (named.backend, &redone(&named)[..]),
            (Backend::Npu, &[(Backend::Npu, "full-k", 4)][..])
        );
        let (_, named) = case.multiply(&rig.client, on_npu().precision(High));
        assert_eq!(redone(&named), [(Backend::Cpu, "f32-gemm", 4)]);
        let (_, unnamed) = case.multiply(&rig.client, Options::default());
        assert_eq!(unnamed.backend, Backend::Npu);
        assert_eq!(redone(&unnamed), [(Backend::Cpu, "f32-gemm", 4)]);
        rig.finish();
    });
}

#[test]
fn a_weight_that_keeps_missing_starts_more_precisely_in_that_session_alone() {
    let daemon = cpu_daemon("");
    let case = Case::outlier(Q8_0, [16, 64], 1e5);
    let weights = [(); 2].map(|()| connect(&daemon).load(case.spec, &case.weight).unwrap());
    let options = Options::default().report_declines();
    let run = |session: usize| weights[session].matmul_with(&case.x, options).unwrap().report;
    let reports = [0, 0, 0, 1].map(run);
    let ran = reports.each_ref().map(|report| (&*report.tactic, redone_rows(report)));
    assert_eq!(ran, [("q8-gemm", 16), ("q8-gemm", 16), ("q24-gemm", 0), ("q8-gemm", 16)]);
    assert_eq!(clause(&reports[2], Backend::Cpu), "rows-keep-missing");
}

#[test]
fn a_weight_that_the_npu_keeps_missing_moves_to_the_cpu_unless_the_npu_is_named() {
    on_both_kernels(|board| {
        let (rig, case) = (Rig::favouring(board, ""), Case::offset(F32, [16, 64], 300.0));
        eventually("the NPU is ready", || rig.npu().state == BackendState::Ready);
        let weight = rig.client.load(case.spec, &case.weight).unwrap();
        let run = |options: Options| {
            weight.matmul_with(&case.x, options.report_declines()).unwrap().report
        };
        let reports =
            [Options::default(), Options::default(), Options::default(), on_npu()].map(run);
        let backends = reports.each_ref().map(|report| report.backend);
        assert_eq!(backends, [Backend::Npu, Backend::Npu, Backend::Cpu, Backend::Npu]);
        assert_eq!(clause(&reports[2], Backend::Npu), "rows-keep-missing");
        drop(weight);
        rig.finish();
    });
}

#[test]
fn the_rows_of_experts_are_judged_by_their_own_expert() {
    on_both_kernels(|board| {
        let (rig, hard) = (Rig::plain(board), Case::outlier(Q8_0, [3, 64], 1e5));
        let spec = WeightSpec::stacked(Q8_0, 2, 64, 1024).unwrap();
        let bytes = [synthetic::weight(hard.spec, 1), hard.weight.clone()].concat();
        let (weight, ids) = (rig.client.load(spec, &bytes).unwrap(), [0, 1, -1, 1, 0, 0]);
        let exact = reference::matmul_id(&hard.x, &ids, 2, spec, &bytes);
        for backend in [Backend::Cpu, Backend::Npu] {
            let y =
                weight.matmul_id(&hard.x, &ids, 2, Options::default().backend(backend)).unwrap();
            assert_eq!(redone_rows(&y.report), 2, "{:?}", y.report);
            for (y, exact) in y.values.chunks(64).zip(exact.chunks(64)) {
                assert!(reference::relative_error(y, exact) < 0.05);
            }
        }
        drop(weight);
        rig.finish();
    });
}

#[test]
fn rows_that_were_never_stored_are_computed_again_without_repeating_an_update() {
    let daemon = cpu_daemon("");
    let (client, case) = (connect(&daemon), some_hard_rows());
    let weight = client.load(case.spec, &case.weight).unwrap();
    for is_in_place in [false, true] {
        let [mut input, mut output] =
            [8 * 4096, 8 * 256].map(|bytes| client.region(bytes).unwrap());
        let halves = Vec::from_iter(case.x.iter().map(|value| value / 2.0));
        input.as_mut_slice().copy_from_slice(&halves);
        let (mut graph, x) = (Graph::default(), input.view(DataType::F32, 0, &[1024, 8]));
        let sum = match is_in_place {
            true => graph.add(Operator::Arithmetic(Arithmetic::Add), &[x, x], x),
            false => graph.compute(Operator::Arithmetic(Arithmetic::Add), &[x, x], &[1024, 8]),
        };
        let product = Operator::Matmul(weight.product(Options::default()));
        graph.add(product, &[sum], output.view(DataType::F32, 0, &[64, 8]));
        let report = client.prepare(&graph).unwrap().run(&[&input, &output]).unwrap();
        assert_eq!((report.fused, report.backends[0].redone_rows), (usize::from(!is_in_place), 4));
        assert!(case.errors(output.as_mut_slice()).iter().all(|&error| error < 0.02));
        assert_eq!(input.as_mut_slice::<f32>(), if is_in_place { &case.x } else { &halves });
    }
}

#[test]
fn which_rows_are_redone_does_not_depend_on_the_threads() {
    let mut x = synthetic::floats(200 * 1024, 1);
    x.iter_mut().enumerate().for_each(|(index, value)| *value += (index / 1024) as f32 / 32.0);
    let case = Case { x, ..Case::offset(Q8_0, [1, 2100], 0.0) };
    let [one, three] = [1, 3].map(|threads| {
        case.multiply(
            &connect(&cpu_daemon(&format!("cpu.threads = {threads}"))),
            Options::default(),
        )
    });
    assert!((20..190).contains(&redone_rows(&one.1)), "{:?}", one.1);
    assert!(one == three);
}

//! One wrong result is a fault, and no client's numbers are.

use fastrand::Rng;
use half::f16;
use ork_driver_api::{Driver, Fault, Input, Output, PlainWeight};
use ork_npu_sim::Injection;
use ork_tensor::WeightType::{self, F16, F32, I8, Q8_0};
use ork_tensor::{Precision, WeightSpec};

use crate::rig::{KERNELS, Loaded, Rig, host};

#[test]
fn one_wrong_element_anywhere_in_a_job_is_caught() {
    let cases = [
        (F16, [1, 32, 16]),
        (F16, [67, 576, 1500]),
        (F16, [3, 1024, 8192]),
        (F16, [9, 4304, 200]),
        (I8, [33, 1100, 300]),
        (Q8_0, [5, 576, 100]),
    ];
    for profile in KERNELS {
        let rig = Rig::new(profile);
        for (seed, (ty, [m, k, n])) in (0..).zip(cases.repeat(2)) {
            let weight = Loaded::random(&rig.npu, ty, k, n).unwrap();
            rig.board.inject(Injection::WrongElement { seed });
            let (x, mut y) = (ork_tensor::synthetic::floats(m * k, seed), vec![0f32; m * n]);
            let result = match ty {
                I8 => weight.check(m),
                _ => weight.run(Input::dense(&x, k), Output::dense(&mut y, n), &host()),
            };
            let is_caught = matches!(&result, Err(Fault::Device(why)) if why.contains("success"));
            assert!(is_caught, "{ty} {m}x{k}x{n} on {profile}: {result:?}");
        }
        assert_eq!(rig.npu.self_test(false, &host()).failure, None);
    }
}

/// Rows whose sums are hard on floating point, each in its own way.
fn awkward_rows(rng: &mut Rng, rows: usize, k: usize) -> Vec<f32> {
    let mut values = Vec::new();
    let shared = rng.bool().then(|| (rng.u8(..10), rng.u64(..)));
    for _ in 0..rows {
        let (kind, seed) = shared.unwrap_or_else(|| (rng.u8(..10), rng.u64(..)));
        let rng = &mut Rng::with_seed(seed);
        let size = rng.choice([1.0, 1.0, 1.0, 1e-4, 6e4, 1e-38, 1e37]).unwrap();
        let value = |index: usize| match kind {
            0 => 1.0009766,
            1 => [1.0, -1.0][index % 2] + rng.f32() * 1e-3,
            2 => [1.0, -1.0][2 * index / k] * (1.0 + rng.f32()),
            3 => [1.0, 2.44e-4][usize::from(index >= 32)],
            4 => (rng.f32() - 0.5) * 2f32.powi(-rng.i32(0..40)),
            5 => 300.0 + rng.f32(),
            6 if index == k / 2 => rng.choice([f32::NAN, f32::INFINITY, f32::MIN]).unwrap(),
            7 => 0.0,
            // Once scaled into fp16, all but the first are subnormal.
            8 => [1.0, 3e-7][usize::from(index > 0)],
            _ => rng.f32() - 0.5,
        };
        values.extend((0..k).map(value).map(|value| value * size));
    }
    values
}

#[test]
fn no_numbers_cause_a_false_fault() {
    let rng = &mut Rng::with_seed(11);
    for rig in KERNELS.map(Rig::new) {
        for round in 0..140 {
            if round == 70 {
                rig.board.inject(Injection::FlushSubnormals);
            }
            let k = rng.choice([1, 33, 256, 1024, 1500, 9000]).unwrap();
            let (m, n) = (rng.usize(1..40), rng.usize(1..(400_000 / k).min(3000)));
            let (ty, w): (WeightType, _) =
                (rng.choice([F16, F32]).unwrap(), awkward_rows(rng, n, k));
            let bytes = match ty {
                F16 => w.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
                _ => bytemuck::cast_slice(&w).to_vec(),
            };
            let spec = WeightSpec::new(ty, n, k).unwrap();
            let weight =
                Loaded::new(&rig.npu, PlainWeight { spec, bytes }, Precision::High).unwrap();
            let (x, mut y) = (awkward_rows(rng, m, k), vec![0f32; m * n]);
            assert_eq!(weight.run(Input::dense(&x, k), Output::dense(&mut y, n), &host()), Ok(()));
        }
        assert_ne!(rig.fact("doubtful_fp16_rows"), "0", "the numbers were not hard enough");
    }
}

#[test]
fn ordinary_products_are_not_computed_again() {
    for rig in KERNELS.map(Rig::new) {
        for [m, k, n] in [[200, 576, 1536], [16, 1024, 8192], [40, 14336, 64]] {
            Loaded::random(&rig.npu, F16, k, n).unwrap().check(m).unwrap();
        }
        assert_eq!(rig.fact("doubtful_fp16_rows"), "0");
    }
}

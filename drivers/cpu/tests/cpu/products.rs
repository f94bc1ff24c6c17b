//! What the shared suite leaves open: threads, slices, chunks and exact decoding.

use std::cell::Cell;

use ork_conformance::Case;
use ork_cpu::{Cpu, PackedWeight};
use ork_driver_api::{
    Cancelled, Driver, Fault, Host, Input, Op, Output, Residency, Shape, Task, WeightSource,
};
use ork_tensor::{ElementType, OpKind, Precision, WeightSpec, WeightType, reference, synthetic};

use crate::conformance::harness;
use crate::kernel_sets;

fn try_matmul(
    cpu: &Cpu,
    host: &Host,
    x: &[f32],
    weight: &PackedWeight,
    precision: Precision,
) -> Result<Vec<f32>, Fault> {
    let spec = weight.spec();
    let shape = Shape::new(OpKind::Matmul, spec, x.len() / spec.k, ElementType::F32, precision);
    let plan = cpu.plan(&shape, Residency::Resident).unwrap();
    let mut values = vec![f32::NAN; shape.m * spec.n];
    let (op, y) = (Op::Matmul { x: Input::dense(x, spec.k) }, Output::dense(&mut values, spec.n));
    cpu.run(&mut [Task::new((shape, plan), op, weight, None, y)], host)?;
    Ok(values)
}

pub fn matmul(cpu: &Cpu, x: &[f32], weight: &PackedWeight, precision: Precision) -> Vec<f32> {
    try_matmul(cpu, &Host::uninterrupted(cpu.workers()), x, weight, precision).unwrap()
}

fn random_weight(cpu: &Cpu, ty: WeightType, n: usize, k: usize) -> PackedWeight {
    let spec = WeightSpec::new(ty, n, k).unwrap();
    cpu.pack(spec, &synthetic::weight(spec, 1)).unwrap()
}

#[test]
fn the_self_test_passes_on_every_set() {
    for set in kernel_sets() {
        let cpu = Cpu::with_kernels(Some(2), set).unwrap();
        assert_eq!(cpu.self_test(false, &Host::uninterrupted(cpu.workers())).failure, None);
    }
}

#[test]
fn threads_and_blocking_change_no_bit() {
    let (packer, runner) = (Cpu::new(Some(1)), Cpu::new(None));
    // Calibration changes how products are cut into jobs.
    runner.self_test(false, &Host::uninterrupted(runner.workers()));
    for ty in [WeightType::F32, WeightType::Q4_K] {
        let weight = random_weight(&packer, ty, 150, 2304);
        for m in [1, 5, 41, 260] {
            let x = synthetic::floats(m * 2304, 1);
            let alone = matmul(&packer, &x, &weight, Precision::Auto);
            for threads in [2, 7] {
                runner.set_threads(Some(threads));
                assert!(matmul(&runner, &x, &weight, Precision::Auto) == alone, "{ty}, {m} rows");
            }
        }
    }
}

#[test]
fn long_work_stops_at_a_checkpoint_that_may_itself_multiply() {
    let cpu = Cpu::new(Some(1));
    let weight = random_weight(&cpu, WeightType::Q8_0, 2048, 512);
    let (x, calls) = (synthetic::floats(2048 * 512, 1), Cell::new(0));
    let checkpoint = || {
        assert!(matmul(&cpu, &x[..512], &weight, Precision::Auto).iter().all(|y| y.is_finite()));
        calls.set(calls.get() + 1);
        Err(Cancelled)
    };
    let host = Host::new(cpu.workers(), &checkpoint);
    assert_eq!(try_matmul(&cpu, &host, &x, &weight, Precision::Auto), Err(Fault::Cancelled));
    assert_eq!(calls.get(), 1);
}

#[test]
fn x_too_large_to_convert_at_once_goes_in_chunks() {
    let cpu = Cpu::new(Some(2));
    for (op, experts, outputs_per_input) in [(OpKind::Matmul, 1, 1), (OpKind::MatmulId, 3, 2)] {
        let spec = WeightSpec::stacked(WeightType::F32, experts, 3, 40_000).unwrap();
        let shape = Shape::new(op, spec, 30 * outputs_per_input, ElementType::F32, Precision::High);
        harness(&cpu).run(Case { outputs_per_input, ..Case::of(shape) }).unwrap();
    }
}

#[test]
fn every_ternary_byte_is_decoded_in_every_position() {
    let spec = WeightSpec::new(WeightType::PTQ1_0, 256, 128).unwrap();
    let block = |byte: u8| [[byte; 26].as_slice(), &half::f16::ONE.to_le_bytes()].concat();
    let blocks: Vec<u8> = (0..=255).flat_map(block).collect();
    let decoded = spec.ty.decode_to_vec(&blocks);
    for set in kernel_sets() {
        let cpu = Cpu::with_kernels(Some(1), set).unwrap();
        let weight = cpu.pack(spec, &blocks).unwrap();
        for e in 0..128 {
            let x: Vec<f32> = (0..128).map(|i| f32::from(i == e)).collect();
            let expected: Vec<f32> = decoded.iter().skip(e).step_by(128).copied().collect();
            assert_eq!(matmul(&cpu, &x, &weight, Precision::High), expected, "{set}, element {e}");
            let mut rounded = matmul(&cpu, &x, &weight, Precision::Auto);
            rounded.iter_mut().for_each(|y| *y = (*y * 1e5).round() / 1e5);
            assert_eq!(rounded, expected, "{set}, element {e}");
        }
    }
}

/// Activations that quantise without loss leave the decoders no tolerance to hide in.
#[test]
fn every_decoder_is_exact() {
    let mut x: Vec<f32> =
        synthetic::integers(17 * 512, 1).iter().map(|&x| x.max(-127).into()).collect();
    x.iter_mut().step_by(32).for_each(|x| *x = 127.0);
    for set in kernel_sets() {
        let cpu = Cpu::with_kernels(Some(1), set).unwrap();
        for &ty in WeightType::ALL {
            let spec = WeightSpec::new(ty, 21, 512).unwrap();
            let blocks = synthetic::weight(spec, 1);
            let weight = cpu.pack(spec, &blocks).unwrap();
            // From 16 rows on, float weights are quantised.
            let most = if ty.block_weights() == 1 && ty != WeightType::I8 { 15 } else { 17 };
            for x in [&x[..512], &x[..1024], &x[..most * 512]] {
                let y = matmul(&cpu, x, &weight, Precision::Auto);
                let error = reference::relative_error(&y, &reference::matmul(x, spec, &blocks));
                assert!(error < 2e-6, "{set}, {ty}: {error}");
            }
        }
    }
}

/// Sets without a dot product add several products in 16 bits, as many as a type's codes allow.
#[test]
fn the_largest_codes_overflow_nothing() {
    let x = Vec::from_iter((0..17 * 256).map(|at| if at / 256 % 2 == 0 { 1.0 } else { -1.0 }));
    for set in kernel_sets() {
        let cpu = Cpu::with_kernels(Some(1), set).unwrap();
        for &ty in WeightType::ALL.iter().filter(|ty| ty.block_weights() > 1) {
            // Each row is one byte over and over. Rows whose scales are not finite are left out.
            let spec = WeightSpec::new(ty, 256, 256).unwrap();
            let blocks = Vec::from_iter((0..=255).flat_map(|byte| vec![byte; spec.row_bytes()]));
            let (weight, decoded) = (cpu.pack(spec, &blocks).unwrap(), ty.decode_to_vec(&blocks));
            for x in [&x[..256], &x[..512], &x] {
                let y = matmul(&cpu, x, &weight, Precision::Auto);
                for (at, found) in y.into_iter().enumerate() {
                    let row = &decoded[at % 256 * 256..][..256];
                    let (sum, size) =
                        (row.iter().sum::<f32>(), row.iter().map(|w| w.abs()).sum::<f32>());
                    let error = (found - x[at / 256 * 256] * sum).abs();
                    assert!(
                        error <= 1e-3 * size || !(1e-30..1e30).contains(&size),
                        "{set}, {ty}, output {at}"
                    );
                }
            }
        }
    }
}

/// Rounding errors beside a huge activation stand out when the weights ignore it.
#[test]
fn high_precision_holds_beside_an_outlier_whose_weights_are_zero() {
    let (cpu, spec) = (Cpu::new(Some(1)), WeightSpec::new(WeightType::Q8_0, 40, 64).unwrap());
    let mut blocks = synthetic::weight(spec, 1);
    blocks.chunks_mut(spec.row_bytes()).for_each(|row| row[2] = 0);
    let weight = cpu.pack(spec, &blocks).unwrap();
    for (m, outlier) in [(1, 30.0), (1, 1e3), (9, 1e3), (1, 1e7), (9, 1e7)] {
        let mut x = synthetic::floats(m * 64, 1);
        x[(m - 1) * 64] = outlier;
        let y = matmul(&cpu, &x, &weight, Precision::High);
        let error = reference::relative_error(&y, &reference::matmul(&x, spec, &blocks));
        assert!(error < Precision::High.tolerance(), "{m} rows, outlier {outlier}: {error}");
    }
}

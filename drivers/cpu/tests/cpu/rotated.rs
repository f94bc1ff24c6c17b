//! Prompts, whose operands are rotated where the CPU has a dot product instruction.

use ork_conformance::Activations::{Outlier, Poisoned, UnevenRows};
use ork_conformance::Case;
use ork_cpu::{Cpu, PANEL, SPAN};
use ork_tensor::WeightType::{BF16, F16, Q2_K, Q4_0, Q4_K, Q6_K, Q8_0};
use ork_tensor::{Precision, WeightSpec, WeightType, reference, synthetic};

use crate::conformance::harness;
use crate::products::matmul;
use crate::{has_dot, kernel_sets};

fn on_every_set_that_rotates(test: impl Fn(&Cpu)) {
    for set in kernel_sets().into_iter().filter(|&set| has_dot(set)) {
        eprintln!("{set} kernels");
        test(&Cpu::with_kernels(Some(2), set).unwrap());
    }
}

fn run(cpu: &Cpu, case: Case) {
    assert_eq!(harness(cpu).run(case).unwrap().plan.tactic, "r8-gemm");
}

#[test]
fn every_type_is_within_about_one_per_cent() {
    on_every_set_that_rotates(|cpu| {
        for &ty in WeightType::ALL.iter().filter(|&&ty| ty != WeightType::F32) {
            let spec = WeightSpec::new(ty, 19, 2304).unwrap();
            let (blocks, x) = (synthetic::weight(spec, 1), synthetic::floats(67 * 2304, 1));
            let y = matmul(cpu, &x, &cpu.pack(spec, &blocks).unwrap(), Precision::Auto);
            let error = reference::relative_error(&y, &reference::matmul(&x, spec, &blocks));
            assert!((0.005..0.015).contains(&error), "{ty}: {error}");
        }
    });
}

#[test]
fn an_offset_costs_little_more_than_it_does_without_rotation() {
    on_every_set_that_rotates(|cpu| {
        let spec = WeightSpec::new(Q8_0, 40, 512).unwrap();
        let (blocks, mut x) = (synthetic::weight(spec, 1), synthetic::floats(64 * 512, 1));
        x.iter_mut().for_each(|x| *x += 20.0);
        let y = matmul(cpu, &x, &cpu.pack(spec, &blocks).unwrap(), Precision::Auto);
        let error = reference::relative_error(&y, &reference::matmul(&x, spec, &blocks));
        assert!(error < 0.01, "{error}");
    });
}

#[test]
fn awkward_sizes_and_values() {
    on_every_set_that_rotates(|cpu| {
        for (m, k, n) in [(64, 1, 70), (65, 33, 1), (66, 255, 97), (68, 288, 17), (69, 2080, 130)] {
            run(cpu, Case::matmul(F16, [m, k, n]));
        }
        for ty in [BF16, Q8_0, Q4_K] {
            for values in [Outlier(1000.0), UnevenRows, Poisoned(f32::NAN), Poisoned(f32::INFINITY)]
            {
                run(cpu, Case::matmul(ty, [64, 512, 40]).on(values));
            }
        }
    });
}

#[test]
fn a_scale_that_is_not_finite_spoils_its_own_column_alone() {
    on_every_set_that_rotates(|cpu| {
        let spec = WeightSpec::new(Q8_0, 20, 512).unwrap();
        let mut blocks = synthetic::weight(spec, 1);
        for (column, scale) in [(3, half::f16::NAN), (17, half::f16::NEG_INFINITY)] {
            blocks[column * spec.row_bytes() + 34..][..2].copy_from_slice(&scale.to_le_bytes());
        }
        let weight = cpu.pack(spec, &blocks).unwrap();
        let y = matmul(cpu, &synthetic::floats(64 * 512, 1), &weight, Precision::Auto);
        assert!(y.iter().enumerate().all(|(at, y)| y.is_finite() != [3, 17].contains(&(at % 20))));
    });
}

/// The transform of a row with a single 1 needs no rounding, so its product is the staged weights.
#[test]
fn the_weights_errors_are_what_the_driver_tells_the_guard() {
    let identity = Vec::from_iter((0..SPAN * SPAN).map(|at| f32::from(at / SPAN == at % SPAN)));
    on_every_set_that_rotates(|cpu| {
        let spec = |ty| WeightSpec::new(ty, PANEL, SPAN).unwrap();
        let mut cases =
            [Q8_0, Q4_0, Q2_K, Q4_K, Q6_K].map(|ty| (ty, synthetic::weight(spec(ty), 1))).to_vec();
        // Steps follow the scales too, which here promise far larger weights than there are.
        let mut misleading = cases[0].1.clone();
        for row in misleading.chunks_mut(spec(Q8_0).row_bytes()) {
            let scale = half::f16::from_le_bytes([row[0], row[1]]) * half::f16::from_f32(30.0);
            row[..2].copy_from_slice(&scale.to_le_bytes());
            row[2..34].fill(0);
        }
        cases.push((Q8_0, misleading));
        for (ty, blocks) in cases {
            let (weight, exact) = (cpu.pack(spec(ty), &blocks).unwrap(), ty.decode_to_vec(&blocks));
            let staged = matmul(cpu, &identity, &weight, Precision::Auto);
            let mut widened = bytemuck::Zeroable::zeroed();
            let told = cpu.widen(&weight, [0; 3], &mut widened);
            cpu.to_rotation_errors(&weight, [0; 3], told);
            let found = (0..SPAN * PANEL)
                .map(|at| f64::from(exact[at % PANEL * SPAN + at / PANEL] - staged[at]));
            let error = reference::relative_error(
                bytemuck::cast_slice::<_, f32>(told),
                &Vec::from_iter(found),
            );
            assert!(error < 1e-3, "{ty}: {error}");
        }
    });
}

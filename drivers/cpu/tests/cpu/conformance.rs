//! The suite that all drivers share, on every kernel set that this machine has.

use ork_conformance::{Case, Harness};
use ork_cpu::{Cpu, KernelSet};
use ork_tensor::{Precision, WeightType};

use crate::{has_dot, kernel_sets};

pub fn harness(cpu: &Cpu) -> Harness<'_> {
    Harness::new(cpu, cpu.workers())
        .with_master(|plain| Box::new(cpu.pack(plain.spec, &plain.bytes).unwrap()))
}

fn on_every_set(test: impl Fn(KernelSet, Harness)) {
    for set in kernel_sets() {
        eprintln!("{set} kernels");
        let cpu = Cpu::with_kernels(Some(2), set).unwrap();
        test(set, harness(&cpu));
    }
}

#[test]
fn every_claim() {
    on_every_set(|_, harness| assert_eq!(harness.every_claim().cases, 864));
}

#[test]
fn awkward_sizes() {
    on_every_set(|_, harness| assert_eq!(harness.awkward_sizes().cases, 117));
}

#[test]
fn awkward_values() {
    on_every_set(|_, harness| assert_eq!(harness.awkward_values().cases, 82));
}

#[test]
fn batches() {
    on_every_set(|_, harness| assert_eq!(harness.batches().cases, 27));
}

#[test]
fn every_type_over_several_blocks_of_depth() {
    on_every_set(|_, harness| {
        for &ty in WeightType::ALL {
            for m in [1, 2, 3, 5, 9, 19, 35] {
                harness.run(Case::matmul(ty, [m, 2304, 19])).unwrap();
            }
        }
    });
}

#[test]
fn each_shape_takes_its_tactic() {
    use Precision::{Auto, High};
    use WeightType::{F16, F32, I8, PTQ1_0, Q4_K};
    on_every_set(|set, harness| {
        let has_dot = has_dot(set);
        for (ty, m, precision, tactic) in [
            (I8, 1, Auto, "i8-gemv"),
            (I8, 9, Auto, "i8-gemm"),
            (F32, 20, Auto, "f32-gemm"),
            (F16, 1, Auto, "f32-gemv"),
            (F16, 20, High, "f32-gemm"),
            (F16, 20, Auto, "q8-gemm"),
            (Q4_K, 1, Auto, "q8-gemv"),
            (Q4_K, 9, Auto, "q8-gemm"),
            (Q4_K, 63, Auto, "q8-gemm"),
            (Q4_K, 64, Auto, if has_dot { "r8-gemm" } else { "q8-gemm" }),
            (F16, 64, Auto, if has_dot { "r8-gemm" } else { "q8-gemm" }),
            (Q4_K, 64, High, "q24-gemm"),
            (Q4_K, 1, High, "q24-gemv"),
            (Q4_K, 9, High, "q24-gemm"),
            (PTQ1_0, 1, Auto, "q8-gemv"),
            (PTQ1_0, 1, High, "ternary-gemv"),
        ] {
            let outcome = harness.run(Case::matmul(ty, [m, 256, 20]).at(precision)).unwrap();
            assert_eq!(outcome.plan.tactic, tactic);
            assert!(precision == Auto || outcome.error < 1e-4, "{ty}: {}", outcome.error);
        }
    });
}

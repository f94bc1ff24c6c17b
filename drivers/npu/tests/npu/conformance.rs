//! The suite that all drivers share, on both kernels.

use crate::rig::{KERNELS, Rig};

#[test]
fn every_claim_holds() {
    for rig in KERNELS.map(Rig::new) {
        assert_eq!(rig.harness().every_claim().cases, 594);
    }
}

#[test]
fn awkward_sizes() {
    for rig in KERNELS.map(Rig::new) {
        assert_eq!(rig.harness().awkward_sizes().cases, 117);
    }
}

#[test]
fn awkward_values() {
    for rig in KERNELS.map(Rig::new) {
        assert_eq!(rig.harness().awkward_values().cases, 82);
    }
}

#[test]
fn batches() {
    for rig in KERNELS.map(Rig::new) {
        assert_eq!(rig.harness().batches().cases, 27);
    }
}

#[test]
fn a_healthy_board_unlocks_every_mode() {
    for (rig, dma_buf) in KERNELS.map(Rig::new).iter().zip(["on", "off"]) {
        assert!(rig.report.steps.iter().all(|step| step.outcome != "failed"));
        for format in ["int8", "fp16"] {
            assert_eq!(rig.fact(format), format!("cores 3, chains on, dma-buf {dma_buf}"));
        }
    }
}

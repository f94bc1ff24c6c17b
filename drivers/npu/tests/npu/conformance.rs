//! The suite that all drivers share, on both kernels.

use crate::rig::{KERNELS, Rig};

#[test]
fn every_claim_holds() {
    for rig in KERNELS.map(Rig::new) {
        assert_eq!(rig.harness().every_claim().cases, 802);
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

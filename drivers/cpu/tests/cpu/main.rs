//! The CPU driver, through its public interface.

mod conformance;
mod packing;
mod pool;
mod products;
mod rotated;

use ork_cpu::KernelSet;

/// Every set that this machine has. Emulation is slow, so there ORK_KERNELS names the one to test,
/// which must be the one that the driver would choose.
fn kernel_sets() -> Vec<KernelSet> {
    let mut sets = KernelSet::available();
    if let Ok(expected) = std::env::var("ORK_KERNELS") {
        sets.truncate(1);
        assert_eq!(sets[0].to_string(), expected);
    }
    sets
}

fn has_dot(set: KernelSet) -> bool {
    matches!(set, KernelSet::Avx512 | KernelSet::AvxVnni | KernelSet::NeonDotprod)
}

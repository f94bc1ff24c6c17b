//! The combinations of SoC and kernel that can be simulated.

use strum::VariantNames;

/// A SoC and its kernel. It parses from, and displays as, the name that `--simulate` takes.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
    strum::VariantNames,
)]
#[strum(parse_err_ty = UnknownProfile, parse_err_fn = UnknownProfile::new)]
#[non_exhaustive]
pub enum Profile {
    /// An RK3588 on the vendor's `rknpu` 0.9.8, at `renderD129`.
    #[strum(serialize = "rk3588")]
    Rk3588,
    /// An RK3588 on `rocket` in Linux 6.18.
    #[strum(serialize = "rk3588-rocket")]
    Rk3588Rocket,
    /// An RK3588 on `rocket` in Linux 7.3.
    #[strum(serialize = "rk3588-rocket-7.3")]
    Rk3588Rocket73,
    /// An RK3588 on `rknpu` 0.9.8 in Linux 6.12, where a reset leaves the NPU's MMU off.
    #[strum(serialize = "rk3588-rknpu-linux-6.12")]
    Rk3588RknpuLinux612,
    /// An RK3588 on `rknpu` 0.9.6, at `renderD130`.
    #[strum(serialize = "rk3588-rknpu-0.9.6")]
    Rk3588Rknpu096,
    /// An RK3588 on `rknpu` 0.8.2.
    #[strum(serialize = "rk3588-rknpu-0.8")]
    Rk3588Rknpu08,
    /// The RK3588's two-core variant on `rknpu` 0.9.8, at `renderD128`.
    #[strum(serialize = "rk3582")]
    Rk3582,
    /// An RK3576, on which an RK3588 program completes and writes nothing.
    #[strum(serialize = "rk3576")]
    Rk3576,
    /// An RK3588 on `rknpu` 0.9.8 with its IOMMU disabled.
    #[strum(serialize = "rk3588-no-iommu")]
    NoIommu,
    /// An RK3588 on the `/dev/rknpu` build of the vendor driver. Only its queries are simulated.
    #[strum(serialize = "rk3588-dma-heap")]
    DmaHeap,
    /// An RK3588 whose kernel has no NPU driver.
    #[strum(serialize = "no-npu")]
    NoNpu,
}

/// A name that is no [`Profile`]'s.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no simulated board is called {0:?}; choose from {all}", all = Profile::VARIANTS.join(", "))]
pub struct UnknownProfile(String);

impl UnknownProfile {
    fn new(name: &str) -> Self {
        Self(name.to_owned())
    }
}

impl Profile {
    /// Every profile.
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    /// Whether the kernel driver is mainline's.
    pub fn is_rocket(self) -> bool {
        matches!(self, Self::Rk3588Rocket | Self::Rk3588Rocket73)
    }

    pub(crate) fn cores(self) -> usize {
        if matches!(self, Self::Rk3582 | Self::Rk3576) { 2 } else { 3 }
    }

    pub(crate) fn clock_hz(self) -> usize {
        match self {
            _ if self.is_rocket() => 200_000_000,
            Self::Rk3576 => 950_000_000,
            _ => 1_000_000_000,
        }
    }

    pub(crate) fn has_iommu(self) -> bool {
        !matches!(self, Self::NoIommu | Self::DmaHeap)
    }

    /// The NPU driver's major, minor and patch numbers.
    pub(crate) fn version(self) -> [usize; 3] {
        match self {
            _ if self.is_rocket() => [0, 0, 0],
            Self::Rk3588Rknpu096 => [0, 9, 6],
            Self::Rk3588Rknpu08 => [0, 8, 2],
            _ => [0, 9, 8],
        }
    }

    /// Whether `rknpu` has IOMMU domains, exact syncs, job times and waits that ignore signals.
    pub(crate) fn since_0_9_6(self) -> bool {
        self.version() >= [0, 9, 6]
    }
}

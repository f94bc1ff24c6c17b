//! The choice of an instruction set.

use std::fmt;

use ork_simd::Portable;

use crate::fp16::Fp16;
use crate::routines::{Routines, Tiles};

/// Attention and products of views, for one instruction set that this CPU has.
#[derive(Clone, Copy)]
pub struct Kernels {
    name: &'static str,
    pub(crate) routines: &'static dyn Routines,
    pub(crate) fp16: Option<&'static dyn Fp16>,
    /// The lanes of a panel.
    pub(crate) panel: usize,
    /// A rough count of one core's multiply-adds in a nanosecond. It only sizes jobs.
    pub(crate) rate: f32,
}

impl Kernels {
    /// Every set that this CPU has, the fastest first.
    pub fn all() -> Vec<Self> {
        let sets = [
            #[cfg(target_arch = "x86_64")]
            Self::of::<ork_simd::Avx512<false>>(50.0),
            #[cfg(target_arch = "x86_64")]
            Self::of::<ork_simd::Avx2<false>>(25.0),
            #[cfg(target_arch = "aarch64")]
            Self::neon_dotprod(),
            #[cfg(target_arch = "aarch64")]
            Self::of::<ork_simd::Neon<false>>(4.0),
            Self::of::<Portable>(2.0),
        ];
        sets.into_iter().flatten().collect()
    }

    /// The fastest set.
    pub fn best() -> Self {
        Self::all()[0]
    }

    /// The set with this [name](Kernels::name), if this CPU has it.
    pub fn named(name: &str) -> Option<Self> {
        Self::all().into_iter().find(|kernels| kernels.name == name)
    }

    /// The name that `ork-simd` gives the set.
    pub fn name(&self) -> &'static str {
        self.name
    }

    fn of<S: Tiles + Routines + 'static>(rate: f32) -> Option<Self> {
        // A set has no size, so its box allocates nothing.
        let routines = Box::leak(Box::new(S::detect()?));
        Some(Self { name: S::NAME, routines, fp16: None, panel: S::PANEL, rate })
    }

    /// Nothing here uses `sdot`, but the cores that have it have fp16 arithmetic too.
    #[cfg(target_arch = "aarch64")]
    fn neon_dotprod() -> Option<Self> {
        use ork_simd::{Neon, Simd};
        Neon::<true>::detect()?;
        let fp16 = crate::fp16::NeonFp16::detect();
        Some(Self { name: Neon::<true>::NAME, fp16, ..Self::of::<Neon<false>>(12.0)? })
    }
}

impl fmt::Debug for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name)
    }
}

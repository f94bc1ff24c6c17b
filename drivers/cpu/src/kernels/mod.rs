//! The inner loops, and the choice of an instruction set for them.
//!
//! Each lane of a vector belongs to one row of the weight, which is one column of the product. So no
//! product ever sums across lanes. A quad is four bytes that are neighbours along K.
//!
//! Lanes, rows and vectors are indexed with plain `for` loops over constants, which unroll into
//! registers. Closures would not inherit the instruction set.

#![allow(clippy::needless_range_loop, reason = "indices are shared among register arrays")]

mod direct;
mod fused;
pub mod quantise;
mod staged;
mod stream;
pub mod ternary;
mod tile;
pub mod widen;

#[cfg(target_arch = "aarch64")]
use ork_simd::Neon;
#[cfg(target_arch = "x86_64")]
use ork_simd::{Avx2, Avx512};
use ork_simd::{Portable, Simd};
use ork_tensor::WeightType;
pub use staged::STAGED_BYTES_PER_GROUP;
use tile::TileSizes;
pub use tile::{MAX_TILE_ROWS, Tile};

use crate::formats::Codes;
use crate::tactic::Method;

/// The kernels for one instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum KernelSet {
    /// x86-64 with AVX-512 and VNNI.
    Avx512,
    /// x86-64 with AVX2, FMA and F16C.
    Avx2,
    /// Armv8.2 with the dot product instruction.
    NeonDotprod,
    /// Any Armv8.0.
    Neon,
    /// Plain Rust.
    Portable,
}

impl KernelSet {
    /// The sets that this machine can run, fastest first.
    pub fn available() -> Vec<Self> {
        let all = [Self::Avx512, Self::Avx2, Self::NeonDotprod, Self::Neon, Self::Portable];
        all.into_iter().filter(|&set| Kernels::new(set).is_some()).collect()
    }
}

/// How the blocked loop multiplies one type by one [`Method`].
#[derive(Clone, Copy)]
pub struct Routine {
    /// Multiplies a [`Tile`].
    pub multiply: unsafe fn(&Tile),
    /// If set, this must first decode the tile's weights into [`Tile::staged`].
    pub stage: Option<unsafe fn(&Tile)>,
    /// The most rows in a tile.
    pub rows: usize,
    /// The columns that `multiply` takes at once.
    pub columns: usize,
}

/// A kernel set that this machine can run.
#[derive(Clone, Copy)]
pub struct Kernels {
    pub set: KernelSet,
    /// Whether 8-bit products are several times faster than float ones.
    pub has_dot: bool,
    pub routine: fn(Method, WeightType) -> Routine,
    pub quantise: unsafe fn(&quantise::Row),
    pub widen: fn(WeightType) -> unsafe fn(&widen::Part),
}

impl Kernels {
    pub fn new(set: KernelSet) -> Option<Self> {
        match set {
            #[cfg(target_arch = "x86_64")]
            KernelSet::Avx512 => Self::of::<Avx512<true>>(set),
            #[cfg(target_arch = "x86_64")]
            KernelSet::Avx2 => Self::of::<Avx2>(set),
            #[cfg(target_arch = "aarch64")]
            KernelSet::NeonDotprod => Self::of::<Neon<true>>(set),
            #[cfg(target_arch = "aarch64")]
            KernelSet::Neon => Self::of::<Neon<false>>(set),
            KernelSet::Portable => Self::of::<Portable>(set),
            _ => None,
        }
    }

    fn of<S: Simd>(set: KernelSet) -> Option<Self> {
        let quantise = S::enter::<quantise::Quantise>;
        let (routine, widen) = (routine::<S>, widen::routine::<S>);
        S::detect().map(|_| Self { set, has_dot: S::HAS_DOT, routine, quantise, widen })
    }
}

fn routine<S: Simd>(method: Method, ty: WeightType) -> Routine {
    let plain = |multiply, (rows, vectors): (usize, usize)| Routine {
        multiply,
        stage: None,
        rows,
        columns: vectors * S::LANES,
    };
    let staged = |stage: unsafe fn(&Tile), halves, offsets| {
        let multiply = match (halves, offsets) {
            (false, false) => S::enter::<staged::Multiply<false, false>>,
            (false, true) => S::enter::<staged::Multiply<false, true>>,
            (true, false) => S::enter::<staged::Multiply<true, false>>,
            (true, true) => S::enter::<staged::Multiply<true, true>>,
        };
        Routine { stage: Some(stage), ..plain(multiply, S::SCALED_TILE) }
    };
    match method {
        Method::Exact => plain(S::enter::<direct::Multiply<direct::Integers>>, S::TILE),
        Method::Ternary => plain(S::enter::<ternary::Multiply>, (1, 1)),
        _ => with_format!(ty, F,
            floats => match method {
                Method::Staged => staged(S::enter::<staged::Fill<staged::Quantise<F>>>, false, false),
                _ => plain(S::enter::<direct::Multiply<F>>, S::TILE),
            },
            codes => match method {
                Method::Staged => staged(S::enter::<staged::Fill<staged::Decode<F>>>, F::HALVES, F::OFFSETS),
                Method::Fused => plain(S::enter::<fused::Multiply<F, false>>, (MAX_TILE_ROWS, S::ROW_VECTORS)),
                _ => plain(S::enter::<fused::Multiply<F, true>>, (1, S::ROW_VECTORS)),
            }
        ),
    }
}

//! The inner loops, and the choice of an instruction set for them.
//!
//! Each lane of a vector belongs to one row of the weight, which is one column of the product. So no
//! product ever sums across lanes. A quad is four bytes that are neighbours along K.
//!
//! Lanes, rows and vectors are indexed with plain `for` loops over constants, which unroll into
//! registers. Closures would not inherit the instruction set.

#![allow(clippy::needless_range_loop, reason = "indices are shared among register arrays")]

mod decode;
mod direct;
mod dots;
mod few_rows;
mod one_row;
pub mod quantise;
pub mod rotated;
mod staged;
mod stream;
pub mod ternary;
mod tile;
pub mod widen;

use decode::Decoder;
#[cfg(target_arch = "aarch64")]
use ork_simd::Neon;
#[cfg(target_arch = "x86_64")]
use ork_simd::{Avx2, Avx512};
use ork_simd::{Kernel, Portable, Simd};
use ork_tensor::WeightType;
use tile::TileSizes;
pub use tile::{Filling, MAX_TILE_ROWS, Tile};

pub use crate::layout::SPAN;

/// The kernels for one instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum KernelSet {
    /// x86-64 with AVX-512 and VNNI.
    Avx512,
    /// x86-64 with AVX2 and AVX-VNNI.
    AvxVnni,
    /// x86-64 with AVX-512, but no VNNI.
    Avx512Bw,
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
        let all = [
            Self::Avx512,
            Self::AvxVnni,
            Self::Avx512Bw,
            Self::Avx2,
            Self::NeonDotprod,
            Self::Neon,
            Self::Portable,
        ];
        all.into_iter().filter(|&set| Kernels::new(set).is_some()).collect()
    }
}

/// How the blocked loop multiplies one type by one [`Method`].
#[derive(Clone, Copy)]
pub struct Routine {
    /// Multiplies a [`Tile`].
    pub multiply: unsafe fn(&Tile),
    /// If set, this must first fill [`Tile::staged`].
    pub stage: Option<Stage>,
    /// The most rows in a tile.
    pub rows: usize,
    /// The columns that `multiply` takes at once.
    pub columns: usize,
}

impl Routine {
    /// A routine that stages nothing, with tiles of this many rows and vectors.
    fn new<S: Simd, K: Kernel<Args = Tile>>((rows, vectors): (usize, usize)) -> Self {
        Self { multiply: S::enter::<K>, stage: None, rows, columns: vectors * S::LANES }
    }
}

/// A family of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumCount)]
pub enum Method {
    /// i8 by i8.
    Exact,
    /// Floats by f32.
    Float,
    /// One row by quantised weights.
    OneRow,
    /// A few rows by quantised weights.
    FewRows,
    /// Many rows by weights that are decoded or quantised into the cache.
    Staged,
    /// Very many rows by weights that are rotated into the cache.
    Rotated,
    /// One row of f32 by `ptq1_0`.
    Ternary,
}

/// A row of integers starts with the i32 that undoes the weights' [`ork_simd::BIAS`], padded to this.
pub const INTEGER_HEADER: usize = 64;

/// How a block of weights is made ready in the cache.
#[derive(Clone, Copy)]
pub struct Stage {
    pub fill: unsafe fn(&Filling),
    pub decoder: Decoder,
    /// The most that one column's group takes.
    pub bytes_per_group: usize,
}

/// A kernel set that this machine can run.
#[derive(Clone, Copy)]
pub struct Kernels {
    pub set: KernelSet,
    /// Whether it has a dot product instruction.
    pub has_dot: bool,
    pub routine: fn(Method, WeightType) -> Routine,
    pub decoder: fn(WeightType) -> Decoder,
    pub quantise: unsafe fn(&quantise::Row),
    pub rotate: unsafe fn(&rotated::activations::Rotation),
    pub widen: fn(WeightType) -> unsafe fn(&widen::Widening),
}

impl Kernels {
    pub fn new(set: KernelSet) -> Option<Self> {
        match set {
            #[cfg(target_arch = "x86_64")]
            KernelSet::Avx512 => Self::of::<Avx512<true>, Avx512<false>, Avx512<true>>(set),
            #[cfg(target_arch = "x86_64")]
            KernelSet::AvxVnni => Self::of::<Avx2<true>, Avx2<false>, Avx2<false>>(set),
            #[cfg(target_arch = "x86_64")]
            KernelSet::Avx512Bw => Self::of::<Avx512<false>, Avx512<false>, Avx2<false>>(set),
            #[cfg(target_arch = "x86_64")]
            KernelSet::Avx2 => Self::of::<Avx2<false>, Avx2<false>, Avx2<false>>(set),
            #[cfg(target_arch = "aarch64")]
            KernelSet::NeonDotprod => Self::of::<Neon<true>, Neon<false>, Neon<true>>(set),
            #[cfg(target_arch = "aarch64")]
            KernelSet::Neon => Self::of::<Neon<false>, Neon<false>, Neon<false>>(set),
            KernelSet::Portable => Self::of::<Portable, Portable, Portable>(set),
            _ => None,
        }
    }

    /// Code that is compiled for every type takes most of the build's time, so sets share it where
    /// they can. `Plain` is `S` without its dot product, for whatever needs none. `Streaming` is for
    /// one row or a few, where memory sets the pace. `S` implies both.
    fn of<S: Simd, Plain: Simd, Streaming: Simd>(set: KernelSet) -> Option<Self> {
        S::detect().and(Plain::detect()).and(Streaming::detect()).map(|_| Self {
            set,
            has_dot: S::HAS_DOT,
            routine: routine::<S, Plain, Streaming>,
            decoder: Decoder::new::<Plain>,
            quantise: Plain::enter::<quantise::Quantise>,
            rotate: Plain::enter::<rotated::activations::Rotate>,
            widen: widen::routine::<Plain>,
        })
    }
}

fn routine<S: Simd, Plain: Simd, Streaming: Simd>(method: Method, ty: WeightType) -> Routine {
    match method {
        Method::Exact => Routine::new::<S, direct::Multiply<direct::Integers>>(S::TILE),
        Method::Float => with_format!(ty, _F,
            floats => Routine::new::<Plain, direct::Multiply<_F>>(Plain::TILE),
            codes => unreachable!("{ty} is not a float")
        ),
        Method::Ternary => Routine::new::<Plain, ternary::Multiply>((1, 1)),
        Method::Rotated => {
            if const { S::HAS_DOT } {
                rotated::routine::<S>(Decoder::new::<Plain>(ty))
            } else {
                unreachable!("rotating pays only with a dot product instruction")
            }
        }
        Method::Staged => staged::routine::<S>(Decoder::new::<Plain>(ty)),
        Method::OneRow | Method::FewRows => {
            if const { S::LANES > 1 } {
                streaming::<Streaming>(method, ty)
            } else {
                staged::routine::<S>(Decoder::new::<Plain>(ty))
            }
        }
    }
}

fn streaming<S: Simd>(method: Method, ty: WeightType) -> Routine {
    with_format!(ty, _F,
        floats => unreachable!("{ty} has no codes"),
        codes => match method {
            Method::OneRow => Routine::new::<S, one_row::Multiply<_F>>((1, S::ROW_VECTORS)),
            _ => Routine::new::<S, few_rows::Multiply<_F>>((MAX_TILE_ROWS, S::ROW_VECTORS)),
        }
    )
}

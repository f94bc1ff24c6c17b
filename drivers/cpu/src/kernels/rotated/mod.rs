//! The product for prompts, with one scale for every 256 elements of each operand.
//!
//! With a dot product instruction, applying two scales to every group takes a third of the time or
//! more. But under one scale for a whole span, an outlier would leave its 255 neighbours few bits. So
//! each group of both operands is first *rotated* by a Walsh-Hadamard transform, which leaves their
//! product as it was and spreads an outlier over 32 elements. Both are then rounded to eight bits.
//!
//! For each tile of columns and each span, the stage holds the quads of codes and then the scales,
//! each as the tile's vectors side by side.

pub mod activations;
mod undo;
mod weights;

use std::hint::black_box;
use std::mem::MaybeUninit;

use activations::Span;
use ork_simd::{BIAS, Kernel, Simd};
pub use undo::subtract_staged;

use super::decode::Decoder;
use super::tile::{MAX_TILE_ROWS, MAX_TILE_VECTORS, Tile, TileSizes, Vectors, with_padded_rows};
use super::widen::Column;
use super::{Routine, Stage};
use crate::layout::{GROUP, PANEL, SPAN};

/// Whether element `e` of a group is negated before the transform, which would otherwise gather an
/// offset into one element. These signs spread it evenly over 16.
#[inline(always)]
const fn is_negated(e: usize) -> bool {
    (e & 6 == 6) != (e & 24 == 24)
}

/// The routine for what this decoder makes.
pub fn routine<S: Simd>(decoder: Decoder) -> Routine {
    let fill = match (decoder.halves, decoder.offsets) {
        (false, false) => S::enter::<weights::Fill<false, false>>,
        (false, true) => S::enter::<weights::Fill<false, true>>,
        (true, false) => S::enter::<weights::Fill<true, false>>,
        (true, true) => S::enter::<weights::Fill<true, true>>,
    };
    let stage = Stage { fill, decoder, bytes_per_group: GROUP + 4 };
    Routine { stage: Some(stage), ..Routine::new::<S, Multiply>(S::TILE) }
}

/// What the first span's products are added to, which spares clearing the sums.
static ZEROS: [[Column; MAX_TILE_VECTORS]; MAX_TILE_ROWS] =
    [[Column([0.0; PANEL]); MAX_TILE_VECTORS]; MAX_TILE_ROWS];

struct Multiply;

impl Kernel for Multiply {
    type Args = Tile;

    #[inline(always)]
    unsafe fn run<S: Simd>(s: S, tile: &Tile) {
        // SAFETY: the caller vouches for the tile.
        with_padded_rows!(tile, S::TILE.0, ROWS => unsafe { multiply::<S, ROWS>(s, tile) });
    }
}

#[inline(always)]
unsafe fn multiply<S: Simd, const ROWS: usize>(s: S, tile: &Tile) {
    let (vectors, mut staged) = (S::TILE.1, tile.staged.cast_const());
    // The integer sums fill the registers. The compiler would copy these about, not knowing that
    // they belong in memory.
    let mut sums = MaybeUninit::<[Vectors<S>; ROWS]>::uninit();
    let (zeros, sums) = black_box((ZEROS.as_ptr().cast(), sums.as_mut_ptr()));
    for column in (0..tile.columns).step_by(vectors * S::LANES) {
        let mut earlier = zeros;
        let mut x = [std::ptr::null::<Span>(); ROWS];
        // SAFETY: the caller vouches for the tile, and has staged it.
        unsafe {
            for r in 0..ROWS {
                x[r] = tile.x[r].cast::<Span>().add(tile.depth.start / SPAN);
            }
            for first in tile.depth.clone().step_by(SPAN) {
                let dots = dot_span(s, &mut staged, x, SPAN.min(tile.depth.end - first));
                add_scaled(s, (earlier, sums), &dots, &mut staged, x);
                earlier = sums;
                for r in 0..ROWS {
                    x[r] = x[r].add(1);
                }
            }
            tile.write(s, column, vectors, &*sums, true);
        }
    }
}

/// The integer products of a span's first `depth` elements. It moves `staged` past their codes.
#[inline(always)]
unsafe fn dot_span<S: Simd, const ROWS: usize>(
    s: S,
    staged: &mut *const u8,
    x: [*const Span; ROWS],
    depth: usize,
) -> [Vectors<S>; ROWS] {
    let mut dots = [[s.open_sum(); MAX_TILE_VECTORS]; ROWS];
    // SAFETY: the caller vouches for the spans and the stage.
    unsafe {
        if BIAS != 0 {
            for r in 0..ROWS {
                dots[r] = [s.add(s.open_sum(), s.splat((*x[r]).bias)); MAX_TILE_VECTORS];
            }
        }
        let mut codes = [std::ptr::null::<u8>(); ROWS];
        for r in 0..ROWS {
            codes[r] = (*x[r]).codes.as_ptr().cast();
        }
        for _ in 0..depth / 16 {
            let mut words = [s.load_words(codes[0]); ROWS];
            for r in 0..ROWS {
                (words[r], codes[r]) = (s.load_words(codes[r]), codes[r].add(16));
            }
            unroll!(i in 4 => {
                let w = load_vectors(s, *staged);
                for r in 0..ROWS {
                    for v in 0..S::TILE.1 {
                        dots[r][v] = s.settle(s.dot(dots[r][v], w[v], words[r], i));
                    }
                }
                *staged = staged.add(S::TILE.1 * 4 * S::LANES);
            });
        }
    }
    dots
}

/// Writes to `sums` a span's products plus `earlier`. It moves `staged` past the weights' scales.
#[inline(always)]
unsafe fn add_scaled<S: Simd, const ROWS: usize>(
    s: S,
    (earlier, sums): (*const [Vectors<S>; ROWS], *mut [Vectors<S>; ROWS]),
    dots: &[Vectors<S>; ROWS],
    staged: &mut *const u8,
    x: [*const Span; ROWS],
) {
    let mut scales = [s.splat(0); MAX_TILE_VECTORS];
    // SAFETY: the caller vouches for the spans and the stage.
    unsafe {
        for v in 0..S::TILE.1 {
            scales[v] = s.load(*staged);
            *staged = staged.add(4 * S::LANES);
        }
        for r in 0..ROWS {
            let mut row = load_vectors(s, earlier.cast::<Vectors<S>>().add(r).cast());
            for v in 0..S::TILE.1 {
                let product = s.fmul(s.close_sum(dots[r][v]), scales[v]);
                row[v] = s.fma(row[v], product, s.splat_float((*x[r]).scale));
            }
            s.store_four(sums.cast::<Vectors<S>>().add(r).cast(), row);
        }
    }
}

/// A tile's vectors, which lie side by side.
#[inline(always)]
unsafe fn load_vectors<S: Simd>(s: S, from: *const u8) -> Vectors<S> {
    // SAFETY: the caller vouches for as many vectors as a tile has.
    unsafe {
        if const { S::TILE.1 == 4 } {
            return s.load_four(from);
        }
        let (first, second) = (s.load(from), s.load(from.add(4 * S::LANES)));
        [first, second, first, second]
    }
}

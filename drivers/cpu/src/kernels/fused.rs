//! Products of a few rows with quantised weights, which are decoded in registers as they stream by.

use std::hint::black_box;
use std::marker::PhantomData;

use ork_simd::{BIAS, Kernel, Simd};

use super::quantise::{GROUP, Group};
use super::stream::Stream;
use super::tile::{MAX_TILE_ROWS, MAX_TILE_VECTORS, Tile, TileSizes, Vectors};
use crate::formats::{Block, Codes, Decoded};
use crate::layout::PANEL;

/// With `SINGLE` the tile has one row.
pub struct Multiply<F, const SINGLE: bool>(PhantomData<F>);

impl<F: Codes, const SINGLE: bool> Kernel for Multiply<F, SINGLE> {
    type Args = Tile;

    #[inline(always)]
    unsafe fn run<S: Simd>(s: S, tile: &Tile) {
        // SAFETY: the caller vouches for the tile, and it has these rows.
        unsafe {
            match tile.rows {
                _ if SINGLE => Self::multiply(s, tile, 1),
                // So few rows share too little decoding to pay for a loop over sums in memory.
                // With more vectors to a row, the unrolled loop would spill and be slower.
                2 if const { S::ROW_VECTORS == 1 } => Self::multiply(s, tile, 2),
                3 if const { S::ROW_VECTORS == 1 } => Self::multiply(s, tile, 3),
                4 if const { S::ROW_VECTORS == 1 } => Self::multiply(s, tile, 4),
                rows => Self::multiply(s, tile, rows.min(MAX_TILE_ROWS)),
            }
        }
    }
}

impl<F: Codes, const SINGLE: bool> Multiply<F, SINGLE> {
    #[inline(always)]
    unsafe fn multiply<S: Simd>(s: S, tile: &Tile, rows: usize) {
        let vectors = S::ROW_VECTORS;
        for column in (0..tile.columns).step_by(vectors * S::LANES) {
            let (mut weights, lane) = tile.locate::<S, F>(column, 0, vectors);
            let mut sums = [[s.splat(0); MAX_TILE_VECTORS]; MAX_TILE_ROWS];
            // SAFETY: all offsets are within the tile's depth, for which the caller vouches.
            unsafe {
                for block in tile.depth.start / F::WEIGHTS..tile.depth.end / F::WEIGHTS {
                    let (x, sums) = (&tile.x[..rows], &mut sums[..rows]);
                    let first = block * (F::WEIGHTS / GROUP);
                    if const { F::WEIGHTS == GROUP || S::ROW_VECTORS == 1 } {
                        unroll!(v in ..S::ROW_VECTORS => {
                            Self::add_block(s, (weights, lane), v, x, first, sums);
                        });
                    } else {
                        for v in 0..vectors {
                            // Otherwise a long block's X is hoisted out of this loop, and spilled.
                            Self::add_block(s, (weights, lane), v, x, black_box(first), sums);
                        }
                    }
                    weights = weights.add(PANEL * F::BYTES);
                }
                for r in 0..rows {
                    tile.write(s, r, column, vectors, &[sums[r]], true);
                }
            }
        }
    }

    /// Adds to vector `v` of each row's sums a block's product with X, from group `first` on.
    #[inline(always)]
    unsafe fn add_block<S: Simd>(
        s: S,
        (weights, first_lane): (*const u8, usize),
        v: usize,
        x: &[*const u8],
        first: usize,
        sums: &mut [Vectors<S>],
    ) {
        let (lane, groups) = (first_lane + v * S::LANES, F::WEIGHTS / GROUP);
        let stream = Stream { vectors: S::ROW_VECTORS, bytes: PANEL * F::BYTES, groups };
        // SAFETY: the caller vouches for the block, and for its groups of X.
        unsafe {
            let b = Block::new(s, weights, stream.bytes, lane);
            // One row applies a long block's units once, to its sums. More rows share the decoding.
            let mut in_units = [s.splat(0); 2];
            each_group!(g in ..F::WEIGHTS / GROUP, F::UNROLLED || SINGLE => {
                stream.prefetch::<S>(weights, lane, g);
                if const { F::TERNARY && S::HAS_DOT } && x.len() <= 2 {
                    for r in 0..x.len() {
                        let x = &*x[r].cast::<Group>().add(first + g);
                        let product = s.fmul(dot_fractions::<S, F>(b, GROUP * g, x), F::scale(b, 0));
                        sums[r][v] = s.fma(sums[r][v], product, s.splat_float(x.scale));
                    }
                } else if const { SINGLE && F::UNITS } {
                    let w = Decoded::in_units::<F>(b, GROUP * g);
                    add_group::<S, F>(s, &mut in_units, &w, &*x[0].cast::<Group>().add(first + g));
                } else {
                    let w = Decoded::new::<F>(b, GROUP * g);
                    for r in 0..x.len() {
                        let x = &*x[r].cast::<Group>().add(first + g);
                        add_group::<S, F>(s, &mut sums[r][v..=v], &w, x);
                    }
                }
            });
            if const { SINGLE && F::UNITS } {
                sums[0][v] = s.fma(sums[0][v], in_units[0], F::scale_unit(b, 0));
                if F::OFFSETS {
                    sums[0][v] = s.fma(sums[0][v], in_units[1], F::offset_unit(b, 0));
                }
            }
        }
    }
}

/// Adds the codes' product to the first of `sums`, and the offsets' to the last.
#[inline(always)]
fn add_group<S: Simd, F: Codes>(s: S, sums: &mut [S::Vector], w: &Decoded<S>, x: &Group) {
    let (mut dot, last) = (s.splat(0), sums.len() - 1);
    unroll!(half in 2 => {
        let part = F::HALVES.then_some(half);
        if F::HALVES || half == 0 {
            dot = s.add(s.open_sum(), x.correction(s, F::ZERO, part));
        }
        let (codes, words) = (w.codes[half], x.words(s, half));
        dot = if F::SMALL { s.dot_small(dot, codes, words) } else { s.dot_all(dot, codes, words) };
        if F::HALVES || half == 1 {
            let product = s.fmul(s.close_sum(dot), w.scales[half]);
            sums[0] = s.fma(sums[0], product, s.splat_float(x.scale));
            if F::OFFSETS {
                sums[last] = s.fma(sums[last], w.offsets[half], x.total(s, part));
            }
        }
    });
}

/// The product of `x`'s codes with 32 ternary weights, whose digits are never extracted.
///
/// Tripling a fraction `f` carries its first digit out of the byte: `3 * f = 256 * digit + next`.
/// So the digits' product is `(3 * dot(f, x) - dot(next, x)) / 256`, exactly.
#[inline(always)]
fn dot_fractions<S: Simd, F: Codes>(b: Block<S>, e: usize, x: &Group) -> S::Vector {
    let s = b.s;
    let (mut this, mut next) = (s.splat(0), s.splat(0));
    unroll!(i in [0 1 2 3 4 5 6 7] => {
        let (fractions, words) = (F::fractions(b, e + 4 * i), x.words(s, i / 4));
        this = s.dot(this, fractions, words, i % 4);
        next = s.dot(next, s.triple_bytes(fractions), words, i % 4);
    });
    let digits = s.shr_signed(s.sub(s.add(this, s.add(this, this)), next), 8);
    // Where `dot` reads signed bytes, each is 128 less, which takes the 1 off each digit already.
    s.to_float(s.add(digits, x.correction(s, BIAS / 128, None)))
}

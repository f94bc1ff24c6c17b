//! The product of one row with quantised weights, which are decoded in registers as they stream by.

use std::hint::black_box;
use std::marker::PhantomData;

use ork_simd::{BIAS, Kernel, Simd};

use super::dots::add_group;
use super::quantise::Reader;
use super::stream::prefetch_block;
use super::tile::{MAX_TILE_VECTORS, Tile, TileSizes};
use crate::formats::{Block, Codes, Decoded};
use crate::layout::{GROUP, PANEL};

pub struct Multiply<F>(PhantomData<F>);

impl<F: Codes> Kernel for Multiply<F> {
    type Args = Tile;

    #[inline(always)]
    unsafe fn run<S: Simd>(s: S, tile: &Tile) {
        let vectors = S::ROW_VECTORS;
        for column in (0..tile.columns).step_by(vectors * S::LANES) {
            let (mut weights, first_lane) = tile.locate::<S, F>(column, 0, vectors);
            let mut sums = [s.splat(0); MAX_TILE_VECTORS];
            // SAFETY: all offsets are within the tile's depth, for which the caller vouches.
            unsafe {
                for block in tile.depth.start / F::WEIGHTS..tile.depth.end / F::WEIGHTS {
                    let (x, first) = (tile.x[0], block * F::GROUPS);
                    if const { F::GROUPS == 1 || S::ROW_VECTORS == 1 } {
                        unroll!(@below S::ROW_VECTORS, v in [0 1 2 3] => {
                            let lane = first_lane + v * S::LANES;
                            Self::add_block(s, (weights, lane), (x, first), &mut sums[v]);
                        });
                    } else {
                        for v in 0..vectors {
                            let lane = first_lane + v * S::LANES;
                            // Otherwise a long block's X is hoisted out of this loop, and spilled.
                            Self::add_block(
                                s,
                                (weights, lane),
                                (x, black_box(first)),
                                &mut sums[v],
                            );
                        }
                    }
                    weights = weights.add(PANEL * F::BYTES);
                }
                tile.write(s, column, vectors, &[sums], true);
            }
        }
    }
}

impl<F: Codes> Multiply<F> {
    /// Adds to `sum` the product of one vector of a block with X, from group `first` on.
    #[inline(always)]
    unsafe fn add_block<S: Simd>(
        s: S,
        (weights, lane): (*const u8, usize),
        (x, first): (*const u8, usize),
        sum: &mut S::Vector,
    ) {
        // SAFETY: the caller vouches for the block.
        let b = unsafe { Block::new(s, weights, PANEL * F::BYTES, lane) };
        // A long block's units are applied once, to the sums of its codes and of its offsets.
        let mut in_units = [s.splat(0); 2];
        unroll!(const G in ..F::GROUPS => {
            prefetch_block::<S, F, G>(weights, lane);
            // SAFETY: the caller vouches for the block's groups of X.
            let x = unsafe { Reader::new(s, x, first + G) };
            if const { F::TERNARY && S::HAS_DOT } {
                in_units[0] = s.fma(in_units[0], dot_fractions::<S, F>(b, G, x), x.scale());
            } else if const { F::UNITS } {
                add_group::<S, F>(&mut in_units, &Decoded::in_units::<F>(b, G), x);
            } else {
                add_group::<S, F>(std::slice::from_mut(sum), &Decoded::in_units::<F>(b, G), x);
            }
        });
        if const { F::TERNARY && S::HAS_DOT } {
            *sum = s.fma(*sum, in_units[0], s.fmul(F::scale(b, 0), s.splat_float(-1.0 / 256.0)));
        } else if const { F::UNITS } {
            *sum = s.fma(*sum, in_units[0], F::scale_unit(b, 0));
            if const { F::OFFSETS } {
                *sum = s.fma(*sum, in_units[1], F::offset_unit(b, 0));
            }
        }
    }
}

/// -256 times the product of `x`'s codes with 32 ternary weights, whose digits are never extracted.
///
/// Tripling a fraction `f` carries its first digit out of the byte: `3 * f = 256 * digit + next`.
/// So that multiple of the digits' product is `dot(next, x) - 3 * dot(f, x)`, exactly.
#[inline(always)]
fn dot_fractions<S: Simd, F: Codes>(b: Block<S>, g: usize, x: Reader<S>) -> S::Vector {
    let s = b.s;
    let (mut this, mut next) = (s.splat(0), s.open_sum());
    unroll!(i in 8 => {
        let (fractions, codes) = (F::fractions(b, GROUP * g + 4 * i), x.codes(i / 4));
        this = s.dot(this, fractions, codes, i % 4);
        next = s.dot(next, s.triple_bytes(fractions), codes, i % 4);
    });
    // The compiler would make a multiplication of this, which is slower.
    let sum = s.sub(s.sub(next, this), s.settle(s.add(this, this)));
    // Where `dot` reads signed bytes, each is 128 less, which takes the 1 off each digit already.
    let correction = x.correction(BIAS, None);
    s.close_sum(s.sub(sum, s.add(correction, correction)))
}

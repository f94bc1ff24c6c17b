//! The matrix-vector product for quantised weights, which are decoded in registers as they stream by.

use std::marker::PhantomData;

use super::prefetch_ahead;
use super::quantise::{GROUP, Group};
use super::tile::{MAX_TILE_VECTORS, Tile};
use crate::formats::{Block, Codes};
use crate::layout::PANEL;
use crate::simd::{BIAS, Kernel, Simd};

pub struct Multiply<F>(PhantomData<F>);

impl<F: Codes> Kernel for Multiply<F> {
    type Args = Tile;

    #[inline(always)]
    unsafe fn run<S: Simd>(s: S, tile: &Tile) {
        let vectors = S::TILE.1;
        for column in (0..tile.columns).step_by(vectors * S::LANES) {
            let mut weights = [(tile.panels, 0); MAX_TILE_VECTORS];
            for v in 0..vectors {
                weights[v] = tile.locate::<S, F>(column, v, vectors);
            }
            let mut sums = [s.splat(0); MAX_TILE_VECTORS];
            // SAFETY: all offsets are within the tile's depth, for which the caller vouches.
            unsafe {
                let mut x = tile.x[0].cast::<Group>().add(tile.depth.start / GROUP);
                for _ in 0..tile.depth.len() / F::WEIGHTS {
                    for v in 0..vectors {
                        let b = Block::new(s, weights[v].0, weights[v].1);
                        prefetch_ahead::<S>(weights[v].0, v, PANEL * F::BYTES);
                        unroll!(g in ..F::WEIGHTS / GROUP => {
                            sums[v] = add_group::<S, F>(sums[v], b, GROUP * g, &*x.add(g));
                        });
                        weights[v].0 = weights[v].0.add(PANEL * F::BYTES);
                    }
                    x = x.add(F::WEIGHTS / GROUP);
                }
                tile.write(s, column, vectors, &[sums], true);
            }
        }
    }
}

/// Adds the product of `x` with the 32 weights from `e` on.
#[inline(always)]
fn add_group<S: Simd, F: Codes>(mut sum: S::Vector, b: Block<S>, e: usize, x: &Group) -> S::Vector {
    let s = b.s;
    if const { F::TERNARY && S::HAS_DOT } {
        let product = s.fmul(dot_fractions::<S, F>(b, e, x), F::scale(b, e));
        return s.fma(sum, product, s.splat_float(x.scale));
    }
    let mut dot = s.splat(0);
    unroll!(half in 2 => {
        let (e, part) = (e + 16 * half, F::HALVES.then_some(half));
        if F::HALVES || half == 0 {
            dot = s.add(s.open_sum(), x.correction(s, F::ZERO, part));
        }
        let mut codes = [dot; 4];
        unroll!(i in 4 => codes[i] = F::codes(b, e + 4 * i));
        let words = x.words(s, half);
        dot = if F::SMALL { s.dot_small(dot, codes, words) } else { s.dot_all(dot, codes, words) };
        if F::HALVES || half == 1 {
            sum = s.fma(sum, s.fmul(s.close_sum(dot), F::scale(b, e)), s.splat_float(x.scale));
            if F::OFFSETS {
                sum = s.fma(sum, F::offset(b, e), x.total(s, part));
            }
        }
    });
    sum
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

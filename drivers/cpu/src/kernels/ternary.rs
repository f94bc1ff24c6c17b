//! The matrix-vector product for `ptq1_0` on f32 activations.
//!
//! A byte `b` is a base-3 fraction of 256. With `g(k) = floor(3^k * b / 256)`, its digit `n` is
//! `g(n + 1) - 3 * g(n)`, and `g(0)` is 0. So the byte's product with its five activations is the
//! sum over `k` from 1 to 5 of `g(k) * (x[k - 1] - 3 * x[k])`, taking `x[5]` as 0. Those
//! coefficients depend on X alone. A weight is its digit less 1, which takes off the sum of X.

use bytemuck::{Pod, Zeroable};
use ork_simd::{BIAS, Kernel, Simd};

use super::stream::{AHEAD, prefetch_lines};
use super::tile::{MAX_TILE_VECTORS, Tile};
use crate::formats::{Block, Codes, PTQ1_0};
use crate::layout::{Layout, PANEL};

const DIGITS: usize = 5;
/// `3^k / 256`. A byte times any of these is exact in f32.
const POWERS: [f32; DIGITS] = [3.0 / 256.0, 9.0 / 256.0, 27.0 / 256.0, 81.0 / 256.0, 243.0 / 256.0];

/// The activations that meet one block.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Coefficients {
    by_byte: [[f32; DIGITS]; 26],
    minus_sum: f32,
}

impl Coefficients {
    pub fn new(x: &[f32; PTQ1_0::WEIGHTS]) -> Self {
        let by_byte = std::array::from_fn(|byte| {
            // The bytes form runs, and a byte's digits are one run's width apart.
            let (first, width) = match byte {
                ..16 => (byte, 16),
                16..24 => (80 + byte - 16, 8),
                _ => (120 + byte - 24, 2),
            };
            let digit =
                |n: usize| x.get(first + n * width).filter(|_| n < DIGITS).map_or(0.0, |&x| x);
            std::array::from_fn(|n| digit(n) - 3.0 * digit(n + 1))
        });
        Self { by_byte, minus_sum: -x.iter().sum::<f32>() }
    }
}

pub struct Multiply;

impl Kernel for Multiply {
    type Args = Tile;

    #[inline(always)]
    unsafe fn run<S: Simd>(s: S, tile: &Tile) {
        const BYTES: usize = PANEL * PTQ1_0::BYTES;
        for column in (0..tile.columns).step_by(S::LANES) {
            let (mut weights, lane) = tile.locate::<S, PTQ1_0>(column, 0, 1);
            let mut sum = s.splat(0);
            // SAFETY: all offsets are within the tile's depth, for which the caller vouches.
            unsafe {
                for block in tile.depth.start / PTQ1_0::WEIGHTS..tile.depth.end / PTQ1_0::WEIGHTS {
                    let b = Block::new(s, weights, BYTES, lane);
                    let x = tile.x[0].cast::<Coefficients>();
                    if lane == 0 {
                        prefetch_lines!(weights.wrapping_add(AHEAD), BYTES.div_ceil(64));
                    }
                    sum = s.fma(sum, dot(b, &*x.add(block)), PTQ1_0::scale(b, 0));
                    weights = weights.add(BYTES);
                }
                tile.write(s, column, 1, &[[sum; MAX_TILE_VECTORS]], true);
            }
        }
    }
}

#[inline(always)]
fn dot<S: Simd>(b: Block<S>, x: &Coefficients) -> S::Vector {
    let s = b.s;
    let mut sums = [s.splat(0); DIGITS];
    for at in (0..24).step_by(4) {
        let bytes = s.xor(b.word(at), s.splat_byte(128 - BIAS));
        unroll!(i in 4 => add_byte(s, &mut sums, s.byte(bytes, i), &x.by_byte[at + i]));
    }
    unroll!(i in 2 => add_byte(s, &mut sums, s.byte(b.short(24), i), &x.by_byte[24 + i]));
    let mut total = s.splat_float(x.minus_sum);
    for sum in sums {
        total = s.fadd(total, sum);
    }
    total
}

#[inline(always)]
fn add_byte<S: Simd>(s: S, sums: &mut [S::Vector; DIGITS], byte: S::Vector, x: &[f32; DIGITS]) {
    let byte = s.to_float(byte);
    for k in 0..DIGITS {
        let g = s.floor(s.fmul(byte, s.splat_float(POWERS[k])));
        sums[k] = s.fma(sums[k], g, s.splat_float(x[k]));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_float_form_is_the_integer_recurrence_for_every_byte_and_position() {
        for byte in 0..=255u8 {
            let (mut fraction, mut previous) = (byte, 0.0);
            for power in POWERS {
                let [digit, rest] = (3 * u16::from(fraction)).to_be_bytes();
                let g = (f32::from(byte) * power).floor();
                assert_eq!(g - 3.0 * previous, f32::from(digit), "byte {byte}");
                (fraction, previous) = (rest, g);
            }
        }
    }
}

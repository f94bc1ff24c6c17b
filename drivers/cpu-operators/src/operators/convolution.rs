//! The short convolution of recurrent layers.
//!
//! Its input has a row for each channel, and its output a row for each token.

use std::ops::Range;

use ork_simd::Simd;

use crate::memory::{FloatRows, Floats, Grid, Operand, Scratch, for_each_vector};

/// The channels and the most tokens of a tile, whose inputs then fill a quarter of an A76's cache.
const CHANNELS: usize = 64;
const TOKENS: usize = 64;

pub fn convolve<S: Simd>(s: S, x: Operand, taps: Operand, y: Operand, rows: Range<usize>) {
    for ([token, sequence, _], count) in y.runs(rows) {
        if !one_token(s, x, taps, y, sequence) {
            in_tiles(s, x, taps, y, token..token + count, sequence);
        }
    }
}

/// In decoding, a channel's row is exactly its window, and tiles would have nothing to share.
/// Returns whether this is such a case.
fn one_token<S: Simd>(s: S, x: Operand, taps: Operand, y: Operand, sequence: usize) -> bool {
    /// A plain loop, which the compiler turns into loads that split the windows by tap.
    #[inline(always)]
    fn dots<const WIDTH: usize>(x: Floats, taps: Floats, y: Floats) {
        y.set_from_groups::<WIDTH>(
            x,
            taps,
            inlined!(|x, taps| {
                (1..WIDTH).fold(x[0] * taps[0], |sum, tap| sum + x[tap] * taps[tap])
            }),
        );
    }

    let [width, channels, ..] = taps.sizes();
    let (Some(x), Some(taps), Some(y), 1) = (
        x.grid([0, sequence, 0], channels).as_floats(),
        taps.grid([0; 3], channels).as_floats(),
        y.row([0, sequence, 0]).as_floats(),
        y.sizes()[1],
    ) else {
        return false;
    };
    match width {
        3 => with_instructions!(s, dots::<3>(x, taps, y)),
        4 => with_instructions!(s, dots::<4>(x, taps, y)),
        _ => return false,
    }
    true
}

/// Transposes tiles of the inputs, so that a vector holds neighbouring channels as the output does.
fn in_tiles<S: Simd>(
    s: S,
    x: Operand,
    taps: Operand,
    y: Operand,
    tokens: Range<usize>,
    sequence: usize,
) {
    let ([length, channels, ..], width) = (x.sizes(), taps.sizes()[0]);
    let (x, taps) = (x.grid([0, sequence, 0], channels), taps.grid([0; 3], channels));
    let (x, taps) = (x.transposed(), taps.transposed());
    let mut scratch = Scratch::borrow();
    let scratch = Floats::of(scratch.slice((2 * width + TOKENS + 1) * CHANNELS));
    for first in (0..channels).step_by(CHANNELS) {
        let band = first..channels.min(first + CHANNELS);
        let tile = Grid::cut_from(scratch.row(), band.len(), 2 * width + TOKENS + 1);
        let (weights, sums) = (tile.rows(0..width), tile.row(width).floats());
        weights.copy_from(s, taps.columns(band.clone()));
        for token in tokens.clone().step_by(TOKENS) {
            let count = TOKENS.min(tokens.end - token);
            // Fewer times than a vector has lanes would be transposed one element at a time.
            let times = (count + width - 1).max(S::LANES).min(length);
            let earliest = token.min(length - times);
            let history = tile.rows(width + 1..width + 1 + times);
            history.copy_from(s, x.columns(band.clone()).rows(earliest..earliest + times));
            with_instructions!(
                s,
                for token in token..token + count {
                    let y = y.row([token, sequence, 0]).part(band.clone());
                    let window =
                        history.float_rows().rows(token - earliest..token - earliest + width);
                    weighted_sum(s, window, weights.float_rows(), y.as_floats().unwrap_or(sums));
                    if y.as_floats().is_none() {
                        y.copy_from(s, sums.row());
                    }
                }
            );
        }
    }
}

/// Sets `y` to the sum of the products of their rows.
#[inline(always)]
fn weighted_sum<S: Simd>(s: S, window: FloatRows, weights: FloatRows, y: Floats) {
    match weights.count() {
        3 => add_taps::<S, 3>(s, window, weights, 0, y),
        4 => add_taps::<S, 4>(s, window, weights, 0, y),
        width => {
            for tap in 0..width {
                add_taps::<S, 1>(s, window, weights, tap, y);
            }
        }
    }
}

/// Adds `N` products to `y`, which counts as 0 before the first tap.
#[inline(always)]
fn add_taps<S: Simd, const N: usize>(
    s: S,
    window: FloatRows,
    weights: FloatRows,
    first: usize,
    y: Floats,
) {
    let (window, weights) = (window.group::<N>(first, y.len()), weights.group::<N>(first, y.len()));
    for_each_vector::<S>(
        y.len(),
        inlined!(|at| {
            let mut sum = if first == 0 { s.splat(0) } else { y.load(s, at) };
            for tap in 0..N {
                sum = s.fma(sum, window[tap].load(s, at), weights[tap].load(s, at));
            }
            y.store(s, at, sum);
        }),
    );
}

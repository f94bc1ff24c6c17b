//! Products of a few queries with rows of f16 that are read where they lie.

use std::arch::aarch64::*;

use half::f16;
use ork_graph::DataType;

use super::LARGEST_RUN;
use super::convert::largest;
use super::vector::{
    Largest, add_widened, fma_by_lane, load, load_floats, read, splat, to_array, to_floats, widen,
};
use crate::ahead::Ahead;
use crate::fp16::{QUERY_GAIN, RUN};
use crate::routines::SCORES;
use crate::rows::Rows;
use crate::tiling::{TILE, parts};

/// Weights are multiplied by this, so that small ones, and their products, are not subnormal.
const WEIGHT_GAIN: f32 = 64.0;

/// The copy of a generic function for a count of queries up to four.
macro_rules! for_count {
    ($function:ident, $count:expr) => {
        [$function::<1>, $function::<2>, $function::<3>, $function::<4>][$count - 1]
    };
}

#[target_feature(enable = "fp16")]
pub fn dots(rows: Rows, queries: &[f16], scores: &mut [f32], mut ahead: Ahead) -> bool {
    assert!(rows.ty() == DataType::F16 && rows.len().is_multiple_of(RUN));
    parts(0..scores.len() / SCORES, 4).all(|some| {
        let (queries, scores) =
            (&queries[some.start * rows.len()..], &mut scores[some.start * SCORES..]);
        for_count!(dots_tile, some.len())(rows, queries, scores, ahead.take()) <= LARGEST_RUN
    })
}

#[target_feature(enable = "fp16")]
pub fn add_weighted(
    rows: Rows,
    weights: &[f32],
    spare: &mut [f16],
    sums: &mut [f32],
    mut ahead: Ahead,
) -> bool {
    assert!(rows.ty() == DataType::F16 && rows.len().is_multiple_of(RUN));
    let spare = &mut spare[..sums.len()];
    for some in parts(0..weights.len() / SCORES, 4) {
        let (weights, out) =
            (&weights[some.start * SCORES..], &mut spare[some.start * rows.len()..]);
        for_count!(weighted_tile, some.len())(rows, weights, out, ahead.take());
    }
    if !largest(spare).is_finite() {
        return false;
    }
    for (sums, &halves) in sums.as_chunks_mut().0.iter_mut().zip(spare.as_chunks().0) {
        add_widened(sums, load(halves), WEIGHT_GAIN.recip());
    }
    true
}

/// Takes four rows at a time. Returns the largest sum that was held in fp16.
#[target_feature(enable = "fp16")]
fn dots_tile<const QUERIES: usize>(
    rows: Rows,
    queries: &[f16],
    scores: &mut [f32],
    ahead: Ahead,
) -> f32 {
    let (len, scores) = (rows.len(), &mut scores.as_chunks_mut::<SCORES>().0[..QUERIES]);
    let (queries, mut largest) = (queries[..QUERIES * len].as_ptr(), Largest::new());
    for (first, starts) in (0..TILE).step_by(4).zip(rows.fours()) {
        let mut sums = [[splat(f16::ZERO); 4]; QUERIES];
        for run in 0..len / RUN {
            // A run is one cache line.
            (first..first + 4).for_each(|row| ahead.fetch_line(row, 2 * RUN * run));
            for at in (0..RUN / 8).map(|vector| RUN * run + 8 * vector) {
                // SAFETY: the rows and the queries have `len` elements.
                let keys = starts.map(|start| unsafe { read(start, at) });
                for (q, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: as above.
                    let query = unsafe { read(queries, q * len + at) };
                    for (sum, keys) in sums.iter_mut().zip(keys) {
                        *sum = vfmaq_f16(*sum, keys, query);
                    }
                }
            }
        }
        for (scores, [a, b, c, d]) in scores.iter_mut().zip(sums) {
            let [low, high] = [vpaddq_f16(a, b), vpaddq_f16(c, d)].map(|pairs| {
                largest.include(pairs);
                let [one, other] = widen(pairs);
                vpaddq_f32(one, other)
            });
            let totals = to_floats(vmulq_n_f32(vpaddq_f32(low, high), QUERY_GAIN.recip()));
            scores[first..][..4].copy_from_slice(&totals);
        }
    }
    largest.get()
}

/// Writes each query's weighted sum of the rows, with the [`WEIGHT_GAIN`].
#[target_feature(enable = "fp16")]
fn weighted_tile<const QUERIES: usize>(rows: Rows, weights: &[f32], out: &mut [f16], ahead: Ahead) {
    // One load is to fetch a row's weights for all the queries, so they are put side by side.
    // It fetches the next row's too, which go unused.
    let mut by_row = [[0u16; 4]; TILE + 1];
    for (index, four) in
        by_row.as_chunks_mut::<4>().0[..rows.count().div_ceil(4)].iter_mut().enumerate()
    {
        let [a, b, c, d] = [0, 1, 2, 3].map(|q: usize| {
            let weights = weights[q.min(QUERIES - 1) * SCORES..].as_chunks().0[index];
            vreinterpret_u16_f16(vcvt_f16_f32(vmulq_n_f32(load_floats(weights), WEIGHT_GAIN)))
        });
        // SAFETY: it stores 16 elements, which is what four rows have.
        unsafe { vst4_u16(four.as_mut_ptr().cast(), uint16x4x4_t(a, b, c, d)) };
    }
    // Eight vectors give a few queries enough to do for each row's address and weights.
    let wide = if QUERIES <= 3 { rows.len() / 64 * 64 } else { 0 };
    for at in (0..wide).step_by(64) {
        weighted_columns::<QUERIES, 8>(rows, at, &by_row, out, ahead);
    }
    for at in (wide..rows.len()).step_by(32) {
        weighted_columns::<QUERIES, 4>(rows, at, &by_row, out, ahead);
    }
}

/// Does the columns of `VECTORS` vectors from `at` on.
#[inline]
#[target_feature(enable = "fp16")]
fn weighted_columns<const QUERIES: usize, const VECTORS: usize>(
    rows: Rows,
    at: usize,
    by_row: &[[u16; 4]; TILE + 1],
    out: &mut [f16],
    ahead: Ahead,
) {
    let end = at + 8 * VECTORS;
    assert!(end <= rows.len());
    let mut sums = [[splat(f16::ZERO); VECTORS]; QUERIES];
    for (row, start) in (0..TILE).zip(rows.starts()) {
        (0..VECTORS / 4).for_each(|line| ahead.fetch_line(row, 2 * (at + RUN * line)));
        // SAFETY: there is one more row of weights than of any tile.
        let weights = unsafe { read(by_row.as_ptr(), 4 * row) };
        for v in 0..VECTORS {
            // SAFETY: the rows were found to have these columns.
            let values = unsafe { read(start, at + 8 * v) };
            for (q, sums) in sums.iter_mut().enumerate() {
                sums[v] = fma_by_lane(sums[v], values, weights, q);
            }
        }
    }
    for (q, sums) in sums.into_iter().enumerate() {
        out[q * rows.len()..][at..end].copy_from_slice(sums.map(to_array).as_flattened());
    }
}

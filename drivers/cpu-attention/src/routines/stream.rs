//! Products of a few queries with rows that are read where they lie, with lanes along the rows.

use ork_graph::DataType::{self, F16, F32};
use ork_simd::Simd;

use super::Tiles;
use super::convert::load;
use crate::ahead::{Ahead, LINE};
use crate::rows::Rows;
use crate::tiling::TILE;

/// The floats from one query's scores for a tile to the next one's. A whole vector can be stored at
/// any cell.
pub const SCORES: usize = TILE + 16;

/// Covers the queries with the largest tiles that fit, for either type of row. The first tile brings
/// the rows into the cache, so it alone prefetches.
macro_rules! in_tiles {
    ($queries:expr, $rows:expr, $ahead:ident, $first:ident, $size:ident, $ty:ident => $body:expr) => {
        assert!($rows.can_stream());
        let (mut $first, mut all) = (0, $ahead);
        while $first < $queries {
            let $ahead = all.take();
            $first += match $queries - $first {
                4.. if S::STREAM_ROWS == 4 => in_tiles!($size = 4, $rows, $ty, $body),
                3.. if S::STREAM_ROWS == 4 => in_tiles!($size = 3, $rows, $ty, $body),
                2.. => in_tiles!($size = 2, $rows, $ty, $body),
                _ => in_tiles!($size = 1, $rows, $ty, $body),
            };
        }
    };
    ($size:ident = $count:literal, $rows:expr, $ty:ident, $body:expr) => {{
        const $size: usize = $count;
        if $rows.ty() == F16 {
            let $ty = F16;
            $body;
        } else {
            let $ty = F32;
            $body;
        }
        $size
    }};
}

/// Each query's scores become its dot products with the rows. The queries lie end to end.
#[inline(always)]
pub fn dots<S: Simd>(s: S, rows: Rows, queries: &[f32], scores: &mut [f32], ahead: Ahead) {
    in_tiles!(scores.len() / SCORES, rows, ahead, first, QUERIES, ty => {
        let (queries, scores) = (&queries[first * rows.len()..], &mut scores[first * SCORES..]);
        dots_tile::<S, QUERIES>(s, ty, rows, queries, scores, &ahead);
    });
}

/// Each query's row of `sums` gains the rows, times its weights. The sums lie end to end.
#[inline(always)]
pub fn add_weighted<S: Simd>(s: S, rows: Rows, weights: &[f32], sums: &mut [f32], ahead: Ahead) {
    in_tiles!(weights.len() / SCORES, rows, ahead, first, QUERIES, ty => {
        let (weights, sums) = (&weights[first * SCORES..], &mut sums[first * rows.len()..]);
        let mut at = 0;
        while at + 4 * S::LANES <= rows.len() {
            weighted_tile::<S, QUERIES, 4>(s, ty, rows, at, weights, sums, &ahead);
            at += 4 * S::LANES;
        }
        while at < rows.len() {
            weighted_tile::<S, QUERIES, 1>(s, ty, rows, at, weights, sums, &ahead);
            at += S::LANES;
        }
    });
}

/// Takes four rows at a time, whose sums can share the work of adding their lanes.
#[inline(always)]
fn dots_tile<S: Simd, const QUERIES: usize>(
    s: S,
    ty: DataType,
    rows: Rows,
    queries: &[f32],
    scores: &mut [f32],
    ahead: &Ahead,
) {
    let len = rows.len();
    let queries = queries[..QUERIES * len].as_ptr();
    let scores = &mut scores.as_chunks_mut::<SCORES>().0[..QUERIES];
    for (first, starts) in (0..TILE).step_by(4).zip(rows.fours()) {
        let mut sums = [[s.splat(0); 4]; QUERIES];
        for vector in 0..len / S::LANES {
            let at = vector * S::LANES;
            if (at * ty.block_bytes()).is_multiple_of(LINE) {
                for row in first..first + 4 {
                    ahead.fetch_line(row, at * ty.block_bytes());
                }
            }
            for (i, &start) in starts.iter().enumerate() {
                // SAFETY: the rows and the queries have `len` elements.
                let elements = unsafe { load(s, ty, start, at) };
                for (q, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: as above.
                    let query = unsafe { s.load(queries.add(q * len + at).cast()) };
                    sums[i] = s.fma(sums[i], elements, query);
                }
            }
        }
        for (scores, sums) in scores.iter_mut().zip(sums) {
            store_totals(s, sums, &mut scores[first..][..4]);
        }
    }
}

/// Stores the sum of the lanes of each of four vectors.
#[inline(always)]
fn store_totals<S: Simd>(s: S, [a, b, c, d]: [S::Vector; 4], to: &mut [f32]) {
    if S::LANES == 1 {
        return to.copy_from_slice(bytemuck::cast_slice(&[a, b, c, d].map(|a| s.to_floats(a))));
    }
    let mut totals = add_pairs(s, add_pairs(s, a, b), add_pairs(s, c, d));
    for _ in 2..S::LANES.ilog2() {
        totals = add_pairs(s, totals, totals);
    }
    to.copy_from_slice(&bytemuck::cast_slice(&[s.to_floats(totals)])[..4]);
}

/// The sums of neighbouring lanes of `a`, and then of `b`.
#[inline(always)]
fn add_pairs<S: Simd>(s: S, a: S::Vector, b: S::Vector) -> S::Vector {
    let [even, odd] = s.deinterleave(a, b);
    s.fadd(even, odd)
}

/// Does the columns of `VECTORS` vectors from `at` on.
#[inline(always)]
fn weighted_tile<S: Simd, const QUERIES: usize, const VECTORS: usize>(
    s: S,
    ty: DataType,
    rows: Rows,
    at: usize,
    weights: &[f32],
    out: &mut [f32],
    ahead: &Ahead,
) {
    let end = at + VECTORS * S::LANES;
    assert!(end <= rows.len() && QUERIES * SCORES <= weights.len());
    let mut sums = [[s.splat(0); VECTORS]; QUERIES];
    for (row, start) in (0..TILE).zip(rows.starts()) {
        for v in 0..VECTORS {
            let column = at + v * S::LANES;
            if (v * S::LANES * ty.block_bytes()).is_multiple_of(LINE) {
                ahead.fetch_line(row, column * ty.block_bytes());
            }
            // SAFETY: the rows were found to have these columns.
            let elements = unsafe { load(s, ty, start, column) };
            for (q, sums) in sums.iter_mut().enumerate() {
                sums[v] = s.fma(sums[v], elements, s.splat_float(weights[q * SCORES + row]));
            }
        }
    }
    for (q, sums) in sums.into_iter().enumerate() {
        let out = bytemuck::cast_slice_mut(&mut out[q * rows.len() + at..][..VECTORS * S::LANES]);
        for (out, sum) in out.iter_mut().zip(sums) {
            *out = s.to_floats(s.fadd(s.load_floats(out), sum));
        }
    }
}

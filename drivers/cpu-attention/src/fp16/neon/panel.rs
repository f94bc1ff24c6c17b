//! A matrix times a panel, in fp16.
//!
//! A panel is two vectors wide, and a tile has eight rows, since a register has eight lanes to
//! multiply by. Its 16 sums, eight vectors of keys and two of the panel leave a few of 32 registers.

use std::arch::aarch64::*;

use half::f16;
use ork_simd::Neon;

use super::LARGEST_RUN;
use super::vector::{
    Halves, Largest, fma_by_lane, load, load_floats, read, splat, to_array, to_floats, widen,
};
use crate::fp16::{QUERY_GAIN, RUN};
use crate::routines::{PanelOperands, Tiles};
use crate::tiling::unrolled;

const PANEL: usize = Neon::<false>::PANEL;
const ROWS: usize = 8;

const ZEROS: Sums = [[splat(f16::ZERO); 2]; ROWS];

type Sums = [[Halves; 2]; ROWS];
/// One row of a panel.
type Row<T> = [[T; 8]; 2];

/// Each addition rounds at the size of the sum so far. So the halves of each run are summed from
/// zero, into `spare`, and only then added together, which nearly halves the squared error.
#[target_feature(enable = "fp16")]
pub fn rows_times_panel(
    product: PanelOperands<f16>,
    spare: &mut [f16],
    logits: &mut [f32],
) -> bool {
    let PanelOperands { matrix, stride, panel, ahead } = product;
    assert!(panel.len() == stride * PANEL && stride.is_multiple_of(RUN));
    let (rows, queries) = (matrix.len() / stride, bytemuck::cast_slice(panel));
    let half_runs: &mut [[Row<f16>; ROWS]] = bytemuck::cast_slice_mut(&mut spare[..stride * ROWS]);
    let tiles = bytemuck::cast_slice_mut(&mut logits[..rows.next_multiple_of(ROWS) * PANEL]);
    let (mut largest, mut prefetcher) = (Largest::new(), ahead.over(tiles.len()));
    for (index, tile) in tiles.iter_mut().enumerate() {
        prefetcher.step();
        // The last row stands in for those that a tile lacks.
        let keys =
            std::array::from_fn(|r| matrix[(ROWS * index + r).min(rows - 1) * stride..].as_ptr());
        for (half, (sums, queries)) in half_runs.iter_mut().zip(queries).enumerate() {
            // SAFETY: a row of keys is as long as the panel is deep.
            let vectors = unsafe { half_run(keys, RUN / 2 * half, queries) };
            // A closure here would have this function's features, so `map` could not inline it.
            for (sum, &vector) in sums.as_flattened_mut().iter_mut().zip(vectors.as_flattened()) {
                *sum = to_array(vector);
            }
        }
        add_runs(half_runs.as_chunks().0, &mut largest, tile);
    }
    largest.get() <= LARGEST_RUN
}

/// The sums of half a run, which starts at element `at` of the keys.
///
/// # Safety
/// The keys have those elements.
#[inline]
#[target_feature(enable = "fp16")]
unsafe fn half_run(keys: [*const f16; ROWS], at: usize, queries: &[Row<f16>; RUN / 2]) -> Sums {
    let mut sums = ZEROS;
    for (step, queries) in queries.as_chunks::<8>().0.iter().enumerate() {
        // SAFETY: the caller vouches for the keys.
        let keys = keys.map(|row| unsafe { read(row, at + 8 * step) });
        unrolled!(lane in [0, 1, 2, 3, 4, 5, 6, 7] {
            for (sums, keys) in sums.iter_mut().zip(keys) {
                for (sum, queries) in sums.iter_mut().zip(queries[lane]) {
                    *sum = fma_by_lane(*sum, load(queries), keys, lane);
                }
            }
        });
    }
    sums
}

/// Adds up a tile's runs, each of which is two halves, into its logits.
#[inline]
#[target_feature(enable = "fp16")]
fn add_runs(runs: &[[[Row<f16>; ROWS]; 2]], largest: &mut Largest, logits: &mut [Row<f32>; ROWS]) {
    let (mut totals, mut others) = (ZEROS, Largest::new());
    for [first, second] in runs {
        for r in 0..ROWS {
            let run = [0, 1].map(|v| vaddq_f16(load(first[r][v]), load(second[r][v])));
            largest.include(run[0]);
            others.include(run[1]);
            totals[r] = [0, 1].map(|v| vaddq_f16(totals[r][v], run[v]));
        }
    }
    largest.merge(others);
    for (logits, &totals) in logits.as_flattened_mut().iter_mut().zip(totals.as_flattened()) {
        *logits = bytemuck::cast(
            widen(totals).map(|total| to_floats(vmulq_n_f32(total, QUERY_GAIN.recip()))),
        );
    }
}

#[target_feature(enable = "fp16")]
pub fn add_columns_times_panel(
    product: PanelOperands<f16>,
    factor: f32,
    kept: &[f32],
    out: &mut [f32],
) {
    let PanelOperands { matrix, stride, panel, ahead } = product;
    assert!(out.len() == stride * PANEL && matrix.len() * PANEL == panel.len() * stride);
    let weights: &[Row<f16>] = bytemuck::cast_slice(panel);
    let kept = bytemuck::cast_slice::<_, [[[f32; 4]; 2]; 2]>(kept)[0];
    let tiles: &mut [[Row<f32>; ROWS]] = bytemuck::cast_slice_mut(out);
    let mut prefetcher = ahead.over(tiles.len());
    for (index, tile) in tiles.iter_mut().enumerate() {
        prefetcher.step();
        let mut sums = ZEROS;
        for (cell, &weights) in weights.iter().enumerate() {
            // SAFETY: the matrix has a row for each of the panel's, with a column for each sum.
            let values = unsafe { read(matrix.as_ptr(), cell * stride + ROWS * index) };
            for (lane, sums) in sums.iter_mut().enumerate() {
                for (sum, weights) in sums.iter_mut().zip(weights) {
                    *sum = fma_by_lane(*sum, load(weights), values, lane);
                }
            }
        }
        for (i, (out, &sums)) in
            tile.as_flattened_mut().iter_mut().zip(sums.as_flattened()).enumerate()
        {
            for ((out, sums), kept) in
                out.as_chunks_mut().0.iter_mut().zip(widen(sums)).zip(kept[i % 2])
            {
                *out = to_floats(vfmaq_n_f32(
                    vmulq_f32(load_floats(*out), load_floats(kept)),
                    sums,
                    factor,
                ));
            }
        }
    }
}

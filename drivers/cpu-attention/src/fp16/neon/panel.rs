//! A matrix times a panel, in fp16.
//!
//! A panel is two vectors wide, and a tile has eight rows, since a register has eight lanes to
//! multiply by. Its 16 sums, eight vectors of keys and two of the panel leave a few of 32 registers.

use std::arch::aarch64::*;

use half::f16;
use ork_simd::Neon;

use super::LARGEST_RUN;
use super::vector::{
    Halves, Largest, add_widened, fma_by_lane, load, load_floats, read, splat, to_floats, widen,
};
use crate::fp16::{QUERY_GAIN, RUN};
use crate::routines::{Product, Tiles};

const PANEL: usize = Neon::<false>::PANEL;
const ROWS: usize = 8;

type Sums = [[Halves; 2]; ROWS];
/// One row of a panel.
type Row<T> = [[T; 8]; 2];

/// Adds to each row of sums a row of the panel, times one lane of that row's `elements`.
#[inline]
#[target_feature(enable = "fp16")]
fn accumulate(sums: &mut Sums, row: Row<f16>, elements: impl Fn(usize) -> (Halves, usize)) {
    for (r, sums) in sums.iter_mut().enumerate() {
        let (vector, lane) = elements(r);
        for (sum, row) in sums.iter_mut().zip(row) {
            *sum = fma_by_lane(*sum, load(row), vector, lane);
        }
    }
}

#[target_feature(enable = "fp16")]
pub fn rows_times_panel(product: Product<f16>, logits: &mut [f32]) -> bool {
    let Product { matrix, stride, panel, ahead } = product;
    assert!(panel.len() == stride * PANEL && stride.is_multiple_of(RUN));
    let (rows, runs) =
        (matrix.len() / stride, bytemuck::cast_slice::<_, [[Row<f16>; 8]; RUN / 8]>(panel));
    let tiles: &mut [[Row<f32>; ROWS]] =
        bytemuck::cast_slice_mut(&mut logits[..rows.next_multiple_of(ROWS) * PANEL]);
    let (mut largest, mut prefetcher) = (Largest::new(), ahead.over(tiles.len()));
    for (index, tile) in tiles.iter_mut().enumerate() {
        prefetcher.step();
        // The last row stands in for those that a tile lacks.
        let keys: [_; ROWS] =
            std::array::from_fn(|r| matrix[(ROWS * index + r).min(rows - 1) * stride..].as_ptr());
        *tile = [[[0.0; 8]; 2]; ROWS];
        for (run, steps) in runs.iter().enumerate() {
            let mut sums = [[splat(f16::ZERO); 2]; ROWS];
            for (step, queries) in steps.iter().enumerate() {
                // SAFETY: a row of keys is as long as the panel is deep.
                let keys = keys.map(|row| unsafe { read(row, RUN * run + 8 * step) });
                // The compiler would not unroll a loop this large, and lanes must be constants.
                macro_rules! lanes {
                    ($($lane:literal)*) => {$(accumulate(&mut sums, queries[$lane], |r| (keys[r], $lane));)*};
                }
                lanes!(0 1 2 3 4 5 6 7);
            }
            for (logits, sums) in tile.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
                largest.include(*sums);
                add_widened(logits, *sums, QUERY_GAIN.recip());
            }
        }
    }
    largest.get() <= LARGEST_RUN
}

#[target_feature(enable = "fp16")]
pub fn add_columns_times_panel(product: Product<f16>, factor: f32, kept: &[f32], out: &mut [f32]) {
    let Product { matrix, stride, panel, ahead } = product;
    assert!(out.len() == stride * PANEL && matrix.len() * PANEL == panel.len() * stride);
    let weights: &[Row<f16>] = bytemuck::cast_slice(panel);
    let kept = bytemuck::cast_slice::<_, [[[f32; 4]; 2]; 2]>(kept)[0];
    let tiles: &mut [[Row<f32>; ROWS]] = bytemuck::cast_slice_mut(out);
    let mut prefetcher = ahead.over(tiles.len());
    for (index, tile) in tiles.iter_mut().enumerate() {
        prefetcher.step();
        let mut sums = [[splat(f16::ZERO); 2]; ROWS];
        for (cell, &weights) in weights.iter().enumerate() {
            // SAFETY: the matrix has a row for each of the panel's, with a column for each sum.
            let values = unsafe { read(matrix.as_ptr(), cell * stride + ROWS * index) };
            accumulate(&mut sums, weights, |r| (values, r));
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

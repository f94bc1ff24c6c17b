//! A matrix times a panel.
//!
//! A panel has a lane for each of some queries, and a row for each step of the sum. The matrix's
//! elements are broadcast, so it can be read in either direction: neither K nor V is transposed.

use ork_simd::Simd;

use super::{MAX_VECTORS, Tiles};
use crate::ahead::Upcoming;
use crate::tiling::unrolled;

/// The operands of a product.
#[derive(Clone, Copy)]
pub struct PanelOperands<'a, T = f32> {
    pub matrix: &'a [T],
    /// The elements from each row of the matrix to the next.
    pub stride: usize,
    pub panel: &'a [T],
    /// What to prefetch meanwhile.
    pub ahead: Upcoming,
}

type Vectors<S> = [<S as Simd>::Vector; MAX_VECTORS];

/// Covers `$rows` with the largest tiles that fit, and prefetches a share before each.
macro_rules! in_tiles {
    ($rows:expr, $ahead:expr, $first:ident, $size:ident => $body:expr) => {
        let (mut $first, mut prefetcher) = (0, $ahead.over($rows / S::PANEL_ROWS));
        while $first < $rows {
            prefetcher.step();
            $first += match $rows - $first {
                6.. if S::PANEL_ROWS == 6 => in_tiles!($size = 6, $body),
                4.. => in_tiles!($size = 4, $body),
                2.. => in_tiles!($size = 2, $body),
                _ => in_tiles!($size = 1, $body),
            };
        }
    };
    ($size:ident = $count:literal, $body:expr) => {{
        const $size: usize = $count;
        $body;
        $size
    }};
}

/// Row `i` of `out` becomes row `i` of the matrix times the panel, whose rows come in fours.
#[inline(always)]
pub fn rows_times_panel<S: Simd>(s: S, product: PanelOperands, out: &mut [f32]) {
    let (rows, depth) = (out.len() / S::PANEL, product.panel.len() / S::PANEL);
    assert!(depth.is_multiple_of(4) && depth <= product.stride);
    assert!(rows * product.stride <= product.matrix.len());
    in_tiles!(rows, product.ahead, first, ROWS => {
        // SAFETY: the matrix has these rows.
        let sums = unsafe { rows_tile::<S, ROWS>(s, &product, first) };
        let out = bytemuck::cast_slice_mut(&mut out[first * S::PANEL..][..ROWS * S::PANEL]);
        for r in 0..ROWS {
            for v in 0..S::VECTORS {
                out[r * S::VECTORS + v] = s.to_floats(sums[r][v]);
            }
        }
    });
}

/// Row `i` of `sums` is multiplied by `kept`, and gains column `i` of the matrix times the panel.
#[inline(always)]
pub fn add_columns_times_panel<S: Simd>(
    s: S,
    product: PanelOperands,
    kept: &[f32],
    sums: &mut [f32],
) {
    let columns = sums.len() / S::PANEL;
    in_tiles!(columns, product.ahead, first, COLUMNS => {
        add_columns_tile::<S, COLUMNS, false>(s, &product, first, kept, sums);
    });
}

/// As [`add_columns_times_panel`], but a zero in the panel gives zero even with NaN or infinity.
/// It is about three times as slow.
#[inline(always)]
pub fn add_columns_times_nonzero<S: Simd>(
    s: S,
    product: PanelOperands,
    kept: &[f32],
    sums: &mut [f32],
) {
    for column in 0..sums.len() / S::PANEL {
        add_columns_tile::<S, 1, true>(s, &product, column, kept, sums);
    }
}

#[inline(always)]
fn panel_row<S: Simd>(s: S, row: &[f32]) -> Vectors<S> {
    let mut vectors = [s.splat(0); MAX_VECTORS];
    for (vector, floats) in vectors.iter_mut().zip(bytemuck::cast_slice(&row[..S::PANEL])) {
        *vector = s.load_floats(floats);
    }
    vectors
}

/// # Safety
/// The matrix has the rows from `first` on, and they are as long as the panel is deep.
#[inline(always)]
unsafe fn rows_tile<S: Simd, const ROWS: usize>(
    s: S,
    product: &PanelOperands,
    first: usize,
) -> [Vectors<S>; ROWS] {
    let mut sums = [[s.splat(0); MAX_VECTORS]; ROWS];
    let matrix = product.matrix[first * product.stride..].as_ptr();
    for (step, panel) in product.panel.chunks_exact(4 * S::PANEL).enumerate() {
        unrolled!(i in [0, 1, 2, 3] {
            let queries = panel_row(s, &panel[i * S::PANEL..]);
            for (r, sums) in sums.iter_mut().enumerate() {
                // SAFETY: the caller vouches for these four elements.
                let four =
                    unsafe { s.load_words(matrix.add(r * product.stride + 4 * step).cast()) };
                for v in 0..S::VECTORS {
                    sums[v] = s.fma(sums[v], queries[v], s.pick(four, i));
                }
            }
        });
    }
    sums
}

#[inline(always)]
fn add_columns_tile<S: Simd, const COLUMNS: usize, const SKIPS_ZEROS: bool>(
    s: S,
    product: &PanelOperands,
    first: usize,
    kept: &[f32],
    out: &mut [f32],
) {
    let &PanelOperands { matrix, stride, panel, .. } = product;
    assert!(first + COLUMNS.next_multiple_of(4) <= stride);
    assert!(panel.len() / S::PANEL * stride <= matrix.len());
    let zero = s.splat(0);
    let mut sums = [[zero; MAX_VECTORS]; COLUMNS];
    for (row, panel) in panel.chunks_exact(S::PANEL).enumerate() {
        let weights = panel_row(s, panel);
        for (c, sums) in sums.iter_mut().enumerate() {
            let at = row * stride + first + c / 4 * 4;
            // SAFETY: the matrix was found to have these four elements.
            let element = s.pick(unsafe { s.load_words(matrix.as_ptr().add(at).cast()) }, c % 4);
            for v in 0..S::VECTORS {
                let element = match SKIPS_ZEROS {
                    true => s.select(s.fequal(weights[v], zero), zero, element),
                    false => element,
                };
                sums[v] = s.fma(sums[v], weights[v], element);
            }
        }
    }
    let kept = panel_row(s, kept);
    let out = bytemuck::cast_slice_mut(&mut out[first * S::PANEL..][..COLUMNS * S::PANEL]);
    for c in 0..COLUMNS {
        for v in 0..S::VECTORS {
            let out = &mut out[c * S::VECTORS + v];
            *out = s.to_floats(s.fma(sums[c][v], s.load_floats(out), kept[v]));
        }
    }
}

//! Copying between a grid whose rows are dense and one whose columns are.
//!
//! Element by element, one side would use four bytes of each cache line that it fetches. So square
//! tiles are loaded along one axis, transposed in registers, and stored along the other.

use ork_simd::{Simd, transpose_square};

use super::Grid;

const ELEMENT: usize = 4;

/// Does the copy if the grids are such a pair, of one four-byte type, and hold a whole tile.
pub fn copy<S: Simd>(s: S, from: Grid, to: Grid) -> bool {
    let ty = to.first.ty;
    if from.first.ty != ty || ty.block_bytes() != ELEMENT || to.rows.min(to.first.len) < S::LANES {
        return false;
    }
    let (from, to) = match (from.first.is_dense(), to.first.is_dense()) {
        (false, true) if from.stride == ELEMENT => (from.transposed(), to),
        (true, false) if to.stride == ELEMENT => (from, to.transposed()),
        _ => return false,
    };
    with_instructions!(s, transpose(s, from, to));
    true
}

/// The rows of both are dense, and those of `from` become the columns of `to`.
#[inline(always)]
fn transpose<S: Simd>(s: S, from: Grid, to: Grid) {
    // The last tile along an axis overlaps the one before it, so that every tile is whole.
    let tiles = |len: usize, range: std::ops::Range<usize>| {
        range.step_by(S::LANES).map(move |first| first.min(len - S::LANES))
    };
    // A band is one cache line wide in `from`, and is finished while its lines are at hand.
    for band in (0..to.rows).step_by(16) {
        for column in tiles(from.rows, 0..from.rows) {
            for row in tiles(to.rows, band..to.rows.min(band + 16)) {
                // SAFETY: the tile is within both grids.
                unsafe {
                    let source = from.first.start.add(column * from.stride + row * ELEMENT);
                    let target = to.first.start.add(row * to.stride + column * ELEMENT);
                    transpose_square(s, source, from.stride, target, to.stride);
                }
            }
        }
    }
}

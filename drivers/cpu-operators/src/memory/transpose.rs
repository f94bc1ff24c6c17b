//! Copying between a grid whose rows are dense and one whose columns are.
//!
//! Element by element, one side would use four bytes of each cache line that it fetches. So square
//! tiles are loaded along one axis, transposed in registers, and stored along the other.

use ork_simd::Simd;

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
                    tile(s, source, from.stride, target, to.stride);
                }
            }
        }
    }
}

/// Interleaving the first half of the vectors with the second rotates the bits of each element's
/// number by one. After as many rounds as a lane's number has bits, row and lane have changed places.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "only the first of the array are vectors in use")]
unsafe fn tile<S: Simd>(s: S, from: *const u8, from_stride: usize, to: *mut u8, to_stride: usize) {
    let mut vectors = [s.splat(0); 16];
    for i in 0..S::LANES {
        // SAFETY: the caller vouches for the tile.
        vectors[i] = unsafe { s.load(from.add(i * from_stride)) };
    }
    for _ in 0..S::LANES.ilog2() {
        let before = vectors;
        for i in 0..S::LANES / 2 {
            [vectors[2 * i], vectors[2 * i + 1]] =
                s.interleave(before[i], before[i + S::LANES / 2]);
        }
    }
    for i in 0..S::LANES {
        // SAFETY: as above.
        unsafe { s.store(to.add(i * to_stride), vectors[i]) };
    }
}

//! Transposing four-byte elements, a square of vectors at a time.

use crate::Simd;

/// Transposes a matrix, whose rows become the `to_stride` columns of `to`. Both sides are whole
/// vectors long.
#[inline(always)]
pub fn transpose<S: Simd>(
    s: S,
    from: &[f32],
    from_stride: usize,
    to: &mut [f32],
    to_stride: usize,
) {
    let (rows, columns) = (to_stride, to.len() / to_stride);
    assert!(rows.is_multiple_of(S::LANES) && columns.is_multiple_of(S::LANES));
    assert!(columns <= from_stride && rows * from_stride <= from.len());
    for row in (0..rows).step_by(S::LANES) {
        for column in (0..columns).step_by(S::LANES) {
            // SAFETY: the square is within both matrices.
            unsafe {
                let source = from.as_ptr().add(row * from_stride + column);
                let target = to.as_mut_ptr().add(column * to_stride + row);
                transpose_square(s, source.cast(), 4 * from_stride, target.cast(), 4 * to_stride);
            }
        }
    }
}

/// Transposes as many rows as a vector has lanes. The strides are in bytes.
///
/// Interleaving the first half of the vectors with the second rotates the bits of each element's
/// number by one. After as many rounds as a lane's number has bits, row and lane have changed places.
///
/// # Safety
/// Both squares are valid memory.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "only the first of the array are vectors in use")]
pub unsafe fn transpose_square<S: Simd>(
    s: S,
    from: *const u8,
    from_stride: usize,
    to: *mut u8,
    to_stride: usize,
) {
    let mut vectors = [s.splat(0); 16];
    for i in 0..S::LANES {
        // SAFETY: the caller vouches for the square.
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

//! Bringing operands into scratch memory as f32, and results out of it.

use ork_graph::DataType;
use ork_simd::Simd;

use crate::ahead::Ahead;
use crate::rows::{Results, Rows};
use crate::tiling::padded;

/// A quantised block is an f16 scale, and then the codes of this many elements.
const BLOCK: usize = 32;
const CODES: usize = 2;

/// Writes `factor` times each row to `to`, `stride` floats apart and [`padded`] with zeros.
#[inline(always)]
pub fn to_floats<S: Simd>(
    s: S,
    rows: Rows,
    factor: f32,
    to: &mut [f32],
    stride: usize,
    ahead: Ahead,
) {
    let (len, factor) = (rows.len(), s.splat_float(factor));
    for row in 0..rows.count() {
        ahead.fetch(row..row + 1);
        let (from, to) = (rows.start(row), &mut to[row * stride..][..padded(len)]);
        let (to, padding) = to.split_at_mut(len);
        // SAFETY: the row has as many elements as `to`.
        unsafe {
            match rows.ty() {
                DataType::Q8_0 => blocks::<S, 8>(s, from, factor, to),
                DataType::Q4_0 => blocks::<S, 4>(s, from, factor, to),
                DataType::F16 => floats(s, DataType::F16, from, factor, to),
                DataType::BF16 => floats(s, DataType::BF16, from, factor, to),
                DataType::F32 => floats(s, DataType::F32, from, factor, to),
                other => unreachable!("{other} is no type for a cache"),
            }
        }
        if !padding.is_empty() {
            padding.fill(0.0);
        }
    }
}

/// The vector of f32, f16 or bf16 that starts at element `at` of a row.
///
/// # Safety
/// The row has those elements.
#[inline(always)]
pub unsafe fn load<S: Simd>(s: S, ty: DataType, row: *const u8, at: usize) -> S::Vector {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        match ty {
            DataType::F16 => s.load_f16(row.add(2 * at)),
            DataType::BF16 => s.load_bf16(row.add(2 * at)),
            _ => s.load(row.add(4 * at)),
        }
    }
}

/// # Safety
/// `from` has as many elements as `to`.
#[inline(always)]
unsafe fn floats<S: Simd>(s: S, ty: DataType, from: *const u8, factor: S::Vector, to: &mut [f32]) {
    let (whole, rest) = to.split_at_mut(to.len() / S::LANES * S::LANES);
    for (index, to) in bytemuck::cast_slice_mut(whole).iter_mut().enumerate() {
        // SAFETY: these elements are within the row.
        *to = s.to_floats(s.fmul(unsafe { load(s, ty, from, index * S::LANES) }, factor));
    }
    if !rest.is_empty() {
        let (size, mut copy) = (ty.block_bytes(), [0u8; 64]);
        // SAFETY: the row has the rest, and the copy has room for any vector.
        unsafe {
            copy.as_mut_ptr().copy_from(from.add(whole.len() * size), rest.len() * size);
            let last = s.fmul(load(s, ty, copy.as_ptr(), 0), factor);
            s.store_first(rest.as_mut_ptr().cast(), last, rest.len());
        }
    }
}

/// Decodes q8_0 or q4_0.
///
/// # Safety
/// `from` has as many elements as `to`.
#[inline(always)]
unsafe fn blocks<S: Simd, const BITS: usize>(
    s: S,
    from: *const u8,
    factor: S::Vector,
    to: &mut [f32],
) {
    for (index, to) in to.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
        let to: &mut [S::Floats] = bytemuck::cast_slice_mut(to);
        // SAFETY: the block is within the row. A vector of f16 is at most 32 bytes, which is more
        // than a block of q4_0, so the scale is read alone.
        let (scale, codes) = unsafe {
            let block = from.add(index * (CODES + BLOCK * BITS / 8));
            let scale = [block.cast::<u16>().read_unaligned(); 16];
            (s.fmul(s.load_f16(scale.as_ptr().cast()), factor), block.add(CODES))
        };
        for (v, to) in to.iter_mut().enumerate() {
            let at = v * S::LANES;
            // SAFETY: the codes are within the block.
            let code = unsafe {
                match BITS {
                    8 => s.load_i8(codes.add(at)),
                    // The low nibbles are the first half of the block.
                    _ => s.sub(
                        s.lane_bits(s.load_u8(codes.add(at % 16)), at / 16 * 4, 4),
                        s.splat(8),
                    ),
                }
            };
            *to = s.to_floats(s.fmul(s.to_float(code), scale));
        }
    }
}

/// Whether the first `len` of every `stride` floats are neither infinite nor NaN.
#[inline(always)]
pub fn are_finite<S: Simd>(s: S, floats: &[f32], len: usize, stride: usize) -> bool {
    let mut largest = s.splat(0);
    for row in floats.chunks_exact(stride) {
        for vector in bytemuck::cast_slice(&row[..padded(len)]) {
            largest = s.max(largest, s.magnitude(s.load_floats(vector)));
        }
    }
    s.largest_lane(largest) < f32::INFINITY.to_bits().cast_signed()
}

/// Copies or adds rows that are `stride` apart, and whole vectors long, to the results.
#[inline(always)]
pub fn deliver<S: Simd>(s: S, from: &[f32], stride: usize, results: Results, adds: bool) {
    let rows = results.rows();
    let (whole, rest) = (rows.len() / S::LANES, rows.len() % S::LANES);
    for row in 0..rows.count() {
        let from = &from[row * stride..][..rows.len().next_multiple_of(S::LANES)];
        let (from, to) = (bytemuck::cast_slice(from), rows.start(row));
        // SAFETY: these vectors, and then these lanes, are within a row that this job may write.
        unsafe {
            for (v, sum) in from[..whole].iter().enumerate() {
                let (to, sum) = (to.add(4 * S::LANES * v), s.load_floats(sum));
                s.store(to, if adds { s.fadd(s.load(to), sum) } else { sum });
            }
            if let Some(sum) = from.get(whole) {
                let (to, sum) = (to.add(4 * S::LANES * whole), s.load_floats(sum));
                s.store_first(
                    to,
                    if adds { s.fadd(s.load_first(to, rest), sum) } else { sum },
                    rest,
                );
            }
        }
    }
}

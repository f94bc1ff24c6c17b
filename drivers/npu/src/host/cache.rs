//! Turning attention's queries, keys and values into fp16. Rows are a multiple of 16 long.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::f16;
use ork_driver_api::SharedSlice;
use ork_simd::{prefetch_to_second_level, vectorised};

use super::{HALF_BITS, half_gain, largest_magnitude};
use crate::program::{Format, K_STEP};

const GROUP: usize = Format::Fp16.group();

/// Starts fetching a row. Attention's rows are short and far apart, so the CPU does not foresee them.
#[inline]
pub fn prefetch_row<T: Pod>(row: SharedSlice<T>) {
    let start = row.as_ptr().cast::<u8>();
    (0..row.len() * size_of::<T>())
        .step_by(64)
        .for_each(|at| prefetch_to_second_level(start.wrapping_add(at)));
}

/// Scales a row as [`to_half`](super::to_half) does, and writes it twice over: cut to fp16, and
/// then what that lost. The row becomes the sum of the two. Returns the scale, or NaN if the row is
/// not finite.
pub fn to_two_halves(row: &mut [f32], out: &mut [f16]) -> f32 {
    let largest = largest_magnitude(row);
    if !largest.is_finite() {
        return f32::NAN;
    }
    let (gain, (rounded, lost)) = (half_gain(largest), out.split_at_mut(row.len()));
    split(row, gain, rounded, lost);
    gain.recip()
}

vectorised! {
    fn split<S>(s, row: &mut [f32], gain: f32, rounded: &mut [f16], lost: &mut [f16]) -> () {
        let outs = rounded.chunks_exact_mut(S::LANES).zip(lost.chunks_exact_mut(S::LANES));
        for (values, (rounded, lost)) in cast_slice_mut::<f32, S::Floats>(row).iter_mut().zip(outs) {
            let scaled = s.fmul(s.load_floats(values), s.splat_float(gain));
            let high = s.and(scaled, s.splat(HALF_BITS));
            let low = s.and(s.fsub(scaled, high), s.splat(HALF_BITS));
            *values = s.to_floats(s.fadd(high, low));
            // SAFETY: each chunk is one vector.
            unsafe {
                s.store_f16(rounded.as_mut_ptr().cast(), high);
                s.store_f16(lost.as_mut_ptr().cast(), low);
            }
        }
    }

    /// Converts fp16 values to f32.
    pub fn widen<S>(s, halves: &[f16], out: &mut [f32]) -> () {
        for (halves, out) in halves.as_chunks::<16>().0.iter().zip(out.as_chunks_mut::<16>().0) {
            for (at, out) in (0..).step_by(S::LANES).zip(cast_slice_mut::<f32, S::Floats>(out)) {
                // SAFETY: the vector lies in the chunk.
                *out = s.to_floats(unsafe { s.load_f16(halves.as_ptr().add(at).cast()) });
            }
        }
    }

    /// The least and the greatest of the rows' largest magnitudes, leaving out rows of zeros. The
    /// greatest is NaN if any value is.
    pub fn range_of_rows<S>(_s, values: &[f32], width: usize) -> [f32; 2] {
        let (mut least, mut greatest) = (f32::INFINITY.to_bits(), 0);
        for row in values.chunks_exact(width) {
            let largest = row.iter().fold(0, |largest, value| largest.max(value.abs().to_bits()));
            least = if largest == 0 { least } else { least.min(largest) };
            greatest = greatest.max(largest);
        }
        [least, greatest].map(f32::from_bits)
    }

    /// Makes the rows of `from`, of `width` values each, the columns of `to`.
    pub fn transpose<S>(s, from: &[f32], width: usize, to: &mut [f32]) -> () {
        ork_simd::transpose(s, from, width, to, from.len() / width);
    }

    /// Multiplies one kernel group's columns by `gain`, and stores them in the NPU's order. It adds
    /// what it has stored to `sums`, which is as long as a column, and returns the total of its squares.
    pub fn pack_group<S>(s, columns: &[f32], gain: f32, out: &mut [f16], sums: &mut [f64]) -> f32 {
        let depth = sums.len();
        assert!(depth.is_multiple_of(K_STEP) && columns.len() == GROUP * depth && out.len() == columns.len());
        let (gain, mut squares) = (s.splat_float(gain), [s.splat(0); 2]);
        for (first, sums) in (0..).step_by(S::LANES).zip(sums.chunks_exact_mut(S::LANES)) {
            let (start, mut totals) = (first / K_STEP * GROUP * K_STEP + first % K_STEP, [s.splat(0); 2]);
            for column in 0..GROUP {
                // SAFETY: both vectors lie in the group, whose sizes were checked above.
                let stored = unsafe {
                    let to = out.as_mut_ptr().add(start + column * K_STEP).cast();
                    s.store_f16(to, s.fmul(s.load(columns.as_ptr().add(column * depth + first).cast()), gain));
                    s.load_f16(to)
                };
                totals[column % 2] = s.fadd(totals[column % 2], stored);
                squares[column % 2] = s.fma(squares[column % 2], stored, stored);
            }
            let total = [s.to_floats(s.fadd(totals[0], totals[1]))];
            sums.iter_mut().zip(cast_slice::<_, f32>(&total)).for_each(|(sum, &more)| *sum += f64::from(more));
        }
        s.sum_of_floats(s.fadd(squares[0], squares[1]))
    }
}

#[cfg(test)]
mod tests {
    use ork_tensor::synthetic;

    use super::*;

    #[test]
    fn a_group_holds_32_values_of_each_column_in_turn_and_its_sums_are_of_the_rounded_values() {
        let (rows, mut columns) = (synthetic::floats(96 * GROUP, 1), [0.0; GROUP * 96]);
        transpose(&rows, GROUP, &mut columns);
        let (mut out, mut stored, mut sums) =
            ([f16::NAN; GROUP * 96], [0.0; GROUP * 96], [1.0; 96]);
        let squares = pack_group(&columns, 64.0, &mut out, &mut sums);
        widen(&out, &mut stored);
        for (index, row) in rows.chunks(GROUP).enumerate() {
            let rounded = Vec::from_iter(row.iter().map(|it| f16::from_f32(64.0 * it).to_f32()));
            let found = stored[index / 32 * GROUP * 32 + index % 32..].iter().step_by(32);
            assert!(found.take(GROUP).eq(&rounded));
            assert!((sums[index] - 1.0 - f64::from(rounded.iter().sum::<f32>())).abs() < 1e-3);
        }
        assert!((squares / stored.iter().map(|it| it * it).sum::<f32>() - 1.0).abs() < 1e-4);
    }

    #[test]
    fn two_halves_keep_21_bits_of_the_largest_value() {
        let (values, mut out) = (synthetic::floats(32, 2), [f16::NAN; 64]);
        let mut row = values.clone();
        let scale = to_two_halves(&mut row, &mut out);
        for (index, value) in values.iter().enumerate() {
            assert!((row[index] - out[index].to_f32() - out[32 + index].to_f32()).abs() < 6e-8);
            assert!((row[index] * scale - value).abs() < 5e-7);
        }
        row[9] = f32::INFINITY;
        assert!(to_two_halves(&mut row, &mut out).is_nan());
    }

    #[test]
    fn the_range_of_rows_leaves_out_zeros_and_shows_nan() {
        let mut values = [0.0; 64];
        (values[17], values[18], values[50]) = (-0.25, 0.125, -8.0);
        assert_eq!(range_of_rows(&values, 16), [0.25, 8.0]);
        values[3] = f32::NAN;
        assert!(range_of_rows(&values, 16)[1].is_nan());
    }
}

//! The CPU's share of a product: turning floats into the NPU's types, and its sums back.
//! For attention, it is also the packing of the cache and the softmax.

mod cache;
mod rotation;
mod softmax;
mod sums;

pub use cache::{pack_group, prefetch_row, range_of_rows, to_two_halves, transpose, widen};
use half::f16;
use half::slice::HalfFloatSliceExt;
use ork_driver_api::SharedSlice;
use ork_simd::scaling::{gain_to, largest_magnitude};
use ork_simd::vectorised;
pub use rotation::{Rotation, Scaled};
pub use softmax::{
    LARGEST_WEIGHT, Logits, blend, dot_floats, survey_mask, to_logits, to_weights,
    total_and_largest,
};
pub use sums::{add_widened, dot_and_magnitude, dot_and_square, squares, total_and_magnitude};

/// fp16 rows are scaled to just under 2^8: far from both overflow and the subnormals, whose
/// treatment by the NPU is undocumented.
const HALF_EXPONENT: i32 = 7;
/// Rows whose largest value is at least this lose nothing that matters if subnormals become zero.
const HALF_SAFE_MAGNITUDE: f32 = 1.0 / 128.0;
/// The bits of an f32 that fp16 has too.
const HALF_BITS: i32 = !0x1FFF;

/// Working space for one row, aligned for vectors.
#[derive(Default)]
pub struct RowScratch(Vec<Line>);

#[repr(C, align(64))]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Line([f32; 16]);

impl RowScratch {
    fn floats(&mut self, len: usize) -> &mut [f32] {
        self.0.resize(len.div_ceil(16), Line([0.0; 16]));
        &mut bytemuck::cast_slice_mut(&mut self.0)[..len]
    }
}

/// Rotates a row and rounds it to [`Rotation::depth`] int8 values, and returns their scale.
///
/// A row with a NaN or an infinity becomes zeros with a NaN scale, so the NPU never sees one.
pub fn to_int8(
    row: SharedSlice<f32>,
    rotation: Rotation,
    scratch: &mut RowScratch,
    out: &mut [i8],
) -> f32 {
    let rotated = scratch.floats(out.len());
    rotation.apply(row, rotated);
    let largest = largest_magnitude(rotated);
    if !largest.is_finite() {
        out.fill(0);
        return f32::NAN;
    }
    let gain = (127.0 / largest).min(f32::MAX);
    round(rotated, gain, out);
    if largest == 0.0 { 0.0 } else { gain.recip() }
}

/// Scales a row by a power of two into fp16's range, and returns the scale that undoes it.
///
/// A row that `was_half` already keeps a scale of 1 where that is safe. Rows that are not finite
/// are treated as in [`to_int8`].
pub fn to_half(
    row: SharedSlice<f32>,
    was_half: bool,
    scratch: &mut RowScratch,
    out: &mut [f16],
) -> f32 {
    // The row may be a client's, and must not change between measuring and converting it.
    let values = scratch.floats(out.len());
    row.copy_to(values);
    let largest = largest_magnitude(values);
    if !largest.is_finite() {
        out.fill(f16::ZERO);
        return f32::NAN;
    }
    let mut scale = 1.0;
    if largest != 0.0 && !(was_half && largest >= HALF_SAFE_MAGNITUDE) {
        let gain = half_gain(largest);
        multiply(values, gain);
        scale = gain.recip();
    }
    out.convert_from_f32_slice(values);
    scale
}

fn half_gain(largest: f32) -> f32 {
    gain_to(HALF_EXPONENT, largest)
}

vectorised! {

    fn multiply<S>(_s, values: &mut [f32], gain: f32) -> () {
        values.iter_mut().for_each(|value| *value *= gain);
    }

    fn round<S>(s, values: &[f32], gain: f32, out: &mut [i8]) -> () {
        let (gain, runs) = (s.splat_float(gain), bytemuck::cast_slice::<f32, [S::Floats; 4]>(values));
        for ([a, b, c, d], out) in runs.iter().zip(bytemuck::cast_slice_mut(out)) {
            let (a, b) = (s.fmul(s.load_floats(a), gain), s.fmul(s.load_floats(b), gain));
            let (c, d) = (s.fmul(s.load_floats(c), gain), s.fmul(s.load_floats(d), gain));
            *out = s.round_to_bytes([a, b, c, d]);
        }
    }

    /// Writes a row of Y from int32 sums and their scales, and returns the sums' wrapping total.
    pub fn scale_integers<S>(_s, sums: &[i32], columns: &[f32], row: f32, y: &mut [f32]) -> i32 {
        let mut total = 0i32;
        for ((y, &sum), column) in y.iter_mut().zip(sums).zip(columns) {
            total = total.wrapping_add(sum);
            *y = sum as f32 * column * row;
        }
        total
    }

    /// Writes a row of Y from fp32 sums and their scales.
    pub fn scale_floats<S>(_s, sums: &[f32], columns: &[f32], row: f32, y: &mut [f32]) -> () {
        for ((y, sum), column) in y.iter_mut().zip(sums).zip(columns) {
            *y = sum * column * row;
        }
    }

    /// The wrapping total of `sums`.
    pub fn total<S>(_s, sums: &[i32]) -> i32 {
        sums.iter().fold(0, |total, &sum| total.wrapping_add(sum))
    }

    /// The wrapping dot product.
    pub fn dot<S>(_s, row: &[i8], sums: &[i32]) -> i32 {
        let products = row.iter().zip(sums).map(|(&x, sum)| sum.wrapping_mul(x.into()));
        products.fold(0, i32::wrapping_add)
    }

    /// Adds a row of int8 weights to the sum of the rows before it.
    pub fn add_bytes<S>(_s, sums: &mut [i32], row: &[i8]) -> () {
        sums.iter_mut().zip(row).for_each(|(sum, &x)| *sum = sum.wrapping_add(x.into()));
    }

    /// Adds one slice's int32 results, wrapping.
    pub fn add_integers<S>(_s, sums: &mut [i32], part: &[i32]) -> () {
        sums.iter_mut().zip(part).for_each(|(sum, &x)| *sum = sum.wrapping_add(x));
    }

    /// Adds a multiple of some values, wrapping.
    pub fn add_multiples<S>(_s, sums: &mut [i32], values: &[i32], times: i32) -> () {
        sums.iter_mut().zip(values).for_each(|(sum, &x)| *sum = sum.wrapping_add(x.wrapping_mul(times)));
    }

    /// Adds one slice's fp32 results.
    pub fn add_floats<S>(_s, sums: &mut [f32], part: &[f32]) -> () {
        sums.iter_mut().zip(part).for_each(|(sum, x)| *sum += x);
    }

    /// Adds four rows of an int32 cube `height` rows high to four plain rows, wrapping.
    pub fn gather_integers<S>(_s, rows: &mut [i32], cube: &[i32], height: usize) -> () {
        gather(rows, cube, height, i32::wrapping_add);
    }

    /// Adds four rows of an fp32 cube `height` rows high to four plain rows.
    pub fn gather_floats<S>(_s, rows: &mut [f32], cube: &[f32], height: usize) -> () {
        gather(rows, cube, height, |a, b| a + b);
    }
}

#[inline(always)]
fn gather<T: Copy>(rows: &mut [T], cube: &[T], height: usize, add: impl Fn(T, T) -> T) {
    let rows = rows.as_chunks_mut::<4>().0;
    let atoms = rows.len() / 4;
    for (index, surface) in cube.as_chunks::<4>().0.chunks(height).enumerate() {
        for (row, atom) in surface[..4].iter().enumerate() {
            let sums = &mut rows[row * atoms + index];
            *sums = std::array::from_fn(|lane| add(sums[lane], atom[lane]));
        }
    }
}

#[cfg(test)]
mod tests {
    use ork_tensor::synthetic;

    use super::*;

    #[test]
    fn int8_rows_are_the_nearest_multiples_of_their_scale() {
        for k in [1, 64, 577, 2048] {
            let (row, rotation) = (synthetic::floats(k, 3), Rotation::new(k));
            let (mut rotated, mut out) = (vec![0.0; rotation.depth()], vec![0; rotation.depth()]);
            rotation.apply(row[..].into(), &mut rotated);
            let scale = to_int8(row[..].into(), rotation, &mut RowScratch::default(), &mut out);
            assert_eq!(out.iter().map(|code| code.abs()).max(), Some(127));
            for (&code, value) in out.iter().zip(rotated) {
                assert!((f32::from(code) - value / scale).abs() < 0.501);
            }
        }
    }

    #[test]
    fn rows_of_any_size_survive_and_rows_that_are_not_finite_become_zeros() {
        let scratch = &mut RowScratch::default();
        let (mut codes, mut halves) = ([1; 64], [f16::ONE; 2]);
        for size in [f32::MAX, 1e5, 1e-6, 1e-38] {
            let scale = to_half([size / 2.0, -size / 8.0][..].into(), false, scratch, &mut halves);
            assert!((halves[1].to_f32() * scale / size + 0.125).abs() < 1e-4, "{size}");
            assert!(
                to_int8([size; 64][..].into(), Rotation::new(64), scratch, &mut codes).is_finite()
            );
        }
        assert_eq!(to_half([0.5, 3.0][..].into(), true, scratch, &mut halves), 1.0);
        for bad in [f32::NAN, f32::NEG_INFINITY] {
            assert!(to_half([1.0, bad][..].into(), true, scratch, &mut halves).is_nan());
            assert!(to_int8([1.0, bad][..].into(), Rotation::new(2), scratch, &mut codes).is_nan());
            assert_eq!((codes, halves), ([0; 64], [f16::ZERO; 2]));
        }
    }

    #[test]
    fn sums_are_scaled_and_totalled_at_every_length() {
        for len in [1, 7, 33, 100] {
            let sums: Vec<i32> = (0..len).map(|index| i32::MAX - 128 * index).collect();
            let wrapped = sums.iter().map(|&sum| i64::from(sum)).sum::<i64>() << 32 >> 32;
            let mut y = vec![0.0; sums.len()];
            assert_eq!(i64::from(scale_integers(&sums, &[0.25; 100], 2.0, &mut y)), wrapped);
            assert_eq!(i64::from(total(&sums)), wrapped);
            assert_eq!(dot(&[-1; 100], &sums), total(&sums).wrapping_neg());
            assert!(y.iter().zip(sums).all(|(&y, sum)| y == sum as f32 / 2.0));
        }
    }
}

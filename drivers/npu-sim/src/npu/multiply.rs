//! The arithmetic: a dense A times a tiled B.
//!
//! A tile of B is one kernel group's columns by 32 steps of K, with K running fastest. So the natural
//! inner loop is a dot product, which needs no transposition and is as fast for one row as for many.

use std::array::from_fn;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::task::{Precision, Task};

/// The steps of K in a tile.
pub(super) const DEPTH: usize = 32;
/// The columns that the portable loops take at once.
const COLUMNS: usize = 4;

/// Returns the dense result's elements, packed into words.
pub(super) fn multiply(task: &Task, a: &[u8], b: &[u8]) -> Vec<u32> {
    let Task { precision, k, n, .. } = *task;
    let product = Product { k, n, group: precision.group() };
    match precision {
        Precision::Int8ToInt32 => bytemuck::cast_vec(product.of_int8(a, b)),
        Precision::Fp16ToFp32 => bytemuck::cast_vec(product.of_fp16(a, b)),
        Precision::Fp16ToFp16 => narrow(&product.of_fp16(a, b), |x| f16::from_f32(x).to_bits()),
        Precision::Int4ToInt16 => narrow(&product.of_int4(a, b), |x| {
            i16::try_from(x).unwrap_or(if x < 0 { i16::MIN } else { i16::MAX }).cast_unsigned()
        }),
    }
}

fn narrow<T: Copy>(wide: &[T], convert: impl Fn(T) -> u16) -> Vec<u32> {
    let pairs = wide.as_chunks::<2>().0.iter();
    pairs.map(|&[low, high]| u32::from(convert(low)) | u32::from(convert(high)) << 16).collect()
}

#[derive(Clone, Copy)]
struct Product {
    k: usize,
    n: usize,
    group: usize,
}

impl Product {
    fn of_int8(self, a: &[u8], b: &[u8]) -> Vec<i32> {
        #[cfg(target_arch = "x86_64")]
        if let Some(c) = super::vnni::multiply(a, b, self.k, self.n) {
            return c;
        }
        self.of_integers(a, b, 1, widen_int8)
    }

    fn of_int4(self, a: &[u8], b: &[u8]) -> Vec<i32> {
        self.of_integers(a, b, 2, |bytes, values| {
            for (byte, pair) in bytes.iter().zip(values.as_chunks_mut().0) {
                *pair = [byte << 4, *byte].map(|high| i16::from(high.cast_signed() >> 4));
            }
        })
    }

    fn of_integers(
        self,
        a: &[u8],
        b: &[u8],
        per_byte: usize,
        widen: fn(&[u8], &mut [i16]),
    ) -> Vec<i32> {
        let rows = a.len() * per_byte / self.k;
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: The CPU has the function's features.
            return self.tiled(rows, a, b, widen, |a, b| unsafe { x86::integer_dots(a, b) });
        }
        self.tiled(rows, a, b, widen, integer_dots)
    }

    fn of_fp16(self, a: &[u8], b: &[u8]) -> Vec<f32> {
        let rows = a.len() / 2 / self.k;
        let widen = |bytes: &[u8], values: &mut [f32]| {
            bytemuck::cast_slice::<u8, f16>(bytes).convert_to_f32_slice(values);
        };
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: The CPU has the function's features.
            return self.tiled(rows, a, b, widen, |a, b| unsafe { x86::float_dots_512(a, b) });
        } else if is_x86_feature_detected!("avx2") {
            // SAFETY: The CPU has the function's features.
            return self.tiled(rows, a, b, widen, |a, b| unsafe { x86::float_dots(a, b) });
        }
        self.tiled(rows, a, b, widen, float_dots)
    }

    /// Widens both operands, one kernel group of B at a time, and calls `dots` for every `ROWS` rows
    /// and [`COLUMNS`] columns.
    fn tiled<T: Copy + Default, Sum: Copy + Default, const ROWS: usize>(
        self,
        rows: usize,
        a: &[u8],
        b: &[u8],
        widen: impl Fn(&[u8], &mut [T]),
        dots: impl Fn([&[T]; ROWS], [&[T]; COLUMNS]) -> [[Sum; COLUMNS]; ROWS],
    ) -> Vec<Sum> {
        let Self { k, n, group } = self;
        let mut wide_a = vec![T::default(); rows * k];
        widen(a, &mut wide_a);
        let (mut tiles, mut columns) =
            (vec![T::default(); group * k], vec![T::default(); group * k]);
        let mut c = vec![Sum::default(); rows * n];
        for (index, packed) in b.chunks_exact(DEPTH * k).enumerate() {
            widen(packed, &mut tiles);
            for (piece, values) in tiles.as_chunks::<DEPTH>().0.iter().enumerate() {
                let start = piece % group * k + piece / group * DEPTH;
                columns[start..][..DEPTH].copy_from_slice(values);
            }
            for top in (0..rows).step_by(ROWS) {
                // Past the last row, the tile repeats it.
                let row: [usize; ROWS] = from_fn(|i| (top + i).min(rows - 1));
                let lines = row.map(|row| &wide_a[row * k..][..k]);
                for left in (0..group).step_by(COLUMNS) {
                    let sums = dots(lines, from_fn(|j| &columns[(left + j) * k..][..k]));
                    for (row, sums) in row.iter().zip(&sums) {
                        c[row * n + index * group + left..][..COLUMNS].copy_from_slice(sums);
                    }
                }
            }
        }
        c
    }
}

fn widen_int8(bytes: &[u8], values: &mut [i16]) {
    bytes.iter().zip(values).for_each(|(byte, value)| *value = byte.cast_signed().into());
}

#[inline(always)]
fn integer_dots([a]: [&[i16]; 1], b: [&[i16]; COLUMNS]) -> [[i32; COLUMNS]; 1] {
    let b = b.map(|column| &column[..a.len()]);
    let mut sums = [0i32; COLUMNS];
    for (step, &x) in a.iter().enumerate() {
        for (sum, column) in sums.iter_mut().zip(b) {
            *sum = sum.wrapping_add(i32::from(x).wrapping_mul(column[step].into()));
        }
    }
    [sums]
}

/// Floats cannot be reordered, so the lanes that the compiler vectorises over are spelled out.
#[inline(always)]
fn float_dots([a]: [&[f32]; 1], b: [&[f32]; COLUMNS]) -> [[f32; COLUMNS]; 1] {
    [b.map(|column| {
        let mut lanes = [0.0; DEPTH];
        for (x, y) in a.as_chunks::<DEPTH>().0.iter().zip(column.as_chunks::<DEPTH>().0) {
            lanes = from_fn(|lane| lanes[lane] + x[lane] * y[lane]);
        }
        lanes.iter().sum()
    })]
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::COLUMNS;

    #[target_feature(enable = "avx2")]
    pub fn integer_dots(a: [&[i16]; 1], b: [&[i16]; COLUMNS]) -> [[i32; COLUMNS]; 1] {
        super::integer_dots(a, b)
    }

    #[target_feature(enable = "avx2")]
    pub fn float_dots(a: [&[f32]; 1], b: [&[f32]; COLUMNS]) -> [[f32; COLUMNS]; 1] {
        super::float_dots(a, b)
    }

    #[target_feature(enable = "avx512f")]
    pub fn float_dots_512(a: [&[f32]; 4], b: [&[f32]; COLUMNS]) -> [[f32; COLUMNS]; 4] {
        assert!(a.iter().chain(&b).all(|line| line.len() == a[0].len()));
        let mut lanes = [[_mm512_setzero_ps(); COLUMNS]; 4];
        for step in 0..a[0].len() / 16 {
            let load = |line: &[f32]| bytemuck::cast(line.as_chunks::<16>().0[step]);
            let columns = [load(b[0]), load(b[1]), load(b[2]), load(b[3])];
            for (lanes, row) in lanes.iter_mut().zip(a) {
                let x = load(row);
                for (sum, y) in lanes.iter_mut().zip(columns) {
                    *sum = _mm512_fmadd_ps(x, y, *sum);
                }
            }
        }
        let mut sums = [[0.0; COLUMNS]; 4];
        for (sum, &lanes) in sums.as_flattened_mut().iter_mut().zip(lanes.as_flattened()) {
            *sum = _mm512_reduce_add_ps(lanes);
        }
        sums
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_portable_loops_agree_with_the_chosen_ones() {
        let mut random = fastrand::Rng::with_seed(1);
        let (rows, k, n) = (7, 96, 64);
        let mut bytes = |len| (0..len).map(|_| random.u8(..)).collect::<Vec<_>>();
        let (a, b) = (bytes(rows * k), bytes(k * n));
        let int8 = Product { k, n, group: 32 };
        assert_eq!(int8.of_int8(&a, &b), int8.tiled(rows, &a, &b, widen_int8, integer_dots));
        assert_eq!(int8.of_int8(&a, &b), int8.of_integers(&a, &b, 1, widen_int8));

        let halves = |bytes: &[u8]| bytes.iter().map(|&x| f16::from(x % 16)).collect::<Vec<_>>();
        let (a, b) = (halves(&a), halves(&b));
        let (a, b) = (bytemuck::cast_slice(&a), bytemuck::cast_slice(&b));
        let fp16 = Product { k, n, group: 16 };
        let widen = |bytes: &[u8], values: &mut [f32]| {
            bytemuck::cast_slice::<u8, f16>(bytes).convert_to_f32_slice(values);
        };
        assert_eq!(fp16.of_fp16(a, b), fp16.tiled(rows, a, b, widen, float_dots));
    }

    #[test]
    fn int4_has_its_even_element_in_the_low_nibble() {
        // A is 1, -2, 0, ...; every column of B is 3, 7, 0, ...
        let (mut a, mut column) = ([0; 16], [0; 16]);
        (a[0], column[0]) = (0xe1, 0x73);
        let c = Product { k: 32, n: 64, group: 64 }.of_int4(&a, &column.repeat(64));
        assert_eq!(c, [3 - 14; 64]);
    }
}

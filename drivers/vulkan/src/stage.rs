//! Writes rows of X as a kernel wants them. The host has to copy them anyway.

use half::f16;
use half::slice::HalfFloatSliceExt;
use ork_driver_api::Input;
use ork_simd::scaling::largest_magnitude;

use crate::range::{F16_TOP, magnitude};
use crate::weights::GROUP;

/// What a staged row holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    I8,
    F32,
    /// Scaled into the range of f16. The row's last word is its magnitude.
    ScaledF16,
    /// f32: each value less three times the one that meets the next digit of the same ternary byte.
    TritCoefficients,
}

impl Form {
    /// Rows are padded with zeros to a multiple of this many 16-byte chunks.
    pub const PADDING_CHUNKS: usize = 32;

    pub fn element_bytes(self) -> usize {
        match self {
            Self::I8 => 1,
            Self::ScaledF16 => 2,
            Self::F32 | Self::TritCoefficients => 4,
        }
    }

    /// Bytes from one row to the next. A cache line for the magnitude keeps rows aligned, and their
    /// distance off the powers of two that share a memory channel.
    pub fn pitch(self, k: usize) -> usize {
        (k * self.element_bytes()).next_multiple_of(16 * Self::PADDING_CHUNKS) + 128
    }

    /// Fills one pitch. `out` may be uncached, so it is never read.
    pub fn write(self, x: &Input, row: usize, out: &mut [u8], scratch: &mut Vec<f32>) {
        let (values, padding) = out.split_at_mut(x.layout().columns * self.element_bytes());
        padding.fill(0);
        match self {
            Self::I8 => x.row::<i8>(row).copy_to(bytemuck::cast_slice_mut(values)),
            Self::F32 => x.floats(row, scratch).copy_to(bytemuck::cast_slice_mut(values)),
            Self::ScaledF16 => {
                let magnitude =
                    narrow(x.row_as_f32(row, scratch), bytemuck::cast_slice_mut(values));
                *padding.last_chunk_mut().expect("a pitch has room") = magnitude.to_le_bytes();
            }
            Self::TritCoefficients => {
                trit_coefficients(x.row_as_f32(row, scratch), bytemuck::cast_slice_mut(values));
            }
        }
    }
}

/// Scales a row into f16, and returns its magnitude.
fn narrow(row: &[f32], out: &mut [f16]) -> f32 {
    let magnitude = magnitude(largest_magnitude(row));
    let scale = F16_TOP / magnitude;
    let mut scaled = [0.0; 256];
    for (row, out) in row.chunks(scaled.len()).zip(out.chunks_mut(scaled.len())) {
        scaled.iter_mut().zip(row).for_each(|(scaled, value)| *scaled = value * scale);
        out.convert_from_f32_slice(&scaled[..row.len()]);
    }
    magnitude
}

/// A byte's digits lie two apart in runs of ten, or at the ends of four successive groups.
fn trit_coefficients(row: &[f32], out: &mut [f32]) {
    const BLOCK: usize = 4 * GROUP;
    let next_digit: [usize; BLOCK] = const {
        let mut next = [BLOCK; BLOCK];
        let mut e = 0;
        while e < BLOCK {
            match e % GROUP {
                0..8 | 10..18 | 20..28 => next[e] = e + 2,
                30.. => next[e] = e + GROUP,
                _ => {}
            }
            e += 1;
        }
        next
    };
    for (x, out) in row.as_chunks::<BLOCK>().0.iter().zip(out.as_chunks_mut().0) {
        *out = std::array::from_fn::<_, BLOCK, _>(|e| {
            x[e] - 3.0 * x.get(next_digit[e]).unwrap_or(&0.0)
        });
    }
}

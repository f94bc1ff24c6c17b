//! A vector's operands, laid out for the NPU, and the check of its result.

use anyhow::{Result, ensure};
use half::f16;

use crate::vectors::{Element, Layout, Vector};

pub struct Operands<'a> {
    vector: &'a Vector,
    pub a: Vec<u8>,
    pub b: Vec<u8>,
    /// The output's memory before the run.
    pub c: Vec<u8>,
}

impl Element {
    fn bits(self) -> usize {
        match self {
            Self::Int4 => 4,
            Self::Int8 => 8,
            Self::Int16 | Self::Fp16 => 16,
            Self::Int32 | Self::Fp32 => 32,
        }
    }

    /// Element `index` of matrix 1 (A) or 2 (B). Floats are small integers, so that sums are exact.
    fn generate(self, matrix: usize, index: usize) -> i32 {
        let x = ((index + 1) * 0x9e37_79b1 + matrix * 0x85eb_ca77) & 0xffff_ffff;
        let top = i32::from(((x ^ x >> 15) * 0x2c1b_3c6d).to_le_bytes()[3]);
        if self == Self::Int8 { top - 128 } else { top % 16 - 8 }
    }

    fn store(self, value: i32, index: usize, image: &mut [u8]) {
        let bytes = match self {
            Self::Int4 => {
                return image[index / 2] |= (value.to_le_bytes()[0] & 15) << (index % 2 * 4);
            }
            Self::Int8 | Self::Int32 => value.to_le_bytes(),
            Self::Int16 => value.clamp(i16::MIN.into(), i16::MAX.into()).to_le_bytes(),
            Self::Fp16 => u32::from(f16::from_f32(value as f32).to_bits()).to_le_bytes(),
            Self::Fp32 => (value as f32).to_le_bytes(),
        };
        let size = self.bits() / 8;
        image[index * size..][..size].copy_from_slice(&bytes[..size]);
    }
}

/// The place of an element of A or C, whose rows have `width` elements.
fn place(vector: &Vector, element: Element, width: usize, row: usize, column: usize) -> usize {
    let (atom, height) = (128 / element.bits(), vector.cube_rows.unwrap_or(vector.m));
    match vector.layout {
        Layout::Cube => column / atom * height * atom + row * atom + column % atom,
        _ => row * width + column,
    }
}

impl<'a> Operands<'a> {
    pub fn new(vector: &'a Vector) -> Self {
        let Vector { m, k, n, dtype, out, .. } = *vector;
        let image = |element: Element, width: usize| {
            vec![0; (place(vector, element, width, m - 1, width - 1) + 1) * element.bits() / 8]
        };
        let (mut a, mut b) = (image(dtype, k), vec![0; k * n * dtype.bits() / 8]);
        for index in 0..m * k {
            let at = place(vector, dtype, k, index / k, index % k);
            dtype.store(dtype.generate(1, index), at, &mut a);
        }
        let group = 256 / dtype.bits();
        for index in 0..k * n {
            let (step, column) = (index / n, index % n);
            let tile = column / group * group * k + step / 32 * 32 * group;
            dtype.store(dtype.generate(2, index), tile + column % group * 32 + step % 32, &mut b);
        }
        Self { vector, a, b, c: image(out, n) }
    }

    /// Compares the output's memory with the vector's checksums, or else with a plain product.
    pub fn check(&self, image: &[u8]) -> Result<()> {
        let Vector { m, n, out, ref check, .. } = *self.vector;
        let size = out.bits() / 8;
        let places = (0..m * n).map(|index| place(self.vector, out, n, index / n, index % n));
        let c: Vec<u8> = places.flat_map(|at| &image[at * size..][..size]).copied().collect();
        for (name, bytes, expected) in [
            ("A's image", &self.a[..], check.a_image_crc32),
            ("B's image", &self.b, check.b_image_crc32),
            ("C's image", image, check.c_image_crc32),
            ("C", &c, check.c_crc32),
        ] {
            let crc = crc32fast::hash(bytes) as usize;
            ensure!(expected.is_none_or(|hex| hex.0 == crc), "{name} has the wrong CRC, {crc:08x}");
        }
        ensure!(check.c_crc32.is_some() || c == self.product(), "C is not the product");
        Ok(())
    }

    fn product(&self) -> Vec<u8> {
        let Vector { m, k, n, dtype, out, .. } = *self.vector;
        let mut c = vec![0; m * n * out.bits() / 8];
        for index in 0..m * n {
            let (row, column) = (index / n, index % n);
            let term =
                |step| dtype.generate(1, row * k + step) * dtype.generate(2, step * n + column);
            out.store((0..k).map(term).sum(), index, &mut c);
        }
        c
    }
}

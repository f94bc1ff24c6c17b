//! Takes a row's blocks apart into the codes and scales of its [`Format`](super::Format).

use std::array;

use half::f16;
use ork_tensor::WeightType;

/// One row of a block type.
#[derive(Default)]
pub struct Fields {
    /// A byte for each weight.
    pub codes: Vec<u8>,
    pub fine: Vec<u16>,
    pub coarse: Vec<u32>,
}

impl Fields {
    /// Replaces the fields with those of `row`.
    pub fn read(&mut self, ty: WeightType, row: &[u8]) {
        self.codes.clear();
        self.fine.clear();
        self.coarse.clear();
        for block in row.chunks_exact(ty.block_bytes()) {
            let start = self.codes.len();
            self.codes.resize(start + ty.block_weights(), 0);
            read_codes(ty, block, &mut self.codes[start..]);
            self.read_scales(ty, block);
        }
    }

    fn read_scales(&mut self, ty: WeightType, block: &[u8]) {
        use WeightType::*;
        let half = |at: usize| u16::from_le_bytes([block[at], block[at + 1]]);
        let halves = |at: usize| u32::from(half(at)) | u32::from(half(at + 2)) << 16;
        let mut grouped = |coarse: u32, bytes: [u8; 16]| {
            self.coarse.push(coarse);
            self.fine.extend(bytes.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair)));
        };
        match ty {
            Q2_K => grouped(halves(80), array::from_fn(|g| block[g])),
            Q6_K => grouped(half(208).into(), array::from_fn(|g| block[192 + g])),
            Q3_K => {
                let mut scales = [0; 16];
                or_fields::<4, 8>(&block[96..104], 0, &mut scales);
                or_fields::<2, 4>(&block[104..108], 4, &mut scales);
                grouped(half(108).into(), scales.map(|scale| scale.wrapping_sub(32)));
            }
            IQ4_XS => {
                let mut scales = [0; 8];
                or_fields::<4, 1>(&block[4..8], 0, &mut scales);
                or_fields::<2, 1>(&block[2..4], 4, &mut scales);
                grouped(half(0).into(), array::from_fn(|i| scales[i / 2].wrapping_sub(32)));
            }
            Q4_K | Q5_K => {
                let six_bits = |i: usize| match (i / 2, 4 * (i % 2)) {
                    (g @ 0..4, minimum) => block[4 + minimum + g] & 63,
                    (g, minimum) => (block[8 + g] >> minimum) & 15 | (block[minimum + g] >> 6) << 4,
                };
                grouped(halves(0), array::from_fn(six_bits));
            }
            Q4_1 | Q5_1 => self.coarse.push(halves(0)),
            PTQ1_0 => self.coarse.push(half(26).into()),
            TQ1_0 => self.coarse.extend([u32::from(half(52)); 2]),
            TQ2_0 => self.fine.extend([half(64); 2]),
            MXFP4 => self.fine.push(match u16::from(block[0]) {
                subnormal @ 0..2 => 0x20 << subnormal,
                exponent => (exponent - 1) << 7,
            }),
            NVFP4 => {
                let pairs = block[..4].as_chunks::<2>().0.iter();
                self.fine.extend(pairs.map(|pair| u16::from_le_bytes(pair.map(short_half))));
            }
            _ => self.fine.push(half(0)),
        }
    }
}

/// An NVFP4 scale as bits 7 to 14 of an f16.
///
/// The scale's own bits would do with a factor of 128, but the smallest would then be subnormal, and
/// a device may flush those to zero. The byte that would be NaN counts as zero.
fn short_half(scale: u8) -> u8 {
    let bits = if scale == 0x7f { 0 } else { u16::from(scale & 0x7f) << 7 };
    let value = 128.0 * f16::from_bits(bits).to_f32();
    (f16::from_f32(value).to_bits() >> 7).to_le_bytes()[0]
}

fn read_codes(ty: WeightType, block: &[u8], codes: &mut [u8]) {
    use WeightType::*;
    match ty {
        Q8_0 => codes.iter_mut().zip(&block[2..]).for_each(|(code, byte)| *code = byte ^ 0x80),
        Q4_0 | Q4_1 | IQ4_NL | MXFP4 => or_fields::<4, 16>(&block[block.len() - 16..], 0, codes),
        Q5_0 | Q5_1 => {
            let (high, low) = block[block.len() - 20..].split_at(4);
            or_fields::<4, 16>(low, 0, codes);
            or_fields::<1, 1>(high, 4, codes);
        }
        Q2_K => or_fields::<2, 32>(&block[16..80], 0, codes),
        Q3_K => {
            or_fields::<2, 32>(&block[32..96], 0, codes);
            or_fields::<1, 32>(&block[..32], 2, codes);
        }
        Q4_K => or_fields::<4, 32>(&block[16..], 0, codes),
        Q5_K => {
            or_fields::<4, 32>(&block[48..], 0, codes);
            or_fields::<1, 32>(&block[16..48], 4, codes);
        }
        Q6_K => {
            or_fields::<4, 64>(&block[..128], 0, codes);
            or_fields::<2, 32>(&block[128..192], 4, codes);
        }
        IQ4_XS => or_fields::<4, 16>(&block[8..], 0, codes),
        NVFP4 => or_fields::<4, 8>(&block[4..], 0, codes),
        TQ2_0 => or_fields::<2, 32>(&block[..64], 0, codes),
        Q2_0 | PQ2_0 => or_fields::<2, 1>(&block[2..], 0, codes),
        Q1_0 => or_fields::<1, 1>(&block[2..], 0, codes),
        PTQ1_0 => read_trits(block, 16, codes),
        TQ1_0 => read_trits(block, 32, codes),
        _ => unreachable!("{ty} has no blocks"),
    }
}

/// ORs fields of `BITS` into `codes` at bit `shift`. Each run of `RUN` bytes gives its lowest fields,
/// then its next lowest, and so on.
fn or_fields<const BITS: usize, const RUN: usize>(bytes: &[u8], shift: u32, codes: &mut [u8]) {
    let runs = bytes.as_chunks::<RUN>().0;
    for (run, codes) in runs.iter().zip(codes.as_chunks_mut::<RUN>().0.chunks_exact_mut(8 / BITS)) {
        for (field, codes) in codes.iter_mut().enumerate() {
            for (code, byte) in codes.iter_mut().zip(run) {
                *code |= ((byte >> (field * BITS)) & ((1 << BITS) - 1)) << shift;
            }
        }
    }
}

/// Reads the three runs of a ternary block, of which the first is `width` bytes.
fn read_trits(block: &[u8], width: usize, codes: &mut [u8]) {
    let mut codes = codes.iter_mut();
    for (at, len, digits) in [(0, width, 5), (width, width / 2, 5), (width * 3 / 2, width / 8, 4)] {
        for digit in 0..digits {
            for (byte, code) in block[at..at + len].iter().zip(&mut codes) {
                *code = (3 * u16::from(byte.wrapping_mul(3u8.pow(digit)))).to_be_bytes()[0];
            }
        }
    }
}

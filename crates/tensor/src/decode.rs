//! The reference decoders, which define what each type's bytes mean.

use half::{bf16, f16};

use crate::{CodeBook, WeightType};

impl WeightType {
    /// The values that the four-bit codes of `iq4_nl` and `iq4_xs` stand for.
    pub const IQ4_LEVELS: [i8; 16] =
        [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
    /// The values that the four-bit codes of `mxfp4` and `nvfp4` stand for, doubled to make them whole.
    pub const MXFP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

    /// Decodes whole blocks into `out`.
    ///
    /// # Panics
    /// If `bytes` and `out` do not hold the same whole number of blocks.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        assert!(
            out.len().is_multiple_of(self.block_weights())
                && self.row_bytes(out.len()) == bytes.len(),
            "{} bytes of {self} are not {} weights",
            bytes.len(),
            out.len(),
        );
        /// `weight` is the formula for element `e` of block `b`.
        macro_rules! decoders {
            (|$b:ident, $e:pat_param| $($ty:ident => $weight:expr,)*) => {
                match self {$(
                    Self::$ty => {
                        let blocks = bytes.as_chunks::<{ Self::$ty.block_bytes() }>().0;
                        let outs = out.as_chunks_mut::<{ Self::$ty.block_weights() }>().0;
                        for (block, out) in blocks.iter().zip(outs) {
                            let $b = Block(block);
                            #[allow(unused_variables, reason = "some blocks have one element")]
                            for ($e, out) in out.iter_mut().enumerate() {
                                *out = $weight;
                            }
                        }
                    }
                )*}
            };
        }
        decoders! { |b, e|
            I8 => b.signed(0),
            F32 => f32::from_le_bytes(b.array(0)),
            F16 => b.half(0),
            BF16 => bf16::from_le_bytes(b.array(0)).to_f32(),
            Q8_0 => b.half(0) * b.signed(2 + e),
            Q4_0 => b.half(0) * less(b.nibble(2, e), 8),
            Q4_1 => b.half(0) * f32::from(b.nibble(4, e)) + b.half(2),
            Q5_0 => b.half(0) * less(b.nibble(6, e) + 16 * b.bit(2, e), 16),
            Q5_1 => b.half(0) * f32::from(b.nibble(8, e) + 16 * b.bit(4, e)) + b.half(2),
            Q2_K => b.q2_k(e),
            Q3_K => b.q3_k(e),
            Q4_K => b.scale_and_shift(e / 32, b.striped_nibble(16, e)),
            Q5_K => b.scale_and_shift(e / 32, b.striped_nibble(48, e) + 16 * b.striped_bit(16, e)),
            Q6_K => b.q6_k(e),
            IQ4_NL => b.half(0) * level(&Self::IQ4_LEVELS, b.nibble(2, e)),
            IQ4_XS => b.iq4_xs(e),
            TQ1_0 => b.half(52) * less(b.trit(32, e), 1),
            TQ2_0 => b.half(64) * less(b.striped_pair(0, e), 1),
            MXFP4 => b.power_of_two(0) * level(&Self::MXFP4_LEVELS, b.nibble(1, e)),
            Q1_0 => b.half(0) * less(2 * b.bit(2, e), 1),
            Q2_0 => b.half(0) * less(b.field(2 + e / 4, 2, e % 4), 1),
            PQ2_0 => b.half(0) * less(b.field(2 + e / 4, 2, e % 4), 1),
            PTQ1_0 => b.half(26) * less(b.trit(16, e), 1),
            IQ1_S => b.iq1_s(e),
            IQ1_M => b.iq1_m(e),
            IQ2_XXS => b.iq2_xxs(e),
            IQ2_XS => b.iq2_xs(e),
            IQ2_S => b.iq2_s(e),
            IQ3_XXS => b.iq3_xxs(e),
            IQ3_S => b.iq3_s(e),
            NVFP4 => b.nvfp4(e),
        }
    }

    /// Decodes whole blocks into a new vector.
    pub fn decode_to_vec(self, bytes: &[u8]) -> Vec<f32> {
        let mut out = vec![0.0; bytes.len() / self.block_bytes() * self.block_weights()];
        self.decode(bytes, &mut out);
        out
    }
}

#[inline(always)]
fn less(code: u8, zero: u8) -> f32 {
    f32::from(i16::from(code) - i16::from(zero))
}

#[inline(always)]
fn level(levels: &[i8; 16], code: u8) -> f32 {
    f32::from(levels[usize::from(code)])
}

/// One block's bytes. `at` is an offset into them and `e` an element's index.
#[derive(Clone, Copy)]
struct Block<'a>(&'a [u8]);

impl Block<'_> {
    #[inline(always)]
    fn array<const N: usize>(self, at: usize) -> [u8; N] {
        std::array::from_fn(|i| self.0[at + i])
    }

    /// The `const` conversion is inlined, so it is done once a block and not once an element.
    #[inline(always)]
    fn half(self, at: usize) -> f32 {
        f16::from_le_bytes(self.array(at)).to_f32_const()
    }

    /// 2 to the power of the byte less 128, which is subnormal for the bytes 0 and 1.
    #[inline(always)]
    fn power_of_two(self, at: usize) -> f32 {
        let exponent = u32::from(self.0[at]);
        f32::from_bits(if exponent < 2 { 1 << (21 + exponent) } else { (exponent - 1) << 23 })
    }

    #[inline(always)]
    fn signed(self, at: usize) -> f32 {
        f32::from(self.0[at].cast_signed())
    }

    /// Field number `index` of a byte that is cut into fields of `width` bits.
    #[inline(always)]
    fn field(self, at: usize, width: usize, index: usize) -> u8 {
        (self.0[at] >> (width * index)) & ((1 << width) - 1)
    }

    #[inline(always)]
    fn bit(self, at: usize, e: usize) -> u8 {
        self.field(at + e / 8, 1, e % 8)
    }

    #[inline(always)]
    fn nibble(self, at: usize, e: usize) -> u8 {
        self.field(at + e % 16, 4, e / 16)
    }

    // In the striped layouts, 32 neighbouring elements share a bit position in 32 bytes.

    #[inline(always)]
    fn striped_bit(self, at: usize, e: usize) -> u8 {
        self.field(at + e % 32, 1, e / 32)
    }

    #[inline(always)]
    fn striped_pair(self, at: usize, e: usize) -> u8 {
        self.field(at + 32 * (e / 128) + e % 32, 2, e / 32 % 4)
    }

    #[inline(always)]
    fn striped_nibble(self, at: usize, e: usize) -> u8 {
        self.field(at + 32 * (e / 64) + e % 32, 4, e / 32 % 2)
    }

    /// A byte is a base-3 fraction of 256. The bytes form runs of `width`, `width / 2` and
    /// `width / 8`, and a byte's digits are one run's width apart.
    #[inline(always)]
    fn trit(self, width: usize, e: usize) -> u8 {
        let (at, width) = match e {
            _ if e < 5 * width => (0, width),
            _ if e < 5 * (width + width / 2) => (width, width / 2),
            _ => (width + width / 2, width / 8),
        };
        let e = e - 5 * at;
        let fraction = self.0[at + e % width].wrapping_mul([1, 3, 9, 27, 81][e / width]);
        (3 * u16::from(fraction)).to_be_bytes()[0]
    }

    #[inline(always)]
    fn q2_k(self, e: usize) -> f32 {
        let [scale, minimum] = [0, 1].map(|half| f32::from(self.field(e / 16, 4, half)));
        self.half(80) * scale * f32::from(self.striped_pair(16, e)) - self.half(82) * minimum
    }

    #[inline(always)]
    fn q3_k(self, e: usize) -> f32 {
        let g = e / 16;
        let scale = self.field(96 + g % 8, 4, g / 8) + 16 * self.field(104 + g % 4, 2, g / 4);
        let code = self.striped_pair(32, e) + 4 * self.striped_bit(0, e);
        self.half(108) * less(scale, 32) * less(code, 4)
    }

    /// Applies the six-bit scale and minimum of group `g` of a `q4_k` or `q5_k` block.
    #[inline(always)]
    fn scale_and_shift(self, g: usize, code: u8) -> f32 {
        let [scale, minimum] = [0, 1].map(|half| match g {
            0..4 => self.field(4 + 4 * half + g, 6, 0),
            _ => self.field(8 + g, 4, half) + 16 * self.field(4 * half + g, 2, 3),
        });
        self.half(0) * f32::from(scale) * f32::from(code) - self.half(2) * f32::from(minimum)
    }

    #[inline(always)]
    fn q6_k(self, e: usize) -> f32 {
        let low = self.field(64 * (e / 128) + e % 64, 4, e / 64 % 2);
        self.half(208) * self.signed(192 + e / 16) * less(low + 16 * self.striped_pair(128, e), 32)
    }

    #[inline(always)]
    fn iq4_xs(self, e: usize) -> f32 {
        let g = e / 32;
        let scale = self.field(4 + g / 2, 4, g % 2) + 16 * self.field(2 + g / 4, 2, g % 4);
        self.half(0)
            * less(scale, 32)
            * level(&WeightType::IQ4_LEVELS, self.nibble(8 + 16 * g, e % 32))
    }
}

/// The types whose codes are entries of a [`CodeBook`], with a sign for each weight; and `nvfp4`.
impl Block<'_> {
    /// `count` bits, of which the first is bit `from` of the bytes from `at` on.
    #[inline(always)]
    fn bits(self, at: usize, from: usize, count: usize) -> u16 {
        let (first, last) = (self.0[at + from / 8], self.0[at + (from + count - 1) / 8]);
        u16::from_le_bytes([first, last]) >> (from % 8) & ((1 << count) - 1)
    }

    /// A scale of `count` bits, which stands for an odd number.
    #[inline(always)]
    fn odd(self, at: usize, from: usize, count: usize) -> f32 {
        f32::from(2 * self.bits(at, from, count) + 1)
    }

    /// An entry whose low byte is at `at`, and which has these bits above it.
    #[inline(always)]
    fn entry(self, at: usize, top: u16) -> usize {
        usize::from(self.0[at]) | usize::from(top) << 8
    }

    #[inline(always)]
    fn sign(self, at: usize, bit: usize) -> f32 {
        [1.0, -1.0][usize::from(self.bits(at, bit, 1))]
    }

    /// Seven bits give the signs of eight weights, of which an even number are negative.
    #[inline(always)]
    fn even_sign(self, at: usize, from: usize, e: usize) -> f32 {
        let seven = self.bits(at, from, 7);
        let eight = u32::from(seven) | seven.count_ones() << 7;
        if eight >> (e % 8) & 1 == 0 { 1.0 } else { -1.0 }
    }

    #[inline(always)]
    fn iq1_s(self, e: usize) -> f32 {
        let group = 34 + 2 * (e / 32);
        let entry = self.entry(2 + e / 8, self.bits(group, 3 * (e / 8 % 4), 3));
        let level = CodeBook::IQ1_S.level(entry, e) + self.sign(group, 15) / 8.0;
        self.half(0) * self.odd(group, 12, 3) * level
    }

    /// The block's f16 is in the top nibbles of its four words of scales.
    #[inline(always)]
    fn iq1_m(self, e: usize) -> f32 {
        let unit = (0..4).fold(0, |unit, i| unit | self.bits(48 + 2 * i, 12, 4) << (4 * i));
        let entry = self.entry(e / 8, self.bits(32, 4 * (e / 8), 3));
        let level = CodeBook::IQ1_S.level(entry, e) + self.sign(32, 4 * (e / 8) + 3) / 8.0;
        f16::from_bits(unit).to_f32_const()
            * self.odd(48 + 2 * (e / 64), 3 * (e / 16 % 4), 3)
            * level
    }

    #[inline(always)]
    fn iq2_xxs(self, e: usize) -> f32 {
        let (group, run) = (2 + 8 * (e / 32), e / 8 % 4);
        let level = CodeBook::IQ2_XXS.level(self.entry(group + run, 0), e);
        self.half(0) / 8.0
            * self.odd(group + 4, 28, 4)
            * level
            * self.even_sign(group + 4, 7 * run, e)
    }

    #[inline(always)]
    fn iq2_xs(self, e: usize) -> f32 {
        let run = 2 + 2 * (e / 8);
        let level = CodeBook::IQ2_XS.level(self.bits(run, 0, 9).into(), e);
        self.half(0) / 8.0 * self.odd(66, 4 * (e / 16), 4) * level * self.even_sign(run, 9, e)
    }

    #[inline(always)]
    fn iq2_s(self, e: usize) -> f32 {
        let level = CodeBook::IQ2_S.level(self.entry(2 + e / 8, self.bits(66, 2 * (e / 8), 2)), e);
        self.half(0) / 8.0 * self.odd(74, 4 * (e / 16), 4) * level * self.sign(34, e)
    }

    #[inline(always)]
    fn iq3_xxs(self, e: usize) -> f32 {
        let (group, level) =
            (66 + 4 * (e / 32), CodeBook::IQ3_XXS.level(self.entry(2 + e / 4, 0), e));
        self.half(0) / 4.0
            * self.odd(group, 28, 4)
            * level
            * self.even_sign(group, 7 * (e / 8 % 4), e)
    }

    #[inline(always)]
    fn iq3_s(self, e: usize) -> f32 {
        let level = CodeBook::IQ3_S.level(self.entry(2 + e / 4, self.bits(66, e / 4, 1)), e);
        self.half(0) * self.odd(106, 4 * (e / 32), 4) * level * self.sign(74, e)
    }

    /// A scale has four bits of exponent and three of mantissa. What would be NaN counts as zero.
    #[inline(always)]
    fn nvfp4(self, e: usize) -> f32 {
        let (exponent, mantissa) = (self.bits(e / 16, 3, 4), self.bits(e / 16, 0, 3));
        let whole = if exponent == 0 { mantissa } else { 8 + mantissa };
        let scale = f32::from(whole) * f32::from(1u16 << exponent.max(1)) / 2048.0;
        let code = self.field(4 + 8 * (e / 16) + e % 8, 4, e / 8 % 2);
        (if self.0[e / 16] == 0x7F { 0.0 } else { scale }) * level(&WeightType::MXFP4_LEVELS, code)
    }
}

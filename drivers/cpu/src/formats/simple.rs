//! The types with at most one scale in a block.

use ork_simd::{BIAS, Simd};
use ork_tensor::WeightType;

use super::{Block, Codes, Floats, signed_zero};
use crate::layout::{Field, Layout};
use crate::pieces::{Compact, NONE, Piece};

layouts! {
    F32, 32: Word * 32;
    F16, 32: Half * 32;
    BF16, 32: Half * 32;
    I8, 32: Signed * 8;
    Q8_0, 32: Half * 1, Signed * 8;
    Q4_0, 32: Half * 1, Word * 4;
    Q4_1, 32: Half * 2, Word * 4;
    Q5_0, 32: Half * 1, Bits * 1, Word * 4;
    Q5_1, 32: Half * 2, Bits * 1, Word * 4;
    IQ4_NL, 32: Half * 1, Word * 4;
    MXFP4, 32: Byte * 1, Word * 4;
    Q1_0, 128: Half * 1, Bits * 4;
    Q2_0, 64: Half * 1, Pairs * 4;
    PQ2_0, 128: Half * 1, Pairs * 8;
    TQ2_0, 256: Word * 16, Half * 1 => Compact::new(0, Self::BITS, #[inline(always)] |e| {
        [Piece::striped(0, 2, e), NONE, NONE]
    });
    TQ1_0, 256: Unsigned * 13, Half * 1;
    NVFP4, 64: Word * 9;
    PTQ1_0, 128: Unsigned * 6, Half * 2;
}

impl Floats for F32 {
    decoders! { fn value(b, e) = b.word(4 * e); }
}

impl Floats for F16 {
    decoders! { fn value(b, e) = b.half(2 * e); }
}

impl Floats for BF16 {
    decoders! { fn value(b, e) = b.s.shl(b.short(2 * e), 16); }
}

impl Codes for I8 {
    const BITS: usize = 8;
    const ZERO: u8 = BIAS;
    decoders! {
        fn codes(b, e) = b.word(e);
        fn scale(b, _) = b.s.splat_float(1.0);
    }
}

impl Codes for Q8_0 {
    const BITS: usize = 8;
    const ZERO: u8 = BIAS;
    decoders! {
        fn codes(b, e) = b.word(2 + e);
        fn scale(b, _) = b.half(0);
    }
}

impl Codes for Q4_0 {
    const BITS: usize = 4;
    const ZERO: u8 = 8;
    decoders! {
        fn codes(b, e) = b.nibbles(2, e);
        fn scale(b, _) = b.half(0);
    }
}

impl Codes for Q4_1 {
    const BITS: usize = 4;
    const OFFSETS: bool = true;
    decoders! {
        fn codes(b, e) = b.nibbles(4, e);
        fn scale(b, _) = b.half(0);
        fn offset(b, _) = b.half(2);
    }
}

impl Codes for Q5_0 {
    const BITS: usize = 5;
    const ZERO: u8 = 16;
    decoders! {
        fn codes(b, e) = b.topped((6 + e % 16, e / 16), 1, (2, e / 4));
        fn scale(b, _) = b.half(0);
    }
}

impl Codes for Q5_1 {
    const BITS: usize = 5;
    const OFFSETS: bool = true;
    decoders! {
        fn codes(b, e) = b.topped((8 + e % 16, e / 16), 1, (4, e / 4));
        fn scale(b, _) = b.half(0);
        fn offset(b, _) = b.half(2);
    }
}

impl Codes for IQ4_NL {
    const BITS: usize = 8;
    const ZERO: u8 = BIAS;
    decoders! {
        fn codes(b, e) = b.levels::<Self>(WeightType::IQ4_LEVELS, b.nibbles(2, e));
        fn scale(b, _) = b.half(0);
    }
}

impl Codes for MXFP4 {
    const BITS: usize = 5;
    const ZERO: u8 = signed_zero(5);
    decoders! {
        fn codes(b, e) = b.levels::<Self>(WeightType::MXFP4_LEVELS, b.nibbles(1, e));
        // 2^(exponent - 128) as a product of two normal floats, since it may be subnormal.
        fn scale(b, _) = {
            let (s, exponent) = (b.s, b.s.add(b.byte(0), b.s.splat(126)));
            let half = s.shr(exponent, 1);
            s.fmul(s.shl(half, 23), s.shl(s.sub(exponent, half), 23))
        };
    }
}

impl Codes for NVFP4 {
    const BITS: usize = 5;
    const ZERO: u8 = signed_zero(5);
    const HALVES: bool = true;
    const GROUPS_DIFFER: bool = true;
    decoders! {
        fn codes(b, e) = {
            let numbers = b.quad(4 + 8 * (e / 16) + e % 8, 4, e / 8 % 2);
            b.levels::<Self>(WeightType::MXFP4_LEVELS, numbers)
        };
        // It is halved, since the levels are doubled. What would be NaN counts as zero.
        fn scale(b, e) = {
            let (s, byte) = (b.s, b.s.byte(b.word(0), e / 16));
            let is_number = s.less(s.splat(0), s.xor(byte, s.splat(0x7F)));
            s.and(b.small_float(byte, [4, 3], 7 + 1), is_number)
        };
    }
}

impl Codes for Q1_0 {
    const BITS: usize = 2;
    const ZERO: u8 = 1;
    decoders! {
        fn codes(b, e) = b.s.byte_bits(b.word(2 + 4 * (e / 32)), e / 4 % 8, 1, 1);
        fn scale(b, _) = b.half(0);
    }
}

impl Codes for Q2_0 {
    const BITS: usize = 2;
    const ZERO: u8 = 1;
    decoders! {
        fn codes(b, e) = b.quad(2 + 4 * (e / 16), 2, e / 4 % 4);
        fn scale(b, _) = b.half(0);
    }
}

impl Codes for PQ2_0 {
    const BITS: usize = 2;
    const ZERO: u8 = 1;
    decoders! {
        fn codes(b, e) = Q2_0::codes(b, e);
        fn scale(b, _) = b.half(0);
    }
}

impl Codes for TQ2_0 {
    const BITS: usize = 2;
    const ZERO: u8 = 1;
    decoders! {
        fn codes(b, e) = b.compacted(0, 2, e);
        fn scale(b, _) = b.half(64);
    }
}

/// Bytes as base-3 fractions of 256, without their first `digits` digits. Three times 128 is 128
/// again in a byte, so the offset of [`Field::Unsigned`] lasts.
#[inline(always)]
fn skip_digits<S: Simd>(s: S, bytes: S::Vector, digits: usize) -> S::Vector {
    let mut fractions = bytes;
    unroll!(digit in 4 => if digit < digits {
        fractions = s.triple_bytes(fractions);
    });
    fractions
}

impl Codes for TQ1_0 {
    const BITS: usize = 2;
    const ZERO: u8 = 1;
    const TERNARY: bool = true;
    decoders! {
        fn fractions(b, e) = match e {
            ..160 => skip_digits(b.s, b.word(e % 32), e / 32),
            160..240 => skip_digits(b.s, b.word(32 + e % 16), (e - 160) / 16),
            _ => skip_digits(b.s, b.word(48), (e - 240) / 4),
        };
        fn codes(b, e) = b.s.leading_trit(Self::fractions(b, e));
        fn scale(b, _) = b.half(52);
    }
}

impl Codes for PTQ1_0 {
    const BITS: usize = 2;
    const ZERO: u8 = 1;
    const TERNARY: bool = true;
    decoders! {
        fn fractions(b, e) = match e {
            ..80 => skip_digits(b.s, b.word(e % 16), e / 16),
            80..120 => skip_digits(b.s, b.word(16 + e % 8), (e - 80) / 8),
            _ => {
                // The last run is two bytes wide, so a quad takes two digits of each.
                let (s, pair) = (b.s, b.short(24));
                let bytes = s.or(pair, s.shl(s.triple_bytes(pair), 16));
                skip_digits(s, s.xor(bytes, s.splat_byte(128 - BIAS)), (e - 120) / 2)
            }
        };
        fn codes(b, e) = b.s.leading_trit(Self::fractions(b, e));
        fn scale(b, _) = b.half(26);
    }
}

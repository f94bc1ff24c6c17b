//! The types with at most one scale in a block.

use ork_simd::{BIAS, Simd};
use ork_tensor::WeightType;

use super::{Block, Codes, Floats, Nibbles, signed_zero};
use crate::layout::{Field, Layout};
use crate::pieces::{Compact, NONE, Piece};

layouts! {
    F32, 32 { VALUES: Word * 32 };
    F16, 32 { VALUES: Half * 32 };
    BF16, 32 { VALUES: Half * 32 };
    I8, 32 { CODES: Signed * 8 };
    Q8_0, 32 { SCALE: Half * 1, CODES: Signed * 8 };
    Q4_0, 32 { SCALE: Half * 1, CODES: Word * 4 };
    Q4_1, 32 { SCALE: Half * 1, OFFSET: Half * 1, CODES: Word * 4 };
    Q5_0, 32 { SCALE: Half * 1, HIGH_BITS: Bits * 1, LOW_BITS: Word * 4 };
    Q5_1, 32 { SCALE: Half * 1, OFFSET: Half * 1, HIGH_BITS: Bits * 1, LOW_BITS: Word * 4 };
    IQ4_NL, 32 { SCALE: Half * 1, CODES: Word * 4 };
    MXFP4, 32 { EXPONENT: Byte * 1, CODES: Word * 4 };
    Q1_0, 128 { SCALE: Half * 1, CODES: Bits * 4 };
    Q2_0, 64 { SCALE: Half * 1, CODES: Pairs * 4 };
    PQ2_0, 128 { SCALE: Half * 1, CODES: Pairs * 8 };
    TQ2_0, 256 { CODES: Word * 16, SCALE: Half * 1 } => Compact::new(Self::CODES, Self::BITS, #[inline(always)] |e| {
        [Piece::striped(Self::CODES, 2, e), NONE, NONE]
    });
    TQ1_0, 256 { FIRST_RUN: Unsigned * 8, SECOND_RUN: Unsigned * 4, LAST_RUN: Unsigned * 1, SCALE: Half * 1 };
    NVFP4, 64 { SCALES: Word * 1, CODES: Word * 8 };
    PTQ1_0, 128 { FIRST_RUN: Unsigned * 4, SECOND_RUN: Unsigned * 2, LAST_RUN: Half * 1, SCALE: Half * 1 };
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
        fn codes(b, e) = b.word(Self::CODES + e);
        fn scale(b, _) = b.half(Self::SCALE);
    }
}

impl Codes for Q4_0 {
    const BITS: usize = 4;
    const ZERO: u8 = 8;
    decoders! {
        fn codes(b, e) = b.nibbles(Self::CODES, e);
        fn scale(b, _) = b.half(Self::SCALE);
    }
}

impl Codes for Q4_1 {
    const BITS: usize = 4;
    const OFFSETS: bool = true;
    decoders! {
        fn codes(b, e) = b.nibbles(Self::CODES, e);
        fn scale(b, _) = b.half(Self::SCALE);
        fn offset(b, _) = b.half(Self::OFFSET);
    }
}

impl Codes for Q5_0 {
    const BITS: usize = 5;
    const ZERO: u8 = 16;
    decoders! {
        fn codes(b, e) = {
            let low = Nibbles { at: Self::LOW_BITS + e % 16, half: e / 16 };
            b.joined(low, Piece { at: Self::HIGH_BITS, from: e / 4, width: 1 })
        };
        fn scale(b, _) = b.half(Self::SCALE);
    }
}

impl Codes for Q5_1 {
    const BITS: usize = 5;
    const OFFSETS: bool = true;
    decoders! {
        fn codes(b, e) = {
            let low = Nibbles { at: Self::LOW_BITS + e % 16, half: e / 16 };
            b.joined(low, Piece { at: Self::HIGH_BITS, from: e / 4, width: 1 })
        };
        fn scale(b, _) = b.half(Self::SCALE);
        fn offset(b, _) = b.half(Self::OFFSET);
    }
}

impl Codes for IQ4_NL {
    const BITS: usize = 8;
    const ZERO: u8 = BIAS;
    decoders! {
        fn codes(b, e) = b.levels::<Self>(WeightType::IQ4_LEVELS, b.nibbles(Self::CODES, e));
        fn scale(b, _) = b.half(Self::SCALE);
    }
}

impl Codes for MXFP4 {
    const BITS: usize = 5;
    const ZERO: u8 = signed_zero(5);
    decoders! {
        fn codes(b, e) = b.levels::<Self>(WeightType::MXFP4_LEVELS, b.nibbles(Self::CODES, e));
        // 2^(exponent - 128) as a product of two normal floats, since it may be subnormal.
        fn scale(b, _) = {
            let (s, exponent) = (b.s, b.s.add(b.byte(Self::EXPONENT), b.s.splat(126)));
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
            let numbers = b.quad(Self::CODES + 8 * (e / 16) + e % 8, 4, e / 8 % 2);
            b.levels::<Self>(WeightType::MXFP4_LEVELS, numbers)
        };
        // It is halved, since the levels are doubled. What would be NaN counts as zero.
        fn scale(b, e) = {
            let (s, byte) = (b.s, b.s.byte(b.word(Self::SCALES), e / 16));
            let is_number = s.less(s.splat(0), s.xor(byte, s.splat(0x7F)));
            s.and(b.small_float(byte, [4, 3], 7 + 1), is_number)
        };
    }
}

impl Codes for Q1_0 {
    const BITS: usize = 2;
    const ZERO: u8 = 1;
    decoders! {
        fn codes(b, e) = b.s.byte_bits(b.word(Self::CODES + 4 * (e / 32)), e / 4 % 8, 1, 1);
        fn scale(b, _) = b.half(Self::SCALE);
    }
}

impl Codes for Q2_0 {
    const BITS: usize = 2;
    const ZERO: u8 = 1;
    decoders! {
        fn codes(b, e) = b.quad(Self::CODES + 4 * (e / 16), 2, e / 4 % 4);
        fn scale(b, _) = b.half(Self::SCALE);
    }
}

impl Codes for PQ2_0 {
    const BITS: usize = 2;
    const ZERO: u8 = 1;
    decoders! {
        fn codes(b, e) = Q2_0::codes(b, e);
        fn scale(b, _) = b.half(Self::SCALE);
    }
}

impl Codes for TQ2_0 {
    const BITS: usize = 2;
    const ZERO: u8 = 1;
    decoders! {
        fn codes(b, e) = b.compacted(Self::CODES, Self::BITS, e);
        fn scale(b, _) = b.half(Self::SCALE);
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
            ..160 => skip_digits(b.s, b.word(Self::FIRST_RUN + e % 32), e / 32),
            160..240 => skip_digits(b.s, b.word(Self::SECOND_RUN + e % 16), (e - 160) / 16),
            _ => skip_digits(b.s, b.word(Self::LAST_RUN), (e - 240) / 4),
        };
        fn codes(b, e) = b.s.leading_trit(Self::fractions(b, e));
        fn scale(b, _) = b.half(Self::SCALE);
    }
}

impl Codes for PTQ1_0 {
    const BITS: usize = 2;
    const ZERO: u8 = 1;
    const TERNARY: bool = true;
    decoders! {
        fn fractions(b, e) = match e {
            ..80 => skip_digits(b.s, b.word(Self::FIRST_RUN + e % 16), e / 16),
            80..120 => skip_digits(b.s, b.word(Self::SECOND_RUN + e % 8), (e - 80) / 8),
            _ => {
                // The last run is two bytes wide, so a quad takes two digits of each.
                let (s, pair) = (b.s, b.short(Self::LAST_RUN));
                let bytes = s.or(pair, s.shl(s.triple_bytes(pair), 16));
                skip_digits(s, s.xor(bytes, s.splat_byte(128 - BIAS)), (e - 120) / 2)
            }
        };
        fn codes(b, e) = b.s.leading_trit(Self::fractions(b, e));
        fn scale(b, _) = b.half(Self::SCALE);
    }
}

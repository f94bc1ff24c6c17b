//! The types whose blocks of 256 have a small integer scale for each group.

use ork_simd::{BIAS, Simd};
use ork_tensor::WeightType;

use super::{Block, Codes};
use crate::layout::{Field, Layout};
use crate::pieces::{Compact, NONE, Piece};

layouts! {
    Q2_K, 256: Word * 20, Half * 2 => Compact::new(16, Self::BITS, #[inline(always)] |e| {
        [Piece::striped(16, 2, e), NONE, NONE]
    });
    Q3_K, 256: Word * 27, Half * 1 => Compact::new(0, Self::BITS, #[inline(always)] |e| {
        [Piece::striped(32, 2, e), Piece::striped(0, 1, e), NONE]
    });
    Q4_K, 256: Half * 2, Word * 35 => Compact::new(16, Self::BITS, #[inline(always)] |e| {
        [Piece::striped(16, 4, e), NONE, NONE]
    });
    Q5_K, 256: Half * 2, Word * 43 => Compact::new(16, Self::BITS, #[inline(always)] |e| {
        [Piece::striped(48, 4, e), Piece::striped(16, 1, e), NONE]
    });
    Q6_K, 256: Word * 52, Half * 1 => Compact::new(0, Self::BITS, #[inline(always)] |e| {
        [Piece::new(64 * (e / 128) + e % 64, 4 * (e / 64 % 2), 4), Piece::striped(128, 2, e), NONE]
    });
    IQ4_XS, 256: Half * 2, Word * 33;
}

impl<S: Simd> Block<S> {
    /// The negative of the f16 at `at`.
    #[inline(always)]
    fn minus_half(self, at: usize) -> S::Vector {
        self.s.fmul(self.half(at), self.s.splat_float(-1.0))
    }

    /// The scale (`which` is 0) or minimum (1) of group `g` of a `q4_k` or `q5_k` block.
    #[inline(always)]
    fn six_bits(self, which: usize, g: usize) -> S::Vector {
        let four_groups = match g {
            ..4 => self.quad(4 + 4 * which, 6, 0),
            _ => self.topped((12, which), 2, (4 + 4 * which, 3)),
        };
        self.s.byte(four_groups, g % 4)
    }
}

impl Codes for Q2_K {
    const BITS: usize = 2;
    const HALVES: bool = true;
    const OFFSETS: bool = true;
    const UNITS: bool = true;
    decoders! {
        fn codes(b, e) = b.compacted(16, 2, e);
        fn scale(b, e) = b.s.to_float(b.s.byte(b.quad(4 * (e / 64), 4, 0), e / 16 % 4));
        fn offset(b, e) = b.s.to_float(b.s.byte(b.quad(4 * (e / 64), 4, 1), e / 16 % 4));
        fn scale_unit(b, _) = b.half(80);
        fn offset_unit(b, _) = b.minus_half(82);
    }
}

impl Codes for Q3_K {
    const BITS: usize = 3;
    const ZERO: u8 = 4;
    const HALVES: bool = true;
    const UNITS: bool = true;
    decoders! {
        fn codes(b, e) = b.compacted(0, 3, e);
        fn scale(b, e) = {
            let four_groups = b.topped((96 + 4 * (e / 64 % 2), e / 128), 2, (104, e / 64));
            b.s.to_float(b.s.sub(b.s.byte(four_groups, e / 16 % 4), b.s.splat(32)))
        };
        fn scale_unit(b, _) = b.half(108);
    }
}

impl Codes for Q4_K {
    const BITS: usize = 4;
    const OFFSETS: bool = true;
    const UNITS: bool = true;
    decoders! {
        fn codes(b, e) = b.compacted(16, 4, e);
        fn scale(b, e) = b.s.to_float(b.six_bits(0, e / 32));
        fn offset(b, e) = b.s.to_float(b.six_bits(1, e / 32));
        fn scale_unit(b, _) = b.half(0);
        fn offset_unit(b, _) = b.minus_half(2);
    }
}

impl Codes for Q5_K {
    const BITS: usize = 5;
    const OFFSETS: bool = true;
    const UNITS: bool = true;
    decoders! {
        fn codes(b, e) = b.compacted(16, 5, e);
        fn scale(b, e) = Q4_K::scale(b, e);
        fn offset(b, e) = Q4_K::offset(b, e);
        fn scale_unit(b, _) = b.half(0);
        fn offset_unit(b, _) = b.minus_half(2);
    }
}

impl Codes for Q6_K {
    const BITS: usize = 6;
    const ZERO: u8 = 32;
    const HALVES: bool = true;
    const UNITS: bool = true;
    decoders! {
        fn codes(b, e) = b.compacted(0, 6, e);
        fn scale(b, e) = {
            let at_top = b.s.shl(b.word(192 + 4 * (e / 64)), 24 - 8 * (e / 16 % 4));
            b.s.to_float(b.s.shr_signed(at_top, 24))
        };
        fn scale_unit(b, _) = b.half(208);
    }
}

impl Codes for IQ4_XS {
    const BITS: usize = 8;
    const ZERO: u8 = BIAS;
    const UNITS: bool = true;
    decoders! {
        fn codes(b, e) = b.levels::<Self>(WeightType::IQ4_LEVELS, b.nibbles(8 + 16 * (e / 32), e % 32));
        fn scale(b, e) = {
            let (s, g) = (b.s, e / 32);
            let (low, top) = (s.lane_bits(b.word(4), 4 * g, 4), s.lane_bits(b.short(2), 2 * g, 2));
            b.s.to_float(s.sub(s.or(low, s.shl(top, 4)), s.splat(32)))
        };
        fn scale_unit(b, _) = b.half(0);
    }
}

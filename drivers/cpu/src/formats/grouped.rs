//! The types whose blocks of 256 have a small integer scale for each group.
//!
//! Where a code is in two parts, packing [compacts](crate::pieces) both into the place where they lay.

use ork_simd::{BIAS, Simd};
use ork_tensor::WeightType;

use super::{Block, Codes, Nibbles};
use crate::layout::{Field, Layout};
use crate::pieces::{Compact, NONE, Piece};

layouts! {
    Q2_K, 256 { GROUP_SCALES: Word * 4, CODES: Word * 16, SCALE: Half * 1, MINIMUM: Half * 1 }
    => Compact::new(Self::CODES, Self::BITS, #[inline(always)] |e| {
        [Piece::striped(Self::CODES, 2, e), NONE, NONE]
    });
    Q3_K, 256 {
        HIGH_BITS: Word * 8, LOW_BITS: Word * 16, LOW_SCALES: Word * 2, HIGH_SCALES: Word * 1, SCALE: Half * 1,
    } => Compact::new(Self::HIGH_BITS, Self::BITS, #[inline(always)] |e| {
        [Piece::striped(Self::LOW_BITS, 2, e), Piece::striped(Self::HIGH_BITS, 1, e), NONE]
    });
    Q4_K, 256 { SCALE: Half * 1, MINIMUM: Half * 1, GROUP_SCALES: Word * 3, CODES: Word * 32 }
    => Compact::new(Self::CODES, Self::BITS, #[inline(always)] |e| {
        [Piece::striped(Self::CODES, 4, e), NONE, NONE]
    });
    Q5_K, 256 {
        SCALE: Half * 1, MINIMUM: Half * 1, GROUP_SCALES: Word * 3, HIGH_BITS: Word * 8, LOW_BITS: Word * 32,
    } => Compact::new(Self::HIGH_BITS, Self::BITS, #[inline(always)] |e| {
        [Piece::striped(Self::LOW_BITS, 4, e), Piece::striped(Self::HIGH_BITS, 1, e), NONE]
    });
    Q6_K, 256 { LOW_BITS: Word * 32, HIGH_BITS: Word * 16, GROUP_SCALES: Word * 4, SCALE: Half * 1 }
    => Compact::new(Self::LOW_BITS, Self::BITS, #[inline(always)] |e| {
        let low = Piece { at: Self::LOW_BITS + 64 * (e / 128) + e % 64, from: 4 * (e / 64 % 2), width: 4 };
        [low, Piece::striped(Self::HIGH_BITS, 2, e), NONE]
    });
    IQ4_XS, 256 { SCALE: Half * 1, HIGH_SCALES: Half * 1, LOW_SCALES: Word * 1, CODES: Word * 32 };
}

impl<S: Simd> Block<S> {
    /// The negative of the f16 at `at`.
    #[inline(always)]
    fn minus_half(self, at: usize) -> S::Vector {
        self.s.fmul(self.half(at), self.s.splat_float(-1.0))
    }

    /// The scale (`which` is 0) or minimum (1) of group `g` of a `q4_k` or `q5_k` block.
    ///
    /// Those of the first four groups are the low six bits of a word each. Those of the others have
    /// their nibbles in a third word, and their top bits in what the first two words have to spare.
    #[inline(always)]
    fn six_bits(self, which: usize, g: usize) -> S::Vector {
        let (own_word, third_word) = (Q4_K::GROUP_SCALES + 4 * which, Q4_K::GROUP_SCALES + 8);
        let four_groups = match g {
            ..4 => self.quad(own_word, 6, 0),
            _ => self.joined(
                Nibbles { at: third_word, half: which },
                Piece { at: own_word, from: 6, width: 2 },
            ),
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
        fn codes(b, e) = b.compacted(Self::CODES, Self::BITS, e);
        fn scale(b, e) = b.s.to_float(b.s.byte(b.quad(Self::GROUP_SCALES + 4 * (e / 64), 4, 0), e / 16 % 4));
        fn offset(b, e) = b.s.to_float(b.s.byte(b.quad(Self::GROUP_SCALES + 4 * (e / 64), 4, 1), e / 16 % 4));
        fn scale_unit(b, _) = b.half(Self::SCALE);
        fn offset_unit(b, _) = b.minus_half(Self::MINIMUM);
    }
}

impl Codes for Q3_K {
    const BITS: usize = 3;
    const ZERO: u8 = 4;
    const HALVES: bool = true;
    const UNITS: bool = true;
    decoders! {
        fn codes(b, e) = b.compacted(Self::HIGH_BITS, Self::BITS, e);
        fn scale(b, e) = {
            let low = Nibbles { at: Self::LOW_SCALES + 4 * (e / 64 % 2), half: e / 128 };
            let four_groups = b.joined(low, Piece { at: Self::HIGH_SCALES, from: 2 * (e / 64), width: 2 });
            b.s.to_float(b.s.sub(b.s.byte(four_groups, e / 16 % 4), b.s.splat(32)))
        };
        fn scale_unit(b, _) = b.half(Self::SCALE);
    }
}

impl Codes for Q4_K {
    const BITS: usize = 4;
    const OFFSETS: bool = true;
    const UNITS: bool = true;
    decoders! {
        fn codes(b, e) = b.compacted(Self::CODES, Self::BITS, e);
        fn scale(b, e) = b.s.to_float(b.six_bits(0, e / 32));
        fn offset(b, e) = b.s.to_float(b.six_bits(1, e / 32));
        fn scale_unit(b, _) = b.half(Self::SCALE);
        fn offset_unit(b, _) = b.minus_half(Self::MINIMUM);
    }
}

impl Codes for Q5_K {
    const BITS: usize = 5;
    const OFFSETS: bool = true;
    const UNITS: bool = true;
    decoders! {
        fn codes(b, e) = b.compacted(Self::HIGH_BITS, Self::BITS, e);
        fn scale(b, e) = Q4_K::scale(b, e);
        fn offset(b, e) = Q4_K::offset(b, e);
        fn scale_unit(b, _) = b.half(Self::SCALE);
        fn offset_unit(b, _) = b.minus_half(Self::MINIMUM);
    }
}

impl Codes for Q6_K {
    const BITS: usize = 6;
    const ZERO: u8 = 32;
    const HALVES: bool = true;
    const UNITS: bool = true;
    decoders! {
        fn codes(b, e) = b.compacted(Self::LOW_BITS, Self::BITS, e);
        fn scale(b, e) = {
            let at_top = b.s.shl(b.word(Self::GROUP_SCALES + 4 * (e / 64)), 24 - 8 * (e / 16 % 4));
            b.s.to_float(b.s.shr_signed(at_top, 24))
        };
        fn scale_unit(b, _) = b.half(Self::SCALE);
    }
}

impl Codes for IQ4_XS {
    const BITS: usize = 8;
    const ZERO: u8 = BIAS;
    const UNITS: bool = true;
    decoders! {
        fn codes(b, e) = b.levels::<Self>(WeightType::IQ4_LEVELS, b.nibbles(Self::CODES + 16 * (e / 32), e % 32));
        fn scale(b, e) = {
            let (s, g) = (b.s, e / 32);
            let low = s.lane_bits(b.word(Self::LOW_SCALES), 4 * g, 4);
            let top = s.lane_bits(b.short(Self::HIGH_SCALES), 2 * g, 2);
            b.s.to_float(s.sub(s.or(low, s.shl(top, 4)), s.splat(32)))
        };
        fn scale_unit(b, _) = b.half(Self::SCALE);
    }
}

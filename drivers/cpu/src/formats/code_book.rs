//! The types whose codes are entries of a code book, with signs.
//!
//! One gather fetches an entry for each lane, as a nibble for each weight: its level's number, doubled.
//! The sign goes in the nibble's low bit, and one look-up then gives the signed level.

use ork_simd::Simd;
use ork_tensor::CodeBook;

use super::even_signs::EvenSigns;
use super::{Block, Codes, signed_zero};
use crate::layout::{Field, Layout};

layouts! {
    IQ1_S, 256 { SCALE: Half * 1, ENTRIES: Word * 8, GROUP_DETAILS: Half * 8 };
    IQ1_M, 256 { ENTRIES: Word * 8, ENTRY_TOPS: Word * 4, GROUP_SCALES: Half * 4 };
    // Each group is a word of entries, and a word of signs whose top bits are its scale.
    IQ2_XXS, 256 { SCALE: Half * 1, GROUP_WORDS: Word * 16 }
    => EvenSigns::Words { start: Self::GROUP_WORDS + 4, stride: 8 };
    IQ2_XS, 256 { SCALE: Half * 1, GROUP_WORDS: Word * 16, GROUP_SCALES: Word * 2 }
    => EvenSigns::AboveEntries { start: Self::GROUP_WORDS };
    IQ2_S, 256 { SCALE: Half * 1, ENTRIES: Word * 8, SIGNS: Bits * 8, ENTRY_TOPS: Word * 2, GROUP_SCALES: Word * 2 };
    IQ3_XXS, 256 { SCALE: Half * 1, ENTRIES: Word * 16, SIGNS_AND_SCALES: Word * 8 }
    => EvenSigns::Words { start: Self::SIGNS_AND_SCALES, stride: 4 };
    IQ3_S, 256 { SCALE: Half * 1, ENTRIES: Word * 16, ENTRY_TOPS: Word * 2, SIGNS: Bits * 8, GROUP_SCALES: Word * 1 };
}

/// A code book of `N` entries, a power of two, as the kernels read it.
struct Table<const N: usize> {
    /// An entry's first four weights are in its bytes' low nibbles, and any others in the high ones.
    entries: [i32; N],
    width: usize,
    /// What each nibble stands for.
    levels: [i8; 16],
}

/// The IQ1 types add an eighth to each level or take it off, so their levels here are eighths.
static EIGHTHS: Table<2048> = Table {
    levels: [-7, -9, 1, -1, 9, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
    ..Table::new(CodeBook::IQ1_S)
};
static OF_IQ2_XXS: Table<256> = Table::new(CodeBook::IQ2_XXS);
static OF_IQ2_XS: Table<512> = Table::new(CodeBook::IQ2_XS);
static OF_IQ2_S: Table<1024> = Table::new(CodeBook::IQ2_S);
static OF_IQ3_XXS: Table<256> = Table::new(CodeBook::IQ3_XXS);
static OF_IQ3_S: Table<512> = Table::new(CodeBook::IQ3_S);

impl<const N: usize> Table<N> {
    #[allow(
        clippy::cast_possible_truncation,
        clippy::cast_possible_wrap,
        reason = "a number is below 8"
    )]
    const fn new(book: CodeBook) -> Self {
        let (mut entries, mut levels, mut at) = ([0; N], [0; 16], 0);
        while at < N * book.width {
            let (entry, weight) = (at / book.width, at % book.width);
            let nibble = 2 * book.level_number(entry, weight) as i32;
            entries[entry] |= nibble << (8 * (weight % 4) + 4 * (weight / 4));
            at += 1;
        }
        at = 0;
        while at < book.levels.len() {
            (levels[2 * at], levels[2 * at + 1]) = (book.levels[at], -book.levels[at]);
            at += 1;
        }
        Self { entries, width: book.width, levels }
    }

    /// The quad from element `e` on. The lowest bit of each byte of `signs` is that weight's sign.
    #[inline(always)]
    fn quad<S: Simd, F: Codes>(
        &self,
        b: Block<S>,
        e: usize,
        entry: S::Vector,
        signs: S::Vector,
    ) -> S::Vector {
        let (s, last) = (b.s, i32::try_from(N - 1).expect("a table is small"));
        // SAFETY: the indices have been cut to the table's length.
        let entries = unsafe { s.gather(self.entries.as_ptr(), s.and(entry, s.splat(last))) };
        let numbers = if self.width == 4 { entries } else { s.byte_bits(entries, e % 8, 4, 0) };
        b.levels::<F>(self.levels, s.or(numbers, s.and(signs, s.splat_byte(1))))
    }
}

impl<S: Simd> Block<S> {
    /// A field of the bits that run on through the words from `at`. It lies within one of them.
    #[inline(always)]
    fn bits(self, at: usize, from: usize, width: usize) -> S::Vector {
        self.s.lane_bits(self.word(at + 4 * (from / 32)), from % 32, width)
    }

    /// Byte `index` of the words from `at` on, with the bits of `top` above it.
    #[inline(always)]
    fn entry(self, at: usize, index: usize, top: S::Vector) -> S::Vector {
        self.s.or(self.bits(at, 8 * index, 8), self.s.shl(top, 8))
    }

    /// A scale, which stands for an odd number.
    #[inline(always)]
    fn odd(self, scale: S::Vector) -> S::Vector {
        self.s.to_float(self.s.add(self.s.add(scale, scale), self.s.splat(1)))
    }

    #[inline(always)]
    fn share_of_half(self, at: usize, share: f32) -> S::Vector {
        self.s.fmul(self.half(at), self.s.splat_float(share))
    }

    /// The signs of the quad from `e` on, from one bit for each weight, packed as [`Field::Bits`].
    #[inline(always)]
    fn plain_signs(self, at: usize, e: usize) -> S::Vector {
        self.s.shr(self.word(at + 4 * (e / 32)), e / 4 % 8)
    }

    /// The same where all have the sign in this bit of a lane.
    #[inline(always)]
    fn shared_sign(self, lanes: S::Vector, bit: usize) -> S::Vector {
        self.s.shr_signed(self.s.shl(lanes, 31 - bit), 31)
    }
}

/// Implements [`Codes`] with what all these types have in common.
macro_rules! code_book_types {
    ($($name:ident, bits: $bits:literal, halves: $halves:literal { $($decoders:tt)* })*) => {$(
        impl Codes for $name {
            const BITS: usize = $bits;
            const ZERO: u8 = signed_zero($bits);
            const HALVES: bool = $halves;
            const UNITS: bool = true;
            const IS_SLOW: bool = true;
            decoders! { $($decoders)* }
        }
    )*};
}

code_book_types! {
    IQ1_S, bits: 5, halves: false {
        fn codes(b, e) = {
            let group = b.short(Self::GROUP_DETAILS + 2 * (e / 32));
            let entry = b.entry(Self::ENTRIES, e / 8, b.s.shr(group, 3 * (e / 8 % 4)));
            EIGHTHS.quad::<S, Self>(b, e, entry, b.shared_sign(group, 15))
        };
        fn scale(b, e) = b.odd(b.s.lane_bits(b.short(Self::GROUP_DETAILS + 2 * (e / 32)), 12, 3));
        fn scale_unit(b, _) = b.share_of_half(Self::SCALE, 0.125);
    }
    IQ1_M, bits: 5, halves: true {
        fn codes(b, e) = {
            let nibble = b.bits(Self::ENTRY_TOPS, 4 * (e / 8), 4);
            EIGHTHS.quad::<S, Self>(b, e, b.entry(Self::ENTRIES, e / 8, nibble), b.shared_sign(nibble, 3))
        };
        fn scale(b, e) = b.odd(b.s.lane_bits(b.short(Self::GROUP_SCALES + 2 * (e / 64)), 3 * (e / 16 % 4), 3));
        // The block's f16 is in the top nibbles of its four words of scales.
        fn scale_unit(b, _) = {
            let (s, mut half) = (b.s, b.s.splat(0));
            unroll!(i in 4 => half = s.or(half, s.shl(s.shr(b.short(Self::GROUP_SCALES + 2 * i), 12), 4 * i)));
            let is_finite = s.less(s.lane_bits(half, 10, 5), s.splat(31));
            let eighth = s.select(is_finite, b.small_float(half, [5, 10], 15 + 3), s.splat_float(f32::NAN));
            s.or(eighth, s.shl(s.shr(half, 15), 31))
        };
    }
    IQ2_XXS, bits: 7, halves: false {
        fn codes(b, e) = {
            let (group, run) = (Self::GROUP_WORDS + 8 * (e / 32), e / 8 % 4);
            OF_IQ2_XXS.quad::<S, Self>(b, e, b.bits(group, 8 * run, 8), b.even_signs(group + 4, e))
        };
        fn scale(b, e) = b.odd(b.bits(Self::GROUP_WORDS + 4 + 8 * (e / 32), 28, 4));
        fn scale_unit(b, _) = b.share_of_half(Self::SCALE, 0.125);
    }
    IQ2_XS, bits: 7, halves: true {
        fn codes(b, e) = {
            let (group, run) = (Self::GROUP_WORDS + 8 * (e / 32), e / 8 % 4);
            let entry = b.entry(group, run, b.bits(group + 4, 28 + run, 1));
            OF_IQ2_XS.quad::<S, Self>(b, e, entry, b.even_signs(group + 4, e))
        };
        fn scale(b, e) = b.odd(b.bits(Self::GROUP_SCALES, 4 * (e / 16), 4));
        fn scale_unit(b, _) = b.share_of_half(Self::SCALE, 0.125);
    }
    IQ2_S, bits: 7, halves: true {
        fn codes(b, e) = {
            let entry = b.entry(Self::ENTRIES, e / 8, b.bits(Self::ENTRY_TOPS, 2 * (e / 8), 2));
            OF_IQ2_S.quad::<S, Self>(b, e, entry, b.plain_signs(Self::SIGNS, e))
        };
        fn scale(b, e) = b.odd(b.bits(Self::GROUP_SCALES, 4 * (e / 16), 4));
        fn scale_unit(b, _) = b.share_of_half(Self::SCALE, 0.125);
    }
    IQ3_XXS, bits: 7, halves: false {
        fn codes(b, e) = {
            let signs = b.even_signs(Self::SIGNS_AND_SCALES + 4 * (e / 32), e);
            OF_IQ3_XXS.quad::<S, Self>(b, e, b.bits(Self::ENTRIES, 8 * (e / 4), 8), signs)
        };
        fn scale(b, e) = b.odd(b.bits(Self::SIGNS_AND_SCALES + 4 * (e / 32), 28, 4));
        fn scale_unit(b, _) = b.share_of_half(Self::SCALE, 0.25);
    }
    IQ3_S, bits: 5, halves: false {
        fn codes(b, e) = {
            let entry = b.entry(Self::ENTRIES, e / 4, b.bits(Self::ENTRY_TOPS, e / 4, 1));
            OF_IQ3_S.quad::<S, Self>(b, e, entry, b.plain_signs(Self::SIGNS, e))
        };
        fn scale(b, e) = b.odd(b.bits(Self::GROUP_SCALES, 4 * (e / 32), 4));
        fn scale_unit(b, _) = b.half(Self::SCALE);
    }
}

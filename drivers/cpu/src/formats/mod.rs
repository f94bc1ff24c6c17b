//! Each weight type, described once: how it is packed, and how a vector of it is decoded.
//!
//! A weight is stored as a small integer, its *code*, and some scale that it shares with its
//! neighbours. A decoder gets a block `b` of several rows, one in each lane of a vector, and the index `e`
//! of an element in that block. It returns a *quad*: four codes, one in each byte of a lane, which is
//! what a dot product instruction takes. After inlining, `e` is a constant or a constant past a multiple
//! of 32, so arithmetic on it costs little.

#![allow(non_camel_case_types, clippy::upper_case_acronyms, reason = "spelled as in `WeightType`")]

/// Declares types with their weights per block, the parts of a block, and any [`Layout::rearrange`].
/// A part is some fields of one kind. Its name becomes a constant of the type: its offset in bytes.
macro_rules! layouts {
    ($($name:ident, $weights:literal { $($part:ident: $field:ident * $count:literal),* $(,)? }
        $(=> $rearrange:expr)?;)*) => {$(
        pub struct $name;

        #[allow(dead_code, reason = "a type may borrow the decoders of one with the same parts")]
        const _: () = {
            enum Index { $($part),* }
            impl $name {
                $(pub const $part: usize = crate::layout::bytes_of($name::FIELDS.split_at(Index::$part as usize).0);)*
            }
        };

        impl Layout for $name {
            const WEIGHTS: usize = $weights;
            const FIELDS: &[(Field, usize)] = &[$((Field::$field, $count)),*];

            $(const REARRANGES: bool = true;

            #[inline(always)]
            fn rearrange(block: &mut [u8], pack: bool) {
                $rearrange.apply(block, pack);
            })?
        }
    )*};
}

/// Implements decoders, each of which is one expression of a block and an element's index.
macro_rules! decoders {
    ($(fn $name:ident($b:ident, $e:pat) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name<S: Simd>($b: Block<S>, $e: usize) -> S::Vector {
            $body
        }
    )*};
}

mod code_book;
mod even_signs;
mod grouped;
mod simple;

use std::mem::MaybeUninit;

pub use code_book::*;
pub use grouped::*;
use ork_simd::{BIAS, Simd};
pub use simple::*;

use crate::layout::{GROUP, Layout, PANEL};
use crate::pieces::{Piece, compacted};

/// A type whose weights are floats.
pub trait Floats: Layout {
    /// Element `e`, as f32.
    fn value<S: Simd>(b: Block<S>, e: usize) -> S::Vector;
}

/// A type whose weights are `scale_unit * scale * (code - ZERO) + offset_unit * offset`. The units
/// hold for a whole block.
pub trait Codes: Layout {
    /// The code of a zero: 0 or a power of two.
    const ZERO: u8 = 0;
    /// The width of a code. Those of a type with signed levels are centred on [`signed_zero`].
    const BITS: usize;
    /// Whether scales change every 16 weights, and not every 32 or more.
    const HALVES: bool = false;
    /// Whether there are offsets.
    const OFFSETS: bool = false;
    /// Whether the units are anything but 1.
    const UNITS: bool = false;
    /// Whether the codes are the leading digits of [`Codes::fractions`].
    const TERNARY: bool = false;
    /// Whether decoding a weight takes as long as multiplying several rows by it.
    const IS_SLOW: bool = Self::TERNARY;
    /// The groups of 32 in a block.
    const GROUPS: usize = Self::WEIGHTS / GROUP;
    /// Whether each of them needs its own instructions, and not just other addresses or shifts.
    const GROUPS_DIFFER: bool = Self::TERNARY;

    /// The quad of codes from element `e` on.
    fn codes<S: Simd>(b: Block<S>, e: usize) -> S::Vector;
    /// The scale of element `e`.
    fn scale<S: Simd>(b: Block<S>, e: usize) -> S::Vector;

    decoders! {
        fn offset(b, _) = b.s.splat(0);
        fn scale_unit(b, _) = b.s.splat_float(1.0);
        fn offset_unit(b, _) = b.s.splat_float(1.0);
        fn fractions(b, _) = b.s.splat(0);
    }
}

/// The code of a zero among signed codes of this width, which x86 has to read as unsigned.
pub const fn signed_zero(bits: usize) -> u8 {
    BIAS >> (8 - bits)
}

/// 32 weights in registers, as two halves.
pub struct Decoded<S: Simd> {
    pub codes: [S::Vector; 8],
    pub scales: [S::Vector; 2],
    pub offsets: [S::Vector; 2],
}

impl<S: Simd> Decoded<S> {
    /// Group `g`, with scales and offsets that have yet to be multiplied by the block's units.
    #[inline(always)]
    pub fn in_units<F: Codes>(b: Block<S>, g: usize) -> Self {
        let (scale, offset) = (F::scale(b, GROUP * g), F::offset(b, GROUP * g));
        let mut w = Self { codes: codes::<S, F>(b, g), scales: [scale; 2], offsets: [offset; 2] };
        if const { F::HALVES } {
            (w.scales[1], w.offsets[1]) =
                (F::scale(b, GROUP * g + 16), F::offset(b, GROUP * g + 16));
        }
        w
    }
}

#[inline(always)]
fn codes<S: Simd, F: Codes>(b: Block<S>, g: usize) -> [S::Vector; 8] {
    let mut codes = [b.s.splat(0); 8];
    unroll!(i in 8 => codes[i] = F::codes(b, GROUP * g + 4 * i));
    codes
}

/// Decodes a block's groups, for a loop that is not unrolled.
///
/// Unrolling it for every type takes too long to compile. But in a type with units each group's
/// scales are packed in their own way. So they alone are decoded beforehand, by unrolled code.
pub struct GroupDecoder<S: Simd> {
    /// For each group: its scales, and then its offsets.
    scales: [[MaybeUninit<S::Vector>; 4]; 8],
}

impl<S: Simd> GroupDecoder<S> {
    #[inline(always)]
    pub fn empty() -> Self {
        Self { scales: [[MaybeUninit::uninit(); 4]; 8] }
    }

    /// Begins a block.
    #[inline(always)]
    pub fn begin<F: Codes>(&mut self, b: Block<S>) {
        if const { F::UNITS } {
            let (scale_unit, offset_unit) = (F::scale_unit(b, 0), F::offset_unit(b, 0));
            unroll!(g in 8 => unroll!(half in halves F::HALVES => {
                let (e, parts) = (GROUP * g + 16 * half, 1 + usize::from(F::HALVES));
                self.scales[g][half].write(b.s.fmul(scale_unit, F::scale(b, e)));
                if const { F::OFFSETS } {
                    self.scales[g][parts + half].write(b.s.fmul(offset_unit, F::offset(b, e)));
                }
            }));
        }
    }

    /// Group `g` of the block.
    ///
    /// # Safety
    /// The block has been begun.
    #[inline(always)]
    pub unsafe fn decode<F: Codes>(&self, b: Block<S>, g: usize) -> Decoded<S> {
        if const { F::GROUPS_DIFFER } {
            unroll!(const G in ..F::GROUPS => if g == G {
                return Decoded::in_units::<F>(b, G);
            });
            unreachable!("the block has no such group");
        } else if const { !F::UNITS } {
            return Decoded::in_units::<F>(b, g);
        }
        let last = usize::from(F::HALVES);
        let first_offset = if F::OFFSETS { 1 + last } else { 0 };
        // SAFETY: `begin` wrote these. Without offsets, the scales stand in and are not used.
        let read = |i: usize| unsafe { self.scales[g][i].assume_init() };
        let scales = [read(0), read(last)];
        let offsets = [read(first_offset), read(first_offset + last)];
        Decoded { codes: codes::<S, F>(b, g), scales, offsets }
    }
}

/// One half of each byte of the word at `at`: 0 for the low one, 1 for the high one.
#[derive(Clone, Copy)]
struct Nibbles {
    at: usize,
    half: usize,
}

/// One block of as many neighbouring rows as a vector has lanes.
#[derive(Clone, Copy)]
pub struct Block<S> {
    pub s: S,
    start: *const u8,
    lane: usize,
    /// The size of one row's part of the block.
    row_bytes: usize,
}

impl<S: Simd> Block<S> {
    /// The rows from `lane` on, in the packed block of `bytes` at `start`.
    ///
    /// # Safety
    /// The block is readable while the result lives, and `lane + S::LANES` is at most a panel.
    #[inline(always)]
    pub unsafe fn new(s: S, start: *const u8, bytes: usize, lane: usize) -> Self {
        Self { s, start, lane, row_bytes: bytes / PANEL }
    }

    /// Where this vector's lanes of a field start. Offsets are constants after inlining, so the
    /// compiler removes the check from every decoder that passes it.
    #[inline(always)]
    fn field(self, at: usize, size: usize) -> *const u8 {
        if at > self.row_bytes.saturating_sub(size) {
            outside_the_block();
        }
        self.start.wrapping_add(size * self.lane).wrapping_add(PANEL * at)
    }

    #[inline(always)]
    pub fn word(self, at: usize) -> S::Vector {
        // SAFETY: `field` checked that the field lies in the block.
        unsafe { self.s.load(self.field(at, 4)) }
    }

    #[inline(always)]
    pub fn short(self, at: usize) -> S::Vector {
        // SAFETY: as in `word`.
        unsafe { self.s.load_u16(self.field(at, 2)) }
    }

    #[inline(always)]
    fn half(self, at: usize) -> S::Vector {
        // SAFETY: as in `word`.
        unsafe { self.s.load_f16(self.field(at, 2)) }
    }

    #[inline(always)]
    fn byte(self, at: usize) -> S::Vector {
        // SAFETY: as in `word`.
        unsafe { self.s.load_u8(self.field(at, 1)) }
    }

    /// Field number `index` of each byte of a word whose bytes are cut into `width` bits.
    #[inline(always)]
    fn quad(self, at: usize, width: usize, index: usize) -> S::Vector {
        self.s.byte_bits(self.word(at), width * index, width, 0)
    }

    /// A quad whose low four bits are in one word, and whose `high` bits are in another.
    #[inline(always)]
    fn joined(self, nibbles: Nibbles, high: Piece) -> S::Vector {
        self.s.topped_nibbles(
            self.word(nibbles.at),
            nibbles.half,
            self.word(high.at),
            high.from,
            high.width,
        )
    }

    /// The quad from element `e` on, of 32 nibbles of which the first 16 are in the low halves of bytes.
    #[inline(always)]
    fn nibbles(self, at: usize, e: usize) -> S::Vector {
        self.quad(at + e % 16, 4, e / 16)
    }

    /// The quad from element `e` on, of compacted codes of `bits` bits that start at `at`.
    #[inline(always)]
    fn compacted(self, at: usize, bits: usize, e: usize) -> S::Vector {
        let (pieces, group) = (compacted(bits, e % GROUP / 4), at + 4 * bits * (e / GROUP));
        let mut fields = [(self.s.splat(0), 0, 0); 3];
        unroll!(i in [0 1 2] => {
            let Piece { at, from, width } = pieces[i];
            fields[i] = (self.word(group + at), from, width);
        });
        self.s.join_byte_bits(fields)
    }

    /// The unsigned float in each lane's low bits, which has this many of exponent and of mantissa.
    /// It is made by a product of two normal floats, since some CPUs are slow with subnormal ones.
    #[inline(always)]
    fn small_float(
        self,
        lanes: S::Vector,
        [exponent_bits, mantissa_bits]: [usize; 2],
        bias: usize,
    ) -> S::Vector {
        let (s, one) = (self.s, self.s.splat(1));
        let exponent = s.lane_bits(lanes, mantissa_bits, exponent_bits);
        let leading = s.shl(s.and(s.less(s.splat(0), exponent), one), mantissa_bits);
        let whole = s.or(s.lane_bits(lanes, 0, mantissa_bits), leading);
        let offset = i32::try_from(127 - bias - mantissa_bits).expect("it is small");
        s.fmul(s.to_float(whole), s.shl(s.add(s.max(exponent, one), s.splat(offset)), 23))
    }

    /// The signed level of each number, as a code of `F`.
    #[inline(always)]
    fn levels<F: Codes>(self, levels: [i8; 16], numbers: S::Vector) -> S::Vector {
        // As one number, so that it is a constant from the start. No byte borrows from the next.
        let (levels, ones) = (u128::from_ne_bytes(bytemuck::cast(levels)), u128::MAX / 255);
        let codes = (levels ^ (ones * u128::from(BIAS))) - ones * u128::from(BIAS - F::ZERO);
        self.s.look_up(codes.to_ne_bytes(), numbers)
    }
}

#[cold]
fn outside_the_block() -> ! {
    panic!("a decoder named a field outside its block")
}

#[test]
#[should_panic(expected = "outside its block")]
fn a_field_outside_the_block_is_not_read() {
    let memory = [0u8; 64 * PANEL];
    // SAFETY: the block is the first part of `memory`.
    let block = unsafe { Block::new(ork_simd::Portable, memory.as_ptr(), 18 * PANEL, 0) };
    block.word(14);
    block.word(15);
}

//! Each weight type, described once: how it is packed, and how a vector of it is decoded.
//!
//! Offsets are those of the source's blocks, and `e` is an element's index in its block. After
//! inlining both are constants in most types, so the arithmetic on them costs nothing.

#![allow(non_camel_case_types, clippy::upper_case_acronyms, reason = "spelled as in `WeightType`")]

/// Declares types with their weights per block and their fields.
macro_rules! layouts {
    ($($name:ident, $weights:literal: $($field:ident * $count:literal),*;)*) => {$(
        pub struct $name;

        impl Layout for $name {
            const WEIGHTS: usize = $weights;
            const FIELDS: &[(Field, usize)] = &[$((Field::$field, $count)),*];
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
mod grouped;
mod simple;

pub use code_book::*;
pub use grouped::*;
pub use simple::*;

use ork_simd::{BIAS, Simd};

use crate::layout::{Layout, PANEL};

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
    /// Whether every code is below 32.
    const SMALL: bool = true;
    /// Whether scales change every 16 weights, and not every 32 or more.
    const HALVES: bool = false;
    /// Whether there are offsets.
    const OFFSETS: bool = false;
    /// Whether the units are anything but 1.
    const UNITS: bool = false;
    /// Whether the codes are the leading digits of [`Codes::fractions`].
    const TERNARY: bool = false;
    /// Whether each group of a block gets its own code where several rows share its decoding. Long
    /// decoders gain too little there to pay for the time to compile them.
    const UNROLLED: bool = true;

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

/// 32 weights in registers, as two halves.
pub struct Decoded<S: Simd> {
    pub codes: [[S::Vector; 4]; 2],
    pub scales: [S::Vector; 2],
    pub offsets: [S::Vector; 2],
}

impl<S: Simd> Decoded<S> {
    /// The weights from element `e` on.
    #[inline(always)]
    pub fn new<F: Codes>(b: Block<S>, e: usize) -> Self {
        let (s, mut w) = (b.s, Self::in_units::<F>(b, e));
        unroll!(half in 2 => {
            w.scales[half] = s.fmul(F::scale_unit(b, e), w.scales[half]);
            w.offsets[half] = s.fmul(F::offset_unit(b, e), w.offsets[half]);
        });
        w
    }

    /// The same, with scales and offsets that have yet to be multiplied by the block's units.
    #[inline(always)]
    pub fn in_units<F: Codes>(b: Block<S>, e: usize) -> Self {
        let (scale, offset) = (F::scale(b, e), F::offset(b, e));
        let mut w = Self { codes: [[scale; 4]; 2], scales: [scale; 2], offsets: [offset; 2] };
        unroll!(i in [0 1 2 3 4 5 6 7] => w.codes[i / 4][i % 4] = F::codes(b, e + 4 * i));
        if F::HALVES {
            (w.scales[1], w.offsets[1]) = (F::scale(b, e + 16), F::offset(b, e + 16));
        }
        w
    }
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

    /// Nibbles with such a field above them. Each pair is a word's offset and a field's index.
    #[inline(always)]
    fn topped(self, low: (usize, usize), width: usize, top: (usize, usize)) -> S::Vector {
        self.s.topped_nibbles(self.word(low.0), low.1, self.word(top.0), width * top.1, width)
    }

    #[inline(always)]
    fn nibbles(self, at: usize, e: usize) -> S::Vector {
        self.quad(at + e % 16, 4, e / 16)
    }

    /// 32 neighbouring elements share a bit position in 32 bytes.
    #[inline(always)]
    fn striped(self, at: usize, width: usize, e: usize) -> S::Vector {
        let fields = 8 / width;
        self.quad(at + 32 * (e / (32 * fields)) + e % 32, width, e / 32 % fields)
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

    #[inline(always)]
    fn levels(self, levels: [i8; 16], codes: S::Vector) -> S::Vector {
        let biased = u128::from_ne_bytes(bytemuck::cast(levels)) ^ u128::from_ne_bytes([BIAS; 16]);
        self.s.look_up(biased.to_ne_bytes(), codes)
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

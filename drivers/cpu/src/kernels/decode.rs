//! Decoding a span of a panel to one byte a weight, with f32 scales.
//!
//! This is all that has to be compiled for each type in a product of many rows. What follows it
//! knows only whether there are [`Codes::HALVES`] and [`Codes::OFFSETS`].
//!
//! Each vector of the panel's rows gets a run of groups. A group is 8 vectors of codes, its scales,
//! and its offsets if there are any.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use ork_simd::{Kernel, ROUNDER, Simd};
use ork_tensor::WeightType;

use super::stream::Ahead;
use crate::formats::{Block, Codes, Floats, GroupDecoder};
use crate::layout::{GROUP, Layout, PANEL, SPAN};
use crate::memory::CacheLine;

/// The most that one row's group takes: its codes, two scales and two offsets.
pub const DECODED_BYTES_PER_GROUP: usize = GROUP + 4 * 4;

/// Room for a decoded span.
pub type DecodedSpan = MaybeUninit<
    [CacheLine; PANEL * SPAN / GROUP * DECODED_BYTES_PER_GROUP / size_of::<CacheLine>()],
>;

/// One decoded group of one vector.
#[derive(Clone, Copy)]
pub struct Slot {
    start: *mut u8,
    vector_bytes: usize,
    /// Scales in the group: one, or one for each half.
    parts: usize,
    offsets: bool,
}

impl Slot {
    #[inline(always)]
    pub fn new<S: Simd>(start: *mut u8, halves: bool, offsets: bool) -> Self {
        Self { start, vector_bytes: 4 * S::LANES, parts: 1 + usize::from(halves), offsets }
    }

    #[inline(always)]
    pub fn quad(self, i: usize) -> *mut u8 {
        self.start.wrapping_add(i * self.vector_bytes)
    }

    #[inline(always)]
    pub fn scale(self, half: usize) -> *mut u8 {
        self.quad(8 + (half & (self.parts - 1)))
    }

    #[inline(always)]
    pub fn offset(self, half: usize) -> *mut u8 {
        self.quad(8 + self.parts + (half & (self.parts - 1)))
    }

    #[inline(always)]
    pub fn after(self, groups: usize) -> Self {
        let vectors = 8 + self.parts * (1 + usize::from(self.offsets));
        Self { start: self.quad(vectors * groups), ..self }
    }
}

/// A span of one panel, or the end of one, and where it goes.
pub struct Part {
    /// Its first block.
    pub blocks: *const u8,
    pub groups: usize,
    /// The code that a zero is to have.
    pub zero: u8,
    /// The first vector's first group.
    pub out: *mut u8,
    /// GroupDecoder from one vector's to the next's.
    pub stride: usize,
}

/// One type's decoder, and what it makes.
#[derive(Clone, Copy)]
pub struct Decoder {
    pub run: unsafe fn(&Part),
    /// The bytes of a span of a panel, as it is packed.
    pub span_bytes: usize,
    pub bits: usize,
    pub halves: bool,
    pub offsets: bool,
}

impl Decoder {
    pub fn new<S: Simd>(ty: WeightType) -> Self {
        let span_bytes = with_format!(ty, F => PANEL * F::BYTES * SPAN / F::WEIGHTS);
        let (run, bits, halves, offsets): (unsafe fn(&Part), _, _, _) = with_format!(ty, F,
            floats => (S::enter::<QuantiseFloats<F>>, 8, false, false),
            codes => (S::enter::<Decode<F>>, F::BITS, F::HALVES, F::OFFSETS)
        );
        Self { run, span_bytes, bits, halves, offsets }
    }

    /// Decodes a span to signed codes. Returns its first group.
    ///
    /// # Safety
    /// There are this many groups of a panel from `blocks` on, and they are at most a span.
    #[inline(always)]
    pub unsafe fn signed<S: Simd>(
        &self,
        blocks: *const u8,
        groups: usize,
        out: &mut DecodedSpan,
    ) -> Slot {
        let out = out.as_mut_ptr().cast();
        // SAFETY: the caller vouches for the blocks, and any span fits.
        unsafe { (self.run)(&Part { blocks, groups, zero: 0, out, stride: groups }) };
        Slot::new::<S>(out, self.halves, self.offsets)
    }
}

/// Decodes quantised weights, with no loss.
struct Decode<F>(PhantomData<F>);

impl<F: Codes> Kernel for Decode<F> {
    type Args = Part;

    #[inline(always)]
    unsafe fn run<S: Simd>(s: S, part: &Part) {
        let (recentre, bytes) = (s.splat_byte(part.zero.wrapping_sub(F::ZERO)), PANEL * F::BYTES);
        let (mut ahead, mut groups) = (Ahead::new::<F>(part.blocks), GroupDecoder::empty());
        let Part { blocks, groups: count, out, stride, .. } = *part;
        for v in 0..PANEL / S::LANES {
            let mut slot = Slot::new::<S>(out, F::HALVES, F::OFFSETS).after(v * stride);
            for block in 0..count / F::GROUPS {
                // SAFETY: the caller vouches for the blocks, and for room to decode them.
                unsafe {
                    let b = Block::new(s, blocks.add(block * bytes), bytes, v * S::LANES);
                    groups.begin::<F>(b);
                    for g in 0..F::GROUPS {
                        ahead.prefetch::<S, F>();
                        let w = groups.decode::<F>(b, g);
                        unroll!(i in 8 => s.store(slot.quad(i), s.add_bytes(w.codes[i], recentre)));
                        unroll!(half in halves F::HALVES => {
                            s.store(slot.scale(half), w.scales[half]);
                            if const { F::OFFSETS } {
                                s.store(slot.offset(half), w.offsets[half]);
                            }
                        });
                        slot = slot.after(1);
                    }
                }
            }
        }
    }
}

/// Quantises float weights as `q8_0` would, but with f32 scales.
struct QuantiseFloats<F>(PhantomData<F>);

impl<F: Floats> Kernel for QuantiseFloats<F> {
    type Args = Part;

    #[inline(always)]
    unsafe fn run<S: Simd>(s: S, part: &Part) {
        let (mut ahead, bytes) = (Ahead::new::<F>(part.blocks), PANEL * F::BYTES);
        let recentre = s.splat_byte(part.zero.wrapping_sub(128));
        for v in 0..PANEL / S::LANES {
            for g in 0..part.groups {
                ahead.prefetch::<S, F>();
                let slot = Slot::new::<S>(part.out, false, false).after(v * part.stride + g);
                // SAFETY: the caller vouches for the blocks, and for room to decode them.
                unsafe {
                    let b = Block::new(s, part.blocks.add(g * bytes), bytes, v * S::LANES);
                    Self::quantise(b, recentre, slot);
                }
            }
        }
    }
}

impl<F: Floats> QuantiseFloats<F> {
    #[inline(always)]
    unsafe fn quantise<S: Simd>(b: Block<S>, recentre: S::Vector, slot: Slot) {
        let s = b.s;
        let mut largest = [s.splat_float(127.0 * f32::MIN_POSITIVE); 2];
        for e in 0..GROUP {
            largest[e % 2] = s.max(largest[e % 2], s.magnitude(F::value(b, e)));
        }
        let scale = s.fmul(s.max(largest[0], largest[1]), s.splat_float(1.0 / 127.0));
        let inverse = s.fdiv(s.splat_float(1.0), scale);
        // Each rounded float's low byte is its code plus 128. Its other bits are the rounder's, so
        // four of them can be shifted and added, and the known excess taken off.
        let (rounder, excess) = (s.splat_float(ROUNDER + 128.0), ROUNDER.to_bits().cast_signed());
        for i in 0..8 {
            let mut quad = s.splat(excess.wrapping_mul(-0x0101));
            for byte in 0..4 {
                let rounded = s.fma(rounder, F::value(b, 4 * i + byte), inverse);
                quad = s.add(quad, s.shl(rounded, 8 * byte));
            }
            // SAFETY: the caller vouches for the slot.
            unsafe { s.store(slot.quad(i), s.add_bytes(quad, recentre)) };
        }
        // SAFETY: as above.
        unsafe { s.store(slot.scale(0), scale) };
    }
}

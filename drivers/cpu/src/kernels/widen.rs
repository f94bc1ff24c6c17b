//! Decoding part of a panel to f32, for code that looks at weights and is written once for all types.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use ork_simd::{Kernel, Simd};
use ork_tensor::WeightType;

use super::decode::{DecodedSpan, Decoder};
use crate::formats::{Block, Floats};
use crate::layout::{GROUP, PANEL, SPAN};

/// One weight from each row of a panel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Column(pub [f32; PANEL]);

/// A span of a panel, or the end of one.
pub struct Widening {
    /// Its first block.
    pub blocks: *const u8,
    pub groups: usize,
    pub decoder: Decoder,
    pub out: *mut [Column; SPAN],
}

pub fn routine<S: Simd>(ty: WeightType) -> unsafe fn(&Widening) {
    with_format!(ty, _F, floats => S::enter::<OfFloats<_F>>, codes => S::enter::<OfCodes>)
}

impl Widening {
    /// Stores vector `v` of column `e`.
    ///
    /// # Safety
    /// The output is writable, and has that column.
    #[inline(always)]
    unsafe fn store<S: Simd>(&self, s: S, e: usize, v: usize, weights: S::Vector) {
        // SAFETY: passed on to the caller.
        unsafe { s.store(self.out.cast::<f32>().add(e * PANEL + v * S::LANES).cast(), weights) };
    }
}

struct OfFloats<F>(PhantomData<F>);

impl<F: Floats> Kernel for OfFloats<F> {
    type Args = Widening;

    #[inline(always)]
    unsafe fn run<S: Simd>(s: S, part: &Widening) {
        let bytes = PANEL * F::BYTES;
        for g in 0..part.groups {
            for v in 0..PANEL / S::LANES {
                // SAFETY: the caller vouches for the blocks, and they fit the output.
                unsafe {
                    let b = Block::new(s, part.blocks.add(g * bytes), bytes, v * S::LANES);
                    for e in 0..GROUP {
                        part.store(s, GROUP * g + e, v, F::value(b, e));
                    }
                }
            }
        }
    }
}

struct OfCodes;

impl Kernel for OfCodes {
    type Args = Widening;

    #[inline(always)]
    unsafe fn run<S: Simd>(s: S, part: &Widening) {
        let mut decoded = DecodedSpan::uninit();
        // SAFETY: the caller vouches for the blocks. The slots that are read have been written.
        unsafe {
            let mut slot = part.decoder.signed::<S>(part.blocks, part.groups, &mut decoded);
            for v in 0..PANEL / S::LANES {
                for half in 0..2 * part.groups {
                    let scale = s.load(slot.scale(half));
                    let offset =
                        if part.decoder.offsets { s.load(slot.offset(half)) } else { s.splat(0) };
                    for e in 16 * half..16 * half + 16 {
                        let at_top = s.shl(s.load(slot.quad(e / 4 % 8)), 24 - 8 * (e % 4));
                        let code = s.to_float(s.shr_signed(at_top, 24));
                        part.store(s, e, v, s.fma(offset, code, scale));
                    }
                    slot = slot.after(half % 2);
                }
            }
        }
    }
}

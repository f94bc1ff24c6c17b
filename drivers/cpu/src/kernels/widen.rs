//! Decoding part of a panel to f32, for code that looks at weights and is written once for all types.

use std::hint::black_box;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use ork_simd::{Kernel, Simd};
use ork_tensor::WeightType;

use super::quantise::GROUP;
use crate::formats::{Block, Codes, Decoded, Floats};
use crate::layout::{Layout, PANEL};

/// The columns that are decoded at once. Every type's block divides it.
pub const WIDENED_DEPTH: usize = 256;

/// One weight from each row of a panel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Column(pub [f32; PANEL]);

/// Some columns of a panel, from a multiple of [`WIDENED_DEPTH`] on, and at most that many.
pub struct Part {
    pub panel: *const u8,
    pub depth: Range<usize>,
    pub out: *mut [Column; WIDENED_DEPTH],
}

pub fn routine<S: Simd>(ty: WeightType) -> unsafe fn(&Part) {
    with_format!(ty, F, floats => S::enter::<OfFloats<F>>, codes => S::enter::<OfCodes<F>>)
}

impl Part {
    /// Each vector's worth of each block, with where its first weights go.
    ///
    /// # Safety
    /// The panel has this layout and this depth.
    #[inline(always)]
    unsafe fn blocks<S: Simd, L: Layout>(&self, s: S) -> impl Iterator<Item = (Block<S>, *mut u8)> {
        let (first, bytes) = (self.depth.start / L::WEIGHTS, PANEL * L::BYTES);
        let vectors = PANEL / S::LANES;
        (0..self.depth.len().div_ceil(L::WEIGHTS) * vectors).map(move |index| {
            let (block, lane) = (index / vectors, index % vectors * S::LANES);
            let out = self.out.cast::<Column>().wrapping_add(block * L::WEIGHTS);
            // SAFETY: passed on to the caller.
            let b = unsafe { Block::new(s, self.panel.add((first + block) * bytes), bytes, lane) };
            (b, out.cast::<f32>().wrapping_add(lane).cast())
        })
    }
}

struct OfFloats<F>(PhantomData<F>);

impl<F: Floats> Kernel for OfFloats<F> {
    type Args = Part;

    #[inline(always)]
    unsafe fn run<S: Simd>(s: S, part: &Part) {
        // SAFETY: the caller vouches for the panel, and the blocks fit the output.
        unsafe {
            for (b, out) in part.blocks::<S, F>(s) {
                for e in 0..F::WEIGHTS {
                    s.store(out.add(e * size_of::<Column>()), F::value(b, e));
                }
            }
        }
    }
}

struct OfCodes<F>(PhantomData<F>);

impl<F: Codes> Kernel for OfCodes<F> {
    type Args = Part;

    #[inline(always)]
    unsafe fn run<S: Simd>(s: S, part: &Part) {
        let recentre = s.splat_byte(0u8.wrapping_sub(F::ZERO));
        // SAFETY: the caller vouches for the panel.
        for (b, mut out) in unsafe { part.blocks::<S, F>(s) } {
            each_group!(g in ..F::WEIGHTS / GROUP, F::UNROLLED => {
                let w = Decoded::new::<F>(b, GROUP * g);
                // Unrolled, this loop would take long to compile for so many types.
                for quad in 0..black_box(8).min(8) {
                    let half = quad / 4;
                    let codes = s.add_bytes(w.codes[half][quad % 4], recentre);
                    for byte in 0..4 {
                        let code = s.to_float(s.shr_signed(s.shl(codes, 24 - 8 * byte), 24));
                        // SAFETY: the blocks fit the output.
                        unsafe { s.store(out, s.fma(w.offsets[half], code, w.scales[half])) };
                        out = out.wrapping_add(size_of::<Column>());
                    }
                }
            });
        }
    }
}

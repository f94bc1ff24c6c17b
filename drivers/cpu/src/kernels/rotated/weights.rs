//! Rotating decoded weights, and rounding them to eight bits.
//!
//! The work is done on shorts, which halves it. A span is first brought to one *grain*, so small that
//! rounding to it loses next to nothing, and so large that 32 weights cannot overflow a short.

use std::mem::MaybeUninit;

use ork_simd::{BIAS, Kernel, ROUNDER, Simd, butterflies_of_shorts};

use super::is_negated;
use crate::kernels::decode::{DecodedSpan, Slot};
use crate::kernels::tile::{Filling, TileSizes};
use crate::layout::{GROUP, PANEL, SPAN};

/// The grains in the largest weight that a span's scales allow.
const MOST_GRAINS: f32 = 1020.0;
/// The fewest grains in a step of the final codes. Rounding to grains then adds at most a sixth to the
/// variance of rounding to steps.
const LEAST_STEP: f32 = 16.0;

pub struct Fill<const HALVES: bool, const OFFSETS: bool>;

impl<const HALVES: bool, const OFFSETS: bool> Kernel for Fill<HALVES, OFFSETS> {
    type Args = Filling;

    #[inline(always)]
    unsafe fn run<S: Simd>(s: S, block: &Filling) {
        let (vectors, per_panel) = (S::TILE.1, PANEL / S::LANES);
        let quad_bytes = vectors * 4 * S::LANES;
        let tile_bytes = quad_bytes * (block.depth.len() / 4 + block.depth.len().div_ceil(SPAN));
        // Below 4, a code's multiplier would not fit in a short.
        let largest_code = (1u16 << (block.decoder.bits - usize::from(!OFFSETS))).max(4).into();
        let (panels, mut decoded) = (block.columns.div_ceil(PANEL), DecodedSpan::uninit());
        // A tile may be wider than a panel. Past the last one, that one is used again.
        for panel in 0..(panels * per_panel).next_multiple_of(vectors) / per_panel {
            for (index, (blocks, groups)) in block.spans(panel.min(panels - 1)).enumerate() {
                // SAFETY: the caller vouches for the weights, and for room to stage whole tiles.
                unsafe {
                    let first = block.decoder.signed::<S>(blocks, groups, &mut decoded).quad(0);
                    for v in 0..per_panel {
                        let vector = panel * per_panel + v;
                        let tile = block.out.add(vector / vectors * tile_bytes);
                        let span = tile.add(index * (SPAN / 4 + 1) * quad_bytes);
                        let slot = Slot::new::<S>(first, HALVES, OFFSETS).after(v * groups);
                        let out = span.add(vector % vectors * 4 * S::LANES);
                        Self::stage(s, (slot, groups), largest_code, out);
                    }
                }
            }
        }
    }
}

impl<const HALVES: bool, const OFFSETS: bool> Fill<HALVES, OFFSETS> {
    const PARTS: usize = 1 + HALVES as usize;

    /// Stages one vector's span, which is some decoded groups from `slot` on.
    #[inline(always)]
    unsafe fn stage<S: Simd>(s: S, (slot, groups): (Slot, usize), largest_code: f32, out: *mut u8) {
        let (quad_bytes, groups) = (S::TILE.1 * 4 * S::LANES, groups.min(SPAN / GROUP));
        let mut rotated = [MaybeUninit::<[S::Vector; 16]>::uninit(); SPAN / GROUP];
        // SAFETY: the caller vouches for the slots and the output, and `rotated` is read only where
        // it has been written.
        unsafe {
            let grain = Self::grain(s, (slot, groups), largest_code);
            let (inverse, mut largest) = (s.fdiv(s.splat_float(1.0), grain), [s.splat(0); 2]);
            for g in 0..groups {
                let shorts = Self::rotate(s, slot.after(g), inverse);
                for i in 0..16 {
                    largest[i % 2] = s.max_shorts(largest[i % 2], s.abs_shorts(shorts[i]));
                }
                rotated[g].write(shorts);
            }
            let largest = s.max_shorts(largest[0], largest[1]);
            let largest = s.to_float(s.max(s.lane_bits(largest, 0, 16), s.shr(largest, 16)));
            let largest = s.fmax(s.splat_float(127.0 * LEAST_STEP), largest);
            let shrink = s.floor(s.fdiv(s.splat_float(127.0 * 32768.0), largest));
            let as_shorts = to_shorts(s, shrink, s.splat_float(1.0));
            for g in 0..groups {
                let shorts = rotated[g].assume_init_ref();
                for i in 0..8 {
                    let even = s.scale_shorts(shorts[2 * i], as_shorts);
                    let odd = s.scale_shorts(shorts[2 * i + 1], as_shorts);
                    let codes = s.xor(s.merge_low_bytes(even, odd), s.splat_byte(BIAS));
                    s.store(out.add((8 * g + i) * quad_bytes), codes);
                }
            }
            // The two transforms together multiply the product by 32.
            let scale = s.fmul(grain, s.fdiv(s.splat_float(32768.0 / 32.0), shrink));
            s.store(out.add(8 * groups * quad_bytes), scale);
        }
    }

    /// It is not finite if any scale or offset is not.
    #[inline(always)]
    unsafe fn grain<S: Simd>(s: S, (slot, groups): (Slot, usize), largest_code: f32) -> S::Vector {
        let mut grain = s.splat_float(f32::MIN_POSITIVE);
        for g in 0..groups {
            for half in 0..Self::PARTS {
                // SAFETY: the caller vouches for the slots.
                let [scale, offset] = unsafe { Self::scale_and_offset(s, slot.after(g), half) };
                let mut needed =
                    s.fmul(s.magnitude(scale), s.splat_float(largest_code / MOST_GRAINS));
                if OFFSETS {
                    needed = s.fma(needed, s.magnitude(offset), s.splat_float(1.0 / MOST_GRAINS));
                }
                grain = s.max(grain, needed);
            }
        }
        grain
    }

    #[inline(always)]
    unsafe fn scale_and_offset<S: Simd>(s: S, slot: Slot, half: usize) -> [S::Vector; 2] {
        // SAFETY: the caller vouches for the slot.
        unsafe {
            [s.load(slot.scale(half)), if OFFSETS { s.load(slot.offset(half)) } else { s.splat(0) }]
        }
    }

    /// A group's transform, in grains. Vectors `2 * i` and `2 * i + 1` hold the even and the odd
    /// elements of quad `i`.
    #[inline(always)]
    unsafe fn rotate<S: Simd>(s: S, slot: Slot, inverse_grain: S::Vector) -> [S::Vector; 16] {
        let mut shorts = [s.splat(0); 16];
        for i in 0..8 {
            // SAFETY: the caller vouches for the slot.
            let (codes, [scale, offset]) =
                unsafe { (s.load(slot.quad(i)), Self::scale_and_offset(s, slot, i / 4)) };
            // A code goes to the top of its short, so 128 times the grains in it is its multiplier.
            let multiplier = to_shorts(s, s.fmul(scale, inverse_grain), s.splat_float(128.0));
            let mut pairs =
                [s.shuffle_quads(codes, [4, 0, 4, 1]), s.shuffle_quads(codes, [4, 2, 4, 3])];
            let negated = [is_negated(4 * i), is_negated(4 * i + 2)];
            let minus = s.sub_shorts(s.splat(0), multiplier);
            unroll!(p in 2 => {
                pairs[p] = s.scale_shorts(pairs[p], if negated[p] { minus } else { multiplier });
            });
            butterflies_of_shorts(s, &mut pairs);
            if OFFSETS {
                // It has cancelled in either the pairs' sum or their difference.
                let (pair, twice) = (
                    &mut pairs[usize::from(negated[0] != negated[1])],
                    to_shorts(s, s.fadd(offset, offset), inverse_grain),
                );
                *pair = if negated[0] {
                    s.sub_shorts(*pair, twice)
                } else {
                    s.add_shorts(*pair, twice)
                };
            }
            // Shorts that share a lane cannot be added, so after one level they change places.
            [shorts[2 * i], shorts[2 * i + 1]] = s.transpose_shorts(pairs[0], pairs[1]);
        }
        butterflies_of_shorts(s, &mut shorts);
        shorts
    }
}

/// The rounded product of two floats, in both shorts of each lane.
#[inline(always)]
fn to_shorts<S: Simd>(s: S, a: S::Vector, b: S::Vector) -> S::Vector {
    s.shuffle_quads(s.fma(s.splat_float(ROUNDER), a, b), [0, 1, 0, 1])
}

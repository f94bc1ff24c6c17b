//! Rotating a span of X, and rounding it to eight bits.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use ork_simd::{BIAS, Kernel, Simd, butterflies, prefetch};

use crate::layout::{GROUP, SPAN};

/// 256 activations after the transform, which is not normalised.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    /// They run from -127 to 127. At the end of a row, those past its last group are not used.
    pub codes: [i8; SPAN],
    /// Not a number, if any of the activations is not finite.
    pub scale: f32,
    /// What undoes the weights' [`BIAS`].
    pub bias: i32,
    padding: [u32; 2],
}

/// Up to a span of activations, in whole groups.
pub struct Rotation {
    pub values: *const f32,
    pub groups: usize,
    pub out: *mut Span,
}

const SIGNS: [f32; GROUP] = {
    let (mut signs, mut e) = ([1.0; GROUP], 0);
    while e < GROUP {
        signs[e] = if super::is_negated(e) { -1.0 } else { 1.0 };
        e += 1;
    }
    signs
};

pub struct Rotate;

impl Kernel for Rotate {
    type Args = Rotation;

    #[inline(always)]
    unsafe fn run<S: Simd>(s: S, part: &Rotation) {
        let vectors = GROUP / S::LANES;
        let mut rotated = std::mem::MaybeUninit::<[[f32; GROUP]; SPAN / GROUP]>::uninit();
        let (rotated, mut largest) = (rotated.as_mut_ptr().cast::<f32>(), [s.splat(0); 2]);
        let groups = part.groups.min(SPAN / GROUP);
        for first in (0..groups * GROUP).step_by(GROUP) {
            prefetch::<2048>(part.values.wrapping_add(first).cast());
            prefetch::<{ 2048 + 64 }>(part.values.wrapping_add(first).cast());
            let mut held = [s.splat(0); GROUP];
            for v in 0..vectors {
                // SAFETY: the caller vouches for this many groups.
                let values = unsafe { s.load(part.values.add(first + v * S::LANES).cast()) };
                held[v] = s.hadamard(s.fmul(values, s.load_floats(&cast_slice(&SIGNS)[v])));
            }
            butterflies(s, &mut held[..vectors]);
            for v in 0..vectors {
                largest[v % 2] = s.max(largest[v % 2], s.magnitude(held[v]));
                // SAFETY: the groups are at most a span.
                unsafe { s.store(rotated.add(first + v * S::LANES).cast(), held[v]) };
            }
        }
        let largest = f32::from_bits(s.largest_lane(s.max(largest[0], largest[1])).cast_unsigned());
        let scale = (largest * (1.0 / 127.0)).max(f32::MIN_POSITIVE);
        // SAFETY: the caller vouches for the output.
        let (out, inverse) = (unsafe { &mut *part.out }, s.splat_float(1.0 / scale));
        // Four vectors may be two groups. The second is then rounded from zeros.
        let len = (groups * GROUP).next_multiple_of(4 * S::LANES);
        // SAFETY: that is still at most a span, all of which is now written.
        let rotated = unsafe {
            rotated.add(groups * GROUP).write_bytes(0, len - groups * GROUP);
            std::slice::from_raw_parts(rotated, len)
        };
        let fours = cast_slice::<_, S::Floats>(rotated).chunks_exact(4);
        for (codes, four) in cast_slice_mut(&mut out.codes).iter_mut().zip(fours) {
            let mut scaled = [inverse; 4];
            unroll!(i in 4 => scaled[i] = s.fmul(s.load_floats(&four[i]), inverse));
            *codes = s.round_to_bytes(scaled);
        }
        out.scale = if largest.is_finite() { scale } else { f32::NAN };
        if BIAS != 0 {
            let sum: i16 =
                out.codes[..len].iter().fold(0, |sum, &code| sum.wrapping_add(code.into()));
            out.bias = -i32::from(BIAS) * i32::from(sum);
        }
    }
}

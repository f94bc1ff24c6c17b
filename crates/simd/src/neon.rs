//! NEON: with the dot product instruction (Cortex-A76 and A55), or plain Armv8.0 (A72 and A53).

#![allow(clippy::missing_transmute_annotations, reason = "each only renames a register's type")]

use std::arch::aarch64::*;
use std::arch::asm;

use std::mem::transmute as cast;

use crate::operations::quad_indices;
use crate::{Kernel, ROUNDER, Simd};

type V = int32x4_t;

/// NEON.
#[derive(Clone, Copy)]
pub struct Neon<const DOTPROD: bool>(());

impl Neon<false> {
    /// Every 64-bit Arm core has this much.
    pub const BASELINE: Self = Self(());
}

#[target_feature(enable = "dotprod")]
unsafe fn enter_with_dotprod<K: Kernel, S: Simd>(s: S, args: &K::Args) {
    // SAFETY: the caller vouches for the arguments.
    unsafe { K::run(s, args) }
}

/// The intrinsic is not stable yet.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot<const I: usize>(mut sum: V, w: V, x: V) -> V {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "sdot {sum:v}.4s, {w:v}.16b, {x:v}.4b[{i}]",
            sum = inout(vreg) sum, w = in(vreg) w, x = in(vreg) x, i = const I,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// Shift counts are tiny constants, and negative for a shift to the right.
#[inline(always)]
#[allow(clippy::cast_possible_truncation, reason = "no count is above 31")]
fn count(bits: usize) -> i8 {
    bits as i8
}

impl<const DOTPROD: bool> Simd for Neon<DOTPROD> {
    type Vector = V;
    type Words<'a> = V;
    /// Those of the first two lanes' quads, and of the last two.
    type Products = [int16x8_t; 2];
    type Floats = [f32; 4];
    type Bytes = [i8; 16];

    const NAME: &str = if DOTPROD { "neon-dotprod" } else { "neon" };
    const LANES: usize = 4;
    const HAS_DOT: bool = DOTPROD;

    #[inline]
    fn detect() -> Option<Self> {
        (!DOTPROD || std::arch::is_aarch64_feature_detected!("dotprod")).then_some(Self(()))
    }

    unsafe fn enter<K: Kernel>(args: &K::Args) {
        // SAFETY: the caller vouches for the instructions and the arguments.
        unsafe {
            if DOTPROD {
                enter_with_dotprod::<K, _>(Self(()), args)
            } else {
                K::run(Self(()), args)
            }
        }
    }

    accesses! {
        fn gather(table: *const i32, indices: V) -> V = {
            let [a, b, c, d] = cast::<_, [u32; 4]>(indices);
            let word = |index: u32| table.add(index as usize).read();
            cast([word(a), word(b), word(c), word(d)])
        };
        fn load(from: *const u8) -> V = from.cast::<V>().read_unaligned();
        // Left to find four neighbouring registers itself, the compiler spills others.
        fn load_four(from: *const u8) -> [V; 4] = {
            let (a, b, c, d);
            asm!(
                "ld1 {{v28.16b-v31.16b}}, [{}]", in(reg) from,
                out("v28") a, out("v29") b, out("v30") c, out("v31") d,
                options(readonly, nostack, preserves_flags),
            );
            [a, b, c, d]
        };
        fn store_four(to: *mut u8, four: [V; 4]) -> () = asm!(
            "st1 {{v28.16b-v31.16b}}, [{}]", in(reg) to,
            in("v28") four[0], in("v29") four[1], in("v30") four[2], in("v31") four[3],
            options(nostack, preserves_flags),
        );
        fn load_u8(from: *const u8) -> V = {
            let bytes = vcreate_u8(from.cast::<u32>().read_unaligned().into());
            cast(vmovl_u16(vget_low_u16(vmovl_u8(bytes))))
        };
        fn load_i8(from: *const u8) -> V = {
            let bytes = vcreate_s8(from.cast::<u32>().read_unaligned().into());
            vmovl_s16(vget_low_s16(vmovl_s8(bytes)))
        };
        fn load_u16(from: *const u8) -> V = cast(vmovl_u16(cast(vld1_u8(from))));
        fn load_f16(from: *const u8) -> V = cast(vcvt_f32_f16(cast(vld1_u8(from))));
        fn load_words<'a>(from: *const u8) -> Self::Words<'a> = from.cast::<V>().read_unaligned();
        fn load_nth_words<'a>(array: *const u8, i: usize) -> Self::Words<'a> =
            cast::<_, [V; 3]>(vld1q_u8_x3(array))[i];
        fn store(to: *mut u8, a: V) -> () = to.cast::<V>().write_unaligned(a);
        fn store_u8(to: *mut u8, a: V) -> () = {
            let gathered = vqtbl1q_u8(cast(a), cast([0x0c08_0400; 4]));
            to.cast::<i32>().write_unaligned(vgetq_lane_s32::<0>(cast(gathered)));
        };
        fn store_u16(to: *mut u8, a: V) -> () = vst1_u8(to, cast(vmovn_s32(a)));
        fn store_f16(to: *mut u8, a: V) -> () = vst1_u8(to, cast(vcvt_f16_f32(cast(a))));
        fn load_first(from: *const u8, lanes: usize) -> V = {
            let lane = |i| if i < lanes { from.cast::<i32>().add(i).read_unaligned() } else { 0 };
            cast([lane(0), lane(1), lane(2), 0])
        };
        fn store_first(to: *mut u8, a: V, lanes: usize) -> () = for i in 0..3 {
            if i < lanes {
                to.cast::<i32>().add(i).write_unaligned(cast::<V, [i32; 4]>(a)[i]);
            }
        };
    }

    operations! {
        fn load_floats(from: &[f32; 4]) -> V = cast(*from);
        fn to_floats(a: V) -> [f32; 4] = cast(a);

        // The cores without a dot product gain more from the compiler's order than spills cost them.
        fn settle(a: V) -> V = {
            let mut a = a;
            if DOTPROD {
                asm!("// {:v}", inout(vreg) a, options(nomem, nostack, preserves_flags));
            }
            a
        };

        fn splat(value: i32) -> V = vdupq_n_s32(value);
        fn and(a: V, b: V) -> V = vandq_s32(a, b);
        fn or(a: V, b: V) -> V = vorrq_s32(a, b);
        fn xor(a: V, b: V) -> V = veorq_s32(a, b);
        fn add(a: V, b: V) -> V = vaddq_s32(a, b);
        fn sub(a: V, b: V) -> V = vsubq_s32(a, b);
        fn mul(a: V, b: V) -> V = vmulq_s32(a, b);
        fn max(a: V, b: V) -> V = vmaxq_s32(a, b);
        fn less(a: V, b: V) -> V = cast(vcltq_s32(a, b));
        fn select(mask: V, yes: V, no: V) -> V = vbslq_s32(cast(mask), yes, no);
        fn shl(a: V, bits: usize) -> V = vshlq_s32(a, vdupq_n_s32(count(bits).into()));
        fn shr(a: V, bits: usize) -> V =
            cast(vshlq_u32(cast(a), vdupq_n_s32((-count(bits)).into())));
        fn shr_signed(a: V, bits: usize) -> V = vshlq_s32(a, vdupq_n_s32((-count(bits)).into()));
        fn largest_lane(a: V) -> i32 = vmaxvq_s32(a);
        fn sum_of_lanes(a: V) -> i32 = vaddvq_s32(a);
        fn interleave(a: V, b: V) -> [V; 2] = [vzip1q_s32(a, b), vzip2q_s32(a, b)];
        fn deinterleave(a: V, b: V) -> [V; 2] = [vuzp1q_s32(a, b), vuzp2q_s32(a, b)];

        fn to_float(a: V) -> V = cast(vcvtq_f32_s32(a));
        fn fadd(a: V, b: V) -> V = cast(vaddq_f32(cast(a), cast(b)));
        fn fsub(a: V, b: V) -> V = cast(vsubq_f32(cast(a), cast(b)));
        fn fmul(a: V, b: V) -> V = cast(vmulq_f32(cast(a), cast(b)));
        fn fdiv(a: V, b: V) -> V = cast(vdivq_f32(cast(a), cast(b)));
        fn floor(a: V) -> V = cast(vrndmq_f32(cast(a)));
        fn fma(sum: V, a: V, b: V) -> V = cast(vfmaq_f32(cast(sum), cast(a), cast(b)));
        fn fms(sum: V, a: V, b: V) -> V = cast(vfmsq_f32(cast(sum), cast(a), cast(b)));
        fn fsqrt(a: V) -> V = cast(vsqrtq_f32(cast(a)));
        fn fmax(a: V, b: V) -> V = cast(vmaxq_f32(cast(a), cast(b)));
        fn fmin(a: V, b: V) -> V = cast(vminq_f32(cast(a), cast(b)));
        fn fless(a: V, b: V) -> V = cast(vcltq_f32(cast(a), cast(b)));
        fn fequal(a: V, b: V) -> V = cast(vceqq_f32(cast(a), cast(b)));
        fn truncate(a: V) -> V = vcvtq_s32_f32(cast(a));
        fn largest_float(a: V) -> f32 = vmaxvq_f32(cast(a));
        fn sum_of_floats(a: V) -> f32 = vaddvq_f32(cast(a));
        // At each level a lane becomes its partner plus or minus itself.
        fn hadamard(a: V) -> V = {
            let a = vfmaq_f32(vrev64q_f32(cast(a)), cast(a), cast([1f32, -1., 1., -1.]));
            cast(vfmaq_f32(vextq_f32::<2>(a, a), a, cast([1f32, 1., -1., -1.])))
        };
        fn round_to_bytes(a: [V; 4]) -> [i8; 16] = {
            let [a, b, c, d] = cast::<_, [float32x4_t; 4]>(a);
            let low = vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(a)), vcvtnq_s32_f32(b));
            let high = vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(c)), vcvtnq_s32_f32(d));
            cast(vqmovn_high_s16(vqmovn_s16(low), high))
        };

        fn add_shorts(a: V, b: V) -> V = cast(vaddq_s16(cast(a), cast(b)));
        fn sub_shorts(a: V, b: V) -> V = cast(vsubq_s16(cast(a), cast(b)));
        fn max_shorts(a: V, b: V) -> V = cast(vmaxq_s16(cast(a), cast(b)));
        fn abs_shorts(a: V) -> V = cast(vabsq_s16(cast(a)));
        fn scale_shorts(a: V, b: V) -> V = cast(vqrdmulhq_s16(cast(a), cast(b)));
        fn transpose_shorts(a: V, b: V) -> [V; 2] = cast(vtrnq_s16(cast(a), cast(b)));
        fn merge_low_bytes(even: V, odd: V) -> V = cast(vtrn1q_s8(cast(even), cast(odd)));

        fn shuffle_quads(a: V, order: [u8; 4]) -> V =
            cast(vqtbl1q_u8(cast(a), cast(quad_indices(order))));
        fn add_bytes(a: V, b: V) -> V = cast(vaddq_u8(cast(a), cast(b)));
        // Told the factor, the compiler would use its powers, each from a register of its own.
        fn triple_bytes(a: V) -> V = {
            let tripled;
            asm!(
                "mul {:v}.16b, {:v}.16b, {:v}.16b", lateout(vreg) tripled, in(vreg) a,
                in(vreg) vdupq_n_u8(3), options(pure, nomem, nostack, preserves_flags),
            );
            tripled
        };
        fn look_up(table: [u8; 16], a: V) -> V = cast(vqtbl1q_u8(cast(table), cast(a)));
        fn leading_trit(a: V) -> V = {
            let (one, two) = (vcgtq_s8(cast(a), vdupq_n_s8(-43)), vcgtq_s8(cast(a), vdupq_n_s8(42)));
            cast(vabsq_s8(cast(vaddq_u8(one, two))))
        };
        // Bytes shift on their own here, so a field at the top needs no mask.
        fn byte_bits(a: V, from: usize, width: usize, to: usize) -> V = {
            let moved = vshlq_u8(cast(a), vdupq_n_s8(count(to) - count(from)));
            let moved = if from == to { a } else { cast(moved) };
            let mask = cast(vdupq_n_u8(((1 << width) - 1) << to));
            if to == 0 && from + width == 8 { moved } else { vandq_s32(moved, mask) }
        };

        // Each field is put above the others at the top of the byte, by one instruction and no mask.
        fn join_byte_bits(fields: [(V, usize, usize); 3]) -> V = {
            let [(a, from, width), second, third] = fields;
            if second.2 == 0 {
                return Self(()).byte_bits(a, from, width, 0);
            }
            let at_top = |(a, from, width): (V, usize, usize)| {
                vshlq_u8(cast(a), vdupq_n_s8(8 - count(from + width)))
            };
            let above = |field: (V, usize, usize), lower| match field.2 {
                0 => lower,
                1 => vsriq_n_u8::<1>(at_top(field), lower),
                _ => vsriq_n_u8::<2>(at_top(field), lower),
            };
            let joined = above(third, above(second, at_top(fields[0])));
            cast(vshlq_u8(joined, vdupq_n_s8(count(width + second.2 + third.2) - 8)))
        };

        // One instruction both extracts the nibble and merges it.
        fn topped_nibbles(a: V, nibble: usize, top: V, from: usize, width: usize) -> V = {
            let mask = cast(vdupq_n_u8((16 << width) - 1));
            let mut top: V = match from {
                4 => top,
                _ => cast(vshlq_u8(cast(top), vdupq_n_s8(4 - count(from)))),
            };
            if nibble == 1 {
                cast(vsriq_n_u8::<4>(cast(vandq_s32(top, mask)), cast(a)))
            } else {
                // The compiler would split the intrinsic back into three.
                asm!(
                    "bit {:v}.16b, {:v}.16b, {:v}.16b", inout(vreg) top, in(vreg) a,
                    in(vreg) vdupq_n_u8(15), options(pure, nomem, nostack, preserves_flags),
                );
                vandq_s32(top, mask)
            }
        };

        fn pick(x: V, i: usize) -> V = vdupq_n_s32(cast::<V, [i32; 4]>(x)[i]);
        fn dot(sum: V, w: V, x: V, i: usize) -> V = match i {
            _ if !DOTPROD => {
                let [first, last] = Self(()).products(w, x, i);
                vaddq_s32(sum, vpaddq_s32(vpaddlq_s16(first), vpaddlq_s16(last)))
            }
            0 => sdot::<0>(sum, w, x),
            1 => sdot::<1>(sum, w, x),
            2 => sdot::<2>(sum, w, x),
            _ => sdot::<3>(sum, w, x),
        };
        fn products(w: V, x: V, i: usize) -> [int16x8_t; 2] = {
            let (w, x) = (cast(w), cast(Self(()).pick(x, i)));
            [vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x)]
        };
        fn add_products(a: [int16x8_t; 2], b: [int16x8_t; 2]) -> [int16x8_t; 2] =
            [vaddq_s16(a[0], b[0]), vaddq_s16(a[1], b[1])];
        fn sum_products(sum: V, products: [int16x8_t; 2]) -> V =
            vpadalq_s16(sum, vpaddq_s16(products[0], products[1]));

        // A sum that starts from the rounder's bits is a float already, less a subtraction, which
        // takes half as long as a conversion.
        fn open_sum() -> V = cast(vdupq_n_f32(ROUNDER));
        fn close_sum(sum: V) -> V = cast(vsubq_f32(cast(sum), vdupq_n_f32(ROUNDER)));
    }

    #[inline(always)]
    fn byte(self, a: V, i: usize) -> V {
        match i {
            0 | 3 => self.lane_bits(a, 8 * i, 8),
            _ => self.shuffle_quads(a, [count(i).cast_unsigned(), 4, 4, 4]),
        }
    }

    #[inline(always)]
    fn signed_products(self, w: V, x: V, i: usize) -> [int16x8_t; 2] {
        self.products(w, x, i)
    }
}

//! AVX-512: with the dot product instruction of VNNI, or without.

#![allow(clippy::missing_transmute_annotations, reason = "each only renames a register's type")]

use std::arch::asm;
use std::arch::x86_64::*;

use std::mem::transmute as cast;

use crate::operations::quad_indices;
use crate::{Kernel, Simd};

type V = __m512i;
/// The words stay in memory, from where one instruction broadcasts any of them.
type Words = [[u8; 4]; 4];

/// AVX-512 F, BW and VL.
#[derive(Clone, Copy)]
pub struct Avx512<const VNNI: bool>(());

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
unsafe fn enter_with_vnni<K: Kernel, S: Simd>(s: S, args: &K::Args) {
    // SAFETY: the caller vouches for the arguments.
    unsafe { K::run(s, args) }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn settle(mut a: V) -> V {
    // SAFETY: it does nothing.
    unsafe { asm!("/* {} */", inout(zmm_reg) a, options(nomem, nostack, preserves_flags)) };
    a
}

impl<const VNNI: bool> Avx512<VNNI> {
    operations! {
        // One level of the transform: `partner + a`, or `partner - a` in the `high` lanes.
        fn hadamard_level(a: __m512, partner: __m512, high: __mmask16) -> __m512 = {
            let signs = _mm512_mask_blend_ps(high, _mm512_set1_ps(1.0), _mm512_set1_ps(-1.0));
            _mm512_fmadd_ps(a, signs, partner)
        };
    }
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type Vector = V;
    type Words<'a> = &'a Words;
    type Products = V;
    type Floats = [f32; 16];
    type Bytes = [i8; 64];

    const NAME: &str = "avx512";
    const LANES: usize = 16;
    const HAS_DOT: bool = VNNI;

    #[inline]
    fn detect() -> Option<Self> {
        let is_present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        is_present.then_some(Self(()))
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
    unsafe fn enter<K: Kernel>(args: &K::Args) {
        // SAFETY: the caller vouches for the instructions and the arguments.
        unsafe {
            if VNNI { enter_with_vnni::<K, _>(Self(()), args) } else { K::run(Self(()), args) }
        }
    }

    accesses! {
        fn gather(table: *const i32, indices: V) -> V = _mm512_i32gather_epi32::<4>(indices, table);
        fn load(from: *const u8) -> V = from.cast::<V>().read_unaligned();
        fn load_u8(from: *const u8) -> V = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()));
        fn load_i8(from: *const u8) -> V = _mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()));
        fn load_u16(from: *const u8) -> V = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
        fn load_f16(from: *const u8) -> V = cast(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast())));
        fn load_words<'a>(from: *const u8) -> Self::Words<'a> = &*from.cast::<Words>();
        fn store(to: *mut u8, a: V) -> () = to.cast::<V>().write_unaligned(a);
        fn store_u8(to: *mut u8, a: V) -> () = _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(a));
        fn store_u16(to: *mut u8, a: V) -> () =
            _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(a));
        fn store_f16(to: *mut u8, a: V) -> () =
            _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(a)));
        fn load_first(from: *const u8, lanes: usize) -> V =
            _mm512_maskz_loadu_epi32((1 << lanes) - 1, from.cast());
        fn store_first(to: *mut u8, a: V, lanes: usize) -> () =
            _mm512_mask_storeu_epi32(to.cast(), (1 << lanes) - 1, a);
    }

    operations! {
        fn load_floats(from: &[f32; 16]) -> V = cast(*from);
        fn to_floats(a: V) -> [f32; 16] = cast(a);

        fn settle(a: V) -> V = settle(a);
        fn settle_products(a: V) -> V = settle(a);

        fn splat(value: i32) -> V = _mm512_set1_epi32(value);
        fn and(a: V, b: V) -> V = _mm512_and_si512(a, b);
        fn or(a: V, b: V) -> V = _mm512_or_si512(a, b);
        fn xor(a: V, b: V) -> V = _mm512_xor_si512(a, b);
        fn add(a: V, b: V) -> V = _mm512_add_epi32(a, b);
        fn sub(a: V, b: V) -> V = _mm512_sub_epi32(a, b);
        fn mul(a: V, b: V) -> V = _mm512_mullo_epi32(a, b);
        fn max(a: V, b: V) -> V = _mm512_max_epi32(a, b);
        fn less(a: V, b: V) -> V = _mm512_maskz_set1_epi32(_mm512_cmplt_epi32_mask(a, b), -1);
        fn select(mask: V, yes: V, no: V) -> V =
            _mm512_mask_blend_epi32(_mm512_test_epi32_mask(mask, mask), no, yes);
        fn shl(a: V, bits: usize) -> V = _mm512_sll_epi32(a, cast([bits, 0]));
        fn shr(a: V, bits: usize) -> V = _mm512_srl_epi32(a, cast([bits, 0]));
        fn shr_signed(a: V, bits: usize) -> V = _mm512_sra_epi32(a, cast([bits, 0]));
        fn largest_lane(a: V) -> i32 = _mm512_reduce_max_epi32(a);
        fn sum_of_lanes(a: V) -> i32 = _mm512_reduce_add_epi32(a);
        fn interleave(a: V, b: V) -> [V; 2] = {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_epi32(a, low, b), _mm512_permutex2var_epi32(a, high, b)]
        };
        fn deinterleave(a: V, b: V) -> [V; 2] = {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
            [_mm512_permutex2var_epi32(a, even, b), _mm512_permutex2var_epi32(a, odd, b)]
        };

        fn to_float(a: V) -> V = cast(_mm512_cvtepi32_ps(a));
        fn fadd(a: V, b: V) -> V = cast(_mm512_add_ps(cast(a), cast(b)));
        fn fsub(a: V, b: V) -> V = cast(_mm512_sub_ps(cast(a), cast(b)));
        fn fmul(a: V, b: V) -> V = cast(_mm512_mul_ps(cast(a), cast(b)));
        fn fdiv(a: V, b: V) -> V = cast(_mm512_div_ps(cast(a), cast(b)));
        fn floor(a: V) -> V = cast(_mm512_roundscale_ps::<_MM_FROUND_FLOOR>(cast(a)));
        fn fma(sum: V, a: V, b: V) -> V = cast(_mm512_fmadd_ps(cast(a), cast(b), cast(sum)));
        fn fms(sum: V, a: V, b: V) -> V = cast(_mm512_fnmadd_ps(cast(a), cast(b), cast(sum)));
        fn fsqrt(a: V) -> V = cast(_mm512_sqrt_ps(cast(a)));
        fn fmax(a: V, b: V) -> V = cast(_mm512_max_ps(cast(a), cast(b)));
        fn fmin(a: V, b: V) -> V = cast(_mm512_min_ps(cast(a), cast(b)));
        fn fless(a: V, b: V) -> V =
            _mm512_maskz_set1_epi32(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(cast(a), cast(b)), -1);
        fn fequal(a: V, b: V) -> V =
            _mm512_maskz_set1_epi32(_mm512_cmp_ps_mask::<_CMP_EQ_OQ>(cast(a), cast(b)), -1);
        fn truncate(a: V) -> V = _mm512_cvttps_epi32(cast(a));
        fn largest_float(a: V) -> f32 = _mm512_reduce_max_ps(cast(a));
        fn sum_of_floats(a: V) -> f32 = _mm512_reduce_add_ps(cast(a));
        fn hadamard(a: V) -> V = {
            let (s, a) = (Self(()), cast(a));
            let a = s.hadamard_level(a, _mm512_permute_ps::<0b10_11_00_01>(a), 0xAAAA);
            let a = s.hadamard_level(a, _mm512_permute_ps::<0b01_00_11_10>(a), 0xCCCC);
            let a = s.hadamard_level(a, _mm512_shuffle_f32x4::<0b10_11_00_01>(a, a), 0xF0F0);
            cast(s.hadamard_level(a, _mm512_shuffle_f32x4::<0b01_00_11_10>(a, a), 0xFF00))
        };
        fn round_to_bytes(a: [V; 4]) -> [i8; 64] = {
            let [a, b, c, d] = cast::<_, [__m512; 4]>(a);
            let low = _mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b));
            let high = _mm512_packs_epi32(_mm512_cvtps_epi32(c), _mm512_cvtps_epi32(d));
            // Packing works within each quarter of the register, which this undoes.
            let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            cast(_mm512_permutexvar_epi32(order, _mm512_packs_epi16(low, high)))
        };

        fn add_shorts(a: V, b: V) -> V = _mm512_add_epi16(a, b);
        fn sub_shorts(a: V, b: V) -> V = _mm512_sub_epi16(a, b);
        fn max_shorts(a: V, b: V) -> V = _mm512_max_epi16(a, b);
        fn abs_shorts(a: V) -> V = _mm512_abs_epi16(a);
        fn scale_shorts(a: V, b: V) -> V = _mm512_mulhrs_epi16(a, b);

        fn shuffle_quads(a: V, order: [u8; 4]) -> V =
            _mm512_shuffle_epi8(a, cast([quad_indices(order); 4]));
        fn add_bytes(a: V, b: V) -> V = _mm512_add_epi8(a, b);
        fn look_up(table: [u8; 16], a: V) -> V = _mm512_shuffle_epi8(cast([table; 4]), a);
        fn leading_trit(a: V) -> V = {
            let one = _mm512_maskz_set1_epi8(_mm512_cmpgt_epu8_mask(a, cast([85u8; 64])), 1);
            _mm512_mask_set1_epi8(one, _mm512_cmpgt_epu8_mask(a, cast([170u8; 64])), 2)
        };

        fn pick(x: Self::Words<'_>, i: usize) -> V = _mm512_set1_epi32(i32::from_ne_bytes(x[i]));
        fn dot(sum: V, w: V, x: Self::Words<'_>, i: usize) -> V = if VNNI {
            _mm512_dpbusd_epi32(sum, w, Self(()).pick(x, i))
        } else {
            // The byte multiplier saturates, so even and odd bytes are widened to 16 bits instead.
            let x = Self(()).pick(x, i);
            let even_x = _mm512_srai_epi16::<8>(_mm512_slli_epi16::<8>(x));
            let even = _mm512_madd_epi16(_mm512_and_si512(w, _mm512_set1_epi16(0xff)), even_x);
            let odd = _mm512_madd_epi16(_mm512_srli_epi16::<8>(w), _mm512_srai_epi16::<8>(x));
            _mm512_add_epi32(sum, _mm512_add_epi32(even, odd))
        };
        fn products(w: V, x: Self::Words<'_>, i: usize) -> V =
            _mm512_maddubs_epi16(w, Self(()).pick(x, i));
        fn add_products(a: V, b: V) -> V = _mm512_add_epi16(a, b);
        fn sum_products(sum: V, products: V) -> V =
            _mm512_add_epi32(sum, _mm512_madd_epi16(products, _mm512_set1_epi16(1)));
        // One operand must be unsigned, so the weights give their signs to X.
        fn signed_products(w: V, x: Self::Words<'_>, i: usize) -> V = {
            let (w, x) = (_mm512_xor_si512(w, _mm512_set1_epi8(-128)), Self(()).pick(x, i));
            let x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), _mm512_setzero_si512(), x);
            _mm512_maddubs_epi16(_mm512_abs_epi8(w), x)
        };
    }
}

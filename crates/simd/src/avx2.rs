//! AVX2 with FMA and F16C: with the dot product instruction of AVX-VNNI, or without.

#![allow(clippy::missing_transmute_annotations, reason = "each only renames a register's type")]

use std::arch::asm;
use std::arch::x86_64::*;

use std::mem::transmute as cast;

use crate::operations::quad_indices;
use crate::{Kernel, Simd};

type V = __m256i;
/// The words stay in memory, from where one instruction broadcasts any of them.
type Words = [[u8; 4]; 4];

/// AVX2 with FMA and F16C, and perhaps AVX-VNNI.
#[derive(Clone, Copy)]
pub struct Avx2<const VNNI: bool>(());

#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
unsafe fn enter_with_vnni<K: Kernel, S: Simd>(s: S, args: &K::Args) {
    // SAFETY: the caller vouches for the arguments.
    unsafe { K::run(s, args) }
}

#[inline]
#[target_feature(enable = "avx")]
fn settle(mut a: V) -> V {
    // SAFETY: it does nothing.
    unsafe { asm!("/* {} */", inout(ymm_reg) a, options(nomem, nostack, preserves_flags)) };
    a
}

impl<const VNNI: bool> Avx2<VNNI> {
    operations! {
        // All ones in the first lanes.
        fn first(lanes: usize) -> V = {
            let count = _mm256_broadcastd_epi32(cast([lanes, 0]));
            _mm256_cmpgt_epi32(count, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
        };
    }
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type Vector = V;
    type Words<'a> = &'a Words;
    type Products = V;
    type Floats = [f32; 8];
    type Bytes = [i8; 32];

    const NAME: &str = "avx2";
    const LANES: usize = 8;
    const HAS_DOT: bool = VNNI;

    #[inline]
    fn detect() -> Option<Self> {
        let is_present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        is_present.then_some(Self(()))
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn enter<K: Kernel>(args: &K::Args) {
        // SAFETY: the caller vouches for the instructions and the arguments.
        unsafe {
            if VNNI { enter_with_vnni::<K, _>(Self(()), args) } else { K::run(Self(()), args) }
        }
    }

    accesses! {
        fn gather(table: *const i32, indices: V) -> V = _mm256_i32gather_epi32::<4>(table, indices);
        fn load(from: *const u8) -> V = from.cast::<V>().read_unaligned();
        fn load_u8(from: *const u8) -> V = _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()));
        fn load_i8(from: *const u8) -> V = _mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast()));
        fn load_u16(from: *const u8) -> V = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
        fn load_f16(from: *const u8) -> V = cast(_mm256_cvtph_ps(_mm_loadu_si128(from.cast())));
        fn load_words<'a>(from: *const u8) -> Self::Words<'a> = &*from.cast::<Words>();
        fn store(to: *mut u8, a: V) -> () = to.cast::<V>().write_unaligned(a);
        fn store_u8(to: *mut u8, a: V) -> () = {
            let gathered = _mm256_shuffle_epi8(a, _mm256_set1_epi32(0x0c08_0400));
            let [low, _, _, _, high, ..] = cast::<V, [i32; 8]>(gathered);
            to.cast::<[i32; 2]>().write_unaligned([low, high]);
        };
        fn store_u16(to: *mut u8, a: V) -> () = {
            let gathered = _mm256_shuffle_epi8(a, _mm256_set1_epi64x(0x0d0c_0908_0504_0100));
            let [low, _, high, _] = cast::<V, [i64; 4]>(gathered);
            to.cast::<[i64; 2]>().write_unaligned([low, high]);
        };
        fn store_f16(to: *mut u8, a: V) -> () =
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(a)));
        fn load_first(from: *const u8, lanes: usize) -> V =
            _mm256_maskload_epi32(from.cast(), Self(()).first(lanes));
        fn store_first(to: *mut u8, a: V, lanes: usize) -> () =
            _mm256_maskstore_epi32(to.cast(), Self(()).first(lanes), a);
    }

    operations! {
        fn load_floats(from: &[f32; 8]) -> V = cast(*from);
        fn to_floats(a: V) -> [f32; 8] = cast(a);

        fn settle(a: V) -> V = settle(a);
        fn settle_products(a: V) -> V = settle(a);

        fn splat(value: i32) -> V = _mm256_set1_epi32(value);
        fn and(a: V, b: V) -> V = _mm256_and_si256(a, b);
        fn or(a: V, b: V) -> V = _mm256_or_si256(a, b);
        fn xor(a: V, b: V) -> V = _mm256_xor_si256(a, b);
        fn add(a: V, b: V) -> V = _mm256_add_epi32(a, b);
        fn sub(a: V, b: V) -> V = _mm256_sub_epi32(a, b);
        fn mul(a: V, b: V) -> V = _mm256_mullo_epi32(a, b);
        fn max(a: V, b: V) -> V = _mm256_max_epi32(a, b);
        fn less(a: V, b: V) -> V = _mm256_cmpgt_epi32(b, a);
        fn select(mask: V, yes: V, no: V) -> V =
            cast(_mm256_blendv_ps(cast(no), cast(yes), cast(mask)));
        fn shl(a: V, bits: usize) -> V = _mm256_sll_epi32(a, cast([bits, 0]));
        fn shr(a: V, bits: usize) -> V = _mm256_srl_epi32(a, cast([bits, 0]));
        fn shr_signed(a: V, bits: usize) -> V = _mm256_sra_epi32(a, cast([bits, 0]));
        fn largest_lane(a: V) -> i32 = {
            let a = _mm_max_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a));
            let a = _mm_max_epi32(a, _mm_unpackhi_epi64(a, a));
            _mm_cvtsi128_si32(_mm_max_epi32(a, _mm_srli_epi64::<32>(a)))
        };
        fn sum_of_lanes(a: V) -> i32 = {
            let a = _mm_add_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a));
            let a = _mm_add_epi32(a, _mm_unpackhi_epi64(a, a));
            _mm_cvtsi128_si32(_mm_add_epi32(a, _mm_srli_epi64::<32>(a)))
        };
        // Shuffles work within each half of the register, so a second one puts the halves in order.
        fn interleave(a: V, b: V) -> [V; 2] = {
            let (low, high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
            [
                _mm256_permute2x128_si256::<0x20>(low, high),
                _mm256_permute2x128_si256::<0x31>(low, high),
            ]
        };
        fn deinterleave(a: V, b: V) -> [V; 2] = {
            let even = cast(_mm256_shuffle_ps::<0b10_00_10_00>(cast(a), cast(b)));
            let odd = cast(_mm256_shuffle_ps::<0b11_01_11_01>(cast(a), cast(b)));
            [
                _mm256_permute4x64_epi64::<0b11_01_10_00>(even),
                _mm256_permute4x64_epi64::<0b11_01_10_00>(odd),
            ]
        };

        fn to_float(a: V) -> V = cast(_mm256_cvtepi32_ps(a));
        fn fadd(a: V, b: V) -> V = cast(_mm256_add_ps(cast(a), cast(b)));
        fn fsub(a: V, b: V) -> V = cast(_mm256_sub_ps(cast(a), cast(b)));
        fn fmul(a: V, b: V) -> V = cast(_mm256_mul_ps(cast(a), cast(b)));
        fn fdiv(a: V, b: V) -> V = cast(_mm256_div_ps(cast(a), cast(b)));
        fn floor(a: V) -> V = cast(_mm256_floor_ps(cast(a)));
        fn fma(sum: V, a: V, b: V) -> V = cast(_mm256_fmadd_ps(cast(a), cast(b), cast(sum)));
        fn fms(sum: V, a: V, b: V) -> V = cast(_mm256_fnmadd_ps(cast(a), cast(b), cast(sum)));
        fn fsqrt(a: V) -> V = cast(_mm256_sqrt_ps(cast(a)));
        fn fmax(a: V, b: V) -> V = cast(_mm256_max_ps(cast(a), cast(b)));
        fn fmin(a: V, b: V) -> V = cast(_mm256_min_ps(cast(a), cast(b)));
        fn fless(a: V, b: V) -> V = cast(_mm256_cmp_ps::<_CMP_LT_OQ>(cast(a), cast(b)));
        fn fequal(a: V, b: V) -> V = cast(_mm256_cmp_ps::<_CMP_EQ_OQ>(cast(a), cast(b)));
        fn truncate(a: V) -> V = _mm256_cvttps_epi32(cast(a));
        fn largest_float(a: V) -> f32 = {
            let [low, high] = cast::<V, [__m128; 2]>(a);
            let a = _mm_max_ps(low, high);
            let a = _mm_max_ps(a, _mm_movehl_ps(a, a));
            _mm_cvtss_f32(_mm_max_ss(a, _mm_movehdup_ps(a)))
        };
        fn sum_of_floats(a: V) -> f32 = {
            let [low, high] = cast::<V, [__m128; 2]>(a);
            let a = _mm_add_ps(low, high);
            let a = _mm_add_ps(a, _mm_movehl_ps(a, a));
            _mm_cvtss_f32(_mm_add_ss(a, _mm_movehdup_ps(a)))
        };
        // At each level a lane becomes its partner plus or minus itself.
        fn hadamard(a: V) -> V = {
            let (a, signs) = (cast(a), _mm256_setr_ps(1., -1., 1., -1., 1., -1., 1., -1.));
            let a = _mm256_fmadd_ps(a, signs, _mm256_permute_ps::<0b10_11_00_01>(a));
            let signs = _mm256_setr_ps(1., 1., -1., -1., 1., 1., -1., -1.);
            let a = _mm256_fmadd_ps(a, signs, _mm256_permute_ps::<0b01_00_11_10>(a));
            let signs = _mm256_setr_ps(1., 1., 1., 1., -1., -1., -1., -1.);
            cast(_mm256_fmadd_ps(a, signs, _mm256_permute2f128_ps::<1>(a, a)))
        };
        fn round_to_bytes(a: [V; 4]) -> [i8; 32] = {
            let [a, b, c, d] = cast::<_, [__m256; 4]>(a);
            let low = _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));
            let high = _mm256_packs_epi32(_mm256_cvtps_epi32(c), _mm256_cvtps_epi32(d));
            // Packing works within each half of the register, which this undoes.
            let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            cast(_mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order))
        };

        fn add_shorts(a: V, b: V) -> V = _mm256_add_epi16(a, b);
        fn sub_shorts(a: V, b: V) -> V = _mm256_sub_epi16(a, b);
        fn max_shorts(a: V, b: V) -> V = _mm256_max_epi16(a, b);
        fn abs_shorts(a: V) -> V = _mm256_abs_epi16(a);
        fn scale_shorts(a: V, b: V) -> V = _mm256_mulhrs_epi16(a, b);

        fn shuffle_quads(a: V, order: [u8; 4]) -> V =
            _mm256_shuffle_epi8(a, cast([quad_indices(order); 2]));
        fn add_bytes(a: V, b: V) -> V = _mm256_add_epi8(a, b);
        fn look_up(table: [u8; 16], a: V) -> V = _mm256_shuffle_epi8(cast([table; 2]), a);
        fn leading_trit(a: V) -> V = {
            let signed = _mm256_xor_si256(a, _mm256_set1_epi8(-128));
            let one = _mm256_cmpgt_epi8(signed, _mm256_set1_epi8(-43));
            let two = _mm256_cmpgt_epi8(signed, _mm256_set1_epi8(42));
            _mm256_abs_epi8(_mm256_add_epi8(one, two))
        };

        fn pick(x: Self::Words<'_>, i: usize) -> V = _mm256_set1_epi32(i32::from_ne_bytes(x[i]));
        fn dot(sum: V, w: V, x: Self::Words<'_>, i: usize) -> V = if VNNI {
            _mm256_dpbusd_avx_epi32(sum, w, Self(()).pick(x, i))
        } else {
            // The byte multiplier saturates, so even and odd bytes are widened to 16 bits instead.
            let x = Self(()).pick(x, i);
            let even_x = _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(x));
            let even = _mm256_madd_epi16(_mm256_and_si256(w, _mm256_set1_epi16(0xff)), even_x);
            let odd = _mm256_madd_epi16(_mm256_srli_epi16::<8>(w), _mm256_srai_epi16::<8>(x));
            _mm256_add_epi32(sum, _mm256_add_epi32(even, odd))
        };
        fn products(w: V, x: Self::Words<'_>, i: usize) -> V =
            _mm256_maddubs_epi16(w, Self(()).pick(x, i));
        fn add_products(a: V, b: V) -> V = _mm256_add_epi16(a, b);
        fn sum_products(sum: V, products: V) -> V =
            _mm256_add_epi32(sum, _mm256_madd_epi16(products, _mm256_set1_epi16(1)));
        // One operand must be unsigned, so the weights give their signs to X.
        fn signed_products(w: V, x: Self::Words<'_>, i: usize) -> V = {
            let w = _mm256_xor_si256(w, _mm256_set1_epi8(-128));
            _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(Self(()).pick(x, i), w))
        };
    }
}

//! AVX-512 with VNNI.

#![allow(clippy::missing_transmute_annotations, reason = "each only renames a register's type")]

use std::arch::x86_64::*;

use std::mem::transmute as cast;

use super::{Kernel, Simd};

type V = __m512i;
/// The words stay in memory, from where one instruction broadcasts any of them.
type Words = [[u8; 4]; 4];

#[derive(Clone, Copy)]
pub struct Avx512(());

impl Avx512 {
    pub fn is_present() -> bool {
        is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni")
    }
}

impl Simd for Avx512 {
    type Vector = V;
    /// A broadcast from memory is only a load, so the words stay there.
    type Words<'a> = &'a Words;

    const LANES: usize = 16;
    // 24 sums, four vectors of weights and one of X, in 32 registers.
    const TILE: (usize, usize) = (6, 4);
    // Twelve chains hide the four cycles that each of two multipliers takes.
    const SCALED_TILE: (usize, usize) = (6, 2);
    const HAS_DOT: bool = true;

    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
    unsafe fn enter<K: Kernel>(args: &K::Args) {
        // SAFETY: the caller vouches for the arguments.
        unsafe { K::run(Self(()), args) }
    }

    accesses! {
        fn load(from: *const u8) -> V = from.cast::<V>().read_unaligned();
        fn load_u8(from: *const u8) -> V = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()));
        fn load_u16(from: *const u8) -> V = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
        fn load_f16(from: *const u8) -> V = cast(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast())));
        fn load_words<'a>(from: *const u8) -> Self::Words<'a> = &*from.cast::<Words>();
        fn store(to: *mut u8, a: V) -> () = to.cast::<V>().write_unaligned(a);
        fn store_u8(to: *mut u8, a: V) -> () = _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(a));
    }

    operations! {
        fn splat(value: i32) -> V = _mm512_set1_epi32(value);
        fn and(a: V, b: V) -> V = _mm512_and_si512(a, b);
        fn or(a: V, b: V) -> V = _mm512_or_si512(a, b);
        fn add(a: V, b: V) -> V = _mm512_add_epi32(a, b);
        fn sub(a: V, b: V) -> V = _mm512_sub_epi32(a, b);
        fn max(a: V, b: V) -> V = _mm512_max_epi32(a, b);
        fn shl(a: V, bits: usize) -> V = _mm512_sll_epi32(a, cast([bits, 0]));
        fn shr(a: V, bits: usize) -> V = _mm512_srl_epi32(a, cast([bits, 0]));
        fn shr_signed(a: V, bits: usize) -> V = _mm512_sra_epi32(a, cast([bits, 0]));
        fn largest_lane(a: V) -> i32 = _mm512_reduce_max_epi32(a);
        fn sum_of_lanes(a: V) -> i32 = _mm512_reduce_add_epi32(a);

        fn to_float(a: V) -> V = cast(_mm512_cvtepi32_ps(a));
        fn fadd(a: V, b: V) -> V = cast(_mm512_add_ps(cast(a), cast(b)));
        fn fmul(a: V, b: V) -> V = cast(_mm512_mul_ps(cast(a), cast(b)));
        fn fdiv(a: V, b: V) -> V = cast(_mm512_div_ps(cast(a), cast(b)));
        fn floor(a: V) -> V = cast(_mm512_roundscale_ps::<_MM_FROUND_FLOOR>(cast(a)));
        fn fma(sum: V, a: V, b: V) -> V = cast(_mm512_fmadd_ps(cast(a), cast(b), cast(sum)));

        fn add_bytes(a: V, b: V) -> V = _mm512_add_epi8(a, b);
        fn look_up(table: [u8; 16], a: V) -> V = _mm512_shuffle_epi8(cast([table; 4]), a);
        fn leading_trit(a: V) -> V = {
            let one = _mm512_maskz_set1_epi8(_mm512_cmpgt_epu8_mask(a, cast([85u8; 64])), 1);
            _mm512_mask_set1_epi8(one, _mm512_cmpgt_epu8_mask(a, cast([170u8; 64])), 2)
        };

        fn pick(x: Self::Words<'_>, i: usize) -> V = _mm512_set1_epi32(i32::from_ne_bytes(x[i]));
        fn dot_exact(sum: V, w: V, x: Self::Words<'_>, i: usize) -> V =
            _mm512_dpbusd_epi32(sum, w, Self(()).pick(x, i));
    }
}

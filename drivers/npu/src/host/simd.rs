//! Vectors of floats on each instruction set.

/// An instruction set with vectors of `L` floats. A value of it exists only where it can run.
pub trait Isa<const L: usize>: Copy {
    type Vector: Copy;

    fn load(self, values: &[f32; L]) -> Self::Vector;
    fn store(self, vector: Self::Vector) -> [f32; L];
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn abs(self, a: Self::Vector) -> Self::Vector;
    /// `value` in the lanes where `key` is below `limit`, and zero in the others.
    fn where_below(self, value: Self::Vector, key: Self::Vector, limit: f32) -> Self::Vector;
    /// The Walsh-Hadamard transform across the lanes, not normalised.
    fn hadamard(self, vector: Self::Vector) -> Self::Vector;
    /// Rounds to the nearest int8, ties to even.
    fn round(self, vectors: [Self::Vector; 4]) -> [[i8; L]; 4];
}

/// Asks for a cache line to be fetched. Any address will do.
#[inline(always)]
pub fn prefetch(address: *const f32) {
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
}

/// Compiles each function for every instruction set, and runs it on the best, which its first
/// parameter receives. Plain loops in it are vectorised for that set too.
macro_rules! vectorised {
    ($(
        $(#[$doc:meta])*
        $visibility:vis fn $name:ident($isa:ident, $($argument:ident: $ty:ty),*) -> $result:ty $body:block
    )*) => {$(
        $(#[$doc])*
        $visibility fn $name($($argument: $ty),*) -> $result {
            #[inline(always)]
            fn generic<const L: usize, I: Isa<L>>($isa: I, $($argument: $ty),*) -> $result $body

            #[cfg(target_arch = "x86_64")]
            {
                use $crate::host::simd::x86::{Avx2, Avx512};

                #[target_feature(enable = "avx512f,avx512bw")]
                fn widest(isa: Avx512, $($argument: $ty),*) -> $result {
                    generic(isa, $($argument),*)
                }
                #[target_feature(enable = "avx2,fma")]
                fn wide(isa: Avx2, $($argument: $ty),*) -> $result {
                    generic(isa, $($argument),*)
                }
                if let Some(isa) = Avx512::detect() {
                    // SAFETY: the features were just detected.
                    return unsafe { widest(isa, $($argument),*) };
                } else if let Some(isa) = Avx2::detect() {
                    // SAFETY: as above.
                    return unsafe { wide(isa, $($argument),*) };
                }
            }
            generic($crate::host::simd::Baseline, $($argument),*)
        }
    )*};
}
pub(super) use vectorised;

#[cfg(target_arch = "aarch64")]
pub use neon::Neon as Baseline;
#[cfg(not(target_arch = "aarch64"))]
pub use portable::Portable as Baseline;

/// Methods whose bodies are intrinsics.
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $ty:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $ty),*) -> $result {
            // SAFETY: `self` shows that the instructions exist, and none of these touches memory.
            unsafe { $body }
        }
    )*};
}

/// Loads and stores, which the compiler makes from a change of type.
macro_rules! moves {
    ($lanes:literal) => {
        #[inline(always)]
        fn load(self, values: &[f32; $lanes]) -> Self::Vector {
            // SAFETY: a vector is that many floats.
            unsafe { std::mem::transmute::<[f32; $lanes], Self::Vector>(*values) }
        }

        #[inline(always)]
        fn store(self, vector: Self::Vector) -> [f32; $lanes] {
            // SAFETY: as above.
            unsafe { std::mem::transmute::<Self::Vector, [f32; $lanes]>(vector) }
        }
    };
}

#[cfg(target_arch = "aarch64")]
mod neon {
    use std::arch::aarch64::*;
    use std::mem::transmute;

    /// Armv8.0's vectors, which every Rockchip board has.
    #[derive(Clone, Copy)]
    pub struct Neon;

    #[inline]
    #[target_feature(enable = "neon")]
    fn hadamard4(values: float32x4_t) -> float32x4_t {
        let (plus, minus) = (vdup_n_f32(1.0), vdup_n_f32(-1.0));
        let alternating = vzip1_f32(plus, minus);
        let pairs = vfmaq_f32(vrev64q_f32(values), values, vcombine_f32(alternating, alternating));
        vfmaq_f32(vextq_f32::<2>(pairs, pairs), pairs, vcombine_f32(plus, minus))
    }

    #[inline]
    #[target_feature(enable = "neon")]
    fn round8([low, high]: [float32x4_t; 2]) -> int16x8_t {
        vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(low)), vcvtnq_s32_f32(high))
    }

    impl super::Isa<8> for Neon {
        type Vector = [float32x4_t; 2];

        moves!(8);
        intrinsics! {
            fn add(a: Self::Vector, b: Self::Vector) -> Self::Vector {
                [vaddq_f32(a[0], b[0]), vaddq_f32(a[1], b[1])]
            }
            fn sub(a: Self::Vector, b: Self::Vector) -> Self::Vector {
                [vsubq_f32(a[0], b[0]), vsubq_f32(a[1], b[1])]
            }
            fn mul(a: Self::Vector, b: Self::Vector) -> Self::Vector {
                [vmulq_f32(a[0], b[0]), vmulq_f32(a[1], b[1])]
            }
            fn abs(a: Self::Vector) -> Self::Vector {
                [vabsq_f32(a[0]), vabsq_f32(a[1])]
            }
            fn where_below(value: Self::Vector, key: Self::Vector, limit: f32) -> Self::Vector {
                let (limit, zero) = (vdupq_n_f32(limit), vdupq_n_f32(0.0));
                let (low, high) = (vcltq_f32(key[0], limit), vcltq_f32(key[1], limit));
                [vbslq_f32(low, value[0], zero), vbslq_f32(high, value[1], zero)]
            }
            fn hadamard(vector: Self::Vector) -> Self::Vector {
                let (low, high) = (hadamard4(vector[0]), hadamard4(vector[1]));
                [vaddq_f32(low, high), vsubq_f32(low, high)]
            }
            fn round(vectors: [Self::Vector; 4]) -> [[i8; 8]; 4] {
                let low = vqmovn_high_s16(vqmovn_s16(round8(vectors[0])), round8(vectors[1]));
                let high = vqmovn_high_s16(vqmovn_s16(round8(vectors[2])), round8(vectors[3]));
                transmute::<[int8x16_t; 2], [[i8; 8]; 4]>([low, high])
            }
        }
    }
}

/// For the simulator and the benchmark: no NPU sits beside such a CPU.
#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use std::arch::x86_64::*;

    #[derive(Clone, Copy)]
    pub struct Avx2(());

    impl Avx2 {
        #[inline]
        pub fn detect() -> Option<Self> {
            (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"))
                .then_some(Self(()))
        }
    }

    impl super::Isa<8> for Avx2 {
        type Vector = __m256;

        moves!(8);
        intrinsics! {
            fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
            fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
            fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
            fn abs(a: __m256) -> __m256 { _mm256_andnot_ps(_mm256_set1_ps(-0.0), a) }
            fn where_below(value: __m256, key: __m256, limit: f32) -> __m256 {
                _mm256_and_ps(value, _mm256_cmp_ps::<_CMP_LT_OQ>(key, _mm256_set1_ps(limit)))
            }
            fn hadamard(x: __m256) -> __m256 {
                let signs = _mm256_setr_ps(1., -1., 1., -1., 1., -1., 1., -1.);
                let x = _mm256_fmadd_ps(x, signs, _mm256_permute_ps::<0b10_11_00_01>(x));
                let signs = _mm256_setr_ps(1., 1., -1., -1., 1., 1., -1., -1.);
                let x = _mm256_fmadd_ps(x, signs, _mm256_permute_ps::<0b01_00_11_10>(x));
                let signs = _mm256_setr_ps(1., 1., 1., 1., -1., -1., -1., -1.);
                _mm256_fmadd_ps(x, signs, _mm256_permute2f128_ps::<1>(x, x))
            }
            fn round(x: [__m256; 4]) -> [[i8; 8]; 4] {
                let low = _mm256_packs_epi32(_mm256_cvtps_epi32(x[0]), _mm256_cvtps_epi32(x[1]));
                let high = _mm256_packs_epi32(_mm256_cvtps_epi32(x[2]), _mm256_cvtps_epi32(x[3]));
                // Packing works within each half of the register, which this undoes.
                let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
                bytemuck::cast(_mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order))
            }
        }
    }

    #[derive(Clone, Copy)]
    pub struct Avx512(());

    impl Avx512 {
        #[inline]
        pub fn detect() -> Option<Self> {
            is_x86_feature_detected!("avx512bw").then_some(Self(()))
        }
    }

    /// One level of the transform: `partner + x`, or `partner - x` in the `high` lanes.
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn level(x: __m512, partner: __m512, high: __mmask16) -> __m512 {
        let signs = _mm512_mask_blend_ps(high, _mm512_set1_ps(1.0), _mm512_set1_ps(-1.0));
        _mm512_fmadd_ps(x, signs, partner)
    }

    impl super::Isa<16> for Avx512 {
        type Vector = __m512;

        moves!(16);
        intrinsics! {
            fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
            fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
            fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
            fn abs(a: __m512) -> __m512 { _mm512_abs_ps(a) }
            fn where_below(value: __m512, key: __m512, limit: f32) -> __m512 {
                _mm512_maskz_mov_ps(_mm512_cmplt_ps_mask(key, _mm512_set1_ps(limit)), value)
            }
            fn hadamard(x: __m512) -> __m512 {
                let x = level(x, _mm512_permute_ps::<0b10_11_00_01>(x), 0xAAAA);
                let x = level(x, _mm512_permute_ps::<0b01_00_11_10>(x), 0xCCCC);
                let x = level(x, _mm512_shuffle_f32x4::<0b10_11_00_01>(x, x), 0xF0F0);
                level(x, _mm512_shuffle_f32x4::<0b01_00_11_10>(x, x), 0xFF00)
            }
            fn round(x: [__m512; 4]) -> [[i8; 16]; 4] {
                let low = _mm512_packs_epi32(_mm512_cvtps_epi32(x[0]), _mm512_cvtps_epi32(x[1]));
                let high = _mm512_packs_epi32(_mm512_cvtps_epi32(x[2]), _mm512_cvtps_epi32(x[3]));
                let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
                let bytes = _mm512_permutexvar_epi32(order, _mm512_packs_epi16(low, high));
                std::mem::transmute::<__m512i, [[i8; 16]; 4]>(bytes)
            }
        }
    }
}

#[cfg(any(test, not(target_arch = "aarch64")))]
pub mod portable {
    use std::array::from_fn;

    #[derive(Clone, Copy)]
    pub struct Portable;

    impl super::Isa<8> for Portable {
        type Vector = [f32; 8];

        fn load(self, values: &[f32; 8]) -> [f32; 8] {
            *values
        }

        fn store(self, vector: [f32; 8]) -> [f32; 8] {
            vector
        }

        fn add(self, a: [f32; 8], b: [f32; 8]) -> [f32; 8] {
            from_fn(|lane| a[lane] + b[lane])
        }

        fn sub(self, a: [f32; 8], b: [f32; 8]) -> [f32; 8] {
            from_fn(|lane| a[lane] - b[lane])
        }

        fn mul(self, a: [f32; 8], b: [f32; 8]) -> [f32; 8] {
            from_fn(|lane| a[lane] * b[lane])
        }

        fn abs(self, a: [f32; 8]) -> [f32; 8] {
            a.map(f32::abs)
        }

        fn where_below(self, value: [f32; 8], key: [f32; 8], limit: f32) -> [f32; 8] {
            from_fn(|lane| if key[lane] < limit { value[lane] } else { 0.0 })
        }

        fn hadamard(self, vector: [f32; 8]) -> [f32; 8] {
            [1, 2, 4].into_iter().fold(vector, |x, span| {
                from_fn(|lane| x[lane ^ span] + if lane & span == 0 { x[lane] } else { -x[lane] })
            })
        }

        #[allow(clippy::cast_possible_truncation, reason = "the value is whole, and saturates")]
        fn round(self, vectors: [[f32; 8]; 4]) -> [[i8; 8]; 4] {
            vectors.map(|vector| vector.map(|value| value.round_ties_even() as i8))
        }
    }
}

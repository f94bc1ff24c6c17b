//! Vectors of eight f16, and their ways to and from f32.

use std::arch::aarch64::*;
use std::mem::transmute;

use half::f16;

pub type Halves = float16x8_t;

#[inline]
pub const fn load(from: [f16; 8]) -> Halves {
    // SAFETY: any 16 bytes are valid as either type.
    unsafe { transmute(from) }
}

#[inline]
pub fn to_array(halves: Halves) -> [f16; 8] {
    // SAFETY: as above.
    unsafe { transmute(halves) }
}

#[inline]
pub const fn splat(value: f16) -> Halves {
    load([value; 8])
}

/// The vector that starts at element `at` of a row.
///
/// # Safety
/// The row has those elements.
#[inline]
pub unsafe fn read<T>(row: *const T, at: usize) -> Halves {
    // SAFETY: the caller vouches for the memory.
    unsafe { row.cast::<f16>().add(at).cast::<Halves>().read_unaligned() }
}

#[inline]
pub fn load_floats(from: [f32; 4]) -> float32x4_t {
    // SAFETY: any 16 bytes are valid as either type.
    unsafe { transmute(from) }
}

#[inline]
pub fn to_floats(floats: float32x4_t) -> [f32; 4] {
    // SAFETY: as above.
    unsafe { transmute(floats) }
}

#[inline]
#[target_feature(enable = "fp16")]
pub fn widen(halves: Halves) -> [float32x4_t; 2] {
    [vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)]
}

/// Adds `factor` times each half to a float.
#[inline]
#[target_feature(enable = "fp16")]
pub fn add_widened(sums: &mut [f32; 8], halves: Halves, factor: f32) {
    for (sums, floats) in sums.as_chunks_mut().0.iter_mut().zip(widen(halves)) {
        *sums = to_floats(vfmaq_n_f32(load_floats(*sums), floats, factor));
    }
}

/// `sum + a * b[lane]`. Once loops are unrolled, it is one instruction.
#[inline]
#[target_feature(enable = "fp16")]
pub fn fma_by_lane(sum: Halves, a: Halves, b: Halves, lane: usize) -> Halves {
    match lane {
        0 => vfmaq_laneq_f16::<0>(sum, a, b),
        1 => vfmaq_laneq_f16::<1>(sum, a, b),
        2 => vfmaq_laneq_f16::<2>(sum, a, b),
        3 => vfmaq_laneq_f16::<3>(sum, a, b),
        4 => vfmaq_laneq_f16::<4>(sum, a, b),
        5 => vfmaq_laneq_f16::<5>(sum, a, b),
        6 => vfmaq_laneq_f16::<6>(sum, a, b),
        _ => vfmaq_laneq_f16::<7>(sum, a, b),
    }
}

/// The largest magnitude among some vectors. It becomes NaN with the first NaN.
#[derive(Clone, Copy)]
pub struct Largest(Halves);

impl Largest {
    #[inline]
    pub fn new() -> Self {
        Self(splat(f16::ZERO))
    }

    #[inline]
    #[target_feature(enable = "fp16")]
    pub fn include(&mut self, halves: Halves) {
        self.0 = vmaxq_f16(self.0, vabsq_f16(halves));
    }

    #[inline]
    #[target_feature(enable = "fp16")]
    pub fn merge(&mut self, other: Self) {
        self.0 = vmaxq_f16(self.0, other.0);
    }

    #[inline]
    #[target_feature(enable = "fp16")]
    pub fn get(self) -> f32 {
        let [low, high] = widen(self.0);
        vmaxvq_f32(vmaxq_f32(low, high))
    }
}

//! The quantised types of KV caches. A block is an f16 scale, and then codes for 32 values.
//!
//! Encoding follows ggml's order of operations, so that it picks the same codes.
//!
//! # Safety
//! In each function, `blocks` points at one block for every 32 of the floats.

use half::f16;
use ork_graph::DataType::{Q4_0, Q8_0};
use ork_simd::{ROUNDER, Simd};

use super::{Floats, Lanes};

const VALUES: usize = 32;
const SCALE_BYTES: usize = 2;

#[inline(always)]
pub unsafe fn encode_q8_0<S: Simd>(s: S, floats: Floats, blocks: *mut u8) {
    for index in 0..floats.len() / VALUES {
        let x = floats.nth_part(index, VALUES);
        let largest = largest_magnitude(s, x);
        let (scale, factor) = (largest / 127.0, s.splat_float(q8_0_factor(largest)));
        // SAFETY: the caller vouches for the block.
        unsafe {
            let block = blocks.add(index * Q8_0.block_bytes());
            store_scale(s, block, scale);
            for first in (0..VALUES).step_by(S::LANES) {
                let scaled = s.fmul(x.load(s, Lanes::whole::<S>(first)), factor);
                s.store_u8(block.add(SCALE_BYTES + first), s.fadd(scaled, s.splat_float(ROUNDER)));
            }
        }
    }
}

#[inline(always)]
pub unsafe fn decode_q8_0<S: Simd>(s: S, blocks: *const u8, floats: Floats) {
    for index in 0..floats.len() / VALUES {
        let y = floats.nth_part(index, VALUES);
        // SAFETY: the caller vouches for the block.
        unsafe {
            let block = blocks.add(index * Q8_0.block_bytes());
            let scale = load_scale(s, block);
            for first in (0..VALUES).step_by(S::LANES) {
                let codes = s.to_float(s.load_i8(block.add(SCALE_BYTES + first)));
                y.store(s, Lanes::whole::<S>(first), s.fmul(codes, scale));
            }
        }
    }
}

/// Codes stand for -8 to 7, and the scale's sign is chosen to make the extreme value -8. Byte `i`
/// holds value `i` in its low nibble, and value `i + 16` in its high one.
#[inline(always)]
pub unsafe fn encode_q4_0<S: Simd>(s: S, floats: Floats, blocks: *mut u8) {
    #[inline(always)]
    fn codes<S: Simd>(s: S, x: Floats, first: usize, factor: S::Vector) -> S::Vector {
        let scaled = s.fmul(x.load(s, Lanes::whole::<S>(first)), factor);
        s.truncate(s.fmin(s.splat_float(15.0), s.fadd(scaled, s.splat_float(8.5))))
    }

    for index in 0..floats.len() / VALUES {
        let x = floats.nth_part(index, VALUES);
        let scale = extreme(s, x) / -8.0;
        let factor = s.splat_float(reciprocal(scale));
        // SAFETY: the caller vouches for the block.
        unsafe {
            let block = blocks.add(index * Q4_0.block_bytes());
            store_scale(s, block, scale);
            for first in (0..VALUES / 2).step_by(S::LANES) {
                let (low, high) = (codes(s, x, first, factor), codes(s, x, first + 16, factor));
                s.store_u8(block.add(SCALE_BYTES + first), s.or(low, s.shl(high, 4)));
            }
        }
    }
}

#[inline(always)]
pub unsafe fn decode_q4_0<S: Simd>(s: S, blocks: *const u8, floats: Floats) {
    for index in 0..floats.len() / VALUES {
        let y = floats.nth_part(index, VALUES);
        // SAFETY: the caller vouches for the block.
        unsafe {
            let block = blocks.add(index * Q4_0.block_bytes());
            let scale = load_scale(s, block);
            for first in (0..VALUES / 2).step_by(S::LANES) {
                let bytes = s.load_u8(block.add(SCALE_BYTES + first));
                for nibble in 0..2 {
                    let codes = s.to_float(s.sub(s.lane_bits(bytes, 4 * nibble, 4), s.splat(8)));
                    y.store(s, Lanes::whole::<S>(first + 16 * nibble), s.fmul(codes, scale));
                }
            }
        }
    }
}

#[inline(always)]
fn largest_magnitude<S: Simd>(s: S, x: Floats) -> f32 {
    let mut largest = s.splat(0);
    for first in (0..VALUES).step_by(S::LANES) {
        largest = s.max(largest, s.magnitude(x.load(s, Lanes::whole::<S>(first))));
    }
    f32::from_bits(s.largest_lane(largest).cast_unsigned())
}

/// The first of the values that are furthest from 0.
#[inline(always)]
fn extreme<S: Simd>(s: S, x: Floats) -> f32 {
    let (mut highest, mut lowest) = (s.splat(0), s.splat(0));
    for first in (0..VALUES).step_by(S::LANES) {
        let values = x.load(s, Lanes::whole::<S>(first));
        (highest, lowest) = (s.fmax(values, highest), s.fmin(values, lowest));
    }
    let (above, below) = (s.largest_float(highest), s.largest_float(s.magnitude(lowest)));
    if above == below && above > 0.0 {
        return (0..VALUES).map(|i| x.get(i)).find(|value| value.abs() == above).unwrap_or(above);
    }
    std::hint::select_unpredictable(below > above, -below, above)
}

/// What a block's values are multiplied by. ggml computes it one way on x86 and another on Arm. The
/// two differ in the last bit, which decides the many ties among bf16 values, so each is followed.
#[inline(always)]
fn q8_0_factor(largest: f32) -> f32 {
    if cfg!(target_arch = "x86_64") && largest != 0.0 {
        127.0 / largest
    } else {
        reciprocal(largest / 127.0)
    }
}

#[inline(always)]
fn reciprocal(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

#[inline(always)]
unsafe fn store_scale<S: Simd>(s: S, block: *mut u8, scale: f32) {
    // `half` would look for the instruction anew for each value.
    let mut halves = [f16::ZERO; 16];
    // SAFETY: no vector has more than 16 lanes, and the caller vouches for the block.
    unsafe {
        s.store_f16(halves.as_mut_ptr().cast(), s.splat_float(scale));
        block.cast::<f16>().write(halves[0]);
    }
}

#[inline(always)]
unsafe fn load_scale<S: Simd>(s: S, block: *const u8) -> S::Vector {
    // SAFETY: as above.
    unsafe { s.load_f16([block.cast::<f16>().read(); 16].as_ptr().cast()) }
}

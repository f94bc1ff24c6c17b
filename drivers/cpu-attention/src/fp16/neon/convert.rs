//! Bringing operands into scratch memory as f16.

use std::arch::aarch64::*;

use half::f16;
use ork_graph::DataType;

use super::vector::{Halves, Largest, load, load_floats, read, splat, to_array};
use crate::ahead::Ahead;
use crate::rows::Rows;

#[target_feature(enable = "fp16")]
pub fn round(floats: &[f32], factor: f32, to: &mut [f16]) {
    for (floats, to) in floats.as_chunks::<8>().0.iter().zip(to.as_chunks_mut().0) {
        let [low, high] = bytemuck::cast::<_, [[f32; 4]; 2]>(*floats);
        let (low, high) =
            (vmulq_n_f32(load_floats(low), factor), vmulq_n_f32(load_floats(high), factor));
        *to = to_array(vcvt_high_f16_f32(vcvt_f16_f32(low), high));
    }
}

#[target_feature(enable = "fp16")]
pub fn largest(halves: &[f16]) -> f32 {
    let mut largest = [Largest::new(); 4];
    for four in halves.as_chunks::<8>().0.as_chunks::<4>().0 {
        for (largest, &halves) in largest.iter_mut().zip(four) {
            largest.include(load(halves));
        }
    }
    let [mut all, rest @ ..] = largest;
    rest.into_iter().for_each(|other| all.merge(other));
    all.get()
}

#[target_feature(enable = "fp16")]
pub fn to_halves(rows: Rows, to: &mut [f16], ahead: Ahead) {
    for row in 0..rows.count() {
        ahead.fetch(row..row + 1);
        let blocks = to[row * rows.len()..][..rows.len()].as_chunks_mut::<32>().0;
        let (start, blocks) = (rows.start(row), blocks.iter_mut().enumerate());
        // SAFETY: the row has as many blocks of 32 elements as are written.
        unsafe {
            match rows.ty() {
                DataType::F16 => blocks.for_each(|(i, to)| {
                    store(to, [0, 8, 16, 24].map(|at| read(start, 32 * i + at)))
                }),
                DataType::Q8_0 => blocks.for_each(|(i, to)| store(to, q8_0(start.add(34 * i)))),
                DataType::Q4_0 => blocks.for_each(|(i, to)| store(to, q4_0(start.add(18 * i)))),
                other => unreachable!("{other} does not suit fp16"),
            }
        }
    }
}

#[inline]
fn store(to: &mut [f16; 32], vectors: [Halves; 4]) {
    *to = bytemuck::cast(vectors.map(to_array));
}

/// # Safety
/// There is a block at `block`: an f16 scale, and 32 signed bytes.
#[inline]
#[target_feature(enable = "fp16")]
unsafe fn q8_0(block: *const u8) -> [Halves; 4] {
    // SAFETY: the caller vouches for the block.
    let (scale, first, second) = unsafe {
        (block.cast::<f16>().read_unaligned(), vld1q_u8(block.add(2)), vld1q_u8(block.add(18)))
    };
    let sign = vdupq_n_u8(128);
    decode([veorq_u8(first, sign), veorq_u8(second, sign)], 128, scale)
}

/// # Safety
/// There is a block at `block`: an f16 scale, and 16 bytes whose low nibbles come first.
#[inline]
#[target_feature(enable = "fp16")]
unsafe fn q4_0(block: *const u8) -> [Halves; 4] {
    // SAFETY: the caller vouches for the block.
    let (scale, codes) = unsafe { (block.cast::<f16>().read_unaligned(), vld1q_u8(block.add(2))) };
    decode([vandq_u8(codes, vdupq_n_u8(15)), vshrq_n_u8::<4>(codes)], 8, scale)
}

/// `scale * (code - zero)`. Converting integers is slow, but a byte below the high byte of 1024.0
/// is already the f16 of 1024 more than itself.
#[inline]
#[target_feature(enable = "fp16")]
fn decode([first, second]: [uint8x16_t; 2], zero: u8, scale: f16) -> [Halves; 4] {
    const HIGH: u8 = 0x64;
    let (high, zero) = (vdupq_n_u8(HIGH), splat(f16::from_le_bytes([zero, HIGH])));
    let biased = [
        vzip1q_u8(first, high),
        vzip2q_u8(first, high),
        vzip1q_u8(second, high),
        vzip2q_u8(second, high),
    ];
    biased.map(|biased| vmulq_f16(vsubq_f16(vreinterpretq_f16_u8(biased), zero), splat(scale)))
}

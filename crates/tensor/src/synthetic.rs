//! Seeded operands for tests, benchmarks and self-tests.

use fastrand::Rng;
use half::{bf16, f16};

use crate::{WeightSpec, WeightType};

/// Values drawn evenly from -1 to 1.
pub fn floats(count: usize, seed: u64) -> Vec<f32> {
    let mut rng = Rng::with_seed(seed);
    (0..count).map(|_| 2.0 * rng.f32() - 1.0).collect()
}

/// Values drawn evenly from all of i8.
pub fn integers(count: usize, seed: u64) -> Vec<i8> {
    let mut values = vec![0; count];
    Rng::with_seed(seed).fill(bytemuck::cast_slice_mut(&mut values));
    values
}

/// A weight's blocks: random codes, and a different finite scale in every block.
pub fn weight(spec: WeightSpec, seed: u64) -> Vec<u8> {
    let mut rng = Rng::with_seed(!seed);
    let mut bytes = vec![0; spec.bytes()];
    rng.fill(&mut bytes);
    let scales = half_scales(spec.ty);
    for block in bytes.chunks_exact_mut(spec.ty.block_bytes()) {
        match spec.ty {
            WeightType::F32 => block.copy_from_slice(&(rng.f32() - 0.5).to_le_bytes()),
            WeightType::F16 => block.copy_from_slice(&f16::from_f32(rng.f32() - 0.5).to_le_bytes()),
            WeightType::BF16 => {
                block.copy_from_slice(&bf16::from_f32(rng.f32() - 0.5).to_le_bytes())
            }
            WeightType::MXFP4 => block[0] = rng.u8(122..125),
            WeightType::NVFP4 => block[..4].fill_with(|| rng.u8(24..40)),
            WeightType::IQ1_M => {
                let unit = f16::from_f32(0.02 + 0.04 * rng.f32()).to_le_bytes();
                for (nibble, top) in block[49..].iter_mut().step_by(2).enumerate() {
                    *top = *top & 15 | unit[nibble / 2] >> (4 * (nibble % 2)) << 4;
                }
            }
            _ => {}
        }
        if scales.is_empty() {
            continue;
        }
        let factor = (0.25 + 0.75 * rng.f32()) * if rng.bool() { 1.0 } else { -1.0 };
        for &(at, largest) in scales {
            block[at..at + 2].copy_from_slice(&f16::from_f32(largest * factor).to_le_bytes());
        }
    }
    bytes
}

/// Where a block's f16 scales are, each with a size that keeps the weights near 1. A second one is
/// the offset, and centres them on zero as in a trained model.
fn half_scales(ty: WeightType) -> &'static [(usize, f32)] {
    use WeightType::*;
    match ty {
        I8 | F32 | F16 | BF16 | MXFP4 | NVFP4 | IQ1_M => &[],
        Q8_0 | IQ4_NL => &[(0, 0.008)],
        Q4_0 | Q5_0 => &[(0, 0.08)],
        Q4_1 => &[(0, 0.08), (2, -0.6)],
        Q5_1 => &[(0, 0.04), (2, -0.62)],
        Q2_K => &[(80, 0.02), (82, 0.03)],
        Q3_K => &[(108, 0.008)],
        Q4_K => &[(0, 0.001), (2, 0.0075)],
        Q5_K => &[(0, 0.001), (2, 0.0155)],
        Q6_K => &[(208, 0.0003)],
        IQ4_XS => &[(0, 0.0003)],
        TQ1_0 => &[(52, 1.0)],
        TQ2_0 => &[(64, 0.5)],
        Q1_0 | Q2_0 | PQ2_0 => &[(0, 0.5)],
        PTQ1_0 => &[(26, 1.0)],
        IQ1_S => &[(0, 0.06)],
        IQ2_XXS | IQ2_XS | IQ2_S => &[(0, 0.008)],
        IQ3_XXS | IQ3_S => &[(0, 0.003)],
    }
}

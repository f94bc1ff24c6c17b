//! Numbers as the bytes of each type.

#![allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it rounds on purpose")]

use half::{bf16, f16};
use ork_graph::DataType;
use ork_tensor::WeightType;

use crate::array::Array;

/// The bytes of one element, or of one quantised block, and then zeros.
pub type Block = [u8; DataType::Q8_0.block_bytes()];

/// An array as it is stored. Axis 0 counts blocks.
pub struct Encoded {
    pub ty: DataType,
    pub blocks: Array<Block>,
}

pub fn block(bytes: &[u8]) -> Block {
    let mut block = [0; _];
    block[..bytes.len()].copy_from_slice(bytes);
    block
}

impl Encoded {
    /// Rounds floats to the nearest, and integers towards zero.
    pub fn new(ty: DataType, values: &Array) -> Self {
        let [columns, a, b, c] = values.sizes;
        let blocks = values.elements.chunks(ty.block_elements()).map(|values| encode(ty, values));
        Self { ty, blocks: Array::new([columns / ty.block_elements(), a, b, c], blocks.collect()) }
    }

    pub fn decode(&self) -> Array {
        let ([blocks, a, b, c], mut values) = (self.blocks.sizes, Vec::new());
        self.blocks.elements.iter().for_each(|block| decode(self.ty, block, &mut values));
        Array::new([blocks * self.ty.block_elements(), a, b, c], values)
    }

    /// The blocks in a type. If they have it already, every bit stays.
    pub fn converted(&self, ty: DataType) -> Array<Block> {
        if ty == self.ty {
            self.blocks.map(|block| block)
        } else {
            Self::new(ty, &self.decode()).blocks
        }
    }
}

fn decode(ty: DataType, block: &Block, values: &mut Vec<f64>) {
    fn first<const N: usize>(block: &Block) -> [u8; N] {
        std::array::from_fn(|i| block[i])
    }
    let quantised = |as_weight: WeightType| {
        as_weight.decode_to_vec(&block[..ty.block_bytes()]).into_iter().map(f64::from)
    };
    match ty {
        DataType::F32 => values.push(f32::from_le_bytes(first(block)).into()),
        DataType::F16 => values.push(f16::from_le_bytes(first(block)).into()),
        DataType::BF16 => values.push(bf16::from_le_bytes(first(block)).into()),
        DataType::I8 => values.push(i8::from_le_bytes(first(block)).into()),
        DataType::I32 => values.push(i32::from_le_bytes(first(block)).into()),
        DataType::I64 => values.push(i64::from_le_bytes(first(block)) as f64),
        DataType::Q8_0 => values.extend(quantised(WeightType::Q8_0)),
        DataType::Q4_0 => values.extend(quantised(WeightType::Q4_0)),
    }
}

fn encode(ty: DataType, values: &[f64]) -> Block {
    let floats = || std::array::from_fn(|i| values[i] as f32);
    match ty {
        DataType::F32 => block(&(values[0] as f32).to_le_bytes()),
        DataType::F16 => block(&f16::from_f32(values[0] as f32).to_le_bytes()),
        DataType::BF16 => block(&bf16::from_f32(values[0] as f32).to_le_bytes()),
        DataType::I8 => block(&(values[0] as i8).to_le_bytes()),
        DataType::I32 => block(&(values[0] as i32).to_le_bytes()),
        DataType::I64 => block(&(values[0] as i64).to_le_bytes()),
        DataType::Q8_0 => q8_0(floats()),
        DataType::Q4_0 => q4_0(floats()),
    }
}

// A cache that ggml and Ork both write should hold the same codes. Which code is nearest depends on
// how each step rounds, so these two work in f32, by ggml's steps for the same kind of CPU.

fn q8_0(values: [f32; 32]) -> Block {
    let largest = extreme(values).abs();
    let scale = largest / 127.0;
    let divides_by_largest = cfg!(target_arch = "x86_64") && largest != 0.0;
    let factor = if divides_by_largest { 127.0 / largest } else { reciprocal(scale) };
    let codes = values.map(|x| ((x * factor).round_ties_even() as i8).cast_unsigned());
    block(&[&f16::from_f32(scale).to_le_bytes()[..], &codes].concat())
}

fn q4_0(values: [f32; 32]) -> Block {
    let scale = extreme(values) / -8.0;
    let codes = values.map(|x| ((x * reciprocal(scale) + 8.5) as u8).min(15));
    let pairs: [u8; 16] = std::array::from_fn(|i| codes[i] | codes[i + 16] << 4);
    block(&[&f16::from_f32(scale).to_le_bytes()[..], &pairs].concat())
}

/// The first of the values that are furthest from 0.
fn extreme(values: [f32; 32]) -> f32 {
    values.into_iter().fold(0.0, |best, x| if x.abs() > best.abs() { x } else { best })
}

fn reciprocal(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

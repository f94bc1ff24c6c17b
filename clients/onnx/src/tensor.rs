//! Tensors in ONNX Runtime's memory.

use anyhow::{Result, bail};

/// An element type, numbered as in ONNX's `TensorProto.DataType`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Type {
    /// Any type that the plug-in does not handle, or no tensor at all.
    #[default]
    Other = 0,
    F32 = 1,
    U8 = 2,
    I8 = 3,
    I32 = 6,
    I64 = 7,
}

impl Type {
    pub fn from_code(code: u32) -> Self {
        let handled = [Self::F32, Self::U8, Self::I8, Self::I32, Self::I64];
        handled.into_iter().find(|&ty| ty as u32 == code).unwrap_or_default()
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::Other => 0,
            Self::U8 | Self::I8 => 1,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// Whether it is one of the types of shapes, axes and indices.
    pub fn is_index(self) -> bool {
        matches!(self, Self::I32 | Self::I64)
    }
}

/// Elements end to end, with the last axis fastest.
pub struct Tensor<'a> {
    pub ty: Type,
    pub shape: Vec<usize>,
    pub bytes: &'a [u8],
}

impl<'a> Tensor<'a> {
    pub fn floats(&self) -> Result<&'a [f32]> {
        self.elements_of(Type::F32)
    }

    /// The elements, whatever their type. An f64 holds every size and index exactly.
    pub fn numbers(&self) -> Result<Vec<f64>> {
        fn widen<T: Copy + Into<f64>>(elements: &[T]) -> Vec<f64> {
            elements.iter().map(|&element| element.into()).collect()
        }
        Ok(match self.ty {
            Type::F32 => widen(self.floats()?),
            Type::U8 => widen(self.bytes),
            Type::I8 => widen(self.elements_of::<i8>(Type::I8)?),
            Type::I32 => widen(self.elements_of::<i32>(Type::I32)?),
            _ => self.elements_of::<i64>(Type::I64)?.iter().map(|&it| it as f64).collect(),
        })
    }

    fn elements_of<T: bytemuck::Pod>(&self, ty: Type) -> Result<&'a [T]> {
        match bytemuck::try_cast_slice(self.bytes) {
            Ok(elements) if self.ty == ty => Ok(elements),
            _ if self.bytes.is_empty() => Ok(&[]),
            _ => bail!("a tensor of {:?} is not aligned, or is not of {ty:?}", self.ty),
        }
    }
}

/// One of [`Tensor::numbers`] as an integer. ONNX marks open ends with the extremes of i64, to
/// which this rounds back.
#[allow(clippy::cast_possible_truncation, reason = "the cast saturates")]
pub fn integer(number: f64) -> i64 {
    number as i64
}

/// One of [`Tensor::numbers`] as a float.
#[allow(clippy::cast_possible_truncation, reason = "rounding is the purpose")]
pub fn float(number: f64) -> f32 {
    number as f32
}

//! Which arithmetic a product gets.

use ork_driver_api::{Rounding, Shape};
use ork_tensor::{ElementType, Precision, WeightType};

use crate::kernels::MAX_TILE_ROWS;

/// From this many rows on, decoding weights once into the cache beats decoding them in passing.
const STAGED_ROWS: usize = MAX_TILE_ROWS + 1;
/// From this many rows on, quantising float weights pays for itself.
const QUANTISED_ROWS: usize = 16;

/// What X is converted to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// i8, as it came.
    Integers,
    /// f32.
    Floats,
    /// Eight bits, with a scale for every 32.
    Quantised,
    /// The same three times over, each pass with what the last one's rounding lost: 24 bits in all.
    Refined,
    /// f32 coefficients for `ptq1_0`.
    Coefficients,
}

/// A family of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumCount)]
pub enum Method {
    /// i8 by i8.
    Exact,
    /// Floats by f32.
    Float,
    /// One row by quantised weights.
    Single,
    /// A few rows by quantised weights.
    Fused,
    /// Many rows by weights that are decoded or quantised into the cache.
    Staged,
    /// One row of f32 by `ptq1_0`.
    Ternary,
}

fn is_float(ty: WeightType) -> bool {
    matches!(ty, WeightType::F32 | WeightType::F16 | WeightType::BF16)
}

/// How many experts a shape touches, at most, and the rows that each then gets.
pub fn spread(shape: &Shape) -> (usize, usize) {
    let experts = shape.weight.experts.min(shape.m).max(1);
    (experts, shape.m.div_ceil(experts))
}

impl Form {
    /// `has_dot` says whether 8-bit products are several times faster than float ones.
    pub fn of(shape: &Shape, has_dot: bool) -> Self {
        let (ty, (_, rows)) = (shape.weight.ty, spread(shape));
        let high = shape.precision != Precision::Auto || ty == WeightType::F32;
        match ty {
            _ if shape.input == ElementType::I8 => Self::Integers,
            _ if is_float(ty) && (high || !has_dot || rows < QUANTISED_ROWS) => Self::Floats,
            WeightType::PTQ1_0 if high && rows == 1 => Self::Coefficients,
            _ if high => Self::Refined,
            _ => Self::Quantised,
        }
    }

    /// How many times each row of X meets the weights.
    pub fn passes(self) -> usize {
        if self == Self::Refined { 3 } else { 1 }
    }

    /// The kernels for this many rows against one matrix.
    pub fn method(self, ty: WeightType, rows: usize) -> Method {
        match self {
            Self::Integers => Method::Exact,
            Self::Floats => Method::Float,
            Self::Coefficients => Method::Ternary,
            _ if is_float(ty) || rows * self.passes() >= STAGED_ROWS => Method::Staged,
            _ if rows * self.passes() > 1 => Method::Fused,
            _ => Method::Single,
        }
    }

    /// How it rounds, against weights of this type.
    pub fn rounding(self, ty: WeightType) -> Rounding {
        const EIGHT_BITS: f32 = Rounding::OF_A_STEP / 127.0;
        // Where a type has offsets, its codes' product and its offsets' cancel in f32.
        const LAST_BIT: f32 = f32::EPSILON;
        let (of_x_groups, of_weight_groups) = match self {
            Self::Integers | Self::Floats => return Rounding::F32,
            Self::Coefficients => return Rounding::TERNARY_COEFFICIENTS,
            Self::Quantised if is_float(ty) => (EIGHT_BITS, EIGHT_BITS),
            Self::Quantised => (EIGHT_BITS, LAST_BIT),
            Self::Refined => (LAST_BIT, LAST_BIT),
        };
        Rounding { of_x_groups, of_weight_groups, ..Rounding::F32 }
    }

    /// The name that clients see.
    pub fn tactic(self, rows: usize) -> &'static str {
        let [vector, matrix] = match self {
            Self::Integers => ["i8-gemv", "i8-gemm"],
            Self::Floats => ["f32-gemv", "f32-gemm"],
            Self::Quantised => ["q8-gemv", "q8-gemm"],
            Self::Refined => ["q24-gemv", "q24-gemm"],
            Self::Coefficients => ["ternary-gemv"; 2],
        };
        if rows == 1 { vector } else { matrix }
    }
}

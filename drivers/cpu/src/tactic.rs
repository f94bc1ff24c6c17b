//! Which arithmetic a product gets.

use ork_driver_api::{Rounding, Shape};
use ork_tensor::{ElementType, Precision, WeightType};

use crate::formats::Codes;
use crate::kernels::{MAX_TILE_ROWS, Method};

/// From this many rows on, quantising float weights pays for itself.
const QUANTISED_ROWS: usize = 16;
/// From this many rows on, rotating the weights pays for itself on a CPU with a dot product.
pub const ROTATED_ROWS: usize = 64;

/// What X is converted to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// i8, as it came.
    Integers,
    /// f32.
    Floats,
    /// Eight bits, with a scale for every 32.
    Quantised,
    /// Eight bits after a rotation, with a scale for every 256.
    Rotated,
    /// [`Form::Quantised`] three times over, each pass with what the last one's rounding lost: 24 bits in all.
    Refined,
    /// f32 coefficients for `ptq1_0`.
    Coefficients,
}

fn is_float(ty: WeightType) -> bool {
    matches!(ty, WeightType::F32 | WeightType::F16 | WeightType::BF16)
}

/// Up to this many rows, each pass counted, decoding weights in passing beats decoding them once
/// into the cache.
fn most_unstaged_rows(ty: WeightType) -> usize {
    with_format!(ty, _F, floats => 0, codes => if _F::IS_SLOW { MAX_TILE_ROWS } else { 2 * MAX_TILE_ROWS })
}

/// How many experts a shape touches, at most, and the rows that each then gets.
pub fn spread(shape: &Shape) -> (usize, usize) {
    let experts = shape.weight.experts.min(shape.m).max(1);
    (experts, shape.m.div_ceil(experts))
}

impl Form {
    /// `has_dot` says whether the CPU has a dot product instruction.
    pub fn of(shape: &Shape, has_dot: bool) -> Self {
        let (ty, (_, rows)) = (shape.weight.ty, spread(shape));
        let high = shape.precision != Precision::Auto || ty == WeightType::F32;
        match ty {
            _ if shape.input == ElementType::I8 => Self::Integers,
            _ if is_float(ty) && (high || rows < QUANTISED_ROWS) => Self::Floats,
            WeightType::PTQ1_0 if high && rows == 1 => Self::Coefficients,
            _ if high => Self::Refined,
            _ if has_dot && rows >= ROTATED_ROWS => Self::Rotated,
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
            Self::Rotated => Method::Rotated,
            _ if rows * self.passes() > most_unstaged_rows(ty) => Method::Staged,
            _ if rows * self.passes() > 1 => Method::FewRows,
            _ => Method::OneRow,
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
            Self::Rotated if is_float(ty) => (0.0, EIGHT_BITS),
            Self::Rotated => (0.0, 0.0),
            Self::Refined => (LAST_BIT, LAST_BIT),
        };
        let of_rotated_spans = if self == Self::Rotated { EIGHT_BITS } else { 0.0 };
        Rounding { of_x_groups, of_weight_groups, of_rotated_spans, ..Rounding::F32 }
    }

    /// The name that clients see.
    pub fn tactic(self, rows: usize) -> &'static str {
        let [vector, matrix] = match self {
            Self::Integers => ["i8-gemv", "i8-gemm"],
            Self::Floats => ["f32-gemv", "f32-gemm"],
            Self::Quantised => ["q8-gemv", "q8-gemm"],
            Self::Rotated => ["r8-gemm"; 2],
            Self::Refined => ["q24-gemv", "q24-gemm"],
            Self::Coefficients => ["ternary-gemv"; 2],
        };
        if rows == 1 { vector } else { matrix }
    }
}

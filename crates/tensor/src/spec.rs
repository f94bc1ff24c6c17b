//! A weight's type and shape.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::WeightType;

/// The longest row of any weight.
pub const MAX_K: usize = 1 << 20;
/// The longest row for which no i8 product can overflow an i32.
pub const MAX_I8_K: usize = i32::MAX as usize / (128 * 128);
/// The most rows in a weight, counting every expert, or in an operand.
pub const MAX_ROWS: usize = 1 << 24;

/// `experts` matrices of `n` rows of `k` elements, as GGUF and PyTorch store them.
///
/// Every value has passed the checks of [`WeightSpec::stacked`], so its sizes cannot overflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
#[non_exhaustive]
pub struct WeightSpec {
    /// How the elements are stored.
    #[serde(rename = "type")]
    pub ty: WeightType,
    /// Matrices in the stack: 1 for a dense weight.
    pub experts: usize,
    /// Rows in each matrix, and so columns in a product.
    pub n: usize,
    /// Elements in each row.
    pub k: usize,
}

/// Why a shape is not a weight's.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
#[non_exhaustive]
pub enum SpecError {
    #[error("a weight of shape {experts}x{n}x{k} is empty: every dimension must be at least 1")]
    Empty { experts: usize, n: usize, k: usize },
    #[error("K is {k}, but {ty} needs a multiple of {}", ty.block_weights())]
    PartialBlock { ty: WeightType, k: usize },
    #[error("K is {k}, over the limit of {MAX_K}")]
    TooDeep { k: usize },
    #[error("the weight has {experts}x{n} rows, over the limit of {MAX_ROWS}")]
    TooManyRows { experts: usize, n: usize },
}

impl WeightSpec {
    /// A dense weight of `n` rows of `k` elements.
    pub fn new(ty: WeightType, n: usize, k: usize) -> Result<Self, SpecError> {
        Self::stacked(ty, 1, n, k)
    }

    /// A stack of experts.
    pub fn stacked(ty: WeightType, experts: usize, n: usize, k: usize) -> Result<Self, SpecError> {
        if experts == 0 || n == 0 || k == 0 {
            Err(SpecError::Empty { experts, n, k })
        } else if k > MAX_K {
            Err(SpecError::TooDeep { k })
        } else if experts.saturating_mul(n) > MAX_ROWS {
            Err(SpecError::TooManyRows { experts, n })
        } else if !k.is_multiple_of(ty.block_weights()) {
            Err(SpecError::PartialBlock { ty, k })
        } else {
            Ok(Self { ty, experts, n, k })
        }
    }

    /// Rows in the whole stack.
    pub fn rows(&self) -> usize {
        self.experts * self.n
    }

    /// Bytes in one row.
    pub fn row_bytes(&self) -> usize {
        self.ty.row_bytes(self.k)
    }

    /// Bytes in the whole stack.
    pub fn bytes(&self) -> usize {
        self.rows() * self.row_bytes()
    }
}

impl fmt::Display for WeightSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.experts {
            1 => write!(f, "{} {}x{}", self.ty, self.n, self.k),
            experts => write!(f, "{} {experts}x{}x{}", self.ty, self.n, self.k),
        }
    }
}

#[derive(Deserialize)]
struct Unchecked {
    #[serde(rename = "type")]
    ty: WeightType,
    experts: usize,
    n: usize,
    k: usize,
}

impl TryFrom<Unchecked> for WeightSpec {
    type Error = SpecError;

    fn try_from(Unchecked { ty, experts, n, k }: Unchecked) -> Result<Self, SpecError> {
        Self::stacked(ty, experts, n, k)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn impossible_shapes_are_refused_without_overflow() {
        let refusal = |e, n, k| WeightSpec::stacked(WeightType::Q4_0, e, n, k).unwrap_err();
        assert!(matches!(refusal(1, 0, 32), SpecError::Empty { .. }));
        assert!(matches!(refusal(1, 1, 33), SpecError::PartialBlock { .. }));
        assert!(matches!(refusal(1, 1, usize::MAX), SpecError::TooDeep { .. }));
        assert!(matches!(refusal(1 << 32, 1 << 32, 32), SpecError::TooManyRows { .. }));
    }
}

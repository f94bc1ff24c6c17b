//! How a tactic rounds, from which the daemon predicts the error of each row of a result.
//!
//! Rounding errs in proportion to the operands, and not to the result. So a result can be mostly
//! noise, however well its tactic does on random data.

/// The RMS errors that a tactic adds to those of summing in f32. Each is a share of something.
///
/// A *group* is 32 neighbouring elements of a row, and a *span* is 256.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rounding {
    /// The error of each product of two elements, as a share of that product.
    pub of_terms: f32,
    /// The error of each element of X, as a share of the largest in its group.
    pub of_x_groups: f32,
    /// The error of each weight, as a share of the largest in its group.
    pub of_weight_groups: f32,
    /// The error of each element of either operand, as a share of the largest in its row.
    pub of_rows: f32,
    /// The error of each element of X, as a share of the largest in its span once every group has
    /// had a Walsh-Hadamard transform. If there is one, the weights are rounded likewise, and the CPU
    /// driver says by how much.
    pub of_rotated_spans: f32,
}

impl Rounding {
    /// Plain f32 arithmetic.
    pub const F32: Self = Self {
        of_terms: 0.0,
        of_x_groups: 0.0,
        of_weight_groups: 0.0,
        of_rows: 0.0,
        of_rotated_spans: 0.0,
    };

    /// Both operands in fp16, whose 11 bits each err by up to 2.8e-4. Each row is scaled so that
    /// its largest is at least 2^7, and a device may take whatever is under 2^-14 for zero.
    pub const F16: Self = Self { of_terms: 4e-4, of_rows: 1.0 / (1 << 21) as f32, ..Self::F32 };

    /// Ternary weights by way of coefficients. Those meet whole numbers of up to 242, and all but
    /// a digit's worth of that then cancels.
    pub const TERNARY_COEFFICIENTS: Self = Self { of_weight_groups: 2e-5, ..Self::F32 };

    /// The RMS error of rounding to a whole number.
    pub const OF_A_STEP: f32 = 0.288_675;
}

/// Errors that depend on scales which only the driver has, for one row of Y.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StagingError {
    /// That of an element of the row of X.
    pub x: Variance,
    /// That of a column of the weight: the sum of its elements'.
    pub weight: Variance,
}

/// The variance of some rounding errors.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Variance {
    /// The mean over the columns.
    pub mean: f64,
    /// A sparse row rotates to equal magnitudes, which round alike. Its errors then gather in some
    /// of the columns, and this is how much more than the mean each of those has.
    pub excess: f64,
}

impl std::iter::Sum for Variance {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let add = |a: Self, b: Self| Self { mean: a.mean + b.mean, excess: a.excess + b.excess };
        parts.fold(Self::default(), add)
    }
}

//! The exponential, and the functions that are built from it.

use std::f32::consts::LOG2_E;

use crate::{ROUNDER, Simd};

/// `ln 2` in two parts. The first has nine bits, so its product with any exponent is exact.
const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

/// The minimax polynomial for `2 (e^r - 1) / r` where `|r| <= ln 2 / 2`, from the constant up.
const SERIES: [f32; 5] = [1.999_999_4, 0.999_982_95, 0.333_352_74, 0.083_796_196, 0.016_580_565];

/// From here down, the power of two in [`split`] has an exponent field of 0, and so is 0.
const VANISHES: f32 = -87.3;

/// Just past the logarithm of the largest float.
const OVERFLOWS: f32 = 88.9;

/// Gives `[p, r, q]` such that `e^x = p (2 + r q)`, for `x` from [`VANISHES`] to [`OVERFLOWS`].
///
/// With `x = n ln 2 + r`, the largest finite results have `n = 128`, and `2^128` is not a float.
/// So `p` is `2^(n - 1)`, and the polynomial is doubled.
#[inline(always)]
fn split<S: Simd>(s: S, x: S::Vector) -> [S::Vector; 3] {
    // The low bits of the sum are `n + 126`, which is the exponent field of `p`.
    let rounder = s.splat_float(ROUNDER + 126.0);
    let rounded = s.fma(rounder, x, s.splat_float(LOG2_E));
    let n = s.fsub(rounded, rounder);
    let r = s.fms(s.fms(x, n, s.splat_float(LN_2[0])), n, s.splat_float(LN_2[1]));
    [s.shl(rounded, 23), r, s.polynomial(SERIES, r)]
}

/// Functions of each float lane, for every instruction set. NaN gives NaN.
pub trait Exponential: Simd {
    /// `e^x`, to a relative 3e-7. It is exactly 1 at 0, exactly 0 from -87 down to minus infinity,
    /// and infinite where the true value overflows.
    #[inline(always)]
    fn exp(self, x: Self::Vector) -> Self::Vector {
        self.exp_without_overflow(self.fmin(self.splat_float(OVERFLOWS), x))
    }

    /// As [`Exponential::exp`], in one instruction fewer, where `x` is at most 88: in a softmax, say.
    #[inline(always)]
    fn exp_without_overflow(self, x: Self::Vector) -> Self::Vector {
        let [p, r, q] = split(self, self.fmax(self.splat_float(VANISHES), x));
        self.fmul(p, self.fma(self.splat_float(2.0), r, q))
    }

    /// `tanh x`, to a relative 2e-6 and an absolute 2e-7.
    #[inline(always)]
    fn tanh(self, x: Self::Vector) -> Self::Vector {
        // `tanh x = m / (m + 2)` where `m = e^2x - 1`. Subtracting 1 from a finished exponential
        // would lose every digit near 0, so it is subtracted from the power of two.
        let size = self.magnitude(x);
        let [p, r, q] = split(self, self.fmin(self.splat_float(20.0), self.fadd(size, size)));
        let two = self.splat_float(2.0);
        let m = self.fma(self.fma(self.splat_float(-1.0), p, two), p, self.fmul(r, q));
        self.or(self.fdiv(m, self.fadd(m, two)), self.xor(x, size))
    }
}

impl<S: Simd> Exponential for S {}

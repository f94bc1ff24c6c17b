//! Functions of each lane, beyond the exponential. Polynomials are minimax fits over the range that
//! their comments give.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2};

use ork_simd::{Exponential, Simd};

/// For every instruction set.
pub trait Functions: Simd {
    #[inline(always)]
    fn negate(self, x: Self::Vector) -> Self::Vector {
        self.xor(x, self.splat(i32::MIN))
    }

    #[inline(always)]
    fn clamp(self, x: Self::Vector, min: f32, max: f32) -> Self::Vector {
        self.fmax(self.splat_float(min), self.fmin(self.splat_float(max), x))
    }

    /// `x * sigmoid(-exponent)`, which is the form of most activations.
    #[inline(always)]
    fn over_one_plus_exp(self, x: Self::Vector, exponent: Self::Vector) -> Self::Vector {
        self.fdiv(x, self.fadd(self.splat_float(1.0), self.exp(exponent)))
    }

    #[inline(always)]
    fn sigmoid(self, x: Self::Vector) -> Self::Vector {
        self.over_one_plus_exp(self.splat_float(1.0), self.negate(x))
    }

    /// `x * sigmoid(slope * x)`: SiLU with a slope of 1.
    #[inline(always)]
    fn swish(self, x: Self::Vector, slope: f32) -> Self::Vector {
        self.over_one_plus_exp(x, self.fmul(x, self.splat_float(-slope)))
    }

    /// `(1 + tanh u) / 2` is `sigmoid(2u)`, and here `u = sqrt(2 / pi) (x + 0.044715 x^3)`.
    #[inline(always)]
    fn gelu(self, x: Self::Vector) -> Self::Vector {
        const SLOPE: f32 = -1.595_769_2;
        let slope = self.polynomial([SLOPE, SLOPE * 0.044_715], self.fmul(x, x));
        self.over_one_plus_exp(x, self.fmul(x, slope))
    }

    /// `x` times the share of a normal distribution that is below it.
    #[inline(always)]
    fn gelu_erf(self, x: Self::Vector) -> Self::Vector {
        // The share beyond `|x|` is `exp(-x^2 / 2) t P(t)` with `t = 1 / (1 + |x| / 4)`, to a
        // relative 1e-6 up to 9.
        const P: [f32; 7] = [
            0.098_924_65,
            0.110_540_055,
            0.033_660_166,
            0.258_592_43,
            -0.237_005_7,
            0.321_541_64,
            -0.086_252_84,
        ];
        let (one, four) = (self.splat_float(1.0), self.splat_float(4.0));
        let t = self.fdiv(four, self.fadd(four, self.magnitude(x)));
        let bell = self.exp_without_overflow(self.fmul(self.fmul(x, x), self.splat_float(-0.5)));
        let tail = self.fmul(bell, self.fmul(t, self.polynomial(P, t)));
        self.fmul(x, self.select(self.fless(x, self.splat(0)), tail, self.fsub(one, tail)))
    }

    /// `ln(1 + x)` from -0.5 to 1, as `2 atanh(z)` with `z = x / (2 + x)`.
    #[inline(always)]
    fn ln_near_one(self, x: Self::Vector) -> Self::Vector {
        const P: [f32; 5] = [2.0, 0.666_663_1, 0.400_251_15, 0.279_576_66, 0.281_915_43];
        let z = self.fdiv(x, self.fadd(x, self.splat_float(2.0)));
        self.fmul(z, self.polynomial(P, self.fmul(z, z)))
    }

    /// As `max(x, 0) + ln(1 + exp(-|x|))`, which cannot overflow.
    #[inline(always)]
    fn softplus(self, x: Self::Vector) -> Self::Vector {
        let small = self.exp_without_overflow(self.or(x, self.splat(i32::MIN)));
        self.fadd(self.fmax(self.splat(0), x), self.ln_near_one(small))
    }

    #[inline(always)]
    fn ln(self, x: Self::Vector) -> Self::Vector {
        // A subnormal has no exponent to take apart until it is scaled up.
        let is_tiny = self.fless(x, self.splat_float(f32::MIN_POSITIVE));
        let normal = self.select(is_tiny, self.fmul(x, self.splat_float(8_388_608.0)), x);
        // `normal` is `2^exponent * near_one`, where that is from `sqrt(1/2)` to `sqrt(2)`.
        let exponent = self.shr_signed(self.sub(normal, self.splat_float(FRAC_1_SQRT_2)), 23);
        let near_one = self.sub(normal, self.shl(exponent, 23));
        let exponent = self.to_float(self.sub(exponent, self.and(is_tiny, self.splat(23))));
        let rest = self.ln_near_one(self.fsub(near_one, self.splat_float(1.0)));
        let result = self.fma(rest, exponent, self.splat_float(LN_2));

        let (zero, infinity) = (self.splat(0), self.splat_float(f32::INFINITY));
        let result = self.select(self.fless(x, infinity), result, x);
        let result = self.select(self.fequal(x, zero), self.negate(infinity), result);
        self.select(self.fless(x, zero), self.splat_float(f32::NAN), result)
    }

    /// The cosine and the sine of an angle that is given in whole turns, from -0.5 to 0.5.
    #[inline(always)]
    fn cos_and_sin(self, turns: Self::Vector) -> [Self::Vector; 2] {
        let size = self.magnitude(turns);
        let mirrored = self.fmin(size, self.fsub(self.splat_float(0.5), size));
        [
            self.sin_of_quarter_turn(self.fsub(self.splat_float(0.25), size)),
            self.sin_of_quarter_turn(self.or(mirrored, self.xor(turns, size))),
        ]
    }

    /// `sin(2 pi turns)` from -0.25 to 0.25.
    #[inline(always)]
    fn sin_of_quarter_turn(self, turns: Self::Vector) -> Self::Vector {
        const P: [f32; 5] = [std::f32::consts::TAU, -41.341_68, 81.602_234, -76.574_99, 39.710_92];
        self.fmul(turns, self.polynomial(P, self.fmul(turns, turns)))
    }
}

impl<S: Simd> Functions for S {}

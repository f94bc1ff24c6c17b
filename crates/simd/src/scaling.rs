//! Bringing a row of f32 into the range of f16, which is all that accelerators multiply quickly.
//!
//! f16 ends at 65,504, and loses bits below 0.00006. So each row is multiplied by a gain that puts its
//! largest value well inside that range. The gain is a power of two, which rounds nothing.

use crate::vectorised;

/// The power of two at or below a magnitude, and -127 for the subnormals and zero.
#[inline]
pub fn exponent(magnitude: f32) -> i32 {
    (magnitude.to_bits() >> 23).cast_signed() - 127
}

/// The gain that gives `largest` this exponent, as nearly as a normal number can.
#[inline]
pub fn gain_to(wanted_exponent: i32, largest: f32) -> f32 {
    2f32.powi((wanted_exponent - exponent(largest).min(127)).min(126))
}

vectorised! {
    /// The largest absolute value, or a NaN if there is one: magnitudes order as their bits do.
    pub fn largest_magnitude<S>(_s, values: &[f32]) -> f32 {
        f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())))
    }
}

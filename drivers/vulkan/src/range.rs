//! How far rows are scaled for the shaders' f16. `shaders/glsl/operands.glsl` does the same.

use ork_simd::scaling::{exponent, gain_to};

/// What a row's magnitude is scaled to. Values down to 2^-28 of it keep all eleven bits.
pub const F16_TOP: f32 = 16384.0;

/// The power of two at or below a row's largest value, kept to where [`F16_TOP`] over it is a normal number.
pub fn magnitude(largest: f32) -> f32 {
    F16_TOP / gain_to(exponent(F16_TOP), largest)
}

#[cfg(test)]
mod tests {
    use ork_simd::scaling::largest_magnitude;

    use super::*;

    #[test]
    fn any_row_has_a_normal_scale_that_keeps_it_finite_in_f16() {
        for value in [0.0, 1e-45, -1e-30, 0.99, -1e5, f32::MAX, f32::INFINITY, f32::NAN] {
            let scale = F16_TOP / magnitude(largest_magnitude(&[0.0, value]));
            assert!(scale.is_normal(), "{value}");
            assert!(!value.is_finite() || (value * scale).abs() < 32768.0, "{value}");
        }
    }
}

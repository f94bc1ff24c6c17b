//! Scaling rows into the range of f16. Scales are powers of two, so they round nothing.

/// What a row's magnitude is scaled to. Values down to 2^-28 of it keep all eleven bits.
pub const F16_TOP: f32 = 16384.0;

/// The largest absolute value, or a NaN if there is one.
pub fn largest(values: &[f32]) -> f32 {
    let bits = values.iter().map(|value| value.abs().to_bits().cast_signed()).fold(0, i32::max);
    f32::from_bits(bits.cast_unsigned())
}

/// The power of two at or below `largest`, kept to where [`F16_TOP`] over it is a normal number.
pub fn magnitude(largest: f32) -> f32 {
    f32::from_bits((largest.to_bits() >> 23).clamp(15, 254) << 23)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_row_has_a_normal_scale_that_keeps_it_finite_in_f16() {
        for value in [0.0, 1e-45, -1e-30, 0.99, -1e5, f32::MAX, f32::INFINITY, f32::NAN] {
            let scale = F16_TOP / magnitude(largest(&[0.0, value]));
            assert!(scale.is_normal(), "{value}");
            assert!(!value.is_finite() || (value * scale).abs() < 32768.0, "{value}");
        }
    }
}

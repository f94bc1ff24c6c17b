//! Floats reduced to one number.

use ork_simd::Simd;

use crate::memory::{Floats, fold};

#[inline(always)]
pub fn sum<S: Simd>(s: S, x: Floats) -> f32 {
    s.sum_of_floats(fold(
        s,
        x,
        0.0,
        inlined!(|sum, x| s.fadd(sum, x)),
        inlined!(|a, b| s.fadd(a, b)),
    ))
}

/// The sum of the squares of the distances from `centre`.
#[inline(always)]
pub fn sum_of_squares<S: Simd>(s: S, x: Floats, centre: f32) -> f32 {
    let add_square = inlined!(|sum, x| {
        let distance = s.fsub(x, s.splat_float(centre));
        s.fma(sum, distance, distance)
    });
    s.sum_of_floats(fold(s, x, 0.0, add_square, inlined!(|a, b| s.fadd(a, b))))
}

#[inline(always)]
pub fn largest<S: Simd>(s: S, x: Floats) -> f32 {
    let larger = inlined!(|a, b| s.fmax(a, b));
    s.largest_float(fold(s, x, f32::NEG_INFINITY, larger, larger))
}

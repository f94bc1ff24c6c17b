//! The sums that check fp16 results.
//!
//! Each gives two totals from one pass. Slices are a multiple of 16 long. Terms are added in f32
//! lanes, which move into an f64 after 32 additions, so a total is off by at most 2^-18 of its
//! terms' magnitudes however long the slice is.

use bytemuck::cast_slice;
use half::f16;
use ork_simd::{Simd, vectorised};

const SMALLEST_NORMAL: f32 = f16::MIN_POSITIVE.to_f32_const();
const ADDITIONS: usize = 32;
const MOST_LANES: usize = 16;

vectorised! {
    /// The total of `values`, and of their magnitudes.
    pub fn total_and_magnitude<S>(s, values: &[f32]) -> [f64; 2] {
        two_sums(s, values, values, #[inline(always)] |value, _| [value, s.magnitude(value)])
    }

    /// `x` times `w`, and `x` times itself.
    pub fn dot_and_square<S>(s, x: &[f32], w: &[f32]) -> [f64; 2] {
        two_sums(s, x, w, #[inline(always)] |x, w| [s.fmul(x, w), s.fmul(x, x)])
    }

    /// `x` times `w`, and `share` of its terms' magnitudes. A term also counts whole for each of
    /// its factors that is subnormal in fp16.
    pub fn dot_and_magnitude<S>(s, x: &[f32], w: &[f32], share: f32) -> [f64; 2] {
        let share = s.splat_float(share);
        two_sums(s, x, w, #[inline(always)] |x, w| {
            let (term, magnitude) = (s.fmul(x, w), s.magnitude(s.fmul(x, w)));
            let whole = s.fadd(if_subnormal(s, x, magnitude), if_subnormal(s, w, magnitude));
            [term, s.fadd(s.fmul(magnitude, share), whole)]
        })
    }

    /// The total of the squares of `values`, and of those that are subnormal in fp16.
    pub fn squares<S>(s, values: &[f32]) -> [f64; 2] {
        two_sums(s, values, values, #[inline(always)] |value, _| {
            let square = s.fmul(value, value);
            [square, if_subnormal(s, value, square)]
        })
    }

    /// Adds a row of weights to the sum of the rows before it.
    pub fn add_widened<S>(_s, sums: &mut [f64], row: &[f32]) -> () {
        sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
    }
}

/// `value` in the lanes where `key` would be subnormal in fp16, and zero in the others.
#[inline(always)]
fn if_subnormal<S: Simd>(s: S, key: S::Vector, value: S::Vector) -> S::Vector {
    s.and(value, s.less(s.magnitude(key), s.splat_float(SMALLEST_NORMAL)))
}

#[inline(always)]
fn two_sums<S: Simd>(
    s: S,
    a: &[f32],
    b: &[f32],
    terms: impl Fn(S::Vector, S::Vector) -> [S::Vector; 2],
) -> [f64; 2] {
    assert_eq!(a.len(), b.len());
    let mut totals = [[0f64; MOST_LANES]; 2];
    for (a, b) in cast_slice(a).chunks(ADDITIONS).zip(cast_slice(b).chunks(ADDITIONS)) {
        let mut sums = [s.splat(0); 2];
        for (a, b) in a.iter().zip(b) {
            let [one, other] = terms(s.load_floats(a), s.load_floats(b));
            sums = [s.fadd(sums[0], one), s.fadd(sums[1], other)];
        }
        for (totals, sum) in totals.iter_mut().zip(sums) {
            for (total, &sum) in totals.iter_mut().zip(cast_slice::<_, f32>(&[s.to_floats(sum)])) {
                *total += f64::from(sum);
            }
        }
    }
    totals.map(|lanes| lanes[..S::LANES].iter().sum())
}

#[cfg(test)]
mod tests {
    use ork_tensor::synthetic;

    use super::*;

    #[test]
    fn each_sum_is_within_its_bound_at_every_length() {
        for len in [16, 528, 1 << 14] {
            let mut x: Vec<f32> = synthetic::floats(len, 1).iter().map(|x| x + 1.5).collect();
            x[3] = -3e-5;
            let w = synthetic::floats(len, 2);
            let agrees = |found: f64, term: &dyn Fn(f64, f64) -> f64| {
                let terms = || x.iter().zip(&w).map(|(&x, &w)| term(x.into(), w.into()));
                let bound = terms().map(f64::abs).sum::<f64>() / f64::from(1 << 18);
                assert!((found - terms().sum::<f64>()).abs() <= bound, "{len}");
            };
            let is_tiny = |value: f64| f64::from(value.abs() < SMALLEST_NORMAL.into());
            let [total, magnitude] = total_and_magnitude(&w);
            agrees(total, &|_, w| w);
            agrees(magnitude, &|_, w| w.abs());
            let [dot, square] = dot_and_square(&x, &w);
            agrees(dot, &|x, w| x * w);
            agrees(square, &|x, _| x * x);
            let [dot, share] = dot_and_magnitude(&x, &w, 0.25);
            agrees(dot, &|x, w| x * w);
            agrees(share, &|x, w| (x * w).abs() * (0.25 + is_tiny(x) + is_tiny(w)));
            let [all, subnormal] = squares(&x);
            agrees(all, &|x, _| x * x);
            agrees(subnormal, &|x, _| x * x * is_tiny(x));
        }
    }
}

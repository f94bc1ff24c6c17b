//! The sums that check fp16 results.
//!
//! Each gives two totals from one pass. Slices are a multiple of 16 long. Terms are added in f32
//! lanes, which move into an f64 after 32 additions, so a total is off by at most 2^-18 of its
//! terms' magnitudes however long the slice is.

use half::f16;
use ork_simd::vectorised;

/// Two sums of this many lanes fill eight NEON registers, which hides the latency of an addition.
const LANES: usize = 16;
const RUN: usize = 32 * LANES;
const SMALLEST_NORMAL: f32 = f16::MIN_POSITIVE.to_f32_const();

vectorised! {
    /// The total of `values`, and of their magnitudes.
    pub fn total_and_magnitude<S>(_s, values: &[f32]) -> [f64; 2] {
        two_sums(values, values, |value, _| [value, value.abs()])
    }

    /// `x` times `w`, and `x` times itself.
    pub fn dot_and_square<S>(_s, x: &[f32], w: &[f32]) -> [f64; 2] {
        two_sums(x, w, |x, w| [x * w, x * x])
    }

    /// `x` times `w`, and `share` of its terms' magnitudes. A term with a factor that is subnormal
    /// in fp16 also counts whole.
    pub fn dot_and_magnitude<S>(_s, x: &[f32], w: &[f32], share: f32) -> [f64; 2] {
        two_sums(x, w, |x, w| {
            let is_subnormal = x.abs().min(w.abs()) < SMALLEST_NORMAL;
            [x * w, (x * w).abs() * if is_subnormal { 1.0 + share } else { share }]
        })
    }

    /// The total of the squares of `values`, and of those that are subnormal in fp16.
    pub fn squares<S>(_s, values: &[f32]) -> [f64; 2] {
        two_sums(values, values, |value, _| {
            [value * value, if value.abs() < SMALLEST_NORMAL { value * value } else { 0.0 }]
        })
    }

    /// Adds a row of weights to the sum of the rows before it.
    pub fn add_widened<S>(_s, sums: &mut [f64], row: &[f32]) -> () {
        sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
    }
}

#[inline(always)]
fn two_sums(a: &[f32], b: &[f32], terms: impl Fn(f32, f32) -> [f32; 2]) -> [f64; 2] {
    assert!(a.len() == b.len() && a.len().is_multiple_of(LANES));
    let mut totals = [[0f64; LANES]; 2];
    for (a, b) in a.chunks(RUN).zip(b.chunks(RUN)) {
        let (mut first, mut second) = ([0f32; LANES], [0f32; LANES]);
        for (a, b) in a.as_chunks::<LANES>().0.iter().zip(b.as_chunks::<LANES>().0) {
            for lane in 0..LANES {
                let [one, other] = terms(a[lane], b[lane]);
                first[lane] += one;
                second[lane] += other;
            }
        }
        for lane in 0..LANES {
            totals[0][lane] += f64::from(first[lane]);
            totals[1][lane] += f64::from(second[lane]);
        }
    }
    totals.map(|lanes| lanes.iter().sum())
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
            agrees(share, &|x, w| (x * w).abs() * (0.25 + is_tiny(x).max(is_tiny(w))));
            let [all, subnormal] = squares(&x);
            agrees(all, &|x, _| x * x);
            agrees(subnormal, &|x, _| x * x * is_tiny(x));
        }
    }
}

//! The sums that check fp16 results.
//!
//! Each gives two totals from one pass. Slices are a multiple of 16 long. Terms are added in f32
//! lanes, which move into an f64 after 32 additions, so a total is off by at most 2^-18 of its
//! terms' magnitudes however long the slice is.

use half::f16;

use super::simd::{Isa, vectorised};

const SMALLEST_NORMAL: f32 = f16::MIN_POSITIVE.to_f32_const();
const ADDITIONS: usize = 32;

vectorised! {
    /// The total of `values`, and of their magnitudes.
    pub fn total_and_magnitude(isa, values: &[f32]) -> [f64; 2] {
        two_sums(isa, values, values, #[inline(always)] |value, _| [value, isa.abs(value)])
    }

    /// `x` times `w`, and `x` times itself.
    pub fn dot_and_square(isa, x: &[f32], w: &[f32]) -> [f64; 2] {
        two_sums(isa, x, w, #[inline(always)] |x, w| [isa.mul(x, w), isa.mul(x, x)])
    }

    /// `x` times `w`, and `share` of its terms' magnitudes. A term also counts whole for each of
    /// its factors that is subnormal in fp16.
    pub fn dot_and_magnitude(isa, x: &[f32], w: &[f32], share: f32) -> [f64; 2] {
        let share = isa.load(&[share; L]);
        two_sums(isa, x, w, #[inline(always)] |x, w| {
            let (term, magnitude) = (isa.mul(x, w), isa.abs(isa.mul(x, w)));
            let for_x = isa.where_below(magnitude, isa.abs(x), SMALLEST_NORMAL);
            let for_w = isa.where_below(magnitude, isa.abs(w), SMALLEST_NORMAL);
            [term, isa.add(isa.mul(magnitude, share), isa.add(for_x, for_w))]
        })
    }

    /// The total of the squares of `values`, and of those that are subnormal in fp16.
    pub fn squares(isa, values: &[f32]) -> [f64; 2] {
        two_sums(isa, values, values, #[inline(always)] |value, _| {
            let square = isa.mul(value, value);
            [square, isa.where_below(square, isa.abs(value), SMALLEST_NORMAL)]
        })
    }

    /// Adds a row of weights to the sum of the rows before it.
    pub fn add_widened(_isa, sums: &mut [f64], row: &[f32]) -> () {
        sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
    }
}

#[inline(always)]
fn two_sums<const L: usize, I: Isa<L>>(
    isa: I,
    a: &[f32],
    b: &[f32],
    terms: impl Fn(I::Vector, I::Vector) -> [I::Vector; 2],
) -> [f64; 2] {
    assert!(a.len() == b.len() && a.len().is_multiple_of(L));
    let mut totals = [[0f64; L]; 2];
    for (a, b) in a.as_chunks::<L>().0.chunks(ADDITIONS).zip(b.as_chunks::<L>().0.chunks(ADDITIONS))
    {
        let mut sums = [isa.load(&[0.0; L]); 2];
        for (a, b) in a.iter().zip(b) {
            let [one, other] = terms(isa.load(a), isa.load(b));
            sums = [isa.add(sums[0], one), isa.add(sums[1], other)];
        }
        for (totals, sum) in totals.iter_mut().zip(sums) {
            totals.iter_mut().zip(isa.store(sum)).for_each(|(total, sum)| *total += f64::from(sum));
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
            agrees(share, &|x, w| (x * w).abs() * (0.25 + is_tiny(x) + is_tiny(w)));
            let [all, subnormal] = squares(&x);
            agrees(all, &|x, _| x * x);
            agrees(subnormal, &|x, _| x * x * is_tiny(x));
        }
    }
}

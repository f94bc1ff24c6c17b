//! Checks a whole product for a small part of its cost.
//!
//! Adding W's rows together, with random signs, adds Y's columns together in the same way. So the
//! reference is a product with a few hundred rows, and every element of Y still counts. Folding
//! keeps the RMS of both the values and their errors, and it is exact for integers.

use ork_tensor::{WeightSpec, reference};

/// Enough that the error of a single row is known to a tenth of itself. A prime, so that it
/// shares no period with any kernel's tiles.
const FOLDED_ROWS: usize = 251;

/// Fewer values than this can all be near zero by chance, which inflates their relative error.
const ENOUGH_VALUES: usize = 64;

/// A weight, folded.
pub struct Checker {
    k: usize,
    signs: Vec<f64>,
    folded: Vec<f64>,
}

/// What one product should fold to.
pub struct Expected<'a> {
    signs: &'a [f64],
    folded: Vec<f64>,
    /// The norm that `folded` has on average, for operands of these sizes.
    usual_norm: f64,
}

impl Checker {
    pub fn new(spec: WeightSpec, bytes: &[u8]) -> Self {
        let mut rng = fastrand::Rng::with_seed(0);
        let signs: Vec<f64> = (0..spec.n).map(|_| if rng.bool() { 1.0 } else { -1.0 }).collect();
        let mut folded = vec![0.0; FOLDED_ROWS.min(spec.n) * spec.k];
        let mut row = vec![0.0; spec.k];
        for (index, (blocks, sign)) in bytes.chunks_exact(spec.row_bytes()).zip(&signs).enumerate()
        {
            spec.ty.decode(blocks, &mut row);
            let sums = &mut folded[index % FOLDED_ROWS * spec.k..];
            sums.iter_mut().zip(&row).for_each(|(sum, &weight)| *sum += sign * f64::from(weight));
        }
        Self { k: spec.k, signs, folded }
    }

    pub fn expect<X: Copy + Into<f64>>(&self, x: &[X]) -> Expected<'_> {
        let (mut folded, mut x_squared) = (vec![], 0.0);
        for x in x.chunks_exact(self.k) {
            let x: Vec<f64> = x.iter().map(|&value| value.into()).collect();
            x_squared += reference::dot(&x, &x);
            folded.extend(self.folded.chunks_exact(self.k).map(|row| reference::dot(&x, row)));
        }
        let usual_norm = (x_squared / self.k as f64).sqrt() * norm(&self.folded);
        Expected { signs: &self.signs, folded, usual_norm }
    }
}

fn norm(values: &[f64]) -> f64 {
    reference::dot(values, values).sqrt()
}

impl Expected<'_> {
    /// The largest error that keeps a promise about the RMS. A handful of values is no sample of
    /// that, so they are judged against twice their usual size.
    pub fn limit(&self, tolerance: f64) -> f64 {
        match norm(&self.folded) {
            norm if norm > 0.0 && self.folded.len() < ENOUGH_VALUES => {
                tolerance * (2.0 * self.usual_norm / norm).max(1.0)
            }
            _ => tolerance,
        }
    }

    /// The relative RMS error of `y`.
    pub fn error<Y: Copy + Into<f64>>(&self, y: &[Y]) -> f64 {
        let (n, mut folded) = (self.signs.len(), vec![0.0; self.folded.len()]);
        for (row, sums) in y.chunks_exact(n).zip(folded.chunks_exact_mut(FOLDED_ROWS.min(n))) {
            for (values, signs) in row.chunks(FOLDED_ROWS).zip(self.signs.chunks(FOLDED_ROWS)) {
                for ((sum, &value), sign) in sums.iter_mut().zip(values).zip(signs) {
                    *sum += sign * value.into();
                }
            }
        }
        reference::relative_error(&folded, &self.folded)
    }
}

#[cfg(test)]
mod tests {
    use ork_tensor::{WeightType, synthetic};

    use super::*;

    #[test]
    fn one_wrong_integer_anywhere_is_seen() {
        let spec = WeightSpec::new(WeightType::I8, 600, 8).unwrap();
        let (bytes, x) = (synthetic::weight(spec, 1), synthetic::integers(2 * spec.k, 2));
        let (checker, mut y) = (Checker::new(spec, &bytes), reference::matmul(&x, spec, &bytes));
        let expected = checker.expect(&x);
        assert_eq!(expected.error(&y), 0.0);
        for at in 0..y.len() {
            y[at] += 1.0;
            assert!(expected.error(&y) > 0.0);
            y[at] -= 1.0;
        }
    }

    #[test]
    fn a_lone_value_that_cancels_is_judged_against_its_usual_size() {
        let spec = WeightSpec::new(WeightType::I8, 1, 2).unwrap();
        let checker = Checker::new(spec, &[1, 1]);
        let lone = checker.expect(&[1.0, -0.99]);
        assert!(lone.error(&[0.015]) < lone.limit(0.02) && lone.error(&[0.1]) > lone.limit(0.02));
        assert_eq!(lone.limit(0.0), 0.0);
        assert_eq!(checker.expect(&[1.0, -0.99].repeat(ENOUGH_VALUES)).limit(0.02), 0.02);
    }

    #[test]
    fn the_error_is_close_to_the_full_reference_s() {
        let spec = WeightSpec::new(WeightType::Q4_0, 3000, 64).unwrap();
        let bytes = synthetic::weight(spec, 1);
        let checker = Checker::new(spec, &bytes);
        for seed in 0..20 {
            let x = synthetic::floats(spec.k, seed);
            let exact = reference::matmul(&x, spec, &bytes);
            let noise = synthetic::floats(spec.n, !seed);
            let y: Vec<f64> =
                exact.iter().zip(noise).map(|(y, e)| y + f64::from(e) / 50.0).collect();
            let ratio = checker.expect(&x).error(&y) / reference::relative_error(&y, &exact);
            assert!((0.8..1.25).contains(&ratio), "{ratio}");
        }
    }
}

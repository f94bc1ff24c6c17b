//! Checksums of a panel of weights, against which every row of results is checked.
//!
//! A row of results adds up to that row of X times the sum of the panel's columns. In int8 that
//! holds exactly. In fp16 it holds up to rounding, and a bound that no input can pass is far too
//! wide to show one wrong result among thousands. So there are two bounds. A row within the usual
//! rounding is right, and one beyond the worst possible is wrong. Between them, each of its results
//! is computed again.

use crate::host;
use crate::program::Format;

/// The most that rounding can move an fp16 result, as a share of its terms' magnitudes: 2^-12.
///
/// A product of two fp16 values is exact in fp32. A task adds up to 1024 of them in an unknown
/// order, and the host up to 130 slices. Each addition errs by at most 2^-23 even if it truncates.
/// That makes 1154 * 2^-23, which leaves room for the host's own sums, at 2^-18 each.
const WORST_ROUNDING: f32 = 1.0 / 4096.0;
/// Boards are reported to err by about 2^-23, and this is 16 times that. Passing it only costs time.
const USUAL_ROUNDING: f64 = 1.0 / (1 << 19) as f64;
/// Below this, an NPU may take an fp16 value for zero.
pub const SMALLEST_NORMAL: f64 = 1.0 / (1 << 14) as f64;

/// The sum of some columns of weights, while they are being added.
pub struct ColumnSum {
    integers: Vec<i32>,
    floats: Vec<f64>,
    /// The total of the weights' squares, and of the subnormal ones'.
    squares: [f64; 2],
}

/// What a panel's results are checked against. It has only the sum of its own format.
#[derive(Default)]
pub struct Checksum {
    pub(crate) integers: Vec<i32>,
    pub(crate) floats: Vec<f32>,
    columns: usize,
    /// The root of the total of the weights' squares.
    norm: f64,
    /// The same for the subnormal weights.
    pub(crate) subnormal_norm: f64,
}

/// What its total says of a row of fp16 results.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Right,
    /// Rounding seldom does this, but can.
    Doubtful,
    Wrong {
        total: f64,
        expected: f64,
    },
}

impl ColumnSum {
    pub fn new(format: Format, depth: usize) -> Self {
        let (integers, floats) = if format == Format::Int8 { (depth, 0) } else { (0, depth) };
        Self { integers: vec![0; integers], floats: vec![0.0; floats], squares: [0.0; 2] }
    }

    pub fn add_integers(&mut self, column: &[i8]) {
        host::add_bytes(&mut self.integers, column);
    }

    /// Adds a column of fp16 weights that have been widened.
    pub fn add_floats(&mut self, column: &[f32]) {
        host::add_widened(&mut self.floats, column);
        add_pair(&mut self.squares, host::squares(column));
    }

    pub fn merge(&mut self, other: &Self) {
        host::add_integers(&mut self.integers, &other.integers);
        self.floats.iter_mut().zip(&other.floats).for_each(|(sum, more)| *sum += more);
        add_pair(&mut self.squares, other.squares);
    }

    #[allow(clippy::cast_possible_truncation, reason = "the bounds allow for this rounding")]
    pub fn finish(self, columns: usize) -> Checksum {
        let [norm, subnormal_norm] = self.squares.map(f64::sqrt);
        let floats = self.floats.iter().map(|&sum| sum as f32).collect();
        Checksum { integers: self.integers, floats, columns, norm, subnormal_norm }
    }
}

impl Checksum {
    /// For fp16 columns that are scaled so far above the subnormals that a bound on those will do.
    pub fn of_scaled(sums: Vec<f64>, squares: f64, columns: usize) -> Self {
        let subnormal = (columns * sums.len()) as f64 * SMALLEST_NORMAL.powi(2);
        ColumnSum { integers: Vec::new(), floats: sums, squares: [squares, subnormal] }
            .finish(columns)
    }

    /// Judges the results of row `x` by their total, and the total of their magnitudes.
    ///
    /// Every operand is a finite fp16 value, so nothing here can overflow or underflow.
    pub fn judge(&self, x: &[f32], totals: [f64; 2]) -> Verdict {
        self.judge_by(host::dot_and_square(x, &self.floats), totals)
    }

    /// The same, from the row's product with the columns' sum and a bound on that with itself.
    pub fn judge_by(&self, [expected, square]: [f64; 2], [total, magnitude]: [f64; 2]) -> Verdict {
        let (error, x_norm, root_k) =
            ((total - expected).abs(), square.sqrt(), (self.floats.len() as f64).sqrt());

        // Errors of like sign grow with the results, and the others with the root of their number.
        let usual = USUAL_ROUNDING * (magnitude + x_norm * self.norm)
            + 4.0 * x_norm * self.subnormal_norm / root_k;
        // By Cauchy-Schwarz, all the terms' magnitudes add up to at most sqrt(columns) |x| |W|. The
        // same bounds those with a subnormal weight, and those with a subnormal in x.
        let worst = (self.columns as f64).sqrt()
            * (f64::from(WORST_ROUNDING) * x_norm * self.norm
                + x_norm * self.subnormal_norm
                + SMALLEST_NORMAL * root_k * self.norm);
        match error {
            _ if !error.is_finite() || error > worst => Verdict::Wrong { total, expected },
            _ if error > usual => Verdict::Doubtful,
            _ => Verdict::Right,
        }
    }
}

/// Computes one fp16 result again. If no rounding could have given `result`, returns the right one.
pub fn recompute(x: &[f32], column: &[f32], result: f32) -> Result<(), f64> {
    let [expected, allowance] = host::dot_and_magnitude(x, column, WORST_ROUNDING);
    if (f64::from(result) - expected).abs() <= allowance { Ok(()) } else { Err(expected) }
}

pub fn add_pair(sums: &mut [f64; 2], more: [f64; 2]) {
    *sums = [sums[0] + more[0], sums[1] + more[1]];
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use half::f16;

    use super::*;

    fn checksum(w: &[f32], k: usize) -> Checksum {
        let mut sum = ColumnSum::new(Format::Fp16, k);
        w.chunks(k).for_each(|column| sum.add_floats(column));
        sum.finish(w.len() / k)
    }

    fn halves(count: usize, value: impl FnMut(usize) -> f32) -> Vec<f32> {
        (0..count).map(value).map(|value| f16::from_f32(value).to_f32()).collect()
    }

    /// The least accurate NPU that the bounds allow for: it adds in order, truncates, and may take
    /// subnormals for zeros.
    fn crude_dot(x: &[f32], w: &[f32], flushes: bool) -> f32 {
        let kept = |value: f32| {
            if flushes && f64::from(value.abs()) < SMALLEST_NORMAL { 0.0 } else { value }
        };
        let add = |sum: f32, term: f32| {
            let (exact, rounded) = (f64::from(sum) + f64::from(term), sum + term);
            f32::from_bits(rounded.to_bits() - u32::from(f64::from(rounded.abs()) > exact.abs()))
        };
        let slice = |(x, w): (&[f32], &[f32])| {
            x.iter().zip(w).map(|(&x, &w)| kept(x) * kept(w)).fold(0.0, add)
        };
        x.chunks(1024).zip(w.chunks(1024)).map(slice).sum()
    }

    #[test]
    fn no_rounding_of_any_operands_is_judged_wrong() {
        let rng = &mut Rng::with_seed(16);
        let mut doubtful = 0;
        for _ in 0..600 {
            let k = rng.choice([32, 1024, 4096]).unwrap();
            let mut draw = |count| {
                let (kind, size) = (rng.u8(..5), 2f32.powi(rng.i32(-24..15)));
                halves(count, |index| match kind {
                    0 => size * 1.999,
                    // Each small term is just too small to move the sum.
                    1 => [256.0, 0.0883][usize::from(index % 1024 > 0)],
                    2 => size * [1.0, -1.0][index % k * 2 / k] * (1.0 + rng.f32()),
                    3 => size * (rng.f32() - 0.5) * 2f32.powi(-rng.i32(0..20)),
                    _ => size * (rng.f32() - 0.5),
                })
            };
            let (x, w, flushes) = (draw(k), draw(16 * k), rng.bool());
            let y: Vec<f32> = w.chunks(k).map(|column| crude_dot(&x, column, flushes)).collect();
            let verdict = checksum(&w, k).judge(&x, host::total_and_magnitude(&y));
            assert!(matches!(verdict, Verdict::Right | Verdict::Doubtful));
            assert!(w.chunks(k).zip(y).all(|(column, y)| recompute(&x, column, y).is_ok()));
            doubtful += usize::from(verdict == Verdict::Doubtful);
        }
        assert!(doubtful > 20, "the operands were not hard enough");
    }

    #[test]
    fn one_result_that_is_off_by_a_twentieth_of_the_typical_one_is_caught() {
        let rng = &mut Rng::with_seed(32);
        for (k, n) in [(32, 16), (1024, 8192), (4096, 2048)] {
            let mut draw = |count| halves(count, |_| 200.0 * (rng.f32() - 0.5));
            let (x, w) = (draw(k), draw(k * n));
            let dot = |column: &[f32]| x.iter().zip(column).map(|(x, w)| x * w).sum();
            let (mut y, checksum): (Vec<f32>, _) =
                (w.chunks(k).map(dot).collect(), checksum(&w, k));
            assert_eq!(checksum.judge(&x, host::total_and_magnitude(&y)), Verdict::Right);

            let typical = (y.iter().map(|y| y * y).sum::<f32>() / n as f32).sqrt();
            let (at, right) = (n / 3, y[n / 3]);
            for error in [typical / 20.0, -typical, 1e30, f32::INFINITY, f32::NAN] {
                y[at] = right + error;
                assert_ne!(checksum.judge(&x, host::total_and_magnitude(&y)), Verdict::Right);
                assert!(recompute(&x, &w[at * k..][..k], y[at]).is_err());
            }
        }
    }
}

//! Attention's softmax, between the NPU's two products. Rows are a multiple of 64 long.
//!
//! Logits are in units of `ln 2`, so that a weight is a power of two.

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use ork_simd::{Exponential, ROUNDER, Simd, vectorised};

use super::HALF_BITS;

/// The weight of a row's largest logit. It leaves fp16 as much room as it has for the small ones.
pub const LARGEST_WEIGHT: f32 = 16384.0;
/// How far below the largest logit a weight's exponent field reaches zero, and the weight with it.
const VANISHES: f32 = 127.0 + 14.0;
/// The minimax polynomial for `2^r` where `|r| <= 1/2`. It errs by 8e-5, a sixth of fp16's step.
const SERIES: [f32; 4] = [0.999_928_06, 0.693_261, 0.242_611_12, 0.055_171_67];

/// How a row's scores become logits.
#[derive(Clone, Copy)]
pub struct Logits<'a> {
    /// What multiplies a score.
    pub factor: f32,
    /// If present, the product goes through `tanh` and is multiplied by this.
    pub cap: Option<f32>,
    /// What is added last.
    pub mask: &'a [f16],
    /// What multiplies the mask.
    pub slope: f32,
}

vectorised! {
    /// The total of some scores, and the largest.
    pub fn total_and_largest<S>(s, scores: &[f32]) -> [f32; 2] {
        let (mut totals, mut largest) = ([s.splat(0); 4], [s.splat_float(f32::NEG_INFINITY); 4]);
        for four in cast_slice::<f32, [S::Floats; 4]>(scores) {
            for (i, scores) in four.iter().enumerate() {
                totals[i] = s.fadd(totals[i], s.load_floats(scores));
                largest[i] = s.fmax(largest[i], s.load_floats(scores));
            }
        }
        [sum_of_four(s, totals), largest_of_four(s, largest)]
    }

    /// The dot product of two rows, which need only be a multiple of 32 long.
    pub fn dot_floats<S>(s, a: &[f32], b: &[f32]) -> f32 {
        let mut sums = [s.splat(0); 2];
        for (a, b) in cast_slice::<f32, [S::Floats; 2]>(a).iter().zip(cast_slice::<f32, [S::Floats; 2]>(b)) {
            for i in 0..2 {
                sums[i] = s.fma(sums[i], s.load_floats(&a[i]), s.load_floats(&b[i]));
            }
        }
        s.sum_of_floats(s.fadd(sums[0], sums[1]))
    }

    /// Writes a row's logits, and returns the largest.
    pub fn to_logits<S>(s, scores: &[f32], how: Logits, out: &mut [f32]) -> f32 {
        match how.cap {
            None => logits_with(s, scores, how, out, #[inline(always)] |logit| logit),
            Some(cap) => {
                logits_with(s, scores, how, out, #[inline(always)] |x| s.fmul(s.tanh(x), s.splat_float(cap)))
            }
        }
    }

    /// Writes [`LARGEST_WEIGHT`] times `2^(factor (value - largest))` for each value, where `factor`
    /// is positive. Returns the weights' total, and their product with `checksum`: NaN if any is.
    pub fn to_weights<S>(s, values: &[f32], largest: f32, factor: f32, checksum: &[f32], out: &mut [f16]) -> [f32; 2] {
        assert!(values.len() == checksum.len() && values.len() == out.len());
        let (lowest, rounder) = (s.splat_float(-VANISHES / factor), s.splat_float(ROUNDER + VANISHES));
        let (largest, factor) = (s.splat_float(largest), s.splat_float(factor));
        let (mut totals, mut products) = ([s.splat(0); 4], [s.splat(0); 4]);
        let inputs = cast_slice::<f32, [S::Floats; 4]>(values).iter().zip(cast_slice::<f32, [S::Floats; 4]>(checksum));
        for ((values, checksum), out) in inputs.zip(out.chunks_exact_mut(4 * S::LANES)) {
            for i in 0..4 {
                let below = s.fmax(lowest, s.fsub(s.load_floats(&values[i]), largest));
                // The low bits of the sum are the exponent field of the nearest power of two.
                let rounded = s.fma(rounder, below, factor);
                let rest = s.fma(s.fsub(rounder, rounded), below, factor);
                let weight = s.fmul(s.shl(rounded, 23), s.polynomial(SERIES, rest));
                // The sums must be of the very weights that the NPU gets.
                let weight = s.and(weight, s.splat(HALF_BITS));
                totals[i] = s.fadd(totals[i], weight);
                products[i] = s.fma(products[i], weight, s.load_floats(&checksum[i]));
                // SAFETY: the chunk has room for four vectors.
                unsafe { s.store_f16(out.as_mut_ptr().add(i * S::LANES).cast(), weight) };
            }
        }
        [sum_of_four(s, totals), sum_of_four(s, products)]
    }

    /// Makes `mean` that times `kept`, plus `sums` times `gain`.
    pub fn blend<S>(_s, mean: &mut [f32], kept: f32, sums: &[f32], gain: f32) -> () {
        mean.iter_mut().zip(sums).for_each(|(mean, sum)| *mean = *mean * kept + sum * gain);
    }

    /// Whether a mask shows any cell, and whether it adds to any. The cells that it shows become
    /// nonzero in `seen`.
    pub fn survey_mask<S>(_s, mask: &[f16], seen: &mut [u16]) -> [bool; 2] {
        let (mut shows, mut adds) = (0, 0);
        for (bias, seen) in mask.iter().zip(seen) {
            let shown = bias.to_bits() ^ f16::NEG_INFINITY.to_bits();
            *seen |= shown;
            (shows, adds) = (shows | shown, adds | bias.to_bits());
        }
        [shows != 0, adds & !f16::NEG_ZERO.to_bits() != 0]
    }
}

#[inline(always)]
fn logits_with<S: Simd>(
    s: S,
    scores: &[f32],
    Logits { factor, mask, slope, .. }: Logits,
    out: &mut [f32],
    cap: impl Fn(S::Vector) -> S::Vector,
) -> f32 {
    assert!(scores.len() == mask.len() && scores.len() == out.len());
    let (factor, slope) = (s.splat_float(factor), s.splat_float(slope));
    let mut largest = [s.splat_float(f32::NEG_INFINITY); 4];
    let inputs =
        cast_slice::<f32, [S::Floats; 4]>(scores).iter().zip(mask.chunks_exact(4 * S::LANES));
    for ((scores, mask), out) in inputs.zip(cast_slice_mut::<f32, [S::Floats; 4]>(out)) {
        for i in 0..4 {
            // SAFETY: the chunk has four vectors.
            let bias = unsafe { s.load_f16(mask.as_ptr().add(i * S::LANES).cast()) };
            let logit = s.fma(cap(s.fmul(s.load_floats(&scores[i]), factor)), bias, slope);
            (out[i], largest[i]) = (s.to_floats(logit), s.fmax(largest[i], logit));
        }
    }
    largest_of_four(s, largest)
}

#[inline(always)]
fn sum_of_four<S: Simd>(s: S, [a, b, c, d]: [S::Vector; 4]) -> f32 {
    s.sum_of_floats(s.fadd(s.fadd(a, b), s.fadd(c, d)))
}

#[inline(always)]
fn largest_of_four<S: Simd>(s: S, [a, b, c, d]: [S::Vector; 4]) -> f32 {
    s.largest_float(s.fmax(s.fmax(a, b), s.fmax(c, d)))
}

#[cfg(test)]
mod tests {
    use ork_tensor::synthetic;

    use super::*;

    #[test]
    fn weights_are_within_a_step_of_the_exponential_and_their_sums_are_of_what_is_stored() {
        let (scores, checksum) = (synthetic::floats(512, 1), synthetic::floats(512, 2));
        let [total, largest] = total_and_largest(&scores);
        assert!((total - scores.iter().sum::<f32>()).abs() < 1e-4);
        assert_eq!(Some(largest), scores.iter().copied().reduce(f32::max));
        for factor in [1e-30, 0.3, 7.0, 1e30] {
            let mut weights = [f16::NAN; 512];
            let sums = to_weights(&scores, largest, factor, &checksum, &mut weights);
            let weights = weights.map(f16::to_f32);
            for (weight, score) in weights.iter().zip(&scores) {
                let exact = LARGEST_WEIGHT * (factor * (score - largest)).exp2();
                assert!((weight - exact).abs() <= 1.1e-3 * exact + 6e-8, "{weight} for {exact}");
            }
            let product: f32 = weights.iter().zip(&checksum).map(|(a, b)| a * b).sum();
            assert!((sums[0] / weights.iter().sum::<f32>() - 1.0).abs() < 1e-5);
            assert!((sums[1] - product).abs() < 1e-5 * sums[0]);
        }
    }

    #[test]
    fn a_hidden_cell_weighs_nothing_and_a_logit_that_is_no_number_shows_in_the_total() {
        let scores = synthetic::floats(64, 3);
        let (mut mask, mut logits, mut weights) = ([f16::ONE; 64], [0.0; 64], [f16::NAN; 64]);
        for (bias, cap) in [(f16::NEG_INFINITY, None), (f16::NAN, Some(2.0)), (f16::INFINITY, None)]
        {
            mask[37] = bias;
            let largest = to_logits(
                &scores,
                Logits { factor: 3.0, cap, mask: &mask, slope: 0.5 },
                &mut logits,
            );
            let expected = cap.map_or(3.0 * scores[5], |cap| cap * (3.0 * scores[5]).tanh()) + 0.5;
            assert!((logits[5] - expected).abs() < 1e-5);
            let [total, _] = to_weights(&logits, largest, 1.0, &scores, &mut weights);
            let is_hidden = bias == f16::NEG_INFINITY;
            assert_eq!((total.is_finite(), weights[37] == f16::ZERO), (is_hidden, is_hidden));
        }
    }
}

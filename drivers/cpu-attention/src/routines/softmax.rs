//! The online softmax.
//!
//! A softmax subtracts the largest logit, which is known only after the last tile. So each query
//! subtracts the largest so far. When that rises, what has been summed is scaled down to match.

use ork_simd::{Exponential, Simd};

use super::{MAX_VECTORS, SCORES, Tiles};
use crate::tiling::padded;

/// What the tiles so far have come to, for some queries.
pub struct Running<'a> {
    /// The largest logits. They start finite, since subtracting minus infinity would give NaN.
    pub peaks: &'a mut [f32],
    /// The sums of `exp(logit - peak)`.
    pub totals: &'a mut [f32],
}

/// Each logit becomes `cap * tanh(logit / cap)`.
#[inline(always)]
pub fn cap<S: Simd>(s: S, logits: &mut [f32], cap: f32) {
    for logit in bytemuck::cast_slice_mut(logits) {
        let ratio = s.fmul(s.load_floats(logit), s.splat_float(cap.recip()));
        *logit = s.to_floats(s.fmul(s.tanh(ratio), s.splat_float(cap)));
    }
}

/// Turns a panel of logits into weights. `kept` gets the factors for the earlier sums.
#[inline(always)]
pub fn softmax_of_panel<S: Simd>(s: S, logits: &mut [f32], running: Running, kept: &mut [f32]) {
    let logits: &mut [S::Floats] = bytemuck::cast_slice_mut(logits);
    let old_peaks: &mut [S::Floats] = bytemuck::cast_slice_mut(running.peaks);
    let old_totals: &mut [S::Floats] = bytemuck::cast_slice_mut(running.totals);
    let kept: &mut [S::Floats] = bytemuck::cast_slice_mut(kept);
    let [mut peaks, mut totals] = [[s.splat(0); MAX_VECTORS]; 2];
    for v in 0..S::VECTORS {
        peaks[v] = s.load_floats(&old_peaks[v]);
    }
    for cell in logits.chunks_exact(S::VECTORS) {
        for v in 0..S::VECTORS {
            peaks[v] = s.fmax(peaks[v], s.load_floats(&cell[v]));
        }
    }
    for cell in logits.chunks_exact_mut(S::VECTORS) {
        for v in 0..S::VECTORS {
            let weight = s.exp_without_overflow(s.fsub(s.load_floats(&cell[v]), peaks[v]));
            totals[v] = s.fadd(totals[v], weight);
            cell[v] = s.to_floats(weight);
        }
    }
    for v in 0..S::VECTORS {
        let factor = s.exp_without_overflow(s.fsub(s.load_floats(&old_peaks[v]), peaks[v]));
        old_totals[v] = s.to_floats(s.fma(totals[v], s.load_floats(&old_totals[v]), factor));
        (old_peaks[v], kept[v]) = (s.to_floats(peaks[v]), s.to_floats(factor));
    }
}

/// Turns the first `cells` logits of each query into weights, and scales its row of `sums`.
#[inline(always)]
pub fn softmax_of_rows<S: Simd>(
    s: S,
    logits: &mut [f32],
    cells: usize,
    running: Running,
    sums: &mut [f32],
) {
    let Running { peaks, totals } = running;
    let width = sums.len() / peaks.len();
    for (query, logits) in logits.chunks_exact_mut(SCORES).enumerate() {
        logits[cells..cells + 16].fill(f32::NEG_INFINITY);
        let logits: &mut [S::Floats] = bytemuck::cast_slice_mut(&mut logits[..padded(cells)]);
        let mut largest = s.splat_float(peaks[query]);
        for logit in logits.iter() {
            largest = s.fmax(largest, s.load_floats(logit));
        }
        let peak = s.largest_float(largest);
        if peak > peaks[query] {
            let kept = s.exp_without_overflow(s.splat_float(peaks[query] - peak));
            for sum in bytemuck::cast_slice_mut(&mut sums[query * width..][..width]) {
                *sum = s.to_floats(s.fmul(s.load_floats(sum), kept));
            }
            totals[query] *= s.largest_float(kept);
            peaks[query] = peak;
        }
        let (peak, mut total) = (s.splat_float(peaks[query]), s.splat(0));
        for logit in logits {
            let weight = s.exp_without_overflow(s.fsub(s.load_floats(logit), peak));
            total = s.fadd(total, weight);
            *logit = s.to_floats(weight);
        }
        totals[query] += s.sum_of_floats(total);
    }
}

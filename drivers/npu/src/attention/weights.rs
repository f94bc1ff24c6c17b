//! From one query's scores against one tile to its weights.

use std::f64::consts::LOG2_E;

use half::f16;

use super::Call;
use super::sizes::Query;
use super::survey::{Visibility, read_mask};
use super::tiles::CacheTile;
use crate::host::{self, Logits};

/// One row's softmax over one tile.
#[derive(Clone, Copy)]
pub struct Part {
    /// The logit whose weight is [`host::LARGEST_WEIGHT`].
    pub largest: f64,
    pub total: f32,
    /// What the NPU's sums must add up to.
    pub expected: f32,
}

/// One thread's buffers for a row of a tile.
#[derive(Default)]
pub struct RowBuffers {
    mask: Vec<f16>,
    logits: Vec<f32>,
    pub weights: Vec<f16>,
}

impl RowBuffers {
    pub fn resize(&mut self, cells: usize) {
        self.mask.resize(cells, f16::ZERO);
        self.logits.resize(cells, 0.0);
        self.weights.resize(cells, f16::ZERO);
    }
}

/// One query's scores against one tile.
pub struct ScoredRow<'a> {
    pub scores: &'a [f32],
    pub largest: f32,
    /// What undoes the scaling of the query and the keys.
    pub scale: f64,
    pub query: Query,
    pub tile: &'a CacheTile,
}

#[allow(clippy::cast_possible_truncation, reason = "factors are rounded to the scores' type")]
impl ScoredRow<'_> {
    /// Weighs the scores as they are, if the logits are just a positive multiple of them.
    pub fn weigh_plainly(
        &self,
        call: &Call,
        visibility: Visibility,
        buffers: &mut RowBuffers,
    ) -> Option<Part> {
        let parameters = &call.task.parameters;
        let factor = (self.scale * f64::from(parameters.softmax.scale) * LOG2_E) as f32;
        let is_plain = visibility == Visibility::Clear
            && parameters.cap == 0.0
            && factor > 0.0
            && factor.is_normal();
        is_plain.then(|| self.part(self.scores, self.largest, factor, &mut buffers.weights))
    }

    pub fn weigh_by_logits(
        &self,
        Call { task, sizes, .. }: &Call,
        buffers: &mut RowBuffers,
    ) -> Part {
        let (Query { token, head, stream }, softmax) = (self.query, task.parameters.softmax);
        read_mask(task, token, stream, sizes.cells_of(self.tile.id.tile), &mut buffers.mask);
        let (scale, cap) = (self.scale * f64::from(softmax.scale), f64::from(task.parameters.cap));
        // Dividing by a huge cap could make the factor underflow, and every logit zero with it. But
        // scores are at most 2^33, so such a cap is too far above the logits to change them.
        let is_capped = cap != 0.0 && (scale / cap).abs() >= f64::from(f32::MIN_POSITIVE);
        let how = Logits {
            factor: if is_capped { scale / cap } else { scale * LOG2_E } as f32,
            cap: is_capped.then_some((cap * LOG2_E) as f32),
            mask: &buffers.mask,
            slope: softmax.slope(head, task.heads()) * LOG2_E as f32,
        };
        let largest = host::to_logits(self.scores, how, &mut buffers.logits);
        self.part(&buffers.logits, largest, 1.0, &mut buffers.weights)
    }

    fn part(&self, values: &[f32], largest: f32, factor: f32, weights: &mut [f16]) -> Part {
        let checksum = &self.tile.values.panel.checksum.floats;
        let [total, expected] = host::to_weights(values, largest, factor, checksum, weights);
        Part { largest: f64::from(largest) * f64::from(factor), total, expected }
    }
}

//! Attention for many tokens, which takes as long as its multiplications do.
//!
//! Each lane belongs to one query, from the packing of Q until the sums are turned back into rows.
//! So the softmax never looks across lanes, and a tile of K or V is only converted, once for all the
//! block's panels.

mod keys;
mod mask;
mod values;

use std::ops::Range;

use keys::Keys;
use mask::{Mask, Survey};
use values::Values;

use super::ChunkWork;
use super::partial::Partial;
use crate::ahead::{Ahead, Upcoming};
use crate::scratch::{self, JOB};
use crate::tiling::{TILE, padded, parts};

/// Adds the job's cells to the partial.
pub fn advance(job: &ChunkWork, partial: &mut Partial) {
    let mut surveys =
        parts(job.cells.clone(), TILE).filter_map(|tile| Survey::of(job, tile)).peekable();
    if surveys.peek().is_none() {
        return;
    }
    let lanes = job.kernels.panel;
    let lengths = [Keys::floats(job), Values::floats(job), Mask::floats(job), TILE * lanes, lanes];
    scratch::lend(&JOB, lengths, |[keys, values, mask, logits, kept]| {
        let (keys, values, mask) =
            (Keys::new(job, keys), Values::new(job, values), Mask::new(job, mask));
        let mut work = Work { job, keys, values, mask, logits, kept };
        surveys.for_each(|survey| work.attend(&survey, partial));
    });
}

/// Ends a chunk's last round.
pub fn turn_sums_into_rows(job: &ChunkWork, partial: &mut Partial) {
    let (lanes, width) = (job.kernels.panel, padded(job.node.values.len()));
    scratch::lend(&JOB, [lanes * width], |[panel]| {
        for queries in panels(job) {
            let (_, sums) = partial.of(queries);
            panel.copy_from_slice(sums);
            job.kernels.routines.transpose(panel, lanes, sums, width);
        }
    });
}

/// The queries in each panel's lanes.
fn panels(job: &ChunkWork) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
    parts(0..job.block.queries().next_multiple_of(job.kernels.panel), job.kernels.panel)
}

/// The tokens that have those queries.
fn tokens(job: &ChunkWork, lanes: &Range<usize>) -> Range<usize> {
    job.block.locate(lanes.start).0..job.block.locate(lanes.end - 1).0 + 1
}

struct Work<'a> {
    job: &'a ChunkWork<'a>,
    keys: Keys<'a>,
    values: Values<'a>,
    mask: Mask<'a>,
    /// One panel's logits for a tile, which then become its weights.
    logits: &'a mut [f32],
    /// For each of its lanes, what the sums so far must be multiplied by.
    kept: &'a mut [f32],
}

impl Work<'_> {
    /// Adds a tile to the sums of every panel that sees any of it.
    fn attend(&mut self, survey: &Survey, partial: &mut Partial) {
        let job @ ChunkWork { kernels, node, block, .. } = self.job;
        self.keys.load(survey.cells.clone());
        self.values.load(survey.cells.clone(), survey.panels.iter().any(|panel| panel.needs_mask));

        let next = survey.tile.end..job.cells.end.min(survey.tile.end + TILE);
        let [next_keys, next_values] = [&node.keys, &node.values]
            .map(|cache| cache.ahead(next.clone(), block.heads.start, block.stream));
        let count = panels(job).len();
        for (index, (lanes, visible)) in panels(job).zip(&survey.panels).enumerate() {
            let cells = visible.cells.clone();
            if cells.is_empty() {
                continue;
            }
            let ahead = Upcoming([next_keys.share(index, count), Ahead::NOTHING]);
            self.keys.multiply(lanes.clone(), cells.clone(), ahead, self.logits);
            let logits = &mut self.logits[..cells.len() * lanes.len()];
            if let Some(cap) = node.cap() {
                kernels.routines.cap(logits, cap);
            }
            if visible.needs_mask {
                self.mask.apply(&lanes, &survey.tile, cells.start, logits);
            }
            let next_mask = node.mask_ahead(block, tokens(job, &lanes), next.clone());
            let (running, sums) = partial.of(lanes);
            kernels.routines.softmax_of_panel(logits, running, self.kept);
            self.values.add(
                cells,
                logits,
                self.kept,
                Upcoming([next_values.share(index, count), next_mask]),
                sums,
            );
        }
    }
}

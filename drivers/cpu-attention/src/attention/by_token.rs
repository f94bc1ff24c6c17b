//! Attention for a few tokens, which takes as long as reading the cache does.
//!
//! Each token lists the cells that it sees in a tile, and no other cell is read. That costs the same
//! whether sequences have runs of cells or take turns, and a masked NaN never meets a weight.

use std::ops::Range;

use half::f16;

use super::Job;
use super::partial::Partial;
use crate::ahead::Ahead;
use crate::routines::{MASKED, SCORES};
use crate::rows::{RowList, Rows};
use crate::scratch::{self, JOB};
use crate::tiling::{TILE, padded, parts};

/// The cells that one token sees in a tile.
struct Seen {
    cells: [usize; TILE],
    count: usize,
    /// The mask for each, unless that is all zeros.
    biases: Option<[f32; TILE]>,
}

impl Seen {
    fn find(job: &Job, token: usize, tile: Range<usize>) -> Option<Self> {
        let run = |cells: Range<usize>| Self {
            cells: std::array::from_fn(|index| cells.start + index),
            count: cells.len(),
            biases: None,
        };
        let mut list = RowList::new();
        let Some(mask) = job.node.mask(&mut list, &job.block, token..token + 1, tile.clone())
        else {
            return Some(run(tile));
        };
        let visible = job.kernels.routines.survey(mask);
        let seen = match visible.needs_mask {
            true => Self::scattered(mask, tile.start),
            false if visible.cells.is_empty() => return None,
            false => run(tile.start + visible.cells.start..tile.start + visible.cells.end),
        };
        (seen.count > 0).then_some(seen)
    }

    fn scattered(mask: Rows, first: usize) -> Self {
        let (mut cells, mut entries, mut count) = ([0; TILE], [0; TILE], 0);
        for index in 0..mask.len() {
            // SAFETY: the row has this entry. It steers a count, so it must be read only once.
            let entry = unsafe { mask.start(0).cast::<u16>().add(index).read_volatile() };
            (cells[count], entries[count]) = (first + index, entry);
            count += usize::from(entry != MASKED);
        }
        let has_bias = entries[..count].iter().any(|&entry| entry != 0);
        let biases = has_bias.then(|| entries.map(|entry| f16::from_bits(entry).to_f32()));
        Self { cells, count, biases }
    }

    fn cells(&self) -> impl Iterator<Item = usize> {
        self.cells[..self.count].iter().copied()
    }
}

/// Adds the job's cells to the partial.
pub fn advance(job: &Job, partial: &mut Partial) {
    let Job { kernels, node, plan, block, .. } = job;
    let (depth, width) = (padded(node.keys.len()), padded(node.values.len()));
    let lengths = [block.queries() * depth, plan.group * SCORES, TILE * depth.max(width)];
    scratch::lend(&JOB, lengths, |[queries, scores, converted]| {
        let mut list = RowList::new();
        for some in parts(0..block.queries(), TILE) {
            let to = &mut queries[some.start * depth..];
            let rows = node.queries(&mut list, block, some);
            kernels.routines.to_floats(rows, node.query_factor(), to, depth, Ahead::NOTHING);
        }
        let mut work = Work { job, queries, scores, converted };
        for tile in parts(job.cells.clone(), TILE) {
            for token in block.tokens.clone() {
                if let Some(seen) = Seen::find(job, token, tile.clone()) {
                    for heads in parts(block.heads.clone(), plan.group) {
                        work.attend(token, heads, &tile, &seen, partial);
                    }
                }
            }
        }
    });
}

struct Work<'a> {
    job: &'a Job<'a>,
    queries: &'a [f32],
    scores: &'a mut [f32],
    /// Room for a tile that cannot be streamed.
    converted: &'a mut [f32],
}

impl Work<'_> {
    /// Adds a tile to the sums of one group of heads of one token.
    fn attend(
        &mut self,
        token: usize,
        heads: Range<usize>,
        tile: &Range<usize>,
        seen: &Seen,
        partial: &mut Partial,
    ) {
        let Job { kernels, node, block, cells, .. } = self.job;
        let (routines, stream) = (kernels.routines, block.stream);
        let first =
            (token - block.tokens.start) * block.heads.len() + heads.start - block.heads.start;
        let (running, sums) = partial.of(first..first + heads.len());
        let mut list = RowList::new();

        let keys = node.keys.rows(&mut list, seen.cells(), heads.start, stream);
        let queries = &self.queries[first * padded(keys.len())..];
        let ahead = node.values.ahead(tile.clone(), heads.start, stream);
        routines.stream(keys, self.converted, ahead, |keys, ahead| {
            routines.dots(keys, queries, self.scores, ahead);
        });

        if let Some(cap) = node.cap() {
            routines.cap(self.scores, cap);
        }
        if let Some(biases) = &seen.biases {
            for (logits, head) in self.scores.chunks_exact_mut(SCORES).zip(heads.clone()) {
                let slope = node.slope(head);
                logits.iter_mut().zip(biases).for_each(|(logit, bias)| *logit += slope * bias);
            }
        }
        routines.softmax_of_rows(self.scores, seen.count, running, sums);

        let values = node.values.rows(&mut list, seen.cells(), heads.start, stream);
        let ahead = match heads.end < block.heads.end {
            true => node.keys.ahead(tile.clone(), heads.end, stream),
            false => {
                node.keys.ahead(tile.end..cells.end.min(tile.end + TILE), block.heads.start, stream)
            }
        };
        routines.stream(values, self.converted, ahead, |values, ahead| {
            routines.add_weighted(values, self.scores, sums, ahead);
        });
    }
}

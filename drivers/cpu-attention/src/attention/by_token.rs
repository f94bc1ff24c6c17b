//! Attention for a few tokens, which takes as long as reading the cache does.
//!
//! Each token lists the cells that it sees in a tile, and no other cell is read. That costs the same
//! whether sequences have runs of cells or take turns, and a masked NaN never meets a weight.

use std::ops::Range;

use half::f16;

use super::ChunkWork;
use super::node::Cache;
use super::partial::Partial;
use crate::ahead::Ahead;
use crate::fp16::QUERY_GAIN;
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
    fn find(job: &ChunkWork, token: usize, tile: Range<usize>) -> Option<Self> {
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
            let entry = mask.bits(0, index);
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

    /// One head's rows for these cells, or for those `later` by some tiles, short of cell `end`. It
    /// guesses that they are evenly spaced, as a run is, and as sequences that take turns are.
    fn ahead(&self, cache: &Cache, later: usize, end: usize, head: usize, stream: usize) -> Ahead {
        let (first, last) = (self.cells[0], self.cells[self.count - 1]);
        let spacing = ((last - first) / (self.count - 1).max(1)).max(1);
        cache.ahead(first + later..end.min(last + 1 + later), head, stream).every(spacing)
    }
}

/// Adds the job's cells to the partial.
pub fn advance(job: &ChunkWork, partial: &mut Partial) {
    let ChunkWork { kernels, node, plan, block, .. } = job;
    let (depth, width) = (padded(node.keys.len()), padded(node.values.len()));
    let floats = block.queries() * depth;
    let lengths =
        [floats, floats / 2, plan.group * SCORES, plan.group * width / 2, TILE * depth.max(width)];
    scratch::lend(&JOB, lengths, |[queries, half_queries, scores, half_sums, converted]| {
        let [half_queries, half_sums] = [half_queries, half_sums].map(bytemuck::cast_slice_mut);
        let mut list = RowList::new();
        for some in parts(0..block.queries(), TILE) {
            let to = &mut queries[some.start * depth..];
            let rows = node.queries(&mut list, block, some);
            kernels.routines.to_floats(rows, node.scale(), to, depth, Ahead::NOTHING);
        }
        if let Some(fp16) = node.keys.fp16(kernels) {
            fp16.round(queries, QUERY_GAIN, half_queries);
        }
        let mut work = Work { job, queries, half_queries, scores, half_sums, converted };
        for tile in parts(job.cells.clone(), TILE) {
            for token in block.tokens.clone() {
                if let Some(seen) = Seen::find(job, token, tile.clone()) {
                    work.attend(token, &seen, partial);
                }
            }
        }
    });
}

struct Work<'a> {
    job: &'a ChunkWork<'a>,
    queries: &'a [f32],
    half_queries: &'a [f16],
    /// One group's logits for a tile, which then become its weights.
    scores: &'a mut [f32],
    half_sums: &'a mut [f16],
    /// Room for a tile that cannot be streamed.
    converted: &'a mut [f32],
}

impl Work<'_> {
    /// Adds the cells to the sums of one token. Each product prefetches the rows of the next.
    fn attend(&mut self, token: usize, seen: &Seen, partial: &mut Partial) {
        let ChunkWork { kernels, node, plan, block, cells } = self.job;
        let (mut key_list, mut value_list, stream) = (RowList::new(), RowList::new(), block.stream);
        let keys = node.keys.cells(&mut key_list, seen.cells(), stream);
        let values = node.values.cells(&mut value_list, seen.cells(), stream);
        let first = (token - block.tokens.start) * block.heads.len();
        let queries = parts(first..first + block.heads.len(), plan.group);
        for (heads, queries) in parts(block.heads.clone(), plan.group).zip(queries) {
            self.score(
                keys.of_head(heads.start),
                queries.start,
                seen.ahead(&node.values, 0, cells.end, heads.start, stream),
            );
            if let Some(cap) = node.cap() {
                kernels.routines.cap(self.scores, cap);
            }
            if let Some(biases) = &seen.biases {
                for (logits, head) in self.scores.chunks_exact_mut(SCORES).zip(heads.clone()) {
                    let slope = node.slope(head);
                    logits.iter_mut().zip(biases).for_each(|(logit, bias)| *logit += slope * bias);
                }
            }
            let (running, sums) = partial.of(queries);
            kernels.routines.softmax_of_rows(self.scores, seen.count, running, sums);
            let (later, head) = if heads.end < block.heads.end {
                (0, heads.end)
            } else {
                (TILE, block.heads.start)
            };
            self.add(
                values.of_head(heads.start),
                sums,
                seen.ahead(&node.keys, later, cells.end, head, stream),
            );
        }
    }

    /// Scores the keys for the group whose first query this is.
    fn score(&mut self, keys: Rows, query: usize, mut ahead: Ahead) {
        let (kernels, at) = (self.job.kernels, query * padded(keys.len()));
        if let Some(fp16) = self.job.node.keys.fp16(kernels)
            && fp16.stream(keys, self.converted, ahead.take(), |keys, ahead| {
                fp16.dots(keys, &self.half_queries[at..], self.scores, ahead)
            })
        {
            return;
        }
        kernels.routines.stream(keys, self.converted, ahead, |keys, ahead| {
            kernels.routines.dots(keys, &self.queries[at..], self.scores, ahead);
        });
    }

    /// Adds the weighted values to a group's sums.
    fn add(&mut self, values: Rows, sums: &mut [f32], mut ahead: Ahead) {
        let kernels = self.job.kernels;
        if let Some(fp16) = self.job.node.values.fp16(kernels)
            && fp16.stream(values, self.converted, ahead.take(), |values, ahead| {
                fp16.add_weighted(values, self.scores, self.half_sums, sums, ahead)
            })
        {
            return;
        }
        kernels.routines.stream(values, self.converted, ahead, |values, ahead| {
            kernels.routines.add_weighted(values, self.scores, sums, ahead);
        });
    }
}

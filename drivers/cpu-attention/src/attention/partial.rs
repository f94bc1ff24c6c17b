//! What a block's queries have gathered from one chunk, and how chunks become results.

use std::ops::Range;

use super::node::{Block, Node};
use super::plan::{MAX_CHUNKS, Plan};
use crate::routines::Running;
use crate::scratch::{self, JOB};
use crate::tiling::padded;

/// The state of an online softmax.
pub struct Partial<'a> {
    peaks: &'a mut [f32],
    totals: &'a mut [f32],
    /// For each query, the weighted sum of the values. Until the last round is over, the sums of a
    /// panel's queries are a panel too.
    sums: &'a mut [f32],
    width: usize,
}

/// Where the parts of a [`Partial`] lie among its floats.
#[derive(Clone, Copy)]
pub struct Shape {
    queries: usize,
    width: usize,
}

impl Shape {
    pub fn new(node: &Node, plan: &Plan) -> Self {
        Self { queries: plan.queries, width: padded(node.values.len()) }
    }

    pub fn floats(self) -> usize {
        self.sums() + self.queries * self.width
    }

    fn totals(self) -> usize {
        padded(self.queries)
    }

    fn sums(self) -> usize {
        2 * self.totals()
    }
}

impl<'a> Partial<'a> {
    pub fn new(floats: &'a mut [f32], shape: Shape) -> Self {
        let (running, sums) = floats.split_at_mut(shape.sums());
        let (peaks, totals) = running.split_at_mut(shape.totals());
        Self { peaks, totals, sums, width: shape.width }
    }

    pub fn clear(&mut self) {
        self.peaks.fill(f32::MIN);
        self.totals.fill(0.0);
        self.sums.fill(0.0);
    }

    /// The softmax of some queries, and their sums.
    pub fn of(&mut self, queries: Range<usize>) -> (Running<'_>, &mut [f32]) {
        let sums = &mut self.sums[queries.start * self.width..queries.end * self.width];
        (
            Running { peaks: &mut self.peaks[queries.clone()], totals: &mut self.totals[queries] },
            sums,
        )
    }
}

/// Merges the partials of all a block's chunks, which lie end to end, and writes the results.
pub fn finish(node: &Node, block: &Block, shape: Shape, partials: &[f32]) {
    let chunks = || partials.chunks_exact(shape.floats());
    scratch::lend(&JOB, [shape.width], |[row]| {
        for query in 0..block.queries() {
            let sink = node.sink(block.locate(query).1);
            let peak = chunks().map(|chunk| chunk[query]).chain(sink).fold(f32::MIN, f32::max);
            let mut total = sink.map_or(0.0, |sink| (sink - peak).exp());
            let mut weights = [0.0; MAX_CHUNKS];
            for (weight, chunk) in weights.iter_mut().zip(chunks()) {
                *weight = (chunk[query] - peak).exp();
                total += *weight * chunk[shape.totals() + query];
            }
            row.fill(0.0);
            // A query that saw nothing keeps its zeros.
            for (weight, chunk) in weights.iter().zip(chunks()).filter(|_| total != 0.0) {
                let (factor, sums) = (weight / total, &chunk[shape.sums() + query * shape.width..]);
                row.iter_mut().zip(sums).for_each(|(result, sum)| *result += factor * sum);
            }
            node.write(block, query, row);
        }
    });
}

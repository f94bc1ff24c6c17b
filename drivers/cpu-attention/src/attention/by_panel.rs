//! Attention for many tokens, which takes as long as its multiplications do.
//!
//! Each lane belongs to one query, from the packing of Q until the sums are turned back into rows.
//! So the softmax never looks across lanes, and a tile of K or V is only converted, once for all the
//! block's panels.

use std::ops::Range;

use super::Job;
use super::partial::Partial;
use super::plan::MAX_PANELS;
use crate::ahead::Ahead;
use crate::routines::{Product, Visible};
use crate::rows::RowList;
use crate::scratch::{self, JOB};
use crate::tiling::{TILE, padded, parts, tile_stride};

/// Adds the job's cells to the partial.
pub fn advance(job: &Job, partial: &mut Partial) {
    let (lanes, depth, width) = (job.kernels.panel, job.node.keys.len(), job.node.values.len());
    let panels = job.block.queries().div_ceil(lanes);
    let lengths = [
        panels * lanes * padded(depth),
        panels * lanes,
        TILE * tile_stride(depth),
        TILE * tile_stride(width),
        TILE * lanes,
        TILE * lanes,
        lanes * tile_stride(TILE),
        lanes,
    ];
    scratch::lend(&JOB, lengths, |[queries, slopes, keys, values, logits, mask, spare, kept]| {
        let mut work =
            Work { job, panels, queries, slopes, keys, values, logits, mask, spare, kept };
        let mut is_packed = false;
        for tile in parts(job.cells.clone(), TILE) {
            let visible = work.survey(&tile);
            let seen = visible
                .iter()
                .map(|visible| visible.cells.clone())
                .filter(|cells| !cells.is_empty());
            let Some(cells) = seen.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)) else {
                continue;
            };
            if !std::mem::replace(&mut is_packed, true) {
                work.pack_queries();
            }
            work.attend(cells, &visible[..panels], tile.end, partial);
        }
    });
}

/// Ends a chunk's last round.
pub fn turn_sums_into_rows(job: &Job, partial: &mut Partial) {
    let (lanes, width) = (job.kernels.panel, padded(job.node.values.len()));
    scratch::lend(&JOB, [lanes * width], |[panel]| {
        for first in (0..job.block.queries()).step_by(lanes) {
            let (_, sums) = partial.of(first..first + lanes);
            panel.copy_from_slice(sums);
            job.kernels.routines.transpose(panel, lanes, sums, width);
        }
    });
}

struct Work<'a> {
    job: &'a Job<'a>,
    panels: usize,
    /// All the panels of queries, and ALiBi's slope for each lane.
    queries: &'a mut [f32],
    slopes: &'a mut [f32],
    /// The converted tile.
    keys: &'a mut [f32],
    values: &'a mut [f32],
    /// A panel each, for the queries that are being worked on.
    logits: &'a mut [f32],
    mask: &'a mut [f32],
    /// The mask's rows on their way into that panel.
    spare: &'a mut [f32],
    /// For each lane, what its sums so far must be multiplied by.
    kept: &'a mut [f32],
}

impl Work<'_> {
    /// The queries in a panel's lanes.
    fn lanes(&self, panel: usize) -> Range<usize> {
        let lanes = self.job.kernels.panel;
        panel * lanes..(panel + 1) * lanes
    }

    /// What each panel sees of a tile, with cells numbered as in the cache.
    fn survey(&self, tile: &Range<usize>) -> [Visible; MAX_PANELS] {
        let Job { kernels, node, block, .. } = self.job;
        let mut all = <[Visible; MAX_PANELS]>::default();
        for (panel, visible) in all[..self.panels].iter_mut().enumerate() {
            let (lanes, mut list) = (self.lanes(panel), RowList::new());
            let tokens = block.locate(lanes.start).0..=block.locate(lanes.end - 1).0;
            *visible = match node.mask(&mut list, block, tokens, tile.clone()) {
                Some(mask) => kernels.routines.survey(mask),
                None => Visible { cells: 0..tile.len(), needs_mask: false },
            };
            visible.cells = tile.start + visible.cells.start..tile.start + visible.cells.end;
        }
        all
    }

    fn pack_queries(&mut self) {
        let Job { kernels, node, block, .. } = self.job;
        let depth = padded(node.keys.len());
        for panel in 0..self.panels {
            let (lanes, mut list) = (self.lanes(panel), RowList::new());
            let packed = &mut self.queries[lanes.start * depth..lanes.end * depth];
            let rows = node.queries(&mut list, block, lanes);
            kernels.routines.pack(rows, node.query_factor(), self.keys, packed);
        }
        for (query, slope) in self.slopes.iter_mut().enumerate() {
            *slope = node.slope(block.locate(query).1);
        }
    }

    /// Adds some cells of a tile to every panel's sums, and prefetches the tile at `next`.
    fn attend(
        &mut self,
        cells: Range<usize>,
        visible: &[Visible],
        next: usize,
        partial: &mut Partial,
    ) {
        let Job { kernels, node, block, .. } = self.job;
        let (routines, head, stream) = (kernels.routines, block.heads.start, block.stream);
        let next = next..self.job.cells.end.min(next + TILE);
        let [key_stride, value_stride] =
            [&node.keys, &node.values].map(|cache| tile_stride(cache.len()));
        let mut list = RowList::new();
        let keys = node.keys.rows(&mut list, cells.clone(), head, stream);
        routines.to_floats(keys, 1.0, self.keys, key_stride, Ahead::NOTHING);
        let values = node.values.rows(&mut list, cells.clone(), head, stream);
        routines.to_floats(values, 1.0, self.values, value_stride, Ahead::NOTHING);
        // A masked cell's weight is zero, but zero times NaN is not.
        let may_multiply_masked = !visible.iter().any(|visible| visible.needs_mask)
            || routines.are_finite(
                &self.values[..cells.len() * value_stride],
                values.len(),
                value_stride,
            );

        for (panel, visible) in
            visible.iter().enumerate().filter(|(_, visible)| !visible.cells.is_empty())
        {
            let (lanes, skipped) = (self.lanes(panel), visible.cells.start - cells.start);
            let depth = padded(node.keys.len());
            let used = visible.cells.len() * lanes.len();
            let product = Product {
                matrix: &self.keys[skipped * key_stride..],
                stride: key_stride,
                panel: &self.queries[lanes.start * depth..lanes.end * depth],
                ahead: node.keys.ahead(next.clone(), head, stream).share(panel, self.panels),
            };
            routines.rows_times_panel(product, &mut self.logits[..used]);
            self.cap_and_mask(panel, visible);

            let (running, sums) = partial.of(lanes.clone());
            routines.softmax_of_panel(&mut self.logits[..used], running, self.kept);
            let product = Product {
                matrix: &self.values[skipped * value_stride..],
                stride: value_stride,
                panel: &self.logits[..used],
                ahead: node.values.ahead(next.clone(), head, stream).share(panel, self.panels),
            };
            let sums = &mut sums[..node.values.len() * lanes.len()];
            match may_multiply_masked {
                true => routines.add_columns_times_panel(product, self.kept, sums),
                false => routines.add_columns_times_nonzero(product, self.kept, sums),
            }
        }
    }

    fn cap_and_mask(&mut self, panel: usize, visible: &Visible) {
        let Job { kernels, node, block, .. } = self.job;
        let (lanes, cells) = (self.lanes(panel), visible.cells.clone());
        let logits = &mut self.logits[..cells.len() * lanes.len()];
        if let Some(cap) = node.cap() {
            kernels.routines.cap(logits, cap);
        }
        let (tokens, mut list) = (lanes.clone().map(|query| block.locate(query).0), RowList::new());
        if visible.needs_mask
            && let Some(rows) = node.mask(&mut list, block, tokens, cells)
        {
            let mask = &mut self.mask[..padded(rows.len()) * lanes.len()];
            kernels.routines.pack(rows, 1.0, self.spare, mask);
            kernels.routines.add_mask(logits, mask, &self.slopes[lanes]);
        }
    }
}

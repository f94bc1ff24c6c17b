//! From queries and keys to logits.

use std::ops::Range;

use half::f16;

use crate::ahead::{Ahead, Upcoming};
use crate::attention::ChunkWork;
use crate::fp16::{Fp16, QUERY_GAIN};
use crate::routines::PanelOperands;
use crate::rows::RowList;
use crate::tiling::{TILE, padded, parts, tile_stride};

/// A block's panels of queries, and the tile of keys that they are meeting.
pub struct Keys<'a> {
    job: &'a ChunkWork<'a>,
    /// This is dropped, for the rest of the job, once it has not been accurate.
    fp16: Option<&'static dyn Fp16>,
    queries: &'a mut [f32],
    half_queries: &'a mut [f16],
    half_sums: &'a mut [f16],
    /// The converted keys of these cells, which are f16 while there is `fp16`.
    tile: &'a mut [f32],
    cells: Range<usize>,
}

impl<'a> Keys<'a> {
    /// The scratch memory that [`Keys::new`] needs.
    pub fn floats(job: &ChunkWork) -> usize {
        let len = job.node.keys.len();
        (job.plan.queries * 3 / 2 + job.kernels.panel / 4) * padded(len) + TILE * tile_stride(len)
    }

    /// Packs the queries.
    pub fn new(job: &'a ChunkWork, scratch: &'a mut [f32]) -> Self {
        let ChunkWork { kernels, node, block, .. } = job;
        let (depth, lanes) =
            (padded(node.keys.len()), block.queries().next_multiple_of(kernels.panel));
        let (tile, rest) = scratch.split_at_mut(TILE * tile_stride(depth));
        let (queries, rest) = rest.split_at_mut(lanes * depth);
        let (half_queries, half_sums) = bytemuck::cast_slice_mut(rest).split_at_mut(lanes * depth);
        let mut list = RowList::new();
        for (lanes, panel) in
            parts(0..lanes, kernels.panel).zip(queries.chunks_exact_mut(kernels.panel * depth))
        {
            kernels.routines.pack(node.queries(&mut list, block, lanes), node.scale(), tile, panel);
        }
        let fp16 = node.keys.fp16(kernels);
        if let Some(fp16) = fp16 {
            fp16.round(queries, QUERY_GAIN, half_queries);
        }
        Self { job, fp16, queries, half_queries, half_sums, tile, cells: 0..0 }
    }

    /// Converts some cells of one tile.
    pub fn load(&mut self, cells: Range<usize>) {
        let ChunkWork { kernels, node, block, .. } = self.job;
        let mut list = RowList::new();
        let rows =
            node.keys.cells(&mut list, cells.clone(), block.stream).of_head(block.heads.start);
        match self.fp16 {
            Some(fp16) => fp16.to_halves(rows, bytemuck::cast_slice_mut(self.tile), Ahead::NOTHING),
            None => kernels.routines.to_floats(
                rows,
                1.0,
                self.tile,
                tile_stride(rows.len()),
                Ahead::NOTHING,
            ),
        }
        self.cells = cells;
    }

    /// Writes a panel of logits for some of those cells. There is room for a whole tile.
    pub fn multiply(
        &mut self,
        lanes: Range<usize>,
        cells: Range<usize>,
        ahead: Upcoming,
        logits: &mut [f32],
    ) {
        let depth = padded(self.job.node.keys.len());
        let panel = lanes.start * depth..lanes.end * depth;
        let (skipped, count) = (cells.start - self.cells.start, cells.len());
        if let Some(fp16) = self.fp16 {
            let matrix = &bytemuck::cast_slice(self.tile)[skipped * depth..][..count * depth];
            let product = PanelOperands {
                matrix,
                stride: depth,
                panel: &self.half_queries[panel.clone()],
                ahead,
            };
            if fp16.rows_times_panel(product, self.half_sums, logits) {
                return;
            }
            self.fp16 = None;
            self.load(self.cells.clone());
        }
        let stride = tile_stride(depth);
        let product = PanelOperands {
            matrix: &self.tile[skipped * stride..],
            stride,
            panel: &self.queries[panel],
            ahead,
        };
        self.job.kernels.routines.rows_times_panel(product, &mut logits[..count * lanes.len()]);
    }
}

//! One job's share of a product of views, by either method.

use std::ops::Range;

use super::node::Matrix;
use crate::Kernels;
use crate::ahead::{Ahead, Upcoming};
use crate::routines::{PanelOperands, SCORES};
use crate::rows::{Results, RowList};
use crate::scratch::{self, JOB};
use crate::tiling::{TILE, padded, part, parts, tile_stride};

/// The terms that are summed before the result is updated, when streaming and with panels. They are
/// fixed, so that results do not depend on how jobs are cut.
pub const STREAM_DEPTH: usize = 2048;
pub const PANEL_DEPTH: usize = 128;
/// The elements that are streamed at a time, while as many more are prefetched.
const STREAMED: usize = 4 * STREAM_DEPTH;

/// Some rows of a plane of `a` against some of its queries, over part of their length. No other job
/// that runs meanwhile has the same results.
pub struct RowsWork<'a> {
    pub kernels: &'a Kernels,
    /// `a`, `b` and the result.
    pub matrices: [Matrix<'a>; 3],
    pub rows: Range<usize>,
    pub queries: Range<usize>,
    pub depth: Range<usize>,
}

impl RowsWork<'_> {
    /// Reads `a` where it lies.
    pub fn stream(&self) {
        let (routines, [a, b, _]) = (self.kernels.routines, &self.matrices);
        let (count, longest) = (self.queries.len(), padded(self.depth.len().min(STREAM_DEPTH)));
        let size = (STREAMED / longest / 4 * 4).min(TILE);
        scratch::lend(
            &JOB,
            [count * longest, count * SCORES, size * longest],
            |[queries, scores, spare]| {
                let mut list = RowList::new();
                for depth in parts(self.depth.clone(), STREAM_DEPTH) {
                    let rows = b.part(&mut list, &self.queries, &depth);
                    routines.to_floats(rows, 1.0, queries, padded(depth.len()), Ahead::NOTHING);
                    for rows in parts(self.rows.clone(), size) {
                        let ahead = match rows.end < self.rows.end {
                            true => a.ahead(&part(rows.end..self.rows.end, size, 0), &depth),
                            false => a.ahead(
                                &part(self.rows.clone(), size, 0),
                                &part(depth.end..self.depth.end, STREAM_DEPTH, 0),
                            ),
                        };
                        routines.stream(
                            a.part(&mut list, &rows, &depth),
                            spare,
                            ahead,
                            |rows, ahead| {
                                routines.dots(rows, queries, scores, ahead);
                            },
                        );
                        self.deliver(scores, SCORES, &self.queries, &rows, &depth);
                    }
                }
            },
        );
    }

    /// Packs `a` into panels, whose lanes are then neighbouring results.
    pub fn multiply_panels(&self) {
        let (routines, lanes, [a, b, y]) =
            (self.kernels.routines, self.kernels.panel, &self.matrices);
        let count = self.rows.len().div_ceil(lanes);
        let lengths = [count * lanes * PANEL_DEPTH, TILE * tile_stride(PANEL_DEPTH), TILE * lanes];
        scratch::lend(&JOB, lengths, |[panels, converted, out]| {
            let mut list = RowList::new();
            for depth in parts(self.depth.clone(), PANEL_DEPTH) {
                let (size, stride) = (padded(depth.len()) * lanes, tile_stride(depth.len()));
                for (rows, panel) in
                    parts(self.rows.clone(), lanes).zip(panels.chunks_exact_mut(size))
                {
                    routines.pack(a.part(&mut list, &rows, &depth), 1.0, converted, panel);
                }
                for queries in parts(self.queries.clone(), TILE) {
                    routines.to_floats(
                        b.part(&mut list, &queries, &depth),
                        1.0,
                        converted,
                        stride,
                        Ahead::NOTHING,
                    );
                    let next = match queries.end < self.queries.end {
                        true => b.ahead(&part(queries.end..self.queries.end, TILE, 0), &depth),
                        false => b.ahead(
                            &part(self.queries.clone(), TILE, 0),
                            &part(depth.end..self.depth.end, PANEL_DEPTH, 0),
                        ),
                    };
                    for (index, rows) in parts(self.rows.clone(), lanes).enumerate() {
                        let ahead = Upcoming([next.share(index, count), y.ahead(&queries, &rows)]);
                        let product = PanelOperands {
                            matrix: converted,
                            stride,
                            panel: &panels[index * size..][..size],
                            ahead,
                        };
                        routines.rows_times_panel(product, &mut out[..queries.len() * lanes]);
                        self.deliver(out, lanes, &queries, &rows, &depth);
                    }
                }
            }
        });
    }

    /// Puts the sums over one part of the depth into the result.
    fn deliver(
        &self,
        sums: &[f32],
        stride: usize,
        queries: &Range<usize>,
        rows: &Range<usize>,
        depth: &Range<usize>,
    ) {
        let mut list = RowList::new();
        // SAFETY: these are among the job's results.
        let results = unsafe { Results::new(self.matrices[2].part(&mut list, queries, rows)) };
        self.kernels.routines.deliver(sums, stride, results, depth.start > 0);
    }
}

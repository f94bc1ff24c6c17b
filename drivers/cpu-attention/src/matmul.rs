//! The product of two views.
//!
//! The rows of `b` that meet one plane of `a` are its *queries*, even where they come from several
//! planes, so that a head of the cache is read once for all the heads that share it. A few queries
//! stream `a`. For more, `a` is packed into panels, whose lanes are then neighbouring results.

use std::ops::Range;

use ork_driver_api::{Cancelled, Pacer, Tensor};
use ork_graph::DataType;

use crate::Kernels;
use crate::ahead::Ahead;
use crate::routines::{Product, SCORES};
use crate::rows::{RowList, Rows, bytes_of};
use crate::scratch::{self, JOB};
use crate::tiling::{BYTE_RATE, JOB_OVERHEAD, TILE, padded, part, parts, tile_stride};

/// Up to this many queries do not repay packing.
const FEW_QUERIES: usize = 16;
/// The terms that are summed before the result is updated, when streaming and with panels. They are
/// fixed, so that results do not depend on how jobs are cut.
const STREAM_DEPTH: usize = 1024;
const PANEL_DEPTH: usize = 128;
/// The most rows of `a` that a job packs, and the most queries that share them.
const PACKED_ROWS: usize = 128;
const MAX_QUERIES: usize = 512;

/// A checked node.
pub struct Node<'a> {
    a: Tensor<'a>,
    b: Tensor<'a>,
    y: Tensor<'a>,
}

/// Some rows of a plane of `a` against some of its queries, over part of their length.
struct Job<'a> {
    kernels: &'a Kernels,
    node: &'a Node<'a>,
    /// The position along axis 2 of `a`, and along axis 3 of `b`.
    plane: [usize; 2],
    rows: Range<usize>,
    queries: Range<usize>,
    depth: Range<usize>,
}

impl<'a> Node<'a> {
    /// # Safety
    /// As [`Kernels::run`].
    pub unsafe fn new(inputs: &[Tensor<'a>], output: &Tensor<'a>) -> Self {
        Self { a: inputs[0], b: inputs[1], y: *output }
    }

    /// The planes of `b` to one of `a`, along an axis.
    fn sharing(&self, axis: usize) -> usize {
        self.b.layout().sizes[axis] / self.a.layout().sizes[axis]
    }
}

pub fn run(kernels: &Kernels, node: &Node, pacer: &mut Pacer) -> Result<(), Cancelled> {
    let ([depth, rows, planes, _], [_, m, _, stacks]) =
        (node.a.layout().sizes, node.b.layout().sizes);
    let queries = m * node.sharing(2);
    let streams = queries <= FEW_QUERIES;
    let (step, rate) = match streams {
        true => (STREAM_DEPTH, kernels.rate / 2.0),
        false => (PANEL_DEPTH, kernels.rate),
    };
    let element_time = bytes_of(node.a.layout().ty, 32) as f32 / 32.0 / BYTE_RATE;
    let time = |rows: usize, queries: usize, depth: usize| {
        let lanes = rows.next_multiple_of(if streams { 4 } else { kernels.panel });
        lanes as f32 * padded(depth) as f32 * (element_time + queries as f32 / rate)
    };
    let wanted = pacer.job_time((planes * stacks) as f32 * time(rows, queries, depth));
    let (job_rows, job_queries) = if streams {
        (Pacer::count(wanted / time(16, queries, depth)).min(rows.div_ceil(16)) * 16, queries)
    } else {
        let tiles = Pacer::count(wanted / time(rows.min(PACKED_ROWS), TILE, depth.min(step)));
        let fair = (planes * stacks * rows.div_ceil(PACKED_ROWS)).saturating_mul(queries)
            / (2 * pacer.threads());
        (PACKED_ROWS, (tiles * TILE).min(fair.max(1).next_multiple_of(TILE)).min(MAX_QUERIES))
    };
    // A sum that is too long for one job is done in rounds, each of which adds to the result.
    let job_time = |depth| time(job_rows.min(rows), job_queries.min(queries), depth);
    let round_depth = Pacer::count(Pacer::LONG_JOB / job_time(depth.min(step))) * step;
    let [across, along] = [rows.div_ceil(job_rows), queries.div_ceil(job_queries)];
    for depth in parts(0..depth, round_depth) {
        let jobs = planes * stacks * across * along;
        pacer.run(jobs, JOB_OVERHEAD + job_time(depth.len()), &|index| {
            // The heads of a cache share its pages, so they come one after another.
            let (plane, index) = (index % planes, index / planes);
            let job = Job {
                kernels,
                node,
                plane: [plane, index / across / along],
                rows: part(0..rows, job_rows, index % across),
                queries: part(0..queries, job_queries, index / across % along),
                depth: depth.clone(),
            };
            if streams { job.stream() } else { job.multiply_panels() }
        })?;
    }
    Ok(())
}

impl Job<'_> {
    fn stream(&self) {
        let (routines, count) = (self.kernels.routines, self.queries.len());
        let longest = padded(self.depth.len().min(STREAM_DEPTH));
        let lengths = [count * longest, count * SCORES, TILE * longest];
        scratch::lend(&JOB, lengths, |[queries, scores, spare]| {
            let (mut list, mut results) = (RowList::new(), RowList::new());
            let results = self.of_queries(&self.node.y, &mut results, self.queries.clone());
            for depth in parts(self.depth.clone(), STREAM_DEPTH) {
                let b = self.of_queries(&self.node.b, &mut list, self.queries.clone());
                routines.to_floats(
                    b.columns(depth.clone()),
                    1.0,
                    queries,
                    padded(depth.len()),
                    Ahead::NOTHING,
                );
                // The rows that are in flight, with those that are prefetched, stay in the cache.
                let size = (TILE * PANEL_DEPTH / depth.len()).next_multiple_of(4).clamp(4, TILE);
                for rows in parts(self.rows.clone(), size) {
                    let ahead = self.ahead(rows.end..rows.end + size, &depth);
                    let a = self.a(&mut list, rows.clone()).columns(depth.clone());
                    routines.stream(a, spare, ahead, |a, ahead| {
                        routines.dots(a, queries, scores, ahead)
                    });
                    // SAFETY: these are rows of the result, and no other job has these columns.
                    unsafe { deliver(scores, SCORES, results.columns(rows), depth.start > 0) };
                }
            }
        });
    }

    fn multiply_panels(&self) {
        let (routines, lanes) = (self.kernels.routines, self.kernels.panel);
        let lengths = [PACKED_ROWS * PANEL_DEPTH, TILE * tile_stride(PANEL_DEPTH), TILE * lanes];
        scratch::lend(&JOB, lengths, |[panels, converted, out]| {
            let (mut list, mut results) = (RowList::new(), RowList::new());
            for depth in parts(self.depth.clone(), PANEL_DEPTH) {
                let (size, stride) = (padded(depth.len()) * lanes, tile_stride(depth.len()));
                for (rows, panel) in
                    parts(self.rows.clone(), lanes).zip(panels.chunks_exact_mut(size))
                {
                    routines.pack(
                        self.a(&mut list, rows).columns(depth.clone()),
                        1.0,
                        converted,
                        panel,
                    );
                }
                for queries in parts(self.queries.clone(), TILE) {
                    let b = self.of_queries(&self.node.b, &mut list, queries.clone());
                    routines.to_floats(
                        b.columns(depth.clone()),
                        1.0,
                        converted,
                        stride,
                        Ahead::NOTHING,
                    );
                    let out = &mut out[..queries.len() * lanes];
                    let results = self.of_queries(&self.node.y, &mut results, queries);
                    for (rows, panel) in
                        parts(self.rows.clone(), lanes).zip(panels.chunks_exact(size))
                    {
                        let product =
                            Product { matrix: converted, stride, panel, ahead: Ahead::NOTHING };
                        routines.rows_times_panel(product, out);
                        // SAFETY: these are rows of the result, and no other job has these columns.
                        unsafe { deliver(out, lanes, results.columns(rows), depth.start > 0) };
                    }
                }
            }
        });
    }

    fn start_of_a(&self, row: usize) -> *mut u8 {
        self.node.a.row_at([row, self.plane[0], self.plane[1] / self.node.sharing(3)])
    }

    /// Some of the job's rows of `a`.
    fn a<'l>(&self, list: &'l mut RowList, rows: Range<usize>) -> Rows<'l> {
        let (layout, first) = (self.node.a.layout(), self.start_of_a(0));
        let starts = rows.map(|row| first.wrapping_add(row * layout.strides[1]));
        // SAFETY: a job is within its node.
        unsafe { list.fill(layout.ty, layout.sizes[0], starts) }
    }

    /// The rows of `b` or `y` for some of the job's queries.
    fn of_queries<'l>(
        &self,
        tensor: &Tensor,
        list: &'l mut RowList,
        queries: Range<usize>,
    ) -> Rows<'l> {
        let (layout, first) = (tensor.layout(), self.plane[0] * self.node.sharing(2));
        let m = layout.sizes[1];
        let starts =
            queries.map(|query| tensor.row_at([query % m, first + query / m, self.plane[1]]));
        // SAFETY: a job is within its node.
        unsafe { list.fill(layout.ty, layout.sizes[0], starts) }
    }

    /// Those of some rows of `a` that are the job's, to be prefetched.
    fn ahead(&self, rows: Range<usize>, depth: &Range<usize>) -> Ahead {
        let layout = self.node.a.layout();
        if rows.start >= self.rows.end {
            return Ahead::NOTHING;
        }
        Ahead {
            start: self.start_of_a(rows.start).wrapping_add(bytes_of(layout.ty, depth.start)),
            stride: layout.strides[1],
            rows: rows.end.min(self.rows.end) - rows.start,
            bytes: bytes_of(layout.ty, depth.len()),
        }
    }
}

/// Copies or adds rows that are `stride` apart to the results.
///
/// # Safety
/// The results are writable, and no other thread has them.
unsafe fn deliver(from: &[f32], stride: usize, results: Rows, adds: bool) {
    assert_eq!(results.ty(), DataType::F32);
    for row in 0..results.count() {
        let (from, to) = (&from[row * stride..][..results.len()], results.start(row).cast::<f32>());
        // SAFETY: the row has that many floats.
        unsafe {
            match adds {
                true => from.iter().enumerate().for_each(|(at, sum)| *to.add(at) += sum),
                false => to.copy_from_nonoverlapping(from.as_ptr(), from.len()),
            }
        }
    }
}

//! The product of two views: how it is cut into jobs.
//!
//! The rows of `b` that meet one plane of `a` are its *queries*, even where they come from several
//! planes, so that a head of the cache is read once for all the heads that share it.

mod job;
mod node;

use job::{PANEL_DEPTH, RowsWork, STREAM_DEPTH};
pub use node::Node;
use ork_driver_api::{Cancelled, Pacer};

use crate::Kernels;
use crate::rows::bytes_of;
use crate::tiling::{BYTE_RATE, JOB_OVERHEAD, TILE, padded, part, parts};

/// Up to this many queries do not repay packing.
const FEW_QUERIES: usize = 16;
/// The rows of `a` that a job packs, which share the work of converting each query, and the reverse.
const PACKED_ROWS: usize = 256;
const PACKED_QUERIES: usize = 512;
/// Jobs write whole cache lines of results, if the rows start on one.
const LINE_FLOATS: usize = 16;

pub fn run(kernels: &Kernels, node: &Node, pacer: &mut Pacer) -> Result<(), Cancelled> {
    let &Node { depth, rows, queries, planes: [planes, stacks], .. } = node;
    let streams = queries <= FEW_QUERIES;
    let (step, lanes, rate) = match streams {
        true => (STREAM_DEPTH, 4, kernels.rate / 2.0),
        false => (PANEL_DEPTH, kernels.panel, kernels.rate),
    };
    let element_time = bytes_of(node.type_of_a(), 32) as f32 / 32.0 / BYTE_RATE;
    let time = |[rows, queries]: [usize; 2], depth: usize| {
        (rows.next_multiple_of(lanes) * padded(depth)) as f32
            * (element_time + queries as f32 / rate)
    };
    let total = (planes * stacks) as f32 * time([rows, queries], depth);

    let mut size = [rows.min(PACKED_ROWS), queries.min(PACKED_QUERIES)];
    if streams {
        size[0] = rows.min(
            LINE_FLOATS * Pacer::count(pacer.job_time(total) / time([LINE_FLOATS, queries], depth)),
        );
    } else {
        // The longer side is halved until one step fits in a job, and each thread has two.
        let is_too_large = |size| {
            time(size, depth.min(step)) > Pacer::LONG_JOB
                || time(size, depth) > total / (2 * pacer.threads()) as f32
        };
        while size[0].max(size[1]) > TILE && is_too_large(size) {
            let longer = usize::from(size[1] > size[0]);
            size[longer] = (size[longer] / 2).next_multiple_of(TILE);
        }
    }
    let [across, along] = [rows.div_ceil(size[0]), queries.div_ceil(size[1])];

    // A sum that is too long for one job is done in rounds, each of which adds to the result.
    let steps = Pacer::count(Pacer::LONG_JOB / time(size, depth.min(step))).min(depth);
    for depth in parts(0..depth, steps * step) {
        pacer.run(
            planes * stacks * across * along,
            JOB_OVERHEAD + time(size, depth.len()),
            &|index| {
                // The heads of a cache share its pages, so they come one after another.
                let (plane, index) = (index % planes, index / planes);
                let job = RowsWork {
                    kernels,
                    matrices: node.matrices([plane, index / across / along]),
                    rows: part(0..rows, size[0], index % across),
                    queries: part(0..queries, size[1], index / across % along),
                    depth: depth.clone(),
                };
                if streams { job.stream() } else { job.multiply_panels() }
            },
        )?;
    }
    Ok(())
}

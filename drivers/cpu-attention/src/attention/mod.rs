//! Attention: handing out the jobs of a [`Plan`], and keeping what they pass to each other.

mod by_panel;
mod by_token;
mod node;
mod partial;
mod plan;

use std::ops::Range;
use std::slice;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use node::Block;
pub use node::Node;
use ork_driver_api::{Cancelled, Pacer};
use partial::{Partial, Shape};
use plan::{Method, Plan};

use crate::Kernels;
use crate::scratch::{self, CALL, PARTIAL};
use crate::tiling::parts;

/// Blocks are done in batches, so that only a batch's partials need memory. These limit a batch,
/// which has at least one block.
const BATCH_BLOCKS: usize = 64;
const BATCH_FLOATS: usize = 1 << 22;
/// The pacer runs two long jobs a thread at a time. More would push the partials out of the caches.
const BATCH_BLOCKS_PER_THREAD: usize = 2;

/// One round of one chunk of one block.
struct ChunkWork<'a> {
    kernels: &'a Kernels,
    node: &'a Node<'a>,
    plan: &'a Plan,
    block: Block,
    cells: Range<usize>,
}

pub fn run(kernels: &Kernels, node: &Node, pacer: &mut Pacer) -> Result<(), Cancelled> {
    let plan = &Plan::new(kernels, node, pacer);
    let shape = Shape::new(node, plan);
    let advance = |block: &Block, chunk: usize, round: usize, floats: &mut [f32]| {
        let cells = plan.cells(node, chunk, round);
        let job = ChunkWork { kernels, node, plan, block: block.clone(), cells };
        let mut partial = Partial::new(floats, shape);
        if round == 0 {
            partial.clear();
        }
        match plan.method {
            Method::ByToken => by_token::advance(&job, &mut partial),
            Method::ByPanel => by_panel::advance(&job, &mut partial),
        }
        if plan.method == Method::ByPanel && round + 1 == plan.rounds {
            by_panel::turn_sums_into_rows(&job, &mut partial);
        }
    };

    // A block that is one job can keep its partial in that thread's own memory.
    if plan.chunks * plan.rounds == 1 {
        return pacer.run(plan.blocks, plan.job_time, &|index| {
            scratch::lend(&PARTIAL, [shape.floats()], |[floats]| {
                let block = plan.block(node, index);
                advance(&block, 0, 0, floats);
                partial::finish(node, &block, shape, floats);
            });
        });
    }

    let block_floats = plan.chunks * shape.floats();
    let wanted =
        if plan.rounds > 1 { BATCH_BLOCKS_PER_THREAD * pacer.threads() } else { plan.blocks };
    let batch_blocks =
        wanted.min(BATCH_FLOATS / block_floats).clamp(1, BATCH_BLOCKS.min(plan.blocks));
    scratch::lend(&CALL, [batch_blocks * block_floats], |[partials]| {
        let partials = AtomicPtr::new(partials.as_mut_ptr());
        let start =
            |job: usize| partials.load(Ordering::Relaxed).wrapping_add(job * shape.floats());
        for batch in parts(0..plan.blocks, batch_blocks) {
            // Whichever job is the last of its block merges the chunks, which saves a dispatch.
            let finished = [const { AtomicUsize::new(0) }; BATCH_BLOCKS];
            for round in 0..plan.rounds {
                pacer.run(batch.len() * plan.chunks, plan.job_time, &|job| {
                    let (index, chunk) = (job / plan.chunks, job % plan.chunks);
                    let block = plan.block(node, batch.start + index);
                    // SAFETY: each job of a round has a partial of its own.
                    let floats = unsafe { slice::from_raw_parts_mut(start(job), shape.floats()) };
                    advance(&block, chunk, round, floats);
                    if round + 1 == plan.rounds
                        && finished[index].fetch_add(1, Ordering::AcqRel) + 1 == plan.chunks
                    {
                        // SAFETY: the count shows that the block's other jobs are done with theirs.
                        let all =
                            unsafe { slice::from_raw_parts(start(job - chunk), block_floats) };
                        partial::finish(node, &block, shape, all);
                    }
                })?;
            }
        }
        Ok(())
    })
}

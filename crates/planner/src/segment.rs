//! Finding the steps in which tokens do not depend on each other.
//!
//! Each step of a layer needs the one before it, so an accelerator and the host would take turns at
//! being idle. But from one attention to the next, each token's rows come from that token's alone.
//! There a prompt can be cut into *bands* of tokens, and the host can work on one band while the
//! accelerator has another.

use std::ops::Range;

use ork_graph::{Graph, Operator};

use crate::Step;
use crate::access::{Access, Accesses};

/// With fewer tokens, a product's time goes to reading its weight, and there is little to hide.
const MIN_TOKENS: usize = 32;
/// All of a segment's temporaries need memory at once.
const MAX_STEPS: usize = 6;
/// Each node that joins is compared with all the others.
const MAX_NODES: usize = 64;

/// Consecutive steps through which any of the tokens can run ahead of the others.
///
/// Each of its products has a row for each token, and each of its chains a unit. Nothing in it
/// overwrites what an earlier step reads or writes, so any part of it can be run again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The first has products, and at least one has a chain.
    pub steps: Range<usize>,
    /// The tokens.
    pub tokens: usize,
}

/// Finds the segments, and gives their chains a unit for each token.
pub fn find(
    graph: &Graph,
    accesses: &Accesses,
    has_computed_indices: &[bool],
    steps: &mut [Step],
) -> Vec<Segment> {
    let (mut segments, mut start) = (Vec::new(), 0);
    while start < steps.len() {
        let first = steps[start].products().first();
        let tokens = first.map_or(0, |&node| graph.nodes[node].output.layout.rows());
        let mut nodes = Vec::new();
        let mut joins = |step: &Step| {
            let fits = tokens >= MIN_TOKENS
                && nodes.len() + step.nodes().count() <= MAX_NODES
                && goes_by_token(graph, accesses, step, tokens)
                && step.nodes().all(|new| {
                    !has_computed_indices[new]
                        && nodes.iter().all(|&old| keeps_tokens_apart(graph, accesses, old, new))
                });
            nodes.extend(step.nodes().filter(|_| fits));
            fits
        };
        let end = start + steps[start..].iter().take(MAX_STEPS).take_while(|it| joins(it)).count();
        if steps[start..end].iter().any(|step| step.chain().is_some()) {
            for step in &mut steps[start..end] {
                if let Step::Rows(chain) = step {
                    chain.units = tokens;
                }
            }
            segments.push(Segment { steps: start..end, tokens });
        }
        start = end.max(start + 1);
    }
    segments
}

fn goes_by_token(graph: &Graph, accesses: &Accesses, step: &Step, tokens: usize) -> bool {
    match step {
        Step::Rows(chain) => chain.can_have_units(tokens) && chain.is_repeatable(accesses),
        Step::Products { nodes, .. } => nodes.iter().all(|&index| {
            let (node, x) = (&graph.nodes[index], &graph.nodes[nodes[0]].inputs[0]);
            matches!(node.operator, Operator::Matmul(_))
                && node.inputs[0].is_same(x)
                && x.layout.ty.is_float()
                && x.layout.rows() == tokens
                && node.views().all(|view| view.layout.is_dense())
        }),
        Step::Single(_) => false,
    }
}

/// Whether a later node only reads what an earlier one wrote, and then each token's own part of it.
fn keeps_tokens_apart(graph: &Graph, accesses: &Accesses, old: usize, new: usize) -> bool {
    let is_by_token = |node: usize, access: &Access| {
        access.is_in_order || graph.nodes[node].operator.product().is_some()
    };
    accesses[old].iter().all(|earlier| {
        accesses[new].iter().filter(|later| later.conflicts_with(earlier)).all(|later| {
            !later.writes
                && later.bytes == earlier.bytes
                && is_by_token(old, earlier)
                && is_by_token(new, later)
        })
    })
}

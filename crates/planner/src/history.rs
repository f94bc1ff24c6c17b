//! What a graph does to its client's memory, and so whether a run that was cut short can be repeated.
//!
//! Decoding writes a row of the KV cache and then reads the cache. Doing that again gives the same
//! result. A recurrent model reads its state and then overwrites it, and after that there is no way
//! back. Such a write *commits* the run.

use std::collections::BTreeMap;

use ork_graph::{Graph, Memory, Operator};

use crate::ByteSet;
use crate::access::{Access, Accesses};

pub struct History {
    /// For each node, whether it overwrites bytes whose contents from before the run were read.
    pub commits: Vec<bool>,
    pub has_computed_indices: Vec<bool>,
}

/// Bytes of several pieces of memory.
#[derive(Default)]
struct Bytes(BTreeMap<Memory, ByteSet>);

impl Bytes {
    fn insert(&mut self, access: &Access) {
        self.0.entry(access.memory).or_default().insert(access.bytes.clone());
    }

    fn contains(&self, access: &Access) -> bool {
        self.0.get(&access.memory).is_some_and(|set| set.contains(&access.bytes))
    }

    fn overlaps(&self, access: &Access) -> bool {
        self.0.get(&access.memory).is_some_and(|set| set.overlaps(&access.bytes))
    }
}

fn is_region(access: &Access) -> bool {
    matches!(access.memory, Memory::Region(_))
}

impl History {
    pub fn of(graph: &Graph, accesses: &Accesses) -> Self {
        let mut commits = vec![false; graph.nodes.len()];
        let mut has_computed_indices = commits.clone();
        // A scatter, or a view with gaps, leaves some of its range as the client had it.
        let (mut needed, mut partly_written, mut wholly_written) =
            <(Bytes, Bytes, Bytes)>::default();
        for (index, node) in graph.nodes.iter().enumerate() {
            if let Some(input) = node.operator.index_input() {
                let ids = &accesses[index][input];
                has_computed_indices[index] = !is_region(ids) || partly_written.overlaps(ids);
            }
            // llama.cpp clears a new sequence's state by multiplying it by zero, in place.
            let is_clearing = matches!(node.operator, Operator::Scale { factor: 0.0, .. })
                && node.inputs[0].is_same(&node.output);
            for access in accesses[index].iter().filter(|access| is_region(access)) {
                if access.writes {
                    commits[index] = needed.overlaps(access);
                    partly_written.insert(access);
                    if node.operator != Operator::Scatter && node.output.layout.is_dense() {
                        wholly_written.insert(access);
                    }
                } else if !wholly_written.contains(access) && !is_clearing {
                    needed.insert(access);
                }
            }
        }
        Self { commits, has_computed_indices }
    }

    /// The nodes in the order in which to run them. A copy that commits goes to the end, if no later
    /// node minds, so that nearly all of a recurrent model's run can still be stopped or repeated.
    pub fn order(&self, graph: &Graph, accesses: &Accesses) -> Vec<usize> {
        let first = self.commits.iter().position(|&commits| commits).unwrap_or(graph.nodes.len());
        let (mut staying, mut moved) = (Vec::new(), Vec::new());
        let (mut touched_later, mut written_later) = <(Bytes, Bytes)>::default();
        for node in (first..graph.nodes.len()).rev() {
            let can_move = self.commits[node]
                && graph.nodes[node].operator == Operator::Copy
                && !touched_later.overlaps(accesses.output(node))
                && !written_later.overlaps(&accesses[node][0]);
            if can_move {
                moved.push(node);
            } else {
                staying.push(node);
                written_later.insert(accesses.output(node));
                let regions = accesses[node].iter().filter(|access| is_region(access));
                regions.for_each(|access| touched_later.insert(access));
            }
        }
        (0..first).chain(staying.into_iter().rev()).chain(moved.into_iter().rev()).collect()
    }
}

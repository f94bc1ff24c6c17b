//! Finds the results that nothing reads once some nodes have run.
//!
//! ggml counts each tensor's uses in the whole graph. If these nodes account for all of them, no
//! other split reads it. The program itself might, and the exceptions below are for that.

use foldhash::{HashMap, HashMapExt, HashSet};

use crate::abi::Node;

/// The ids of the tensors whose memory only `nodes` write and read.
///
/// `may_be_watched` is whether an evaluation callback may look at the last node and its sources
/// afterwards, as imatrix does.
pub fn dead_results(nodes: &[Node], may_be_watched: bool) -> HashSet<usize> {
    let mut reads = HashMap::<usize, u32>::with_capacity(2 * nodes.len());
    for source in nodes.iter().flat_map(|node| node.tensor.sources()) {
        *reads.entry(source.id()).or_default() += 1;
    }
    let results = nodes.iter().filter(|node| node.has_work() && !node.tensor.is_view());
    let mut dead: HashSet<usize> = results.map(|node| node.tensor.id()).collect();

    // A result lives on if any tensor in its memory does: itself, a view, or a node in place.
    for Node { tensor, uses, .. } in nodes {
        let reads = reads.get(&tensor.id()).copied().unwrap_or(0);
        // A cast is its own second source.
        let own_reads =
            u32::from(tensor.source(1).is_some_and(|source| source.id() == tensor.id()));
        // Programs read results that have no reader in the graph, without marking them as outputs.
        // Older builds of llama.cpp read their embeddings unmarked too, but name them.
        let is_output = tensor.is_graph_output() || tensor.name().starts_with("result_");
        if *uses != Some(reads) || reads == own_reads || is_output {
            dead.remove(&tensor.owner().id());
        }
    }
    if let Some(Node { tensor: last, .. }) = nodes.last().filter(|_| may_be_watched) {
        // A source that the node has overwritten is gone in any case.
        for source in last.sources().filter(|source| source.address() != last.address()) {
            dead.remove(&source.owner().id());
        }
    }
    dead
}

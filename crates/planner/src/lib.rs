//! From a checked graph to the steps that run it. Everything here is a pure function.
//!
//! Run one by one, a transformer layer's twenty-odd nodes would each wake the threads and pass over
//! memory. So [`plan`] groups them into about six steps:
//!
//! 1. `history` finds the writes after which a run cannot be repeated, and moves them to the end.
//! 2. `schedule` puts independent products together, and consecutive row operators in a [`Chain`].
//!    A chain that computes the input of the next products becomes their source.
//! 3. `segment` finds the steps through which some of a prompt's tokens can run ahead of the others.
//! 4. `places` gives each temporary a place in one arena, unless a few rows at a time will do.
//!
//! Each pass takes time in proportion to the graph. For a device that runs several steps in its own
//! memory, [`crossings`] lists what must be copied there and back.

mod access;
mod arena;
mod boundary;
mod byte_set;
mod chain;
mod history;
mod places;
mod schedule;
mod segment;

pub use access::{elements, ranges, rows};
pub use arena::{Lifetime, pack};
pub use boundary::{Crossing, crossings, temporary_uses};
pub use byte_set::ByteSet;
pub use chain::Chain;
use ork_graph::Graph;
pub use places::{Place, Slot};
pub use segment::Segment;

/// How a graph runs. Nodes and temporaries go by their indices in it.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The steps, in order.
    pub steps: Vec<Step>,
    /// In order. No two have a step in common.
    pub segments: Vec<Segment>,
    /// The first step that overwrites bytes of a region which the graph needs in order to run again.
    pub commit: Option<usize>,
    /// For each node, whether an earlier one writes its indices. If not, they are the client's.
    pub has_computed_indices: Vec<bool>,
    /// Where each temporary lies.
    pub places: Vec<Place>,
    /// The size of the arena.
    pub arena_bytes: usize,
}

/// Nodes that run together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Row operators.
    Rows(Chain),
    /// Nodes with weights. None writes what another reads or writes, so the step can be repeated on
    /// another device.
    Products {
        /// If present, it runs first. The products all have the same X, and each of the chain's
        /// units computes one row of it. So a row can be quantised while it is still in the cache.
        /// Running a unit again gives the same row.
        source: Option<Chain>,
        /// The products.
        nodes: Vec<usize>,
    },
    /// A node whose kernel shares out its own work, such as attention.
    Single(usize),
}

impl Step {
    /// Its chain, if it has one.
    pub fn chain(&self) -> Option<&Chain> {
        match self {
            Self::Rows(chain) => Some(chain),
            Self::Products { source, .. } => source.as_ref(),
            Self::Single(_) => None,
        }
    }

    /// Its products, if it has any.
    pub fn products(&self) -> &[usize] {
        if let Self::Products { nodes, .. } = self { nodes } else { &[] }
    }

    /// Its nodes, in order.
    pub fn nodes(&self) -> impl Iterator<Item = usize> {
        let others = match self {
            Self::Rows(_) => &[],
            Self::Products { nodes, .. } => &nodes[..],
            Self::Single(node) => std::slice::from_ref(node),
        };
        self.chain().into_iter().flat_map(|chain| &chain.nodes).chain(others).copied()
    }
}

/// Plans a graph that has passed [`ork_graph::check::graph`].
pub fn plan(graph: &Graph) -> Plan {
    let accesses = access::Accesses::of(graph);
    let history = history::History::of(graph, &accesses);
    let mut steps = schedule::steps(graph, &accesses, &history.order(graph, &accesses));
    let segments = segment::find(graph, &accesses, &history.has_computed_indices, &mut steps);
    let (places, arena_bytes) = places::assign(graph, &accesses, &segments, &mut steps);
    let commit = steps.iter().position(|step| step.nodes().any(|node| history.commits[node]));
    Plan {
        steps,
        segments,
        commit,
        has_computed_indices: history.has_computed_indices,
        places,
        arena_bytes,
    }
}

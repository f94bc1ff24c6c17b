//! Graphs: what a client describes once, and then has the daemon run with one call.
//!
//! A [`Graph`] is a list of [`Node`]s, which run as if in order. A node applies an [`Operator`] to
//! some [`View`]s of memory and writes one more. There are no edges: a node depends on another when
//! their views share bytes. The daemon and its clients judge a node by the same [`check`].

mod bounded;
pub mod check;
mod layout;
mod operator;
mod view;

use std::collections::BTreeSet;

pub use layout::{DataType, Layout};
pub use operator::{
    Arithmetic, Attention, Function, Gate, Norm, Operator, Pairing, Product, Rope, SectionOrder,
    Sections, Softmax, Windows, Yarn,
};
use serde::{Deserialize, Serialize};
pub use view::{Memory, RegionId, View, WeightId};

/// The most nodes in a graph, and the most temporaries.
pub const MAX_NODES: usize = 1 << 15;
/// The most inputs that any operator has.
pub const MAX_INPUTS: usize = 7;
/// The most bytes in a graph's encoded description.
pub const MAX_DESCRIPTION_BYTES: usize = 8 << 20;

/// Nodes, and the memory that only they use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Graph {
    /// The size in bytes of each [`Memory::Temporary`].
    #[serde(deserialize_with = "bounded::temporaries")]
    pub temporaries: Vec<usize>,
    /// The nodes, in order.
    #[serde(deserialize_with = "bounded::nodes")]
    pub nodes: Vec<Node>,
}

/// One use of an operator. On the wire it is an array of its three fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "EncodedNode", into = "EncodedNode")]
pub struct Node {
    /// What it computes.
    pub operator: Operator,
    /// What it reads, in the order that the operator lists.
    pub inputs: Vec<View>,
    /// What it writes.
    pub output: View,
}

impl Graph {
    /// A view of a new temporary, with its elements end to end. Sizes that are left out are 1.
    pub fn temporary(&mut self, ty: DataType, sizes: &[usize]) -> View {
        let layout = Layout::dense(ty, sizes);
        self.temporaries.push(layout.span());
        View { memory: Memory::Temporary(self.temporaries.len() - 1), offset: 0, layout }
    }

    /// Adds a node, and returns its output.
    pub fn add(&mut self, operator: Operator, inputs: &[View], output: View) -> View {
        self.nodes.push(Node { operator, inputs: inputs.to_vec(), output });
        output
    }

    /// Adds a node whose result is a new f32 temporary of these sizes.
    pub fn compute(&mut self, operator: Operator, inputs: &[View], sizes: &[usize]) -> View {
        let output = self.temporary(DataType::F32, sizes);
        self.add(operator, inputs, output)
    }

    /// The regions that it names, in order and each once.
    pub fn regions(&self) -> Vec<RegionId> {
        let views = self.nodes.iter().flat_map(Node::views);
        let regions = views.filter_map(|view| match view.memory {
            Memory::Region(region) => Some(region),
            Memory::Temporary(_) => None,
        });
        // `collect` would sort every view's entry, and nearly all of them are repeats.
        let mut distinct = BTreeSet::new();
        distinct.extend(regions);
        Vec::from_iter(distinct)
    }
}

impl Node {
    /// The inputs, and then the output.
    pub fn views(&self) -> impl Iterator<Item = &View> + Clone {
        self.inputs.iter().chain([&self.output])
    }
}

#[derive(Serialize, Deserialize)]
struct EncodedNode(Operator, #[serde(deserialize_with = "bounded::inputs")] Vec<View>, View);

impl From<EncodedNode> for Node {
    fn from(EncodedNode(operator, inputs, output): EncodedNode) -> Self {
        Self { operator, inputs, output }
    }
}

impl From<Node> for EncodedNode {
    fn from(node: Node) -> Self {
        Self(node.operator, node.inputs, node.output)
    }
}

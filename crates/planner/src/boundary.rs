//! What some of a graph's nodes exchange with the rest of it, and with the client.

use std::collections::HashMap;

use ork_graph::{Graph, Memory, Node, Operator, View};

/// A use of memory that others see too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crossing {
    /// An input.
    Read(View),
    /// An output whose elements are all written.
    Write(View),
    /// The output of the scatter with this index.
    Scatter(usize),
}

impl Crossing {
    /// The operand.
    pub fn view(self, graph: &Graph) -> View {
        match self {
            Self::Read(view) | Self::Write(view) => view,
            Self::Scatter(node) => graph.nodes[node].output,
        }
    }
}

/// For each temporary, how many operands of the graph's nodes lie in it.
pub fn temporary_uses(graph: &Graph) -> Vec<usize> {
    let mut uses = vec![0; graph.temporaries.len()];
    graph.nodes.iter().flat_map(temporaries).for_each(|temporary| uses[temporary] += 1);
    uses
}

/// The crossings of these nodes, in order. `uses` is from [`temporary_uses`].
pub fn crossings(graph: &Graph, uses: &[usize], nodes: &[usize]) -> Vec<Crossing> {
    let mut own_uses = HashMap::<usize, usize>::new();
    for temporary in nodes.iter().flat_map(|&index| temporaries(&graph.nodes[index])) {
        *own_uses.entry(temporary).or_default() += 1;
    }
    let is_shared = |view: &&View| match view.memory {
        Memory::Region(_) => true,
        Memory::Temporary(temporary) => own_uses[&temporary] < uses[temporary],
    };
    let mut all = Vec::new();
    for &index in nodes {
        let Node { operator, inputs, output } = &graph.nodes[index];
        all.extend(inputs.iter().filter(is_shared).copied().map(Crossing::Read));
        all.extend(Some(output).filter(is_shared).map(|&view| match operator {
            Operator::Scatter => Crossing::Scatter(index),
            _ => Crossing::Write(view),
        }));
    }
    all
}

fn temporaries(node: &Node) -> impl Iterator<Item = usize> {
    node.views().filter_map(|view| match view.memory {
        Memory::Temporary(index) => Some(index),
        Memory::Region(_) => None,
    })
}

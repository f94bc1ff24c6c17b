//! Nodes of ggml's that take several of Ork's, such as a convolution: windows, a product and a copy.

use ork_client::WeightSpec;
use ork_client::graph::{DataType, Graph, Layout, Node, Operator, View, check};

/// An operator whose result goes, in a temporary, to the next operator alone.
#[derive(Clone, Copy)]
pub struct Prelude {
    pub operator: Operator,
    /// It is dense.
    pub result: Layout,
    /// The same memory, as the next operator reads it.
    pub passed_on: Layout,
}

impl Prelude {
    pub fn new(operator: Operator, sizes: &[usize]) -> Self {
        let result = Layout::dense(DataType::F32, sizes);
        Self { operator, result, passed_on: result }
    }

    /// The next operator reads the result with its first two axes exchanged.
    pub fn transposing(operator: Operator, result: Layout) -> Self {
        let mut passed_on = result;
        passed_on.sizes.swap(0, 1);
        passed_on.strides.swap(0, 1);
        Self { operator, result, passed_on }
    }
}

/// Adds the preludes to a graph, and then `last`. The first of them all takes `last`'s inputs.
pub fn add(graph: &mut Graph, preludes: &[Prelude], mut last: Node) {
    for &Prelude { operator, result, passed_on } in preludes {
        let output = graph.temporary(result.ty, &result.sizes);
        graph.add(operator, &last.inputs, output);
        last.inputs = vec![View { layout: passed_on, ..output }];
    }
    graph.nodes.push(last);
}

/// Checks the types and sizes of what [`add`] would add. `weight` is that of the one product.
pub fn check_layouts(
    preludes: &[Prelude],
    last: &Operator,
    mut inputs: Vec<Layout>,
    output: &Layout,
    weight: Option<WeightSpec>,
) -> Result<(), String> {
    for Prelude { operator, result, passed_on } in preludes {
        check::layouts(operator, &inputs, result, weight)?;
        inputs = vec![*passed_on];
    }
    check::layouts(last, &inputs, output, weight)
}

/// Checks all of it.
pub fn check(preludes: &[Prelude], last: &Node, weight: Option<WeightSpec>) -> Result<(), String> {
    if preludes.is_empty() {
        return check::node(last, weight);
    }
    let mut graph = Graph::default();
    add(&mut graph, preludes, last.clone());
    graph.nodes.iter().try_for_each(|node| check::node(node, weight))
}

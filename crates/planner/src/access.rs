//! Which bytes each node reads and writes. All order between nodes follows from that.

use std::ops::{Index, Range};

use ork_graph::{Graph, Memory, Node, Operator, View};

/// One operand of a node.
#[derive(Clone, Debug)]
pub struct Access {
    pub memory: Memory,
    /// From the first element to the end of the last, gaps included.
    pub bytes: Range<usize>,
    pub writes: bool,
    /// The node goes through all of these bytes in order: any share of its rows touches the same
    /// share of them, and nothing else.
    pub is_in_order: bool,
}

impl Access {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.memory == other.memory
            && self.bytes.start < other.bytes.end
            && other.bytes.start < self.bytes.end
    }

    /// Whether it matters which comes first.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        (self.writes || other.writes) && self.overlaps(other)
    }
}

/// For each node, the accesses of its inputs and then of its output.
pub struct Accesses {
    all: Vec<Access>,
    starts: Vec<usize>,
}

impl Accesses {
    pub fn of(graph: &Graph) -> Self {
        let (mut all, mut starts) = (Vec::with_capacity(3 * graph.nodes.len()), vec![0]);
        for node in &graph.nodes {
            all.extend(node.views().enumerate().map(|(operand, view)| Access {
                memory: view.memory,
                bytes: view.bytes(),
                writes: operand == node.inputs.len(),
                is_in_order: goes_by_row(node, operand, view) && view.layout.is_dense(),
            }));
            starts.push(all.len());
        }
        Self { all, starts }
    }

    pub fn output(&self, node: usize) -> &Access {
        &self.all[self.starts[node + 1] - 1]
    }

    /// Whether it matters which of two nodes comes first.
    pub fn conflict(&self, node: usize, other: usize) -> bool {
        let is_written_by = |reader, writer| {
            self[reader].iter().any(|it: &Access| it.overlaps(self.output(writer)))
        };
        is_written_by(node, other) || is_written_by(other, node)
    }
}

impl Index<usize> for Accesses {
    type Output = [Access];

    fn index(&self, node: usize) -> &[Access] {
        &self.all[self.starts[node]..self.starts[node + 1]]
    }
}

/// Whether any range of a node's [`rows`] can be computed apart from the others, on one thread.
pub fn is_row_operator(operator: &Operator) -> bool {
    use Operator::{Attention, GatedDelta, MatmulViews, SsmScan};
    operator.product().is_none()
        && !matches!(operator, Attention(_) | MatmulViews | SsmScan | GatedDelta)
}

/// The rows that a row operator works through: those of its output, or those that it scatters.
pub fn rows(node: &Node) -> usize {
    match node.operator {
        Operator::Scatter => node.inputs[0].layout.rows(),
        _ => node.output.layout.rows(),
    }
}

/// The elements that a row operator works through.
pub fn elements(node: &Node) -> usize {
    let [input, output] = [&node.inputs[0], &node.output].map(|view| view.layout.elements());
    match node.operator {
        Operator::Scatter | Operator::SumRows | Operator::Argsort { .. } => input,
        Operator::SsmConv => output.saturating_mul(node.inputs[1].layout.sizes[0]),
        _ => output,
    }
}

/// The ranges that a view touches. Each stream of a cache has its own, with a long gap after it.
pub fn ranges(view: View) -> impl Iterator<Item = Range<usize>> {
    const MOST_RANGES: usize = 256;
    let streams = view.layout.sizes[3];
    let each = streams.div_ceil(MOST_RANGES);
    (0..streams)
        .step_by(each)
        .map(move |first| view.part(3, first..streams.min(first + each)).bytes())
}

/// Whether each of the node's rows touches only the operand's row with the same number.
fn goes_by_row(node: &Node, operand: usize, view: &View) -> bool {
    match node.operator {
        Operator::Scatter => operand == 0,
        ref operator if operand == node.inputs.len() => is_row_operator(operator),
        Operator::SumRows | Operator::Argsort { .. } => true,
        ref operator => {
            operator.reads_by_row(operand) && view.layout.sizes == node.output.layout.sizes
        }
    }
}

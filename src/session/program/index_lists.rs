//! The indices that a graph's nodes use.
//!
//! A client can change an index in shared memory after it has been checked. So a run copies each
//! list to private memory, checks the copy, and gives that to the kernel. Every layer of a model
//! writes its cache by the same list, which is copied once.

use std::collections::HashMap;
use std::ops::Range;

use ork_graph::{Graph, Node, Operator, View};
use ork_planner::Plan;
use ork_tensor::WeightSpec;

#[derive(Default)]
pub struct IndexLists {
    pub lists: Vec<IndexList>,
    /// Each node's entry in `lists`, if it has one.
    pub by_node: Vec<Option<usize>>,
    /// The indices in all the lists.
    pub count: usize,
}

pub struct IndexList {
    pub source: IndexSource,
    /// The step just before which it is copied, if the graph computes it. The client's own lists are
    /// copied first of all, so that a bad one is refused before anything is written.
    pub step: Option<usize>,
    /// The first node that uses it.
    pub node: usize,
    /// Its place among all the indices.
    pub range: Range<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum IndexSource {
    /// An input, whose values must lie from `least` to below `count`.
    View { view: View, least: i32, count: usize, is_destination: bool },
    /// Drivers know a stack of matrices only as experts. So for a product with a matrix for each
    /// head, the daemon makes up ids: `rows` rows for each matrix in turn, `len` in all.
    Stack { rows: usize, matrices: usize, len: usize },
}

impl IndexLists {
    pub fn new(graph: &Graph, plan: &Plan, weights: &[Option<WeightSpec>]) -> Self {
        let mut all = Self { by_node: vec![None; graph.nodes.len()], ..Self::default() };
        let mut known = HashMap::new();
        for (index, step) in plan.steps.iter().enumerate() {
            for node in step.nodes() {
                let Some(source) = IndexSource::of(&graph.nodes[node], weights[node]) else {
                    continue;
                };
                let step = plan.has_computed_indices[node].then_some(index);
                let list = known.entry((source, step)).or_insert_with(|| {
                    let range = all.count..all.count + source.len();
                    all.count = range.end;
                    all.lists.push(IndexList { source, step, node, range });
                    all.lists.len() - 1
                });
                all.by_node[node] = Some(*list);
            }
        }
        all
    }

    pub fn of(&self, node: usize) -> Option<&IndexList> {
        self.by_node[node].map(|list| &self.lists[list])
    }
}

impl IndexSource {
    fn of(node: &Node, weight: Option<WeightSpec>) -> Option<Self> {
        let (input, y) = (|index: usize| node.inputs[index].layout.sizes, &node.output.layout);
        let (least, count) = match node.operator {
            Operator::Matmul(_) => {
                let matrices = weight.map(|it| it.experts).filter(|&experts| experts > 1)?;
                let rows = y.sizes[1] * (y.sizes[2] / matrices);
                return Some(Self::Stack { rows, matrices, len: y.rows() });
            }
            Operator::MatmulId(_) => (-1, weight?.experts),
            Operator::GetRows(_) => (0, weight?.n),
            Operator::AddId => (-1, input(1)[1]),
            Operator::Gather => (0, input(0)[1]),
            Operator::Scatter => (0, y.sizes[1]),
            Operator::SsmScan => (0, input(0)[3]),
            _ => return None,
        };
        let view = node.inputs[node.operator.index_input()?];
        Some(Self::View { view, least, count, is_destination: node.operator == Operator::Scatter })
    }

    fn len(&self) -> usize {
        match self {
            Self::View { view, .. } => view.layout.elements(),
            Self::Stack { len, .. } => *len,
        }
    }
}

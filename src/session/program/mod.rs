//! A graph that has been checked and planned, and can run any number of times.
//!
//! It holds handles, and no addresses, routes or devices' copies. So it stays right whatever is
//! released or fails between runs.

mod index_lists;
mod sparse;

use std::collections::BTreeMap;

pub use index_lists::{IndexList, IndexLists, IndexSource};
use ork_cpu_operators::row_time;
use ork_driver_api::WeightSource;
use ork_graph::{Graph, MAX_INPUTS, Memory, Node, Operator, RegionId, check};
use ork_planner::{Plan, Step};
use ork_protocol::{ErrorKind, Refusal};
use ork_tensor::WeightSpec;
pub use sparse::Scatter;

use super::handles::Handles;
use crate::profile::ProfileRow;

pub struct Program {
    pub graph: Graph,
    pub plan: Plan,
    /// The regions that it names, in order, and whether it writes to each.
    pub regions: Vec<(RegionId, bool)>,
    /// Each node's weight, if it has one.
    pub weights: Vec<Option<WeightSpec>>,
    pub indices: IndexLists,
    /// The scatters whose rows may not have been charged for yet.
    pub sparse_scatters: Vec<Scatter>,
    /// One for each node.
    pub costs: Vec<Cost>,
    /// The sum of the nodes' work.
    pub work: usize,
}

#[derive(Clone, Copy)]
pub struct Cost {
    /// Multiply-adds, or for a row operator elements.
    pub work: usize,
    /// For a node of a chain, the estimated nanoseconds on one thread.
    pub time: f32,
    pub profile_row: ProfileRow,
}

impl Program {
    /// `make_arena` gets the size of the arena. It is asked before sparse regions are charged for,
    /// since that cannot be undone.
    pub fn new(
        mut graph: Graph,
        handles: &Handles,
        make_arena: impl FnOnce(usize) -> Result<(), Refusal>,
    ) -> Result<Self, Refusal> {
        name_each_memory_once(&mut graph, handles);
        check::graph(&graph, handles).map_err(|error| match error {
            check::Error::Node { .. } => ErrorKind::Invalid.because(error),
            _ => ErrorKind::Limit.because(error),
        })?;
        let weight = |node: &Node| {
            let held = node.operator.product().map(|product| handles.weight(product.weight));
            Ok(held.transpose()?.map(|held| held.master.spec()))
        };
        let weights: Vec<_> = graph.nodes.iter().map(weight).collect::<Result<_, Refusal>>()?;
        let plan = ork_planner::plan(&graph);
        let indices = IndexLists::new(&graph, &plan, &weights);
        make_arena(plan.arena_bytes)?;
        let sparse_scatters = sparse::charge(&graph, &indices, handles)?;

        let cost = |(node, &weight): (&Node, _)| Cost {
            work: work(node, weight),
            time: 0.0,
            profile_row: ProfileRow::of(&node.operator),
        };
        let mut costs: Vec<Cost> = graph.nodes.iter().zip(&weights).map(cost).collect();
        for &node in plan.steps.iter().filter_map(Step::chain).flat_map(|chain| &chain.nodes) {
            costs[node].time = time(&graph.nodes[node]);
        }
        let work = costs.iter().map(|cost| cost.work).fold(0, usize::saturating_add);
        let regions = regions(&graph);
        Ok(Self { graph, plan, regions, weights, indices, sparse_scatters, costs, work })
    }
}

/// A client may register the same memory twice, and overlaps would then go unseen. So all views of
/// one memory get the handle that maps the most of it.
fn name_each_memory_once(graph: &mut Graph, handles: &Handles) {
    // The check refuses unknown handles, and names the node.
    let known = graph.regions().into_iter().filter_map(|id| Some((id, handles.region(id).ok()?)));
    let mut regions = Vec::from_iter(known.map(|(id, it)| (it.memory_id(), it.size(), id)));
    regions.sort_unstable();
    let mut aliases = BTreeMap::new();
    for same in regions.chunk_by(|a, b| a.0 == b.0) {
        let [others @ .., (.., largest)] = same else { continue };
        aliases
            .extend(others.iter().map(|(.., id)| (Memory::Region(*id), Memory::Region(*largest))));
    }
    for node in &mut graph.nodes {
        for view in node.inputs.iter_mut().chain([&mut node.output]) {
            view.memory = aliases.get(&view.memory).copied().unwrap_or(view.memory);
        }
    }
}

fn regions(graph: &Graph) -> Vec<(RegionId, bool)> {
    let mut regions = BTreeMap::new();
    for node in &graph.nodes {
        for (operand, view) in node.views().enumerate() {
            if let Memory::Region(region) = view.memory {
                *regions.entry(region).or_default() |= operand == node.inputs.len();
            }
        }
    }
    Vec::from_iter(regions)
}

fn work(node: &Node, weight: Option<WeightSpec>) -> usize {
    let (y, input) = (&node.output.layout, |index: usize| &node.inputs[index].layout);
    match (node.operator, weight) {
        (Operator::GetRows(_), _) => y.elements(),
        (_, Some(weight)) => y.elements().saturating_mul(weight.k),
        (Operator::MatmulViews | Operator::SsmScan, _) => {
            y.elements().saturating_mul(input(0).sizes[0])
        }
        (Operator::GatedDelta, _) => input(2).elements().saturating_mul(2 * input(2).sizes[0]),
        (Operator::Attention(_), _) => {
            (input(0).elements() + y.elements()).saturating_mul(input(1).sizes[1])
        }
        _ => ork_planner::elements(node),
    }
}

fn time(node: &Node) -> f32 {
    let mut inputs = [node.output.layout; MAX_INPUTS];
    inputs.iter_mut().zip(&node.inputs).for_each(|(layout, view)| *layout = view.layout);
    let row = row_time(&node.operator, &inputs[..node.inputs.len()], &node.output.layout);
    row.max(1.0) * ork_planner::rows(node) as f32
}

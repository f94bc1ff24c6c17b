//! Chooses the groups of nodes that the plug-in takes.
//!
//! A group runs as one node, so no path may leave it and come back. Each step therefore gets a
//! *level*, which never falls along a path, and rises wherever the path goes through a node of the
//! host's. Steps of one level that share values form a group.

use std::collections::{BTreeMap, BTreeSet};

use crate::cost::Costs;
use crate::model::{Model, NodeId, ValueId};
use crate::steps::{Operation, Step, nodes_of};

/// The groups to take, of a model's claimable `steps`.
pub fn choose<'a>(model: &Model, steps: &'a [Step], costs: &mut Costs) -> Vec<Vec<&'a Step>> {
    let mut candidates = Vec::from_iter(steps.iter().filter(|step| costs.is_offered(step)));
    // Convolutions that lose must not take the rest of their group with them.
    let losers = groups(model, &candidates, costs.claims_all()).into_iter();
    let losers = losers.filter(|group| !costs.is_worthwhile(group)).flatten();
    let convolutions = losers.filter(|step| matches!(step.operation, Operation::Conv(..)));
    let left_out = BTreeSet::from_iter(convolutions.map(|step| step.outputs[0]));
    candidates.retain(|step| !left_out.contains(&step.outputs[0]));

    let chosen = groups(model, &candidates, costs.claims_all()).into_iter();
    chosen.filter(|group| costs.is_worthwhile(group)).collect()
}

/// Whether a group may begin with this step. Other steps only follow: the host fuses an activation
/// with its own product, and a mask must be an input for attention to see what it holds.
fn can_begin(step: &Step) -> bool {
    step.weight().is_some() || matches!(step.operation, Operation::Norm { .. })
}

/// Whether a step continues from claimed ones, and needs no large operand of the host's. A decoder
/// is given its whole cache for every token, and copying that would cost more than its products.
fn can_follow(model: &Model, step: &Step, is_computed: &[bool]) -> bool {
    let mut variables = step.reads().filter(|&value| !model.values[value].is_constant);
    let has_operands = match step.operation {
        Operation::Concat { .. } => variables.all(|value| model.values[value].producer.is_some()),
        Operation::Product { .. } => variables.all(|value| is_computed[value]),
        Operation::Attention { .. } | Operation::AttentionNode { .. } => {
            step.reads().take(3).all(|value| is_computed[value])
        }
        _ => true,
    };
    has_operands && step.reads().any(|value| is_computed[value])
}

/// Claimed steps that cannot be parted, or with no steps, a node of the host's.
#[derive(Default)]
struct Vertex<'a> {
    steps: Vec<&'a Step>,
    reads: Vec<ValueId>,
    writes: Vec<ValueId>,
    level: usize,
}

impl Vertex<'_> {
    fn is_claimed(&self) -> bool {
        !self.steps.is_empty()
    }
}

fn groups<'a>(model: &Model, steps: &[&'a Step], any_can_begin: bool) -> Vec<Vec<&'a Step>> {
    let mut vertices = vertices(model, steps, any_can_begin);
    assign_levels(&mut vertices, model.values.len());
    vertices.retain(Vertex::is_claimed);

    let mut sets = DisjointSets((0..vertices.len()).collect());
    let mut first_users = BTreeMap::new();
    for (index, Vertex { reads, writes, level, .. }) in vertices.iter().enumerate() {
        for value in reads.iter().chain(writes).filter(|&&it| !model.values[it].is_constant) {
            sets.join(index, *first_users.entry((value, level)).or_insert(index));
        }
    }
    let mut groups: BTreeMap<usize, Vec<&Step>> = BTreeMap::new();
    for (index, vertex) in vertices.iter().enumerate() {
        groups.entry(sets.root(index)).or_default().extend(&vertex.steps);
    }
    groups.into_values().collect()
}

/// The graph in order.
fn vertices<'a>(model: &Model, steps: &[&'a Step], any_can_begin: bool) -> Vec<Vertex<'a>> {
    let mut is_computed = vec![false; model.values.len()];
    let mut claimed = Vec::new();
    for &step in steps {
        if any_can_begin || can_begin(step) || can_follow(model, step, &is_computed) {
            step.outputs.iter().for_each(|&output| is_computed[output] = true);
            claimed.push(step);
        }
    }
    let covered = nodes_of(&claimed);
    let mut vertices = BTreeMap::new();
    for (id, node) in model.nodes.iter().enumerate().filter(|(id, _)| !covered.contains(id)) {
        let (reads, writes) = (node.reads().collect(), node.writes().collect());
        vertices.insert(id, Vertex { reads, writes, ..Vertex::default() });
    }
    for step in claimed {
        let vertex = vertices.entry(place(step)).or_default();
        vertex.steps.push(step);
        vertex.reads.extend(step.reads());
        vertex.writes.extend(&step.outputs);
    }
    vertices.into_values().collect()
}

/// The node in whose place a step stands, which is usually its last.
///
/// Quantised products may share their first, which rounds their input. If two groups had that node,
/// the host would refuse every claim. So they all stand there, as one vertex.
fn place(step: &Step) -> NodeId {
    match step.operation {
        Operation::ScaledProduct(_) => step.nodes[0],
        _ => step.nodes[step.nodes.len() - 1],
    }
}

/// Gives each vertex the lowest level that it can have, and then raises it as far as its readers
/// allow. Without the second pass, the products for Q, K and V would be cut off from their attention
/// wherever the host makes the mask from the shape of their input.
fn assign_levels(vertices: &mut [Vertex], values: usize) {
    // For each value, its writer's level and whether that is claimed.
    let mut writers = vec![(0, false); values];
    let gap =
        |reader: &Vertex, is_from_step: bool| usize::from(is_from_step && !reader.is_claimed());
    for vertex in vertices.iter_mut() {
        let earliest = |&value: &ValueId| writers[value].0 + gap(vertex, writers[value].1);
        vertex.level = vertex.reads.iter().map(earliest).max().unwrap_or(0);
        vertex.writes.iter().for_each(|&it| writers[it] = (vertex.level, vertex.is_claimed()));
    }
    let mut latest: Vec<Option<usize>> = vec![None; values];
    for vertex in vertices.iter_mut().rev() {
        vertex.level =
            vertex.writes.iter().filter_map(|&it| latest[it]).min().unwrap_or(vertex.level);
        for &value in &vertex.reads {
            let level = vertex.level - gap(vertex, writers[value].1);
            latest[value] = Some(latest[value].map_or(level, |known| known.min(level)));
        }
    }
}

/// Union-find: each member has its parent, and a root is its own.
struct DisjointSets(Vec<usize>);

impl DisjointSets {
    fn root(&mut self, mut member: usize) -> usize {
        while self.0[member] != member {
            self.0[member] = self.0[self.0[member]];
            member = self.0[member];
        }
        member
    }

    fn join(&mut self, member: usize, other: usize) {
        let root = self.root(member);
        self.0[root] = self.root(other);
    }
}

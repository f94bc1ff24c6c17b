//! Chooses the groups of nodes that the plug-in takes.
//!
//! A group runs as one node, so no path may leave it and come back. Each value therefore gets a
//! *level*: the most times that a path to it passes from a claimed node to one of the host's. Steps of
//! one level that share values form a group.

use std::collections::{BTreeMap, BTreeSet};

use crate::cost::Costs;
use crate::model::{Model, NodeId, ValueId};
use crate::steps::{self, Operation, Step};

pub fn choose(model: &Model, costs: &mut Costs) -> Vec<Vec<NodeId>> {
    let steps = steps::find(model);
    let mut candidates = Vec::from_iter(steps.iter().filter(|step| costs.is_offered(step)));
    // Convolutions that lose must not take the rest of their group with them.
    let losers = groups(model, &candidates, costs.claims_all()).into_iter();
    let losers = losers.filter(|group| !costs.is_worthwhile(group)).flatten();
    let convolutions = losers.filter(|step| matches!(step.operation, Operation::Conv(..)));
    let left_out = BTreeSet::from_iter(convolutions.map(|step| step.outputs[0]));
    candidates.retain(|step| !left_out.contains(&step.outputs[0]));

    let chosen = groups(model, &candidates, costs.claims_all()).into_iter();
    let chosen = chosen.filter(|group| costs.is_worthwhile(group));
    chosen.map(|group| Vec::from_iter(nodes_of(&group))).collect()
}

pub fn nodes_of(group: &[&Step]) -> BTreeSet<NodeId> {
    group.iter().flat_map(|step| &step.nodes).copied().collect()
}

/// Whether a group may begin with this step. Other steps only follow: the host fuses an activation
/// with its own product, and a mask must be an input for attention to see what it holds.
fn can_begin(step: &Step) -> bool {
    step.weight().is_some() || matches!(step.operation, Operation::Norm { .. })
}

fn groups<'a>(model: &Model, steps: &[&'a Step], any_can_begin: bool) -> Vec<Vec<&'a Step>> {
    let mut step_of = vec![None; model.nodes.len()];
    for (index, step) in steps.iter().enumerate() {
        step.nodes.iter().for_each(|&node| step_of[node] = Some(index));
    }
    // For each value, the earliest level of a step that reads it, and whether a step computes it.
    let mut places = vec![(0, false); model.values.len()];
    let mut sets = DisjointSets((0..steps.len()).collect());
    let mut first_user: BTreeMap<(ValueId, usize), usize> = BTreeMap::new();
    let mut claimed = Vec::new();
    for (id, node) in model.nodes.iter().enumerate() {
        let ending_here = step_of[id].filter(|&index| steps[index].nodes.last() == Some(&id));
        let latest = |values: &mut dyn Iterator<Item = ValueId>| values.map(|it| places[it]).max();
        if let Some(index) = ending_here {
            let step = steps[index];
            let (level, follows) = latest(&mut step.reads()).unwrap_or_default();
            if follows || any_can_begin || can_begin(step) {
                step.outputs.iter().for_each(|&output| places[output] = (level, true));
                for value in step.reads().chain(step.outputs.clone()) {
                    if !model.values[value].is_constant {
                        sets.join(index, *first_user.entry((value, level)).or_insert(index));
                    }
                }
                claimed.push(index);
                continue;
            }
        }
        let (level, follows) = match (step_of[id], ending_here) {
            // A step's inner values have no readers outside it.
            (Some(_), None) => continue,
            (_, Some(index)) => latest(&mut steps[index].reads()),
            (None, None) => latest(&mut node.reads()),
        }
        .unwrap_or_default();
        node.writes().for_each(|output| places[output] = (level + usize::from(follows), false));
    }
    let mut groups: BTreeMap<usize, Vec<&Step>> = BTreeMap::new();
    claimed.into_iter().for_each(|it| groups.entry(sets.root(it)).or_default().push(steps[it]));
    groups.into_values().collect()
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

//! The plug-in's part in one of the program's sessions.

use std::collections::BTreeMap;

use crate::cost::Costs;
use crate::model::{Model, Node, NodeId};
use crate::settings::Settings;
use crate::{claims, session};

pub struct Provider {
    pub settings: Settings,
    /// How many nodes of each operator the main graph leaves to ONNX Runtime.
    declined: BTreeMap<String, i64>,
}

impl Provider {
    pub fn new(settings: Settings) -> Self {
        Self { settings, declined: BTreeMap::new() }
    }

    /// The groups of nodes that are each to become one. Without a daemon there are none.
    pub fn claim(&mut self, model: &Model) -> Vec<Vec<NodeId>> {
        let client = session::lock().connect();
        let groups = client.map_or_else(Vec::new, |client| {
            claims::choose(model, &mut Costs::new(model, client, self.settings))
        });
        if !model.is_nested {
            let mut is_left = vec![true; model.nodes.len()];
            groups.iter().flatten().for_each(|&node| is_left[node] = false);
            let left =
                model.nodes.iter().zip(is_left).filter(|(node, is_left)| {
                    *is_left && !node.is_taken && !is_embedding(model, node)
                });
            self.declined = count_operators(left.map(|(node, _)| node));
        }
        groups
    }

    pub fn count_run(&self) {
        if !self.declined.is_empty() {
            session::count_declined(&self.declined);
        }
    }
}

pub fn count_operators<'a>(nodes: impl Iterator<Item = &'a Node>) -> BTreeMap<String, i64> {
    let mut counts = BTreeMap::new();
    nodes.for_each(|node| *counts.entry(node.operator.clone()).or_default() += 1);
    counts
}

/// A look-up in a constant table is never worth sending, so reports leave it out.
fn is_embedding(model: &Model, node: &Node) -> bool {
    node.is("Gather") && node.input(0).is_some_and(|table| model.values[table].is_constant)
}

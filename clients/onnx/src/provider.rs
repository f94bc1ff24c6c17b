//! The plug-in's part in one of the program's sessions.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::cost::Costs;
use crate::model::{Model, Node, NodeId, ValueId, count_operators};
use crate::partition::Partition;
use crate::settings::Settings;
use crate::{claims, session};

/// Earlier releases may number their fused nodes afresh for each graph of a model, such as the
/// branches of an `If`, and then refuse the names that repeat. So there only one graph gets any.
const FIRST_RELEASE_FOR_SEVERAL_GRAPHS: u32 = 26;

pub struct Provider {
    settings: Settings,
    /// ONNX Runtime's minor version.
    release: u32,
    has_compiled: bool,
    /// How many nodes of each operator the main graph leaves to ONNX Runtime.
    declined: BTreeMap<String, i64>,
}

impl Provider {
    pub fn new(settings: Settings, release: u32) -> Self {
        Self { settings, release, has_compiled: false, declined: BTreeMap::new() }
    }

    /// The groups of nodes that are each to become one. Without a daemon there are none.
    pub fn claim(&mut self, model: &Model) -> Vec<Vec<NodeId>> {
        let may_claim = !self.has_compiled || self.release >= FIRST_RELEASE_FOR_SEVERAL_GRAPHS;
        let client = session::lock().connect().filter(|_| may_claim);
        let groups = client.map_or_else(Vec::new, |client| {
            claims::choose(model, &mut Costs::new(model, client, self.settings))
        });
        let claimed = BTreeSet::from_iter(groups.iter().flatten());
        let left = model.nodes.iter().enumerate().filter(|(id, node)| {
            !claimed.contains(id) && !node.is_taken && !is_embedding(model, node)
        });
        // The main graph is the last to be offered.
        self.declined = count_operators(left.map(|(_, node)| node));
        groups
    }

    /// The partition for one of the groups, whose fused node has these operands.
    pub fn compile(
        &mut self,
        model: Model,
        inputs: Vec<Option<ValueId>>,
        outputs: Vec<Option<ValueId>>,
    ) -> Result<Partition> {
        self.has_compiled = true;
        Partition::new(model, inputs, outputs, self.settings)
    }

    pub fn count_run(&self) {
        session::counts().add_declined(&self.declined);
    }
}

/// A look-up in a constant table is never worth sending, so reports leave it out.
fn is_embedding(model: &Model, node: &Node) -> bool {
    node.is("Gather") && node.input(0).is_some_and(|table| model.values[table].is_constant)
}

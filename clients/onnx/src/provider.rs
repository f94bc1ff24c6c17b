//! The plug-in's part in one of the program's sessions.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ork_client::WeightSpec;
use ork_plugin::{Event, TakenModel};

use crate::cost::Costs;
use crate::model::{Model, Node, NodeId, Value, ValueId, count_operators};
use crate::partition::Partition;
use crate::settings::Settings;
use crate::steps::{self, Step};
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
        let steps = client.as_ref().map(|_| steps::claimable(model)).unwrap_or_default();
        let groups = client.map(|client| {
            claims::choose(model, &steps, &mut Costs::new(model, client, self.settings))
        });
        groups.iter().for_each(|groups| self.announce(model, &groups.concat()));
        let groups = groups.iter().flatten().map(|group| Vec::from_iter(steps::nodes_of(group)));
        let groups: Vec<_> = groups.collect();
        let claimed = BTreeSet::from_iter(groups.iter().flatten());
        let left = model.nodes.iter().enumerate().filter(|(id, node)| {
            !claimed.contains(id) && !node.is_taken && !is_embedding(model, node)
        });
        // The main graph is the last to be offered.
        self.declined = count_operators(left.map(|(_, node)| node));
        groups
    }

    /// Tells the user what has been taken, or notes for `ork-client run` why nothing has.
    fn announce(&self, model: &Model, taken: &[&Step]) {
        let route = self.settings.route;
        let weights = taken.iter().filter_map(|step| step.weight());
        let specs = weights
            .filter_map(|it| WeightSpec::new(it.usual_type(route.precision), it.n, it.k).ok());
        let matrices = Vec::from_iter(specs);
        if matrices.is_empty() {
            return Event::Unused.record(
                "no part of the ONNX model would be faster on Ork: it is small, or Ork lacks its \
                 types or operators",
            );
        }
        let read =
            taken.iter().flat_map(|step| &step.nodes).flat_map(|&id| model.nodes[id].reads());
        let bytes =
            BTreeSet::from_iter(read).into_iter().map(|id| model.values[id].constant_bytes()).sum();
        let whole_bytes = Some(model.values.iter().map(Value::constant_bytes).sum());
        let taken = TakenModel { name: model.name.clone(), matrices, bytes, whole_bytes };
        session::lock().announce(&taken, route);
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

//! Makes the plan for a split: sends what it needs, translates it, and has the daemon prepare it.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Instant;

use anyhow::{Error, Result};
use ork_client::graph::{self, RegionId, WeightId};
use ork_client::{Backend, Client, ErrorKind, PreparedGraph, WeightSpec};

use super::plans::{Key, Part, Plan, PreparedTranslation};
use super::{Session, budget_of};
use crate::abi::{Graph, Node, Tensor};
use crate::buffers::{self, Kind};
use crate::notices::{Topic, left_to_ggml};
use crate::plugin;
use crate::translate::{Decline, Handles, Portion, Role, Target, Translation};

/// Weights that have no file are kept beside the daemon's copy if their buffer is no more than one
/// part in this many of its budget.
const BUDGET_OVER_KEPT_WEIGHTS: usize = 3;

/// A daemon with these operators, and the user's settings.
pub fn target(operators: &[String]) -> Target<'_> {
    let settings = &plugin().settings;
    Target { operators, backend: settings.route.backend, precision: settings.route.precision }
}

/// Whether a node looks rows up in a table that llama.cpp always keeps on the host, as it does the
/// token embedding. Leaving that to ggml is no loss.
pub fn is_embedding(node: &Node) -> bool {
    let is_on_host = |table: &Tensor| {
        table.is_leaf() && buffers::kind_of(table).is_none_or(|kind| kind == Kind::Host)
    };
    node.operator == "GET_ROWS" && node.tensor.source(0).is_some_and(is_on_host)
}

/// Accepts the daemon's refusal, so that ggml does the work, or else returns it as an error.
pub fn accept_refusal(subject: impl Display, refusal: ork_client::Error) -> Result<()> {
    let topic = match (refusal.kind(), plugin().settings.route.backend) {
        (ErrorKind::Disconnected, _) => return Err(refusal.into()),
        (ErrorKind::Limit, None | Some(Backend::Cpu)) => Topic::Memory,
        (_, None) => Topic::Refusal,
        // A backend that the user has named never falls back.
        _ => return Err(refusal.into()),
    };
    left_to_ggml(topic, subject, refusal);
    Ok(())
}

impl Session {
    pub(super) fn plan(&mut self, client: &Client, graph: Graph, key: Key) -> Result<Plan> {
        let nodes: Vec<_> = graph.nodes().collect();
        self.note_variables(&nodes)?;
        self.regions.forget_refusals();
        let mut sender = Sender { session: self, client, failure: None };
        // ggml numbers every split that no evaluation callback has cut.
        let portions =
            target(client.operators()).translate(&nodes, graph.number.is_none(), &mut sender);
        sender.failure.map_or(Ok(()), Err)?;
        self.announce_new_model();

        let (mut parts, mut refused_at) = (Vec::with_capacity(portions.len()), None);
        for Portion { nodes: range, work } in portions {
            let translation = match work {
                Ok(Translation { graph, copies }) => {
                    let graph = self.prepare(client, &graph)?;
                    refused_at = graph.is_none().then(Instant::now).or(refused_at);
                    graph.map(|graph| PreparedTranslation { graph, copies })
                }
                Err(declines) => {
                    declines
                        .into_iter()
                        .try_for_each(|(index, why)| explain(&nodes[index], why))?;
                    None
                }
            };
            parts.push(Part { nodes: range, translation });
        }
        let elsewhere = if self.tally.is_some() { elsewhere(graph, &nodes) } else { Vec::new() };
        Ok(Plan { key, parts, elsewhere, refused_at })
    }

    /// A packed copy of a leaf would go stale if a node wrote to that leaf, as training does.
    pub(super) fn note_variables(&mut self, nodes: &[Node]) -> Result<()> {
        for owner in nodes.iter().filter(|node| node.has_work()).map(|node| node.tensor.owner()) {
            self.regions.mark_variable(owner.address());
            if !owner.is_leaf() || buffers::role(owner) == Role::Scratch {
                continue;
            }
            // The node may read the leaf too, or write only some of it.
            let addresses = plugin().ggml.addresses(owner);
            self.weights.restore(addresses.clone())?;
            if self.weights.note_variable(owner.address()) {
                self.before_write(addresses);
            }
        }
        Ok(())
    }

    fn prepare(&mut self, client: &Client, graph: &graph::Graph) -> Result<Option<PreparedGraph>> {
        match client.prepare(graph) {
            Ok(prepared) => Ok(Some(prepared)),
            // The room may be taken by this session's own older graphs.
            Err(refusal) if refusal.kind() == ErrorKind::Limit && !self.plans.is_empty() => {
                self.plans.clear();
                self.prepare(client, graph)
            }
            Err(refusal) => accept_refusal("a graph", refusal).map(|()| None),
        }
    }
}

fn explain(node: &Node, decline: Decline) -> Result<()> {
    let subject = || format!("{:?} ({})", node.tensor.name(), node.operator);
    match decline {
        Decline::Refused(refusal) => return accept_refusal(subject(), refusal),
        Decline::Unsupported(_) if is_embedding(node) => {}
        Decline::Unsupported(reason) => left_to_ggml(Topic::Operator, subject(), reason),
    }
    Ok(())
}

/// This split's share of the count of nodes that ggml's scheduler gave to other backends.
///
/// The plug-in sees only its own splits, and the set of the whole graph's tensors. A result in one
/// of its own buffers is its own work. Any other may be too, where it reuses the memory of its
/// source. So one split counts all the others, and each split then takes its own off again.
fn elsewhere(graph: Graph, split: &[Node]) -> Vec<(&'static str, i64)> {
    let is_surely_ours =
        |node: &Node| matches!(buffers::kind_of(node.tensor), Some(Kind::Device | Kind::Weights));
    let (ours, others): (Vec<_>, Vec<_>) =
        graph.whole().filter(Node::has_work).partition(is_surely_ours);
    let lowest = ours.iter().map(|node| node.tensor.id()).min();
    let counts_all = split.iter().any(|node| Some(node.tensor.id()) == lowest);

    let added = others.iter().filter(|_| counts_all).map(|node| (node, 1));
    let own =
        split.iter().filter(|node| node.has_work() && node.uses.is_some() && !is_surely_ours(node));
    let mut counts = BTreeMap::new();
    for (node, change) in
        added.chain(own.map(|node| (node, -1))).filter(|(node, _)| !is_embedding(node))
    {
        *counts.entry(node.operator).or_default() += change;
    }
    counts.into_iter().filter(|&(_, count)| count != 0).collect()
}

/// Gives the daemon each region and weight when the translation first names it.
struct Sender<'a> {
    session: &'a mut Session,
    client: &'a Client,
    /// Why a weight can be had by neither the daemon nor ggml.
    failure: Option<Error>,
}

impl Sender<'_> {
    fn fail(&mut self, failure: Error) -> Decline {
        self.failure.get_or_insert(failure);
        Decline::Unsupported("its weight cannot be read".to_owned())
    }
}

impl Handles for Sender<'_> {
    fn role(&self, tensor: &Tensor) -> Role {
        let (session, owner) = (&*self.session, tensor.owner());
        let is_among_weights = || {
            owner.is_leaf()
                && !owner.is_graph_input()
                && session.regions.weights_bytes(owner.address()).is_some()
        };
        match buffers::role(tensor) {
            Role::Weight | Role::Unstated if session.weights.has_left(owner.address()) => {
                Role::Sent
            }
            Role::Unstated if is_among_weights() => Role::Weight,
            role => role,
        }
    }

    fn locate(&mut self, tensor: &Tensor) -> Result<(RegionId, usize), Decline> {
        let owner = tensor.owner();
        let role = if owner.is_leaf() { self.role(tensor) } else { Role::Scratch };
        let is_shared = role != Role::Packed;
        let may_be_packed =
            role.is_weight() || role == Role::Unstated && self.session.weights.has(owner.address());
        if is_shared && may_be_packed {
            self.session.weights.pin(owner).map_err(|failure| self.fail(failure))?;
        }
        let place =
            is_shared.then(|| self.session.regions.locate(self.client, tensor.address())).flatten();
        let unshared =
            || Decline::Unsupported(format!("{:?} is not in shared memory", tensor.name()));
        place.ok_or_else(unshared)?.map_err(Decline::Refused)
    }

    fn weight(&mut self, tensor: &Tensor, spec: WeightSpec) -> Result<WeightId, Decline> {
        let session = &mut *self.session;
        if buffers::kind_of(tensor) == Some(Kind::Host) {
            if !session.weights.find_twin(tensor.owner()) {
                return Err(Decline::Unsupported(
                    "the daemon's copy would be a second one".to_owned(),
                ));
            }
            // Its pages are about to go.
            session.leave_children(tensor.address());
        }
        // Two copies survive the daemon's end, but those of a large model would not fit the board.
        let must_save_memory = || {
            let bytes = session.regions.weights_bytes(tensor.address());
            bytes.is_some_and(|bytes| {
                let budget = session.allowance.budget(|| budget_of(self.client));
                budget.is_some_and(|budget| bytes > budget / BUDGET_OVER_KEPT_WEIGHTS)
            })
        };
        let packed = session.weights.packed(self.client, tensor, spec, must_save_memory);
        packed.map_err(|failure| self.fail(failure))?
    }

    fn spare_region(&mut self) -> Option<RegionId> {
        let regions = &mut self.session.regions;
        regions.locate(self.client, regions.spare().addr())?.ok().map(|(region, _)| region)
    }
}

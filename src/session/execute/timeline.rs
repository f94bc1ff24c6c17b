//! Puts the executor's own work on a run's timeline, if it has one.

use ork_driver_api::{Shape, Task};
use ork_graph::{Node, Operator, View};
use ork_planner::Chain;
use ork_protocol::Modelled;
use ork_tensor::Backend;
use ork_timeline::{Load, Timeline, Totals};

use super::Run;
use super::pass::Pass;
use crate::modelled;
use crate::session::program::Program;

impl Run<'_, '_> {
    /// The report of the run so far.
    pub(super) fn modelled(&self) -> Option<Modelled> {
        let Totals { elapsed, npu, host } = self.turns.timeline.as_ref()?.totals();
        let is_plain = |node: &&Node| matches!(node.operator, Operator::Matmul(_));
        let rows =
            self.program.graph.nodes.iter().filter(is_plain).map(|it| it.output.layout.rows());
        let tokens = rows.max().unwrap_or(0);
        Some(Modelled { tokens, seconds: elapsed, npu_seconds: npu, host_seconds: host })
    }

    /// `share` is the part of the chain's tokens that has been computed.
    pub(super) fn put_chain_on_timeline(
        &self,
        chain: &Chain,
        share: f64,
        is_stored: impl Fn(&View) -> bool,
    ) {
        let Program { graph, costs, .. } = self.program;
        let load = |&node: &usize| modelled::node(&graph.nodes[node], costs[node].work, &is_stored);
        if let Some(timeline) = &self.turns.timeline {
            timeline.compute(chain.nodes.iter().map(load).sum::<Load>() * share);
        }
    }

    /// A node whose kernel shares out its own work.
    pub(super) fn put_single_on_timeline(&self, node: usize) {
        let Program { graph, costs, .. } = self.program;
        if let Some(timeline) = &self.turns.timeline {
            timeline.stream(modelled::node(&graph.nodes[node], costs[node].work, |_| true));
        }
    }

    /// A pass of one band out of some `tokens`, which feeds the `next` products. The driver accounts
    /// for what it does itself.
    pub(super) fn put_pass_on_timeline(
        &self,
        pass: &Pass,
        tokens: usize,
        next: impl Iterator<Item = Shape>,
    ) {
        let Some(timeline) = &self.turns.timeline else { return };
        let (bindings, share) = (self.bindings, pass.tokens.len() as f64 / tokens as f64);
        let are_results_fused = pass.previous.is_some() && pass.chain.is_some();
        let is_stored = |view: &View| {
            let is_fused_result = are_results_fused && bindings.result_slot(view).is_some();
            !is_fused_result && bindings.slot(view, pass.next.is_some()).is_none()
        };
        pass.chain.inspect(|runner| self.put_chain_on_timeline(runner.chain, share, is_stored));

        let results = pass.previous.iter().flat_map(|(phase, _)| &phase.ys).copied();
        let x = pass.next.and_then(|(phase, _)| phase.x).filter(|_| pass.chain.is_none());
        let stored = results.chain(x).filter(|view| is_stored(view));
        let traffic = Load::traffic(stored.map(|view| view.layout.span()).sum());
        let forecasts = next.map(|shape| modelled::forecast(&shape));
        timeline.compute((traffic + forecasts.sum()) * share);
    }
}

/// The work on some tasks that the NPU's driver does not account for. Any other backend counts as
/// the CPU.
pub fn put_tasks_on_timeline(timeline: &Timeline, backend: Backend, tasks: &[Task]) {
    for Task { shape, .. } in tasks {
        timeline.compute(modelled::forecast(shape));
        match backend {
            // The guard reads X from memory before the driver does.
            Backend::Npu => {
                timeline.compute(Load::traffic(4 * shape.m * shape.weight.k / tasks.len()))
            }
            _ => timeline.stream(modelled::product(shape)),
        }
    }
}

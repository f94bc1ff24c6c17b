//! Runs a split: on the daemon where it can, and otherwise on ggml's own CPU code.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Error, Result, bail};
use ork_client::{Client, ErrorKind, GraphReport, PreparedGraph, set_interrupt_check};

use super::Session;
use super::planning::{accept_refusal, is_embedding};
use super::plans::PreparedTranslation;
use crate::abi::{ABORTED, AbortCallback, CpuBackend, Graph, Node, SUCCESS};
use crate::buffers::Kind;
use crate::notices::{Topic, left_to_ggml};
use crate::plugin;
use crate::translate::InputCopy;

/// A split that outlives this many daemons may be what ends them.
const MOST_RESTARTS: usize = 3;

/// What belongs to one backend object, and so to one of the program's contexts.
#[derive(Default)]
pub struct Caller {
    pub threads: Option<c_int>,
    pub abort: Option<AbortCallback>,
    cpu: Option<CpuBackend>,
}

impl Caller {
    fn asks_to_stop(&self) -> bool {
        self.abort.is_some_and(AbortCallback::asks_to_stop)
    }
}

impl Session {
    /// Returns ggml's status.
    pub fn compute(&mut self, graph: Graph, caller: &mut Caller) -> Result<c_int> {
        self.failure.take().map_or(Ok(()), Err)?;
        self.leave_parent();
        // Other threads write to buffers of the host type unseen, so those cannot be moved now.
        if self.regions.leave_children(|shared| shared.kind == Kind::Device) {
            self.plans.clear();
        }
        let mut rest = graph;
        for restarts in 0.. {
            let Some(client) = self.link.wait_for_client(|| caller.asks_to_stop()).cloned() else {
                break;
            };
            match self.run_plan(&client, &mut rest, caller) {
                Err(error) if is_disconnection(&error) => {
                    self.link.mark_lost();
                    self.drop_handles();
                    if restarts == MOST_RESTARTS {
                        left_to_ggml(
                            Topic::Refusal,
                            "a graph",
                            "the daemon ends whenever it runs it",
                        );
                        self.link.keep_away();
                        break;
                    }
                }
                result => return result,
            }
        }
        self.note_variables(&rest.nodes().collect::<Vec<_>>())?;
        self.run_on_ggml(rest, caller)
    }

    /// Runs `rest` by its plan. After an error, `rest` is the nodes that have yet to run.
    fn run_plan(
        &mut self,
        client: &Client,
        rest: &mut Graph,
        caller: &mut Caller,
    ) -> Result<c_int> {
        let graph = *rest;
        let mut plan = self.plans.take(graph).or_else(|key| self.plan(client, graph, key))?;
        let mut status = SUCCESS;
        for part in &mut plan.parts {
            if part.nodes.start > 0 {
                *rest = graph.part(part.nodes.start..graph.len());
            }
            let ran = part
                .translation
                .as_ref()
                .map(|translation| self.run_on_daemon(translation, caller));
            status = match ran.transpose()?.flatten() {
                Some(status) => {
                    self.weights.note_daemons_work(part.nodes.len());
                    status
                }
                None => {
                    plan.refused_at =
                        part.translation.take().map(|_| Instant::now()).or(plan.refused_at);
                    self.run_on_ggml(graph.part(part.nodes.clone()), caller)?
                }
            };
            if status != SUCCESS {
                break;
            }
        }
        if let Some(tally) = self.tally.as_mut().filter(|_| status == SUCCESS) {
            plan.elsewhere
                .iter()
                .for_each(|&(operator, count)| tally.count_declined(operator, count));
        }
        self.plans.put(plan);
        Ok(status)
    }

    /// Returns no status if the daemon refused, in time for ggml to run the nodes instead.
    fn run_on_daemon(
        &mut self,
        translation: &PreparedTranslation,
        caller: &Caller,
    ) -> Result<Option<c_int>> {
        if caller.asks_to_stop() {
            return Ok(Some(ABORTED));
        }
        let spare = self.regions.spare();
        let copies = translation.copies.iter().map(|InputCopy { addresses, offset }| {
            (
                ptr::with_exposed_provenance_mut::<u8>(addresses.start),
                spare.wrapping_add(*offset),
                addresses.len(),
            )
        });
        // SAFETY: each input lies in a live buffer, and its copy in the spare region.
        copies.clone().for_each(|(input, copy, len)| unsafe { copy.copy_from(input, len) });
        let result = self.call(&translation.graph, caller.abort);
        if result.is_err() {
            // SAFETY: as above. The run may have overwritten the inputs, and the next needs them.
            copies.for_each(|(input, copy, len)| unsafe { input.copy_from(copy, len) });
            translation
                .copies
                .iter()
                .for_each(|copy| self.regions.note_write(copy.addresses.clone()));
        }
        match result {
            Ok(report) if report.stopped => Ok(Some(ABORTED)),
            Ok(report) => {
                self.tally.iter_mut().for_each(|tally| tally.count_call(&report));
                Ok(Some(SUCCESS))
            }
            Err(error) if self.link.control().is_committed() => {
                bail!(
                    "the context's state is lost, as the daemon failed while updating it: {error}"
                )
            }
            Err(refusal) => accept_refusal("a graph", refusal).map(|()| None),
        }
    }

    /// ggml's own backend asks the program between nodes whether to stop. Here the whole graph is one
    /// call, so the plug-in asks while it waits.
    fn call(
        &self,
        graph: &PreparedGraph,
        abort: Option<AbortCallback>,
    ) -> ork_client::Result<GraphReport> {
        if let Some(abort) = abort {
            let control = Arc::clone(self.link.control());
            set_interrupt_check(Some(Box::new(move || {
                if abort.asks_to_stop() {
                    control.stop();
                }
                // The wait goes on until the daemon has stopped writing.
                false
            })));
        }
        let result = graph.run_with(&self.regions.iter().collect::<Vec<_>>(), self.link.control());
        set_interrupt_check(None);
        result
    }

    fn run_on_ggml(&mut self, graph: Graph, caller: &mut Caller) -> Result<c_int> {
        if caller.asks_to_stop() {
            return Ok(ABORTED);
        }
        let work: Vec<_> = graph.nodes().filter(Node::has_work).collect();
        // Repacking gives a matrix's pages back, so it comes before any are restored.
        let is_repacked = |node: &Node| Ok(node.is_product() && self.weights.repack(node.tensor)?);
        let are_repacked: Vec<bool> = work.iter().map(is_repacked).collect::<Result<_>>()?;
        for (node, &is_repacked) in work.iter().zip(&are_repacked) {
            for source in node
                .tensor
                .sources_from(is_repacked.into())
                .filter(|source| source.owner().is_leaf())
            {
                self.weights.restore(plugin().ggml.addresses(source))?;
            }
            self.regions.note_write(plugin().ggml.addresses(node.tensor));
            if let Some(tally) = self.tally.as_mut().filter(|_| !is_embedding(node)) {
                tally.count_declined(node.operator, 1);
            }
        }
        let nodes = work.iter().zip(are_repacked).map(|(node, is_repacked)| {
            (node.tensor, self.weights.repacked(node.tensor).filter(|_| is_repacked))
        });
        let cpu = caller.cpu.take().map_or_else(|| CpuBackend::new(&plugin().cpu), Ok)?;
        let cpu = caller.cpu.insert(cpu);
        cpu.configure(caller.threads, caller.abort);
        // SAFETY: ggml has given every operand memory of this process, and the weights among them
        // have just been restored or repacked.
        Ok(unsafe { cpu.compute(&nodes.collect::<Vec<_>>()) })
    }
}

fn is_disconnection(error: &Error) -> bool {
    let error = error.downcast_ref::<ork_client::Error>();
    error.is_some_and(|error| error.kind() == ErrorKind::Disconnected)
}

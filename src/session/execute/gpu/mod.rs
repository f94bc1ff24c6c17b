//! Runs consecutive steps of a graph in a GPU's own memory. Such a run of steps is an *offload*.
//!
//! `choice` finds a graph's offloads, and `recording` has the driver prepare each once. An offload
//! that is not ready, or fails, has changed nothing, so its steps then run one by one.

mod choice;
mod host_time;
mod recording;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ork_driver_api::{Decline, Mirrors, Recording};
use ork_graph::{Graph, Memory, RegionId, View};
use ork_planner::Step;
use ork_protocol::GraphId;
use ork_tensor::Backend;

use self::choice::{Choice, Offload};
use super::bindings::Fusion;
use super::indices::Indices;
use super::turns::{NO_MEMORY, NOT_READY};
use super::{Halt, Run};
use crate::processor::{Device, Processor};
use crate::router::COPY_PENDING;

/// How long an offload is left alone after it has been unsuited twice in a row.
const PAUSE: Duration = Duration::from_secs(1);
/// How long a graph keeps to less of the GPU's memory after it has been refused some.
const SHORTAGE: Duration = Duration::from_secs(60);

/// What came of an attempt to run an offload.
enum Outcome {
    Ran,
    /// Nothing has changed, so its steps can run one by one.
    Declined(Arc<Decline>),
}

/// What a session keeps between runs.
#[derive(Default)]
pub struct GpuSession {
    /// With the generation of the device that they belong to.
    mirrors: Option<(u64, Box<dyn Mirrors>)>,
    choices: HashMap<GraphId, Choice>,
    /// What the offloads that were not ready would have saved, since the last one was recorded.
    missed: Duration,
}

impl GpuSession {
    /// Notes that some bytes of a region may have changed.
    pub fn forget(&mut self, region: RegionId, bytes: Range<usize>) {
        if let Some((_, mirrors)) = self.mirrors.as_mut().filter(|_| !bytes.is_empty()) {
            mirrors.forget(Memory::Region(region), bytes);
        }
    }

    /// The same for all that some steps are about to write.
    pub fn forget_outputs(&mut self, graph: &Graph, steps: &[Step]) {
        let Some((_, mirrors)) = &mut self.mirrors else { return };
        let outputs = steps.iter().flat_map(Step::nodes).map(|node| graph.nodes[node].output);
        outputs.for_each(|output| mirrors.forget(output.memory, output.bytes()));
    }

    pub fn release(&mut self, graph: GraphId) {
        self.choices.remove(&graph);
    }
}

impl<'r, 'a: 'r> Run<'r, 'a> {
    /// Runs all the steps of a prepared graph.
    pub(super) fn with_offloads(
        &mut self,
        graph: GraphId,
        indices: &mut Indices,
    ) -> Result<(), Halt> {
        let (processor, count) =
            (self.service.processor(Backend::Vulkan), self.program.plan.steps.len());
        let is_current = |choice: &Choice| {
            choice.changes == processor.changes()
                && choice.shortage.is_none_or(|it| it.elapsed() < SHORTAGE)
        };
        let known = self.gpu.choices.remove(&graph).filter(is_current);
        let mut choice = known.unwrap_or_else(|| self.choose(processor, None, indices));
        choice.decline.iter().for_each(|why| processor.counters.lock().declined(why));
        let (mut next, mut room) = (0, None);
        let result = choice.offloads.iter_mut().try_for_each(|offload| {
            self.steps(next..offload.steps.start, indices)?;
            next = offload.steps.start;
            match self.try_offload(processor, offload, indices)? {
                Outcome::Ran => next = offload.steps.end,
                Outcome::Declined(why) if why.clause == NO_MEMORY => {
                    room = room.or(Some(offload.smaller_room()))
                }
                Outcome::Declined(_) => {}
            }
            Ok(())
        });
        if let Some(room) = room {
            drop(choice);
            choice = self.choose(processor, Some(room), indices);
        }
        self.gpu.choices.insert(graph, choice);
        result.and_then(|()| self.steps(next..count, indices))
    }

    fn try_offload(
        &mut self,
        processor: &'a Processor,
        offload: &mut Offload,
        indices: &Indices,
    ) -> Result<Outcome, Halt> {
        let paused = offload.unsuited.as_ref().filter(|(_, until)| Instant::now() < *until);
        let why = match (paused, processor.device()) {
            (_, Err(why)) => return Ok(Outcome::Declined(why)),
            (Some((why, _)), _) => Arc::clone(why),
            // Of rows that go to one place the last must win, and shaders keep no order.
            _ if offload.nodes.iter().any(|&node| indices.has_repeats(node)) => {
                Decline::new("repeated-ids", "a scatter writes a row twice").into()
            }
            (None, Ok(device)) => {
                let Outcome::Declined(why) =
                    self.record_and_replay((processor, &device), offload, indices)?
                else {
                    offload.unsuited = None;
                    return Ok(Outcome::Ran);
                };
                if [NOT_READY, COPY_PENDING].contains(&why.clause) {
                    offload.recording = None;
                } else {
                    let pause = if offload.unsuited.is_some() { PAUSE } else { Duration::ZERO };
                    offload.unsuited = Some((Arc::clone(&why), Instant::now() + pause));
                    processor.counters.lock().fallbacks += 1;
                }
                why
            }
        };
        processor.counters.lock().declined(&why);
        Ok(Outcome::Declined(why))
    }

    fn record_and_replay(
        &mut self,
        (processor, device): (&'a Processor, &Device),
        offload: &mut Offload,
        indices: &Indices,
    ) -> Result<Outcome, Halt> {
        self.turns.leave_cpu();
        let graphs = device.driver.graphs().expect("it was asked for estimates");
        let kept =
            self.gpu.mirrors.take().filter(|(generation, _)| *generation == device.generation);
        let mut mirrors = kept.map_or_else(|| graphs.mirrors(), |(_, mirrors)| mirrors);
        let mut attempt = || {
            if offload.recording.is_some() {
                match self.replay((processor, device), offload, &mut *mirrors, indices)? {
                    // Something that the recording uses has been dropped.
                    Outcome::Declined(why) if why.clause == NOT_READY => offload.recording = None,
                    outcome => return Ok(outcome),
                }
            }
            match self.record((processor, device), offload, &mut *mirrors)? {
                Ok(recording) => offload.recording = Some(recording),
                Err(why) => return Ok(Outcome::Declined(why)),
            }
            self.replay((processor, device), offload, &mut *mirrors, indices)
        };
        let result = attempt();
        self.gpu.mirrors = Some((device.generation, mirrors));
        result
    }

    fn replay(
        &mut self,
        (processor, device): (&'a Processor, &Device),
        offload: &Offload,
        mirrors: &mut dyn Mirrors,
        indices: &Indices,
    ) -> Result<Outcome, Halt> {
        let recording = offload.recording.as_ref().expect("it has been recorded");
        self.turns
            .begin_step(self.program.plan.commit.is_some_and(|it| offload.steps.contains(&it)))?;
        // Other graphs of the session give the same numbers to their temporaries.
        offload.shared_temporaries.iter().for_each(|&memory| mirrors.forget(memory, 0..usize::MAX));
        let (bindings, mut device_time) = (self.bindings, None);
        let outputs = offload.outputs.iter().filter_map(|view| bindings.mapping(view));
        let ran = self.on_device((processor, device.generation), outputs, |driver, host| {
            let bind = |view: &View| bindings.tensor(view, &Fusion::default());
            let graphs = driver.graphs().expect("it made the recording");
            // SAFETY: the views were checked, and are bound to memory that is borrowed for the run. A
            // temporary that several steps use lies in the arena.
            device_time =
                unsafe { graphs.replay(recording, indices.all(), &bind, mirrors, &host) }?;
            Ok(())
        });
        match ran {
            Ok(busy) => self.count_offload(
                processor,
                offload,
                recording,
                [busy, device_time.unwrap_or(busy)],
            )?,
            Err(unfinished) => {
                return Ok(Outcome::Declined(
                    unfinished.into_decline()?.unwrap_or_else(left_service),
                ));
            }
        }
        Ok(Outcome::Ran)
    }

    /// Nodes share the times by their estimates.
    fn count_offload(
        &mut self,
        processor: &Processor,
        offload: &Offload,
        recording: &Recording,
        times: [Duration; 2],
    ) -> Result<(), Halt> {
        let (now, mut counters, mut products) = (Instant::now(), processor.counters.lock(), 0);
        for recorded in &recording.nodes {
            let (node, cost) =
                (&self.program.graph.nodes[recorded.node], self.program.costs[recorded.node]);
            self.profile.count(cost.profile_row, times[0].as_secs_f64() * recorded.share);
            self.summary.fused += usize::from(recorded.is_fused);
            let Some(tactic) = recorded.tactic else { continue };
            let own_times = times.map(|time| time.mul_f64(recorded.share));
            counters.ran(tactic, node.output.layout.rows() as u64, cost.work, own_times);
            let work = self.work_of(processor.backend, false);
            work.arithmetic += cost.work as u64;
            *work.tactics.entry(tactic.into()).or_default() += 1;
            if let Some(product) = node.operator.product() {
                (work.products, products) = (work.products + 1, products + 1);
                self.handles
                    .weight(product.weight)?
                    .note_use(now, offload.saves.mul_f64(recorded.share));
            }
        }
        self.peer.count_products(products);
        self.summary.offloaded_steps += offload.steps.len();
        Ok(())
    }
}

fn left_service() -> Arc<Decline> {
    Decline::new(NOT_READY, "the device has left service").into()
}

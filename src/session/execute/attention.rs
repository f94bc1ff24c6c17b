//! Runs a node of attention: on the NPU if that is asked for or quicker, and otherwise on the CPU.

use std::iter;
use std::sync::Arc;
use std::time::Duration;

use ork_driver_api::{Attends, AttentionPlan, AttentionTask, Decline};
use ork_graph::{Attention, DataType};
use ork_tensor::Backend;

use super::bindings::Fusion;
use super::indices::Indices;
use super::{Halt, Run};
use crate::modelled;

impl<'r, 'a: 'r> Run<'r, 'a> {
    pub(super) fn attention(
        &mut self,
        node: usize,
        parameters: Attention,
        indices: &Indices,
    ) -> Result<(), Halt> {
        // Without an NPU there is no timeline either.
        if self.turns.timeline.is_some() {
            let task = self.bindings.with_operands(
                node,
                indices.of(node),
                &Fusion::default(),
                |inputs, output| {
                    // SAFETY: the node was checked, and its views are bound to memory that is borrowed
                    // for the run.
                    unsafe { AttentionTask::new(parameters, inputs, output) }
                },
            );
            let on_cpu = modelled::attention(&task, self.program.costs[node].work);
            if self.try_npu(node, &task, Duration::from_secs_f64(on_cpu.streamed_seconds()))? {
                return Ok(());
            }
            self.turns.timeline.as_ref().inspect(|timeline| timeline.stream(on_cpu));
        }
        self.single(node, indices)
    }

    /// Whether the NPU has run the task. If it declined or failed, its counters say why.
    fn try_npu(
        &mut self,
        node: usize,
        task: &AttentionTask,
        on_cpu: Duration,
    ) -> Result<bool, Halt> {
        let processor = self.service.processor(Backend::Npu);
        let is_allowed = task.parameters.backend.is_none_or(|named| named == processor.backend);
        let Some(device) = processor.device().ok().filter(|_| is_allowed) else { return Ok(false) };
        let Some(driver) = device.driver.attention() else { return Ok(false) };
        let plan = match choose(driver, task, on_cpu) {
            Ok(plan) => plan,
            Err(why) => {
                processor.counters.lock().declined(&Arc::new(why));
                return Ok(false);
            }
        };
        let mut device_time = Duration::ZERO;
        let ran = self.on_device((processor, device.generation), iter::empty(), |_, host| {
            driver.attend(task, &host).map(|time| device_time = time)
        });
        let busy = match ran {
            Ok(busy) => busy,
            Err(unfinished) => {
                let why = unfinished.into_decline()?;
                let mut counters = processor.counters.lock();
                counters.fallbacks += 1;
                why.inspect(|why| counters.declined(why));
                return Ok(false);
            }
        };
        let cost = self.program.costs[node];
        let rows = (task.tokens() * task.heads() * task.streams()) as u64;
        processor.counters.lock().ran(plan.tactic, rows, cost.work, [busy, device_time]);
        self.profile.count(cost.profile_row, busy.as_secs_f64());
        let work = self.work_of(processor.backend, device.simulated);
        work.arithmetic += cost.work as u64;
        *work.tactics.entry(plan.tactic.into()).or_default() += 1;
        Ok(true)
    }
}

/// The driver's plan, if it was named or is the better choice.
fn choose(
    driver: &dyn Attends,
    task: &AttentionTask,
    on_cpu: Duration,
) -> Result<AttentionPlan, Decline> {
    let plan = driver.plan_attention(task)?;
    // The CPU computes with such a cache in f32, and an unasked choice must not be less precise.
    let is_wide = |ty| matches!(ty, DataType::F32 | DataType::BF16);
    if task.parameters.backend.is_some() {
        Ok(plan)
    } else if is_wide(task.keys.ty()) || is_wide(task.values.ty()) {
        Err(Decline::new("attention-precision", "the NPU would round this cache to fp16"))
    } else if plan.cost >= on_cpu {
        let (tokens, cells) = (task.tokens(), task.cells());
        let detail = format!(
            "attention of {tokens} tokens to {cells} cells would take about {:.1?}",
            plan.cost
        );
        Err(Decline::new("slower", detail))
    } else {
        Ok(plan)
    }
}

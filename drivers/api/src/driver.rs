//! The trait that every device implements.

use std::time::Duration;

use ork_tensor::Backend;
use serde::{Deserialize, Serialize};

use crate::{
    Attends, Claim, Decline, DeviceCopy, Facts, Fault, Host, Plan, Residency, RunsBands,
    RunsGraphs, Shape, Task, WeightSource,
};

/// One device. Any method may be called from several threads at once.
pub trait Driver: Send + Sync {
    /// Which kind of device this is.
    fn backend(&self) -> Backend;

    /// What `status` shows. Never waits for a running job.
    fn describe(&self) -> Description;

    /// Whether the driver has kernels for this. The conformance suite runs all that is claimed.
    fn claims(&self, claim: Claim) -> bool;

    /// Chooses a tactic and estimates its cost. Quick, and never touches the device.
    fn plan(&self, shape: &Shape, residency: Residency) -> Result<Plan, Decline>;

    /// What `explain` shows of a plan: tiles, tasks, bytes moved.
    fn explain(&self, _shape: &Shape, _plan: &Plan) -> Facts {
        Facts::new()
    }

    /// Builds the copy that a plan's [`CopyNeed`](crate::CopyNeed) names.
    fn prepare(
        &self,
        weight: &dyn WeightSource,
        layout: u32,
        host: &Host,
    ) -> Result<DeviceCopy, Fault>;

    /// Runs tasks that do not depend on each other, none of them empty.
    ///
    /// Every element of every output is written, and nothing beside it. Tasks that share an input
    /// should convert it once. Long work is cut into slices with a [`Host::checkpoint`] between.
    ///
    /// No quota counts what a call allocates, so that must stay small whatever the shapes are.
    fn run(&self, tasks: &mut [Task], host: &Host) -> Result<(), Fault>;

    /// Its way to run products while the caller works, if it has one.
    fn bands(&self) -> Option<&dyn RunsBands> {
        None
    }

    /// Its attention, if it is an accelerator that has any.
    fn attention(&self) -> Option<&dyn Attends> {
        None
    }

    /// Its way to run whole graphs, if it has one.
    fn graphs(&self) -> Option<&dyn RunsGraphs> {
        None
    }

    /// Checks the device against known answers, and calibrates the costs that `plan` gives.
    ///
    /// It runs before the first task and after each fault, never while a task is running.
    /// `thorough` adds the slow steps and timings of `ork-client selftest`.
    fn self_test(&self, thorough: bool, host: &Host) -> SelfTest;

    /// Lets go of a dma-buf that no task will name again. See [`DmaBufRange`](crate::DmaBufRange).
    fn forget_dma_buf(&self, _id: u64) {}
}

/// A device, for people and for the router.
#[derive(Clone, Debug, Default)]
pub struct Description {
    /// One line that names the device.
    pub device: String,
    /// Its times come from a model of the hardware, and must be labelled so.
    pub simulated: bool,
    /// If set, why the device serves only requests that name it.
    pub only_by_name: Option<Decline>,
    /// The most that resident copies may take, where the device sets a limit of its own.
    pub copy_capacity: Option<usize>,
    /// Its memory is not the host's, so copies there do not count against the host's budget.
    pub has_own_memory: bool,
    /// The longest that the driver waits for the device before it gives up, if that can be configured.
    pub longest_wait: Option<Duration>,
    /// Versions, clocks and features.
    pub facts: Facts,
}

/// What a self-test found.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SelfTest {
    /// Why the device must not be used, if so. A failed step may only have disabled one mode.
    pub failure: Option<String>,
    /// The steps, in order.
    pub steps: Vec<SelfTestStep>,
    /// Timings and anything else worth reporting.
    pub facts: Facts,
}

/// One known-answer check.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SelfTestStep {
    /// What it checks.
    pub name: String,
    /// How it ended.
    pub outcome: StepOutcome,
    /// The reason for a failure or a skip.
    pub detail: String,
}

/// How a step of a self-test ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StepOutcome {
    /// Its answers were right.
    Passed,
    /// One was wrong, or did not come.
    Failed,
    /// It was not run.
    Skipped,
}

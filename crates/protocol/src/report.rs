//! What the daemon tells of its work. The command line prints these as JSON.

use std::borrow::Cow;
use std::collections::BTreeMap;

use ork_tensor::Backend;
use serde::{Deserialize, Serialize};
use strum::Display;

use crate::{Priority, is_default};

/// Named values for people to read. The names may change between releases.
pub type Facts = BTreeMap<String, String>;

/// Whether a backend can be given work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum BackendState {
    /// Its device is being opened and tested for the first time.
    Starting,
    /// It can be given work.
    Ready,
    /// It is running a self-test that a client asked for.
    Testing,
    /// It has failed, and returns when it passes a self-test.
    Quarantined,
    /// It has no device, or may not use it.
    Unavailable,
    /// A state from a later release.
    #[serde(other)]
    Other,
}

/// How a self-test, or one of its steps, ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum TestOutcome {
    /// Every answer was right.
    Passed,
    /// An answer was wrong, or did not come.
    Failed,
    /// The step was not run.
    Skipped,
    /// There was no device to test.
    Unavailable,
    /// An outcome from a later release.
    #[serde(other)]
    Other,
}

/// Gives each report the same derives, and room for more fields.
macro_rules! reports {
    ($($report:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[cfg_attr(not(feature = "daemon"), non_exhaustive)]
        $report
    )*};
}

reports! {
    /// How one operation ran.
    pub struct OpReport {
        /// Where it ran.
        pub backend: Backend,
        /// The tactic's name; `empty` if there was nothing to compute.
        pub tactic: Cow<'static, str>,
        /// Time on the device's own clock, if it has one.
        #[serde(default, skip_serializing_if = "is_default")]
        pub device_seconds: Option<f64>,
        /// The device is simulated, so no time of it is a measurement.
        #[serde(default, skip_serializing_if = "is_default")]
        pub simulated: bool,
        /// Why other backends or tactics did not run it, if that was asked for.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub declined: Vec<Declined>,
        /// The rows that would have missed the precision, by what computed them in the end.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub redone: Vec<Redone>,
    }

    /// Some rows of a result that were computed again, more precisely.
    pub struct Redone {
        /// Where.
        pub backend: Backend,
        /// The tactic's name.
        pub tactic: Cow<'static, str>,
        /// How many.
        pub rows: u64,
    }

    /// How a graph ran.
    #[derive(Default)]
    pub struct GraphReport {
        /// The client asked for the run to stop, and it did so before its commit point.
        #[serde(default, skip_serializing_if = "is_default")]
        pub stopped: bool,
        /// The groups of nodes that ran together.
        pub steps: usize,
        /// The nodes whose results went straight to the next, and were never stored whole.
        pub fused: usize,
        /// The steps that an accelerator ran in bands of tokens, fused with their neighbours.
        #[serde(default, skip_serializing_if = "is_default")]
        pub banded_steps: usize,
        /// The steps that a GPU ran in its own memory.
        #[serde(default, skip_serializing_if = "is_default")]
        pub offloaded_steps: usize,
        /// What each backend did, if it did anything.
        pub backends: Vec<BackendWork>,
        /// Present where the daemon has an NPU, real or simulated.
        #[serde(default, skip_serializing_if = "is_default")]
        pub modelled: Option<Modelled>,
    }

    /// A run's time on an RK3588, by a model. None of it is measured.
    #[derive(Copy, Default)]
    pub struct Modelled {
        /// The most rows in one of its products: in a language model, the tokens.
        pub tokens: usize,
        /// From start to end.
        pub seconds: f64,
        /// In which the NPU is busy.
        pub npu_seconds: f64,
        /// In which the CPU's big cores are.
        pub host_seconds: f64,
    }

    /// One backend's share of a graph.
    pub struct BackendWork {
        /// The backend.
        pub backend: Backend,
        /// Nodes with a weight.
        pub products: u64,
        /// Multiply-adds, in those and in attention. Masked cells count too.
        pub arithmetic: u64,
        /// The rows of its products that missed the precision, and were computed again.
        #[serde(default, skip_serializing_if = "is_default")]
        pub redone_rows: u64,
        /// How many products, or nodes of attention, each tactic ran.
        pub tactics: BTreeMap<Cow<'static, str>, u64>,
        /// The device is simulated.
        #[serde(default, skip_serializing_if = "is_default")]
        pub simulated: bool,
    }

    /// Why a backend, or its faster tactic, did not run something.
    pub struct Declined {
        /// The backend.
        pub backend: Backend,
        /// The condition that failed.
        pub clause: String,
        /// The values that failed it, and the cure if there is one.
        pub detail: String,
        /// The backend did the work all the same, and this is about one of its other tactics.
        #[serde(default, skip_serializing_if = "is_default")]
        pub ran_another_tactic: bool,
    }

    /// How a shape would run.
    pub struct Explanation {
        /// The plans that the router would try, first choice first.
        pub candidates: Vec<Candidate>,
        /// Why the other backends have none.
        pub declined: Vec<Declined>,
    }

    /// One backend's plan.
    pub struct Candidate {
        /// The backend.
        pub backend: Backend,
        /// The tactic's name.
        pub tactic: String,
        /// The estimated time.
        pub seconds: f64,
        /// The time as part of a graph that stays on the device, if it can run graphs.
        #[serde(default, skip_serializing_if = "is_default")]
        pub seconds_in_graph: Option<f64>,
        /// The estimate is for a simulated device.
        pub simulated: bool,
        /// The size of the device's own copy of the weight; 0 if the plan needs none.
        pub copy_bytes: usize,
        /// It runs only when a request names the backend.
        pub only_by_name: bool,
        /// Tiles, tasks and bytes moved.
        pub facts: Facts,
    }

    /// What the daemon is doing.
    pub struct Status {
        /// The daemon's release.
        pub version: String,
        /// The name of the board's profile.
        pub board: String,
        /// Time since it started.
        pub uptime_seconds: f64,
        /// CPU threads that compute.
        pub threads: usize,
        /// The NPU, Vulkan and the CPU, in that order.
        pub backends: Vec<BackendStatus>,
        /// Connected sessions.
        pub clients: Vec<ClientStatus>,
        /// Memory in use.
        pub memory: MemoryStatus,
        /// Requests that were refused.
        pub refusals: u64,
        /// Settings that are probably not what their author meant, each with its cure.
        #[serde(default)]
        pub warnings: Vec<String>,
        /// Nodes and time by operator, on all backends.
        #[serde(default)]
        pub operators: Vec<OperatorProfile>,
    }

    /// What one operator has run.
    pub struct OperatorProfile {
        /// The operator's name.
        pub operator: String,
        /// Nodes.
        pub calls: u64,
        /// Wall time. Nodes that ran together share it by their estimated costs.
        pub seconds: f64,
    }

    /// One backend's health and counters.
    pub struct BackendStatus {
        /// The backend.
        pub name: Backend,
        /// Whether it can be given work.
        pub state: BackendState,
        /// Why it is not ready, or why it runs only when named.
        pub reason: Option<String>,
        /// It is unavailable only until the owner runs its first self-test.
        #[serde(default)]
        pub awaits_selftest: bool,
        /// One line that names the device.
        pub device: String,
        /// The device is simulated, so no time of it is a measurement.
        pub simulated: bool,
        /// Operations that it ran.
        pub ops: u64,
        /// Multiplications and additions, in those and in attention.
        pub arithmetic: f64,
        /// Its part of all the backends' arithmetic, from 0 to 1.
        #[serde(default)]
        pub arithmetic_share: f64,
        /// Sessions that wait for their turn on it.
        pub queued: usize,
        /// Times that it failed.
        pub faults: u64,
        /// The cause of the latest failure.
        pub last_fault: Option<String>,
        /// Operations that it gave up, and another backend was asked to run.
        pub fallbacks: u64,
        /// Bytes in its own copies of weights.
        pub copy_bytes: usize,
        /// The most that those copies may take, if the device sets a limit of its own.
        #[serde(default)]
        pub copy_capacity_bytes: Option<usize>,
        /// Its memory is not the host's, so its copies do not count against the daemon's budget.
        #[serde(default)]
        pub has_own_memory: bool,
        /// Calls and time by tactic.
        pub tactics: Vec<TacticProfile>,
        /// Declines by clause.
        pub declines: Vec<DeclineCount>,
        /// Versions, clocks and features.
        pub facts: Facts,
    }

    /// What one tactic has run.
    #[derive(Default)]
    pub struct TacticProfile {
        /// The tactic's name.
        pub tactic: String,
        /// Operations.
        pub calls: u64,
        /// The rows of their results.
        #[serde(default)]
        pub rows: u64,
        /// Those of them that missed the precision, and were computed again by another tactic.
        #[serde(default)]
        pub redone_rows: u64,
        /// Their multiplications and additions.
        pub arithmetic: f64,
        /// Wall time. Operations that ran together share it by their estimated costs.
        pub seconds: f64,
        /// Time on the device's own clock; wall time if it has none.
        pub device_seconds: f64,
    }

    /// How often one clause has failed.
    #[derive(Default)]
    pub struct DeclineCount {
        /// The condition that failed.
        pub clause: String,
        /// How many operations it turned away.
        pub count: u64,
        /// The values of the latest.
        pub detail: String,
        /// The backend did the work all the same, and this is about one of its other tactics.
        #[serde(default, skip_serializing_if = "is_default")]
        pub ran_another_tactic: bool,
    }

    /// One session.
    pub struct ClientStatus {
        /// Counts sessions since the daemon started.
        pub session: u64,
        /// The name that it gave, as plain text.
        pub name: String,
        /// Its user.
        pub uid: u32,
        /// Its process; 0 if that is in another PID namespace.
        pub pid: i32,
        /// It is another user's, so its name is empty, its user is 65534 and its process is 0.
        #[serde(default)]
        pub anonymous: bool,
        /// Its priority.
        pub priority: Priority,
        /// Operations run for it.
        pub ops: u64,
        /// Time that it has had on devices.
        pub busy_seconds: f64,
        /// Bytes in its weights, shared or not.
        pub weight_bytes: usize,
        /// Bytes in its regions.
        pub region_bytes: usize,
    }

    /// The daemon's memory.
    pub struct MemoryStatus {
        /// The most that weights, reservations and copies may take.
        pub budget_bytes: usize,
        /// What they take now.
        pub used_bytes: usize,
        /// Distinct weights.
        pub weights: usize,
        /// Bytes in their master copies.
        pub weight_bytes: usize,
        /// Those of them that no session holds.
        pub idle_bytes: usize,
        /// Bytes in all sessions' regions.
        pub region_bytes: usize,
        /// Bytes in the daemon's copies of long lists of ids.
        #[serde(default)]
        pub id_bytes: usize,
    }

    /// What one backend's self-test found.
    pub struct SelfTestReport {
        /// The backend.
        pub backend: Backend,
        /// Passed, failed or unavailable.
        pub outcome: TestOutcome,
        /// Why it did not pass.
        pub reason: Option<String>,
        /// One line that names the device.
        pub device: String,
        /// The device is simulated, so no time of it is a measurement.
        pub simulated: bool,
        /// The checks, in order.
        pub steps: Vec<SelfTestStep>,
        /// Versions, clocks and timings.
        pub facts: Facts,
    }

    /// One known-answer check.
    pub struct SelfTestStep {
        /// What it checks.
        pub name: String,
        /// Passed, failed or skipped.
        pub outcome: TestOutcome,
        /// The reason for a failure or a skip.
        pub detail: String,
    }
}

//! The interface between the daemon and its drivers.
//!
//! The router asks every [`Driver`] to [`plan`](Driver::plan) a [`Shape`], has the winner
//! [`prepare`](Driver::prepare) its copy of the weight if it needs one, and then lets it
//! [`run`](Driver::run) the [`Task`]s.

mod attention;
mod bands;
mod driver;
mod fault;
mod graphs;
mod host;
mod matrix;
mod pacer;
mod plan;
mod rounding;
mod shared;
mod task;
mod tensor;
mod weight;

pub use attention::{Attends, AttentionPlan, AttentionTask, Cache};
pub use bands::{Band, RunsBands};
pub use driver::{Description, Driver, SelfTest, SelfTestStep, StepOutcome};
pub use fault::Fault;
pub use graphs::{CheckedGraph, Mirrors, RecordedNode, Recording, RunsGraphs, Supplies};
pub use host::{Cancelled, Host, Inline, Workers};
pub use matrix::{DmaBufRange, Input, Layout, Output};
pub use pacer::Pacer;
pub use plan::{Claim, CopyNeed, Decline, Facts, Plan, Residency, Shape};
pub use rounding::{Rounding, StagingError, Variance};
pub use shared::{SharedSlice, SharedSliceMut};
pub use task::{MAX_CALL_ROWS, Op, Routes, Task};
pub use tensor::{BadIndex, Tensor};
pub use weight::{DeviceCopy, PlainWeight, WeightSource};

//! Multiply matrices through the Ork daemon.
//!
//! Load a weight once, then multiply by it as often as you like:
//!
//! ```
//! use ork_client::{Client, WeightSpec, WeightType};
//!
//! # let daemon = ork_daemon::Daemon::private(Default::default())?;
//! # let socket = daemon.socket();
//! let client = Client::options().socket(socket).connect()?; // or just `Client::connect()`
//! let spec = WeightSpec::new(WeightType::F32, 2, 3)?; // two rows of three
//! let weight = client.load(spec, &[1.0f32, 0.0, 0.0, 1.0, 1.0, 1.0])?;
//!
//! assert_eq!(weight.matmul(&[2.0f32, 3.0, 4.0])?, [2.0, 9.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`Weight::matmul`] copies its operands. To avoid that, or to run many operations in one round
//! trip, keep them in a [`Region`] and call [`Client::run`]. To run a whole model with one call,
//! describe it as a [`graph`].
//!
//! Every call blocks. Handles release what they name when dropped, and may be shared between
//! threads; one client's calls then take turns. A forked child connects for itself: the handles that
//! it inherits can only be dropped. [`set_interrupt_check`] lets a thread stop waiting.

mod client;
mod connect;
mod connection;
mod copied;
mod error;
mod fork;
pub mod graph;
mod interrupt;
mod memory;
mod op;
mod options;
mod region;
mod session;
mod staging;
mod weight;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use client::Client;
pub use connect::ConnectOptions;
pub use copied::{Inputs, Matrix, Product};
pub use error::{Error, Result};
pub use graph::{Control, PreparedGraph};
pub use half::{bf16, f16};
pub use interrupt::set_interrupt_check;
pub use op::Op;
pub use options::Options;
pub use ork_protocol::{
    BackendState, BackendStatus, BackendWork, Candidate, ClientStatus, DeclineCount, Declined,
    ErrorKind, Explanation, Facts, GraphReport, MAX_BATCH_OPS, MemoryStatus, Modelled, OpReport,
    OperatorProfile, Priority, Redone, SelfTestReport, SelfTestStep, Status, TacticProfile,
    TestOutcome,
};
pub use ork_tensor::{Backend, Element, ElementType, Precision, SpecError, WeightSpec, WeightType};
pub use region::{Operand, Region};
pub use weight::{Upload, Weight};

/// No lock is held while a caller's code runs, so a panic leaves nothing half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

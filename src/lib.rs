//! The Ork daemon. Programs that want matrices multiplied use the `ork-client` library instead.
//!
//! A request's way: `session` checks it and plans it as a graph. For each step, `router` finds the
//! cheapest `processor`, `scheduler` decides whose turn it is there, and its driver runs the step on
//! weights from the `store`. A `supervisor` opens and tests each processor's device.

mod allocator;
mod board;
mod config;
mod daemon;
mod devices;
mod mapping;
mod memory;
mod modelled;
mod peer;
mod processor;
mod profile;
mod quota;
mod router;
mod scheduler;
mod server;
mod service;
mod session;
mod simulation;
mod start_error;
mod status;
mod store;
mod supervisor;

pub use board::Board;
pub use config::{Config, ConfigError, CpuConfig, Limits, LogLevel, UserLimits};
pub use daemon::Daemon;
pub use devices::Devices;
pub use start_error::StartError;

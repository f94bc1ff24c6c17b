//! The Ork daemon. Programs that want matrices multiplied use the `ork-client` library instead.
//!
//! A request's way: `session` checks it and plans it as a graph. For each step, `router` finds the
//! cheapest device, `scheduler` decides whose turn it is, and a `backend`'s driver runs it on weights
//! from the `store`.

mod allocator;
mod backend;
mod board;
mod config;
mod daemon;
mod devices;
mod memory;
mod modelled;
mod profile;
mod quota;
mod router;
mod scheduler;
mod server;
mod service;
mod session;
mod status;
mod store;

pub use board::Board;
pub use config::{Config, ConfigError, CpuConfig, Limits, LogLevel, UserLimits};
pub use daemon::{Daemon, StartError};
pub use devices::Devices;

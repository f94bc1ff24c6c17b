//! The driver for the RK3588's NPU, on the vendor kernel (`rknpu`) and on mainline (`rocket`).
//!
//! A product goes down three layers. `plan` cuts it into jobs and tasks without touching a device,
//! [`program`] turns each task into register writes and checks them, and `kernel` makes the system
//! calls. `run` drives the three, with the [`host`] kernels before and after each job. `self_test` is
//! the self-test that decides which modes a board may use. `band` and `attention` make jobs of their
//! own, and hand them to the same launcher.

mod attention;
mod band;
mod checksum;
mod config;
mod driver;
pub mod host;
mod kernel;
mod memory;
mod plan;
pub mod program;
mod run;
mod self_test;
mod weight;

pub use checksum::Checksum;
pub use config::{FullK, NpuConfig};
pub use driver::{Npu, awaits_selftest, is_untested};
pub use kernel::{KernelDriver, Location, locate};

//! The RK3588's NPU, from its registers and memory alone.

mod cube;
mod job;
mod multiply;
mod program;
mod task;
#[cfg(target_arch = "x86_64")]
mod vnni;

pub(crate) use job::{Chain, Outcome};

//! NPU memory: long-lived slabs for weights, and reused buffers for each job's operands.
//!
//! The vendor driver's address space is shared by every program on the board, and fragments for
//! good under buffers that come and go. So buffers are few, kept, and never larger than 64 MiB.

mod pool;
mod scratch;

use std::io;

use ork_driver_api::Fault;
pub use pool::{Lease, Pool};
pub use scratch::{Role, Scratch};

fn no_memory(bytes: usize, error: &io::Error) -> Fault {
    Fault::Memory(format!("cannot allocate {bytes} bytes on the NPU: {error}"))
}

//! The system calls with which Ork reaches devices and dma-bufs.
//!
//! The NPU's driver must be tested without a board, and unchanged. So it makes every call through
//! [`Syscalls`], which both [`Linux`] and the simulated board provide.

pub mod dma_buf;
mod linux;
mod syscalls;

pub use linux::Linux;
pub use syscalls::Syscalls;

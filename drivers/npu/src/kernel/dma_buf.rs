//! Cache syncs for dma-bufs that the NPU uses in place, and one to test that with.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;

use ork_driver_api::Kernel;

use super::abi::{DmaBufSync, HeapAllocation};
use super::descriptor::{Descriptor, Mapping, call};

pub const HEAP: &str = "/dev/dma_heap/system";

const START_READ: u64 = 1;
const END_WRITE: u64 = 6;

/// Makes all CPU writes visible to the NPU. It does nothing until the dma-buf has been imported.
pub fn flush_dma_buf(kernel: &dyn Kernel, dma_buf: BorrowedFd) -> io::Result<()> {
    call(kernel, dma_buf.as_raw_fd(), DmaBufSync { flags: END_WRITE }).map(drop)
}

/// Makes a finished job's writes visible to the CPU.
pub fn invalidate_dma_buf(kernel: &dyn Kernel, dma_buf: BorrowedFd) -> io::Result<()> {
    call(kernel, dma_buf.as_raw_fd(), DmaBufSync { flags: START_READ }).map(drop)
}

/// A mapped dma-buf from the system heap.
pub struct HeapBuffer {
    pub memory: Mapping,
    descriptor: Descriptor,
}

impl HeapBuffer {
    pub fn new(kernel: &Arc<dyn Kernel>, len: usize) -> io::Result<Self> {
        let fd_flags = libc::O_RDWR | libc::O_CLOEXEC;
        let wanted = HeapAllocation { len: len as u64, fd_flags, ..Default::default() };
        let fd = Descriptor::open(kernel, Path::new(HEAP))?.call(wanted)?.fd;
        // SAFETY: the kernel has just made this descriptor for us.
        let descriptor = unsafe { Descriptor::own(kernel, fd) };
        Ok(Self { memory: descriptor.map(0, len)?, descriptor })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it stays open as long as `self`.
        unsafe { BorrowedFd::borrow_raw(self.descriptor.fd()) }
    }
}

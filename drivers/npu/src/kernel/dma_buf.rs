//! A dma-buf of the driver's own, with which the self-test tries working in place.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use ork_linux::{Syscalls, dma_buf};

use super::descriptor::{Descriptor, Mapping};

/// A mapped dma-buf from the system heap.
pub struct HeapBuffer {
    pub memory: Mapping,
    descriptor: Descriptor,
}

impl HeapBuffer {
    pub fn new(kernel: &Arc<dyn Syscalls>, len: usize) -> io::Result<Self> {
        let fd = dma_buf::allocate(&**kernel, len)?;
        // SAFETY: the kernel has just made this descriptor for us.
        let descriptor = unsafe { Descriptor::own(kernel, fd) };
        Ok(Self { memory: descriptor.map(0, len)?, descriptor })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it stays open as long as `self`.
        unsafe { BorrowedFd::borrow_raw(self.descriptor.fd()) }
    }
}

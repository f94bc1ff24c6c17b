//! Owning types for descriptors and mappings.

use std::ops::Range;
use std::os::fd::RawFd;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Instant;
use std::{io, slice};

use ork_linux::Syscalls;
use parking_lot::Mutex;

use super::abi::{Plain, Request};

/// Makes a request, again if a signal interrupts it, and returns the argument as the kernel left it.
///
/// # Safety
/// Every pointer in the argument is valid for what the request does with it.
pub unsafe fn request<R: Request>(kernel: &dyn Syscalls, fd: RawFd, argument: R) -> io::Result<R> {
    loop {
        // The kernel overwrites the argument even when it fails.
        let mut reply = argument;
        // SAFETY: `R` has the request's size, and the caller vouches for its pointers.
        match unsafe { kernel.ioctl(fd, R::NUMBER, bytemuck::bytes_of_mut(&mut reply)) } {
            Ok(_) => return Ok(reply),
            Err(error) => match error.raw_os_error() {
                Some(libc::EINTR | libc::EAGAIN) if R::RESTARTABLE => {}
                _ => return Err(error),
            },
        }
    }
}

/// An open device node or dma-buf.
pub struct Descriptor {
    kernel: Arc<dyn Syscalls>,
    fd: RawFd,
    last_request: Mutex<Instant>,
}

impl Descriptor {
    pub fn open(kernel: &Arc<dyn Syscalls>, path: &Path) -> io::Result<Self> {
        let fd = kernel.open(path)?;
        // SAFETY: it has just been opened.
        Ok(unsafe { Self::own(kernel, fd) })
    }

    /// # Safety
    /// Nothing else owns `fd`.
    pub unsafe fn own(kernel: &Arc<dyn Syscalls>, fd: RawFd) -> Self {
        Self { kernel: kernel.clone(), fd, last_request: Mutex::new(Instant::now()) }
    }

    pub fn kernel(&self) -> &dyn Syscalls {
        self.kernel.as_ref()
    }

    pub fn fd(&self) -> RawFd {
        self.fd
    }

    /// When the last request ended.
    pub fn last_request(&self) -> Instant {
        *self.last_request.lock()
    }

    pub fn call<R: Plain>(&self, argument: R) -> io::Result<R> {
        // SAFETY: there is no pointer to vouch for.
        unsafe { self.request(argument) }
    }

    /// # Safety
    /// As [`request`].
    pub unsafe fn request<R: Request>(&self, argument: R) -> io::Result<R> {
        // SAFETY: the caller vouches for the argument.
        let reply = unsafe { request(self.kernel(), self.fd, argument) };
        *self.last_request.lock() = Instant::now();
        reply
    }

    pub fn map(&self, offset: u64, len: usize) -> io::Result<Mapping> {
        let start = self.kernel.map(self.fd, offset, len)?;
        Ok(Mapping { kernel: self.kernel.clone(), start, len })
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: this value owns the descriptor.
        unsafe { self.kernel.close(self.fd) };
    }
}

/// Memory that the CPU shares with the NPU. Its users agree among themselves who has which bytes.
pub struct Mapping {
    kernel: Arc<dyn Syscalls>,
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it is plain memory, and the accessors leave exclusion to their callers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// # Safety
    /// Nothing writes to the range while the slice lives.
    #[inline]
    pub unsafe fn bytes(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: `at` checks the range, and the caller rules out writers.
        unsafe { slice::from_raw_parts(self.at(&range), range.len()) }
    }

    /// # Safety
    /// Nothing else uses the range while the slice lives.
    #[inline]
    #[allow(clippy::mut_from_ref, reason = "the caller vouches for exclusive use")]
    pub unsafe fn bytes_mut(&self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: `at` checks the range, and the caller rules out other users.
        unsafe { slice::from_raw_parts_mut(self.at(&range), range.len()) }
    }

    #[inline]
    fn at(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.len);
        self.start.as_ptr().wrapping_add(range.start)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this value owns the mapping, and no slice of it outlives the value.
        unsafe { self.kernel.unmap(self.start, self.len) };
    }
}

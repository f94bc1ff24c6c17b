//! What a simulated board must provide to take the kernel's place.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

/// Linux, or a stand-in for it. Errors carry the kernel's errno.
pub trait Syscalls: Send + Sync {
    /// Whether this is a stand-in, whose job times are modelled.
    fn is_simulated(&self) -> bool;

    /// How many times longer than a board it may take over a job.
    fn slowdown(&self) -> f64 {
        1.0
    }

    /// Whether a descriptor is a dma-buf's.
    fn is_dma_buf(&self, fd: BorrowedFd) -> bool;

    /// The paths of a sysfs directory's entries.
    fn read_dir(&self, path: &Path) -> io::Result<Vec<PathBuf>>;

    /// Where a sysfs link points.
    fn read_link(&self, path: &Path) -> io::Result<PathBuf>;

    /// A sysfs file's contents.
    fn read(&self, path: &Path) -> io::Result<Vec<u8>>;

    /// Opens a device node with `O_RDWR | O_CLOEXEC`.
    fn open(&self, path: &Path) -> io::Result<RawFd>;

    /// Closes a descriptor.
    ///
    /// # Safety
    /// The caller owns `fd`, which came from [`Syscalls::open`] or from an ioctl.
    unsafe fn close(&self, fd: RawFd);

    /// Makes a request whose argument is the given bytes.
    ///
    /// # Safety
    /// `argument` has the size that `request` encodes, and every pointer in it is valid for what
    /// the request does with it.
    unsafe fn ioctl(&self, fd: RawFd, request: u32, argument: &mut [u8]) -> io::Result<i32>;

    /// Maps `len` bytes for reading and writing, shared.
    fn map(&self, fd: RawFd, offset: u64, len: usize) -> io::Result<NonNull<u8>>;

    /// Removes a mapping.
    ///
    /// # Safety
    /// The range is one that [`Syscalls::map`] returned, and nothing uses it again.
    unsafe fn unmap(&self, start: NonNull<u8>, len: usize);
}

//! The real system calls.

use std::fs::{self, OpenOptions};
use std::io;
use std::os::fd::{IntoRawFd, RawFd};
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};

use nix::errno::Errno;
use ork_driver_api::Kernel;

/// The running kernel.
#[derive(Clone, Copy, Debug)]
pub struct Linux;

impl Kernel for Linux {
    fn is_simulated(&self) -> bool {
        false
    }

    fn read_dir(&self, path: &Path) -> io::Result<Vec<PathBuf>> {
        fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect()
    }

    fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        fs::read_link(path)
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        fs::read(path)
    }

    fn open(&self, path: &Path) -> io::Result<RawFd> {
        Ok(OpenOptions::new().read(true).write(true).open(path)?.into_raw_fd())
    }

    unsafe fn close(&self, fd: RawFd) {
        // SAFETY: the caller owns the descriptor.
        unsafe { libc::close(fd) };
    }

    unsafe fn ioctl(&self, fd: RawFd, request: u32, argument: &mut [u8]) -> io::Result<i32> {
        // SAFETY: the caller vouches for the argument.
        Ok(Errno::result(unsafe { libc::ioctl(fd, request.into(), argument.as_mut_ptr()) })?)
    }

    fn map(&self, fd: RawFd, offset: u64, len: usize) -> io::Result<NonNull<u8>> {
        let offset = offset.try_into().map_err(|_| Errno::EOVERFLOW)?;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so no existing mapping changes.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), len, access, libc::MAP_SHARED, fd, offset) };
        Ok(NonNull::new(Errno::result(start)?.cast()).ok_or(Errno::EFAULT)?)
    }

    unsafe fn unmap(&self, start: NonNull<u8>, len: usize) {
        // SAFETY: the caller vouches that the range is an unused mapping.
        unsafe { libc::munmap(start.as_ptr().cast(), len) };
    }
}

//! The real system calls.

use std::fs::{self, OpenOptions};
use std::io;
use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::Syscalls;

const DMA_BUF_MAGIC: rustix::fs::FsWord = 0x444d_4142;

/// The running kernel.
#[derive(Clone, Copy, Debug)]
pub struct Linux;

impl Syscalls for Linux {
    fn is_simulated(&self) -> bool {
        false
    }

    fn is_dma_buf(&self, fd: BorrowedFd) -> bool {
        rustix::fs::fstatfs(fd).is_ok_and(|system| system.f_type == DMA_BUF_MAGIC)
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
        unsafe { rustix::io::close(fd) };
    }

    unsafe fn ioctl(&self, fd: RawFd, request: u32, argument: &mut [u8]) -> io::Result<i32> {
        // SAFETY: the caller vouches for the argument.
        match unsafe { libc::ioctl(fd, request.into(), argument.as_mut_ptr()) } {
            -1 => Err(io::Error::last_os_error()),
            result => Ok(result),
        }
    }

    fn map(&self, fd: RawFd, offset: u64, len: usize) -> io::Result<NonNull<u8>> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no existing mapping changes. It also checks `fd`.
        let start = unsafe {
            mm::mmap(
                ptr::null_mut(),
                len,
                access,
                MapFlags::SHARED,
                BorrowedFd::borrow_raw(fd),
                offset,
            )
        }?;
        Ok(NonNull::new(start.cast()).expect("a mapping is never at address 0"))
    }

    unsafe fn unmap(&self, start: NonNull<u8>, len: usize) {
        // SAFETY: the caller vouches that the range is an unused mapping.
        let _ = unsafe { mm::munmap(start.as_ptr().cast(), len) };
    }
}

//! Buffers that the CPU shares with devices.
//!
//! The RK3588's devices do not see the CPU's caches. So each spell of access by the CPU lies between two
//! calls of [`sync`], and each of those covers the whole buffer.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::path::Path;

use bytemuck::{Pod, Zeroable, bytes_of_mut};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::ioctl::{Opcode, opcode};

use crate::Syscalls;

/// The heap of ordinary, cached pages. Many users may not open it.
pub const HEAP: &str = "/dev/dma_heap/system";
/// `DMA_BUF_IOCTL_SYNC`.
pub const SYNC_REQUEST: Opcode = opcode::write::<u64>(b'b', 0);
/// `DMA_HEAP_IOCTL_ALLOC`.
const ALLOCATE_REQUEST: Opcode = opcode::read_write::<Allocation>(b'H', 0);

/// One end of a spell of access by the CPU. The values are the kernel's flags.
#[derive(Clone, Copy, Debug)]
#[repr(u64)]
pub enum Sync {
    /// Drops the cache lines that a device has made stale.
    BeforeReading = 1,
    /// The same, if the CPU may also write.
    BeforeReadingOrWriting = 3,
    /// Writes the CPU's changes back. It does nothing until a device has imported the buffer.
    AfterWriting = 6,
    /// The same, if the CPU may also have read.
    AfterReadingOrWriting = 7,
}

/// `dma_heap_allocation_data`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Allocation {
    len: u64,
    fd: RawFd,
    fd_flags: u32,
    heap_flags: u64,
}

/// Brings a whole dma-buf's memory and the CPU's caches into step.
pub fn sync(syscalls: &dyn Syscalls, dma_buf: BorrowedFd, sync: Sync) -> io::Result<()> {
    // SAFETY: the request reads one u64 of flags, and only dma-bufs know its number.
    unsafe { request(syscalls, dma_buf.as_raw_fd(), SYNC_REQUEST, sync as u64) }.map(drop)
}

/// A new dma-buf from [`HEAP`]. The caller owns the descriptor.
pub fn allocate(syscalls: &dyn Syscalls, len: usize) -> io::Result<RawFd> {
    let fd_flags = (OFlags::RDWR | OFlags::CLOEXEC).bits();
    let wanted = Allocation { len: len as u64, fd: 0, fd_flags, heap_flags: 0 };
    let heap = syscalls.open(Path::new(HEAP))?;
    // SAFETY: the structure is the kernel's own, and this function owns the heap's descriptor.
    unsafe {
        let reply = request(syscalls, heap, ALLOCATE_REQUEST, wanted);
        syscalls.close(heap);
        Ok(reply?.fd)
    }
}

/// Makes a request, again if a signal interrupts it, and returns the argument as the kernel left it.
///
/// # Safety
/// As [`Syscalls::ioctl`].
unsafe fn request<T: Pod>(
    syscalls: &dyn Syscalls,
    fd: RawFd,
    number: Opcode,
    argument: T,
) -> io::Result<T> {
    loop {
        let mut reply = argument;
        // SAFETY: passed on to the caller.
        match unsafe { syscalls.ioctl(fd, number, bytes_of_mut(&mut reply)) } {
            Err(error)
                if matches!(Errno::from_io_error(&error), Some(Errno::INTR | Errno::AGAIN)) => {}
            result => return result.map(|_| reply),
        }
    }
}

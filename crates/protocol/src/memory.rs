//! Memory that a client and the daemon both map: a sealed memfd or a dma-buf.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::NonNull;

use memmap2::{MmapOptions, MmapRaw};
use ork_linux::{Linux, Syscalls, dma_buf};
use rustix::fs::{self, MemfdFlags, SealFlags, SeekFrom};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap};

const TMPFS_MAGIC: fs::FsWord = 0x0102_1994;

/// The device and inode, which all descriptors of the same memory share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MemoryId(u64, u64);

/// A mapping that its other owners cannot shrink, so touching it never raises `SIGBUS`.
#[derive(Debug)]
pub struct SharedMemory {
    mapping: MmapRaw,
    is_dma_buf: bool,
    id: MemoryId,
}

/// A sealed memfd or a dma-buf that is not mapped yet, and so has taken no address space.
#[derive(Debug)]
pub struct Shareable<'a> {
    fd: BorrowedFd<'a>,
    size: usize,
    is_dma_buf: bool,
    /// The bytes that have no page yet, and take one when they are first touched.
    pub sparse_bytes: usize,
    /// Which memory it is.
    pub id: MemoryId,
}

/// Why a descriptor cannot be shared memory.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum MemoryError {
    #[error("the descriptor is neither a dma-buf nor a memfd of ordinary pages")]
    WrongKind,
    #[error("the memory is not sealed against shrinking: use a memfd and add F_SEAL_SHRINK")]
    Unsealed,
    #[error("shared memory must hold at least one byte")]
    Empty,
    #[error("a mailbox is a memfd of {expected} bytes, not {0}", expected = crate::mailbox::BYTES)]
    NotAMailbox(usize),
    #[error("cannot map shared memory for reading and writing: {0}")]
    Io(#[from] io::Error),
}

impl From<Errno> for MemoryError {
    fn from(errno: Errno) -> Self {
        Self::Io(errno.into())
    }
}

impl<'a> Shareable<'a> {
    /// Asks the kernel what a descriptor is. The sender's word is never taken.
    pub fn inspect(fd: BorrowedFd<'a>) -> Result<Self, MemoryError> {
        let is_dma_buf = match fs::fstatfs(fd)?.f_type {
            _ if Linux.is_dma_buf(fd) => true,
            TMPFS_MAGIC
                if fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) =>
            {
                false
            }
            TMPFS_MAGIC => return Err(MemoryError::Unsealed),
            _ => return Err(MemoryError::WrongKind),
        };
        let size = usize::try_from(fs::seek(fd, SeekFrom::End(0))?).map_err(io::Error::other)?;
        if size == 0 {
            return Err(MemoryError::Empty);
        }
        let stat = fs::fstat(fd)?;
        let backed = usize::try_from(stat.st_blocks).unwrap_or(0).saturating_mul(512);
        let sparse_bytes = if is_dma_buf { 0 } else { size.saturating_sub(backed) };
        Ok(Self { fd, size, is_dma_buf, sparse_bytes, id: MemoryId(stat.st_dev, stat.st_ino) })
    }

    /// The size in bytes, which can only grow.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Maps as much as there was when it was inspected.
    pub fn map(&self) -> Result<SharedMemory, MemoryError> {
        let mapping = MmapOptions::new().len(self.size).map_raw(&self.fd)?;
        Ok(SharedMemory { mapping, is_dma_buf: self.is_dma_buf, id: self.id })
    }
}

impl SharedMemory {
    /// A new memfd of zeros, sealed at its size.
    pub fn new_memfd(bytes: usize) -> io::Result<OwnedFd> {
        let fd = fs::memfd_create("ork", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&fd, bytes as u64)?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW)?;
        Ok(fd)
    }

    /// A new dma-buf from the system heap, which many users may not open.
    pub fn new_dma_buf(bytes: usize) -> io::Result<OwnedFd> {
        // SAFETY: the descriptor is new, and nothing else owns it.
        dma_buf::allocate(&Linux, bytes).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
    }

    /// Maps all of a sealed memfd or a dma-buf.
    pub fn map(fd: impl AsFd) -> Result<Self, MemoryError> {
        Shareable::inspect(fd.as_fd())?.map()
    }

    /// Maps a sealed memfd of the same size in this memory's place, so that pointers stay valid.
    pub fn replace_with(&mut self, fd: BorrowedFd) -> Result<(), MemoryError> {
        let Shareable { size, is_dma_buf, id, .. } = Shareable::inspect(fd)?;
        assert_eq!(size, self.size());
        let (start, access) = (self.start().as_ptr().cast(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the range is exactly this value's own mapping.
        unsafe { mmap(start, size, access, MapFlags::SHARED | MapFlags::FIXED, fd, 0) }?;
        (self.is_dma_buf, self.id) = (is_dma_buf, id);
        Ok(())
    }

    /// The first byte, which is page-aligned.
    pub fn start(&self) -> NonNull<u8> {
        NonNull::new(self.mapping.as_mut_ptr()).expect("a mapping is never at address 0")
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.mapping.len()
    }

    /// Which memory it is.
    pub fn id(&self) -> MemoryId {
        self.id
    }

    /// Whether devices can use it in place.
    pub fn is_dma_buf(&self) -> bool {
        self.is_dma_buf
    }
}

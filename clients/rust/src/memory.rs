//! This process's one mapping of some shared memory.

use std::fs::File;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ork_protocol::{ErrorKind, Shareable, SharedMemory};

use crate::fork::{self, Process};
use crate::{Error, Result};

/// No two of these in a process map the same memory, so `&mut self` is exclusive access to it.
#[derive(Debug)]
pub(crate) struct Memory {
    fd: OwnedFd,
    /// Dropped by hand, under the lock of the list of mappings.
    mapping: ManuallyDrop<SharedMemory>,
    shared_in: Process,
    /// The last process in which no other's writes showed through.
    isolated_in: Process,
}

impl Memory {
    /// A new memfd of zeros.
    pub fn new(bytes: usize) -> Result<Self> {
        Self::map(SharedMemory::new_memfd(bytes).map_err(Error::memory)?)
    }

    pub fn map(fd: OwnedFd) -> Result<Self> {
        let shareable = Shareable::inspect(fd.as_fd()).map_err(Error::memory)?;
        let mut listed = fork::inheritable();
        if listed.mappings.contains_key(&shareable.id) {
            let cause = "this memory already is a region of this process: use that one, or hand it \
                         to another session with `Region::move_to`";
            return Err(Error::new(ErrorKind::Invalid, cause));
        }
        let mapping = ManuallyDrop::new(shareable.map().map_err(Error::memory)?);
        listed.add_mapping(&mapping, Some(fd.as_fd()));
        Ok(Self { fd, mapping, shared_in: Process::current(), isolated_in: Process::current() })
    }

    /// Whether this process is a forked child, whose copy the descriptor does not describe.
    pub fn is_inherited(&self) -> bool {
        !self.shared_in.is_current()
    }

    /// Moves the contents to a new memfd at the same address, out of reach of whoever has the old.
    pub fn renew(&mut self) -> Result<()> {
        let mut file = File::from(SharedMemory::new_memfd(self.size()).map_err(Error::memory)?);
        file.write_all(self.bytes()).map_err(Error::memory)?;
        let (mut listed, old) = (fork::inheritable(), self.mapping.id());
        self.mapping.replace_with(file.as_fd()).map_err(Error::memory)?;
        (self.fd, self.shared_in) = (file.into(), Process::current());
        listed.mappings.remove(&old);
        listed.add_mapping(&self.mapping, Some(self.fd.as_fd()));
        Ok(())
    }

    pub fn size(&self) -> usize {
        self.mapping.size()
    }

    pub fn is_dma_buf(&self) -> bool {
        self.mapping.is_dma_buf()
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.start().as_ptr()
    }

    /// The contents. The owner sees to it that no request which names them is under way.
    pub fn bytes(&mut self) -> &mut [u8] {
        if !self.isolated_in.is_current() {
            self.copy_every_page();
        }
        // SAFETY: the mapping lives as long as `self`, and is the only one in this process.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.size()) }
    }

    /// A forked child sees its parent's later writes in each page that it has not written itself.
    fn copy_every_page(&mut self) {
        const SMALLEST_PAGE: usize = 4096;
        for offset in (0..self.size()).step_by(SMALLEST_PAGE) {
            // SAFETY: the byte lies in the mapping, which is private since the fork.
            unsafe {
                let byte = self.as_ptr().add(offset);
                byte.write_volatile(byte.read_volatile());
            }
        }
        self.isolated_in = Process::current();
    }
}

impl AsFd for Memory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let mut listed = fork::inheritable();
        listed.mappings.remove(&self.mapping.id());
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.mapping) };
    }
}

//! This process's one mapping of some shared memory.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::slice;

use ork_protocol::{ErrorKind, Shareable, SharedMemory};
use rustix::fs::{self, FallocateFlags, SeekFrom};
use rustix::io::Errno;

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
        let file = self.empty_file()?;
        for range in self.written_ranges() {
            // SAFETY: the range lies in the mapping. Only the kernel reads through the slice, so it
            // does no harm if a parent's writes show through meanwhile.
            let bytes =
                unsafe { slice::from_raw_parts(self.as_ptr().add(range.start), range.len()) };
            file.write_all_at(bytes, range.start as u64).map_err(Error::memory)?;
        }
        self.replace_with(file)
    }

    /// Fills it with zeros, without touching pages where that can be avoided.
    pub fn clear(&mut self) -> Result<()> {
        if self.is_inherited() {
            // A hole in the memfd would clear the parent's memory too.
            return self.replace_with(self.empty_file()?);
        }
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if fs::fallocate(&self.fd, hole, 0, self.size() as u64).is_err() {
            self.bytes().fill(0);
        }
        Ok(())
    }

    fn empty_file(&self) -> Result<File> {
        SharedMemory::new_memfd(self.size()).map(File::from).map_err(Error::memory)
    }

    /// The ranges outside which it is all zeros. Reading a hole through the mapping would give it a
    /// page, and a KV cache may be gigabytes of holes. A child's private write fills the hole too.
    fn written_ranges(&self) -> Vec<Range<usize>> {
        let seek = |to| fs::seek(&self.fd, to).map(|at| usize::try_from(at).unwrap_or(usize::MAX));
        let (mut ranges, mut end) = (Vec::new(), 0);
        while end < self.size() {
            let start = match seek(SeekFrom::Data(end as u64)) {
                Ok(start) => start.min(self.size()),
                Err(Errno::NXIO) => break,
                // A dma-buf cannot say.
                Err(_) => end,
            };
            end = seek(SeekFrom::Hole(start as u64)).unwrap_or(usize::MAX).min(self.size());
            ranges.push(start..end);
        }
        ranges
    }

    fn replace_with(&mut self, file: File) -> Result<()> {
        let (mut listed, old) = (fork::inheritable(), self.mapping.id());
        self.mapping.replace_with(file.as_fd()).map_err(Error::memory)?;
        self.fd = file.into();
        (self.shared_in, self.isolated_in) = (Process::current(), Process::current());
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
        unsafe { slice::from_raw_parts_mut(self.as_ptr(), self.size()) }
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

#[cfg(test)]
mod tests {
    use super::*;

    fn resident_bytes(memory: &Memory) -> usize {
        memory.size() - Shareable::inspect(memory.as_fd()).unwrap().sparse_bytes
    }

    #[test]
    fn holes_stay_holes_when_it_is_renewed_or_cleared() {
        let (size, marks) = (1 << 30, [0, 5 << 20, (1 << 30) - 1]);
        let mut memory = Memory::new(size).unwrap();
        marks.into_iter().for_each(|offset| memory.bytes()[offset] = 7);
        let (start, resident) = (memory.as_ptr(), resident_bytes(&memory));

        memory.renew().unwrap();
        assert_eq!((memory.as_ptr(), resident_bytes(&memory)), (start, resident));
        assert_eq!(marks.map(|offset| memory.bytes()[offset]), [7; 3]);

        memory.clear().unwrap();
        assert_eq!(resident_bytes(&memory), 0);
        assert_eq!(marks.map(|offset| memory.bytes()[offset]), [0; 3]);
    }
}

//! Memory that the NPU can reach.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::descriptor::Mapping;
use crate::program::Iova;

pub const PAGE: usize = 4096;

/// A buffer as the kernel knows it. Not `Debug`, since it holds a kernel pointer.
pub struct Object {
    pub handle: u32,
    /// The vendor driver's own pointer to it, which that driver uses unchecked.
    pub kernel_pointer: u64,
    pub iova: u64,
    pub len: usize,
}

/// An open device file, and the 4 GiB of addresses that its jobs see.
pub trait Window: Send + Sync {
    fn create(&self, len: usize) -> io::Result<Object>;

    fn map(&self, object: &Object) -> io::Result<Mapping>;

    /// Makes the CPU's writes visible to the NPU.
    fn flush(&self, object: &Object, range: Range<usize>) -> io::Result<()>;

    /// Makes a finished job's writes visible to the CPU.
    fn invalidate(&self, object: &Object, range: Range<usize>) -> io::Result<()>;

    /// # Safety
    /// No job uses the object, and it is never used again.
    unsafe fn destroy(&self, object: &Object);

    /// Unused bytes to map after each buffer, so that an over-read could not hang the NPU.
    fn guard(&self) -> usize;
}

/// A live buffer. Jobs hold an `Arc` of each buffer that they use, so none is freed under them.
pub struct Buffer {
    window: Arc<dyn Window>,
    object: Object,
    len: usize,
    /// Absent for a client's dma-buf, which the daemon has mapped already.
    mapping: Option<Mapping>,
}

impl Buffer {
    pub fn new(window: &Arc<dyn Window>, len: usize) -> io::Result<Self> {
        let len = len.next_multiple_of(PAGE);
        Self::adopt(window.clone(), window.create(len + window.guard())?, len)?.mapped()
    }

    /// Takes over an object, of which jobs may use the first `len` bytes.
    pub(super) fn adopt(window: Arc<dyn Window>, object: Object, len: usize) -> io::Result<Self> {
        let buffer = Self { window, object, len, mapping: None };
        let end = buffer.object.iova.saturating_add(buffer.object.len as u64);
        if end > 1 << 32 || buffer.object.len < len {
            return Err(io::Error::other("the buffer is too short, or out of the NPU's reach"));
        }
        Ok(buffer)
    }

    /// The kernel's zeros may still be in the CPU's cache, from where they would later overwrite
    /// results, so every line is written and flushed once.
    pub(super) fn mapped(mut self) -> io::Result<Self> {
        let mapping = self.window.map(&self.object)?;
        // SAFETY: nothing else has seen the mapping.
        unsafe { mapping.bytes_mut(0..self.object.len) }.fill(0);
        self.mapping = Some(mapping);
        self.flush(0..self.object.len)?;
        Ok(self)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub(super) fn object(&self) -> &Object {
        &self.object
    }

    pub(super) fn is_in(&self, window: &Arc<dyn Window>) -> bool {
        Arc::ptr_eq(&self.window, window)
    }

    #[inline]
    pub fn memory(&self) -> &Mapping {
        self.mapping.as_ref().expect("only the driver's own buffers are read or written")
    }

    /// The address of `len` bytes at `offset`, if they are all inside. There is no other way to get
    /// an address for a program.
    pub fn iova(&self, offset: usize, len: usize) -> Option<Iova> {
        offset.checked_add(len).filter(|&end| end <= self.len)?;
        u32::try_from(self.object.iova + offset as u64).ok().map(Iova)
    }

    pub fn flush(&self, range: Range<usize>) -> io::Result<()> {
        self.window.flush(&self.object, range)
    }

    pub fn invalidate(&self, range: Range<usize>) -> io::Result<()> {
        self.window.invalidate(&self.object, range)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.mapping = None;
        // SAFETY: a job would still hold this buffer.
        unsafe { self.window.destroy(&self.object) };
    }
}

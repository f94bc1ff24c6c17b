//! Zeroed, aligned memory whose allocation can fail.

use std::num::NonZero;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::slice;

use bytemuck::{Pod, Zeroable};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, munmap};
use nix::unistd::{SysconfVar, sysconf};
use ork_driver_api::Fault;
use parking_lot::Mutex;

/// From this size on, memory is mapped, so that dropping it gives it back to the system.
const MAPPED: usize = 32 << 10;
const HUGE_PAGE: usize = 2 << 20;
/// How much address space an arena maps at a time.
const SLAB: usize = 32 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct CacheLine([u8; 64]);

/// Bytes that start on a cache line.
pub enum Memory {
    Heap(Box<[CacheLine]>),
    Mapped(Pages),
}

impl Memory {
    /// At least `len` zeros.
    pub fn zeroed(len: usize) -> Result<Self, Fault> {
        let memory = if len < MAPPED {
            let lines = bytemuck::try_zeroed_slice_box(len.div_ceil(size_of::<CacheLine>()));
            lines.ok().map(Self::Heap)
        } else {
            Pages::map(len).map(Self::Mapped)
        };
        memory.ok_or_else(|| Fault::Memory(format!("the system refused {len} bytes")))
    }
}

/// Lays weights end to end, so that those smaller than a huge page can share one. A token reads
/// every weight once, and would otherwise miss the TLB on each page.
#[derive(Default)]
pub struct Arena {
    unused: Mutex<Option<Pages>>,
}

impl Arena {
    /// As [`Memory::zeroed`].
    pub fn zeroed(&self, len: usize) -> Result<Memory, Fault> {
        if (MAPPED..SLAB / 4).contains(&len) {
            let mut unused = self.unused.lock();
            if unused.as_ref().is_none_or(|pages| pages.len <= whole_pages(len)) {
                *unused = Pages::map(SLAB);
            }
            if let Some(pages) = unused.as_mut() {
                return Ok(Memory::Mapped(pages.split_off_front(whole_pages(len))));
            }
        }
        Memory::zeroed(len)
    }
}

/// Whole pages of a private mapping, which are unmapped on drop.
pub struct Pages {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

fn whole_pages(len: usize) -> usize {
    let page = sysconf(SysconfVar::PAGE_SIZE).ok().flatten().and_then(|page| page.try_into().ok());
    len.next_multiple_of(page.expect("Linux has a page size"))
}

impl Pages {
    fn map(len: usize) -> Option<Self> {
        let len = whole_pages(len);
        let slack = if len >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe {
            mmap_anonymous(None, NonZero::new(len + slack)?, access, MapFlags::MAP_PRIVATE).ok()?
        };
        let mut pages = Self { start: start.cast(), len: len + slack };
        if slack > 0 {
            // SAFETY: the advice changes no contents. Kernels without huge pages refuse it.
            let _ = unsafe { madvise(start, pages.len, MmapAdvise::MADV_HUGEPAGE) };
            drop(pages.split_off_front(start.addr().get().wrapping_neg() % HUGE_PAGE));
        }
        Some(pages.split_off_front(len))
    }

    fn split_off_front(&mut self, len: usize) -> Self {
        assert!(len <= self.len);
        let front = Self { start: self.start, len };
        // SAFETY: the offset is within the mapping, or at its end.
        (self.start, self.len) = (unsafe { self.start.add(len) }, self.len - len);
        front
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: nothing else has these pages. If the process has too many mappings to split
            // this one, the memory can still be given back.
            let _ = unsafe {
                munmap(self.start.cast(), self.len)
                    .or_else(|_| madvise(self.start.cast(), self.len, MmapAdvise::MADV_DONTNEED))
            };
        }
    }
}

impl Deref for Memory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Heap(lines) => bytemuck::cast_slice(lines),
            // SAFETY: the pages are mapped, and this value owns them.
            Self::Mapped(pages) => unsafe {
                slice::from_raw_parts(pages.start.as_ptr(), pages.len)
            },
        }
    }
}

impl DerefMut for Memory {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(lines) => bytemuck::cast_slice_mut(lines),
            // SAFETY: as above.
            Self::Mapped(pages) => unsafe {
                slice::from_raw_parts_mut(pages.start.as_ptr(), pages.len)
            },
        }
    }
}

/// Buffers for converted activations, kept so that a warm call allocates none.
#[derive(Default)]
pub struct Scratch {
    spare: Mutex<Vec<Memory>>,
}

impl Scratch {
    /// The most bytes that are kept between calls.
    pub const KEPT: usize = 5 << 20;

    /// Lends at least `len` bytes of any content.
    pub fn with<T>(&self, len: usize, work: impl FnOnce(&mut [u8]) -> T) -> Result<T, Fault> {
        let spare = self.spare.lock().pop().filter(|memory| memory.len() >= len);
        let mut memory = spare.map_or_else(|| Memory::zeroed(len), Ok)?;
        let result = work(&mut memory);
        let mut spare = self.spare.lock();
        if spare.iter().map(|memory| memory.len()).sum::<usize>() + memory.len() <= Self::KEPT {
            spare.push(memory);
        }
        Ok(result)
    }
}

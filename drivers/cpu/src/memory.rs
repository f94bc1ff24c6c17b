//! Zeroed, aligned memory whose allocation can fail.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable};
use ork_driver_api::Fault;
use parking_lot::Mutex;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use rustix::param::page_size;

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
    /// What [`Memory::zeroed`] really takes for `len` bytes.
    pub fn footprint(len: usize) -> usize {
        if len < page_size() {
            len.next_multiple_of(size_of::<CacheLine>())
        } else {
            whole_pages(len)
        }
    }

    /// At least `len` zeros.
    ///
    /// The heap cannot give a freed block back to the system while its neighbours live, so anything
    /// of a page or more gets pages of its own.
    pub fn zeroed(len: usize) -> Result<Self, Fault> {
        let memory = if len < page_size() {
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
        if (page_size()..SLAB / 4).contains(&len) {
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
    len.next_multiple_of(page_size())
}

impl Pages {
    fn map(len: usize) -> Option<Self> {
        let len = whole_pages(len);
        let slack = if len >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe {
            NonNull::new(
                mmap_anonymous(std::ptr::null_mut(), len + slack, access, MapFlags::PRIVATE)
                    .ok()?,
            )?
        };
        let mut pages = Self { start: start.cast(), len: len + slack };
        if slack > 0 {
            // SAFETY: the advice changes no contents. Kernels without huge pages refuse it.
            let _ = unsafe { madvise(start.as_ptr(), pages.len, Advice::LinuxHugepage) };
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
                munmap(self.start.as_ptr().cast(), self.len).or_else(|_| {
                    madvise(self.start.as_ptr().cast(), self.len, Advice::LinuxDontNeed)
                })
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
    lent_bytes: AtomicUsize,
}

impl Scratch {
    /// The most bytes that are kept between calls.
    const KEPT: usize = 5 << 20;
    const USUAL_ALLOWANCE: usize = 4 << 20;
    /// Once this much is lent, further calls get the small allowance.
    const MUCH_LENT: usize = 32 << 20;
    const SMALL_ALLOWANCE: usize = 256 << 10;

    /// The most that the next call should ask for.
    ///
    /// A call that is overtaken at a checkpoint keeps its buffer, and every session may have such a
    /// call. So that they cannot hold a gigabyte between them, late comers work in smaller pieces.
    pub fn allowance(&self) -> usize {
        match self.lent_bytes.load(Relaxed) {
            ..Self::MUCH_LENT => Self::USUAL_ALLOWANCE,
            _ => Self::SMALL_ALLOWANCE,
        }
    }

    /// Lends at least `len` bytes of any content.
    pub fn with<T>(&self, len: usize, work: impl FnOnce(&mut [u8]) -> T) -> Result<T, Fault> {
        let spare = self.spare.lock().pop().filter(|memory| memory.len() >= len);
        let memory = spare.map_or_else(|| Memory::zeroed(len), Ok)?;
        self.lent_bytes.fetch_add(memory.len(), Relaxed);
        Ok(work(&mut Borrowed { scratch: self, memory }.memory))
    }
}

/// Returns a buffer when its borrower is done, or panics.
struct Borrowed<'a> {
    scratch: &'a Scratch,
    memory: Memory,
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        let memory = std::mem::replace(&mut self.memory, Memory::Heap(Box::default()));
        self.scratch.lent_bytes.fetch_sub(memory.len(), Relaxed);
        let mut spare = self.scratch.spare.lock();
        if spare.iter().map(|memory| memory.len()).sum::<usize>() + memory.len() <= Scratch::KEPT {
            spare.push(memory);
        }
    }
}

#[test]
fn calls_that_are_paused_together_hold_bounded_scratch() {
    fn held_by(calls: usize, scratch: &Scratch) -> usize {
        let inner = |memory: &mut [u8]| memory.len() + held_by(calls - 1, scratch);
        if calls == 0 { 0 } else { scratch.with(scratch.allowance(), inner).unwrap() }
    }
    let scratch = Scratch::default();
    assert_eq!(held_by(256, &scratch), (32 << 20) + 248 * (256 << 10));
    assert_eq!(scratch.allowance(), 4 << 20);
}

//! Weights, sub-allocated from slabs within a budget.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ork_driver_api::Fault;
use parking_lot::Mutex;

use super::no_memory;
use crate::kernel::{Buffer, PAGE, Window};
use crate::program::Iova;

const SMALLEST_SLAB: usize = 1 << 20;

pub struct Pool {
    windows: Vec<Arc<dyn Window>>,
    budget: usize,
    largest_slab: usize,
    slabs: Mutex<Vec<Slab>>,
    /// The slabs' total size, which changes only under their lock.
    held: AtomicUsize,
}

struct Slab {
    buffer: Arc<Buffer>,
    window: usize,
    /// The start and end of each free range.
    holes: BTreeMap<usize, usize>,
    /// Whether it stays when empty.
    reserved: bool,
}

/// Part of a buffer, until it is dropped.
pub struct Lease {
    /// Where it goes back to, if the buffer is a slab.
    pool: Option<Arc<Pool>>,
    buffer: Arc<Buffer>,
    range: Range<usize>,
}

impl Pool {
    pub fn new(windows: &[Arc<dyn Window>], budget: usize, largest_slab: usize) -> Arc<Self> {
        Arc::new(Self {
            windows: windows.to_vec(),
            budget,
            // Each window has a slab partly empty, which must be a small part of the budget.
            largest_slab: largest_slab.min(1 << (budget / 32).max(PAGE).ilog2()),
            slabs: Mutex::default(),
            held: AtomicUsize::new(0),
        })
    }

    pub fn budget(&self) -> usize {
        self.budget
    }

    pub fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    /// Makes sure that a window has a slab of `bytes` that is never given back.
    pub fn reserve(&self, window: usize, bytes: usize) -> Result<(), Fault> {
        let mut slabs = self.slabs.lock();
        if !slabs.iter().any(|slab| slab.reserved && slab.window == window) {
            slabs.push(Slab { reserved: true, ..self.new_slab(window, bytes)? });
        }
        Ok(())
    }

    pub fn lease(self: &Arc<Self>, window: usize, bytes: usize) -> Result<Lease, Fault> {
        let mut slabs = self.slabs.lock();
        loop {
            let mut candidates = slabs.iter_mut().filter(|slab| slab.window == window);
            if let Some((buffer, range)) = candidates.find_map(|slab| slab.take(bytes)) {
                return Ok(Lease { pool: Some(self.clone()), buffer, range });
            }
            slabs.push(self.grow(window, bytes)?);
        }
    }

    /// Slabs grow with the pool, and shrink when the kernel refuses one. A piece too large to share
    /// a slab without much waste gets a buffer of its own.
    fn grow(&self, window: usize, bytes: usize) -> Result<Slab, Fault> {
        let mut size = self.largest_slab.min(1 << self.held().max(SMALLEST_SLAB).ilog2());
        while size >= 8 * bytes && size > PAGE {
            match self.new_slab(window, size) {
                Ok(slab) => return Ok(slab),
                Err(_) => size /= 2,
            }
        }
        self.new_slab(window, bytes.next_multiple_of(PAGE))
    }

    fn new_slab(&self, window: usize, bytes: usize) -> Result<Slab, Fault> {
        if self.held() + bytes > self.budget {
            let budget = self.budget;
            return Err(Fault::Memory(format!("the NPU's budget of {budget} bytes is used up")));
        }
        let buffer = Buffer::new(&self.windows[window], bytes);
        let buffer = Arc::new(buffer.map_err(|error| no_memory(bytes, &error))?);
        self.held.fetch_add(buffer.len(), Relaxed);
        Ok(Slab { holes: [(0, buffer.len())].into(), buffer, window, reserved: false })
    }
}

impl Slab {
    fn take(&mut self, bytes: usize) -> Option<(Arc<Buffer>, Range<usize>)> {
        let (&start, &end) = self.holes.iter().find(|&(start, end)| end - start >= bytes)?;
        self.holes.remove(&start);
        if start + bytes < end {
            self.holes.insert(start + bytes, end);
        }
        Some((self.buffer.clone(), start..start + bytes))
    }

    fn give_back(&mut self, range: &Range<usize>) {
        let end = self.holes.remove(&range.end).unwrap_or(range.end);
        let before = self.holes.range(..range.start).next_back();
        let start =
            before.filter(|(_, end)| **end == range.start).map_or(range.start, |hole| *hole.0);
        self.holes.insert(start, end);
    }
}

impl Lease {
    /// Part of a buffer that is no slab.
    pub fn within(buffer: &Arc<Buffer>, range: Range<usize>) -> Self {
        Self { pool: None, buffer: buffer.clone(), range }
    }

    pub fn buffer(&self) -> &Arc<Buffer> {
        &self.buffer
    }

    /// Where some of its bytes are in the buffer.
    pub fn locate(&self, offset: usize, len: usize) -> Range<usize> {
        assert!(offset.checked_add(len).is_some_and(|end| end <= self.range.len()));
        self.range.start + offset..self.range.start + offset + len
    }

    /// As [`Buffer::iova`], within the lease.
    pub fn iova(&self, offset: usize, len: usize) -> Option<Iova> {
        offset.checked_add(len).filter(|&end| end <= self.range.len())?;
        self.buffer.iova(self.range.start + offset, len)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(pool) = &self.pool else { return };
        let mut slabs = pool.slabs.lock();
        let index = slabs.iter().position(|slab| Arc::ptr_eq(&slab.buffer, &self.buffer));
        let index = index.expect("a slab outlives its leases");
        let slab = &mut slabs[index];
        slab.give_back(&self.range);
        if !slab.reserved && slab.holes.get(&0) == Some(&self.buffer.len()) {
            slabs.remove(index);
            pool.held.fetch_sub(self.buffer.len(), Relaxed);
        }
    }
}

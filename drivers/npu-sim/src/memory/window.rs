//! An IOMMU address space and its allocators.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::{Buffer, PAGE, Span};
use crate::{Check, Violation};

/// Everything that a 32-bit register can address.
pub(crate) const WINDOW: Span = 0..1 << 32;

/// Freed ranges up to this size stay in the aligned allocator's cache.
const CACHED_RANGE: usize = 128 << 10;

/// How a kernel chooses a new buffer's address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Placement {
    /// Downwards, page by page.
    Packed,
    /// Downwards, aligned to the size rounded up to a power of two.
    Aligned,
    /// Upwards, page by page.
    Rising,
}

struct Entry {
    span: Span,
    placement: Placement,
    /// The range is mapped for as long as a handle, mapping or export keeps the buffer alive.
    buffer: Weak<Buffer>,
}

pub(crate) struct Window {
    bounds: Span,
    entries: BTreeMap<usize, Entry>,
}

impl Window {
    pub fn new(bounds: Span) -> Self {
        Self { bounds, entries: BTreeMap::new() }
    }

    pub fn buffers(&self) -> impl Iterator<Item = Arc<Buffer>> {
        self.entries.values().filter_map(|entry| entry.buffer.upgrade())
    }

    pub fn used(&self) -> usize {
        self.buffers().map(|buffer| buffer.span.len()).sum()
    }

    /// Finds room for `len` bytes, a whole number of pages.
    pub fn find_room(&mut self, len: usize, placement: Placement) -> Option<Span> {
        self.entries.retain(|_, entry| {
            let cached = entry.placement == Placement::Aligned && entry.span.len() <= CACHED_RANGE;
            entry.buffer.strong_count() > 0 || cached && placement == Placement::Packed
        });
        // Unmapped pages between buffers catch stray addresses. Between aligned buffers they would
        // halve the window.
        let gap = if placement == Placement::Aligned { 0 } else { PAGE };
        let mut holes = Vec::new();
        let mut start = self.bounds.start;
        for Entry { span, .. } in self.entries.values() {
            holes.push(start..span.start.saturating_sub(gap));
            start = span.end + gap;
        }
        holes.push(start..self.bounds.end);
        holes.retain(|hole| hole.len() >= len);
        let start = match placement {
            Placement::Rising => holes.first()?.start,
            Placement::Packed => holes.last()?.end - len,
            Placement::Aligned => holes.iter().rev().find_map(|hole| {
                Some((hole.end - len) & !(len.next_power_of_two() - 1)).filter(|&s| s >= hole.start)
            })?,
        };
        Some(start..start + len)
    }

    pub fn insert(&mut self, buffer: Buffer, placement: Placement) -> Arc<Buffer> {
        let (span, buffer) = (buffer.span.clone(), Arc::new(buffer));
        self.entries.insert(span.start, Entry { span, placement, buffer: Arc::downgrade(&buffer) });
        buffer
    }

    pub fn remove(&mut self, buffer: &Buffer) {
        self.entries.remove(&buffer.span.start);
    }

    /// The one live buffer that holds all of `span`, which the NPU is about to use as `what`.
    pub fn resolve(&self, span: &Span, what: &str) -> Result<Arc<Buffer>, Violation> {
        let below = self.entries.range(..=span.start).next_back();
        let buffer = below.and_then(|(_, entry)| entry.buffer.upgrade());
        buffer.filter(|buffer| span.end <= buffer.span.end).ok_or_else(|| {
            Check::Unmapped.broken(format!("{what} at {span:#x?} is not inside one live buffer"))
        })
    }
}

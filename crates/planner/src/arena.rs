//! Sharing one piece of memory among values that are not needed at the same time.

use std::collections::{BTreeMap, BTreeSet};

/// A value's size, and the steps in which it is needed.
#[derive(Clone, Copy, Debug)]
pub struct Lifetime {
    /// If all sizes are multiples of some alignment, so are all offsets.
    pub bytes: usize,
    /// The first step that uses it.
    pub first: usize,
    /// The last.
    pub last: usize,
}

/// Within a step, everything is placed before anything is freed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Begin,
    End,
}

/// Gives each value an offset, and returns the size of the whole too.
pub fn pack(values: &[Lifetime]) -> (Vec<usize>, usize) {
    let mut events = Vec::with_capacity(2 * values.len());
    for (index, value) in values.iter().enumerate() {
        events.extend([(value.first, Event::Begin, index), (value.last, Event::End, index)]);
    }
    events.sort_unstable();
    let (mut arena, mut offsets) = (Arena::default(), vec![0; values.len()]);
    for (_, event, index) in events {
        match event {
            Event::Begin => offsets[index] = arena.allocate(values[index].bytes),
            Event::End => arena.free(offsets[index], values[index].bytes),
        }
    }
    (offsets, arena.bytes)
}

/// A best-fit allocator of offsets.
#[derive(Default)]
struct Arena {
    bytes: usize,
    /// The size of each gap, by its offset. No two gaps touch.
    gaps: BTreeMap<usize, usize>,
    /// The same, as sizes and offsets.
    gaps_by_size: BTreeSet<(usize, usize)>,
}

impl Arena {
    fn allocate(&mut self, bytes: usize) -> usize {
        let best = self.gaps_by_size.range((bytes, 0)..).next().map(|&(_, offset)| offset);
        // If no gap is large enough, the arena grows, and a gap at its end grows with it.
        let offset = best.or_else(|| self.gap_before(self.bytes)).unwrap_or(self.bytes);
        let gap = self.take_gap(offset);
        if gap > bytes {
            self.add_gap(offset + bytes, gap - bytes);
        }
        self.bytes = self.bytes.max(offset + bytes);
        offset
    }

    fn free(&mut self, offset: usize, bytes: usize) {
        let start = self.gap_before(offset).unwrap_or(offset);
        let joined = self.take_gap(start) + bytes + self.take_gap(offset + bytes);
        self.add_gap(start, joined);
    }

    /// The start of the gap that ends at an offset.
    fn gap_before(&self, end: usize) -> Option<usize> {
        let (&start, &size) = self.gaps.range(..end).next_back()?;
        (start + size == end).then_some(start)
    }

    /// Removes the gap at an offset, and returns its size: 0 if there is none.
    fn take_gap(&mut self, offset: usize) -> usize {
        let size = self.gaps.remove(&offset).unwrap_or(0);
        self.gaps_by_size.remove(&(size, offset));
        size
    }

    fn add_gap(&mut self, offset: usize, size: usize) {
        self.gaps.insert(offset, size);
        self.gaps_by_size.insert((size, offset));
    }
}

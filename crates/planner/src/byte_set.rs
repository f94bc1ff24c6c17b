//! A set of offsets, kept as ranges.

use std::collections::BTreeMap;
use std::ops::Range;

/// Some bytes of one piece of memory.
#[derive(Clone, Debug, Default)]
pub struct ByteSet {
    /// The end of each range, by its start. No two ranges touch.
    ends: BTreeMap<usize, usize>,
}

impl ByteSet {
    /// Adds a range that is not empty.
    pub fn insert(&mut self, Range { mut start, mut end }: Range<usize>) {
        while let Some(old) = self.last_from(end).filter(|old| old.end >= start) {
            if old.start <= start && end <= old.end {
                return;
            }
            self.ends.remove(&old.start);
            (start, end) = (start.min(old.start), end.max(old.end));
        }
        self.ends.insert(start, end);
    }

    /// Takes out a range that is not empty.
    pub fn remove(&mut self, bytes: &Range<usize>) {
        while let Some(old) = self.last_from(bytes.end - 1).filter(|old| old.end > bytes.start) {
            self.ends.remove(&old.start);
            let rests = [old.start..bytes.start, bytes.end..old.end];
            for rest in rests.into_iter().filter(|rest| !rest.is_empty()) {
                self.ends.insert(rest.start, rest.end);
            }
        }
    }

    /// Its ranges, in order.
    pub fn ranges(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        self.ends.iter().map(|(&start, &end)| start..end)
    }

    /// The parts of a range that it lacks, from the last to the first.
    pub fn gaps(&self, bytes: &Range<usize>) -> Vec<Range<usize>> {
        let (mut gaps, mut gap_end) = (Vec::new(), bytes.end);
        let ranges = self.ends.range(..bytes.end).rev().take_while(|&(_, &end)| end > bytes.start);
        for (&start, &end) in ranges {
            gaps.extend((end < gap_end).then_some(end..gap_end));
            gap_end = start;
        }
        gaps.extend((bytes.start < gap_end).then_some(bytes.start..gap_end));
        gaps
    }

    /// Whether it has all of a range that is not empty.
    pub fn contains(&self, bytes: &Range<usize>) -> bool {
        self.last_from(bytes.start).is_some_and(|old| old.end >= bytes.end)
    }

    /// Whether it has any of a range that is not empty.
    pub fn overlaps(&self, bytes: &Range<usize>) -> bool {
        self.last_from(bytes.end - 1).is_some_and(|old| old.end > bytes.start)
    }

    /// How many bytes of a range it lacks.
    pub fn missing(&self, bytes: &Range<usize>) -> usize {
        self.gaps(bytes).iter().map(Range::len).sum()
    }

    /// The last range that starts at or before an offset.
    fn last_from(&self, offset: usize) -> Option<Range<usize>> {
        self.ends.range(..=offset).next_back().map(|(&start, &end)| start..end)
    }
}

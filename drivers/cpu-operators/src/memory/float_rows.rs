//! Evenly spaced rows of dense f32.

use std::ops::Range;

use super::Floats;

/// A [`Grid`](super::Grid) whose type and spacing have been looked at once for all of its rows. A
/// head's row takes only a few dozen cycles, so looking at each would double its cost.
#[derive(Clone, Copy)]
pub struct FloatRows<'a> {
    first: Floats<'a>,
    count: usize,
    /// Bytes from one row to the next.
    stride: usize,
}

impl<'a> FloatRows<'a> {
    /// # Safety
    /// Each row is as valid as the first.
    #[inline(always)]
    pub(super) unsafe fn new(first: Floats<'a>, count: usize, stride: usize) -> Self {
        Self { first, count, stride }
    }

    #[inline(always)]
    pub fn one(row: Floats<'a>) -> Self {
        Self { first: row, count: 1, stride: 0 }
    }

    #[inline(always)]
    pub fn count(self) -> usize {
        self.count
    }

    #[inline(always)]
    pub fn row(self, index: usize) -> Floats<'a> {
        assert!(index < self.count);
        // SAFETY: it is one of the rows.
        unsafe { self.first.moved(index * self.stride) }
    }

    /// The first `len` columns of `N` neighbouring rows.
    #[inline(always)]
    pub fn group<const N: usize>(self, first: usize, len: usize) -> [Floats<'a>; N] {
        let Self { first: row, stride, .. } = self.rows(first..first + N);
        let row = row.nth_part(0, len);
        // SAFETY: each is one of the rows.
        std::array::from_fn(|index| unsafe { row.moved(index * stride) })
    }

    #[inline(always)]
    pub fn rows(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.count);
        Self { first: self.row(range.start), count: range.len(), ..self }
    }
}

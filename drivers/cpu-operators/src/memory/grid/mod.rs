//! Evenly spaced rows.

mod transpose;

use std::ops::Range;

use ork_simd::Simd;

use super::{FloatRows, Floats, Row};

/// Rows shorter than this cost more to start than to move, so a grid of them is moved by column.
const SHORT_ROW: usize = 8;

/// The rows that are moved by column at once: few enough to stay in the cache until the last.
const BAND: usize = 256;

/// Evenly spaced rows.
#[derive(Clone, Copy)]
pub struct Grid<'a> {
    pub(super) first: Row<'a>,
    pub(super) rows: usize,
    /// Bytes from one row to the next.
    pub(super) stride: usize,
}

impl<'a> Grid<'a> {
    /// # Safety
    /// Each row is as valid as the first.
    #[inline(always)]
    pub(super) unsafe fn new(first: Row<'a>, rows: usize, stride: usize) -> Self {
        Self { first, rows, stride }
    }

    /// The start of a row, cut into so many shorter ones.
    #[inline]
    pub fn cut_from(row: Row<'a>, columns: usize, rows: usize) -> Self {
        assert!(columns * rows <= row.len);
        Self { first: row.part(0..columns), rows, stride: row.distance(columns) }
    }

    /// One row, so many times.
    #[inline]
    pub fn repeating(row: Row<'a>, rows: usize) -> Self {
        Self { first: row, rows, stride: 0 }
    }

    #[inline(always)]
    pub fn row(self, index: usize) -> Row<'a> {
        assert!(index < self.rows);
        let mut row = self.first;
        row.start = row.start.wrapping_add(index * self.stride);
        row
    }

    #[inline]
    pub fn columns(self, range: Range<usize>) -> Self {
        Self { first: self.first.part(range), ..self }
    }

    #[inline(always)]
    pub fn rows(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.rows);
        Self { first: self.row(range.start), rows: range.len(), ..self }
    }

    /// So many rows, each `step` on from the last.
    #[inline(always)]
    pub fn spaced_rows(self, first: usize, step: usize, rows: usize) -> Self {
        assert!(first + (rows - 1) * step < self.rows);
        // The stride of a single row is never used, and may be anything.
        Self { first: self.row(first), rows, stride: self.stride.wrapping_mul(step) }
    }

    /// The same for columns.
    #[inline(always)]
    pub fn spaced_columns(self, first: usize, step: usize, columns: usize) -> Self {
        self.transposed().spaced_rows(first, step, columns).transposed()
    }

    #[inline(always)]
    pub fn row_count(self) -> usize {
        self.rows
    }

    /// The grid itself, if its rows are dense f32.
    #[inline(always)]
    pub fn as_float_rows(self) -> Option<FloatRows<'a>> {
        // SAFETY: they are the same rows.
        self.first.as_floats().map(|first| unsafe { FloatRows::new(first, self.rows, self.stride) })
    }

    /// For rows that are known to be dense f32.
    #[inline(always)]
    pub fn float_rows(self) -> FloatRows<'a> {
        self.as_float_rows().expect("the operator was checked to have dense f32 rows")
    }

    /// All of the rows, if they are f32 and lie end to end.
    #[inline(always)]
    pub fn as_floats(self) -> Option<Floats<'a>> {
        let mut all = self.first;
        all.len *= self.rows;
        let are_joined = self.rows == 1 || self.stride == self.first.distance(self.first.len);
        all.as_floats().filter(|_| are_joined)
    }

    /// The first element of each row, so many times.
    #[inline]
    pub fn first_column_repeated(self, len: usize) -> Self {
        Self { first: self.first.first_repeated(len), ..self }
    }

    #[inline]
    pub fn transposed(self) -> Self {
        let Row { start, ty, len, stride, .. } = self.first;
        assert!(!ty.is_quantised());
        let along = if self.rows == 1 { ty.block_bytes() } else { self.stride };
        // SAFETY: they are the same elements.
        Self { first: unsafe { Row::new(start, ty, self.rows, along) }, rows: len, stride }
    }

    /// Copies a grid of the same sizes, converting its elements.
    #[inline(never)]
    pub fn copy_from<S: Simd>(self, s: S, from: Grid) {
        let columns = self.first.len;
        assert!((columns, self.rows) == (from.first.len, from.rows));
        if transpose::copy(s, from, self) {
            return;
        }
        if columns >= SHORT_ROW.min(self.rows) {
            return (0..self.rows).for_each(|row| self.row(row).copy_from(s, from.row(row)));
        }
        let (from, to) = (from.transposed(), self.transposed());
        for first in (0..self.rows).step_by(BAND) {
            let band = || first..self.rows.min(first + BAND);
            for column in 0..columns {
                to.row(column).part(band()).copy_from(s, from.row(column).part(band()));
            }
        }
    }
}

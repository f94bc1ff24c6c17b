//! Strided views of operands.
//!
//! Their memory is usually shared with a client, which can change it at any time. Every bit pattern
//! is a valid element, so that can only spoil the client's own numbers, provided that no index,
//! length or health check is ever derived from anything but a private copy.

use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::slice;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use ork_tensor::{Element, ElementType};

use crate::{SharedSlice, SharedSliceMut};

/// Where a matrix's elements lie, relative to the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The elements' type.
    pub element: ElementType,
    /// Rows.
    pub rows: usize,
    /// Elements in a row.
    pub columns: usize,
    /// Bytes from one row to the next: a whole number of elements, and at least a row's.
    pub stride: usize,
}

impl Layout {
    /// Bytes from the first element to the end of the last. If that overflows it is `usize::MAX`,
    /// which fits in no memory.
    pub fn span(&self) -> usize {
        let Some(gaps) = self.rows.checked_sub(1) else { return 0 };
        let row = self.columns.saturating_mul(self.element.bytes());
        gaps.saturating_mul(self.stride).saturating_add(row)
    }

    fn of_slice<T: Element>(values: &[T], rows: usize, columns: usize, stride: usize) -> Self {
        let layout =
            Self { element: T::TYPE, rows, columns, stride: stride.saturating_mul(size_of::<T>()) };
        assert!(
            stride >= columns && layout.span() <= size_of_val(values),
            "{layout:?} does not fit"
        );
        layout
    }

    /// The offset in bytes of some columns of a row, which must exist and be of type `T`.
    #[inline]
    fn offset<T: Element>(&self, row: usize, columns: &Range<usize>) -> usize {
        assert!(T::TYPE == self.element && row < self.rows);
        assert!(columns.start <= columns.end && columns.end <= self.columns);
        row * self.stride + columns.start * size_of::<T>()
    }
}

/// Where an operand starts in a client's dma-buf, which a device may use in place.
#[derive(Clone, Copy, Debug)]
pub struct DmaBufRange<'a> {
    /// Names the dma-buf until [`Driver::forget_dma_buf`](crate::Driver::forget_dma_buf). Never reused.
    pub id: u64,
    /// The dma-buf.
    pub fd: BorrowedFd<'a>,
    /// Its whole size.
    pub len: usize,
    /// The offset of the operand's first element.
    pub offset: usize,
}

/// A matrix to read.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    start: NonNull<u8>,
    layout: Layout,
    dma_buf: Option<DmaBufRange<'a>>,
}

// SAFETY: an `Input` acts as a shared slice of plain numbers.
unsafe impl Send for Input<'_> {}
// SAFETY: as above.
unsafe impl Sync for Input<'_> {}

impl<'a> Input<'a> {
    /// Rows of `columns` elements, end to end.
    pub fn dense<T: Element>(values: &'a [T], columns: usize) -> Self {
        Self::strided(values, values.len() / columns, columns, columns)
    }

    /// Rows that start `stride` elements apart.
    pub fn strided<T: Element>(
        values: &'a [T],
        rows: usize,
        columns: usize,
        stride: usize,
    ) -> Self {
        let layout = Layout::of_slice(values, rows, columns, stride);
        Self { start: NonNull::from(values).cast(), layout, dma_buf: None }
    }

    /// A view of mapped memory.
    ///
    /// # Safety
    /// `start` and the stride are aligned for the element, the stride is at least a row, and
    /// `layout.span()` bytes from `start` stay mapped for `'a`.
    pub unsafe fn from_raw(
        start: NonNull<u8>,
        layout: Layout,
        dma_buf: Option<DmaBufRange<'a>>,
    ) -> Self {
        Self { start, layout, dma_buf }
    }

    /// Its type, shape and stride.
    #[inline]
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The first element.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.start.as_ptr()
    }

    /// The dma-buf that it lies in, if any.
    pub fn dma_buf(&self) -> Option<DmaBufRange<'a>> {
        self.dma_buf
    }

    /// Whether both view the same elements, so that one conversion serves both.
    pub fn is_same(&self, other: &Input) -> bool {
        self.start == other.start && self.layout == other.layout
    }

    /// Some of its rows: at least one.
    #[inline]
    pub fn rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.start < rows.end && rows.end <= self.layout.rows);
        // SAFETY: the first row exists, and the constructors vouch for the span.
        let start = unsafe { self.start.add(rows.start * self.layout.stride) };
        Self { start, layout: Layout { rows: rows.len(), ..self.layout }, dma_buf: None }
    }

    /// One row, whose type must be `T`.
    #[inline]
    pub fn row<T: Element>(&self, row: usize) -> SharedSlice<'a, T> {
        let offset = self.layout.offset::<T>(row, &(0..0));
        // SAFETY: `offset` checked the row and the type, and the constructors vouch for the span.
        unsafe { SharedSlice::from_raw(self.start.add(offset).cast(), self.layout.columns) }
    }

    /// One row of floats as f32: in place, or widened into `scratch`.
    #[inline]
    pub fn floats<'s>(&'s self, row: usize, scratch: &'s mut Vec<f32>) -> SharedSlice<'s, f32> {
        match self.layout.element {
            ElementType::F32 => self.row(row),
            _ => self.row_as_f32(row, scratch).into(),
        }
    }

    /// Copies one row of floats into `scratch`, as f32.
    pub fn row_as_f32<'s>(&self, row: usize, scratch: &'s mut Vec<f32>) -> &'s [f32] {
        scratch.resize(self.layout.columns, 0.0);
        match self.layout.element {
            ElementType::F32 => self.row(row).copy_to(scratch),
            ElementType::F16 => widen(self.row::<f16>(row), scratch),
            _ => widen(self.row::<bf16>(row), scratch),
        }
        scratch
    }
}

fn widen<T: Element>(row: SharedSlice<T>, out: &mut [f32])
where
    [T]: HalfFloatSliceExt,
{
    const CHUNK: usize = 256;
    let mut halves = [T::zeroed(); CHUNK];
    for (first, out) in (0..).step_by(CHUNK).zip(out.chunks_mut(CHUNK)) {
        let halves = &mut halves[..out.len()];
        row.part(first..first + out.len()).copy_to(halves);
        halves.convert_to_f32_slice(out);
    }
}

/// A matrix to write.
#[derive(Debug)]
pub struct Output<'a> {
    view: Input<'a>,
    exclusive: PhantomData<&'a mut [u8]>,
}

impl<'a> Output<'a> {
    /// Rows of `columns` elements, end to end.
    pub fn dense<T: Element>(values: &'a mut [T], columns: usize) -> Self {
        Self::strided(values, values.len() / columns, columns, columns)
    }

    /// Rows that start `stride` elements apart.
    pub fn strided<T: Element>(
        values: &'a mut [T],
        rows: usize,
        columns: usize,
        stride: usize,
    ) -> Self {
        let layout = Layout::of_slice(values, rows, columns, stride);
        // SAFETY: the layout fits the slice, which is borrowed exclusively for `'a`.
        unsafe { Self::from_raw(NonNull::from(values).cast(), layout, None) }
    }

    /// A view of mapped memory.
    ///
    /// # Safety
    /// As [`Input::from_raw`]; the memory is writable, and no other view has these elements.
    pub unsafe fn from_raw(
        start: NonNull<u8>,
        layout: Layout,
        dma_buf: Option<DmaBufRange<'a>>,
    ) -> Self {
        Self { view: Input { start, layout, dma_buf }, exclusive: PhantomData }
    }

    /// Its type, shape and stride.
    #[inline]
    pub fn layout(&self) -> Layout {
        self.view.layout
    }

    /// The first element.
    #[inline]
    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.view.start.as_ptr()
    }

    /// The dma-buf that it lies in, if any.
    pub fn dma_buf(&self) -> Option<DmaBufRange<'a>> {
        self.view.dma_buf
    }

    /// What has been written so far.
    #[inline]
    pub fn written(&self) -> Input<'_> {
        self.view
    }

    /// One row, whose type must be `T`.
    #[inline]
    pub fn row_mut<T: Element>(&mut self, row: usize) -> SharedSliceMut<'_, T> {
        let Input { start, layout, .. } = self.view;
        let offset = layout.offset::<T>(row, &(0..0));
        // SAFETY: `offset` checked the row and the type, and `&mut self` rules out any other view.
        unsafe { SharedSliceMut::from_raw(start.add(offset).cast(), layout.columns) }
    }

    /// Fills one row of a result with zeros.
    pub fn zero_row(&mut self, row: usize) {
        match self.layout().element {
            ElementType::I32 => self.row_mut(row).fill(0i32),
            _ => self.row_mut(row).fill(0f32),
        }
    }

    /// Part of a row, for workers that each own a tile.
    ///
    /// # Safety
    /// No other live segment overlaps this one. The client may change it too, so what is read back
    /// from it serves only to compute more of the result.
    #[inline]
    #[allow(clippy::mut_from_ref, reason = "the caller vouches for exclusive use")]
    pub unsafe fn segment_mut<T: Element>(&self, row: usize, columns: Range<usize>) -> &mut [T] {
        let offset = self.view.layout.offset::<T>(row, &columns);
        // SAFETY: `offset` checked the range and the type, and the caller vouches for exclusive use.
        unsafe { slice::from_raw_parts_mut(self.as_mut_ptr().add(offset).cast(), columns.len()) }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;

    #[test]
    fn a_layout_whose_size_overflows_is_refused() {
        let huge = 1 << 62;
        for (rows, columns, stride) in [(huge + 1, 1, 1), (2, 1, huge), (1, huge, huge)] {
            let input = || Input::strided(&[0f32; 4], rows, columns, stride).layout();
            let output = || Output::strided(&mut [0f32; 4], rows, columns, stride).layout();
            for panic in [catch_unwind(input).unwrap_err(), catch_unwind(output).unwrap_err()] {
                assert!(panic.downcast::<String>().unwrap().contains("does not fit"));
            }
        }
    }

    #[test]
    fn a_row_is_a_copy_that_later_writes_do_not_reach() {
        let mut memory = [1f32, 2.0];
        let start = NonNull::from(&mut memory).cast::<f32>();
        let layout = Layout { element: ElementType::F32, rows: 1, columns: 2, stride: 8 };
        // SAFETY: the layout is that of `memory`, which is reached only through `start`.
        let x = unsafe { Input::from_raw(start.cast(), layout, None) };
        let mut scratch = Vec::new();
        let row = x.row_as_f32(0, &mut scratch);
        // SAFETY: as above.
        unsafe { start.write(7.0) };
        assert_eq!(row, [1.0, 2.0]);
        assert_eq!(Vec::from_iter(x.row::<f32>(0).values()), [7.0, 2.0]);
    }
}

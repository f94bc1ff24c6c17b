//! Memory that a client can change at any moment.
//!
//! The compiler assumes that nothing changes behind a Rust slice, so it may read a value twice where
//! the source reads it once. A client could then pass a check with one value and have another used.
//! These types never become slices: their contents can only be copied, to memory or to registers.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{Ordering, compiler_fence};

use bytemuck::Pod;

/// Elements to read, which someone else may be writing.
#[derive(Clone, Copy, Debug)]
pub struct SharedSlice<'a, T> {
    start: NonNull<T>,
    len: usize,
    memory: PhantomData<&'a [T]>,
}

// SAFETY: it only reads plain numbers, and allows for others writing them.
unsafe impl<T: Pod> Send for SharedSlice<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Pod> Sync for SharedSlice<'_, T> {}

impl<'a, T: Pod> SharedSlice<'a, T> {
    /// The `len` elements at `start`.
    ///
    /// # Safety
    /// `start` is aligned, and the elements stay mapped for `'a`.
    #[inline]
    pub unsafe fn from_raw(start: NonNull<T>, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Some of the elements, which must exist.
    #[inline]
    pub fn part(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range lies within this slice.
        unsafe { Self::from_raw(self.start.add(range.start), range.len()) }
    }

    /// Copies all the elements to `out`, which must be as long.
    #[inline]
    pub fn copy_to(&self, out: &mut [T]) {
        assert_eq!(out.len(), self.len);
        // SAFETY: both have `len` elements, and any bits are a valid `T`.
        unsafe { out.as_mut_ptr().copy_from(self.start.as_ptr(), self.len) };
        // Keeps the compiler from serving later reads of the copy from the original.
        compiler_fence(Ordering::SeqCst);
    }

    /// Each whole run of `N` elements by value, which a vector loop can keep in registers. These
    /// are for arithmetic only, since the compiler may read them twice.
    #[inline(always)]
    pub fn runs<const N: usize>(self) -> impl Iterator<Item = [T; N]> + use<'a, T, N> {
        // SAFETY: the run is within the slice, and any bits are valid elements.
        (0..self.len / N).map(move |run| unsafe { self.start.cast::<[T; N]>().add(run).read() })
    }

    /// The elements after the last whole run of `len`.
    #[inline]
    pub fn remainder(&self, len: usize) -> Self {
        self.part(self.len / len * len..self.len)
    }

    /// The first element, for a kernel that loads into registers.
    #[inline]
    pub fn as_ptr(&self) -> *const T {
        self.start.as_ptr()
    }

    /// Each element, read exactly once. Use this for values that become indices.
    pub fn values(self) -> impl ExactSizeIterator<Item = T> + use<'a, T> {
        // SAFETY: the index is within the slice, and any bits are a valid `T`.
        (0..self.len).map(move |index| unsafe { self.start.add(index).read_volatile() })
    }
}

impl<'a, T: Pod> From<&'a [T]> for SharedSlice<'a, T> {
    fn from(values: &'a [T]) -> Self {
        // SAFETY: a slice is aligned, and is borrowed for `'a`.
        unsafe { Self::from_raw(NonNull::from(values).cast(), values.len()) }
    }
}

/// Elements to write, which someone else may be reading or writing.
#[derive(Debug)]
pub struct SharedSliceMut<'a, T> {
    start: NonNull<T>,
    len: usize,
    memory: PhantomData<&'a mut [T]>,
}

impl<T: Pod> SharedSliceMut<'_, T> {
    /// The `len` elements at `start`.
    ///
    /// # Safety
    /// As [`SharedSlice::from_raw`]. They are writable, and this process has no other view of them.
    #[inline]
    pub unsafe fn from_raw(start: NonNull<T>, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    /// Sets the elements to `values`, which must be as long.
    #[inline]
    pub fn copy_from(&mut self, values: &[T]) {
        assert_eq!(values.len(), self.len);
        // SAFETY: both have `len` elements.
        unsafe { self.start.as_ptr().copy_from(values.as_ptr(), self.len) };
    }

    /// Sets every element.
    #[inline]
    pub fn fill(&mut self, value: T) {
        // SAFETY: the index is within the slice.
        (0..self.len).for_each(|index| unsafe { self.start.add(index).write(value) });
    }
}

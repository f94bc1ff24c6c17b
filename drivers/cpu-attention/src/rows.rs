//! Lists of an operand's rows.
//!
//! Rows are seldom evenly spaced: masked cells are left out, and queries come from several heads.
//! So routines take a list of addresses. Whoever makes a list vouches for the memory, once.

use std::mem::MaybeUninit;
use std::ops::Range;

use bytemuck::Pod;
use ork_graph::DataType;

use crate::tiling::TILE;

/// The bytes that this many elements take.
#[inline(always)]
pub fn bytes_of(ty: DataType, elements: usize) -> usize {
    if ty.is_quantised() { elements / 32 * ty.block_bytes() } else { elements * ty.block_bytes() }
}

/// Room for the addresses of up to [`TILE`] rows.
pub struct RowList([MaybeUninit<*mut u8>; TILE]);

impl RowList {
    pub fn new() -> Self {
        Self([MaybeUninit::uninit(); TILE])
    }

    /// Lists the first [`TILE`] of some rows.
    ///
    /// # Safety
    /// Each has `len` elements of the type, and stays valid while the result is in use.
    #[inline]
    pub unsafe fn fill(
        &mut self,
        ty: DataType,
        len: usize,
        starts: impl Iterator<Item = *mut u8>,
    ) -> Rows<'_> {
        let (mut count, mut last) = (0, std::ptr::null_mut());
        for (slot, start) in self.0.iter_mut().zip(starts) {
            (count, last) = (count + 1, *slot.write(start));
        }
        let listed = &mut self.0[..usize::next_multiple_of(count, 4)];
        listed[count..].fill(MaybeUninit::new(last));
        // SAFETY: all of those were just written.
        Rows { starts: unsafe { listed.assume_init_ref() }, count, offset: 0, ty, len }
    }

    /// Lists rows of scratch memory that lie end to end.
    pub fn of<'a, T: Pod>(&'a mut self, ty: DataType, len: usize, elements: &'a [T]) -> Rows<'a> {
        let rows = bytemuck::cast_slice::<T, u8>(elements).chunks_exact(bytes_of(ty, len));
        // SAFETY: the rows are within the slice, which stays borrowed.
        unsafe { self.fill(ty, len, rows.map(|row| row.as_ptr().cast_mut())) }
    }
}

/// Valid rows of one type and length, which a client may be changing.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    /// The last is repeated, to make whole fours.
    starts: &'a [*mut u8],
    count: usize,
    offset: usize,
    ty: DataType,
    len: usize,
}

impl Rows<'_> {
    #[inline(always)]
    pub fn count(&self) -> usize {
        self.count
    }

    #[inline(always)]
    pub fn ty(&self) -> DataType {
        self.ty
    }

    /// The elements in each row.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The bytes in each row.
    #[inline(always)]
    pub fn bytes(&self) -> usize {
        bytes_of(self.ty, self.len)
    }

    #[inline(always)]
    pub fn start(&self, row: usize) -> *mut u8 {
        self.starts[row].wrapping_add(self.offset)
    }

    /// The bits of one f16. They are read exactly once, so that they can steer a count.
    #[inline(always)]
    pub fn bits(&self, row: usize, column: usize) -> u16 {
        assert!(self.ty == DataType::F16 && column < self.len);
        // SAFETY: the row has that element.
        unsafe { self.start(row).cast::<u16>().add(column).read_volatile() }
    }

    /// The start of each row.
    #[inline(always)]
    pub fn starts(&self) -> impl Iterator<Item = *mut u8> {
        self.starts[..self.count].iter().map(|start| start.wrapping_add(self.offset))
    }

    /// The same in fours. The last row stands in for those that the last four lacks.
    #[inline(always)]
    pub fn fours(&self) -> impl Iterator<Item = [*mut u8; 4]> {
        self.starts
            .as_chunks()
            .0
            .iter()
            .map(|four| four.map(|start: *mut u8| start.wrapping_add(self.offset)))
    }

    /// The rows that are this much further on, such as another head's.
    ///
    /// # Safety
    /// Those are valid too.
    pub unsafe fn shifted(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }

    /// Some columns of each row, in whole blocks.
    pub fn columns(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { offset: self.offset + bytes_of(self.ty, range.start), len: range.len(), ..self }
    }

    /// Whether the routines that stream rows can read these without a converted copy.
    pub fn can_stream(&self) -> bool {
        matches!(self.ty, DataType::F32 | DataType::F16) && self.len.is_multiple_of(16)
    }
}

/// Rows of f32 that one job writes.
#[derive(Clone, Copy)]
pub struct Results<'a>(Rows<'a>);

impl<'a> Results<'a> {
    /// # Safety
    /// The rows are writable, and no other thread has them.
    pub unsafe fn new(rows: Rows<'a>) -> Self {
        assert_eq!(rows.ty, DataType::F32);
        Self(rows)
    }

    #[inline(always)]
    pub fn rows(self) -> Rows<'a> {
        self.0
    }
}

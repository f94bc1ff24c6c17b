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
        let count = self.0.iter_mut().zip(starts).map(|(slot, start)| slot.write(start)).count();
        // SAFETY: that many were just written.
        Rows { starts: unsafe { self.0[..count].assume_init_ref() }, offset: 0, ty, len }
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
    starts: &'a [*mut u8],
    offset: usize,
    ty: DataType,
    len: usize,
}

impl Rows<'_> {
    #[inline(always)]
    pub fn count(&self) -> usize {
        self.starts.len()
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

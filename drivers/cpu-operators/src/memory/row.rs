//! Evenly spaced elements of any type.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use ork_driver_api::BadIndex;
use ork_graph::DataType;
use ork_simd::Simd;

use super::Floats;

/// The most elements that are converted at once. A few such buffers stay in the first-level cache.
pub const CHUNK: usize = 1024;

/// Room on the stack for one of [`chunks`].
#[repr(align(64))]
pub struct Buffer(MaybeUninit<[f32; CHUNK]>);

impl Buffer {
    /// Clearing it would cost more than most rows do, so each user writes it before reading it.
    #[inline(always)]
    pub const fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    #[inline(always)]
    pub fn row(&mut self, ty: DataType, len: usize) -> Row<'_> {
        assert!(len <= CHUNK && len / ty.block_elements() * ty.block_bytes() <= size_of::<Self>());
        // SAFETY: it fits, and borrows the buffer.
        unsafe { Row::new(self.0.as_mut_ptr().cast(), ty, len, ty.block_bytes()) }
    }

    #[inline(always)]
    pub fn floats(&mut self, len: usize) -> Floats<'_> {
        self.row(DataType::F32, len).floats()
    }
}

/// Cuts a length into ranges that fit a [`Buffer`].
#[inline(always)]
pub fn chunks(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len.div_ceil(CHUNK)).map(move |chunk| chunk * CHUNK..len.min((chunk + 1) * CHUNK))
}

/// Evenly spaced elements. Those of a quantised type are dense, and whole blocks.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub(super) start: *mut u8,
    pub(super) ty: DataType,
    pub(super) len: usize,
    /// Bytes from one element, or block, to the next.
    pub(super) stride: usize,
    memory: PhantomData<&'a [u8]>,
}

impl<'a> Row<'a> {
    /// # Safety
    /// The elements that are used are valid and aligned for `'a`.
    #[inline(always)]
    pub(super) unsafe fn new(start: *mut u8, ty: DataType, len: usize, stride: usize) -> Self {
        Self { start, ty, len, stride, memory: PhantomData }
    }

    /// f32 zeros, which are only to be read.
    pub fn zeros(len: usize) -> Self {
        static ZERO: f32 = 0.0;
        // SAFETY: every element is that one.
        unsafe { Self::new((&raw const ZERO).cast_mut().cast(), DataType::F32, len, 0) }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn ty(self) -> DataType {
        self.ty
    }

    #[inline(always)]
    pub fn is_dense(self) -> bool {
        self.stride == self.ty.block_bytes()
    }

    /// The bytes that so many elements move a row's start on.
    #[inline(always)]
    pub(super) fn distance(self, elements: usize) -> usize {
        if self.ty.is_quantised() {
            assert!(elements.is_multiple_of(32));
            elements / 32 * self.stride
        } else {
            elements * self.stride
        }
    }

    #[inline(always)]
    pub fn part(self, Range { start, end }: Range<usize>) -> Self {
        assert!(start <= end && end <= self.len);
        Self { start: self.start.wrapping_add(self.distance(start)), len: end - start, ..self }
    }

    /// The first element, so many times.
    #[inline(always)]
    pub fn first_repeated(self, len: usize) -> Self {
        assert!(self.len > 0 && !self.ty.is_quantised());
        Self { len, stride: 0, ..self }
    }

    /// The row itself, if it is dense f32.
    #[inline(always)]
    pub fn as_floats(self) -> Option<Floats<'a>> {
        // SAFETY: the elements are valid, and lie end to end.
        let floats = unsafe { Floats::new(self.start.cast(), self.len) };
        (self.ty == DataType::F32 && self.stride == size_of::<f32>()).then_some(floats)
    }

    /// For a row that is known to be dense f32.
    #[inline(always)]
    pub fn floats(self) -> Floats<'a> {
        self.as_floats().expect("the operator was checked to have dense f32 rows")
    }

    /// The row as floats: itself, or else a copy in the buffer.
    #[inline(always)]
    pub fn read<S: Simd>(self, s: S, buffer: &'a mut Buffer) -> Floats<'a> {
        self.as_floats().unwrap_or_else(|| {
            let copy = buffer.floats(self.len);
            copy.row().copy_from(s, self);
            copy
        })
    }

    /// Lets `fill` write the row as floats: directly, or else by way of the buffer.
    #[inline(always)]
    pub fn write<S: Simd>(self, s: S, buffer: &mut Buffer, fill: impl FnOnce(Floats)) {
        let direct = self.as_floats();
        let floats = direct.unwrap_or_else(|| buffer.floats(self.len));
        fill(floats);
        if direct.is_none() {
            self.copy_from(s, floats.row());
        }
    }

    /// An i32 or i64 element. It is read exactly once, so a later check of it holds.
    #[inline(always)]
    pub fn integer(self, at: usize) -> i64 {
        assert!(at < self.len);
        let element = self.start.wrapping_add(at * self.stride);
        // SAFETY: the element is within the row, and has this type.
        unsafe {
            match self.ty {
                DataType::I32 => element.cast::<i32>().read_volatile().into(),
                DataType::I64 => element.cast::<i64>().read_volatile(),
                _ => unreachable!("the operator was checked to have integers here"),
            }
        }
    }

    /// An element as an index, which must be below `limit`.
    #[inline(always)]
    pub fn index(self, at: usize, limit: usize) -> Result<usize, BadIndex> {
        checked(self.integer(at), 0, limit)
    }

    /// As [`Row::index`], where -1 stands for none.
    #[inline(always)]
    pub fn optional_index(self, at: usize, limit: usize) -> Result<Option<usize>, BadIndex> {
        match self.integer(at) {
            -1 => Ok(None),
            index => checked(index, -1, limit).map(Some),
        }
    }

    /// Sends each element of `from`, which has the same type, to the place that `ids` gives for it.
    pub fn scatter_from(self, from: Row, ids: Row) -> Result<(), BadIndex> {
        fn each<T>(from: Row, ids: Row, to: Row) -> Result<(), BadIndex> {
            assert!(to.ty == from.ty && to.ty.block_bytes() == size_of::<T>());
            for at in 0..from.len {
                let index = ids.index(at, to.len)?;
                // SAFETY: both elements are within their rows, and have the size of a `T`.
                unsafe {
                    let value = from.start.add(at * from.stride).cast::<T>().read();
                    to.start.add(index * to.stride).cast::<T>().write(value);
                }
            }
            Ok(())
        }

        match self.ty.block_bytes() {
            1 => each::<u8>(from, ids, self),
            2 => each::<u16>(from, ids, self),
            4 => each::<u32>(from, ids, self),
            _ => each::<u64>(from, ids, self),
        }
    }

    /// Sets an i32 element.
    #[inline(always)]
    pub fn set_integer(self, at: usize, value: i32) {
        assert!(at < self.len && self.ty == DataType::I32);
        // SAFETY: the element is within the row, and has this type.
        unsafe { self.start.add(at * self.stride).cast::<i32>().write(value) }
    }
}

#[inline(always)]
fn checked(index: i64, lowest: i64, limit: usize) -> Result<usize, BadIndex> {
    let allowed = lowest..limit.cast_signed() as i64;
    usize::try_from(index).ok().filter(|&index| index < limit).ok_or(BadIndex { index, allowed })
}

impl<'a> Floats<'a> {
    #[inline(always)]
    pub fn row(self) -> Row<'a> {
        // SAFETY: it is the same memory.
        unsafe { Row::new(self.start.cast(), DataType::F32, self.len, size_of::<f32>()) }
    }
}

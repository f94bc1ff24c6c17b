//! The views of a graph, bound to memory.
//!
//! As with [`Input`](crate::Input), a client may change that memory at any time. So nothing that
//! is read from it may become an index or a length before it has been copied and checked.

use std::marker::PhantomData;
use std::ops::Range;

use ork_graph::Layout;

/// An operand of a node.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a> {
    start: *mut u8,
    layout: Layout,
    memory: PhantomData<&'a [u8]>,
}

// SAFETY: it is only an address. Whoever goes through it vouches that threads write distinct rows.
unsafe impl Send for Tensor<'_> {}
// SAFETY: as above.
unsafe impl Sync for Tensor<'_> {}

impl Tensor<'_> {
    /// A view whose first element is, or would be, at `start`.
    ///
    /// A value that is fused away has memory only for the rows that are being worked on, so `start`
    /// need not point at anything. Each use of a tensor says which rows must be valid.
    #[inline]
    pub fn new(start: *mut u8, layout: Layout) -> Self {
        Self { start, layout, memory: PhantomData }
    }

    /// Its type, sizes and strides.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The start of the row at this position along axes 1, 2 and 3.
    #[inline]
    pub fn row_at(&self, position: [usize; 3]) -> *mut u8 {
        self.start.wrapping_add(self.layout.row_offset(position))
    }
}

/// An index that a node read, and that was out of range.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("index {index} is out of range: it must be from {} to {}", allowed.start, allowed.end - 1)]
pub struct BadIndex {
    /// The index.
    pub index: i64,
    /// What it could have been.
    pub allowed: Range<i64>,
}

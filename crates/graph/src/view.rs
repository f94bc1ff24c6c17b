//! The operands of nodes.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{DataType, Layout};

/// A session's name for memory that it shares with the daemon.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RegionId(pub u64);

/// A session's name for a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WeightId(pub u64);

/// What a view looks into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Memory {
    /// The client's memory: for inputs, results, and state that outlasts a run.
    Region(RegionId),
    /// The entry of [`Graph::temporaries`](crate::Graph::temporaries) with this index. The daemon
    /// places it, or fuses it away. It holds nothing until a node of the same run has written it.
    Temporary(usize),
}

/// An array in some memory. On the wire it is `[memory, offset, type, sizes, strides]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Encoded", into = "Encoded")]
pub struct View {
    /// Where it lies.
    pub memory: Memory,
    /// Bytes before the first element.
    pub offset: usize,
    /// Its type, sizes and strides.
    pub layout: Layout,
}

type Encoded = (Memory, usize, DataType, [usize; 4], [usize; 4]);

impl View {
    /// The bytes from its first element to the end of its last, gaps included.
    #[inline]
    pub fn bytes(&self) -> Range<usize> {
        self.offset..self.offset.saturating_add(self.layout.span())
    }

    /// Whether their [`View::bytes`] have any in common.
    #[inline]
    pub fn overlaps(&self, other: &Self) -> bool {
        self.memory == other.memory && {
            let (mine, theirs) = (self.bytes(), other.bytes());
            mine.start.max(theirs.start) < mine.end.min(theirs.end)
        }
    }

    /// Whether both have the same elements in the same places.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.memory, self.offset) == (other.memory, other.offset)
            && self.layout.is_same(&other.layout)
    }

    /// The same elements with other sizes.
    ///
    /// # Panics
    /// Unless the elements lie end to end, and their number stays the same.
    #[must_use]
    pub fn reshaped(self, sizes: &[usize]) -> Self {
        let layout = Layout::dense(self.layout.ty, sizes);
        assert!(
            self.layout.is_dense() && layout.elements() == self.layout.elements(),
            "cannot reshape {:?} to {sizes:?}",
            self.layout
        );
        Self { layout, ..self }
    }

    /// The same with two axes exchanged.
    #[must_use]
    pub fn transposed(mut self, axis: usize, other: usize) -> Self {
        self.layout.sizes.swap(axis, other);
        self.layout.strides.swap(axis, other);
        self
    }

    /// Part of one axis.
    ///
    /// # Panics
    /// If the axis does not have that range, or it starts inside a block.
    #[must_use]
    pub fn part(mut self, axis: usize, range: Range<usize>) -> Self {
        let unit = if axis == 0 { self.layout.ty.block_elements() } else { 1 };
        assert!(range.end <= self.layout.sizes[axis] && range.start.is_multiple_of(unit));
        self.offset += range.start / unit * self.layout.strides[axis];
        self.layout.sizes[axis] = range.len();
        self
    }
}

impl From<Encoded> for View {
    fn from((memory, offset, ty, sizes, strides): Encoded) -> Self {
        Self { memory, offset, layout: Layout { ty, sizes, strides } }
    }
}

impl From<View> for Encoded {
    fn from(View { memory, offset, layout }: View) -> Self {
        (memory, offset, layout.ty, layout.sizes, layout.strides)
    }
}

//! Where the elements of a four-dimensional array lie.

use std::fmt;

use ork_tensor::ElementType;
use serde::{Deserialize, Serialize};
use strum::Display;

/// The type of a view's elements. The last two are GGUF's blocks of 32, for KV caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs, reason = "the names are Rust's and GGUF's own")]
pub enum DataType {
    F32,
    F16,
    BF16,
    I8,
    I32,
    I64,
    Q8_0,
    Q4_0,
}

impl DataType {
    /// Elements in the smallest piece that has an address of its own.
    #[inline]
    pub const fn block_elements(self) -> usize {
        match self {
            Self::Q8_0 | Self::Q4_0 => 32,
            _ => 1,
        }
    }

    /// Bytes in that piece.
    #[inline]
    pub const fn block_bytes(self) -> usize {
        match self {
            Self::I8 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
            Self::Q8_0 => 34,
            Self::Q4_0 => 18,
        }
    }

    /// Offsets and strides are multiples of this.
    pub const fn alignment(self) -> usize {
        if self.is_quantised() { 2 } else { self.block_bytes() }
    }

    /// Whether it is f32, f16 or bf16.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// Whether it is q8_0 or q4_0.
    #[inline]
    pub const fn is_quantised(self) -> bool {
        self.block_elements() > 1
    }

    /// The same type as the operand of a product, if it can be one.
    pub const fn element(self) -> Option<ElementType> {
        match self {
            Self::F32 => Some(ElementType::F32),
            Self::F16 => Some(ElementType::F16),
            Self::BF16 => Some(ElementType::BF16),
            Self::I8 => Some(ElementType::I8),
            Self::I32 => Some(ElementType::I32),
            Self::I64 | Self::Q8_0 | Self::Q4_0 => None,
        }
    }
}

impl From<ElementType> for DataType {
    fn from(element: ElementType) -> Self {
        match element {
            ElementType::F16 => Self::F16,
            ElementType::BF16 => Self::BF16,
            ElementType::I8 => Self::I8,
            ElementType::I32 => Self::I32,
            _ => Self::F32,
        }
    }
}

/// A type, four sizes and four strides.
///
/// Axis 0 comes first and changes fastest, so a matrix of M rows of K is `[K, M, 1, 1]`. A *row*
/// runs along axis 0, and rows are numbered through axes 1, 2 and 3 in that order.
///
/// Sizes that overflow saturate, and then fit in no memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The elements' type.
    pub ty: DataType,
    /// Elements along each axis.
    pub sizes: [usize; 4],
    /// Bytes from one element to the next along each axis; along axis 0, from one block to the
    /// next. The stride of an axis of size 1 means nothing.
    pub strides: [usize; 4],
}

impl Layout {
    /// Elements end to end. Sizes that are left out are 1.
    ///
    /// # Panics
    /// If there are more than four sizes.
    #[inline]
    pub fn dense(ty: DataType, given: &[usize]) -> Self {
        let mut layout = Self { ty, sizes: [1; 4], strides: [ty.block_bytes(); 4] };
        layout.sizes[..given.len()].copy_from_slice(given);
        let counts = layout.counts();
        for axis in 1..4 {
            layout.strides[axis] = layout.strides[axis - 1].saturating_mul(counts[axis - 1]);
        }
        layout
    }

    /// The sizes, with axis 0 in blocks.
    #[inline]
    fn counts(&self) -> [usize; 4] {
        let [columns, a, b, c] = self.sizes;
        [if self.ty.is_quantised() { columns / 32 } else { columns }, a, b, c]
    }

    /// The number of rows.
    #[inline]
    pub fn rows(&self) -> usize {
        self.sizes[1].saturating_mul(self.sizes[2]).saturating_mul(self.sizes[3])
    }

    /// The number of elements.
    #[inline]
    pub fn elements(&self) -> usize {
        self.sizes[0].saturating_mul(self.rows())
    }

    /// Bytes from the first element to the end of the last, gaps included.
    #[inline]
    pub fn span(&self) -> usize {
        let counts = self.counts();
        if counts.contains(&0) {
            return 0;
        }
        let reach = |axis: usize| (counts[axis] - 1).saturating_mul(self.strides[axis]);
        (0..4).map(reach).fold(self.ty.block_bytes(), usize::saturating_add)
    }

    /// The position along axes 1, 2 and 3 of the row with this number.
    #[inline]
    pub fn row_position(&self, row: usize) -> [usize; 3] {
        let [_, first, second, _] = self.sizes;
        [row % first, row / first % second, row / first / second]
    }

    /// Bytes from the first element to the start of the row at this position.
    #[inline]
    pub fn row_offset(&self, [i, j, k]: [usize; 3]) -> usize {
        i * self.strides[1] + j * self.strides[2] + k * self.strides[3]
    }

    /// Whether each row's elements lie end to end.
    #[inline]
    pub fn has_dense_rows(&self) -> bool {
        self.counts()[0] == 1 || self.strides[0] == self.ty.block_bytes()
    }

    /// Whether all elements lie end to end, in order.
    pub fn is_dense(&self) -> bool {
        self.is_same(&Self::dense(self.ty, &self.sizes))
    }

    /// Whether both put every element in the same place.
    pub fn is_same(&self, other: &Self) -> bool {
        let counts = self.counts();
        (self.ty, self.sizes) == (other.ty, other.sizes)
            && (0..4).all(|axis| counts[axis] == 1 || self.strides[axis] == other.strides[axis])
    }

    /// The bytes from each row to the next, if that is the same for all, so that they are a matrix.
    #[inline]
    pub fn row_stride(&self) -> Option<usize> {
        let mut axes = (1..4).filter(|&axis| self.sizes[axis] > 1);
        let Some(first) = axes.next() else {
            return Some(self.counts()[0].saturating_mul(self.ty.block_bytes()));
        };
        let mut next = self.strides[first].saturating_mul(self.sizes[first]);
        for axis in axes {
            if self.strides[axis] != next {
                return None;
            }
            next = next.saturating_mul(self.sizes[axis]);
        }
        Some(self.strides[first])
    }

    /// Whether two elements might share a byte. Axes that interleave are taken to do so.
    pub fn may_overlap_itself(&self) -> bool {
        let counts = self.counts();
        let mut axes = [0, 1, 2, 3];
        axes.sort_unstable_by_key(|&axis| self.strides[axis]);
        let mut span = self.ty.block_bytes();
        axes.into_iter().filter(|&axis| counts[axis] > 1).any(|axis| {
            let overlaps = self.strides[axis] < span;
            span = span.saturating_add((counts[axis] - 1).saturating_mul(self.strides[axis]));
            overlaps
        })
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {:?}", self.ty, self.sizes)
    }
}

//! A node's operands, and the ways to walk through their rows.

use std::ops::Range;

use ork_driver_api::Tensor;
use ork_graph::{DataType, Layout};

use super::{Floats, Grid, Row};

/// Where a row is along axes 1, 2 and 3.
pub type Position = [usize; 3];

/// The operands of one call.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    inputs: &'a [Tensor<'a>],
    output: &'a Tensor<'a>,
}

impl<'a> Operands<'a> {
    /// # Safety
    /// Every row that the operator goes on to use is valid and aligned for `'a`, and those of the
    /// output are writable.
    pub unsafe fn new(inputs: &'a [Tensor<'a>], output: &'a Tensor<'a>) -> Self {
        Self { inputs, output }
    }

    #[inline]
    pub fn input(self, index: usize) -> Operand<'a> {
        Operand(&self.inputs[index])
    }

    #[inline]
    pub fn output(self) -> Operand<'a> {
        Operand(self.output)
    }
}

/// A tensor whose rows can be used.
#[derive(Clone, Copy)]
pub struct Operand<'a>(&'a Tensor<'a>);

impl<'a> Operand<'a> {
    #[inline]
    pub fn layout(self) -> &'a Layout {
        self.0.layout()
    }

    #[inline]
    pub fn sizes(self) -> [usize; 4] {
        self.layout().sizes
    }

    #[inline(always)]
    pub fn row(self, at: Position) -> Row<'a> {
        let Layout { ty, sizes, strides } = *self.layout();
        assert!(at[0] < sizes[1] && at[1] < sizes[2] && at[2] < sizes[3]);
        let is_dense = sizes[0] == 1 || ty.is_quantised();
        let stride = if is_dense { ty.block_bytes() } else { strides[0] };
        // SAFETY: the row is within the layout, and whoever made the operands vouched for it.
        unsafe { Row::new(self.0.row_at(at), ty, sizes[0], stride) }
    }

    /// The row at a position in this operand's endless repetition.
    #[inline(always)]
    pub fn tiled_row(self, at: Position) -> Row<'a> {
        self.row(self.wrapped(at))
    }

    /// Up to so many rows of that repetition along axis 1: as many as are evenly spaced.
    #[inline(always)]
    pub fn tiled_grid(self, at: Position, most: usize) -> Grid<'a> {
        let at = self.wrapped(at);
        match self.sizes()[1] {
            1 => Grid::repeating(self.row(at), most),
            rows => self.grid(at, most.min(rows - at[0])),
        }
    }

    /// So many rows along axis 1, from a position on.
    #[inline(always)]
    pub fn grid(self, at: Position, rows: usize) -> Grid<'a> {
        self.grid_along(1, at, rows)
    }

    /// The same along axis 1, 2 or 3.
    #[inline(always)]
    pub fn grid_along(self, axis: usize, at: Position, rows: usize) -> Grid<'a> {
        assert!(at[axis - 1] + rows <= self.sizes()[axis]);
        // SAFETY: as for each of the rows.
        unsafe { Grid::new(self.row(at), rows, self.layout().strides[axis]) }
    }

    /// All of an operand that is dense f32.
    pub fn all_floats(self) -> Floats<'a> {
        let layout = self.layout();
        assert!(
            layout.ty == DataType::F32 && layout.span() == layout.elements() * size_of::<f32>()
        );
        // SAFETY: they are the bytes from the first element to the last.
        unsafe { Floats::new(self.0.row_at([0; 3]).cast(), layout.elements()) }
    }

    /// The positions of the rows with these numbers.
    #[inline(always)]
    pub fn positions(self, rows: Range<usize>) -> impl Iterator<Item = Position> {
        let mut next = self.position(rows.start);
        rows.map(move |_| self.advance(&mut next, 1))
    }

    /// Splits the rows with these numbers into runs along axis 1: a first position and a count.
    #[inline]
    pub fn runs(self, rows: Range<usize>) -> impl Iterator<Item = (Position, usize)> {
        let (mut next, mut left) = (self.position(rows.start), rows.len());
        std::iter::from_fn(move || {
            let count = left.min(self.sizes()[1] - next[0]);
            left -= count;
            (count > 0).then(|| (self.advance(&mut next, count), count))
        })
    }

    /// Lends the same elements, in the same order, in as few axes as can hold them.
    #[inline]
    pub fn with_merged_axes(self, use_it: impl FnOnce(Operand)) {
        let Layout { ty, sizes, strides } = *self.layout();
        let mut merged = Layout { ty, sizes: [1; 4], strides: [ty.block_bytes(); 4] };
        // The last axis in use, and the stride that would continue it.
        let (mut last, mut onward) = (0, 0);
        for axis in (0..4).filter(|&axis| sizes[axis] > 1) {
            let is_blocks = axis == 0 && ty.is_quantised();
            if merged.sizes[last] > 1 && strides[axis] == onward {
                merged.sizes[last] *= sizes[axis];
            } else {
                last += usize::from(merged.sizes[last] > 1);
                (merged.sizes[last], merged.strides[last]) = (sizes[axis], strides[axis]);
            }
            onward = if is_blocks {
                sizes[0] / ty.block_elements() * ty.block_bytes()
            } else {
                strides[axis].wrapping_mul(sizes[axis])
            };
        }
        use_it(Operand(&Tensor::new(self.0.row_at([0; 3]), merged)));
    }

    #[inline(always)]
    pub fn position(self, row: usize) -> Position {
        if row < self.sizes()[1] { [row, 0, 0] } else { self.layout().row_position(row) }
    }

    #[inline(always)]
    fn wrapped(self, at: Position) -> Position {
        // Nearly every axis is whole or has one row, and neither needs a division.
        let wrap = |axis: usize| match self.sizes()[axis + 1] {
            1 => 0,
            size if at[axis] < size => at[axis],
            size => at[axis] % size,
        };
        [wrap(0), wrap(1), wrap(2)]
    }

    /// Moves a position on, at most to the end of axis 1, and returns what it was.
    #[inline(always)]
    fn advance(self, at: &mut Position, rows: usize) -> Position {
        let ([a, b, c], [_, first, second, _]) = (*at, self.sizes());
        *at = match (a + rows < first, b + 1 < second) {
            (true, _) => [a + rows, b, c],
            (false, true) => [0, b + 1, c],
            (false, false) => [0, 0, c + 1],
        };
        [a, b, c]
    }
}

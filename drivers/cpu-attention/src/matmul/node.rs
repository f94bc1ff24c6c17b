//! The operands of a product of views, and where their rows are.

use std::ops::Range;

use ork_driver_api::Tensor;
use ork_graph::DataType;

use crate::ahead::Ahead;
use crate::rows::{RowList, Rows, bytes_of};

/// A checked node.
pub struct Node<'a> {
    a: Tensor<'a>,
    b: Tensor<'a>,
    y: Tensor<'a>,
    /// The length of the rows of `a` and `b`.
    pub depth: usize,
    /// The rows of one plane of `a`, and the queries that meet it.
    pub rows: usize,
    pub queries: usize,
    /// The planes of `a` along axis 2, and of `b` along axis 3.
    pub planes: [usize; 2],
}

impl<'a> Node<'a> {
    /// # Safety
    /// As [`Kernels::run`](crate::Kernels::run).
    pub unsafe fn new(inputs: &[Tensor<'a>], output: &Tensor<'a>) -> Self {
        let ([depth, rows, planes, _], [_, m, b_planes, stacks]) =
            (inputs[0].layout().sizes, inputs[1].layout().sizes);
        let queries = m * (b_planes / planes);
        Self {
            a: inputs[0],
            b: inputs[1],
            y: *output,
            depth,
            rows,
            queries,
            planes: [planes, stacks],
        }
    }

    pub fn type_of_a(&self) -> DataType {
        self.a.layout().ty
    }

    /// What one plane of `a` has of `a`, of `b` and of the result.
    pub fn matrices(&self, [plane, stack]: [usize; 2]) -> [Matrix<'a>; 3] {
        assert!(plane < self.planes[0] && stack < self.planes[1]);
        let [_, m, _, stacks] = self.b.layout().sizes;
        let first = [plane, stack / (stacks / self.a.layout().sizes[3])];
        let queries = |tensor| Matrix {
            tensor,
            first: [plane * (self.queries / m), stack],
            rows: self.queries,
        };
        [Matrix { tensor: self.a, first, rows: self.rows }, queries(self.b), queries(self.y)]
    }
}

/// The rows of some planes that follow one another along axis 2.
pub struct Matrix<'a> {
    tensor: Tensor<'a>,
    /// The first plane's position along axes 2 and 3.
    first: [usize; 2],
    rows: usize,
}

impl Matrix<'_> {
    /// Where each row starts, from this one on.
    fn starts(&self, row: usize) -> impl Iterator<Item = *mut u8> {
        let (height, [plane, stack]) = (self.tensor.layout().sizes[1], self.first);
        let mut next = [row % height, plane + row / height, stack];
        std::iter::repeat_with(move || {
            let start = self.tensor.row_at(next);
            next = if next[0] + 1 < height {
                [next[0] + 1, next[1], stack]
            } else {
                [0, next[1] + 1, stack]
            };
            start
        })
    }

    pub fn part<'l>(
        &'l self,
        list: &'l mut RowList,
        rows: &Range<usize>,
        columns: &Range<usize>,
    ) -> Rows<'l> {
        assert!(rows.end <= self.rows);
        let (layout, starts) = (self.tensor.layout(), self.starts(rows.start).take(rows.len()));
        // SAFETY: the rows are within the tensor.
        unsafe { list.fill(layout.ty, layout.sizes[0], starts) }.columns(columns.clone())
    }

    /// A part to be prefetched, as far as it is in one plane.
    pub fn ahead(&self, rows: &Range<usize>, columns: &Range<usize>) -> Ahead {
        let layout = self.tensor.layout();
        self.starts(rows.start).take(rows.len()).next().map_or(Ahead::NOTHING, |start| Ahead {
            start: start.wrapping_add(bytes_of(layout.ty, columns.start)),
            stride: layout.strides[1],
            rows: rows.len().min(layout.sizes[1] - rows.start % layout.sizes[1]),
            bytes: bytes_of(layout.ty, columns.len()),
        })
    }
}

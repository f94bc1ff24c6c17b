//! Operators that move elements to places that their shapes fix.

use std::ops::Range;

use ork_simd::Simd;

use crate::memory::{Grid, Operand, Position, Row};

/// The two sides may be cut into rows differently. So each step takes the longest piece that is
/// within a row on both, as many times over as both can give it at even spacing.
pub fn copy<S: Simd>(s: S, x: Operand, y: Operand, rows: Range<usize>) {
    let (mut next, end) = (rows.start * y.sizes()[0], rows.end * y.sizes()[0]);
    x.with_merged_axes(|x| {
        y.with_merged_axes(|y| {
            while next < end {
                let (from, to) = (Place::of(x, next), Place::of(y, next));
                let columns = from.rest.len().min(to.rest.len()).min(end - next);
                let pieces =
                    from.pieces(columns).min(to.pieces(columns)).min((end - next) / columns);
                to.grid(columns, pieces).copy_from(s, from.grid(columns, pieces));
                next += columns * pieces;
            }
        });
    });
}

/// An element of an operand.
struct Place<'a> {
    operand: Operand<'a>,
    at: Position,
    /// Its row, from it on.
    rest: Row<'a>,
}

impl<'a> Place<'a> {
    fn of(operand: Operand<'a>, element: usize) -> Self {
        let len = operand.sizes()[0];
        let at = operand.position(element / len);
        Self { operand, at, rest: operand.row(at).part(element % len..len) }
    }

    /// How many pieces of this length follow at even spacing: whole rows, or parts of this one.
    fn pieces(&self, columns: usize) -> usize {
        let [len, rows, ..] = self.operand.sizes();
        if columns == len { rows - self.at[0] } else { self.rest.len() / columns }
    }

    fn grid(&self, columns: usize, pieces: usize) -> Grid<'a> {
        if columns == self.operand.sizes()[0] {
            self.operand.grid(self.at, pieces)
        } else {
            Grid::cut_from(self.rest, columns, pieces)
        }
    }
}

pub fn concat<S: Simd>(s: S, axis: usize, x: Operand, b: Operand, y: Operand, rows: Range<usize>) {
    let seam = x.sizes()[axis];
    if axis == 0 {
        for (at, count) in y.runs(rows) {
            let to = y.grid(at, count);
            to.columns(0..seam).copy_from(s, x.grid(at, count));
            to.columns(seam..y.sizes()[0]).copy_from(s, b.grid(at, count));
        }
        return;
    }
    for at in y.positions(rows) {
        let mut in_b = at;
        in_b[axis - 1] = at[axis - 1].wrapping_sub(seam);
        y.row(at).copy_from(s, if at[axis - 1] < seam { x.row(at) } else { b.row(in_b) });
    }
}

pub fn repeat<S: Simd>(s: S, x: Operand, y: Operand, rows: Range<usize>) {
    let (columns, times) = (x.sizes()[0], y.sizes()[0] / x.sizes()[0]);
    for at in y.positions(rows) {
        let to = Grid::cut_from(y.row(at), columns, times);
        to.copy_from(s, Grid::repeating(x.tiled_row(at), times));
    }
}

pub fn pad<S: Simd>(s: S, before: [usize; 4], x: Operand, y: Operand, rows: Range<usize>) {
    let clear = |row: Row| row.copy_from(s, Row::zeros(row.len()));
    let inside = before[0]..before[0] + x.sizes()[0];
    for at in y.positions(rows) {
        let in_x: Position = std::array::from_fn(|axis| at[axis].wrapping_sub(before[axis + 1]));
        let row = y.row(at);
        if (0..3).all(|axis| in_x[axis] < x.sizes()[axis + 1]) {
            clear(row.part(0..inside.start));
            row.part(inside.clone()).copy_from(s, x.row(in_x));
            clear(row.part(inside.end..row.len()));
        } else {
            clear(row);
        }
    }
}

//! For operators that mix elements from all over a row, and so cannot take it in chunks.

use std::ops::Range;

use ork_simd::Simd;

use crate::memory::{Floats, Operand, Position, Scratch};

/// Lets `compute` make each row of `y` from that of `x`, as floats. The two that it gets may be one.
#[inline(always)]
pub fn for_whole_rows<S: Simd>(
    s: S,
    x: Operand,
    y: Operand,
    rows: Range<usize>,
    mut compute: impl FnMut(Position, Floats, Floats),
) {
    let mut scratch = None;
    for at in y.positions(rows) {
        let (x, y) = (x.row(at), y.row(at));
        let to = y.as_floats().unwrap_or_else(|| {
            Floats::of(scratch.get_or_insert_with(Scratch::borrow).slice(y.len()))
        });
        let from = x.as_floats().unwrap_or_else(|| {
            to.row().copy_from(s, x);
            to
        });
        compute(at, from, to);
        if y.as_floats().is_none() {
            y.copy_from(s, to.row());
        }
    }
}

//! For operators that mix elements from all over a row, and so cannot take it in chunks.

use ork_simd::Simd;

use crate::memory::{FloatRows, Floats, Grid, Scratch};

/// Lets `compute` make each row of `y` from that of `x`, as floats. The two that it gets may be one.
/// It runs with the instructions of `s`.
#[inline(always)]
pub fn for_whole_rows<S: Simd>(s: S, x: Grid, y: Grid, compute: impl Fn(Floats, Floats)) {
    let each = |x: FloatRows, y: FloatRows| {
        with_instructions!(
            s,
            for row in 0..y.count() {
                compute(x.row(row), y.row(row));
            }
        );
    };
    match (x.as_float_rows(), y.as_float_rows()) {
        (Some(x), Some(y)) => each(x, y),
        _ => through_scratch(s, x, y, &each),
    }
}

#[inline(never)]
fn through_scratch<S: Simd>(s: S, x: Grid, y: Grid, each: &dyn Fn(FloatRows, FloatRows)) {
    let mut scratch = Scratch::borrow();
    let copy = Floats::of(scratch.slice(y.row(0).len()));
    for row in 0..y.row_count() {
        copy.row().copy_from(s, x.row(row));
        each(FloatRows::one(copy), FloatRows::one(copy));
        y.row(row).copy_from(s, copy.row());
    }
}

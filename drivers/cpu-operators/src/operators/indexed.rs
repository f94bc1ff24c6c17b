//! Operators that move rows to or from places that indices choose.

use std::ops::Range;

use ork_driver_api::BadIndex;
use ork_simd::Simd;

use crate::memory::{Buffer, Operand, Row, chunks};

pub fn gather<S: Simd>(
    s: S,
    table: Operand,
    ids: Operand,
    y: Operand,
    rows: Range<usize>,
) -> Result<(), BadIndex> {
    for at @ [a, b, c] in y.positions(rows) {
        let id = ids.row([b, c, 0]).index(a, table.sizes()[1])?;
        y.row(at).copy_from(s, table.row([id, b, c]));
    }
    Ok(())
}

pub fn scatter<S: Simd>(
    s: S,
    x: Operand,
    ids: Operand,
    y: Operand,
    rows: Range<usize>,
) -> Result<(), BadIndex> {
    let limit = y.sizes()[1];
    for (at @ [a, b, c], count) in x.runs(rows) {
        let (from, to) = (x.grid(at, count), y.grid([0, b, c], limit));
        let ids = ids.tiled_row([b, c, 0]).part(a..a + count);
        if x.sizes()[0] == 1 {
            scatter_elements(s, from.transposed().row(0), ids, to.transposed().row(0))?;
            continue;
        }
        for row in 0..count {
            to.row(ids.index(row, limit)?).copy_from(s, from.row(row));
        }
    }
    Ok(())
}

/// A transposed V cache is written as rows of one element. They are converted together, as one row,
/// and only then sent to their places.
fn scatter_elements<S: Simd>(s: S, x: Row, ids: Row, y: Row) -> Result<(), BadIndex> {
    if x.ty() == y.ty() {
        return y.scatter_from(x, ids);
    }
    let buffer = &mut Buffer::new();
    for chunk in chunks(x.len()) {
        let converted = buffer.row(y.ty(), chunk.len());
        converted.copy_from(s, x.part(chunk.clone()));
        y.scatter_from(converted, ids.part(chunk))?;
    }
    Ok(())
}

//! Norms and sums of rows.

use std::ops::Range;

use ork_graph::Norm;
use ork_simd::Simd;

use super::reduce;
use crate::memory::{Buffer, FloatRows, Floats, Grid, Operand, Row, chunks, transform};

/// A factor is ready some 50 cycles after its row's last load, which is longer than a head takes to
/// read. So this many short rows are measured before any of them is scaled.
const BATCH_ROWS: usize = 16;
const SHORT_ROW: usize = 256;

pub fn normalise<S: Simd>(
    s: S,
    kind: Norm,
    epsilon: f32,
    x: Operand,
    y: Operand,
    rows: Range<usize>,
) {
    for (at, count) in y.runs(rows) {
        let (x, y) = (x.grid(at, count), y.grid(at, count));
        match (kind, x.as_float_rows(), y.as_float_rows()) {
            (Norm::Rms | Norm::L2, Some(x), Some(y)) => {
                with_instructions!(s, uncentred(s, kind, epsilon, x, y));
            }
            _ => with_instructions!(s, in_chunks(s, kind, epsilon, x, y)),
        }
    }
}

/// What a row is multiplied by, given the sum of its squares.
#[inline(always)]
fn factor(kind: Norm, epsilon: f32, squares: f32, len: usize) -> f32 {
    match kind {
        Norm::L2 => 1.0 / squares.sqrt().max(epsilon),
        Norm::Rms | Norm::Layer => 1.0 / (squares / len as f32 + epsilon).sqrt(),
    }
}

/// The common case: no mean, and nothing to convert.
#[inline(always)]
fn uncentred<S: Simd>(s: S, kind: Norm, epsilon: f32, x: FloatRows, y: FloatRows) {
    let len = y.row(0).len();
    let batch = if len <= SHORT_ROW { BATCH_ROWS } else { 1 };
    let (mut factors, mut rows) = ([0.0; BATCH_ROWS], 0..0);
    while rows.end < y.count() {
        rows = rows.end..y.count().min(rows.end + batch);
        for (row, factor_of_row) in rows.clone().zip(&mut factors) {
            let squares = reduce::sum_of_squares(s, x.row(row), 0.0);
            *factor_of_row = factor(kind, epsilon, squares, len);
        }
        for (row, &factor) in rows.clone().zip(&factors) {
            rescale(s, x.row(row), y.row(row), 0.0, factor);
        }
    }
}

#[inline(always)]
fn in_chunks<S: Simd>(s: S, kind: Norm, epsilon: f32, x: Grid, y: Grid) {
    let (buffer, results) = (&mut Buffer::new(), &mut Buffer::new());
    for row in 0..y.row_count() {
        let (x, y) = (x.row(row), y.row(row));
        let mean = match kind {
            Norm::Layer => total(s, x, buffer, inlined!(|x| reduce::sum(s, x))) / x.len() as f32,
            Norm::Rms | Norm::L2 => 0.0,
        };
        let squares = total(s, x, buffer, inlined!(|x| reduce::sum_of_squares(s, x, mean)));
        let factor = factor(kind, epsilon, squares, x.len());
        for chunk in chunks(x.len()) {
            let x = x.part(chunk.clone()).read(s, buffer);
            y.part(chunk).write(s, results, inlined!(|y| rescale(s, x, y, mean, factor)));
        }
    }
}

pub fn sum_rows<S: Simd>(s: S, x: Operand, y: Operand, rows: Range<usize>) {
    /// Up to this length, as in a pool, adding one by one is quicker than filling and folding a vector.
    const SHORT_ROW: usize = 16;
    for (at, count) in y.runs(rows) {
        let (x, y) = (x.grid(at, count), y.grid(at, count));
        match (x.as_float_rows(), y.as_float_rows()) {
            (Some(x), Some(y)) if x.row(0).len() <= SHORT_ROW => (0..count).for_each(|row| {
                let x = x.row(row);
                y.row(row).set(0, (0..x.len()).map(|column| x.get(column)).sum());
            }),
            _ => with_instructions!(s, {
                let buffer = &mut Buffer::new();
                for row in 0..count {
                    let sum = total(s, x.row(row), buffer, inlined!(|x| reduce::sum(s, x)));
                    y.row(row).write(s, buffer, |y| y.set(0, sum));
                }
            }),
        }
    }
}

/// Adds up what `measure` gives for each chunk of a row.
#[inline(always)]
fn total<S: Simd>(s: S, x: Row, buffer: &mut Buffer, measure: impl Fn(Floats) -> f32) -> f32 {
    let mut total = 0.0;
    for chunk in chunks(x.len()) {
        total += measure(x.part(chunk).read(s, buffer));
    }
    total
}

/// With a constant mean of 0, the compiler drops the subtraction.
#[inline(always)]
fn rescale<S: Simd>(s: S, x: Floats, y: Floats, mean: f32, factor: f32) {
    let (mean, factor) = (s.splat_float(mean), s.splat_float(factor));
    transform(s, [x], [y], inlined!(|[x]| [s.fmul(s.fsub(x, mean), factor)]));
}

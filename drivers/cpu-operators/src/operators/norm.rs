//! Norms and sums of rows.

use std::ops::Range;

use ork_graph::Norm;
use ork_simd::Simd;

use super::reduce;
use crate::memory::{Buffer, Floats, Operand, Row, chunks, transform};

pub fn normalise<S: Simd>(
    s: S,
    kind: Norm,
    epsilon: f32,
    x: Operand,
    y: Operand,
    rows: Range<usize>,
) {
    with_instructions!(s, {
        let (buffer, per_element) = (&mut Buffer::new(), 1.0 / x.sizes()[0] as f32);
        for at in y.positions(rows) {
            let (x, y) = (x.row(at), y.row(at));
            if kind == Norm::Layer {
                let mean = total(s, x, buffer, inlined!(|x| reduce::sum(s, x))) / x.len() as f32;
                let squares = total(s, x, buffer, inlined!(|x| reduce::sum_of_squares(s, x, mean)));
                rescale(s, x, y, buffer, mean, (squares * per_element + epsilon).sqrt());
            } else {
                // With a constant mean of 0, the compiler drops the subtractions.
                let squares = total(s, x, buffer, inlined!(|x| reduce::sum_of_squares(s, x, 0.0)));
                let divisor = match kind {
                    Norm::L2 => squares.sqrt().max(epsilon),
                    _ => (squares * per_element + epsilon).sqrt(),
                };
                rescale(s, x, y, buffer, 0.0, divisor);
            }
        }
    });
}

pub fn sum_rows<S: Simd>(s: S, x: Operand, y: Operand, rows: Range<usize>) {
    with_instructions!(s, {
        let buffer = &mut Buffer::new();
        for at in y.positions(rows) {
            let sum = total(s, x.row(at), buffer, inlined!(|x| reduce::sum(s, x)));
            y.row(at).write(s, buffer, |y| y.set(0, sum));
        }
    });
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

/// `y = (x - mean) / divisor`.
#[inline(always)]
fn rescale<S: Simd>(s: S, x: Row, y: Row, buffer: &mut Buffer, mean: f32, divisor: f32) {
    let (mean, factor) = (s.splat_float(mean), s.splat_float(1.0 / divisor));
    let results = &mut Buffer::new();
    for chunk in chunks(x.len()) {
        let x = x.part(chunk.clone()).read(s, buffer);
        y.part(chunk).write(
            s,
            results,
            inlined!(|y| {
                transform(s, [x], [y], inlined!(|[x]| [s.fmul(s.fsub(x, mean), factor)]));
            }),
        );
    }
}

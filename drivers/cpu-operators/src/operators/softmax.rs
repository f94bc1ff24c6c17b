//! Softmax by row.

use std::ops::Range;

use ork_graph::Softmax;
use ork_simd::{Exponential, Simd};

use super::reduce;
use crate::memory::{Buffer, Floats, Operands, Row, chunks, transform};

pub fn softmax<S: Simd>(s: S, parameters: Softmax, operands: Operands, rows: Range<usize>) {
    let Softmax { scale, has_mask, has_sinks, .. } = parameters;
    let (x, y) = (operands.input(0), operands.output());
    let mask = has_mask.then(|| operands.input(1));
    let sinks = has_sinks.then(|| operands.input(1 + usize::from(has_mask)).row([0; 3]).floats());
    for at @ [_, head, _] in y.positions(rows) {
        let slope = parameters.slope(head, x.sizes()[2]);
        let logits =
            Logits { x: x.row(at), scale, mask: mask.map(|mask| mask.tiled_row(at)), slope };
        let sink = sinks.map_or(f32::NEG_INFINITY, |sinks| sinks.get(head));
        with_instructions!(s, softmax_row(s, &logits, sink, y.row(at)));
    }
}

/// One row's `scale * x + slope * mask`.
struct Logits<'a> {
    x: Row<'a>,
    scale: f32,
    mask: Option<Row<'a>>,
    slope: f32,
}

impl Logits<'_> {
    #[inline(never)]
    fn compute<S: Simd>(&self, s: S, chunk: Range<usize>, logits: Floats) {
        let (x_buffer, mask_buffer) = (&mut Buffer::new(), &mut Buffer::new());
        let x = self.x.part(chunk.clone()).read(s, x_buffer);
        let mask = self.mask.map(|mask| mask.part(chunk).read(s, mask_buffer));
        with_instructions!(s, {
            let (scale, slope) = (s.splat_float(self.scale), s.splat_float(self.slope));
            if let Some(mask) = mask {
                let masked = inlined!(|[x, mask]: [_; 2]| [s.fma(s.fmul(x, scale), mask, slope)]);
                transform(s, [x, mask], [logits], masked);
            } else {
                transform(s, [x], [logits], inlined!(|[x]| [s.fmul(x, scale)]));
            }
        });
    }
}

/// Three passes: for the largest logit, for the sum of exponentials, and to divide by it.
///
/// A `y` of dense f32 keeps each pass's results for the next. Any other would round them, so then
/// each pass starts again from the inputs.
#[inline(always)]
fn softmax_row<S: Simd>(s: S, logits: &Logits, sink: f32, y: Row) {
    let (kept, buffer) = (y.as_floats(), &mut Buffer::new());
    let mut largest = sink;
    for chunk in chunks(y.len()) {
        let values = kept.map_or_else(|| buffer.floats(chunk.len()), |y| y.part(chunk.clone()));
        logits.compute(s, chunk, values);
        largest = largest.max(reduce::largest(s, values));
    }
    // If all are masked, subtracting the largest would give NaN. This gives zeros.
    let largest = largest.max(f32::MIN);

    let mut total = if sink == f32::NEG_INFINITY { 0.0 } else { (sink - largest).exp() };
    for chunk in chunks(y.len()) {
        let values = kept.map_or_else(|| buffer.floats(chunk.len()), |y| y.part(chunk.clone()));
        if kept.is_none() {
            logits.compute(s, chunk, values);
        }
        exponentiate(s, values, largest);
        total += reduce::sum(s, values);
    }

    let factor = s.splat_float(if total == 0.0 { 0.0 } else { 1.0 / total });
    for chunk in chunks(y.len()) {
        y.part(chunk.clone()).write(
            s,
            buffer,
            inlined!(|values| {
                if kept.is_none() {
                    logits.compute(s, chunk, values);
                    exponentiate(s, values, largest);
                }
                transform(s, [values], [values], inlined!(|[x]| [s.fmul(x, factor)]));
            }),
        );
    }
}

#[inline(never)]
fn exponentiate<S: Simd>(s: S, logits: Floats, largest: f32) {
    let shifted_exp =
        inlined!(|[x]: [_; 1]| [s.exp_without_overflow(s.fsub(x, s.splat_float(largest)))]);
    with_instructions!(s, transform(s, [logits], [logits], shifted_exp));
}

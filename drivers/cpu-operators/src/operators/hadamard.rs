//! The Walsh-Hadamard transform.

use std::ops::Range;

use ork_simd::{Portable, Simd};

use super::whole_rows::for_whole_rows;
use crate::memory::{Floats, Lanes, Operand, transform};

pub fn hadamard<S: Simd>(s: S, x: Operand, y: Operand, rows: Range<usize>) {
    let len = y.sizes()[0];
    if len < S::LANES {
        return hadamard(Portable, x, y, rows);
    }
    let factor = 1.0 / (len as f32).sqrt();
    for (at, count) in y.runs(rows) {
        let (x, y) = (x.grid(at, count), y.grid(at, count));
        for_whole_rows(s, x, y, inlined!(|x, y| one_row(s, factor, x, y)));
    }
}

/// The levels within a vector come first. Each later one pairs vectors that are twice as far apart.
#[inline(always)]
fn one_row<S: Simd>(s: S, factor: f32, x: Floats, y: Floats) {
    transform(s, [x], [y], inlined!(|[x]| [s.hadamard(s.fmul(x, s.splat_float(factor)))]));
    for level in S::LANES.ilog2()..y.len().ilog2() {
        let distance = 1 << level;
        for first in (0..y.len() / 2 / S::LANES).map(|pair| pair * S::LANES) {
            // The pair's number, with a 0 inserted at this level's bit.
            let low = first + (first & !(distance - 1));
            let (low, high) = (Lanes::whole::<S>(low), Lanes::whole::<S>(low + distance));
            let (a, b) = (y.load(s, low), y.load(s, high));
            y.store(s, low, s.fadd(a, b));
            y.store(s, high, s.fsub(a, b));
        }
    }
}

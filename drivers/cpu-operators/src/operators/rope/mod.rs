//! Rotary embedding.

mod table;

use std::ops::Range;

use ork_graph::{Pairing, Rope};
use ork_simd::{Portable, Simd};

use self::table::Table;
use super::whole_rows::for_whole_rows;
use crate::memory::{Floats, Lanes, Operands, transform};

pub fn rotate<S: Simd>(s: S, rope: &Rope, operands: Operands, rows: Range<usize>) {
    let (x, positions, y) = (operands.input(0), operands.input(1), operands.output());
    let factors = rope.has_factors.then(|| operands.input(2).row([0; 3]).floats());
    Table::with_latest(|table| {
        let mut row = rows.start;
        for ([_, token, _], heads) in y.runs(rows) {
            let last = positions.sizes()[1] - 1;
            let position = |section: usize| positions.row([section.min(last), 0, 0]).integer(token);
            let angles = table.cos_and_sin(s, rope, std::array::from_fn(position), factors);
            with_instructions!(s, {
                let rotate = inlined!(|_, x: Floats, y: Floats| rotate_head(s, rope, angles, x, y));
                for_whole_rows(s, x, y, row..row + heads, rotate);
            });
            row += heads;
        }
    });
}

#[inline(always)]
fn rotate_head<S: Simd>(s: S, rope: &Rope, [cos, sin]: [Floats; 2], x: Floats, y: Floats) {
    let (turning, pairs) = (rope.first..rope.first + rope.channels, rope.channels / 2);
    if rope.channels < y.len() {
        for others in [0..turning.start, turning.end..y.len()] {
            transform(s, [x.part(others.clone())], [y.part(others)], inlined!(|x| x));
        }
    }
    let (x, y) = (x.part(turning.clone()), y.part(turning));
    match rope.pairing {
        Pairing::Halves => transform(
            s,
            [x.nth_part(0, pairs), x.nth_part(1, pairs), cos, sin],
            [y.nth_part(0, pairs), y.nth_part(1, pairs)],
            inlined!(|[a, b, cos, sin]| turn(s, [a, b], cos, sin)),
        ),
        Pairing::Adjacent => {
            let whole = pairs / S::LANES * S::LANES;
            turn_adjacent(s, 0..whole, [cos, sin], x, y);
            turn_adjacent(Portable, whole..pairs, [cos, sin], x, y);
        }
    }
}

/// `pairs` is whole vectors.
#[inline(always)]
fn turn_adjacent<S: Simd>(
    s: S,
    pairs: Range<usize>,
    [cos, sin]: [Floats; 2],
    x: Floats,
    y: Floats,
) {
    for pair in pairs.step_by(S::LANES) {
        let [at, low, high] = [pair, 2 * pair, 2 * pair + S::LANES].map(Lanes::whole::<S>);
        let apart = s.deinterleave(x.load(s, low), x.load(s, high));
        let [a, b] = turn(s, apart, cos.load(s, at), sin.load(s, at));
        let [first, second] = s.interleave(a, b);
        y.store(s, low, first);
        y.store(s, high, second);
    }
}

#[inline(always)]
fn turn<S: Simd>(s: S, [a, b]: [S::Vector; 2], cos: S::Vector, sin: S::Vector) -> [S::Vector; 2] {
    [s.fms(s.fmul(a, cos), b, sin), s.fma(s.fmul(a, sin), b, cos)]
}

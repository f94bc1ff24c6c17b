//! Rotary embedding.

mod table;

use std::ops::Range;

use ork_graph::{Pairing, Rope};
use ork_simd::{Portable, Simd};

use self::table::Table;
use super::whole_rows::for_whole_rows;
use crate::memory::{Floats, Operands, transform, transform_pairs};

pub fn rotate<S: Simd>(s: S, rope: &Rope, operands: Operands, rows: Range<usize>) {
    let (x, positions, y) = (operands.input(0), operands.input(1), operands.output());
    let factors = rope.has_factors.then(|| operands.input(2).row([0; 3]).floats());
    Table::with_latest(|table| {
        for (at @ [_, token, _], heads) in y.runs(rows) {
            let last = positions.sizes()[1] - 1;
            let position = |section: usize| positions.row([section.min(last), 0, 0]).integer(token);
            let angles = table.cos_and_sin(s, rope, std::array::from_fn(position), factors);
            let (x, y, rope) = (x.grid(at, heads), y.grid(at, heads), *rope);
            match rope.pairing {
                Pairing::Halves => for_whole_rows(
                    s,
                    x,
                    y,
                    inlined!(move |x, y| {
                        turn_halves(s, angles, turning(s, &rope, x, y));
                    }),
                ),
                Pairing::Adjacent => for_whole_rows(
                    s,
                    x,
                    y,
                    inlined!(move |x, y| {
                        turn_adjacent(s, angles, turning(s, &rope, x, y));
                    }),
                ),
            }
        }
    });
}

/// Copies the channels of a head that do not turn, and returns those that do.
#[inline(always)]
fn turning<'a, S: Simd>(s: S, rope: &Rope, x: Floats<'a>, y: Floats<'a>) -> [Floats<'a>; 2] {
    let turning = rope.first..rope.first + rope.channels;
    if rope.channels < y.len() {
        for others in [0..turning.start, turning.end..y.len()] {
            transform(s, [x.part(others.clone())], [y.part(others)], inlined!(|x| x));
        }
    }
    [x.part(turning.clone()), y.part(turning)]
}

#[inline(always)]
fn turn_halves<S: Simd>(s: S, [cos, sin]: [Floats; 2], [x, y]: [Floats; 2]) {
    let pairs = cos.len();
    transform(
        s,
        [x.nth_part(0, pairs), x.nth_part(1, pairs), cos, sin],
        [y.nth_part(0, pairs), y.nth_part(1, pairs)],
        inlined!(|[a, b, cos, sin]| turn(s, [a, b], cos, sin)),
    );
}

#[inline(always)]
fn turn_adjacent<S: Simd>(s: S, [cos, sin]: [Floats; 2], [x, y]: [Floats; 2]) {
    let (pairs, whole) = (cos.len(), cos.len() / S::LANES * S::LANES);
    transform_pairs(
        s,
        x.part(0..2 * whole),
        [cos.part(0..whole), sin.part(0..whole)],
        y.part(0..2 * whole),
        inlined!(|pair, [cos, sin]| turn(s, pair, cos, sin)),
    );
    transform_pairs(
        Portable,
        x.part(2 * whole..2 * pairs),
        [cos.part(whole..pairs), sin.part(whole..pairs)],
        y.part(2 * whole..2 * pairs),
        |pair, [cos, sin]| turn(Portable, pair, cos, sin),
    );
}

#[inline(always)]
fn turn<S: Simd>(s: S, [a, b]: [S::Vector; 2], cos: S::Vector, sin: S::Vector) -> [S::Vector; 2] {
    [s.fms(s.fmul(a, cos), b, sin), s.fma(s.fmul(a, sin), b, cos)]
}

//! The indices that sort rows.

use std::ops::Range;

use ork_simd::Simd;

use crate::memory::{Buffer, Operand, Scratch, chunks};

/// Each element becomes a private integer key, with its rank above its index. Keys are distinct and
/// totally ordered whatever the row holds, and equal elements keep their order.
#[allow(clippy::cast_possible_truncation, reason = "an index is the low half of a key")]
pub fn argsort<S: Simd>(s: S, descending: bool, x: Operand, y: Operand, rows: Range<usize>) {
    let (buffer, mut scratch) = (&mut Buffer::new(), Scratch::borrow());
    let keys = scratch.slice::<u64>(x.sizes()[0]);
    for at in y.positions(rows) {
        let (x, y) = (x.row(at), y.row(at));
        for chunk in chunks(x.len()) {
            let values = x.part(chunk.clone()).read(s, buffer);
            for (offset, key) in keys[chunk.clone()].iter_mut().enumerate() {
                let value = if descending { -values.get(offset) } else { values.get(offset) };
                *key = u64::from(rank(value)) << 32 | (chunk.start + offset) as u64;
            }
        }
        if y.len() < keys.len() {
            keys.select_nth_unstable(y.len());
        }
        keys[..y.len()].sort_unstable();
        (0..y.len()).for_each(|place| y.set_integer(place, keys[place] as i32));
    }
}

/// An integer that is in the same order as the float. Both zeros have the same.
#[inline(always)]
fn rank(value: f32) -> u32 {
    let bits = (value + 0.0).to_bits();
    if bits >> 31 == 1 { !bits } else { bits | 1 << 31 }
}

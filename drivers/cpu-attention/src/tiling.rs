//! The sizes into which work and scratch memory are cut.

use std::ops::Range;

/// The rows of a cache that are worked on together, and the most rows in any `Rows`.
pub const TILE: usize = 64;

/// What one core reads from memory in a nanosecond, roughly.
pub const BYTE_RATE: f32 = 8.0;
/// The nanoseconds that a job takes before it does any arithmetic.
pub const JOB_OVERHEAD: f32 = 300.0;

/// Rows in scratch memory are padded with zeros to whole cache lines, and so to whole vectors.
pub const fn padded(floats: usize) -> usize {
    floats.next_multiple_of(16)
}

/// The floats from each row of a converted tile to the next. Rows that are a power of two apart
/// would compete for a few sets of the cache, so they are one line further.
pub const fn tile_stride(floats: usize) -> usize {
    padded(floats) + 16
}

/// Part `index` of a range that is cut into parts of `size`. Parts past the end are empty.
pub fn part(range: Range<usize>, size: usize, index: usize) -> Range<usize> {
    let start = range.end.min(range.start + index * size);
    start..range.end.min(start + size)
}

/// A range in parts of `size`, of which the last may be shorter.
pub fn parts(range: Range<usize>, size: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}

/// Repeats a body for each of some constants. The compiler declines to unroll a large loop, and then
/// has to keep whatever the counter picks among in memory.
macro_rules! unrolled {
    ($index:ident in [$($value:literal),*] $body:block) => {$({
        let $index: usize = $value;
        $body
    })*};
}
pub(crate) use unrolled;

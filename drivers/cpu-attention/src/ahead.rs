//! Prefetching the next tile while this one is worked on.
//!
//! One head's rows are short and far apart, say 256 bytes in every 2 KiB, which hardware prefetchers
//! do not follow. A burst of prefetches would stall as loads do, so routines spread them out.

use std::ops::Range;

use ork_simd::prefetch_to_second_level;

/// The bytes in a cache line.
pub const LINE: usize = 64;

/// Evenly spaced rows that will be read soon. Their addresses need not be valid.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub start: *const u8,
    pub stride: usize,
    pub rows: usize,
    /// The length of each.
    pub bytes: usize,
}

impl Ahead {
    /// An address with no page would cost a walk of the page tables at each [`Ahead::fetch_line`].
    pub const NOTHING: Self = Self { start: &0, stride: 0, rows: 0, bytes: 0 };

    /// Leaves nothing behind, for a first pass over some rows to prefetch and not the later ones.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::NOTHING)
    }

    /// The first of every `step` rows.
    pub fn every(self, step: usize) -> Self {
        Self { stride: self.stride.wrapping_mul(step), rows: self.rows.div_ceil(step), ..self }
    }

    /// One of `shares` equal parts of the rows.
    pub fn share(self, index: usize, shares: usize) -> Self {
        let [first, end] = [index, index + 1].map(|index| index * self.rows / shares);
        Self {
            start: self.start.wrapping_add(first.wrapping_mul(self.stride)),
            rows: end - first,
            ..self
        }
    }

    /// Prefetches the line at one byte of a row. It is for loops too tight to ask whether there is one.
    #[inline(always)]
    pub fn fetch_line(&self, row: usize, byte: usize) {
        prefetch_to_second_level(
            self.start.wrapping_add(row.wrapping_mul(self.stride)).wrapping_add(byte),
        );
    }

    /// Prefetches those of the rows that exist.
    #[inline(always)]
    pub fn fetch(&self, rows: Range<usize>) {
        for row in rows.start..rows.end.min(self.rows) {
            for line in 0..self.bytes.div_ceil(LINE) {
                self.fetch_line(row, line * LINE);
            }
        }
    }
}

/// Parts of two operands, which one product prefetches.
#[derive(Clone, Copy)]
pub struct Upcoming(pub [Ahead; 2]);

impl Upcoming {
    /// Spreads the rows over this many steps.
    #[inline(always)]
    pub fn over(self, steps: usize) -> Prefetcher {
        let paces = self.0.map(|ahead| ahead.rows.div_ceil(steps.max(1)));
        Prefetcher { upcoming: self, paces, step: 0 }
    }
}

/// Prefetches a few rows at each step of a loop.
pub struct Prefetcher {
    upcoming: Upcoming,
    paces: [usize; 2],
    step: usize,
}

impl Prefetcher {
    #[inline(always)]
    pub fn step(&mut self) {
        for (ahead, pace) in self.upcoming.0.iter().zip(self.paces) {
            ahead.fetch(self.step * pace..(self.step + 1) * pace);
        }
        self.step += 1;
    }
}

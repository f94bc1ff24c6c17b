//! Prefetching the next tile while this one is worked on.
//!
//! One head's rows are short and far apart, say 256 bytes in every 2 KiB, which hardware prefetchers
//! do not follow. A burst of prefetches would stall as loads do, so routines spread them out.

use std::ops::Range;

use ork_simd::prefetch_to_second_level;

const LINE: usize = 64;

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
    pub const NOTHING: Self = Self { start: std::ptr::null(), stride: 0, rows: 0, bytes: 0 };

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

    /// Prefetches some bytes of one row, if there is such a row.
    #[inline(always)]
    pub fn fetch_part(&self, row: usize, bytes: Range<usize>) {
        if row < self.rows {
            let start =
                self.start.wrapping_add(row.wrapping_mul(self.stride)).wrapping_add(bytes.start);
            for line in 0..(bytes.end - bytes.start).div_ceil(LINE) {
                prefetch_to_second_level(start.wrapping_add(line * LINE));
            }
        }
    }

    /// Prefetches those of the rows that exist.
    #[inline(always)]
    pub fn fetch(&self, rows: Range<usize>) {
        for row in rows {
            self.fetch_part(row, 0..self.bytes);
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

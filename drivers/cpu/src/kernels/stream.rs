//! Keeping weights on their way from memory.

use ork_simd::{Simd, prefetch};

use crate::layout::PANEL;

/// How far ahead of its loads a kernel asks for weights, over all the panels that it reads at once:
/// rather more than a core reads while one request is answered.
const AHEAD: usize = if cfg!(target_arch = "x86_64") { 8192 } else { 1536 };

/// The lines of a long step that are asked for together, at most.
const BURST: usize = 9;

/// How a kernel walks through the weights.
#[derive(Clone, Copy)]
pub struct Stream {
    /// The vectors in its tile.
    pub vectors: usize,
    /// A panel's bytes in one step.
    pub bytes: usize,
    /// The groups of 32 in one step, or 1.
    pub groups: usize,
}

impl Stream {
    /// Asks for weights that will follow `step` in a while. To be called for each group `g` of each
    /// vector, with its first lane.
    ///
    /// A long step is asked for piecemeal, since a burst of prefetches stalls the loads behind it.
    #[inline(always)]
    pub fn prefetch<S: Simd>(self, step: *const u8, lane: usize, g: usize) {
        let Self { vectors, bytes, groups } = self;
        let (share, lines) = match groups {
            1 => (0, if lane == 0 { bytes.div_ceil(64) } else { 0 }),
            _ => (lane / S::LANES, bytes.div_ceil(64 * PANEL / S::LANES)),
        };
        let every = groups / lines.div_ceil(BURST).next_power_of_two().min(groups);
        let edge = |g: usize| g.next_multiple_of(every) * lines / groups;
        let (first, end) = (edge(g), edge(g + 1));
        let ahead = (AHEAD / (vectors * S::LANES).div_ceil(PANEL)).max(bytes);
        let start = step.wrapping_add(ahead + 64 * (share * lines + first));
        macro_rules! each_line {
            ($($line:literal)*) => {$(
                if $line < end - first {
                    prefetch::<{ 64 * $line }>(start);
                }
            )*};
        }
        each_line!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    }
}

//! Keeping weights on their way from memory.
//!
//! The number of prefetches is always worked out in constants. Left to the optimiser, the many
//! copies of that arithmetic take it seconds.

use ork_simd::Simd;

use crate::layout::{GROUP, Layout, PANEL, SPAN};

/// How far ahead of its loads a kernel asks for weights, over all the panels that it reads at once:
/// rather more than a core reads while one request is answered.
pub const AHEAD: usize = if cfg!(target_arch = "x86_64") { 8192 } else { 1536 };

/// The lines of a long block that are asked for together, at most.
const BURST: usize = 9;

/// Asks for a constant number of lines. Past the first 16, the CPU's own prefetcher has to.
macro_rules! prefetch_lines {
    ($start:expr, $lines:expr) => {{
        let start: *const u8 = $start;
        prefetch_lines!(start, $lines, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    }};
    ($start:ident, $lines:expr, $($line:literal)*) => {{
        $(if const { $line < $lines } {
            ork_simd::prefetch::<{ 64 * $line }>($start);
        })*
    }};
}
pub(super) use prefetch_lines;

/// Asks for weights that will follow `block` in a while, for a kernel that goes through it with one
/// vector after another. To be called for each group `G` of each vector, with its first lane.
///
/// A long block is asked for piecemeal, since a burst of prefetches stalls the loads behind it.
#[inline(always)]
pub fn prefetch_block<S: Simd, L: Layout, const G: usize>(block: *const u8, lane: usize) {
    /// The lines that each vector asks for.
    const fn lines<S: Simd, L: Layout>() -> usize {
        (S::LANES * L::BYTES).div_ceil(64)
    }
    /// The first of them that is left for group `g` or a later one.
    const fn edge<S: Simd, L: Layout>(g: usize) -> usize {
        let (groups, bursts) =
            (L::WEIGHTS / GROUP, lines::<S, L>().div_ceil(BURST).next_power_of_two());
        let every = if bursts < groups { groups / bursts } else { 1 };
        g.next_multiple_of(every) * lines::<S, L>() / groups
    }
    let ahead = block.wrapping_add(const { ahead(PANEL * L::BYTES) });
    if const { L::WEIGHTS > GROUP } {
        let first = lane / S::LANES * const { lines::<S, L>() } + const { edge::<S, L>(G) };
        prefetch_lines!(ahead.wrapping_add(64 * first), edge::<S, L>(G + 1) - edge::<S, L>(G));
    } else if lane == 0 {
        prefetch_lines!(ahead, (PANEL * L::BYTES).div_ceil(64));
    }
}

/// The distance for a kernel that needs all of this many bytes at once.
const fn ahead(bytes: usize) -> usize {
    if bytes > AHEAD { bytes } else { AHEAD }
}

/// Asks for the next span of a panel, piecemeal, while each vector goes through the present one.
pub struct Ahead(*const u8);

impl Ahead {
    /// For the span that starts here.
    #[inline(always)]
    pub fn new<L: Layout>(span: *const u8) -> Self {
        Self(span.wrapping_add(const { ahead(PANEL * L::BYTES * SPAN / L::WEIGHTS) }))
    }

    /// To be called once for each group of each vector.
    #[inline(always)]
    pub fn prefetch<S: Simd, L: Layout>(&mut self) {
        const fn bytes<S: Simd, L: Layout>() -> usize {
            (S::LANES * L::BYTES * GROUP).div_ceil(L::WEIGHTS)
        }
        prefetch_lines!(self.0, bytes::<S, L>().div_ceil(64));
        self.0 = self.0.wrapping_add(const { bytes::<S, L>() });
    }
}

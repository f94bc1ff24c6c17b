//! Reading a mask.

use std::ops::Range;

use ork_simd::Simd;

use super::Tiles;
use crate::rows::Rows;
use crate::tiling::TILE;

/// Minus infinity in f16.
pub const MASKED: u16 = 0xfc00;

/// What some tokens see of a tile.
#[derive(Clone, Default)]
pub struct Visible {
    /// The least range of its cells outside which all are masked for all the tokens.
    pub cells: Range<usize>,
    /// Whether the mask is anything but zero within that range.
    pub needs_mask: bool,
}

/// Finds what is visible, from each token's row of the mask over one tile.
#[inline(always)]
pub fn survey<S: Simd>(_: S, mask: Rows) -> Visible {
    assert!(mask.bytes() == 2 * mask.len() && mask.len() <= TILE);
    // For each cell, whether any token has something other than minus infinity, and other than 0.
    let (mut seen, mut biased) = ([0u16; TILE], [0u16; TILE]);
    for row in 0..mask.count() {
        let from = mask.start(row).cast::<u16>();
        // SAFETY: no more than the row's elements are read.
        let entries = unsafe {
            if mask.len() == TILE {
                from.cast::<[u16; TILE]>().read_unaligned()
            } else {
                let mut entries = [MASKED; TILE];
                entries.as_mut_ptr().copy_from(from, mask.len());
                entries
            }
        };
        for cell in 0..TILE {
            seen[cell] |= entries[cell] ^ MASKED;
            biased[cell] |= entries[cell];
        }
    }
    if are_zero(&seen) {
        return Visible::default();
    } else if are_zero(&biased) {
        return Visible { cells: 0..mask.len(), needs_mask: false };
    }
    let seen = &seen[..mask.len()];
    let first = seen.iter().position(|&seen| seen != 0).unwrap_or(0);
    let end = seen.iter().rposition(|&seen| seen != 0).map_or(first, |last| last + 1);
    Visible { cells: first..end, needs_mask: !are_zero(&biased[first..end]) }
}

/// It has no early exit, so that it is vectorised.
#[inline(always)]
fn are_zero(entries: &[u16]) -> bool {
    entries.iter().fold(0, |any, entry| any | entry) == 0
}

/// Adds a panel of the mask, times each lane's slope, to a panel of logits. A masked logit may be
/// NaN, so it is replaced instead.
#[inline(always)]
pub fn add_mask<S: Simd>(s: S, logits: &mut [f32], mask: &[f32], slopes: &[f32]) {
    let (slopes, masked) = (bytemuck::cast_slice(slopes), s.splat_float(f32::NEG_INFINITY));
    let logits = bytemuck::cast_slice_mut(logits).chunks_exact_mut(S::VECTORS);
    for (logits, mask) in logits.zip(bytemuck::cast_slice(mask).chunks_exact(S::VECTORS)) {
        for v in 0..S::VECTORS {
            let entry = s.load_floats(&mask[v]);
            let biased = s.fma(s.load_floats(&logits[v]), entry, s.load_floats(&slopes[v]));
            logits[v] = s.to_floats(s.select(s.fequal(entry, masked), masked, biased));
        }
    }
}

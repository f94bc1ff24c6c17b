//! The signs of `iq2_xxs`, `iq2_xs` and `iq3_xxs`.
//!
//! Each *run* of eight weights has seven sign bits, and an even number of its weights are negative.
//! Spreading those bits over bytes takes two multiplications a run, so packing does it once. In a
//! group's word of signs, weight `4 * half + byte` of run `run` has bit `8 * byte + 4 * half + run`.
//! The runs' last weights would have the top four bits, which hold other data.

use bytemuck::pod_read_unaligned;
use ork_simd::Simd;

use super::Block;

/// Where a block has its groups' words of signs.
pub enum EvenSigns {
    /// One every `stride` bytes from `start` on.
    Words { start: usize, stride: usize },
    /// In `iq2_xs`, each run is 16 bits with its entry's number in the low nine. A group becomes a
    /// word of the numbers' low bytes, and a word of signs whose top four bits are their ninth bits.
    AboveEntries { start: usize },
}

/// The bits of a run's seven signs, for the first run.
const SPREAD: u32 = 0x0111_1111;

/// Spreads the four runs in the low 28 bits of a word or, without `pack`, gathers them again.
fn spread(word: u32, pack: bool) -> u32 {
    let moved = |run: u32| match pack {
        // Each multiplication adds four copies, in such places that nothing carries.
        true => (((word >> (7 * run) & 127) * 0x0020_4081) & SPREAD) << run,
        false => ((word >> run & SPREAD).wrapping_mul(0x0102_0408) >> 24 & 127) << (7 * run),
    };
    (0..4).map(moved).fold(word & 15 << 28, |all, run| all | run)
}

/// Turns four runs of `iq2_xs` into their numbers' low bytes, 28 signs and ninth bits, or back.
fn separate(group: u64, pack: bool) -> u64 {
    let fields = |run: u32| {
        [(16 * run, 8 * run, 255), (16 * run + 8, 60 + run, 1), (16 * run + 9, 32 + 7 * run, 127)]
    };
    (0..4).flat_map(fields).fold(0, |all, (source, packed, mask)| {
        let (from, to) = if pack { (source, packed) } else { (packed, source) };
        all | (group >> from & mask) << to
    })
}

impl EvenSigns {
    /// Rearranges one row's block or, without `pack`, puts its bits back.
    #[inline(always)]
    pub fn apply(self, block: &mut [u8], pack: bool) {
        let spread_at = |block: &mut [u8], at: usize| {
            let word = &mut block[at..][..4];
            word.copy_from_slice(&spread(pod_read_unaligned(word), pack).to_le_bytes());
        };
        let separate_at = |block: &mut [u8], at: usize| {
            let group = &mut block[at..][..8];
            group.copy_from_slice(&separate(pod_read_unaligned(group), pack).to_le_bytes());
        };
        for g in 0..8 {
            match self {
                Self::Words { start, stride } => spread_at(block, start + stride * g),
                Self::AboveEntries { start } if pack => {
                    separate_at(block, start + 8 * g);
                    spread_at(block, start + 4 + 8 * g);
                }
                Self::AboveEntries { start } => {
                    spread_at(block, start + 4 + 8 * g);
                    separate_at(block, start + 8 * g);
                }
            }
        }
    }
}

impl<S: Simd> Block<S> {
    /// The signs of the quad from `e` on, in its bytes' lowest bits, from the word of signs at `at`.
    #[inline(always)]
    pub(super) fn even_signs(self, at: usize, e: usize) -> S::Vector {
        let (s, given) = (self.s, self.s.lane_bits(self.word(at), 0, 28));
        // The top nibble becomes the exclusive or of all eight.
        let mut odd = given;
        unroll!(level in [0 1 2] => odd = s.xor(odd, s.shl(odd, 16 >> level)));
        s.shr(s.or(given, s.and(odd, s.splat(15 << 28))), e % 8 + e / 8 % 4)
    }
}

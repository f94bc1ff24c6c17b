//! The packed layout: a transposition that moves every bit and changes no size.
//!
//! A *panel* is 16 rows of the weight, at their full depth. Each block of the source is cut into
//! fields, and the 16 rows' copies of a field lie side by side, where one vector load finds them. So
//! the field at byte `o` of a row starts at byte `16 * o` of its panel.

use std::ops::Range;

use ork_simd::BIAS;

/// Elements that share a scale.
pub const GROUP: usize = 32;
/// The depth that is decoded at once, and that shares a scale after rotation. Every type's block
/// divides it.
pub const SPAN: usize = 256;
/// Rows in a panel.
pub const PANEL: usize = 16;

/// What is moved as one piece.
#[derive(Clone, Copy)]
pub enum Field {
    Byte,
    Half,
    Word,
    /// Four signed weights, which get [`BIAS`] added.
    Signed,
    /// Four unsigned bytes, which get `128 - BIAS` added so that a dot product reads them in order.
    Unsigned,
    /// 32 one-bit codes. Codes `4q` to `4q + 3` go to bit `q` of the four bytes, to form a quad.
    Bits,
    /// 16 two-bit codes, which form quads likewise.
    Pairs,
}

/// Bit exchanges, each a mask and a distance, that make up a permutation of a word.
const BITS: &[(u32, u32)] =
    &[(0x2222_2222, 1), (0x0a0a_0a0a, 3), (0x00cc_00cc, 6), (0x0000_f0f0, 12)];
const PAIRS: &[(u32, u32)] = &[(0x00cc_00cc, 6), (0x0000_f0f0, 12)];

impl Field {
    const fn bytes(self) -> usize {
        match self {
            Self::Byte => 1,
            Self::Half => 2,
            _ => 4,
        }
    }

    /// Copies one field into a panel or, without `PACK`, out of it.
    #[inline(always)]
    fn copy<const PACK: bool>(self, from: &[u8], to: &mut [u8]) {
        let Ok(word) = from.try_into().map(u32::from_le_bytes) else {
            return to.copy_from_slice(from);
        };
        let exchange = |word: u32, &(mask, distance): &(u32, u32)| {
            let difference = (word ^ word >> distance) & mask;
            word ^ difference ^ difference << distance
        };
        let permute = |steps: &[(u32, u32)]| match PACK {
            true => steps.iter().fold(word, exchange),
            false => steps.iter().rfold(word, exchange),
        };
        let word = match self {
            Self::Signed => word ^ u32::from_ne_bytes([BIAS; 4]),
            Self::Unsigned => word ^ u32::from_ne_bytes([128 - BIAS; 4]),
            Self::Bits => permute(BITS),
            Self::Pairs => permute(PAIRS),
            _ => word,
        };
        to.copy_from_slice(&word.to_le_bytes());
    }
}

/// How one type's blocks are packed.
pub trait Layout {
    /// Weights in a block. Types without blocks are cut into 32s, the last one padded with zeros.
    const WEIGHTS: usize;
    /// A block's fields in order, each with the number of times that it repeats.
    const FIELDS: &[(Field, usize)];
    /// Bytes in one row's block.
    const BYTES: usize = bytes_of(Self::FIELDS);

    /// Whether [`Layout::rearrange`] does anything. The rows of such a type are whole blocks.
    const REARRANGES: bool = false;

    /// Moves bits among the fields of a row's block before it is packed or, without `pack`, back.
    #[inline(always)]
    fn rearrange(_block: &mut [u8], _pack: bool) {}
}

/// The size of some runs of fields.
pub const fn bytes_of(runs: &[(Field, usize)]) -> usize {
    match runs {
        [] => 0,
        [(field, count), rest @ ..] => field.bytes() * *count + bytes_of(rest),
    }
}

/// The most bytes in a row's block.
const LONGEST_BLOCK: usize = 256;

/// Writes `rows`, which lie end to end, into `lanes` of a panel.
pub fn pack<L: Layout>(rows: &[u8], lanes: Range<usize>, panel: &mut [u8]) {
    let row_bytes = rows.len() / lanes.len();
    for (index, packed) in panel.chunks_exact_mut(PANEL * L::BYTES).enumerate() {
        for (row, lane) in lanes.clone().enumerate() {
            let rest = &rows[row * row_bytes..][index * L::BYTES..row_bytes];
            if !L::REARRANGES && rest.len() >= L::BYTES {
                copy_block::<L, true>(&rest[..L::BYTES], packed, lane);
                continue;
            }
            let block = &mut [0; LONGEST_BLOCK][..L::BYTES];
            let len = if L::REARRANGES { L::BYTES } else { rest.len() };
            block[..len].copy_from_slice(&rest[..len]);
            L::rearrange(block, true);
            copy_block::<L, true>(block, packed, lane);
        }
    }
}

/// The reverse of [`pack`].
pub fn unpack<L: Layout>(panel: &[u8], lanes: Range<usize>, rows: &mut [u8]) {
    let row_bytes = rows.len() / lanes.len();
    for (index, packed) in panel.chunks_exact(PANEL * L::BYTES).enumerate() {
        for (row, lane) in lanes.clone().enumerate() {
            let rest = &mut rows[row * row_bytes..][index * L::BYTES..row_bytes];
            if let Some(block) = rest.get_mut(..L::BYTES) {
                copy_block::<L, false>(packed, block, lane);
                L::rearrange(block, false);
            } else {
                let mut padded = [0; LONGEST_BLOCK];
                copy_block::<L, false>(packed, &mut padded, lane);
                rest.copy_from_slice(&padded[..rest.len()]);
            }
        }
    }
}

/// With the fields known, this unrolls into a plain list of moves.
#[inline(always)]
fn copy_block<L: Layout, const PACK: bool>(from: &[u8], to: &mut [u8], lane: usize) {
    let mut offset = 0;
    unroll!(const RUN in ..L::FIELDS.len() => {
        let (field, count) = L::FIELDS[RUN];
        let size = field.bytes();
        for _ in 0..count {
            let packed = PANEL * offset + size * (lane % PANEL);
            let (source, target) = if PACK { (offset, packed) } else { (packed, offset) };
            field.copy::<PACK>(&from[source..][..size], &mut to[target..][..size]);
            offset += size;
        }
    });
}

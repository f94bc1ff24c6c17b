//! Packs the rows of the types whose codes are entries of a code book.
//!
//! Each of those types scatters a group's bits in its own way, and some leave every eighth sign to
//! be worked out from the other seven. On the device they are all alike. The low plane has the low
//! byte of each entry, then a word with all 32 signs. What remains are the group's *details*. From
//! the lowest bit up, they are its scales, the top bits of each entry, and the signs of IQ1's deltas.
//! The details fill the group's share of the fine plane, and go on in its share of the high one.

use std::array;

use half::f16;
use ork_tensor::WeightType;

use super::blocks::Fields;
use super::format::{Coding, Format, GROUP, Scaling};

/// What a block says of one group. Each array has room for the type that needs the most.
struct Group {
    entries: [u32; 8],
    /// A bit for each weight that is negative; or, in IQ1, for each delta that is.
    signs: u32,
    /// Each stands for twice itself plus one.
    scales: [u32; 2],
}

/// Writes the codes of `row` to `low` and `high`, and replaces the scales in `fields`.
pub fn pack_row(
    (ty, format): (WeightType, Format),
    row: &[u8],
    [low, high]: [&mut [u32]; 2],
    fields: &mut Fields,
) {
    let blocks = row.chunks_exact(ty.block_bytes()).map(Block);
    fields.coarse.clear();
    fields.coarse.extend(blocks.clone().map(|block| block.unit(ty).to_bits()));

    let groups =
        blocks.flat_map(|block| (0..ty.block_weights() / GROUP).map(move |g| block.group(ty, g)));
    let mut details = Vec::with_capacity(low.len() / format.low_bits);
    for (group, low) in groups.zip(low.chunks_exact_mut(format.low_bits)) {
        for (word, entries) in low.iter_mut().zip(group.entries.as_chunks::<4>().0) {
            *word = join(entries.iter().copied(), 8);
        }
        if format.coding != Coding::Iq1 {
            low[format.low_bits - 1] = signs_by_byte(group.signs);
        }
        details.push(group.details(format));
    }

    let fine_bits = 16 / format.fine_groups;
    fields.fine.clear();
    fields.fine.extend(details.chunks(format.fine_groups).map(|shared| {
        u16::try_from(join(shared.iter().copied(), fine_bits)).expect("the shares make 16 bits")
    }));
    for (word, shared) in high.iter_mut().zip(details.chunks(format.high_groups)) {
        *word = join(shared.iter().map(|details| details >> fine_bits), 32 / format.high_groups);
    }
}

/// The low `bits` of each value, side by side, with the first lowest.
fn join(values: impl Iterator<Item = u32>, bits: usize) -> u32 {
    values.enumerate().fold(0, |word, (i, value)| word | (value & ((1 << bits) - 1)) << (i * bits))
}

/// The shader negates four weights at once, as the bytes 0, 2, 1 and 3 of a word. So byte `b` gets
/// the signs of all the weights that become a byte `b`.
fn signs_by_byte(signs: u32) -> u32 {
    let byte = |weight: u32| join((0..8).map(|quad| signs >> (4 * quad + weight)), 1);
    join([0, 2, 1, 3].into_iter().map(byte), 8)
}

impl Group {
    fn details(&self, format: Format) -> u32 {
        let (scale_bits, entries, deltas) = match format.coding {
            Coding::Iq1 => (3, 4, self.signs),
            Coding::Iq2 => (4, 4, 0),
            _ => (4, 8, 0),
        };
        let scales = if format.scaling == Scaling::TwoOdds { 2 } else { 1 };
        let tops = join(self.entries[..entries].iter().map(|entry| entry >> 8), format.top_bits);
        join(self.scales[..scales].iter().copied(), scale_bits)
            | (tops | deltas << (entries * format.top_bits)) << (scales * scale_bits)
    }
}

/// One block's bytes.
#[derive(Clone, Copy)]
struct Block<'a>(&'a [u8]);

impl Block<'_> {
    /// Item `index` of an array of `width` bits each, which starts at byte `at`.
    fn item(self, at: usize, width: usize, index: usize) -> u32 {
        let bytes = &self.0[at + index * width / 8..][..width.div_ceil(8)];
        let word = join(bytes.iter().copied().map(u32::from), 8);
        word >> (index * width % 8) & u32::MAX >> (32 - width)
    }

    /// What a level of 1 is worth under a scale of 1. The device counts IQ1's levels in eighths.
    fn unit(self, ty: WeightType) -> f32 {
        let bits = match ty {
            WeightType::IQ1_M => join((0..4).map(|i| self.item(48, 16, i) >> 12), 4),
            _ => self.item(0, 16, 0),
        };
        let [low, high, ..] = bits.to_le_bytes();
        let divisor = match ty {
            WeightType::IQ3_S => 1.0,
            WeightType::IQ3_XXS => 4.0,
            _ => 8.0,
        };
        f16::from_le_bytes([low, high]).to_f32() / divisor
    }

    fn group(self, ty: WeightType, g: usize) -> Group {
        use WeightType::*;
        // The group's four or eight items of an array that has one for each entry.
        let four = |at, width| array::from_fn(|i| self.item(at, width, 4 * g + i % 4));
        let eight = |at, width| array::from_fn(|i| self.item(at, width, 8 * g + i));
        let topped = |bytes: [u32; 8], tops: [u32; 8]| array::from_fn(|i| bytes[i] | tops[i] << 8);
        let two_nibbles = |at| [0, 1].map(|half| self.item(at, 4, 2 * g + half));
        let signs_and_scale =
            |word: u32| (even_signs((0..4).map(|run| word >> (7 * run))), [word >> 28; 2]);
        let (entries, (signs, scales)) = match ty {
            IQ1_S => {
                let word = self.item(34, 16, g);
                let tops = array::from_fn(|i| word >> (3 * i) & 7);
                (topped(four(2, 8), tops), (word >> 15, [word >> 12 & 7; 2]))
            }
            IQ1_M => {
                let nibbles: [u32; 8] = four(32, 4);
                let deltas = join(nibbles[..4].iter().map(|nibble| nibble >> 3), 1);
                let scales = self.item(48, 16, g / 2) >> (6 * (g % 2));
                let entries = topped(four(0, 8), nibbles.map(|nibble| nibble & 7));
                (entries, (deltas, [scales & 7, scales >> 3 & 7]))
            }
            IQ2_XXS => (eight(2, 8), signs_and_scale(self.item(2, 32, 2 * g + 1))),
            IQ2_XS => {
                let runs: [u32; 8] = four(2, 16);
                let signs = even_signs(runs[..4].iter().map(|run| run >> 9));
                (runs.map(|run| run & 511), (signs, two_nibbles(66)))
            }
            IQ2_S => (topped(four(2, 8), four(66, 2)), (self.item(34, 32, g), two_nibbles(74))),
            IQ3_XXS => (eight(2, 8), signs_and_scale(self.item(66, 32, g))),
            IQ3_S => {
                let scales = [self.item(106, 4, g); 2];
                (topped(eight(2, 8), eight(66, 1)), (self.item(74, 32, g), scales))
            }
            _ => unreachable!("{ty} has no code book"),
        };
        Group { entries, signs, scales }
    }
}

/// The signs of four runs of eight, from the first seven of each. An even number of a run's are set.
fn even_signs(runs: impl Iterator<Item = u32>) -> u32 {
    join(runs.map(|run| run & 127).map(|seven| seven | seven.count_ones() << 7), 8)
}

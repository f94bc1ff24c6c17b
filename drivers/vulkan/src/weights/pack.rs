//! Writes a weight's rows as panels.

use half::{bf16, f16};
use ork_driver_api::WeightSource;
use ork_simd::scaling::largest_magnitude;

use super::blocks::Fields;
use super::entries;
use super::format::{Coding, Format, GROUP, PANEL_ROWS, Panels, Scaling};
use crate::range::{F16_TOP, magnitude};

/// Panel number `index`, counting through all the experts.
pub fn panel(weight: &dyn WeightSource, panels: &Panels, index: usize) -> Vec<u32> {
    let Panels { spec, format, .. } = *panels;
    let (expert, first) = (index / panels.per_expert(), index % panels.per_expert() * PANEL_ROWS);
    let mut rows = vec![0; PANEL_ROWS.min(spec.n - first) * spec.row_bytes()];
    weight.read_rows(expert * spec.n + first, &mut rows);

    let mut panel = vec![0; panels.words];
    panel[panels.magnitude_at..].fill(F16_TOP.to_bits());
    let mut low = vec![0u32; panels.groups * format.low_bits];
    let mut high = vec![0u32; panels.groups / format.high_groups * format.high_bits];
    let mut fields = Fields::default();
    for (lane, row) in rows.chunks_exact(spec.row_bytes()).enumerate() {
        if format.scaling == Scaling::Unscaled {
            bytemuck::cast_slice_mut(&mut low)[..row.len()].copy_from_slice(row);
        } else if format.has_code_book() {
            entries::pack_row((spec.ty, format), row, [&mut low, &mut high], &mut fields);
        } else {
            fields.read(spec.ty, row);
            if format.coding == Coding::Trits {
                pack_trits(&mut fields, &mut low);
            } else {
                pack_pairs(&fields.codes, 0, format.low_bits, &mut low);
                pack_pairs(&fields.codes, format.low_bits, format.high_bits, &mut high);
            }
            fields.fine.resize(fields.fine.len().next_multiple_of(2), 0);
        }
        let fine =
            fields.fine.as_chunks().0.iter().map(|&[a, b]| u32::from(a) | u32::from(b) << 16);
        if format.low_bits >= 4 {
            interleave(panel.as_chunks_mut::<4>().0, lane, low.as_chunks().0.iter().copied());
        } else {
            interleave(&mut panel, lane, low.iter().copied());
        }
        interleave(&mut panel[panels.high_at..], lane, high.iter().copied());
        interleave(&mut panel[panels.fine_at..], lane, fine);
        interleave(&mut panel[panels.coarse_at..], lane, fields.coarse.iter().copied());
        panel[panels.magnitude_at + lane] = row_magnitude(format, &low, &fields).to_bits();
    }
    panel
}

fn interleave<T>(plane: &mut [T], lane: usize, row: impl Iterator<Item = T>) {
    plane.chunks_exact_mut(PANEL_ROWS).zip(row).for_each(|(lanes, value)| lanes[lane] = value);
}

/// Packs `bits` of each code, from bit `shift` up: even codes in a word's low half, odd in its high.
fn pack_pairs(codes: &[u8], shift: usize, bits: usize, words: &mut [u32]) {
    let Some(per_word) = GROUP.checked_div(bits) else { return };
    let mask = ((1 << bits) - 1) * 0x1_0001;
    for (word, codes) in words.iter_mut().zip(codes.chunks_exact(per_word)) {
        *word = codes.as_chunks().0.iter().rev().fold(0, |word, &[even, odd]| {
            word << bits | ((u32::from(even) | u32::from(odd) << 16) >> shift) & mask
        });
    }
}

/// Each ten codes of a group become two bytes, and its last two a digit of two shared bytes.
fn pack_trits(fields: &mut Fields, low: &mut [u32]) {
    let groups = fields.codes.as_chunks::<GROUP>().0;
    for (codes, low) in groups.iter().zip(low) {
        let [a, b, c] = [0, 10, 20].map(|at| {
            [0, 1].map(|odd| trit_byte(std::array::from_fn(|i| codes[at + 2 * i + odd])))
        });
        *low = u32::from_le_bytes([a[0], b[0], a[1], b[1]]);
        fields.fine.push(u16::from_le_bytes(c));
    }
    for ([a, b, c, d], coarse) in groups.as_chunks().0.iter().zip(&mut fields.coarse) {
        let [even, odd] = [30, 31].map(|e| trit_byte([a[e], b[e], c[e], d[e], 0]));
        *coarse |= u32::from_le_bytes([0, 0, even, odd]);
    }
}

/// Five digits as a base-3 fraction of 256. The byte 1 means the same as 0, and never makes the
/// shader's rounding tie.
fn trit_byte(digits: [u8; 5]) -> u8 {
    let value = digits.iter().fold(0, |value, &digit| 3 * value + u16::from(digit));
    (256 * value).div_ceil(243).max(1).to_le_bytes()[0]
}

/// A power of two that is more than half of any weight in the row.
fn row_magnitude(format: Format, low: &[u32], fields: &Fields) -> f32 {
    let of_f16 = |halves: &mut dyn Iterator<Item = u16>| {
        f16::from_bits(halves.map(|half| half & 0x7fff).max().unwrap_or(0)).to_f32()
    };
    let of_bf16 = |halves: &[u16]| {
        bf16::from_bits(halves.iter().map(|half| half & 0x7fff).max().unwrap_or(0)).to_f32()
    };
    let coarse = || bytemuck::cast_slice(&fields.coarse).iter().copied();
    // No level exceeds 128, nor any level times a fine scale and plus a minimum 8192.
    magnitude(match (format.scaling, format.coding) {
        (Scaling::Unscaled, Coding::F32) => largest_magnitude(bytemuck::cast_slice(low)),
        (Scaling::Unscaled, Coding::BF16) => of_bf16(bytemuck::cast_slice(low)),
        (Scaling::Unscaled, _) => F16_TOP,
        (Scaling::Power, _) => 16.0 * of_bf16(&fields.fine),
        (Scaling::Half | Scaling::Sign, _) => 128.0 * of_f16(&mut fields.fine.iter().copied()),
        (Scaling::Block, _) => of_f16(&mut coarse().step_by(2)),
        (Scaling::BlockAndOffset, _) => 128.0 * of_f16(&mut coarse()),
        (Scaling::TwoShortHalves, _) => {
            let bytes: &[u8] = bytemuck::cast_slice(&fields.fine);
            16.0 * of_f16(&mut bytes.iter().map(|&byte| u16::from(byte) << 7))
        }
        // A code book's levels are at most 62, and the odd numbers 31.
        (Scaling::Odd | Scaling::TwoOdds, _) => {
            2048.0 * largest_magnitude(bytemuck::cast_slice(&fields.coarse))
        }
        _ => 8192.0 * of_f16(&mut coarse()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_finds_every_digit_of_every_ternary_byte() {
        for value in 0..243u8 {
            let digits = [81, 27, 9, 3, 1].map(|power| value / power % 3);
            let centred = f32::from(trit_byte(digits)) - 128.0;
            let leading =
                |k: i32| centred.mul_add(3f32.powi(k) / 256.0, 12_582_912.0) - 12_582_912.0;
            let found = [0, 1, 2, 3, 4].map(|n| leading(n + 1) - 3.0 * leading(n) + 1.0);
            assert_eq!(found, digits.map(f32::from));
        }
    }
}

//! Rotary embedding.

use ork_graph::{Pairing, Rope, SectionOrder, Sections, Yarn};

use crate::array::Array;

pub fn rotate(rope: Rope, x: &Array, positions: &Array, factors: Option<&Array>) -> Array {
    let (pairs, magnitude) = (rope.channels / 2, f64::from(rope.magnitude));
    let angles = Array::from_fn([pairs, x.sizes[2], 1, 1], |[pair, token, ..]| {
        let section = rope.sections.map_or(0, |sections| section(sections, pair));
        let factor = factors.map_or(1.0, |factors| factors.elements[pair]);
        angle(rope, pair, positions.at([token, section, 0, 0]), factor)
    });
    x.map_rows(|[_, token, _], row| {
        let mut turned = row.to_vec();
        for (pair, angle) in angles.row([token, 0, 0]).iter().enumerate() {
            let (a, b) = match rope.pairing {
                Pairing::Adjacent => (rope.first + 2 * pair, rope.first + 2 * pair + 1),
                Pairing::Halves => (rope.first + pair, rope.first + pair + pairs),
            };
            turned[a] = magnitude * (row[a] * angle.cos() - row[b] * angle.sin());
            turned[b] = magnitude * (row[a] * angle.sin() + row[b] * angle.cos());
        }
        turned
    })
}

/// At position 100,000 an f32 angle is a multiple of 0.008, so its rounding is part of the result.
/// This therefore works in f32, in ggml's order.
#[allow(clippy::cast_possible_truncation, reason = "as said")]
fn angle(rope: Rope, pair: usize, position: f64, factor: f64) -> f64 {
    let ratio = rope.base.powf(-2.0 / rope.channels as f32);
    let power = match rope.sections {
        Some(sections @ Sections { sizes, order: SectionOrder::Restarting }) => {
            pair % sizes.iter().sum::<usize>()
                - sizes[..section(sections, pair)].iter().sum::<usize>()
        }
        _ => pair,
    };
    let unscaled = (0..power).fold(position as f32, |angle, _| angle * ratio) / factor as f32;
    let share = rope.yarn.map_or(0.0, |Yarn { mix, low, high }| {
        mix * (1.0 - ((pair as f32 - low) / (high - low).max(0.001)).clamp(0.0, 1.0))
    });
    (rope.scale * unscaled * (1.0 - share) + unscaled * share).into()
}

fn section(Sections { sizes, order }: Sections, pair: usize) -> usize {
    let q = pair % sizes.iter().sum::<usize>();
    if order == SectionOrder::Interleaved {
        if q < 3 * sizes[q % 3] { q % 3 } else { 3 }
    } else {
        (0..3).find(|&section| q < sizes[..=section].iter().sum()).unwrap_or(3)
    }
}

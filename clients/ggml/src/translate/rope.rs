//! Reads ggml's rotary embedding.

use std::f32::consts::TAU;

use ork_client::graph::{Operator, Pairing, Rope, SectionOrder, Sections, Yarn};

use super::reading::{Reader, Reading, Unknown};

// The parameter words.
const UNUSED: usize = 0;
const CHANNELS: usize = 1;
const MODE: usize = 2;
const YARN_IS_UNROUNDED: usize = 3;
const ORIGINAL_CONTEXT: usize = 4;
const BASE: usize = 5;
const SCALE: usize = 6;
const YARN_MIX: usize = 7;
const MAGNITUDE: usize = 8;
const BETA_FAST: usize = 9;
const BETA_SLOW: usize = 10;
const SECTIONS: usize = 11;
const FIRST_CHANNEL: usize = 15;

// The modes.
const NORMAL: i32 = 0;
const NEOX: i32 = 2;
const MULTIMODAL: i32 = 8;
const VISION: i32 = 24;
const INTERLEAVED: i32 = 40;

pub(super) fn read(node: Reader) -> Result<Reading, Unknown> {
    if node.integer(UNUSED) != 0 {
        return Err(node.unknown(UNUSED));
    }
    let sections = |order| {
        let [a, b, c, d] = [0, 1, 2, 3].map(|section| node.count(SECTIONS + section));
        Ok::<_, Unknown>((Pairing::Halves, Some(Sections { sizes: [a?, b?, c?, d?], order })))
    };
    let (x, mut channels, mut base) = (node.operand(0)?, node.count(CHANNELS)?, node.float(BASE));
    let yarn = yarn(node, channels)?;
    let (pairing, sections) = match node.integer(MODE) {
        NORMAL => (Pairing::Adjacent, None),
        NEOX => (Pairing::Halves, None),
        MULTIMODAL => sections(SectionOrder::Consecutive)?,
        INTERLEAVED => sections(SectionOrder::Interleaved)?,
        VISION => {
            // This mode turns twice as many channels as it says, at the frequencies of those it says.
            (channels, base) = (2 * channels, base * base);
            sections(SectionOrder::Restarting)?
        }
        _ => return Err(node.unknown(MODE)),
    };
    // ggml does not start again in a section that follows an empty one.
    if let Some(Sections { sizes, order: SectionOrder::Restarting }) = sections
        && !sizes.is_sorted_by_key(|&pairs| pairs == 0)
    {
        return Err(format!("its sections {sizes:?} have a gap"));
    }
    let runs = if sections.is_some() { 4 } else { 1 };
    let positions = node.operand(1)?.reshaped(&[x.layout.sizes[2], runs])?;
    let factors = node.optional(2)?.map(|factors| factors.first(0, channels / 2));
    let scale = node.float(SCALE);
    let correction = if yarn.is_some() { 1.0 + 0.1 * scale.recip().ln() } else { 1.0 };
    let rope = Rope {
        first: node.count(FIRST_CHANNEL)?,
        channels,
        pairing,
        base,
        scale,
        magnitude: node.float(MAGNITUDE) * correction,
        has_factors: factors.is_some(),
        yarn,
        sections,
    };
    node.with(Operator::Rope(rope), [x, positions].into_iter().chain(factors).collect())
}

fn yarn(node: Reader, channels: usize) -> Result<Option<Yarn>, Unknown> {
    // The pair that turns this many times in the original context.
    let pair = |turns: f32| {
        let context = node.integer(ORIGINAL_CONTEXT) as f32;
        channels as f32 * (context / (turns * TAU)).ln() / (2.0 * node.float(BASE).ln())
    };
    let mix = node.float(YARN_MIX);
    let bounds = || (pair(node.float(BETA_FAST)), pair(node.float(BETA_SLOW)));
    let (low, high) = match node.integer(YARN_IS_UNROUNDED) {
        0 | 1 if mix == 0.0 => return Ok(None),
        0 => (bounds().0.floor(), bounds().1.ceil()),
        1 => bounds(),
        _ => return Err(node.unknown(YARN_IS_UNROUNDED)),
    };
    Ok(Some(Yarn { mix, low: low.max(0.0), high: high.min(channels as f32 - 1.0) }))
}

//! The cosines and sines of one token's angles.
//!
//! They take about as long to compute as all of the token's heads take to turn. In decoding, the
//! queries and the keys of every layer need the same ones, so each thread keeps the last it made.

use std::cell::RefCell;
use std::f64::consts::TAU;

use ork_graph::{Rope, SectionOrder, Sections, Yarn};
use ork_simd::Simd;

use crate::functions::Functions;
use crate::memory::{Floats, transform};

thread_local! {
    static LATEST: RefCell<Table> = const { RefCell::new(Table::EMPTY) };
}

/// All that the results depend on, apart from the factors. Sets round differently, so they count.
type Key = (Rope, [i64; 4], usize);

/// A value for each pair.
pub struct Table {
    key: Option<Key>,
    factors: Vec<f32>,
    cos: Vec<f32>,
    sin: Vec<f32>,
}

impl Table {
    const EMPTY: Self = Self { key: None, factors: Vec::new(), cos: Vec::new(), sin: Vec::new() };

    pub fn with_latest(use_it: impl FnOnce(&mut Self)) {
        LATEST.with_borrow_mut(use_it);
    }

    /// For a token with these positions, one for each section. Both include the magnitude.
    pub fn cos_and_sin<S: Simd>(
        &mut self,
        s: S,
        rope: &Rope,
        positions: [i64; 4],
        factors: Option<Floats>,
    ) -> [Floats<'_>; 2] {
        let key = Some((*rope, positions, S::LANES));
        let have_changed = |factors: Floats| {
            let factors = factors.nth_part(0, self.factors.len());
            let pairs = self.factors.iter().enumerate();
            pairs.fold(false, |any, (pair, &kept)| any | (kept != factors.get(pair)))
        };
        if self.key != key || factors.is_some_and(have_changed) {
            self.key = key;
            self.factors.clear();
            if let Some(factors) = factors {
                self.factors.extend((0..factors.len()).map(|pair| factors.get(pair)));
            }
            self.compute(s, rope, positions);
        }
        [Floats::of(&mut self.cos), Floats::of(&mut self.sin)]
    }

    #[inline(never)]
    fn compute<S: Simd>(&mut self, s: S, rope: &Rope, positions: [i64; 4]) {
        self.cos.resize(rope.channels / 2, 0.0);
        self.sin.resize(rope.channels / 2, 0.0);
        let angles = &mut self.sin[..];
        unscaled_angles(rope, positions, angles);
        with_instructions!(s, {
            for (angle, factor) in angles.iter_mut().zip(&self.factors) {
                *angle /= factor;
            }
            match rope.yarn {
                Some(yarn) => (0..).zip(&mut *angles).for_each(|(pair, angle)| {
                    *angle = scaled_by_yarn(yarn, rope.scale, pair, *angle);
                }),
                None => angles.iter_mut().for_each(|angle| *angle *= rope.scale),
            }
            for angle in &mut *angles {
                *angle = to_turns(*angle);
            }
            let (turns, cos) = (Floats::of(angles), Floats::of(&mut self.cos));
            transform(
                s,
                [turns],
                [cos, turns],
                inlined!(|[turns]| {
                    let ([cos, sin], magnitude) =
                        (s.cos_and_sin(turns), s.splat_float(rope.magnitude));
                    [s.fmul(cos, magnitude), s.fmul(sin, magnitude)]
                }),
            );
        });
    }
}

/// Each angle is the one before it times a ratio. That is less exact than a power, but it is what
/// ggml does, and at large positions the difference would show.
fn unscaled_angles(rope: &Rope, positions: [i64; 4], angles: &mut [f32]) {
    let ratio = rope.base.powf(-2.0 / rope.channels as f32);
    let starts = positions.map(|position| position as f32);
    let mut powers = starts;
    let Some(sections) = rope.sections else {
        for angle in angles {
            (*angle, powers[0]) = (powers[0], powers[0] * ratio);
        }
        return;
    };
    for (pair, angle) in angles.iter_mut().enumerate() {
        if sections.order == SectionOrder::Restarting && starts_section(sections, pair) {
            powers = starts;
        }
        *angle = powers[section(sections, pair)];
        powers = powers.map(|power| power * ratio);
    }
}

fn starts_section(Sections { sizes: [a, b, c, d], .. }: Sections, pair: usize) -> bool {
    [0, a, a + b, a + b + c].contains(&(pair % (a + b + c + d)))
}

#[inline(always)]
fn section(Sections { sizes: [a, b, c, d], order }: Sections, pair: usize) -> usize {
    let place = pair % (a + b + c + d);
    if order == SectionOrder::Interleaved {
        if place / 3 < [a, b, c][place % 3] { place % 3 } else { 3 }
    } else {
        usize::from(place >= a) + usize::from(place >= a + b) + usize::from(place >= a + b + c)
    }
}

#[inline(always)]
fn scaled_by_yarn(Yarn { mix, low, high }: Yarn, scale: f32, pair: i32, angle: f32) -> f32 {
    let unscaled = mix * (1.0 - ((pair as f32 - low) / (high - low).max(0.001)).clamp(0.0, 1.0));
    scale * angle * (1.0 - unscaled) + angle * unscaled
}

/// An angle in whole turns, from -0.5 to 0.5. It may be millions of radians, and only f64 then has
/// digits left for the fraction.
#[inline(always)]
#[allow(clippy::cast_possible_truncation, reason = "the fraction fits")]
fn to_turns(radians: f32) -> f32 {
    let turns = f64::from(radians) * (1.0 / TAU);
    (turns - turns.round_ties_even()) as f32
}

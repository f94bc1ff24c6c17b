//! The ratio between two sides' measurements, over several rounds.

use serde::Serialize;

/// A best round this many times the worst means that something else was using the machine.
const WIDE_SPREAD: f64 = 1.5;

#[derive(Serialize)]
pub struct Speedup {
    /// The ratio of the two medians.
    pub speedup: f64,
    /// The least and the greatest ratio within a round.
    pub spread: [f64; 2],
}

impl Speedup {
    /// `over` divided by `under`. Each has a value for every round.
    pub fn of(over: &[f64], under: &[f64]) -> Self {
        let mut ratios = Vec::from_iter(over.iter().zip(under).map(|(over, under)| over / under));
        ratios.sort_by(f64::total_cmp);
        Self {
            speedup: median(over) / median(under),
            spread: [ratios[0], ratios[ratios.len() - 1]],
        }
    }

    pub fn is_unsteady(&self) -> bool {
        self.spread[1] > WIDE_SPREAD * self.spread[0]
    }

    /// The speed-up and its spread, as two cells of a table.
    pub fn cells(&self) -> [String; 2] {
        let [least, greatest] = self.spread;
        [format!("{:.2}x", self.speedup), format!("{least:.2} to {greatest:.2}")]
    }
}

/// The middle value, or the mean of the two in the middle. There is at least one.
pub fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

#[test]
fn the_speedup_is_of_the_medians_and_the_spread_of_the_rounds() {
    let Speedup { speedup, spread } = Speedup::of(&[8.0, 30.0, 4.0, 5.0], &[2.0, 10.0, 4.0, 2.5]);
    assert_eq!((speedup, spread), (2.0, [1.0, 4.0]));
}

//! How often a weight's rows have missed their precision lately.
//!
//! A row that misses is computed twice. If most of a weight's rows do, starting at a higher precision is
//! cheaper. Each session keeps its own history, so that no client's numbers change how another's are computed.

use ork_driver_api::Decline;
use ork_tensor::{Backend, Precision};

/// Above this share of rows that miss, starting more precisely is the cheaper way.
const MOST_MISSING: f32 = 0.6;
/// The first few tokens of a text may all miss in some layer. If that raised the precision, the same
/// request would get another answer the next time. So about this many rows are averaged.
const AVERAGED_ROWS: f32 = 32.0;
/// After this many products, what the client asked for gets another chance.
const PRODUCTS_BEFORE_RETRY: u16 = 256;

/// Where a weight's products start, in order of precision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Start {
    #[default]
    AsAsked,
    High,
    /// The same, and on the CPU unless the client names a backend.
    HighOnCpu,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct MissHistory {
    pub start: Start,
    /// The backend whose rows missed, while `start` is raised.
    missed_on: Option<Backend>,
    products_left: u16,
    /// A running average of the share of rows that miss.
    missing: f32,
}

/// How one product went.
pub struct Attempt {
    pub backend: Backend,
    pub precision: Precision,
    pub rows: u64,
    pub missed: u64,
}

impl MissHistory {
    pub fn after(mut self, Attempt { backend, precision, rows, missed }: Attempt) -> Self {
        // However large they are, it takes two products to decide.
        let influence = (rows as f32 / AVERAGED_ROWS).min(0.5);
        self.missing += influence * (missed as f32 / rows as f32 - self.missing);
        let higher = match (precision, backend) {
            (Precision::Auto, _) => Start::High,
            (_, Backend::Cpu) => Start::AsAsked,
            _ => Start::HighOnCpu,
        };
        match self.products_left {
            _ if self.missing > MOST_MISSING && higher > self.start => Self {
                start: higher,
                missed_on: Some(backend),
                products_left: PRODUCTS_BEFORE_RETRY,
                missing: 0.0,
            },
            0 => self,
            // If nothing has changed, one product will be enough to show it.
            1 => Self { missing: MOST_MISSING, ..Self::default() },
            left => Self { products_left: left - 1, ..self },
        }
    }

    /// Which backend's faster tactic is being passed over, and why.
    pub fn decline(&self) -> Option<(Backend, Decline)> {
        let detail = "most rows of this weight's latest products missed their precision";
        Some((self.missed_on?, Decline::new("rows-keep-missing", detail)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn starts(rows: u64, mut missed: impl FnMut(usize, Start) -> u64) -> Vec<Start> {
        let mut history = MissHistory::default();
        let product = |index| {
            let (start, backend) = (history.start, Backend::Cpu);
            let precision = if start == Start::AsAsked { Precision::Auto } else { Precision::High };
            history =
                history.after(Attempt { backend, precision, rows, missed: missed(index, start) });
            start
        };
        (0..600).map(product).collect()
    }

    fn as_asked(starts: Vec<Start>) -> Vec<usize> {
        (0..starts.len()).filter(|&index| starts[index] == Start::AsAsked).collect()
    }

    #[test]
    fn a_weight_that_keeps_missing_is_tried_as_asked_only_now_and_then() {
        let always = |rows| starts(rows, |_, start| if start == Start::AsAsked { rows } else { 0 });
        assert_eq!(as_asked(always(64)), [0, 1, 258, 515]);
        assert_eq!(as_asked(always(1)), Vec::from_iter((0..29).chain([285, 542])));
    }

    #[test]
    fn a_weight_that_misses_seldom_or_no_longer_starts_as_asked() {
        assert_eq!(as_asked(starts(1, |index, _| u64::from(index % 3 == 0))).len(), 600);
        assert_eq!(as_asked(starts(1, |index, _| u64::from(index % 60 < 8))).len(), 600);
        assert_eq!(as_asked(starts(64, |_, _| 30)).len(), 600);
        assert_eq!(as_asked(starts(64, |index, _| if index < 2 { 64 } else { 0 })).len(), 344);
    }
}

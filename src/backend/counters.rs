//! What a backend has run, declined and failed.

use std::sync::Arc;
use std::time::Duration;

use ork_driver_api::Decline;
use ork_protocol::{DeclineCount, TacticProfile};

/// The lists hold a handful of entries each, so searching beats hashing.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    pub tactics: Vec<TacticProfile>,
    /// The latest decline under each clause, and the count.
    declines: Vec<(Arc<Decline>, u64)>,
    pub faults: u64,
    pub last_fault: Option<String>,
    pub fallbacks: u64,
}

impl Counters {
    /// Counts one operation of `work` multiply-adds, with its whole time and its time on the device.
    pub fn ran(
        &mut self,
        tactic: &str,
        rows: u64,
        work: usize,
        [time, on_device]: [Duration; 2],
    ) -> &mut TacticProfile {
        let counts = self.tactic(tactic);
        counts.calls += 1;
        counts.rows += rows;
        counts.arithmetic += 2.0 * work as f64;
        counts.seconds += time.as_secs_f64();
        counts.device_seconds += on_device.as_secs_f64();
        counts
    }

    fn tactic(&mut self, tactic: &str) -> &mut TacticProfile {
        let index =
            self.tactics.iter().position(|profile| profile.tactic == tactic).unwrap_or_else(|| {
                self.tactics
                    .push(TacticProfile { tactic: tactic.into(), ..TacticProfile::default() });
                self.tactics.len() - 1
            });
        &mut self.tactics[index]
    }

    pub fn declined(&mut self, decline: &Arc<Decline>) {
        match self.declines.iter_mut().find(|(latest, _)| latest.clause == decline.clause) {
            Some((latest, count)) if Arc::ptr_eq(latest, decline) => *count += 1,
            Some(entry) => *entry = (Arc::clone(decline), entry.1 + 1),
            None => self.declines.push((Arc::clone(decline), 1)),
        }
    }

    pub fn fault(&mut self, cause: &str) {
        self.faults += 1;
        self.last_fault = Some(cause.into());
    }

    pub fn declines(&self) -> Vec<DeclineCount> {
        let count = |(latest, count): &(Arc<Decline>, u64)| DeclineCount {
            clause: latest.clause.into(),
            count: *count,
            detail: latest.detail.clone(),
        };
        self.declines.iter().map(count).collect()
    }
}

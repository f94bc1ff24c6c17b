//! What a backend has run, declined and failed.

use std::sync::Arc;
use std::time::Duration;

use ork_driver_api::Decline;
use ork_protocol::{DeclineCount, TacticProfile};

/// The lists hold a handful of entries each, so searching beats hashing.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    pub tactics: Vec<TacticProfile>,
    /// Multiplications and additions outside any tactic: the CPU's attention and recurrences.
    pub other_arithmetic: f64,
    declines: Vec<Declines>,
    pub faults: u64,
    pub last_fault: Option<String>,
    pub fallbacks: u64,
}

/// The declines under one clause.
#[derive(Clone, Debug)]
struct Declines {
    latest: Arc<Decline>,
    count: u64,
    ran_another_tactic: bool,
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

    pub fn arithmetic(&self) -> f64 {
        self.tactics.iter().fold(self.other_arithmetic, |sum, tactic| sum + tactic.arithmetic)
    }

    /// Counts work that went elsewhere.
    pub fn declined(&mut self, why: &Arc<Decline>) {
        self.count_decline(why, false);
    }

    /// Counts work that the backend did, but not with its first choice of tactic.
    pub fn passed_over(&mut self, why: &Arc<Decline>) {
        self.count_decline(why, true);
    }

    fn count_decline(&mut self, why: &Arc<Decline>, ran_another_tactic: bool) {
        let is_alike = |known: &&mut Declines| {
            known.latest.clause == why.clause && known.ran_another_tactic == ran_another_tactic
        };
        match self.declines.iter_mut().find(is_alike) {
            Some(known) => {
                known.count += 1;
                // Sessions share a decline, so changing its count of references is not free.
                if !Arc::ptr_eq(&known.latest, why) {
                    known.latest = Arc::clone(why);
                }
            }
            None => self.declines.push(Declines {
                latest: Arc::clone(why),
                count: 1,
                ran_another_tactic,
            }),
        }
    }

    pub fn fault(&mut self, cause: &str) {
        self.faults += 1;
        self.last_fault = Some(cause.into());
    }

    pub fn declines(&self) -> Vec<DeclineCount> {
        let count = |Declines { latest, count, ran_another_tactic }: &Declines| DeclineCount {
            clause: latest.clause.into(),
            count: *count,
            detail: latest.detail.clone(),
            ran_another_tactic: *ran_another_tactic,
        };
        self.declines.iter().map(count).collect()
    }
}

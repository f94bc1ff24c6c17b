//! The counts for `ork-client run`. They have a lock of their own, so that a run which does not
//! need the daemon never waits for one that does.

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use ork_client::GraphReport;
use ork_plugin::{Event, Tally};

use crate::HOST;

static COUNTS: Mutex<Counts> = Mutex::new(Counts { tally: None, is_inherited: false });

pub struct Counts {
    tally: Option<Tally>,
    /// This process is a forked child, and the tally's lines are still its parent's.
    pub(super) is_inherited: bool,
}

pub fn counts() -> MutexGuard<'static, Counts> {
    let mut counts = COUNTS.lock().unwrap_or_else(PoisonError::into_inner);
    if mem::take(&mut counts.is_inherited) {
        counts.tally = counts.tally.take().and_then(|tally| tally.reopen().ok());
    }
    counts
}

impl Counts {
    pub(super) fn start(&mut self) -> Result<()> {
        self.tally = Tally::from_environment()?;
        Event::Host.record(HOST.0);
        Ok(())
    }

    pub(super) fn add_call(&mut self, report: &GraphReport) {
        self.tally.iter_mut().for_each(|tally| tally.count_call(report));
    }

    /// Counts nodes that ONNX Runtime computes.
    pub fn add_declined(&mut self, operators: &BTreeMap<String, i64>) {
        if let Some(tally) = &mut self.tally {
            operators.iter().for_each(|(operator, &nodes)| tally.count_declined(operator, nodes));
        }
    }
}

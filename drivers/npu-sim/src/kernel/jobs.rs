//! Jobs between their submit and their end, on either driver.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Call;
use crate::memory::{Buffer, Span};
use crate::npu::{Chain, Outcome};
use crate::violation::Record;
use crate::{Injection, Profile};

/// The modelled cost of a submit and its interrupt.
pub(super) const SUBMIT_TIME: Duration = Duration::from_micros(56);
/// How much faster than real time a kernel timeout passes.
pub(super) const TIME_SCALE: u32 = 100;

#[derive(Clone)]
pub(super) struct Job {
    pub fd: RawFd,
    chains: Vec<(Arc<Chain>, Outcome)>,
    /// The buffers that `rocket` makes waits on.
    pub outputs: Vec<Arc<Buffer>>,
    pub fault: Option<Injection>,
    /// An injected delay's end.
    pub due: Option<Instant>,
    pub modelled_time: Duration,
}

impl Job {
    /// Ends any delay.
    pub fn release(&mut self) {
        self.due = self.due.map(|_| Instant::now());
    }

    pub fn runs_in(&self, buffer: &Arc<Buffer>) -> impl Iterator<Item = &Span> {
        let accesses = self.chains.iter().flat_map(|(chain, _)| chain.accesses());
        accesses
            .filter(|access| Arc::ptr_eq(&access.buffer, buffer))
            .flat_map(|access| &access.runs)
    }

    pub fn uses(&self, buffer: &Arc<Buffer>) -> bool {
        self.runs_in(buffer).next().is_some()
    }

    pub fn run(&self, record: &Record) {
        self.chains.iter().for_each(|(chain, outcome)| chain.run(*outcome, record));
    }
}

impl Call<'_> {
    /// Accepts a job that the kernel would give up on after `timeout`, and decides its fate.
    pub(super) fn accept(&mut self, fd: RawFd, chains: Vec<Chain>, timeout: Duration) -> Job {
        let slowest = chains.iter().map(|chain| chain.modelled_time(self.profile.clock_hz())).max();
        let modelled_time = SUBMIT_TIME + slowest.unwrap_or_default();
        let overrun = (modelled_time > timeout).then_some(Injection::Timeout);
        let fault = self.state.faults.next_job().or(overrun);
        let delay = match fault {
            Some(Injection::Stall) => Some(3 * timeout / TIME_SCALE),
            Some(Injection::LateWrite(delay)) => Some(delay.min(Duration::from_secs(86_400))),
            _ => None,
        };

        // A `rocket` file runs its jobs in order and shares no memory with another.
        let running = self.state.jobs.values().filter(|_| !self.profile.is_rocket());
        let mut others: Vec<&Chain> =
            running.flat_map(|job| &job.chains).map(|(c, _)| &**c).collect();
        for chain in &chains {
            self.record.note(others.iter().try_for_each(|other| chain.check_independent(other)));
            others.push(chain);
        }

        self.state.bank_splits.extend(chains.iter().flat_map(Chain::bank_splits));
        let counters = &mut self.state.counters;
        counters.modelled_time += modelled_time;
        for chain in &chains {
            counters.tasks += chain.tasks();
            counters.weight_bytes += chain.weight_bytes();
            counters.core_jobs[chain.core] += 1;
        }
        let with_outcome = |chain: Chain| {
            let outcome = self.outcome(fault, chain.core);
            (Arc::new(chain), outcome)
        };
        let chains = chains.into_iter().map(with_outcome).collect();
        let due = delay.map(|delay| Instant::now() + delay);
        Job { fd, chains, outputs: Vec::new(), fault, due, modelled_time }
    }

    fn outcome(&self, fault: Option<Injection>, core: usize) -> Outcome {
        use Injection::*;
        match fault {
            _ if self.profile == Profile::Rk3576 => Outcome::Unwritten,
            Some(Timeout) => Outcome::HalfWritten,
            Some(BystanderReset | NothingWritten | Dead) => Outcome::Unwritten,
            Some(Stall) if !self.profile.is_rocket() => Outcome::Unwritten,
            Some(WrongAnswer) => Outcome::Wrong,
            _ if self.state.faults.has(BadCore(core)) => Outcome::Wrong,
            _ => Outcome::Right,
        }
    }

    pub(super) fn enqueue(&mut self, job: Job) -> usize {
        let number = self.state.next_serial();
        self.state.jobs.insert(number, job);
        number
    }

    /// Sleeps through a job's delay, but not past `limit`. Returns whether the delay is over.
    pub(super) fn sleep_until_due(&mut self, number: usize, limit: Option<Instant>) -> bool {
        while let Some(due) = self.state.jobs.get(&number).and_then(|job| job.due) {
            let now = Instant::now();
            if due <= now {
                break;
            } else if limit.is_some_and(|limit| limit <= now) {
                return false;
            }
            self.healed.wait_until(&mut self.state, limit.map_or(due, |limit| limit.min(due)));
        }
        true
    }
}

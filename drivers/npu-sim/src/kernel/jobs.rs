//! Jobs between their submit and their end, on either driver.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Call;
use crate::memory::{Buffer, Span};
use crate::npu::{Chain, Outcome};
use crate::violation::Record;
use crate::{Injection, Profile, Symptom};

/// The modelled cost of a submit and its interrupt.
pub(super) const SUBMIT_TIME: Duration = Duration::from_micros(56);
/// `rocket` starts each task from the interrupt of the one before. Reports give 12 to 44 µs.
const ROCKET_TASK_TIME: Duration = Duration::from_micros(28);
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

    pub fn cores(&self) -> impl Iterator<Item = usize> {
        self.chains.iter().map(|(chain, _)| chain.core)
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
        let slowest = chains.iter().map(|chain| self.modelled_time(chain)).max();
        let modelled_time = SUBMIT_TIME + slowest.unwrap_or_default();
        let overrun = (modelled_time > timeout).then_some(Injection::Timeout);
        let injected = self.state.faults.next_job().or(overrun);
        let symptom = injected.is_none().then(|| self.symptom(&chains)).flatten();
        let fault = match symptom {
            Some(Symptom::Freeze | Symptom::StuckNpu) => Some(Injection::Dead),
            Some(Symptom::Timeout) => Some(Injection::Timeout),
            Some(Symptom::WrongAnswer) => Some(Injection::WrongAnswer),
            Some(Symptom::OnlyFirstCore) | None => injected,
        };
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
        let count = chains.len() as u64;
        let with_outcome = |(index, chain): (u64, Chain)| {
            let outcome = match (self.outcome(fault, &chain), fault) {
                _ if symptom == Some(Symptom::OnlyFirstCore) && chain.core > 0 => {
                    Outcome::Unwritten
                }
                (Outcome::Right, Some(Injection::WrongElement { seed }))
                    if seed % count == index =>
                {
                    Outcome::WrongElement(seed / count)
                }
                (outcome, _) => outcome,
            };
            (Arc::new(chain), outcome)
        };
        let chains = (0..).zip(chains).map(with_outcome).collect();
        let due = delay.map(|delay| Instant::now() + delay);
        Job { fd, chains, outputs: Vec::new(), fault, due, modelled_time }
    }

    fn modelled_time(&self, chain: &Chain) -> Duration {
        let interrupts = if self.profile.is_rocket() { chain.tasks().saturating_sub(1) } else { 0 };
        chain.modelled_time(self.profile.clock_hz()) + ROCKET_TASK_TIME.mul_f64(interrupts as f64)
    }

    /// What a defect does to this job, with any lasting effect brought about.
    fn symptom(&mut self, chains: &[Chain]) -> Option<Symptom> {
        let mut accesses = chains.iter().flat_map(Chain::accesses);
        let uses_import = accesses.any(|access| access.buffer.is_foreign);
        let symptom =
            self.state.faults.next_symptom(|trigger| trigger.strikes(chains, uses_import))?;
        if matches!(symptom, Symptom::Freeze | Symptom::StuckNpu) {
            self.state.faults.add(0, Injection::Dead);
            self.state.counters.freezes += usize::from(symptom == Symptom::Freeze);
        }
        Some(symptom)
    }

    /// How many jobs a core has, queued or running.
    pub(super) fn load_of(&self, core: usize) -> usize {
        self.state.jobs.values().flat_map(Job::cores).filter(|&used| used == core).count()
    }

    fn outcome(&mut self, fault: Option<Injection>, chain: &Chain) -> Outcome {
        use Injection::*;
        let is_upset = &mut self.state.is_upset[chain.core];
        let goes_wrong = chain.steps().filter(|task| task.meets(is_upset)).count() > 0;
        match fault {
            _ if self.profile == Profile::Rk3576 => Outcome::Unwritten,
            Some(Timeout) => Outcome::HalfWritten,
            Some(BystanderReset | NothingWritten | Dead) => Outcome::Unwritten,
            Some(Stall) if !self.profile.is_rocket() => Outcome::Unwritten,
            Some(WrongAnswer) => Outcome::Wrong,
            _ if goes_wrong || self.state.faults.has(BadCore(chain.core)) => Outcome::Wrong,
            _ if self.state.faults.has(FlushSubnormals) => Outcome::WithoutSubnormals,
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

//! Running jobs on the CPU in slices, so that other clients' work can overtake.

use crate::{Cancelled, Host};

/// The time between checkpoints, in nanoseconds like all times here.
const SLICE: f32 = 1_500_000.0;
/// Below this, handing work to another thread costs more than it saves.
const SHORT_JOB: f32 = 1_000.0;
/// Work is cut finer than one job a thread, in case one is late or slow, once jobs are this long.
const SPARE_JOB: f32 = 10_000.0;
const MOST_JOBS_PER_THREAD: f32 = 8.0;

/// Runs jobs on the host's workers, and calls its checkpoint whenever a slice's worth of estimated
/// time has gone by.
pub struct Pacer<'a> {
    host: &'a Host<'a>,
    used: f32,
}

impl<'a> Pacer<'a> {
    /// The longest job that is worth making, and so the longest that a thread waits for another.
    pub const LONG_JOB: f32 = SLICE / 2.0;

    /// A pacer at the start of a slice.
    pub fn new(host: &'a Host<'a>) -> Self {
        Self { host, used: 0.0 }
    }

    /// The most threads that run jobs at once.
    pub fn threads(&self) -> usize {
        self.host.workers.threads().max(1)
    }

    /// How long jobs should be, for work that would take `total` on one thread.
    pub fn job_time(&self, total: f32) -> f32 {
        let share = total / self.threads() as f32;
        let wanted = match self.threads() {
            1 => Self::LONG_JOB,
            _ => share / Self::count((share / SPARE_JOB).min(MOST_JOBS_PER_THREAD)) as f32,
        };
        wanted.clamp(SHORT_JOB, Self::LONG_JOB)
    }

    /// A count from an estimate: at least 1.
    #[allow(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "the cast saturates"
    )]
    pub fn count(estimate: f32) -> usize {
        ((estimate + 0.5) as usize).max(1)
    }

    /// Calls `job` once for each index below `jobs`. Each call takes about `job_time`. If all of
    /// them are too short to share out, they run on this thread.
    pub fn run(
        &mut self,
        jobs: usize,
        job_time: f32,
        job: &(dyn Fn(usize) + Sync),
    ) -> Result<(), Cancelled> {
        let total = jobs as f32 * job_time;
        if total < 2.0 * SHORT_JOB {
            self.spend(total)?;
            (0..jobs).for_each(job);
            return Ok(());
        }
        let threads = self.threads();
        let per_slice = Self::count(SLICE / job_time).saturating_mul(threads);
        for first in (0..jobs).step_by(per_slice) {
            let jobs = per_slice.min(jobs - first);
            self.spend(jobs.div_ceil(threads) as f32 * job_time)?;
            self.host.workers.run(jobs, &|index| job(first + index));
        }
        Ok(())
    }

    /// Counts work that the calling thread does itself.
    pub fn spend(&mut self, time: f32) -> Result<(), Cancelled> {
        if self.used > 0.0 && self.used + time > SLICE {
            self.host.checkpoint()?;
            self.used = 0.0;
        }
        self.used += time;
        Ok(())
    }
}

//! Keeps the program's OpenMP threads out of the short stretches of work between two batches.
//!
//! Between products, a token needs a few microseconds of norms and rotations. Threads that stay
//! awake for those spin on the daemon's cores, and threads that sleep take longer to wake than the
//! work lasts. So the plug-in times each interlude on one thread, and lets the program use its
//! `-t` threads only in the long ones, such as attention over a long context. ggml asks OpenMP how
//! many threads it really got, so results do not change.

use std::collections::HashMap;
use std::ffi::c_int;
use std::time::{Duration, Instant};

use crate::abi::Library;

/// Work shorter than this does not repay waking threads.
const WORTH_THREADS: Duration = Duration::from_micros(200);
/// Interludes with more tokens than this are taken to be long without timing them.
const MOST_TIMED_TOKENS: usize = 16;
/// How often a long interlude runs on threads before it is timed again.
const RETIME_AFTER: u32 = 64;

/// Names an interlude by the batch before it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct After {
    /// The address of the batch's last weight.
    pub weight: usize,
    pub tokens: usize,
}

/// What is known of one interlude.
#[derive(Default)]
struct History {
    was_long: bool,
    threaded_runs_left: u32,
}

impl History {
    /// One long time may be the scheduler's doing, so it takes two in a row.
    fn record(&mut self, time: Duration) {
        let is_long = time > WORTH_THREADS;
        self.threaded_runs_left = if is_long && self.was_long { RETIME_AFTER } else { 0 };
        self.was_long = is_long;
    }

    fn next_runs_alone(&mut self) -> bool {
        let alone = self.threaded_runs_left == 0;
        self.threaded_runs_left = self.threaded_runs_left.saturating_sub(1);
        alone
    }
}

/// The interludes of one ggml backend.
pub struct Interludes {
    openmp: OpenMp,
    histories: HashMap<After, History>,
    /// The interlude now running on one thread, its start, and the OpenMP setting to put back.
    alone: Option<(After, Instant, c_int)>,
}

struct OpenMp {
    max_active_levels: extern "C" fn() -> c_int,
    set_max_active_levels: extern "C" fn(c_int),
}

impl Interludes {
    /// `None` if the program does not use OpenMP.
    pub fn new() -> Option<Self> {
        let runtime = Library::loaded(&[c"libgomp.so.1", c"libomp.so.5", c"libomp.so"]);
        // SAFETY: the signatures are the OpenMP standard's.
        let openmp = unsafe {
            OpenMp {
                max_active_levels: runtime.function(c"omp_get_max_active_levels").ok()?,
                set_max_active_levels: runtime.function(c"omp_set_max_active_levels").ok()?,
            }
        };
        Some(Self { openmp, histories: HashMap::new(), alone: None })
    }

    /// The program is about to work on its own.
    pub fn begin(&mut self, after: After) {
        if after.tokens <= MOST_TIMED_TOKENS
            && self.histories.entry(after).or_default().next_runs_alone()
        {
            self.alone = Some((after, Instant::now(), (self.openmp.max_active_levels)()));
            (self.openmp.set_max_active_levels)(0);
        }
    }

    /// The program has come back with a batch.
    pub fn end(&mut self) {
        if let Some((after, start, levels)) = self.alone.take() {
            (self.openmp.set_max_active_levels)(levels);
            self.histories.entry(after).or_default().record(start.elapsed());
        }
    }
}

impl Drop for Interludes {
    fn drop(&mut self) {
        self.end();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs_alone(history: &mut History, runs: u32, micros: u64) -> usize {
        let run = |_: &u32| {
            let alone = history.next_runs_alone();
            if alone {
                history.record(Duration::from_micros(micros));
            }
            alone
        };
        (0..runs).filter(run).count()
    }

    #[test]
    fn threads_follow_the_length_of_the_work_but_not_one_outlier() {
        let mut history = History::default();
        assert_eq!(runs_alone(&mut history, 1, 5000), 1);
        assert_eq!(runs_alone(&mut history, 100, 5), 100);
        assert_eq!(runs_alone(&mut history, 2 + RETIME_AFTER + 1, 5000), 3);
        assert_eq!(runs_alone(&mut history, RETIME_AFTER + 100, 5), 100);
    }
}

//! What the daemon lends a driver while it works.

use std::sync::Mutex;

use ork_timeline::{Load, Timeline};

/// The work is no longer wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cancelled;

/// The one pool of CPU threads, which also does the accelerators' host work.
pub trait Workers: Sync {
    /// The most threads that [`Workers::run`] uses, the caller's included.
    fn threads(&self) -> usize;

    /// Calls `job` once for each index below `jobs`, and returns when all are done.
    ///
    /// The caller works too, and alone if the pool is busy. A job's panic resumes in the caller.
    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync));
}

impl dyn Workers + '_ {
    /// Calls `job` once with each item.
    pub fn for_each<T: Send>(&self, items: impl IntoIterator<Item = T>, job: impl Fn(T) + Sync) {
        // A job gets only an index and a shared reference, so each item waits in a lock of its own.
        let items = Vec::from_iter(items.into_iter().map(|item| Mutex::new(Some(item))));
        let take = |index: usize| items[index].lock().ok()?.take();
        self.run(items.len(), &|index| take(index).into_iter().for_each(&job));
    }
}

/// Workers that are just the calling thread.
#[derive(Clone, Copy, Debug)]
pub struct Inline;

impl Workers for Inline {
    fn threads(&self) -> usize {
        1
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        (0..jobs).for_each(job);
    }
}

/// Threads to compute on, and a place to be interrupted.
#[derive(Clone, Copy)]
pub struct Host<'a> {
    /// The threads.
    pub workers: &'a dyn Workers,
    /// Whether the driver may hold the work up while it prepares, as by compiling a shader. That is
    /// false when another driver could take the work.
    pub may_wait: bool,
    /// Where to note the work that is done, if the run's time on an RK3588 is being modelled.
    pub timeline: Option<&'a Timeline>,
    checkpoint: &'a dyn Fn() -> Result<(), Cancelled>,
}

impl<'a> Host<'a> {
    /// A host whose checkpoints call `checkpoint`.
    pub fn new(
        workers: &'a dyn Workers,
        checkpoint: &'a dyn Fn() -> Result<(), Cancelled>,
    ) -> Self {
        Self { workers, may_wait: true, timeline: None, checkpoint }
    }

    /// A host that never interrupts.
    pub fn uninterrupted(workers: &'a dyn Workers) -> Self {
        Self::new(workers, &|| Ok(()))
    }

    /// Notes the workers' part in some work on the timeline, if there is one.
    pub fn note(&self, load: Load) {
        self.timeline.inspect(|timeline| timeline.compute(load));
    }

    /// Lets other clients' work overtake. Call it every millisecond or two on the CPU, and between
    /// jobs on a device.
    ///
    /// Other calls to the same driver may run before it returns, so hold nothing that they need.
    pub fn checkpoint(&self) -> Result<(), Cancelled> {
        (self.checkpoint)()
    }
}

//! The thread pool, which runs one parallel loop at a time.
//!
//! A token is about 170 loops of tens of microseconds each, and waking a sleeping thread takes as long as
//! one of them. So workers spin for a while between loops. And on a shared board any worker may lose its core,
//! so none is given a fixed part. Each claims one index at a time from a counter, and the caller waits only for
//! the indices that are under way.

use std::any::Any;
use std::cell::UnsafeCell;
use std::hint::spin_loop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ork_driver_api::{Inline, Workers};
use parking_lot::{Condvar, Mutex};

use crate::cores::Cores;

const MAX_THREADS: usize = 256;
/// How long a thread waits awake. It spans the gaps between the products of one token.
const SPIN_BETWEEN_RUNS: Duration = Duration::from_micros(500);
/// How long it keeps its core meanwhile. Beside a busy process, an offer of the core costs a whole
/// time slice.
const SPIN_WITHOUT_YIELDING: Duration = Duration::from_micros(50);
/// Polls between offers of the core to another thread: a few microseconds' worth.
const POLLS_PER_YIELD: usize = if cfg!(target_arch = "x86_64") { 128 } else { 32 };

type LoopBody<'a> = &'a (dyn Fn(usize) + Sync);

/// The calling thread and some workers.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Mutex<Vec<JoinHandle<()>>>,
    /// Held by the caller whose loop is running.
    turn: Mutex<()>,
}

struct Shared {
    current: CurrentLoop,
    /// Threads in use, counting the caller. Zero tells the workers to end.
    threads: AtomicUsize,
    /// Whether workers wait awake for more.
    expects_work: AtomicBool,
    cores: Cores,
    work_posted: Signal,
    work_done: Signal,
    resized: Signal,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    panicked: AtomicBool,
}

/// The current jobs, alone in their cache line.
#[repr(align(128))]
struct CurrentLoop {
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    /// The number of jobs and their function, which lives until `unfinished` is zero.
    posted: UnsafeCell<(usize, *const (dyn Fn(usize) + Sync))>,
}

// SAFETY: `posted` is written only while no job is unfinished, and read only under a claim.
unsafe impl Sync for CurrentLoop {}
// SAFETY: the pointer is to a `Sync` function.
unsafe impl Send for CurrentLoop {}

/// A place to sleep that costs the waker one load while nobody does.
#[derive(Default)]
struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    changed: Condvar,
}

impl Signal {
    /// Returns once `ready`, which must read with `SeqCst` what the waker wrote with it. It sleeps
    /// once it has waited for as long as `spin_for` says.
    fn wait(&self, spin_for: impl Fn() -> Duration, ready: impl Fn() -> bool) {
        let mut since = None;
        while !(0..POLLS_PER_YIELD).any(|_| ready() || pause()) {
            let waited = since.get_or_insert_with(Instant::now).elapsed();
            if waited >= spin_for() {
                let mut guard = self.lock.lock();
                self.sleepers.fetch_add(1, SeqCst);
                if !ready() {
                    self.changed.wait(&mut guard);
                }
                self.sleepers.fetch_sub(1, SeqCst);
                since = None;
            } else if waited >= SPIN_WITHOUT_YIELDING {
                thread::yield_now();
            }
        }
    }

    fn wake(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(self.lock.lock());
            self.changed.notify_all();
        }
    }
}

/// Always false, so that it can follow a failed poll.
fn pause() -> bool {
    spin_loop();
    false
}

impl Pool {
    pub fn new(threads: Option<usize>) -> Self {
        let nothing: LoopBody<'static> = &|_| {};
        let shared = Shared {
            current: CurrentLoop {
                unclaimed: AtomicUsize::new(0),
                unfinished: AtomicUsize::new(0),
                posted: UnsafeCell::new((0, nothing)),
            },
            threads: AtomicUsize::new(1),
            expects_work: AtomicBool::new(false),
            cores: Cores::detect(),
            work_posted: Signal::default(),
            work_done: Signal::default(),
            resized: Signal::default(),
            panic: Mutex::new(None),
            panicked: AtomicBool::new(false),
        };
        let pool = Self { shared: shared.into(), workers: Mutex::default(), turn: Mutex::new(()) };
        pool.resize(threads);
        pool
    }

    pub fn cores(&self) -> &Cores {
        &self.shared.cores
    }

    /// Until the next jobs, workers sleep as soon as they have none.
    pub fn expect_no_work(&self) {
        self.shared.expects_work.store(false, Relaxed);
    }

    /// Uses `threads` threads, or as many as the system will start.
    pub fn resize(&self, threads: Option<usize>) {
        let wanted = threads.unwrap_or_else(|| {
            // This one knows of a control group's CPU quota.
            let quota = thread::available_parallelism().map_or(1, usize::from);
            self.cores().big.len().min(quota)
        });
        let wanted = wanted.clamp(1, MAX_THREADS);
        let mut workers = self.workers.lock();
        for rank in workers.len() + 1..wanted {
            let shared = Arc::clone(&self.shared);
            let builder = thread::Builder::new().name(format!("ork-cpu-{rank}"));
            let Ok(worker) = builder.spawn(move || shared.serve(rank)) else { break };
            workers.push(worker);
        }
        self.shared.set_threads(wanted.min(workers.len() + 1));
    }
}

impl Workers for Pool {
    fn threads(&self) -> usize {
        self.shared.threads.load(Relaxed)
    }

    fn run(&self, jobs: usize, job: LoopBody) {
        let turn = (jobs > 1 && self.threads() > 1).then(|| self.turn.try_lock()).flatten();
        let Some(_turn) = turn else { return Inline.run(jobs, job) };
        let Shared { current, expects_work, work_posted, work_done, panic, panicked, .. } =
            &*self.shared;
        // SAFETY: the last turn's jobs are finished, so nobody reads `posted`. The lifetime can be
        // erased because this call neither returns nor unwinds until its own jobs are finished.
        unsafe {
            *current.posted.get() = (jobs, std::mem::transmute::<LoopBody, LoopBody<'static>>(job))
        };
        // Waiting workers poll the flag, so a needless store would take it out of their caches.
        if !expects_work.load(Relaxed) {
            expects_work.store(true, Relaxed);
        }
        current.unfinished.store(jobs, Relaxed);
        current.unclaimed.store(jobs, SeqCst);
        work_posted.wake();
        self.shared.work();
        work_done.wait(|| SPIN_WITHOUT_YIELDING, || current.unfinished.load(SeqCst) == 0);
        if panicked.load(Relaxed) {
            panicked.store(false, Relaxed);
            resume_unwind(panic.lock().take().expect("stored before the flag"));
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.set_threads(0);
        for worker in self.workers.get_mut().drain(..) {
            // Workers catch their jobs' panics, so there is no error to pass on.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn set_threads(&self, threads: usize) {
        self.threads.store(threads, SeqCst);
        self.work_posted.wake();
        self.resized.wake();
    }

    /// A worker's life.
    fn serve(&self, rank: usize) {
        self.cores.place(rank);
        let threads = || self.threads.load(SeqCst);
        let spin_for =
            || if self.expects_work.load(Relaxed) { SPIN_BETWEEN_RUNS } else { Duration::ZERO };
        while threads() > 0 {
            if rank < threads() {
                self.work();
                let ready = || self.current.unclaimed.load(SeqCst) > 0 || rank >= threads();
                self.work_posted.wait(spin_for, ready);
            } else {
                self.resized.wait(|| Duration::ZERO, || !(1..=rank).contains(&threads()));
            }
        }
    }

    /// Runs jobs until none is left to claim.
    fn work(&self) {
        let CurrentLoop { unclaimed, unfinished, posted } = &self.current;
        let mut finished = 0;
        while let Ok(left) = unclaimed.fetch_update(Acquire, Relaxed, |left| left.checked_sub(1)) {
            // SAFETY: the claim counts as unfinished until below, which keeps the caller waiting.
            let (jobs, job) = unsafe { ((*posted.get()).0, &*(*posted.get()).1) };
            if let Err(payload) = catch_unwind(AssertUnwindSafe(|| job(jobs - left))) {
                *self.panic.lock() = Some(payload);
                self.panicked.store(true, Relaxed);
            }
            finished += 1;
        }
        if finished > 0 && unfinished.fetch_sub(finished, SeqCst) == finished {
            self.work_done.wake();
        }
    }
}

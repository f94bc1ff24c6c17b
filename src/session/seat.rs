//! Which core a session's thread computes on.
//!
//! A client that waits on a core keeps a worker off it. So where the pool has a thread for every
//! big core, the session's thread takes the client's own: the two never run at once, they hand
//! over without an interrupt, and the workers keep the other cores.

use std::time::{Duration, Instant};

use nix::sched::sched_getcpu;
use ork_cpu::Cpu;

/// Less work needs no workers, and is answered soonest from another core.
const WORTH_WORKERS: usize = 1 << 16;
/// A move costs tens of microseconds, and the kernel may have its reasons to undo it.
const BETWEEN_MOVES: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Seat {
    moved: Option<Instant>,
}

impl Seat {
    /// Moves the calling thread to the client's core, if this many multiply-adds gain by it.
    pub fn prepare(&mut self, cpu: &Cpu, client_core: Option<usize>, work: usize) {
        if let Some(core) = client_core
            && sched_getcpu() != Ok(core)
            && work >= WORTH_WORKERS
            && self.moved.is_none_or(|moved| moved.elapsed() > BETWEEN_MOVES)
            && cpu.take_over_core(core)
        {
            self.moved = Some(Instant::now());
        }
    }
}

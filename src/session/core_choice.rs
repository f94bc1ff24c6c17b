//! Which core a session's thread computes on.
//!
//! An RK3588 has four big cores, and the pool has four threads. A client that spins on one of those cores
//! while it waits would keep a worker off it. So the session's thread, which is the pool's first, moves to
//! the client's own core. The two never have work at the same time, so they hand over without an interrupt,
//! and the other workers keep their cores.

use std::time::{Duration, Instant};

use ork_cpu::Cpu;
use rustix::thread::sched_getcpu;

/// Less work needs no workers, and is answered soonest from another core.
const WORTH_WORKERS: usize = 1 << 16;
/// A move costs tens of microseconds, and the kernel may have its reasons to undo it.
const BETWEEN_MOVES: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct CoreChoice {
    moved: Option<Instant>,
}

impl CoreChoice {
    /// Moves the calling thread to the client's core, if this many multiply-adds gain by it.
    pub fn move_to_clients_core(&mut self, cpu: &Cpu, client_core: Option<usize>, work: usize) {
        if let Some(core) = client_core
            && sched_getcpu() != core
            && work >= WORTH_WORKERS
            && self.moved.is_none_or(|moved| moved.elapsed() > BETWEEN_MOVES)
            && cpu.take_over_core(core)
        {
            self.moved = Some(Instant::now());
        }
    }
}

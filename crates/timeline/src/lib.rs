//! The time that a graph would take on an RK3588. **It is a model**: see docs/performance/npu.md.
//!
//! A simulated NPU runs at the speed of whatever simulates it, beside a host that is no Cortex-A76.
//! So a run's real time says nothing of a board's. Instead, the code that does the work also tells a
//! [`Timeline`] what it has done and when it waits, and that keeps one clock for the host and one
//! for the NPU.

pub mod cycles;

use std::cell::Cell;
use std::iter::Sum;
use std::ops::{Add, Mul};

/// Four Cortex-A76 cores at 2.25 GHz, the lowest top clock among RK3588s.
const CYCLES_PER_SECOND: f64 = 4.0 * 2.25e9;
/// What published decoding rates imply that those cores read.
const HOST_BYTES_PER_SECOND: f64 = 25e9;
/// What the bus has been seen to stream to the NPU's three cores. The host shares it.
pub const BUS_BYTES_PER_SECOND: f64 = 28e9;
/// The kernel's sync of the CPU's cache, on one core. rockchip-npu-notes measured 80 µs a megabyte.
pub const SYNC_SECONDS_PER_BYTE: f64 = 80e-12;

/// Work that the host's cores share evenly.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    cycles: f64,
    bytes: f64,
}

impl Load {
    /// Arithmetic on some elements, each of which takes one of the figures in [`cycles`].
    pub fn of(elements: usize, cycles: f64) -> Self {
        Self { cycles: elements as f64 * cycles, bytes: 0.0 }
    }

    /// Bytes that are read from memory or written to it, and not just to a core's own cache.
    pub fn traffic(bytes: usize) -> Self {
        Self { cycles: 0.0, bytes: bytes as f64 }
    }

    /// Its time in a kernel that prefetches, so that the shorter of arithmetic and traffic is hidden.
    pub fn streamed_seconds(self) -> f64 {
        self.seconds().into_iter().fold(0.0, f64::max)
    }

    fn seconds(self) -> [f64; 2] {
        [self.cycles / CYCLES_PER_SECOND, self.bytes / HOST_BYTES_PER_SECOND]
    }
}

impl Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { cycles: self.cycles + other.cycles, bytes: self.bytes + other.bytes }
    }
}

impl Mul<f64> for Load {
    type Output = Self;

    fn mul(self, share: f64) -> Self {
        Self { cycles: self.cycles * share, bytes: self.bytes * share }
    }
}

impl Sum for Load {
    fn sum<I: Iterator<Item = Self>>(loads: I) -> Self {
        loads.fold(Self::default(), Add::add)
    }
}

/// When a job leaves the NPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct JobEnd(f64);

/// Modelled seconds. The host waits only for the NPU, so one of them is always busy.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    /// From start to end.
    pub elapsed: f64,
    /// In which the NPU is busy.
    pub npu: f64,
    /// In which the host is.
    pub host: f64,
}

/// The clocks of one run.
#[derive(Debug, Default)]
pub struct Timeline {
    host_clock: Cell<f64>,
    npu_clock: Cell<f64>,
    host_busy: Cell<f64>,
    npu_busy: Cell<f64>,
    bus_bytes: Cell<f64>,
}

impl Timeline {
    /// Work that waits for its memory: the arithmetic and the traffic take their times in turn.
    pub fn compute(&self, load: Load) {
        self.spend(load.seconds().into_iter().sum(), load.bytes);
    }

    /// Work that takes [`Load::streamed_seconds`].
    pub fn stream(&self, load: Load) {
        self.spend(load.streamed_seconds(), load.bytes);
    }

    /// A sync of the CPU's cache, of which the busiest core has this many bytes.
    pub fn sync(&self, bytes: usize) {
        self.spend(bytes as f64 * SYNC_SECONDS_PER_BYTE, 0.0);
    }

    /// Queues a job that takes the NPU this long, and moves this many bytes.
    pub fn submit(&self, seconds: f64, bytes: usize) -> JobEnd {
        self.npu_clock.update(|free| free.max(self.host_clock.get()) + seconds);
        self.npu_busy.update(|busy| busy + seconds);
        self.bus_bytes.update(|moved| moved + bytes as f64);
        JobEnd(self.npu_clock.get())
    }

    /// The host waits for a job.
    pub fn wait(&self, JobEnd(end): JobEnd) {
        self.host_clock.update(|now| now.max(end));
    }

    /// The totals so far. However well both sides overlap, their bytes must cross one bus.
    pub fn totals(&self) -> Totals {
        let (npu, host) = (self.npu_busy.get(), self.host_busy.get());
        let on_the_bus = (self.bus_bytes.get() / BUS_BYTES_PER_SECOND).min(npu + host);
        Totals {
            elapsed: self.host_clock.get().max(self.npu_clock.get()).max(on_the_bus),
            npu,
            host,
        }
    }

    fn spend(&self, seconds: f64, bytes: f64) {
        self.host_clock.update(|now| now + seconds);
        self.host_busy.update(|busy| busy + seconds);
        self.bus_bytes.update(|moved| moved + bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(count: f64) -> Load {
        Load::of(1, count * CYCLES_PER_SECOND)
    }

    #[test]
    fn the_host_overlaps_a_job_until_it_waits_and_jobs_queue() {
        let timeline = Timeline::default();
        timeline.compute(seconds(1.0));
        let [first, second] = [4.0, 2.0].map(|time| timeline.submit(time, 0));
        timeline.compute(seconds(1.0));
        timeline.wait(first);
        timeline.compute(seconds(4.0));
        timeline.wait(second);
        assert_eq!(timeline.totals(), Totals { elapsed: 9.0, npu: 6.0, host: 6.0 });
    }

    #[test]
    fn two_sides_that_each_fill_the_bus_do_not_overlap() {
        let timeline = Timeline::default();
        let job = timeline.submit(1.0, 28_000_000_000);
        timeline.stream(Load::traffic(28_000_000_000) + seconds(0.5));
        timeline.wait(job);
        assert_eq!(timeline.totals(), Totals { elapsed: 2.0, npu: 1.0, host: 1.12 });
    }
}

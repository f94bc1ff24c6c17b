//! Running products: the host stages one job and collects another while the NPU runs a third.

mod activations;
mod calibration;
mod collect;
mod in_place;
mod member;
mod pass;
mod stage;
mod submitter;
mod verify;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use calibration::{Calibration, Timing};
use in_place::Imports;
use member::Member;
use ork_driver_api::{Cancelled, Fault, Host, Kernel, Task, Workers};
use parking_lot::Mutex;
use pass::Batch;
use submitter::Submitter;

use crate::KernelDriver;
use crate::kernel::{Device, Failure};
use crate::memory::{Pool, Role, Scratch};
use crate::plan::{Limits, Modes, PER_CALL_PANEL_BYTES};
use crate::program::{Matmul, Program, Violation};

/// Checked programs take about a kilobyte each.
const MOST_PROGRAMS: usize = 4096;
/// How long jobs stay small after a large buffer was refused.
const CRAMPED_FOR: Duration = Duration::from_secs(60);

/// Why a product was not finished.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stop {
    #[error(transparent)]
    Fault(#[from] Fault),
    #[error(transparent)]
    Job(#[from] Failure),
    #[error("the NPU reported success, but {0}")]
    Wrong(String),
    #[error("an NPU job timed out, and the kernel has not given it back")]
    Runaway,
}

impl From<Stop> for Fault {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Fault(fault) => fault,
            Stop::Job(Failure::NoMemory) => Self::Memory(stop.to_string()),
            Stop::Job(_) | Stop::Wrong(_) => Self::Device(stop.to_string()),
            Stop::Runaway => Self::Runaway(stop.to_string()),
        }
    }
}

impl From<Cancelled> for Stop {
    fn from(cancelled: Cancelled) -> Self {
        Self::Fault(cancelled.into())
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Fault::Device(format!("cannot sync the CPU's cache with the NPU: {error}")).into()
    }
}

impl From<Violation> for Stop {
    fn from(violation: Violation) -> Self {
        Fault::Device(format!("Ork planned a task that is not safe to run ({violation})")).into()
    }
}

/// How one call uses the NPU.
#[derive(Clone, Copy)]
pub struct Settings {
    pub modes: Modes,
    /// Whether to fill outputs with a marker first, so that no old result can pass for a new one.
    pub prefill: bool,
}

/// Operands that the NPU has used where they lay.
#[derive(Clone, Copy, Default)]
pub struct InPlaceCounts {
    pub inputs: u64,
    pub outputs: u64,
    /// Products that did not check out in place, and were run again on copies.
    pub reruns: u64,
}

/// An open NPU with its memory.
pub struct Engine {
    pub kernel: Arc<dyn Kernel>,
    pub device: Arc<dyn Device>,
    pub submitter: Submitter,
    pub calibration: Calibration,
    /// Resident weights.
    pub weights: Arc<Pool>,
    /// Weights that are converted for one call.
    pub transient: Arc<Pool>,
    pub imports: Imports,
    pub in_place: Mutex<InPlaceCounts>,
    scratch: Scratch,
    programs: Mutex<HashMap<Matmul, Arc<Program>>>,
    /// Host memory for converted rows of X, kept from one call to the next.
    spare_rows: Mutex<Vec<u16>>,
    job_seconds: f64,
    cramped_since: Mutex<Option<Instant>>,
}

impl Engine {
    pub fn new(
        kernel: Arc<dyn Kernel>,
        device: Arc<dyn Device>,
        budget: usize,
        job: Duration,
    ) -> io::Result<Self> {
        let (identity, windows) = (device.identity(), device.windows());
        let is_rocket = identity.location.driver == KernelDriver::Rocket;
        Ok(Self {
            submitter: Submitter::new(&device)?,
            calibration: Calibration::new(identity.clock_hz, kernel.is_simulated()),
            weights: Pool::new(windows, budget, if is_rocket { 16 << 20 } else { 64 << 20 }),
            transient: Pool::new(windows, 256 << 20, PER_CALL_PANEL_BYTES),
            imports: Imports::default(),
            in_place: Mutex::default(),
            scratch: Scratch::new(windows, is_rocket),
            programs: Mutex::default(),
            spare_rows: Mutex::default(),
            job_seconds: job.as_secs_f64(),
            cramped_since: Mutex::default(),
            kernel,
            device,
        })
    }

    /// Allocates what two small jobs need, before resident weights can take the last of the memory.
    pub fn reserve(&self) -> Result<(), Fault> {
        let Limits { input, output, .. } = Limits::cramped(0.0);
        let mut held = Vec::new();
        for window in 0..self.device.windows().len() {
            self.transient.reserve(window, 2 * PER_CALL_PANEL_BYTES)?;
            for (role, bytes) in [(Role::Input, 2 * input), (Role::Output, output)].repeat(2) {
                held.push(self.scratch.take(window, role, bytes)?);
            }
        }
        Ok(())
    }

    pub fn limits(&self) -> Limits {
        if self.is_cramped() {
            Limits::cramped(self.job_seconds)
        } else {
            Limits::roomy(self.job_seconds)
        }
    }

    /// Runs tasks, together where they have the same X.
    pub fn run(&self, tasks: &mut [Task], settings: Settings, host: &Host) -> Result<Timing, Stop> {
        let members = tasks.iter().map(|task| Member::new(task, &settings.modes));
        let members = members.collect::<Result<Vec<_>, _>>()?;
        let (mut total, mut device_times) = (Timing::default(), Vec::new());
        for members in members.chunk_by(Member::can_share) {
            let timing = self.run_batch(Batch::new(self, members, settings, host))?;
            let work =
                |member: &Member| member.task.shape.m as f64 * member.task.shape.weight.n as f64;
            let each = timing.device / members.iter().map(work).sum::<f64>();
            device_times.extend(members.iter().map(|member| each * work(member)));
            total.add(&timing);
        }
        drop(members);
        for (task, seconds) in tasks.iter_mut().zip(device_times) {
            task.device_time = Some(Duration::from_secs_f64(seconds));
        }
        Ok(total)
    }

    fn run_batch(&self, mut batch: Batch) -> Result<Timing, Stop> {
        loop {
            match batch.run() {
                // The client may have changed its operands meanwhile, which is no fault of the NPU's.
                Err(Stop::Wrong(_)) if batch.stop_working_in_place() => {}
                Err(Stop::Fault(Fault::Memory(_))) if !self.is_cramped() => {
                    *self.cramped_since.lock() = Some(Instant::now());
                }
                result => return result,
            }
        }
    }

    fn is_cramped(&self) -> bool {
        self.cramped_since.lock().is_some_and(|since| since.elapsed() < CRAMPED_FOR)
    }

    fn program(&self, matmul: &Matmul) -> Result<Arc<Program>, Violation> {
        let mut programs = self.programs.lock();
        if let Some(program) = programs.get(matmul) {
            return Ok(program.clone());
        }
        if programs.len() == MOST_PROGRAMS {
            programs.clear();
        }
        let program = Arc::new(Program::new(matmul)?);
        programs.insert(*matmul, program.clone());
        Ok(program)
    }
}

/// Shares `items` among the workers, unless the `bytes` that they touch are too few to pay for it.
fn in_parallel<T: Send>(
    workers: &dyn Workers,
    items: &mut [T],
    bytes: usize,
    work: impl Fn(&mut [T]) + Sync,
) {
    let shares = (bytes >> 15).min(2 * workers.threads()).min(items.len());
    if shares <= 1 || workers.threads() == 1 {
        return work(items);
    }
    let shares: Vec<_> = items.chunks_mut(items.len().div_ceil(shares)).map(Mutex::new).collect();
    workers.run(shares.len(), &|share| work(&mut shares[share].lock()));
}

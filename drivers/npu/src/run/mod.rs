//! Running products: the host stages one job and collects another while the NPU runs a third.

mod activations;
mod calibration;
mod collect;
mod imported;
mod in_place;
mod launch;
mod pass;
mod planned;
mod results;
mod submitter;
mod sync;
pub mod verify;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::{Duration, Instant};

pub use calibration::{Calibration, Timing};
use in_place::Imports;
pub use launch::{Launcher, RunningJob, StagedJob};
use ork_driver_api::{Cancelled, DeviceCopy, Fault, Host, Task, Workers};
use ork_linux::{Syscalls, dma_buf};
use parking_lot::Mutex;
use pass::Batch;
use planned::PlannedTask;
pub use results::{QUAD, Results, quads};
use submitter::Submitter;

use self::imported::InPlace;
use crate::KernelDriver;
use crate::kernel::{Device, Failure};
use crate::memory::{Pool, Role, Scratch};
use crate::plan::{Limits, Model, Modes, PER_CALL_PANEL_BYTES};
use crate::program::{Matmul, Program, Violation};
use crate::weight::Resident;

/// Checked programs take about a kilobyte each.
const MOST_PROGRAMS: usize = 2048;
/// How long jobs stay small after a large buffer was refused.
const SMALL_JOBS_FOR: Duration = Duration::from_secs(60);

/// Why a product was not finished.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stop {
    #[error(transparent)]
    Fault(#[from] Fault),
    #[error(transparent)]
    Job(#[from] Failure),
    #[error("the NPU reported success, but {0}")]
    Wrong(String),
    #[error(
        "the NPU reported success, but its output is unwritten: the job timed out or was dropped"
    )]
    Unwritten,
    #[error("an NPU job timed out, and the kernel has not given it back")]
    Runaway,
}

impl Stop {
    /// Whether the NPU is to blame, and not a lack of memory or a caller that left.
    pub fn is_the_npus(&self) -> bool {
        !matches!(self, Self::Fault(_) | Self::Job(Failure::NoMemory))
    }

    /// Whether a job did not finish in time. The mainline kernel reports success for one.
    pub fn is_timeout(&self, driver: KernelDriver) -> bool {
        matches!(self, Self::Job(Failure::TimedOut | Failure::Overdue) | Self::Runaway)
            || (self, driver) == (&Self::Unwritten, KernelDriver::Rocket)
    }
}

impl From<Stop> for Fault {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Fault(fault) => fault,
            Stop::Job(Failure::NoMemory) => Self::Memory(stop.to_string()),
            Stop::Job(_) | Stop::Wrong(_) | Stop::Unwritten => Self::Device(stop.to_string()),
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
    /// Whether this is a step of the self-test. Its outputs are filled with a marker first, so that
    /// no old result can pass for a new one, and it is not planned for speed.
    pub is_probe: bool,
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
    pub kernel: Arc<dyn Syscalls>,
    pub device: Arc<dyn Device>,
    pub submitter: Submitter,
    pub calibration: Calibration,
    /// Resident weights.
    pub weights: Arc<Pool>,
    /// Weights that are converted for one call.
    pub transient: Arc<Pool>,
    pub imports: Imports,
    pub in_place: Mutex<InPlaceCounts>,
    /// Rows of fp16 results whose totals were further off than rounding usually puts them.
    pub doubtful_rows: AtomicUsize,
    pub scratch: Scratch,
    programs: Mutex<HashMap<Matmul, Arc<Program>>>,
    /// Host memory for converted rows of X, kept from one call to the next.
    spare_rows: Mutex<Vec<u16>>,
    job_seconds: f64,
    cramped_since: Mutex<Option<Instant>>,
}

impl Engine {
    pub fn new(
        kernel: Arc<dyn Syscalls>,
        device: Arc<dyn Device>,
        budget: usize,
        job: Duration,
    ) -> io::Result<Self> {
        let (identity, windows) = (device.identity(), device.windows());
        let is_rocket = identity.location.driver == KernelDriver::Rocket;
        Ok(Self {
            submitter: Submitter::new(&device)?,
            calibration: Calibration::new(
                Model::published(identity.location.driver, identity.clock_hz),
                kernel.is_simulated(),
            ),
            weights: Pool::new(windows, budget, if is_rocket { 16 << 20 } else { 64 << 20 }),
            transient: Pool::new(windows, 256 << 20, PER_CALL_PANEL_BYTES),
            imports: Imports::default(),
            in_place: Mutex::default(),
            doubtful_rows: AtomicUsize::new(0),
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
        let Limits { input, output, .. } = Limits::short_of_memory(0.0);
        let mut held = Vec::new();
        for window in 0..self.device.windows().len() {
            self.transient.reserve(window, 2 * PER_CALL_PANEL_BYTES)?;
            for (role, bytes) in [(Role::Input, 2 * input), (Role::Output, output)].repeat(2) {
                held.push(self.scratch.take(window, role, bytes)?);
            }
        }
        Ok(())
    }

    /// Panics unless this NPU made the copy, since its addresses would mean nothing here.
    pub fn resident<'c>(&self, copy: &'c DeviceCopy) -> &'c Resident {
        let is_ours = |weight: &&Resident| {
            [&self.weights, &self.transient].iter().any(|ours| Arc::ptr_eq(ours, &weight.pool))
        };
        copy.downcast_ref().filter(is_ours).expect("the copy was not prepared by this NPU")
    }

    pub fn limits(&self) -> Limits {
        if self.is_short_of_memory() {
            Limits::short_of_memory(self.job_seconds)
        } else {
            Limits::roomy(self.job_seconds)
        }
    }

    /// Runs tasks, together where they have the same X.
    ///
    /// Those whose Y is in place go first. Their dma-bufs are then synced before the CPU writes any
    /// other Y, which the sync could lose.
    pub fn run(&self, tasks: &mut [Task], settings: Settings, host: &Host) -> Result<Timing, Stop> {
        let planned_tasks = tasks.iter().map(|task| PlannedTask::new(task, self, &settings.modes));
        let mut planned_tasks = planned_tasks.collect::<Result<Vec<_>, _>>()?;
        in_place::arrange(self, &mut planned_tasks, &settings.modes);

        let (mut total, mut device_times) = (Timing::default(), vec![0.0; planned_tasks.len()]);
        let mut run_together = |planned_tasks: &[PlannedTask], indices: &[usize]| {
            let together: Vec<&PlannedTask> =
                indices.iter().map(|&index| &planned_tasks[index]).collect();
            let timing = self.run_batch(Batch::new(self, &together, settings, host))?;
            let work = |planned: &&PlannedTask| {
                planned.task.shape.m as f64 * planned.task.shape.weight.n as f64
            };
            let each = timing.device / together.iter().map(work).sum::<f64>();
            for (&index, planned) in indices.iter().zip(&together) {
                device_times[index] += each * work(planned);
            }
            total.add(&timing);
            Ok::<(), Stop>(())
        };
        let having_y = |planned_tasks: &[PlannedTask], is_in_place: bool| -> Vec<usize> {
            (0..planned_tasks.len())
                .filter(|&index| planned_tasks[index].in_place.y.is_some() == is_in_place)
                .collect()
        };
        having_y(&planned_tasks, true)
            .chunks(1)
            .try_for_each(|alone| run_together(&planned_tasks, alone))?;
        self.check_in_place(&mut planned_tasks, host);
        having_y(&planned_tasks, false)
            .chunk_by(|&a, &b| planned_tasks[a].can_share(&planned_tasks[b]))
            .try_for_each(|indices| run_together(&planned_tasks, indices))?;

        let errors =
            Vec::from_iter(planned_tasks.into_iter().map(|planned| planned.errors.into_inner()));
        for ((task, seconds), errors) in tasks.iter_mut().zip(device_times).zip(errors) {
            task.staging_errors = errors;
            task.device_time = Some(Duration::from_secs_f64(seconds));
        }
        Ok(total)
    }

    /// Syncs and checks each Y that the NPU has written in place. One that fails is left to be run
    /// on copies, since the client may have changed its operands, which is no fault of the NPU's.
    fn check_in_place(&self, planned_tasks: &mut [PlannedTask], host: &Host) {
        let mut is_synced = BTreeMap::new();
        for planned in planned_tasks {
            let InPlace { x, y: Some(y) } = &planned.in_place else { continue };
            let sync =
                || dma_buf::sync(&*self.kernel, y.range.fd, dma_buf::Sync::BeforeReading).is_ok();
            if *is_synced.entry(y.range.id).or_insert_with(sync)
                && verify::is_right_in_place(planned, host.workers)
            {
                let mut counts = self.in_place.lock();
                counts.inputs += u64::from(x.is_some());
                counts.outputs += 1;
            } else {
                self.in_place.lock().reruns += 1;
                planned.in_place = InPlace::default();
            }
        }
    }

    fn run_batch(&self, mut batch: Batch) -> Result<Timing, Stop> {
        loop {
            match batch.run() {
                // The client may have changed its operands meanwhile, which is no fault of the NPU's.
                Err(Stop::Wrong(_)) if batch.stop_working_in_place() => {}
                Err(Stop::Fault(Fault::Memory(_))) if !self.is_short_of_memory() => {
                    self.note_memory_shortage()
                }
                result => return result,
            }
        }
    }

    /// Keeps jobs small for a while, after a large buffer was refused.
    pub fn note_memory_shortage(&self) {
        *self.cramped_since.lock() = Some(Instant::now());
    }

    pub fn is_short_of_memory(&self) -> bool {
        self.cramped_since.lock().is_some_and(|since| since.elapsed() < SMALL_JOBS_FOR)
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
    workers.for_each(items.chunks_mut(items.len().div_ceil(shares)), work);
}

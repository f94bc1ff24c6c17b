//! One job, from its empty buffers to its end on the NPU.
//!
//! A [`Launcher`] gives a planned job its buffers. The caller puts rows of X in that [`StagedJob`] and
//! starts it, and its [`RunningJob`] ends in [`Results`](super::Results).

use std::sync::Arc;
use std::time::{Duration, Instant};

use ork_driver_api::{Fault, Host};
use ork_timeline::{JobEnd, Load, SYNC_SECONDS_PER_BYTE, Timeline};

use super::submitter::{Elapsed, Submission, Submitter, Ticket};
use super::{Engine, Settings, Stop, Timing};
use crate::KernelDriver;
use crate::kernel::{Buffer, Chain};
use crate::memory::Role;
use crate::plan::{self, CORES, Depth, InputBlock, Job, Model, PROGRAM_BYTES, Task, Work};
use crate::program::{ATOM, Addresses, Iova};
use crate::weight::Panel;

/// No result can be this: as fp32 it is a NaN, and as int32 it is beyond any slice's sum.
const MARKER: u32 = 0x7FC0_5A5A;
/// The vendor kernel reports a timeout up to half a second late, after its timer's slack and a
/// reset. Giving up before that would take a recovered NPU for a stuck one.
const LATE_REPORT: Duration = Duration::from_millis(1500);

/// What jobs of one depth have in common.
#[derive(Clone, Copy)]
pub struct Launcher<'a> {
    pub engine: &'a Engine,
    pub settings: Settings,
    pub model: Model,
    pub depth: &'a Depth,
}

/// The rows of a job's only product, in a client's dma-buf.
pub struct ClientRows {
    pub buffer: Arc<Buffer>,
    pub offset: usize,
    pub stride: usize,
}

/// A job and its buffers.
pub struct StagedJob<'a> {
    pub job: Job,
    pub(super) launcher: Launcher<'a>,
    /// Each has its rows of X first, and then its programs.
    pub(super) inputs: Buffers,
    pub(super) outputs: Buffers,
    x_in_place: Option<ClientRows>,
    y_in_place: Option<ClientRows>,
}

/// A job that has been handed to the submitting thread. Dropping it waits for the job, or a panic
/// could give a client its Y back while the NPU is still writing it.
pub struct RunningJob<'a> {
    outstanding: Outstanding<'a>,
    staged: StagedJob<'a>,
    modelled_end: JobEnd,
}

/// A ticket that has not been waited for yet.
struct Outstanding<'a>(&'a Submitter, Option<Ticket>);

/// A job's buffer in each window that needs one.
#[derive(Default)]
pub struct Buffers([Option<Arc<Buffer>>; CORES]);

impl Buffers {
    #[inline]
    pub fn of(&self, window: usize) -> &Arc<Buffer> {
        self.0[window].as_ref().expect("every window with a task has buffers")
    }

    /// Each buffer, with its window's entry in `bytes`.
    fn with(&self, bytes: [usize; CORES]) -> impl Iterator<Item = (&Buffer, usize)> {
        self.0.iter().zip(bytes).filter_map(|(buffer, bytes)| Some((buffer.as_deref()?, bytes)))
    }
}

impl<'a> Launcher<'a> {
    pub fn new(engine: &'a Engine, settings: Settings, depth: &'a Depth) -> Self {
        Self { engine, settings, model: engine.calibration.model(), depth }
    }

    /// The planner for some products.
    pub fn work<'w>(&'w self, products: &'w [plan::ProductOutline]) -> Work<'w> {
        Work {
            depth: self.depth,
            modes: self.settings.modes.of(self.depth.format()),
            model: &self.model,
            products,
            whole_rows: false,
            is_probe: self.settings.is_probe,
        }
    }

    pub fn stage(self, job: Job) -> Result<StagedJob<'a>, Fault> {
        self.stage_in_place(job, None, None)
    }

    /// As [`Launcher::stage`], but an operand that is given stays where it is.
    pub fn stage_in_place(
        self,
        job: Job,
        x_in_place: Option<ClientRows>,
        y_in_place: Option<ClientRows>,
    ) -> Result<StagedJob<'a>, Fault> {
        let (inputs, outputs) = Default::default();
        let mut staged = StagedJob { job, launcher: self, inputs, outputs, x_in_place, y_in_place };
        for window in (0..CORES).filter(|&window| staged.job.output_bytes[window] > 0) {
            let take = |role, bytes| self.engine.scratch.take(window, role, bytes);
            let programs = staged.job.tasks().filter(|task| task.window == window).count();
            let input_bytes = staged.x_bytes()[window] + programs * PROGRAM_BYTES;
            staged.inputs.0[window] = Some(take(Role::Input, input_bytes)?);
            staged.outputs.0[window] = Some(match &staged.y_in_place {
                Some(y) => y.buffer.clone(),
                None => take(Role::Output, staged.job.output_bytes[window])?,
            });
        }
        if self.depth.is_cube {
            staged.zero_padding_rows();
        }
        Ok(staged)
    }
}

impl<'a> StagedJob<'a> {
    /// Writes a row of a block of X, counted from the block's start.
    ///
    /// # Safety
    /// No other thread is putting the same row.
    #[inline]
    pub unsafe fn put_row(&self, block: &InputBlock, row: usize, mut values: &[u8]) {
        let memory = self.inputs.of(block.window).memory();
        // SAFETY: the job has not started, and each row's bytes are its own.
        let bytes = |at, len| unsafe { memory.bytes_mut(at..at + len) };
        for strip in &block.strips {
            let part = values.split_off(..strip.row_bytes).expect("the strips make up a row");
            match strip.locate(row) {
                (start, ATOM) => bytes(start, part.len()).copy_from_slice(part),
                (start, step) => {
                    for (index, atom) in part.as_chunks::<ATOM>().0.iter().enumerate() {
                        bytes(start + index * step, ATOM).copy_from_slice(atom);
                    }
                }
            }
        }
    }

    /// Hands the job over. `panels` are those of each product that it was planned for.
    pub fn start(
        self,
        panels: &[impl AsRef<[Arc<Panel>]>],
        host: &Host,
    ) -> Result<RunningJob<'a>, Stop> {
        let (Launcher { engine, settings, .. }, job) = (self.launcher, &self.job);
        let mut ends = self.x_bytes();
        let chain = |tasks: &Vec<Task>| self.write_chain(tasks, panels, &mut ends[tasks[0].window]);
        let chains = job.chains.iter().map(chain).collect::<Result<Vec<_>, _>>()?;
        host.note(Load::traffic(ends.iter().sum()));
        engine.flush(self.inputs.with(ends), host)?;
        if self.is_marking() {
            self.mark(host)?;
        }

        let used = job.tiles.iter().flat_map(|it| &panels[it.product].as_ref()[it.panels.clone()]);
        let slack = 4.0 * engine.kernel.slowdown();
        let submission = Submission {
            submits: if job.submits == 1 {
                vec![chains]
            } else {
                one_task_at_a_time(&chains, job.submits)
            },
            start: settings.modes.start,
            format: self.launcher.depth.format(),
            timeout: settings.modes.start.timeout()
                + LATE_REPORT
                + Duration::from_secs_f64(slack * job.device_time),
            writes_in_place: self.y_in_place.is_some(),
            _weights: Box::new(used.cloned().collect::<Vec<_>>()),
        };
        // SAFETY: `Program` has checked each task, and `write_chain` has checked its bounds and
        // listed its buffers. They were flushed above.
        let ticket = unsafe { engine.submitter.start(submission) };
        let modelled_end = host.timeline.map(|timeline| self.model_on(timeline));
        let outstanding = Outstanding(&engine.submitter, Some(ticket));
        Ok(RunningJob { outstanding, staged: self, modelled_end: modelled_end.unwrap_or_default() })
    }

    /// The published costs are used, so that the timeline is the same on every board.
    fn model_on(&self, timeline: &Timeline) -> JobEnd {
        let Launcher { engine, model, .. } = self.launcher;
        let published = engine.calibration.published().counting_operands_as(&model);
        let outputs = self.outputs.with(self.job.output_bytes).map(|(buffer, _)| buffer.len());
        let synced: usize = if self.is_synced_by_waiting() { outputs.sum() } else { 0 };
        let seconds = self.job.time_on_device(&published) + synced as f64 * SYNC_SECONDS_PER_BYTE;
        timeline.submit(seconds, self.job.bus_bytes())
    }

    /// Mainline syncs the results when the submitting thread waits for them, before the next job starts.
    fn is_synced_by_waiting(&self) -> bool {
        self.launcher.depth.driver == KernelDriver::Rocket
    }

    fn x_bytes(&self) -> [usize; CORES] {
        if self.x_in_place.is_some() { [0; CORES] } else { self.job.input_bytes }
    }

    fn zero_padding_rows(&mut self) {
        let zeros = vec![0; self.launcher.depth.row_bytes()];
        for block in &self.job.inputs {
            // SAFETY: no other thread has the job.
            let put = |row| unsafe { self.put_row(block, row, &zeros) };
            (block.rows.len()..block.strips[0].rows).for_each(put);
        }
    }

    /// Writes one core's programs from `end` on, checking every access against its buffer.
    fn write_chain(
        &self,
        tasks: &[Task],
        panels: &[impl AsRef<[Arc<Panel>]>],
        end: &mut usize,
    ) -> Result<Chain, Stop> {
        let Launcher { engine, settings, depth, .. } = self.launcher;
        let (input, output) = (self.inputs.of(tasks[0].window), self.outputs.of(tasks[0].window));
        // The mainline kernel starts each program itself.
        let is_linked =
            depth.driver == KernelDriver::Rknpu && settings.modes.of(depth.format()).chains;
        let mut chain = Chain {
            programs: Vec::new(),
            words: 0,
            reads: vec![input.clone()],
            writes: output.clone(),
        };
        for (index, task) in tasks.iter().enumerate() {
            let program = engine.program(&task.matmul)?;
            let weights = &panels[task.product].as_ref()[task.panel].memory;
            let first_row = |rows: &ClientRows| rows.offset + task.rows.start * rows.stride;
            let (source, a) =
                self.x_in_place.as_ref().map_or((input, task.a), |x| (&x.buffer, first_row(x)));
            let (c, extent) =
                (self.y_in_place.as_ref().map_or(task.c, first_row), program.footprint());
            let next = (is_linked && index + 1 < tasks.len()).then_some(*end + PROGRAM_BYTES);
            let at = Addresses {
                a: inside(source.iova(a, extent.a_bytes))?,
                b: inside(weights.iova(task.b, extent.b_bytes))?,
                c: inside(output.iova(c, extent.c_bytes))?,
                next: next.map(|next| inside(input.iova(next, PROGRAM_BYTES))).transpose()?,
            };
            chain.words = program.word_count();
            chain.programs.push(inside(input.iova(*end, PROGRAM_BYTES))?);
            // SAFETY: the buffer is this job's, which has not started.
            let words = unsafe { input.memory().bytes_mut(*end..*end + 8 * chain.words) };
            program.write(at, bytemuck::cast_slice_mut(words));
            *end += PROGRAM_BYTES;
            for read in [source, weights.buffer()] {
                if !chain.reads.iter().any(|listed| Arc::ptr_eq(listed, read)) {
                    chain.reads.push(read.clone());
                }
            }
        }
        Ok(chain)
    }

    /// The mainline kernel reports success for jobs that failed, so there every job is marked.
    fn is_marking(&self) -> bool {
        let Launcher { settings, depth, .. } = self.launcher;
        self.y_in_place.is_none() && (settings.is_probe || depth.driver == KernelDriver::Rocket)
    }

    /// Puts the marker in the last word that each task writes, or in every word.
    fn mark(&self, host: &Host) -> Result<(), Stop> {
        for task in self.job.tasks() {
            let end = task.results_end();
            let start = if self.launcher.settings.is_probe { task.c } else { end - 4 };
            // SAFETY: the buffer is this job's, which has not started.
            let words = unsafe { self.outputs.of(task.window).memory().bytes_mut(start..end) };
            bytemuck::cast_slice_mut(words).fill(MARKER);
        }
        Ok(self.launcher.engine.flush(self.outputs.with(self.job.output_bytes), host)?)
    }

    fn timing(&self, Elapsed { wall, round_trip, hardware }: Elapsed) -> Timing {
        let (Launcher { engine, model, .. }, job) = (self.launcher, &self.job);
        let is_simulated = engine.kernel.is_simulated();
        let device = match hardware {
            Some(time) => time.as_secs_f64() + job.submits as f64 * model.submit,
            None if is_simulated => job.device_time,
            None => wall.as_secs_f64(),
        };
        Timing {
            device,
            modelled_device: job.device_time,
            round_trip: if is_simulated { device } else { round_trip.as_secs_f64() },
            cores: job.chains.len(),
            longest_chain: job.chains.iter().map(Vec::len).max().unwrap_or(0),
            ..Timing::default()
        }
    }
}

impl<'a> RunningJob<'a> {
    /// Waits for the job, and makes its results fit to read.
    pub(super) fn wait(self, host: &Host) -> Result<(StagedJob<'a>, Timing), Stop> {
        let Self { mut outstanding, staged, modelled_end } = self;
        let mut timing = staged.timing(outstanding.wait().expect("it is waited for once")?);
        host.timeline.inspect(|timeline| timeline.wait(modelled_end));
        let start = Instant::now();
        if staged.y_in_place.is_none() && !staged.is_synced_by_waiting() {
            staged
                .launcher
                .engine
                .invalidate(staged.outputs.with(staged.job.output_bytes), host)?;
        }
        let is_unwritten = |task: &Task| {
            let (memory, end) = (staged.outputs.of(task.window).memory(), task.results_end());
            // SAFETY: the job is over, and its buffers are still its own.
            let last = unsafe { memory.bytes(end - 4..end) };
            last == MARKER.to_ne_bytes()
        };
        if staged.is_marking() && staged.job.tasks().any(is_unwritten) {
            return Err(Stop::Unwritten);
        }
        timing.host = start.elapsed().as_secs_f64();
        Ok((staged, timing))
    }

    /// Gives the job up after `stop`, and returns that or something worse.
    pub fn abandon(mut self, stop: Stop) -> Stop {
        if let Some(Err(Stop::Runaway)) = self.outstanding.wait() { Stop::Runaway } else { stop }
    }
}

impl Outstanding<'_> {
    fn wait(&mut self) -> Option<Result<Elapsed, Stop>> {
        self.1.take().map(|ticket| self.0.wait(ticket))
    }
}

impl Drop for Outstanding<'_> {
    fn drop(&mut self) {
        self.wait();
    }
}

fn inside(address: Option<Iova>) -> Result<Iova, Fault> {
    address
        .ok_or_else(|| Fault::Device("Ork planned a task that reaches outside its buffer".into()))
}

/// The chains as `submits` submits, each with at most one task for a core.
fn one_task_at_a_time(chains: &[Chain], submits: usize) -> Vec<Vec<Chain>> {
    let submit = |index: usize| {
        let link = |chain: &Chain| {
            Some(Chain { programs: vec![*chain.programs.get(index)?], ..chain.clone() })
        };
        chains.iter().filter_map(link).collect()
    };
    (0..submits).map(submit).collect()
}

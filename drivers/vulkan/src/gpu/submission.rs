//! One command buffer in flight, with all that it uses.

use std::any::Any;
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::{Duration, Instant};

use ash::vk;
use ash::vk::PipelineStageFlags as PipelineStage;
use ork_driver_api::Fault;
use parking_lot::Mutex;

use super::commands::Commands;
use super::{Binding, Buffer, Gpu, Pipelines, Place, Recorded, fault, short_waits, word};

/// Sleeping on a fence costs tens of microseconds, so a job expected within this is polled.
const POLL: Duration = Duration::from_micros(300);
/// The same beside a discrete GPU, where a busy core takes no power or memory bandwidth from the job.
const DISCRETE_POLL: Duration = Duration::from_millis(5);
/// One caller overlaps its host work with the device's on two submissions.
const IDLE_SUBMISSIONS: usize = 2;

/// One kernel launch. X and Y are ranges of the submission's own buffers.
pub struct Dispatch {
    pub pipeline: vk::Pipeline,
    pub weights: Binding,
    pub code_book: Binding,
    pub x: Range<usize>,
    pub y: Range<usize>,
    pub push: Vec<u32>,
    pub workgroups: [u32; 2],
    /// Whether to read the device's clock once this and all earlier launches have finished.
    pub timed: bool,
    /// Where Y goes, if not to the download buffer.
    pub export: Option<Export>,
}

/// Copies from the submission's Y into imported memory.
pub struct Export {
    pub target: Buffer,
    pub regions: Vec<vk::BufferCopy>,
}

/// A device's submissions.
pub struct Submissions {
    pub gpu: Arc<Gpu>,
    pub pipelines: Arc<Pipelines>,
    /// Whether kernels work on device memory, with copies to and from the host's.
    pub staged: bool,
    /// Calls that are between two rounds, where they may be overtaken.
    pub paused_calls: AtomicUsize,
    idle: Mutex<Vec<Submission>>,
}

impl Submissions {
    pub fn new(gpu: Arc<Gpu>, pipelines: Arc<Pipelines>, staged: bool) -> Self {
        Self { gpu, pipelines, staged, paused_calls: AtomicUsize::new(0), idle: Mutex::default() }
    }

    /// An idle submission or a new one, so that no caller waits for another.
    pub fn take(&self) -> Result<Submission, Fault> {
        let idle = self.idle.lock().pop();
        idle.map_or_else(|| Submission::new(self), Ok)
    }

    /// Has `submit` start a job, and waits for its end. `owner` keeps the job's buffers alive.
    pub fn run_job(
        &self,
        owner: Arc<dyn Any + Send + Sync>,
        submit: impl FnOnce(&mut Submission) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let mut submission = self.take()?;
        submission.keep(owner);
        submit(&mut submission)?;
        self.finish(submission, Duration::MAX).map(drop)
    }

    /// Waits for a submission's job as [`Submission::wait`] does, and takes the submission back.
    pub fn finish(
        &self,
        mut submission: Submission,
        expected: Duration,
    ) -> Result<Vec<Duration>, Fault> {
        let times = submission.wait(expected)?;
        self.put_back(submission);
        Ok(times)
    }

    pub fn put_back(&self, submission: Submission) {
        let mut idle = self.idle.lock();
        if idle.len() < IDLE_SUBMISSIONS {
            idle.push(submission);
        }
    }
}

/// Filled, submitted, waited for and read, in that order.
pub struct Submission {
    held: ManuallyDrop<Held>,
    staged: bool,
    pool: vk::CommandPool,
    commands: vk::CommandBuffer,
    descriptors: vk::DescriptorPool,
    queries: vk::QueryPool,
    fence: vk::Fence,
    timestamps: Cell<usize>,
    /// Whether the device may be using the submission.
    busy: bool,
}

/// What must outlive the submission's job, and is leaked if that never ends.
struct Held {
    upload: Option<Buffer>,
    x: Option<Buffer>,
    y: Option<Buffer>,
    download: Option<Buffer>,
    exports: Vec<Buffer>,
    others: Vec<Arc<dyn Any + Send + Sync>>,
    pipelines: Arc<Pipelines>,
    gpu: Arc<Gpu>,
}

impl Submission {
    /// The most dispatches in one submission.
    pub const DISPATCHES: usize = 512;

    fn new(submissions: &Submissions) -> Result<Self, Fault> {
        let Gpu { device, family, clock, .. } = &*submissions.gpu;
        let mut submission = Self {
            held: ManuallyDrop::new(Held {
                upload: None,
                x: None,
                y: None,
                download: None,
                exports: Vec::new(),
                others: Vec::new(),
                pipelines: submissions.pipelines.clone(),
                gpu: submissions.gpu.clone(),
            }),
            staged: submissions.staged,
            pool: Default::default(),
            commands: Default::default(),
            descriptors: Default::default(),
            queries: Default::default(),
            fence: Default::default(),
            timestamps: Cell::new(0),
            busy: false,
        };
        submission.descriptors = submissions.pipelines.descriptor_pool(Self::DISPATCHES)?;
        let failed = fault("creating a command buffer");
        // SAFETY: each `info` borrows all that it points to. `drop` accepts handles that are still null.
        unsafe {
            let info = vk::CommandPoolCreateInfo::default().queue_family_index(*family);
            submission.pool = device.create_command_pool(&info, None).map_err(&failed)?;
            let info = vk::CommandBufferAllocateInfo::default()
                .command_pool(submission.pool)
                .command_buffer_count(1);
            submission.commands = device.allocate_command_buffers(&info).map_err(&failed)?[0];
            submission.fence = device.create_fence(&Default::default(), None).map_err(&failed)?;
            if clock.is_some() {
                let info = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP);
                let info = info.query_count(word(Self::DISPATCHES + 1));
                submission.queries = device.create_query_pool(&info, None).map_err(&failed)?;
            }
        }
        Ok(submission)
    }

    /// Room for `len` bytes on their way to the device.
    pub fn upload(&mut self, len: usize) -> Result<&mut [u8], Fault> {
        assert!(!self.busy);
        let Held { upload, gpu, .. } = &mut *self.held;
        Ok(&mut at_least(upload, gpu, len, Place::Upload)?.bytes()[..len])
    }

    /// The Y of the job that [`Submission::wait`] saw finish.
    pub fn download(&mut self) -> Result<&[u8], Fault> {
        assert!(!self.busy);
        self.held.download.as_mut().expect("a job has run").downloaded()
    }

    /// Keeps the owner of a [`Binding`] alive until the next job is over.
    pub fn keep(&mut self, owner: Arc<dyn Any + Send + Sync>) {
        self.held.others.push(owner);
    }

    /// Starts copying the upload buffer to `targets`, one after another, and then runs any recorded
    /// commands. The owners of both, and of the buffers that the commands use, are [kept](Submission::keep).
    pub fn submit_recorded(
        &mut self,
        targets: &[Binding],
        recorded: Option<&Recorded>,
    ) -> Result<(), Fault> {
        self.begin(2)?;
        let (commands, mut offset) = (self.commands(), 0);
        let work = PipelineStage::TRANSFER | PipelineStage::COMPUTE_SHADER;
        commands.barrier(work, work);
        for &target in targets {
            let upload = self.held.upload.as_ref().expect("it was filled").binding(0..1);
            commands.copy(upload.offset(offset), target);
            offset += target.range;
        }
        commands.barrier(PipelineStage::TRANSFER, work);
        if let Some(recorded) = recorded {
            self.read_clock();
            // SAFETY: the submission is recording, and all that the commands use is kept.
            unsafe { self.held.gpu.device.cmd_execute_commands(self.commands, &[recorded.raw]) };
            self.read_clock();
        }
        self.submit()
    }

    /// Starts filling `target`, whose owner is [kept](Submission::keep), with zeros.
    pub fn submit_clear(&mut self, target: Binding) -> Result<(), Fault> {
        self.begin(0)?;
        self.commands().clear(target);
        self.submit()
    }

    /// Starts independent dispatches on the upload buffer. Their weights are [kept](Submission::keep).
    pub fn submit_dispatches(
        &mut self,
        dispatches: Vec<Dispatch>,
        repeats: u32,
    ) -> Result<(), Fault> {
        let x_len = dispatches.iter().map(|dispatch| dispatch.x.end).max().unwrap_or(0);
        let y_len = dispatches.iter().map(|dispatch| dispatch.y.end).max().unwrap_or(0);
        let Held { upload, x, y, download, gpu, .. } = &mut *self.held;
        let upload = upload.as_ref().expect("it was filled").binding(0..x_len);
        let download = at_least(download, gpu, y_len, Place::Download)?.binding(0..y_len);
        let (x, y) = match self.staged {
            false => (upload, download),
            true => (
                at_least(x, gpu, x_len, Place::Device)?.binding(0..x_len),
                at_least(y, gpu, y_len, Place::Device)?.binding(0..y_len),
            ),
        };

        self.begin(1 + dispatches.iter().filter(|dispatch| dispatch.timed).count())?;
        if self.staged {
            self.commands().copy(upload, x);
            self.commands().barrier(PipelineStage::TRANSFER, PipelineStage::COMPUTE_SHADER);
        }
        self.record_dispatches(&dispatches, [x, y], repeats)?;
        if self.staged {
            self.commands().barrier(PipelineStage::COMPUTE_SHADER, PipelineStage::TRANSFER);
            self.record_downloads(dispatches, y, download);
        }
        self.commands().barrier(
            if self.staged { PipelineStage::TRANSFER } else { PipelineStage::COMPUTE_SHADER },
            PipelineStage::HOST,
        );
        self.submit()
    }

    fn record_dispatches(
        &self,
        dispatches: &[Dispatch],
        [x, y]: [Binding; 2],
        repeats: u32,
    ) -> Result<(), Fault> {
        let part = |whole: Binding, bytes: &Range<usize>| {
            whole.offset(bytes.start as u64).range(bytes.len() as u64)
        };
        let mut commands = self.commands();
        let sets = dispatches.iter().map(|it| {
            let buffers = [it.weights, part(x, &it.x), part(y, &it.y), it.code_book];
            commands.bind(self.descriptors, &buffers)
        });
        let sets: Vec<_> = sets.collect::<Result<_, _>>()?;
        self.read_clock();
        for run in 0..=repeats {
            if run > 0 {
                commands.barrier(PipelineStage::COMPUTE_SHADER, PipelineStage::COMPUTE_SHADER);
            }
            for (dispatch, &set) in dispatches.iter().zip(&sets) {
                let [across, down] = dispatch.workgroups;
                commands.dispatch(dispatch.pipeline, set, &dispatch.push, [across, down, 1]);
                if dispatch.timed && run == repeats {
                    self.read_clock();
                }
            }
        }
        Ok(())
    }

    /// Notes the time at which all that is recorded so far has finished.
    fn read_clock(&self) {
        let Gpu { device, clock: Some(_), .. } = &*self.held.gpu else { return };
        // SAFETY: the submission is recording, and `begin` has reset this query.
        unsafe {
            device.cmd_write_timestamp(
                self.commands,
                PipelineStage::BOTTOM_OF_PIPE,
                self.queries,
                word(self.timestamps.get()),
            )
        };
        self.timestamps.update(|count| count + 1);
    }

    fn record_downloads(&mut self, dispatches: Vec<Dispatch>, y: Binding, download: Binding) {
        let mut staged: Vec<vk::BufferCopy> = Vec::new();
        for dispatch in dispatches {
            let (start, end) = (dispatch.y.start as u64, dispatch.y.end as u64);
            match (dispatch.export, staged.last_mut()) {
                (Some(Export { target, regions }), _) => {
                    self.commands().copy_regions(y, target.binding(0..1), &regions);
                    self.held.exports.push(target);
                }
                // Neighbours are apart by their alignment at most, and go in one copy.
                (None, Some(last)) if start - (last.src_offset + last.size) < 256 => {
                    last.size = end - last.src_offset;
                }
                (None, _) => staged.push(vk::BufferCopy {
                    src_offset: start,
                    dst_offset: start,
                    size: end - start,
                }),
            }
        }
        if !staged.is_empty() {
            self.commands().copy_regions(y, download, &staged);
        }
    }

    fn begin(&mut self, timestamps: usize) -> Result<(), Fault> {
        assert!(!self.busy);
        self.timestamps.set(0);
        let device = &self.held.gpu.device;
        let once = vk::CommandBufferBeginInfo::default()
            .flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
        // SAFETY: the device is not using the submission.
        unsafe {
            (device.reset_command_pool(self.pool, Default::default()))
                .and_then(|()| device.reset_descriptor_pool(self.descriptors, Default::default()))
                .and_then(|()| device.reset_fences(&[self.fence]))
                .and_then(|()| device.begin_command_buffer(self.commands, &once))
                .map_err(fault("recording a job"))?;
            if timestamps > 0 && self.held.gpu.clock.is_some() {
                device.cmd_reset_query_pool(self.commands, self.queries, 0, word(timestamps));
            }
        }
        Ok(())
    }

    /// Only between [`Submission::begin`] and [`Submission::submit`].
    fn commands(&self) -> Commands<'_> {
        // SAFETY: the submission is recording, and holds every buffer until its job is over.
        unsafe { Commands::new(&self.held.pipelines, self.commands) }
    }

    fn submit(&mut self) -> Result<(), Fault> {
        let Gpu { device, queue, .. } = &*self.held.gpu;
        let commands = [self.commands];
        let info = [vk::SubmitInfo::default().command_buffers(&commands)];
        // SAFETY: the recording is complete, and the queue is locked.
        unsafe {
            (device.end_command_buffer(self.commands))
                .and_then(|()| device.queue_submit(*queue.lock(), &info, self.fence))
        }
        .map_err(fault("submitting a job"))?;
        self.busy = true;
        Ok(())
    }

    /// Waits for the job, which should take `expected`. Returns the device's time for each stretch
    /// that ends with a timed dispatch, or nothing if it has no clock.
    pub fn wait(&mut self, expected: Duration) -> Result<Vec<Duration>, Fault> {
        let Held { gpu, exports, others, .. } = &mut *self.held;
        // SAFETY: the fence belongs to the device.
        let wait =
            |nanoseconds| unsafe { gpu.device.wait_for_fences(&[self.fence], true, nanoseconds) };
        let longest = if gpu.caps.is_discrete() { DISCRETE_POLL } else { POLL };
        let poll = expected < longest && !gpu.caps.is_software();
        let (start, mut outcome) = (Instant::now(), Err(vk::Result::TIMEOUT));
        while poll && outcome == Err(vk::Result::TIMEOUT) && start.elapsed() < longest {
            outcome = wait(0);
        }
        let mut waits = short_waits(gpu.timeout);
        while outcome == Err(vk::Result::TIMEOUT)
            && let Some(time) = waits.next()
        {
            outcome = wait(time.subsec_nanos().into());
        }
        if let Err(error) = outcome {
            let message = match error {
                vk::Result::TIMEOUT => format!("a job did not finish within {:?}", gpu.timeout),
                _ => format!("a job failed ({error:?})"),
            };
            // A lost device runs nothing more. After any other failure the job may go on.
            self.busy = error != vk::Result::ERROR_DEVICE_LOST;
            let runaway = self.busy && !exports.is_empty();
            return Err(if runaway { Fault::Runaway(message) } else { Fault::Device(message) });
        }
        self.busy = false;
        exports.clear();
        others.clear();

        let Some((tick, mask)) = gpu.clock.filter(|_| self.timestamps.get() > 0) else {
            return Ok(Vec::new());
        };
        let mut ticks = vec![0u64; self.timestamps.get()];
        // SAFETY: the finished job wrote this many timestamps.
        unsafe {
            gpu.device.get_query_pool_results(
                self.queries,
                0,
                &mut ticks,
                vk::QueryResultFlags::TYPE_64,
            )
        }
        .map_err(fault("reading the device's clock"))?;
        let seconds = |pair: &[u64]| (pair[1].wrapping_sub(pair[0]) & mask) as f64 * tick * 1e-9;
        Ok(ticks
            .windows(2)
            .map(|pair| Duration::try_from_secs_f64(seconds(pair)).unwrap_or_default())
            .collect())
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        if self.busy {
            return;
        }
        let device = &self.held.gpu.device;
        // SAFETY: the device is not using the submission, and `held` is not touched again.
        unsafe {
            device.destroy_fence(self.fence, None);
            device.destroy_query_pool(self.queries, None);
            device.destroy_descriptor_pool(self.descriptors, None);
            device.destroy_command_pool(self.pool, None);
            ManuallyDrop::drop(&mut self.held);
        }
    }
}

/// The buffer in `slot`, replaced first if it is too small.
fn at_least<'a>(
    slot: &'a mut Option<Buffer>,
    gpu: &Arc<Gpu>,
    len: usize,
    place: Place,
) -> Result<&'a mut Buffer, Fault> {
    let buffer = match slot.take().filter(|buffer| buffer.len() >= len) {
        Some(buffer) => buffer,
        None => Buffer::new(gpu, len.next_power_of_two().max(1 << 16), place)?,
    };
    Ok(slot.insert(buffer))
}

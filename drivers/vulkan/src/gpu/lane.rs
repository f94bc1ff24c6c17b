//! One command buffer in flight, with all that it uses.

use std::any::Any;
use std::mem::{self, ManuallyDrop};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::{Duration, Instant};

use ash::vk;
use ash::vk::{AccessFlags as Access, PipelineStageFlags as Stage};
use ork_driver_api::Fault;
use parking_lot::Mutex;

use super::pipelines::{BINDINGS, PUSH_WORDS};
use super::{Binding, Buffer, Gpu, Pipelines, Place, fault, short_waits, word};

/// Sleeping on a fence costs tens of microseconds, so a job expected within this is polled.
const POLL: Duration = Duration::from_micros(300);
/// One caller overlaps its host work with the device's on two lanes.
const IDLE_LANES: usize = 2;

/// One kernel launch. X and Y are ranges of the lane's own buffers.
pub struct Dispatch {
    pub pipeline: vk::Pipeline,
    pub weights: Binding,
    pub code_book: Binding,
    pub x: Range<usize>,
    pub y: Range<usize>,
    pub push: [u32; PUSH_WORDS],
    pub workgroups: [u32; 2],
    /// Whether to read the device's clock once this and all earlier launches have finished.
    pub timed: bool,
    /// Where Y goes, if not to the download buffer.
    pub export: Option<Export>,
}

/// Copies from the lane's Y into imported memory.
pub struct Export {
    pub target: Buffer,
    pub regions: Vec<vk::BufferCopy>,
}

/// A device's lanes.
pub struct Lanes {
    pub gpu: Arc<Gpu>,
    pub pipelines: Arc<Pipelines>,
    /// Whether kernels work on device memory, with copies to and from the host's.
    pub staged: bool,
    /// Calls that are between two rounds, where they may be overtaken.
    pub paused_calls: AtomicUsize,
    idle: Mutex<Vec<Lane>>,
}

impl Lanes {
    pub fn new(gpu: Arc<Gpu>, pipelines: Arc<Pipelines>, staged: bool) -> Self {
        Self { gpu, pipelines, staged, paused_calls: AtomicUsize::new(0), idle: Mutex::default() }
    }

    /// An idle lane or a new one, so that no caller waits for another.
    pub fn take(&self) -> Result<Lane, Fault> {
        let idle = self.idle.lock().pop();
        idle.map_or_else(|| Lane::new(self), Ok)
    }

    pub fn put_back(&self, lane: Lane) {
        let mut idle = self.idle.lock();
        if idle.len() < IDLE_LANES {
            idle.push(lane);
        }
    }
}

/// Filled, submitted, waited for and read, in that order.
pub struct Lane {
    held: ManuallyDrop<Held>,
    staged: bool,
    pool: vk::CommandPool,
    commands: vk::CommandBuffer,
    descriptors: vk::DescriptorPool,
    queries: vk::QueryPool,
    fence: vk::Fence,
    timestamps: usize,
    /// Whether the device may be using the lane.
    busy: bool,
}

/// What must outlive the lane's job, and is leaked if that never ends.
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

impl Lane {
    /// The most dispatches in one submission.
    pub const DISPATCHES: usize = 512;

    fn new(lanes: &Lanes) -> Result<Self, Fault> {
        let Gpu { device, family, clock, .. } = &*lanes.gpu;
        let mut lane = Self {
            held: ManuallyDrop::new(Held {
                upload: None,
                x: None,
                y: None,
                download: None,
                exports: Vec::new(),
                others: Vec::new(),
                pipelines: lanes.pipelines.clone(),
                gpu: lanes.gpu.clone(),
            }),
            staged: lanes.staged,
            pool: Default::default(),
            commands: Default::default(),
            descriptors: Default::default(),
            queries: Default::default(),
            fence: Default::default(),
            timestamps: 0,
            busy: false,
        };
        let sets = word(Self::DISPATCHES);
        let ty = vk::DescriptorType::STORAGE_BUFFER;
        let sizes = [vk::DescriptorPoolSize { ty, descriptor_count: BINDINGS * sets }];
        let failed = fault("creating a command buffer");
        // SAFETY: each `info` borrows all that it points to. `drop` accepts handles that are still null.
        unsafe {
            let info = vk::CommandPoolCreateInfo::default().queue_family_index(*family);
            lane.pool = device.create_command_pool(&info, None).map_err(&failed)?;
            let info = vk::CommandBufferAllocateInfo::default()
                .command_pool(lane.pool)
                .command_buffer_count(1);
            lane.commands = device.allocate_command_buffers(&info).map_err(&failed)?[0];
            let info = vk::DescriptorPoolCreateInfo::default().max_sets(sets).pool_sizes(&sizes);
            lane.descriptors = device.create_descriptor_pool(&info, None).map_err(&failed)?;
            lane.fence = device.create_fence(&Default::default(), None).map_err(&failed)?;
            if clock.is_some() {
                let info = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP);
                lane.queries =
                    device.create_query_pool(&info.query_count(sets + 1), None).map_err(&failed)?;
            }
        }
        Ok(lane)
    }

    /// Room for `len` bytes on their way to the device.
    pub fn upload(&mut self, len: usize) -> Result<&mut [u8], Fault> {
        assert!(!self.busy);
        let Held { upload, gpu, .. } = &mut *self.held;
        Ok(&mut at_least(upload, gpu, len, Place::Upload)?.bytes()[..len])
    }

    /// The Y of the job that [`Lane::wait`] saw finish.
    pub fn download(&mut self) -> Result<&[u8], Fault> {
        assert!(!self.busy);
        let download = self.held.download.as_mut().expect("a job has run");
        download.invalidate()?;
        Ok(download.bytes())
    }

    /// Keeps the owner of a [`Binding`] alive until the next job is over.
    pub fn keep(&mut self, owner: Arc<dyn Any + Send + Sync>) {
        self.held.others.push(owner);
    }

    /// Starts copying the upload buffer to `target`, whose owner is [kept](Lane::keep).
    pub fn submit_upload(&mut self, target: Binding) -> Result<(), Fault> {
        let source = self.held.upload.as_ref().expect("it was filled").binding(0..1);
        self.begin(0)?;
        self.copy(
            source,
            target,
            &[vk::BufferCopy::default().dst_offset(target.offset).size(target.range)],
        );
        self.barrier(Stage::TRANSFER, Stage::COMPUTE_SHADER);
        self.submit()
    }

    /// Starts independent dispatches on the upload buffer. Their weights are [kept](Lane::keep).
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
            self.copy(upload, x, &[vk::BufferCopy::default().size(x.range)]);
            self.barrier(Stage::TRANSFER, Stage::COMPUTE_SHADER);
        }
        let sets = self.bind_buffers(&dispatches, x, y)?;
        self.record_dispatches(&dispatches, &sets, repeats);
        if self.staged {
            self.barrier(Stage::COMPUTE_SHADER, Stage::TRANSFER);
            self.record_downloads(dispatches, y, download);
        }
        self.barrier(
            if self.staged { Stage::TRANSFER } else { Stage::COMPUTE_SHADER },
            Stage::HOST,
        );
        self.submit()
    }

    /// A descriptor set for each dispatch. Its ranges are exact, so that validation sees any overrun.
    fn bind_buffers(
        &self,
        dispatches: &[Dispatch],
        x: Binding,
        y: Binding,
    ) -> Result<Vec<vk::DescriptorSet>, Fault> {
        let device = &self.held.gpu.device;
        let layouts = vec![self.held.pipelines.set_layout; dispatches.len()];
        let info = vk::DescriptorSetAllocateInfo::default()
            .descriptor_pool(self.descriptors)
            .set_layouts(&layouts);
        let part = |whole: Binding, bytes: &Range<usize>| {
            whole.offset(bytes.start as u64).range(bytes.len() as u64)
        };
        let write =
            vk::WriteDescriptorSet::default().descriptor_type(vk::DescriptorType::STORAGE_BUFFER);
        // SAFETY: the device is not using the lane, which holds every buffer.
        unsafe {
            let sets = (device.reset_descriptor_pool(self.descriptors, Default::default()))
                .and_then(|()| device.allocate_descriptor_sets(&info))
                .map_err(fault("binding buffers"))?;
            for (dispatch, &set) in dispatches.iter().zip(&sets) {
                let buffers = [
                    dispatch.weights,
                    part(x, &dispatch.x),
                    part(y, &dispatch.y),
                    dispatch.code_book,
                ];
                device.update_descriptor_sets(&[write.dst_set(set).buffer_info(&buffers)], &[]);
            }
            Ok(sets)
        }
    }

    fn record_dispatches(
        &mut self,
        dispatches: &[Dispatch],
        sets: &[vk::DescriptorSet],
        repeats: u32,
    ) {
        self.read_clock();
        let mut bound = vk::Pipeline::null();
        for run in 0..=repeats {
            if run > 0 {
                self.barrier(Stage::COMPUTE_SHADER, Stage::COMPUTE_SHADER);
            }
            for (dispatch, &set) in dispatches.iter().zip(sets) {
                let (device, layout) = (&self.held.gpu.device, self.held.pipelines.layout);
                let (commands, compute) = (self.commands, vk::PipelineBindPoint::COMPUTE);
                let push = bytemuck::cast_slice(&dispatch.push);
                // SAFETY: the lane is recording, and the shaders stay inside their bindings whatever
                // the operands hold.
                unsafe {
                    if mem::replace(&mut bound, dispatch.pipeline) != dispatch.pipeline {
                        device.cmd_bind_pipeline(commands, compute, bound);
                    }
                    device.cmd_bind_descriptor_sets(commands, compute, layout, 0, &[set], &[]);
                    device.cmd_push_constants(
                        commands,
                        layout,
                        vk::ShaderStageFlags::COMPUTE,
                        0,
                        push,
                    );
                    device.cmd_dispatch(
                        commands,
                        dispatch.workgroups[0],
                        dispatch.workgroups[1],
                        1,
                    );
                }
                if dispatch.timed && run == repeats {
                    self.read_clock();
                }
            }
        }
    }

    /// Notes the time at which all that is recorded so far has finished.
    fn read_clock(&mut self) {
        let Gpu { device, clock: Some(_), .. } = &*self.held.gpu else { return };
        // SAFETY: the lane is recording, and `begin` has reset this query.
        unsafe {
            device.cmd_write_timestamp(
                self.commands,
                Stage::BOTTOM_OF_PIPE,
                self.queries,
                word(self.timestamps),
            )
        };
        self.timestamps += 1;
    }

    fn record_downloads(&mut self, dispatches: Vec<Dispatch>, y: Binding, download: Binding) {
        let mut staged: Vec<vk::BufferCopy> = Vec::new();
        for dispatch in dispatches {
            let (start, end) = (dispatch.y.start as u64, dispatch.y.end as u64);
            match (dispatch.export, staged.last_mut()) {
                (Some(Export { target, regions }), _) => {
                    self.copy(y, target.binding(0..1), &regions);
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
            self.copy(y, download, &staged);
        }
    }

    fn begin(&mut self, timestamps: usize) -> Result<(), Fault> {
        assert!(!self.busy);
        self.timestamps = 0;
        let device = &self.held.gpu.device;
        let once = vk::CommandBufferBeginInfo::default()
            .flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
        // SAFETY: the device is not using the lane.
        unsafe {
            (device.reset_command_pool(self.pool, Default::default()))
                .and_then(|()| device.reset_fences(&[self.fence]))
                .and_then(|()| device.begin_command_buffer(self.commands, &once))
                .map_err(fault("recording a job"))?;
            if timestamps > 0 && self.held.gpu.clock.is_some() {
                device.cmd_reset_query_pool(self.commands, self.queries, 0, word(timestamps));
            }
        }
        Ok(())
    }

    fn copy(&self, from: Binding, to: Binding, regions: &[vk::BufferCopy]) {
        // SAFETY: the lane is recording and holds both buffers, and the regions lie inside them.
        unsafe {
            self.held.gpu.device.cmd_copy_buffer(self.commands, from.buffer, to.buffer, regions)
        }
    }

    /// Lets the stage `to` use what the stage `from` wrote.
    fn barrier(&self, from: Stage, to: Stage) {
        let memory = [vk::MemoryBarrier::default()
            .src_access_mask(Access::MEMORY_WRITE)
            .dst_access_mask(Access::MEMORY_READ | Access::MEMORY_WRITE)];
        let device = &self.held.gpu.device;
        // SAFETY: the lane is recording.
        unsafe {
            device.cmd_pipeline_barrier(
                self.commands,
                from,
                to,
                Default::default(),
                &memory,
                &[],
                &[],
            )
        }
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
        let poll = expected < POLL && !gpu.caps.is_software();
        let (start, mut outcome) = (Instant::now(), Err(vk::Result::TIMEOUT));
        while poll && outcome == Err(vk::Result::TIMEOUT) && start.elapsed() < POLL {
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

        let Some((tick, mask)) = gpu.clock.filter(|_| self.timestamps > 0) else {
            return Ok(Vec::new());
        };
        let mut ticks = vec![0u64; self.timestamps];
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

impl Drop for Lane {
    fn drop(&mut self) {
        if self.busy {
            return;
        }
        let device = &self.held.gpu.device;
        // SAFETY: the device is not using the lane, and `held` is not touched again.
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

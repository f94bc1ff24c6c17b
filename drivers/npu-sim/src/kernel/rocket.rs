//! The mainline driver. A job runs only when someone waits for it, so that a missing wait shows.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use super::jobs::{Job, TIME_SCALE};
use super::request::{u32_at, u64_at};
use super::{Call, Request};
use crate::memory::{Buffer, Caching, Placement};
use crate::npu::Chain;
use crate::violation::{Check, Violation, require};
use crate::{Injection, Profile};

const JOB_SIZE: usize = 40;
const TASK_SIZE: usize = 8;
const JOB_TIMEOUT: Duration = Duration::from_millis(500);

impl Call<'_> {
    pub(super) fn rocket_ioctl(&mut self, fd: RawFd, request: &mut Request) -> io::Result<i32> {
        match request.command().1 {
            0x40 => self.create_bo(fd, request)?,
            0x41 => self.rocket_submit(fd, request)?,
            0x42 => return self.prep_bo(fd, request),
            0x43 => {
                let buffer = self.named_buffer(fd, request)?;
                self.sync_to_device(&buffer, &buffer.span);
            }
            _ => Err(Errno::INVAL)?,
        }
        Ok(0)
    }

    fn create_bo(&mut self, fd: RawFd, request: &mut Request) -> io::Result<()> {
        let size = request.u32(0);
        if !(1..1 << 31).contains(&size) {
            return Err(self.refuse(Check::RocketJob, format!("a buffer of {size} bytes")));
        }
        let buffer = self.place(fd, size, Placement::Rising, Caching::Clean, None)?;
        self.state.counters.creates += 1;
        let (handle, object) = self.state.add_handle(fd, buffer, 0, false)?;
        request.set_u32(4, handle);
        request.set_u64(8, object.buffer.span.start);
        request.set_u64(16, object.offset);
        Ok(())
    }

    /// The buffer of a `PREP_BO` or `FINI_BO`.
    fn named_buffer(&self, fd: RawFd, request: &Request) -> rustix::io::Result<Arc<Buffer>> {
        if request.u32(4) != 0 {
            return Err(Errno::INVAL);
        }
        Ok(self.state.object(fd, request.u32(0)).ok_or(Errno::NOENT)?.buffer)
    }

    fn prep_bo(&mut self, fd: RawFd, request: &Request) -> io::Result<i32> {
        let buffer = self.named_buffer(fd, request)?;
        let deadline = Duration::from_nanos(request.u64(8).cast_signed().try_into().unwrap_or(0));
        let left = deadline
            .saturating_sub(clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default());
        let waited = match self.last_writer(&buffer) {
            None => Ok(()),
            Some(_) if left.is_zero() => Err(Errno::BUSY),
            Some(_) if self.state.faults.interrupts() => Err(Errno::INTR),
            Some(job) if self.wait_for(job, Some(left / TIME_SCALE)) => Ok(()),
            Some(_) => Err(Errno::TIMEDOUT),
        };
        self.sync_from_device(&buffer, &buffer.span);
        waited?;
        // Linux 6.18 returns the ticks that were left, cut to an int.
        let ticks = if self.profile == Profile::Rk3588Rocket { left.as_millis() + 1 } else { 0 };
        match bytemuck::cast::<u128, [i32; 4]>(ticks)[0] {
            ..0 => Err(io::Error::from_raw_os_error(0)),
            ticks => Ok(ticks),
        }
    }

    fn rocket_submit(&mut self, fd: RawFd, request: &Request) -> io::Result<()> {
        self.state.counters.submits += 1;
        let (count, size) = (request.u32(8), request.u32(12));
        if size < JOB_SIZE || request.u64(16) != 0 {
            Err(Errno::INVAL)?;
        }
        for job in request.read_user(request.u64(0), count * size)?.chunks_exact(size) {
            // The kernel drops a job's errors and reports success.
            let queued = self.queue(fd, request, job);
            self.record.note(queued);
        }
        Ok(())
    }

    fn queue(&mut self, fd: RawFd, request: &Request, job: &[u8]) -> Result<(), Violation> {
        let list = |pointer: usize, count: usize, size: usize| {
            let items = request.read_user(u64_at(job, pointer), u32_at(job, count) * size);
            items.map_err(|_| Check::RocketJob.broken("a list's pointer is null"))
        };
        let task_size = u32_at(job, 28);
        require!(task_size >= TASK_SIZE, RocketJob, "task_struct_size is {task_size}");
        let (tasks, inputs, outputs) = (list(0, 24, task_size)?, list(8, 32, 4)?, list(16, 36, 4)?);
        require!(!tasks.is_empty(), RocketJob, "a job has no tasks");

        let mut listed: Vec<Arc<Buffer>> = Vec::new();
        for handle in inputs.chunks(4).chain(outputs.chunks(4)).map(|bytes| u32_at(bytes, 0)) {
            let unknown = || Check::RocketJob.broken(format!("handle {handle} is not this file's"));
            let object = self.state.object(fd, handle).ok_or_else(unknown)?;
            require!(!object.imported, RocketJob, "handle {handle} is another file's buffer");
            require!(!holds(&listed, &object.buffer), RocketJob, "handle {handle} is listed twice");
            listed.push(object.buffer);
        }
        let outputs = listed[inputs.len() / 4..].to_vec();

        let mut chain = Chain::new(self.core_for(fd));
        for task in tasks.chunks_exact(task_size) {
            let (address, words) = (u32_at(task, 0), u32_at(task, 4));
            require!(words != 0, RocketJob, "a task has no words");
            chain.fetch(self.state.window(fd), address, words, 1, self.record)?;
        }
        self.record.note(check_lists(&chain, &listed, &outputs));
        let mut job = self.accept(fd, vec![chain], JOB_TIMEOUT);
        if job.modelled_time > JOB_TIMEOUT {
            self.violate(Check::RocketJob, format!("a job is modelled at {:?}", job.modelled_time));
        }
        job.outputs = outputs;
        self.enqueue(job);
        Ok(())
    }

    /// A file keeps its core while it has jobs. An idle one gets the core with least to do.
    fn core_for(&self, fd: RawFd) -> usize {
        let kept = self.state.jobs.values().filter(|job| job.fd == fd).flat_map(Job::cores).next();
        kept.or_else(|| (0..self.profile.cores()).min_by_key(|&core| self.load_of(core)))
            .unwrap_or(0)
    }

    /// The last queued job that has `buffer` in its out-list.
    pub(super) fn last_writer(&self, buffer: &Arc<Buffer>) -> Option<usize> {
        let mut jobs = self.state.jobs.iter();
        jobs.rfind(|(_, job)| holds(&job.outputs, buffer)).map(|(&number, _)| number)
    }

    /// Runs a job, after those before it on its file. Returns false if a delay outlasts `timeout`.
    pub(super) fn wait_for(&mut self, number: usize, timeout: Option<Duration>) -> bool {
        let limit = timeout.map(|timeout| Instant::now() + timeout);
        while let Some(fd) = self.state.jobs.get(&number).map(|job| job.fd) {
            let first = self.state.jobs.iter().find(|(_, job)| job.fd == fd);
            let first = first.map_or(number, |(&first, _)| first);
            if !self.sleep_until_due(first, limit) {
                return false;
            }
            if let Some(job) = self.state.jobs.remove(&first) {
                job.run(self.record);
                use Injection::{BystanderReset, Dead, Timeout};
                if matches!(job.fault, Some(Timeout | BystanderReset | Dead)) {
                    self.state.cancelled.push(first);
                    self.state.counters.resets += 1;
                }
            }
        }
        true
    }

    /// A delayed job writes when its time comes, whether or not anyone still waits.
    pub(super) fn land_late_jobs(&mut self) {
        let now = Instant::now();
        let jobs = self.state.jobs.iter().filter(|_| self.profile.is_rocket());
        let due = jobs.filter(|(_, job)| job.due.is_some_and(|due| due <= now));
        for number in due.map(|(&number, _)| number).collect::<Vec<_>>() {
            self.wait_for(number, Some(Duration::ZERO));
        }
    }
}

fn holds(list: &[Arc<Buffer>], buffer: &Arc<Buffer>) -> bool {
    list.iter().any(|listed| Arc::ptr_eq(listed, buffer))
}

fn check_lists(
    chain: &Chain,
    listed: &[Arc<Buffer>],
    outputs: &[Arc<Buffer>],
) -> Result<(), Violation> {
    // No report says that address 0 fails, but none has used it: the peers set its page aside.
    let uses_zero = chain.accesses().any(|access| access.buffer.span.start == 0);
    require!(!uses_zero, RocketJob, "a job uses the buffer at address 0");
    for buffer in chain.writes().map(|access| &access.buffer) {
        let address = buffer.span.start;
        require!(holds(outputs, buffer), RocketJob, "{address:#x} is written but no output");
    }
    for buffer in chain.reads().map(|access| &access.buffer) {
        let address = buffer.span.start;
        require!(holds(listed, buffer), RocketJob, "{address:#x} is read but not listed");
    }
    Ok(())
}

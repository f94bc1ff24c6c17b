//! Mainline's `rocket` driver.
//!
//! A file uses one core at a time, so there are as many files as cores, each with buffers of its own.
//! The kernel picks a file's core afresh whenever the file is idle, so no core can be avoided. It
//! reports success for a job that it cancelled or skipped; callers find those with markers.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};

use super::abi::{
    CreateBo, FiniBo, GemClose, PrepBo, RocketJob, RocketSubmit, RocketTask, address, small,
};
use super::buffer::{Buffer, Object, PAGE, Window};
use super::descriptor::{Descriptor, Mapping};
use super::{Chain, Device, Failure, Identity, JOB_TIMEOUT, Location, Start};

/// The driver has no request for the clock, and leaves it here unless it is patched.
const STOCK_CLOCK_HZ: f64 = 200e6;
/// On Linux 6.18 a create that fails corrupts the kernel, so a window is never let fill up.
const WINDOW_LIMIT: usize = 3400 << 20;
/// On Linux 6.18 a buffer must not outlive its file, and a finished job lets go a little late.
const RELEASE_TIME: Duration = Duration::from_millis(20);

pub struct Rocket {
    identity: Identity,
    files: Vec<Arc<File>>,
    windows: Vec<Arc<dyn Window>>,
}

struct File {
    node: Descriptor,
    live: Mutex<Live>,
}

#[derive(Default)]
struct Live {
    bytes: usize,
    map_offsets: HashMap<u32, u64>,
}

impl Rocket {
    pub fn new(nodes: Vec<Descriptor>, location: Location, version: [i32; 3]) -> io::Result<Self> {
        let files: Vec<_> =
            nodes.into_iter().map(|node| Arc::new(File { node, live: Mutex::default() })).collect();
        // A file's first buffer lands at address 0, which no job is known to have used. This page
        // takes that place until the file is closed.
        files.iter().try_for_each(|file| file.create(PAGE).map(drop))?;
        Ok(Self {
            identity: Identity { location, version, clock_hz: STOCK_CLOCK_HZ, has_iommu: true },
            windows: files.iter().map(|file| file.clone() as Arc<dyn Window>).collect(),
            files,
        })
    }

    /// The file that has all of a chain's buffers. An unknown handle would crash the kernel.
    fn file_of(&self, chain: &Chain) -> Result<&File, Failure> {
        let has_all = |window: &Arc<dyn Window>| {
            chain.reads.iter().chain([&chain.writes]).all(|buffer| buffer.is_in(window))
        };
        match self.windows.iter().position(has_all) {
            Some(index) => Ok(&self.files[index]),
            None => Err(Failure::Refused("its buffers belong to different cores".into())),
        }
    }

    /// Waits for every chain, even after one has failed.
    ///
    /// The kernel's deadline passes even while the process is stopped. With several short waits, a
    /// stop of any length uses up only one.
    fn wait(&self, chains: &[Chain]) -> Result<(), Failure> {
        const WAITS: u32 = 4;
        let mut waits = (0..WAITS).map(|_| self.wait_once(chains, JOB_TIMEOUT / WAITS));
        waits.find(|waited| *waited != Err(Failure::Overdue)).unwrap_or(Err(Failure::Overdue))
    }

    fn wait_once(&self, chains: &[Chain], timeout: Duration) -> Result<(), Failure> {
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        let deadline = i64::try_from((now + timeout).as_nanos()).unwrap_or(0);
        let waits = chains.iter().map(|chain| self.file_of(chain)?.wait(&chain.writes, deadline));
        waits.collect::<Vec<_>>().into_iter().collect()
    }
}

impl Device for Rocket {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn windows(&self) -> &[Arc<dyn Window>] {
        &self.windows
    }

    unsafe fn execute(&self, chains: &[Chain], _start: Start) -> Result<Option<Duration>, Failure> {
        for (started, chain) in chains.iter().enumerate() {
            // SAFETY: the caller vouches for the programs.
            let submitted = self.file_of(chain).and_then(|file| unsafe { file.submit(chain) });
            if let Err(failure) = submitted {
                return self.wait(&chains[..started]).and(Err(failure));
            }
        }
        self.wait(chains).map(|()| None)
    }

    fn is_done_with(&self, chains: &[Chain]) -> bool {
        self.wait(chains) != Err(Failure::Overdue)
    }
}

impl File {
    /// # Safety
    /// As [`Device::execute`], and the chain's buffers are this file's.
    unsafe fn submit(&self, chain: &Chain) -> Result<(), Failure> {
        let regcmd_count = small(chain.words);
        let tasks: Vec<_> =
            chain.programs.iter().map(|at| RocketTask { regcmd: at.0, regcmd_count }).collect();
        let reads: Vec<u32> = chain.reads.iter().map(|buffer| buffer.object().handle).collect();
        let job = RocketJob {
            tasks: address(tasks.as_ptr()),
            in_bo_handles: address(reads.as_ptr()),
            out_bo_handles: address(&raw const chain.writes.object().handle),
            task_count: small(tasks.len()),
            task_struct_size: small(size_of::<RocketTask>()),
            in_bo_handle_count: small(reads.len()),
            out_bo_handle_count: 1,
        };
        let submit = RocketSubmit {
            jobs: address(&raw const job),
            job_count: 1,
            job_struct_size: small(size_of::<RocketJob>()),
            reserved: 0,
        };
        // SAFETY: the job and its lists outlive the call, which copies them.
        unsafe { self.node.request(submit) }?;
        Ok(())
    }

    /// The deadline is in nanoseconds on the monotonic clock.
    fn wait(&self, output: &Buffer, deadline: i64) -> Result<(), Failure> {
        let handle = output.object().handle;
        match self.node.call(PrepBo { handle, reserved: 0, timeout_ns: deadline }) {
            Ok(_) => Ok(()),
            Err(error) if matches!(error.raw_os_error(), Some(libc::ETIMEDOUT | libc::EBUSY)) => {
                Err(Failure::Overdue)
            }
            Err(error) => Err(Failure::Refused(error.to_string())),
        }
    }
}

impl Window for File {
    fn create(&self, len: usize) -> io::Result<Object> {
        let mut live = self.live.lock();
        if len >= 1 << 31 || live.bytes + len > WINDOW_LIMIT {
            return Err(io::Error::other("the core's address space is full"));
        }
        let created = self.node.call(CreateBo { size: small(len), ..Default::default() })?;
        live.bytes += len;
        live.map_offsets.insert(created.handle, created.offset);
        Ok(Object { handle: created.handle, kernel_pointer: 0, iova: created.dma_address, len })
    }

    fn map(&self, object: &Object) -> io::Result<Mapping> {
        let offset = self.live.lock().map_offsets[&object.handle];
        self.node.map(offset, object.len)
    }

    /// This driver flushes whole buffers only.
    fn flush(&self, object: &Object, _range: Range<usize>) -> io::Result<()> {
        self.node.call(FiniBo { handle: object.handle, reserved: 0 }).map(drop)
    }

    /// Waiting for the job has done it.
    fn invalidate(&self, _object: &Object, _range: Range<usize>) -> io::Result<()> {
        Ok(())
    }

    unsafe fn destroy(&self, object: &Object) {
        let mut live = self.live.lock();
        if self.node.call(GemClose { handle: object.handle, pad: 0 }).is_ok() {
            live.bytes -= object.len;
            live.map_offsets.remove(&object.handle);
        }
    }

    fn guard(&self) -> usize {
        PAGE
    }
}

impl Drop for File {
    fn drop(&mut self) {
        if !self.node.kernel().is_simulated() {
            thread::sleep(RELEASE_TIME);
        }
    }
}

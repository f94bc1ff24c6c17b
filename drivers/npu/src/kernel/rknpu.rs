//! Rockchip's `rknpu` driver, in its DRM build.
//!
//! It checks almost nothing, and several of its features wedge boards. So this uses only blocking
//! submits and IOMMU domain 0, and never asks for a reset. It uses core masks 1, 3 and 7, and turns
//! to 2 and 4 only on a board where those fail.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::abi::{
    Action, GemClose, MemCreate, MemDestroy, MemMap, MemSync, PrimeImport, RknpuSubmit, RknpuTask,
    TaskRange, small,
};
use super::buffer::{Buffer, Object, PAGE, Window};
use super::descriptor::{Descriptor, Mapping};
use super::{
    Chain, Device, Failure, Identity, KernelDriver, Location, Start, power_off_time, release,
};
use crate::program::TRAILER_WORDS;

const GET_CLOCK: u32 = 2;
const GET_IOMMU_ENABLED: u32 = 18;
const GET_IOMMU_DOMAIN: u32 = 24;

const NON_CONTIGUOUS: u32 = 0x001;
const CACHEABLE: u32 = 0x002;
const KERNEL_MAPPING: u32 = 0x008;
const PACK_ADDRESSES: u32 = 0x400;

const TO_DEVICE: u32 = 1;
const FROM_DEVICE: u32 = 2;

const JOB_PC: u32 = 0x1;
const JOB_PING_PONG: u32 = 0x4;

const ENABLE_CNA_CORE_DPU: u32 = 0xd;
/// Both of the DPU's interrupts. With only one, the core sticks until reboot.
const DPU_DONE: u32 = 0x300;
const ALL_INTERRUPTS: u32 = 0x1ffff;
/// The hardware counts tasks in 12 bits.
const MAX_TASKS: usize = 4095;

pub struct Rknpu {
    identity: Identity,
    file: Arc<File>,
    windows: [Arc<dyn Window>; 1],
    /// Task descriptors, which the kernel reads at any time during a submit.
    task_array: Mutex<Option<Buffer>>,
    /// Whether the NPU may have been reset since it was last seen to power off.
    may_have_reset: AtomicBool,
}

struct File {
    node: Descriptor,
    guard: usize,
    /// A dma-buf gets the same handle each time it is imported, and one close would end them all.
    import_counts: Mutex<HashMap<u32, usize>>,
}

impl Rknpu {
    pub fn new(node: Descriptor, location: Location, version: [i32; 3]) -> io::Result<Self> {
        // Older drivers align a buffer to its size, so that one more page would double its cost.
        let guard = if version >= [0, 9, 7] { PAGE } else { 0 };
        let file = Arc::new(File { node, guard, import_counts: Mutex::default() });
        let clock = file.ask(GET_CLOCK).ok().filter(|&hz| hz > 0);
        let has_iommu = file.ask(GET_IOMMU_ENABLED)? == 1;
        Ok(Self {
            identity: Identity {
                location,
                version,
                clock_hz: clock.map_or(1e9, f64::from),
                has_iommu,
            },
            windows: [file.clone()],
            file,
            task_array: Mutex::default(),
            // An earlier daemon's last job may have timed out a moment ago.
            may_have_reset: AtomicBool::new(true),
        })
    }

    fn new_task_array(&self) -> io::Result<Buffer> {
        let len = (MAX_TASKS * size_of::<RknpuTask>()).next_power_of_two();
        Buffer::adopt(self.file.clone(), self.file.create_with(len, KERNEL_MAPPING)?, len)?.mapped()
    }

    /// # Safety
    /// The request's task array is live, mapped in the kernel, and holds every range. Its programs
    /// are as [`Device::execute`] requires.
    unsafe fn submit(&self, request: RknpuSubmit) -> Result<Option<Duration>, Failure> {
        // SAFETY: the caller vouches for the request.
        let done = unsafe { self.file.node.request(request) }.map_err(|error| {
            self.may_have_reset.store(true, SeqCst);
            match error.raw_os_error() {
                Some(libc::ETIMEDOUT) => Failure::TimedOut,
                Some(libc::EINVAL) => Failure::Dropped,
                _ => error.into(),
            }
        })?;
        let nanoseconds = u64::try_from(done.hw_elapse_time).ok().filter(|&time| time > 0);
        Ok(nanoseconds.map(Duration::from_nanos))
    }

    /// Makes a blocking submit for each core's range, side by side, and waits for all of them. So
    /// none is ever queued behind another of ours.
    ///
    /// # Safety
    /// As [`Rknpu::submit`].
    unsafe fn submit_each(&self, all: RknpuSubmit, chains: &[Chain]) -> Result<(), Failure> {
        let submit = move |(core, range): (usize, TaskRange)| {
            let mut subcore_task = [TaskRange::default(); 5];
            subcore_task[core] = range;
            let (core_mask, task_number) = (1 << core, range.task_number);
            // SAFETY: the caller vouches for the array and the programs.
            unsafe { self.submit(RknpuSubmit { core_mask, task_number, subcore_task, ..all }) }
        };
        let results: Vec<_> = thread::scope(|scope| {
            let mut shares = task_ranges(chains).enumerate();
            let first = shares.next();
            let spawn = |share| thread::Builder::new().spawn_scoped(scope, move || submit(share));
            let threads: Vec<_> = shares.map(spawn).collect();
            let others =
                threads.into_iter().map(|thread| match thread.map(|thread| thread.join()) {
                    Ok(result) => result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                    Err(_) => Err(Failure::NoMemory),
                });
            first.map(submit).into_iter().chain(others).collect()
        });
        // One core's timeout resets the others, so it is the cause of their failures.
        let rank =
            |failure: &Failure| (*failure == Failure::TimedOut, *failure != Failure::NoMemory);
        results.into_iter().filter_map(Result::err).max_by_key(rank).map_or(Ok(()), Err)
    }

    /// A reset clears the MMU's registers, and the driver restores them by attaching its IOMMU domain
    /// again. After Linux 6.1 the kernel skips that as no change, so a job would take its addresses
    /// for physical ones until the NPU next powers up.
    fn reset_leaves_mmu_off(&self) -> bool {
        let release = release(self.file.node.kernel());
        let mut numbers = release.split(['.', '-']).map(|number| number.parse::<u32>().ok());
        let version = numbers.next().flatten().zip(numbers.next().flatten());
        self.identity.has_iommu && version.is_none_or(|version| version > (6, 1))
    }
}

impl Device for Rknpu {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn windows(&self) -> &[Arc<dyn Window>] {
        &self.windows
    }

    unsafe fn execute(&self, chains: &[Chain], start: Start) -> Result<Option<Duration>, Failure> {
        let tasks: Vec<RknpuTask> = chains.iter().flat_map(descriptors).collect();
        if !(1..=self.identity.location.cores).contains(&chains.len())
            || chains.iter().any(|chain| chain.programs.is_empty())
            || tasks.len() > MAX_TASKS
        {
            return Err(Failure::Refused("its tasks do not fit the cores".into()));
        }
        let mut slot = self.task_array.lock();
        let array = match &mut *slot {
            Some(array) => array,
            None => slot.insert(self.new_task_array().map_err(|_| Failure::NoMemory)?),
        };
        let bytes: &[u8] = bytemuck::cast_slice(&tasks);
        // SAFETY: the lock keeps other submits, and so the kernel, away from the array.
        unsafe { array.memory().bytes_mut(0..bytes.len()) }.copy_from_slice(bytes);
        array.flush(0..bytes.len())?;

        let submit = RknpuSubmit {
            flags: JOB_PC | JOB_PING_PONG,
            timeout: start.timeout().as_millis().try_into().expect("the timeout is seconds"),
            task_number: small(tasks.len()),
            task_obj_addr: array.object().kernel_pointer,
            core_mask: (1 << chains.len()) - 1,
            fence_fd: -1,
            subcore_task: core_ranges(chains),
            ..Default::default()
        };
        // SAFETY: the array is live, mapped in the kernel, and holds every range. The caller
        // vouches for the programs.
        unsafe {
            match start {
                Start::EachCore if chains.len() > 1 => {
                    self.submit_each(submit, chains).map(|()| None)
                }
                _ => self.submit(submit),
            }
        }
    }

    /// Other threads may still free buffers meanwhile, and each request keeps the NPU powered.
    fn settle(&self) -> Result<(), Failure> {
        if !self.may_have_reset.load(SeqCst) {
            return Ok(());
        }
        let node = &self.file.node;
        let has_idled = |_attempt| {
            let (last, idle) =
                (node.last_request(), power_off_time(node.kernel(), KernelDriver::Rknpu));
            thread::sleep(idle.saturating_sub(last.elapsed()));
            node.last_request() == last
        };
        if self.reset_leaves_mmu_off() && !(0..4).any(has_idled) {
            return Err(Failure::Refused("the NPU has not powered off since a reset".into()));
        }
        self.may_have_reset.store(false, SeqCst);
        Ok(())
    }

    fn import(&self, dma_buf: RawFd, len: usize) -> io::Result<Buffer> {
        self.file.require_domain_zero()?;
        let buffer = Buffer::adopt(self.file.clone(), self.file.import(dma_buf)?, len)?;
        self.file.require_domain_zero()?;
        Ok(buffer)
    }
}

fn descriptors(chain: &Chain) -> impl Iterator<Item = RknpuTask> {
    chain.programs.iter().map(|program| RknpuTask {
        enable_mask: ENABLE_CNA_CORE_DPU,
        int_mask: DPU_DONE,
        int_clear: ALL_INTERRUPTS,
        regcfg_amount: small(chain.words - TRAILER_WORDS),
        regcmd_addr: program.0.into(),
        ..Default::default()
    })
}

/// Where each chain's descriptors lie in the task array.
fn task_ranges(chains: &[Chain]) -> impl Iterator<Item = TaskRange> {
    chains.iter().scan(0, |end, chain| {
        let range = TaskRange { task_start: *end, task_number: small(chain.programs.len()) };
        *end += range.task_number;
        Some(range)
    })
}

/// The kernel looks for three cores' ranges in the last three slots, and for fewer in the first.
fn core_ranges(chains: &[Chain]) -> [TaskRange; 5] {
    let mut slots = [TaskRange::default(); 5];
    let first = if chains.len() == 3 { 2 } else { 0 };
    slots[first..].iter_mut().zip(task_ranges(chains)).for_each(|(slot, range)| *slot = range);
    slots
}

impl File {
    fn ask(&self, action: u32) -> io::Result<u32> {
        Ok(self.node.call(Action { flags: action, value: 0 })?.value)
    }

    fn create_with(&self, len: usize, extra_flags: u32) -> io::Result<Object> {
        let flags = NON_CONTIGUOUS | CACHEABLE | PACK_ADDRESSES | extra_flags;
        self.describe(MemCreate { flags, size: len as u64, ..Default::default() })
    }

    fn describe(&self, request: MemCreate) -> io::Result<Object> {
        let MemCreate { handle, obj_addr, dma_addr, size, .. } = self.node.call(request)?;
        let len = usize::try_from(size).map_err(io::Error::other)?;
        Ok(Object { handle, kernel_pointer: obj_addr, iova: dma_addr, len })
    }

    fn import(&self, dma_buf: RawFd) -> io::Result<Object> {
        let mut counts = self.import_counts.lock();
        let handle = self.node.call(PrimeImport { fd: dma_buf, ..Default::default() })?.handle;
        // With a live handle and no size, a create is a lookup.
        let found = self.describe(MemCreate { handle, ..Default::default() });
        if found.is_ok() {
            *counts.entry(handle).or_default() += 1;
        } else if !counts.contains_key(&handle) {
            self.node.call(GemClose { handle, pad: 0 })?;
        }
        found
    }

    /// An import lands in whichever domain is active, and another program can switch that.
    fn require_domain_zero(&self) -> io::Result<()> {
        match self.ask(GET_IOMMU_DOMAIN)? {
            0 => Ok(()),
            domain => Err(io::Error::other(format!("another program uses IOMMU domain {domain}"))),
        }
    }

    fn sync(&self, object: &Object, range: Range<usize>, flags: u32) -> io::Result<()> {
        // The kernel would accept a bad range, and sync nothing.
        assert!(!range.is_empty() && range.end <= object.len);
        let (offset, size) = (range.start as u64, range.len() as u64);
        let sync = MemSync { flags, reserved: 0, obj_addr: object.kernel_pointer, offset, size };
        // SAFETY: an `Object` is only reachable while its buffer is live.
        unsafe { self.node.request(sync) }.map(drop)
    }
}

impl Window for File {
    fn create(&self, len: usize) -> io::Result<Object> {
        self.create_with(len, 0).map_err(|error| match error.raw_os_error() {
            Some(libc::EFAULT) => io::Error::other("the NPU's address space is full (EFAULT)"),
            _ => error,
        })
    }

    fn map(&self, object: &Object) -> io::Result<Mapping> {
        let place = self.node.call(MemMap { handle: object.handle, ..Default::default() })?;
        self.node.map(place.offset, object.len)
    }

    fn flush(&self, object: &Object, range: Range<usize>) -> io::Result<()> {
        self.sync(object, range, TO_DEVICE)
    }

    fn invalidate(&self, object: &Object, range: Range<usize>) -> io::Result<()> {
        self.sync(object, range, FROM_DEVICE)
    }

    unsafe fn destroy(&self, &Object { handle, kernel_pointer, .. }: &Object) {
        let mut counts = self.import_counts.lock();
        if let Some(count @ 2..) = counts.remove(&handle) {
            counts.insert(handle, count - 1);
            return;
        }
        // SAFETY: the caller vouches that the object is live and idle. If this fails, closing the
        // file frees it.
        let _ = unsafe {
            self.node.request(MemDestroy { handle, reserved: 0, obj_addr: kernel_pointer })
        };
    }

    fn guard(&self) -> usize {
        self.guard
    }
}

//! The stand-in for Linux: descriptors, mappings, and the way from an ioctl to its handler.

mod dma_buf;
mod drm;
mod jobs;
mod request;
mod rknpu;
mod rknpu_submit;
mod rocket;
mod sync;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Instant;

pub use dma_buf::{dma_buf, is_simulated_dma_buf};
use drm::{NpuFile, Object};
use jobs::Job;
use memmap2::{MmapOptions, MmapRaw};
use parking_lot::{Condvar, MutexGuard};
pub(crate) use request::Request;
use rustix::io::Errno;

use crate::injection::Faults;
use crate::memory::{Buffer, Span, WINDOW, Window};
use crate::sysfs::{Node, Tree};
use crate::violation::Record;
use crate::{Check, Counters, DmaBufSyncs, Injection, Profile};

/// The 256 MiB of contiguous memory that buffers come from when there is no IOMMU.
const CMA: Span = 0x1000_0000..0x2000_0000;

enum Descriptor {
    Node(Node),
    /// Keeps an NPU buffer alive.
    Export(Arc<Buffer>),
    /// A fence on the job with this number, if one was pending.
    Fence(Option<usize>),
}

enum Mapping {
    Buffer(Arc<Buffer>),
    DmaBuf(MmapRaw),
}

impl Mapping {
    fn start(&self) -> *mut u8 {
        match self {
            Self::Buffer(buffer) => buffer.cpu_pointer(),
            Self::DmaBuf(mapping) => mapping.as_mut_ptr(),
        }
    }
}

/// Everything that the kernel remembers.
pub(crate) struct State {
    pub faults: Faults,
    pub reset_allowed: bool,
    pub bank_splits: BTreeSet<(usize, usize)>,
    /// By inode.
    pub dma_buf_syncs: BTreeMap<u64, DmaBufSyncs>,
    counters: Counters,
    /// Whether each core will get its next int8 job wrong.
    is_upset: [bool; 3],
    is_mmu_off: bool,
    /// When the last request to `rknpu` ended.
    last_request: Instant,
    /// The tree before and after the NPU's driver has probed.
    trees: [Tree; 2],
    /// Each holds a real descriptor, so that its number is unique in the process.
    descriptors: HashMap<RawFd, (File, Descriptor)>,
    files: HashMap<RawFd, NpuFile>,
    mappings: Vec<Mapping>,
    /// The window that all of `rknpu`'s files share.
    window: Window,
    /// Queued and running jobs, by number.
    jobs: BTreeMap<usize, Job>,
    /// The numbers of the `rocket` jobs that timed out.
    cancelled: Vec<usize>,
    /// The source of job numbers and kernel pointers, which are never reused.
    serial: usize,
}

impl State {
    pub fn new(profile: Profile) -> Self {
        let boot_id = RandomState::new().hash_one(());
        Self {
            faults: Faults::default(),
            reset_allowed: false,
            bank_splits: BTreeSet::new(),
            dma_buf_syncs: BTreeMap::new(),
            counters: Counters::default(),
            is_upset: [false; 3],
            is_mmu_off: false,
            last_request: Instant::now(),
            trees: [false, true].map(|probed| Tree::new(profile, probed, boot_id)),
            descriptors: HashMap::new(),
            files: HashMap::new(),
            mappings: Vec::new(),
            window: Window::new(if profile.has_iommu() { WINDOW } else { CMA }),
            jobs: BTreeMap::new(),
            cancelled: Vec::new(),
            serial: 0,
        }
    }

    pub fn heal(&mut self) {
        self.faults = Faults::default();
        self.jobs.values_mut().for_each(Job::release);
    }

    pub fn counters(&self) -> Counters {
        Counters { live_bytes: self.live_bytes(), jobs_in_flight: self.jobs.len(), ..self.counters }
    }

    fn windows(&self) -> impl Iterator<Item = &Window> {
        self.files.values().filter_map(|file| file.window.as_ref()).chain([&self.window])
    }

    fn live_bytes(&self) -> usize {
        self.windows().map(Window::used).sum()
    }

    fn next_serial(&mut self) -> usize {
        self.serial += 1;
        self.serial
    }

    fn install(&mut self, file: File, descriptor: Descriptor) -> RawFd {
        let fd = file.as_raw_fd();
        if let Some((closed_elsewhere, _)) = self.descriptors.insert(fd, (file, descriptor)) {
            // Its owner closed it directly, and the number now belongs to the new file.
            std::mem::forget(closed_elsewhere);
        }
        fd
    }
}

/// One system call in progress.
pub(crate) struct Call<'a> {
    pub profile: Profile,
    pub state: MutexGuard<'a, State>,
    pub healed: &'a Condvar,
    pub record: &'a Record,
}

impl Call<'_> {
    fn violate(&self, check: Check, detail: impl Into<String>) {
        self.record.add(check.broken(detail));
    }

    /// Records a violation that the call cannot go on after.
    fn refuse(&self, check: Check, detail: impl Into<String>) -> io::Error {
        self.violate(check, detail);
        Errno::INVAL.into()
    }

    pub fn tree(&self) -> &Tree {
        &self.state.trees[usize::from(!self.state.faults.has(Injection::NodeMissing))]
    }

    pub fn open(&mut self, path: &Path) -> io::Result<RawFd> {
        self.state.counters.opens += 1;
        let node = self.tree().node_at(path)?;
        let faults = &self.state.faults;
        match node {
            Node::Npu | Node::Misc if faults.has(Injection::OpenDenied) => Err(Errno::ACCESS)?,
            Node::Npu | Node::Misc if faults.has(Injection::OpenForbidden) => Err(Errno::PERM)?,
            Node::Card => self.violate(Check::WrongNode, format!("{} was opened", path.display())),
            _ => {}
        }
        let fd = self.state.install(File::open("/dev/null")?, Descriptor::Node(node));
        if node == Node::Npu {
            self.open_npu(fd);
        }
        Ok(fd)
    }

    pub fn close(&mut self, fd: RawFd) {
        match self.state.descriptors.remove(&fd) {
            Some((_, Descriptor::Node(Node::Npu))) => self.close_npu(fd),
            Some(_) => {}
            None => self.close_dma_buf(fd),
        }
    }

    pub fn ioctl(&mut self, fd: RawFd, request: &mut Request) -> io::Result<i32> {
        self.land_late_jobs();
        let node = match self.state.descriptors.get(&fd) {
            Some((_, Descriptor::Node(node))) => *node,
            Some(&(_, Descriptor::Fence(job))) => return self.fence_info(job, request).map(|()| 0),
            Some((_, Descriptor::Export(_))) | None => {
                return self.dma_buf_ioctl(fd, request).map(|()| 0);
            }
        };
        match (node, request.command()) {
            (Node::Npu, (b'd', 0x40..)) if self.profile.is_rocket() => {
                return self.rocket_ioctl(fd, request);
            }
            (Node::Npu, (b'd', 0x40..)) => self.rknpu_ioctl(fd, request)?,
            (Node::Npu, (b'd', _)) => self.drm_ioctl(fd, request)?,
            (Node::Foreign(name), (b'd', 0)) => drm::version(request, name, [1, 0, 0]),
            (Node::Misc, (b'r', 0)) => self.action(request)?,
            (Node::Misc, (b'r', _)) => {
                Err(self.refuse(Check::Unsupported, "/dev/rknpu is simulated for queries only"))?;
            }
            (Node::Heap, (b'H', 0)) => dma_buf::allocate(request)?,
            (Node::Foreign(_) | Node::Card | Node::Misc, (b'd', _)) => {
                let detail = format!("request {:#x} went to {node:?}", request.number);
                Err(self.refuse(Check::WrongNode, detail))?;
            }
            _ => Err(Errno::NOTTY)?,
        }
        Ok(0)
    }

    pub fn map(&mut self, fd: RawFd, offset: u64, len: usize) -> io::Result<NonNull<u8>> {
        let (mapping, available) = if let Some(file) = self.state.files.get(&fd) {
            let mappable = |object: &&Object| !object.imported && object.offset as u64 == offset;
            let buffer = &file.objects.values().find(mappable).ok_or(Errno::INVAL)?.buffer;
            (Mapping::Buffer(buffer.clone()), buffer.span.len())
        } else {
            let mapping = MmapOptions::new().offset(offset).map_raw(&dma_buf::reopen(fd)?)?;
            let available = mapping.len();
            (Mapping::DmaBuf(mapping), available)
        };
        let start = NonNull::new(mapping.start()).filter(|_| (1..=available).contains(&len));
        let start = start.ok_or(Errno::INVAL)?;
        self.state.mappings.push(mapping);
        Ok(start)
    }

    pub fn unmap(&mut self, start: NonNull<u8>) {
        match self.state.mappings.iter().position(|mapping| mapping.start() == start.as_ptr()) {
            Some(index) => drop(self.state.mappings.swap_remove(index)),
            None => self.violate(Check::Lifetime, "memory that is not mapped was unmapped"),
        }
    }
}

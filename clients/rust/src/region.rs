//! Shared memory, and the matrices in it.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use ork_graph::{DataType, Layout, View};
use ork_protocol::{self as wire, ErrorKind, RegionId, Request, SharedMemory};
use ork_tensor::{Element, ElementType};

use crate::memory::Memory;
use crate::{Client, Error, Result, interrupt};

/// Memory that the daemon reads and writes in place. What a forked child writes to it stays in
/// that child.
///
/// ```
/// # use ork_client::{Client, Op, WeightSpec, WeightType};
/// # let daemon = ork_daemon::Daemon::private(Default::default())?;
/// # let client = Client::options().socket(daemon.socket()).connect()?;
/// let weight = client.load(WeightSpec::new(WeightType::I8, 1, 2)?, &[3i8, 4])?;
/// let (mut x, mut y) = (client.region(2)?, client.region(4)?);
/// x.as_mut_slice::<i8>().copy_from_slice(&[10, 1]);
///
/// client.run(&[Op::matmul(&weight, x.matrix::<i8>(0, 1, 2), y.matrix::<i32>(0, 1, 1))])?;
/// assert_eq!(y.as_mut_slice::<i32>(), [34]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Region {
    pub(crate) client: Client,
    id: RegionId,
    memory: Memory,
    origin: Origin,
    /// If it is tracked, the start and end of each range that has changed since a graph last named it.
    changes: Option<Mutex<Vec<[usize; 2]>>>,
}

/// Who made a region's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Library,
    /// The library, for [`Client::sparse_region`].
    Sparse,
    /// Others may depend on its being that very memory, so it is never replaced.
    Program,
}

/// More changes than this are listed as one that covers them all.
const MOST_CHANGES: usize = 128;
/// The id of a region that no daemon knows.
const UNREGISTERED: RegionId = RegionId(u64::MAX);

impl Region {
    /// As [`Client::sparse_region`], but the daemon hears of it only at [`Region::move_to`]. So a
    /// program can have its memory while the daemon is away, or has no room.
    pub fn deferred(client: &Client, bytes: usize) -> Result<Self> {
        let memory = Memory::new(bytes)?;
        Ok(Self {
            client: client.clone(),
            id: UNREGISTERED,
            memory,
            origin: Origin::Sparse,
            changes: None,
        })
    }

    pub(crate) fn new(client: &Client, memory: Memory, origin: Origin) -> Result<Self> {
        Ok(Self {
            id: register(client, &memory, origin)?,
            client: client.clone(),
            memory,
            origin,
            changes: None,
        })
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.memory.size()
    }

    /// Whether it is a dma-buf.
    pub fn is_dma_buf(&self) -> bool {
        self.memory.is_dma_buf()
    }

    /// The contents. Even reading takes `&mut self`, so that no operation can be writing to them.
    /// After an interrupted call, this waits until the daemon has finished it.
    ///
    /// # Panics
    /// If an interrupt check calls it while its thread is waiting for that.
    pub fn as_mut_slice<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        let idle = interrupt::without_check(|_| self.client.0.wait_until_idle());
        idle.expect("the daemon may still be writing to the region");
        self.note_change(0..self.size());
        let whole_elements = self.size() / size_of::<T>() * size_of::<T>();
        bytemuck::cast_slice_mut(&mut self.memory.bytes()[..whole_elements])
    }

    /// Lets a GPU keep its copy of the region from one run of a graph to the next, which matters for
    /// a KV cache. [`Region::as_mut_slice`] counts as changing all of it. Any other write, except by
    /// this client's requests, must be followed by [`Region::note_change`].
    pub fn track_changes(&mut self) {
        self.changes = Some(Mutex::new(vec![[0, self.size()]]));
    }

    /// Says that some bytes of a tracked region have been written, or will be before the next run.
    pub fn note_change(&self, Range { start, end }: Range<usize>) {
        let Some(mut changes) = self.changes() else { return };
        changes.push([start, end]);
        if changes.len() > MOST_CHANGES {
            let both = |[a, b]: [usize; 2], [c, d]: [usize; 2]| [a.min(c), b.max(d)];
            *changes = Vec::from_iter(changes.iter().copied().reduce(both));
        }
    }

    fn changes(&self) -> Option<MutexGuard<'_, Vec<[usize; 2]>>> {
        Some(self.changes.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(crate) fn take_changes(&self) -> Option<wire::Changes> {
        let changed = std::mem::take(&mut *self.changes()?);
        Some(wire::Changes { region: self.id, changed })
    }

    /// The first byte, which is page-aligned.
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory.as_ptr()
    }

    /// A matrix whose rows lie end to end, from `offset` bytes on.
    pub fn matrix<T: Element>(&self, offset: usize, rows: usize, columns: usize) -> Operand<'_> {
        self.operand(T::TYPE, offset, rows, columns)
    }

    /// [`Region::matrix`] for a type that is known only at run time.
    pub fn operand(
        &self,
        element: ElementType,
        offset: usize,
        rows: usize,
        columns: usize,
    ) -> Operand<'_> {
        let wire = wire::Operand { region: self.id, offset, element, rows, columns, stride: None };
        Operand { client: &self.client, wire }
    }

    /// What a graph calls it. [`Region::move_to`] changes that.
    pub fn id(&self) -> RegionId {
        self.id
    }

    /// An operand for a graph, whose elements lie end to end from `offset` bytes on.
    pub fn view(&self, ty: DataType, offset: usize, sizes: &[usize]) -> View {
        let layout = Layout::dense(ty, sizes);
        View { memory: ork_graph::Memory::Region(self.id), offset, layout }
    }

    /// Hands the region to another session, as after the daemon has restarted.
    ///
    /// Its address and contents stay. They move to new memory in a forked child, and if a failed
    /// device may still write to the old. A region from [`Client::register`] fails then instead.
    pub fn move_to(&mut self, client: &Client) -> Result<()> {
        self.client.0.wait_until_idle()?;
        let same_memory = match self.memory.is_inherited() {
            true => Err(Error::new(ErrorKind::Fault, "this memory belongs to the parent process")),
            false => register(client, &self.memory, self.origin),
        };
        let id = match same_memory {
            Err(error) if error.kind() == ErrorKind::Fault && self.origin != Origin::Program => {
                self.memory.renew()?;
                register(client, &self.memory, self.origin)?
            }
            result => result?,
        };
        self.unregister();
        (self.client, self.id) = (client.clone(), id);
        Ok(())
    }

    /// Moves the contents to new memory at the same address, which no daemon knows until
    /// [`Region::move_to`]. A child that was forked earlier then stops seeing this process's writes.
    pub fn detach(&mut self) -> Result<()> {
        if self.origin == Origin::Program {
            return Err(Error::new(ErrorKind::Invalid, "a program's own memory is never replaced"));
        }
        self.client.0.wait_until_idle()?;
        self.memory.renew()?;
        self.unregister();
        self.id = UNREGISTERED;
        Ok(())
    }

    /// Fills it with zeros. A memfd does so by giving its pages back to the system.
    pub fn clear(&mut self) -> Result<()> {
        self.client.0.wait_until_idle()?;
        self.note_change(0..self.size());
        self.memory.clear()
    }

    fn unregister(&self) {
        if self.id != UNREGISTERED {
            self.client.0.release(Request::Unregister { region: self.id });
        }
    }
}

impl AsFd for Region {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.memory.as_fd()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.unregister();
    }
}

/// A matrix in a [`Region`]. The daemon checks that it fits.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    pub(crate) client: &'a Client,
    pub(crate) wire: wire::Operand,
}

impl Operand<'_> {
    /// The same with rows that start `bytes` apart.
    pub fn stride(mut self, bytes: usize) -> Self {
        self.wire.stride = Some(bytes);
        self
    }
}

fn register(client: &Client, memory: &Memory, origin: Origin) -> Result<RegionId> {
    client.0.lock_link()?.link().connection.register(memory.as_fd(), origin == Origin::Sparse)
}

impl Client {
    /// New shared memory for operands, filled with zeros.
    pub fn region(&self, bytes: usize) -> Result<Region> {
        Region::new(self, Memory::new(bytes)?, Origin::Library)
    }

    /// As [`Client::region`], but it counts against the daemon's quotas only for the bytes that
    /// requests touch. So it suits a cache that is large and mostly unused. A request that would
    /// pass a quota is refused, and a graph is refused before its commit point.
    pub fn sparse_region(&self, bytes: usize) -> Result<Region> {
        Region::new(self, Memory::new(bytes)?, Origin::Sparse)
    }

    /// As [`Client::region`], but a dma-buf if the system's dma-heap gives one. The NPU can use
    /// that in place. [`Region::is_dma_buf`] tells which it is.
    pub fn device_region(&self, bytes: usize) -> Result<Region> {
        let memory =
            SharedMemory::new_dma_buf(bytes).map_or_else(|_| Memory::new(bytes), Memory::map);
        Region::new(self, memory?, Origin::Library)
    }

    /// Shares a dma-buf, or a memfd that is sealed against shrinking.
    ///
    /// Memory that already is a region of this process is refused, since both could lend it out.
    pub fn register(&self, fd: OwnedFd) -> Result<Region> {
        Region::new(self, Memory::map(fd)?, Origin::Program)
    }
}

//! Shared memory, and the matrices in it.

use std::os::fd::{AsFd, BorrowedFd};

use ork_graph::{DataType, Layout, View};
use ork_protocol::{self as wire, ErrorKind, RegionId, Request};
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

impl Region {
    pub(crate) fn new(client: &Client, memory: Memory, origin: Origin) -> Result<Self> {
        Ok(Self { id: register(client, &memory, origin)?, client: client.clone(), memory, origin })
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
        let whole_elements = self.size() / size_of::<T>() * size_of::<T>();
        bytemuck::cast_slice_mut(&mut self.memory.bytes()[..whole_elements])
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

    fn unregister(&self) {
        self.client.0.release(Request::Unregister { region: self.id });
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

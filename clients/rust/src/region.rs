//! Shared memory, and the matrices in it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ork_protocol::{self as wire, RegionId, Reply, Request, SharedMemory};
use ork_tensor::{Element, ElementType};

use crate::{Client, Error, Result};

/// Memory that the daemon reads and writes in place.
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
    client: Client,
    mapping: Mapping,
}

impl Region {
    pub(crate) fn new(client: Client, mapping: Mapping) -> Self {
        Self { client, mapping }
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.mapping.size()
    }

    /// Whether it is a dma-buf.
    pub fn is_dma_buf(&self) -> bool {
        self.mapping.memory.is_dma_buf()
    }

    /// The contents. Even reading takes `&mut self`, so that no operation can be writing to them.
    pub fn as_mut_slice<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        self.mapping.slice(0, self.size() / size_of::<T>())
    }

    /// The first byte, which is page-aligned.
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.memory.start().as_ptr()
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
        Operand { client: &self.client, wire: self.mapping.operand(element, offset, rows, columns) }
    }

    /// Hands the same memory to another session, as after the daemon has restarted.
    pub fn move_to(&mut self, client: &Client) -> Result<()> {
        let id = register(client, self.as_fd())?;
        self.mapping.unregister(&self.client);
        (self.client, self.mapping.id) = (client.clone(), id);
        Ok(())
    }
}

impl AsFd for Region {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.mapping.fd.as_fd()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.mapping.unregister(&self.client);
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

/// A registered region that does not keep its session alive, so that the session can own one.
#[derive(Debug)]
pub(crate) struct Mapping {
    pub id: RegionId,
    fd: OwnedFd,
    memory: SharedMemory,
}

impl Mapping {
    pub fn register(client: &Client, fd: OwnedFd) -> Result<Self> {
        let memory = SharedMemory::map(&fd).map_err(Error::memory)?;
        Ok(Self { id: register(client, fd.as_fd())?, fd, memory })
    }

    /// If this fails the session is over, and the region with it.
    pub fn unregister(&self, client: &Client) {
        let _ = client.call(&Request::Unregister { region: self.id }, None);
    }

    pub fn size(&self) -> usize {
        self.memory.size()
    }

    pub fn slice<T: bytemuck::Pod>(&mut self, offset: usize, len: usize) -> &mut [T] {
        // SAFETY: the mapping lives as long as `self`. The daemon touches it only during a call that
        // names it, and every such call borrows `self`.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut(self.memory.start().as_ptr(), self.size()) };
        bytemuck::cast_slice_mut(&mut bytes[offset..][..len * size_of::<T>()])
    }

    pub fn operand(
        &self,
        element: ElementType,
        offset: usize,
        rows: usize,
        columns: usize,
    ) -> wire::Operand {
        wire::Operand { region: self.id, offset, element, rows, columns, stride: None }
    }
}

fn register(client: &Client, fd: BorrowedFd) -> Result<RegionId> {
    match client.call(&Request::Register {}, Some(fd))? {
        Reply::Registered { region } => Ok(region),
        reply => Err(Error::unexpected(&reply)),
    }
}

//! Memory that a client shares with the daemon.
//!
//! Touching a page that the client never filled makes the kernel allocate it at the daemon's cost. So a region
//! is charged to the quotas before it is used: all at once or, for a sparse one such as a KV cache, piece by piece.

use std::cell::RefCell;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use ork_driver_api::{DmaBufRange, SharedSlice};
use ork_linux::dma_buf::{self, Sync};
use ork_planner::ByteSet;
use ork_protocol::{ErrorKind, MemoryId, Refusal, Shareable};

use crate::mapping::Mapping;
use crate::peer::Peer;
use crate::quota::{Charge, Limit};
use crate::service::Service;

const BUDGET_KEY: &str = "limits.region_memory";
/// Sparse regions may together be this many times the budget. More could use up the address space,
/// which is 512 GiB under Rockchip's kernel.
const SPARSE_FACTOR: usize = 32;
/// A sparse region is charged in pieces of this size.
const GRANULE: usize = 64 << 10;

/// A session's view of shared memory. Safe code reaches its contents only through [`SharedSlice`]
/// and the drivers' views.
pub struct Region<'a> {
    mapping: Arc<Mapping>,
    /// A memfd's descriptor is closed at once, so only dma-bufs cost one.
    dma_buf: Option<DmaBuf<'a>>,
    _count: Charge,
    charge: RefCell<MemoryCharge>,
    /// For a sparse region, the bytes that `charge` covers.
    touched: Option<RefCell<ByteSet>>,
}

/// Memory that counts against the quotas for regions: the daemon's, the user's and the session's.
pub struct MemoryCharge([Charge; 3]);

impl MemoryCharge {
    /// Also makes sure that the machine has `new_bytes` to give.
    pub fn new(
        service: &Service,
        peer: &Peer,
        bytes: usize,
        new_bytes: usize,
    ) -> Result<Self, Refusal> {
        let per_user = service.limits().per_user.region_memory;
        let per_user = Limit::optional_bytes("limits.per_user.region_memory", per_user);
        let user = peer.user.region_bytes.charge(bytes, per_user)?;
        let all = service
            .region_bytes
            .charge(bytes, Limit::Bytes(BUDGET_KEY, service.region_budget()))?;
        service.store.make_room_for_pages(new_bytes)?;
        Ok(Self([all, user, peer.region_bytes.add(bytes)]))
    }

    fn absorb(&mut self, Self(more): Self) {
        self.0.iter_mut().zip(more).for_each(|(charge, more)| charge.absorb(more));
    }

    /// Takes out the daemon's part, for memory that may outlive its user's sessions.
    fn split_off_overall(&mut self, service: &Service) -> Charge {
        std::mem::replace(&mut self.0[0], service.region_bytes.add(0))
    }
}

struct DmaBuf<'a> {
    id: u64,
    fd: OwnedFd,
    service: &'a Service,
}

impl<'a> Region<'a> {
    /// Maps what a client sent, within its quotas.
    pub fn new(
        service: &'a Service,
        peer: &Peer,
        fd: OwnedFd,
        sparse: bool,
    ) -> Result<Self, Refusal> {
        let invalid = |error| ErrorKind::Invalid.because(error);
        let shareable = Shareable::inspect(fd.as_fd()).map_err(invalid)?;
        service.retired_memory.check(std::iter::once(shareable.id))?;
        let (size, most) = (shareable.size(), service.limits().per_user.regions);
        let _count = peer.user.regions.charge(1, Limit::Count("limits.per_user.regions", most))?;
        let (bytes, new_bytes) = if sparse { (0, 0) } else { (size, shareable.sparse_bytes) };
        let mut charge = MemoryCharge::new(service, peer, bytes, new_bytes)?;
        let _charge = if sparse {
            let most = service.region_budget().saturating_mul(SPARSE_FACTOR);
            service.sparse_bytes.charge(size, Limit::Bytes(BUDGET_KEY, most))?
        } else {
            charge.split_off_overall(service)
        };
        service.store.make_room_for_mapping(size)?;
        let memory = shareable.map().map_err(invalid)?;
        let is_dma_buf = service.syscalls.is_dma_buf(fd.as_fd());
        let dma_buf = is_dma_buf.then(|| DmaBuf { id: service.new_id(), fd, service });
        let (mapping, touched) =
            (Arc::new(Mapping { memory, _charge }), sparse.then(RefCell::default));
        Ok(Self { mapping, dma_buf, _count, charge: RefCell::new(charge), touched })
    }

    pub fn size(&self) -> usize {
        self.mapping.memory.size()
    }

    /// Whether the quotas count all of these bytes already.
    pub fn is_charged_for(&self, bytes: &Range<usize>) -> bool {
        self.touched
            .as_ref()
            .is_none_or(|touched| bytes.is_empty() || touched.borrow().contains(bytes))
    }

    /// What [`Region::touch`] would charge for all of these.
    pub fn uncharged_bytes(&self, ranges: impl Iterator<Item = Range<usize>>) -> usize {
        let Some(mut touched) = self.touched.as_ref().map(|it| it.borrow().clone()) else {
            return 0;
        };
        let missing = ranges.map(granules).map(|granules| {
            let missing = touched.missing(&granules);
            touched.insert(granules);
            missing
        });
        missing.sum()
    }

    /// Counts bytes of a sparse region against the quotas. The daemon must do so before it reads or
    /// writes them, since either gives them pages.
    pub fn touch(
        &self,
        bytes: Range<usize>,
        service: &Service,
        peer: &Peer,
    ) -> Result<(), Refusal> {
        let Some(touched) = self.touched.as_ref().filter(|_| !self.is_charged_for(&bytes)) else {
            return Ok(());
        };
        let granules = granules(bytes);
        let more = touched.borrow().missing(&granules);
        self.charge.borrow_mut().absorb(MemoryCharge::new(service, peer, more, more)?);
        touched.borrow_mut().insert(granules);
        Ok(())
    }

    /// Which memory it is. A client may have registered the same memory twice.
    pub fn memory_id(&self) -> MemoryId {
        self.mapping.memory.id()
    }

    pub fn mapping(&self) -> &Arc<Mapping> {
        &self.mapping
    }

    pub fn range(&self, offset: usize, len: usize) -> Result<Range<usize>, Refusal> {
        let size = self.mapping.memory.size();
        let end = offset.checked_add(len).filter(|&end| end <= size);
        let outside = || {
            ErrorKind::Invalid
                .because(format!("{len} bytes at offset {offset} lie outside a region of {size}"))
        };
        Ok(offset..end.ok_or_else(outside)?)
    }

    /// The first byte of a range that [`Region::range`] gave.
    pub fn start_of(&self, range: &Range<usize>) -> NonNull<u8> {
        assert!(range.start <= range.end && range.end <= self.mapping.memory.size());
        // SAFETY: the range lies in the mapping.
        unsafe { self.mapping.memory.start().add(range.start) }
    }

    pub fn bytes(&self, range: Range<usize>) -> SharedSlice<'_, u8> {
        // SAFETY: `start_of` checks the range, and the mapping is borrowed.
        unsafe { SharedSlice::from_raw(self.start_of(&range), range.len()) }
    }

    /// Overwrites a range that [`Region::range`] gave.
    pub fn fill(&self, range: Range<usize>, bytes: &[u8]) {
        assert_eq!(range.len(), bytes.len());
        self.acquire();
        // SAFETY: `start_of` checks the range, and nothing in this process has a reference to it.
        unsafe { self.start_of(&range).as_ptr().copy_from(bytes.as_ptr(), bytes.len()) };
        self.publish();
    }

    pub fn dma_buf_at(&self, offset: usize) -> Option<DmaBufRange<'_>> {
        let DmaBuf { id, fd, .. } = self.dma_buf.as_ref()?;
        Some(DmaBufRange { id: *id, fd: fd.as_fd(), len: self.mapping.memory.size(), offset })
    }

    /// Makes a dma-buf fit for the CPU to read, whether the client or a device wrote it last.
    pub fn acquire(&self) {
        // Dropping stale lines would also drop the client's unsynced writes, so those go out first.
        self.publish();
        self.sync(Sync::BeforeReadingOrWriting);
    }

    /// Makes what the CPU wrote to a dma-buf visible to devices.
    pub fn publish(&self) {
        self.sync(Sync::AfterReadingOrWriting);
    }

    /// An exporter that refuses has no cache to keep in step.
    fn sync(&self, sync: Sync) {
        if let Some(DmaBuf { fd, service, .. }) = &self.dma_buf {
            let _ = dma_buf::sync(&*service.syscalls, fd.as_fd(), sync);
        }
    }
}

fn granules(bytes: Range<usize>) -> Range<usize> {
    bytes.start / GRANULE * GRANULE..bytes.end.next_multiple_of(GRANULE)
}

impl Drop for DmaBuf<'_> {
    fn drop(&mut self) {
        for device in
            self.service.processors.iter().filter_map(|processor| processor.health().device)
        {
            device.driver.forget_dma_buf(self.id);
        }
    }
}

//! The regions and weights that one session holds, and their cost against its user's quotas.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;

use ork_driver_api::{DmaBufRange, Kernel};
use ork_protocol::{
    Access, ErrorKind, MAX_CHUNK_BYTES, Refusal, RegionId, Shareable, SharedMemory, WeightId,
};
use ork_tensor::WeightSpec;

use super::Peer;
use crate::quota::{Charge, Limit};
use crate::service::Service;
use crate::store::{Held, Loading};

/// Handles count up from 1 within the session, and are never given out twice.
pub struct Handles<'a> {
    service: &'a Service,
    peer: &'a Peer,
    last: u64,
    regions: BTreeMap<u64, Region<'a>>,
    weights: BTreeMap<u64, (WeightState, [Charge; 3])>,
}

enum WeightState {
    Loading(Box<Loading>),
    Ready(Held),
}

pub struct Region<'a> {
    memory: SharedMemory,
    identity: (u64, u64),
    /// A memfd's descriptor is closed at once, so only dma-bufs cost one.
    dma_buf: Option<DmaBuf<'a>>,
    _charges: [Charge; 4],
}

struct DmaBuf<'a> {
    id: u64,
    fd: OwnedFd,
    service: &'a Service,
}

impl<'a> Handles<'a> {
    pub fn new(service: &'a Service, peer: &'a Peer) -> Self {
        Self { service, peer, last: 0, regions: BTreeMap::new(), weights: BTreeMap::new() }
    }

    pub fn register(&mut self, fd: OwnedFd) -> Result<RegionId, Refusal> {
        let (service, user, limits) =
            (self.service, &self.peer.user, self.service.limits().per_user);
        let invalid = |error| ErrorKind::Invalid.because(error);
        let shareable = Shareable::inspect(fd.as_fd()).map_err(invalid)?;
        let (size, identity) = (shareable.size(), shareable.identity);
        let _charges = [
            user.regions.charge(1, Limit::Count("limits.per_user.regions", limits.regions))?,
            user.region_bytes.charge(
                size,
                Limit::optional_bytes("limits.per_user.region_memory", limits.region_memory),
            )?,
            service.region_bytes.charge(size, service.region_limit())?,
            self.peer.region_bytes.add(size),
        ];
        service.store.make_room_for_region(shareable.sparse_bytes)?;
        let memory = shareable.map().map_err(invalid)?;
        // A simulated board's dma-bufs are memfds that it agrees to sync.
        let syncs = |kernel: &dyn Kernel| ork_npu::flush_dma_buf(kernel, fd.as_fd()).is_ok();
        let is_dma_buf = memory.is_dma_buf() || service.stand_in.as_deref().is_some_and(syncs);
        let dma_buf = is_dma_buf.then(|| DmaBuf { id: service.new_id(), fd, service });
        self.last += 1;
        self.regions.insert(self.last, Region { memory, identity, dma_buf, _charges });
        Ok(RegionId(self.last))
    }

    pub fn unregister(&mut self, RegionId(id): RegionId) -> Result<(), Refusal> {
        self.regions.remove(&id).map(drop).ok_or_else(|| unknown("region", id))
    }

    pub fn region(&self, RegionId(id): RegionId) -> Result<&Region<'a>, Refusal> {
        self.regions.get(&id).ok_or_else(|| unknown("region", id))
    }

    pub fn reserve(&mut self, spec: WeightSpec) -> Result<WeightId, Refusal> {
        let (user, limits, size) = (&self.peer.user, self.service.limits().per_user, spec.bytes());
        let charges = [
            user.weights.charge(1, Limit::Count("limits.per_user.weights", limits.weights))?,
            user.weight_bytes.charge(
                self.service.store.cost(spec),
                Limit::optional_bytes("limits.per_user.weight_memory", limits.weight_memory),
            )?,
            self.peer.weight_bytes.add(size),
        ];
        let loading = Box::new(self.service.store.reserve(spec)?);
        self.last += 1;
        self.weights.insert(self.last, (WeightState::Loading(loading), charges));
        Ok(WeightId(self.last))
    }

    pub fn write(
        &mut self,
        WeightId(id): WeightId,
        region: RegionId,
        offset: usize,
        len: usize,
    ) -> Result<(), Refusal> {
        if len > MAX_CHUNK_BYTES {
            return Err(ErrorKind::Limit.because(format!(
                "a write of {len} bytes is over the limit of {MAX_CHUNK_BYTES}"
            )));
        }
        let region = self.region(region)?;
        region.acquire();
        // Hashed and packed from one private copy, so that the identity is always of what is stored.
        let rows = region.copy(region.range(offset, len)?);
        // Taken out meanwhile, so that a panic cannot leave rows that were packed but not hashed.
        let (mut state, charges) = self.weights.remove(&id).ok_or_else(|| unknown("weight", id))?;
        let result = match &mut state {
            WeightState::Loading(loading) => loading.push(&rows),
            WeightState::Ready(_) => {
                Err(ErrorKind::Invalid.because(format!("weight {id} already has all its rows")))
            }
        };
        let state = match state {
            WeightState::Loading(loading) if loading.is_complete() => {
                WeightState::Ready(loading.finish())
            }
            state => state,
        };
        self.weights.insert(id, (state, charges));
        result
    }

    pub fn release(&mut self, WeightId(id): WeightId) -> Result<(), Refusal> {
        self.weights.remove(&id).map(drop).ok_or_else(|| unknown("weight", id))
    }

    pub fn weight(&self, WeightId(id): WeightId) -> Result<&Held, Refusal> {
        match self.weights.get(&id).ok_or_else(|| unknown("weight", id))? {
            (WeightState::Ready(held), _) => Ok(held),
            _ => {
                Err(ErrorKind::Invalid
                    .because(format!("weight {id} has not received all its rows")))
            }
        }
    }
}

impl Region<'_> {
    /// Whether both are the same memory, which a client may have registered twice.
    pub fn is_same_memory(&self, other: &Region) -> bool {
        self.identity == other.identity
    }

    pub fn range(&self, offset: usize, len: usize) -> Result<Range<usize>, Refusal> {
        let size = self.memory.size();
        let end = offset.checked_add(len).filter(|&end| end <= size);
        let outside = || {
            ErrorKind::Invalid
                .because(format!("{len} bytes at offset {offset} lie outside a region of {size}"))
        };
        Ok(offset..end.ok_or_else(outside)?)
    }

    /// The first byte of a range that [`Region::range`] gave.
    pub fn start_of(&self, range: &Range<usize>) -> NonNull<u8> {
        assert!(range.start <= range.end && range.end <= self.memory.size());
        // SAFETY: the range lies in the mapping.
        unsafe { self.memory.start().add(range.start) }
    }

    pub fn dma_buf_at(&self, offset: usize) -> Option<DmaBufRange<'_>> {
        let DmaBuf { id, fd, .. } = self.dma_buf.as_ref()?;
        Some(DmaBufRange { id: *id, fd: fd.as_fd(), len: self.memory.size(), offset })
    }

    /// Makes a dma-buf fit for the CPU to read, whether the client or a device wrote it last.
    pub fn acquire(&self) {
        // Dropping stale lines would also drop the client's unsynced writes, so those go out first.
        self.publish();
        self.sync(Access::Begin);
    }

    /// Makes what the CPU wrote to a dma-buf visible to devices.
    pub fn publish(&self) {
        self.sync(Access::End);
    }

    /// An exporter that refuses has no cache to keep in step.
    fn sync(&self, access: Access) {
        let Some(DmaBuf { fd, service, .. }) = &self.dma_buf else { return };
        let _ = match (service.stand_in.as_deref().filter(|_| !self.memory.is_dma_buf()), access) {
            (None, _) => access.sync(fd.as_fd()),
            (Some(kernel), Access::Begin) => ork_npu::invalidate_dma_buf(kernel, fd.as_fd()),
            (Some(kernel), Access::End) => ork_npu::flush_dma_buf(kernel, fd.as_fd()),
        };
    }

    fn copy(&self, range: Range<usize>) -> Vec<u8> {
        // SAFETY: the range lies in the mapping, and the bytes are only copied.
        unsafe { std::slice::from_raw_parts(self.start_of(&range).as_ptr(), range.len()) }.to_vec()
    }
}

impl Drop for DmaBuf<'_> {
    fn drop(&mut self) {
        for device in self.service.lanes.iter().filter_map(|lane| lane.health().device) {
            device.driver.forget_dma_buf(self.id);
        }
    }
}

fn unknown(kind: &str, id: u64) -> Refusal {
    ErrorKind::Invalid.because(format!("this session has no {kind} {id}"))
}

//! The regions and weights that one session holds, and their cost against its user's quotas.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::OwnedFd;

use ork_driver_api::{SharedSlice, WeightSource};
use ork_graph::{Graph, check};
use ork_protocol::{ErrorKind, GraphId, MAX_CHUNK_BYTES, Refusal, RegionId, WeightId};
use ork_tensor::WeightSpec;

use super::miss_history::MissHistory;
use super::region::{MemoryCharge, Region};
use crate::peer::Peer;
use crate::quota::{Charge, Limit};
use crate::service::Service;
use crate::store::{HeldWeight, Loading};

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
    Ready(HeldWeight, Cell<MissHistory>),
}

impl<'a> Handles<'a> {
    pub fn new(service: &'a Service, peer: &'a Peer) -> Self {
        let (regions, weights) = Default::default();
        Self { service, peer, last: 0, regions, weights }
    }

    pub fn register(&mut self, fd: OwnedFd, sparse: bool) -> Result<RegionId, Refusal> {
        let region = Region::new(self.service, self.peer, fd, sparse)?;
        self.last += 1;
        self.regions.insert(self.last, region);
        Ok(RegionId(self.last))
    }

    pub fn unregister(&mut self, RegionId(id): RegionId) -> Result<(), Refusal> {
        self.regions.remove(&id).map(drop).ok_or_else(|| unknown("region", id))
    }

    pub fn region(&self, RegionId(id): RegionId) -> Result<&Region<'a>, Refusal> {
        self.regions.get(&id).ok_or_else(|| unknown("region", id))
    }

    /// Counts bytes of a region against the quotas, if it is sparse.
    pub fn touch(&self, region: RegionId, bytes: Range<usize>) -> Result<(), Refusal> {
        self.region(region)?.touch(bytes, self.service, self.peer)
    }

    /// Refuses this many more bytes of regions, unless the quotas have room for them.
    pub fn check_room(&self, bytes: usize) -> Result<(), Refusal> {
        match bytes {
            0 => Ok(()),
            _ => MemoryCharge::new(self.service, self.peer, bytes, bytes).map(drop),
        }
    }

    /// Some bytes of a region, made fit to read.
    pub fn read(
        &self,
        region: RegionId,
        offset: usize,
        len: usize,
    ) -> Result<SharedSlice<'_, u8>, Refusal> {
        readable(self.region(region)?, offset, len, self.service, self.peer)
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
        RegionId(region): RegionId,
        offset: usize,
        len: usize,
    ) -> Result<(), Refusal> {
        check_chunk("write", len)?;
        let region = self.regions.get(&region).ok_or_else(|| unknown("region", region))?;
        let rows = readable(region, offset, len, self.service, self.peer)?;
        // Taken out meanwhile, so that a panic cannot leave rows that were packed but not hashed.
        let (mut state, charges) = self.weights.remove(&id).ok_or_else(|| unknown("weight", id))?;
        let result = match &mut state {
            WeightState::Loading(loading) => loading.push(rows),
            WeightState::Ready(..) => {
                Err(ErrorKind::Invalid.because(format!("weight {id} already has all its rows")))
            }
        };
        let state = match state {
            WeightState::Loading(loading) if loading.is_complete() => {
                WeightState::Ready(loading.finish(), Cell::default())
            }
            state => state,
        };
        self.weights.insert(id, (state, charges));
        result
    }

    /// Copies a weight's rows back to a client that has given up its own copy.
    pub fn read_weight(
        &self,
        weight: WeightId,
        first_row: usize,
        region: RegionId,
        offset: usize,
        len: usize,
    ) -> Result<(), Refusal> {
        check_chunk("read", len)?;
        let (master, region) = (&self.weight(weight)?.master, self.region(region)?);
        let (spec, row_bytes) = (master.spec(), master.spec().row_bytes());
        if !len.is_multiple_of(row_bytes) || first_row.saturating_add(len / row_bytes) > spec.rows()
        {
            return Err(ErrorKind::Invalid.because(format!(
                "{len} bytes from row {first_row} on are not whole rows of the {spec} weight"
            )));
        }
        let (bytes, mut rows) = (region.range(offset, len)?, vec![0; len]);
        region.touch(bytes.clone(), self.service, self.peer)?;
        master.read_rows(first_row, &mut rows);
        region.fill(bytes, &rows);
        Ok(())
    }

    pub fn release(&mut self, WeightId(id): WeightId) -> Result<(), Refusal> {
        self.weights.remove(&id).map(drop).ok_or_else(|| unknown("weight", id))
    }

    pub fn weight(&self, id: WeightId) -> Result<&HeldWeight, Refusal> {
        self.weight_with_history(id).map(|(held, _)| held)
    }

    /// A weight, and how precise this session's products with it have been.
    pub fn weight_with_history(
        &self,
        WeightId(id): WeightId,
    ) -> Result<(&HeldWeight, &Cell<MissHistory>), Refusal> {
        match self.weights.get(&id).ok_or_else(|| unknown("weight", id))? {
            (WeightState::Ready(held, history), _) => Ok((held, history)),
            _ => {
                Err(ErrorKind::Invalid
                    .because(format!("weight {id} has not received all its rows")))
            }
        }
    }

    /// Counts the nodes of a graph that is about to be prepared.
    pub fn charge_graph(&self, graph: &Graph) -> Result<Charge, Refusal> {
        let limit =
            Limit::Count("limits.per_user.graph_nodes", self.service.limits().per_user.graph_nodes);
        self.peer
            .user
            .graph_nodes
            .charge(graph.nodes.len().max(graph.temporaries.len()).max(1), limit)
    }

    pub fn new_graph_id(&mut self) -> GraphId {
        self.last += 1;
        GraphId(self.last)
    }
}

impl check::Handles for Handles<'_> {
    fn region_bytes(&self, region: RegionId) -> Result<usize, String> {
        self.region(region).map(Region::size).map_err(|refusal| refusal.message)
    }

    fn weight_spec(&self, weight: WeightId) -> Result<WeightSpec, String> {
        self.weight(weight).map(|held| held.master.spec()).map_err(|refusal| refusal.message)
    }
}

fn check_chunk(request: &str, len: usize) -> Result<(), Refusal> {
    match len <= MAX_CHUNK_BYTES {
        true => Ok(()),
        false => Err(ErrorKind::Limit
            .because(format!("a {request} of {len} bytes is over the limit of {MAX_CHUNK_BYTES}"))),
    }
}

fn readable<'r>(
    region: &'r Region,
    offset: usize,
    len: usize,
    service: &Service,
    peer: &Peer,
) -> Result<SharedSlice<'r, u8>, Refusal> {
    let bytes = region.range(offset, len)?;
    region.touch(bytes.clone(), service, peer)?;
    region.acquire();
    Ok(region.bytes(bytes))
}

pub fn unknown(kind: &str, id: u64) -> Refusal {
    ErrorKind::Invalid.because(format!("this session has no {kind} {id}"))
}

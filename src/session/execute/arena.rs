//! The memory for a session's temporaries. Its graphs run one at a time, so they share it.

use std::ptr::NonNull;

use memmap2::{Advice, MmapMut, MmapRaw};
use ork_protocol::{ErrorKind, Refusal};

use crate::peer::Peer;
use crate::service::Service;
use crate::session::region::MemoryCharge;

/// It starts as zeros and serves one session, so a graph that reads what it never wrote sees only
/// its own client's numbers.
#[derive(Default)]
pub struct Arena(Option<(MmapRaw, MemoryCharge)>);

impl Arena {
    pub fn size(&self) -> usize {
        self.0.as_ref().map_or(0, |(mapping, _)| mapping.len())
    }

    pub fn start(&self) -> *mut u8 {
        self.0.as_ref().map_or(NonNull::dangling().as_ptr(), |(mapping, _)| mapping.as_mut_ptr())
    }

    /// Makes it at least this large. Its contents are not kept.
    pub fn grow(&mut self, bytes: usize, service: &Service, peer: &Peer) -> Result<(), Refusal> {
        if bytes > self.size() {
            self.0 = None;
            let name_the_cause =
                |why: Refusal| why.kind.because(format!("the graph's temporaries: {why}"));
            let charge = MemoryCharge::new(service, peer, bytes, bytes).map_err(name_the_cause)?;
            service.store.make_room_for_mapping(bytes).map_err(name_the_cause)?;
            let mapping = MmapMut::map_anon(bytes)
                .map_err(|why| name_the_cause(ErrorKind::Limit.because(why)))?;
            // Kernels without huge pages refuse the advice.
            let _ = mapping.advise(Advice::HugePage);
            self.0 = Some((mapping.into(), charge));
        }
        Ok(())
    }

    /// Gives the memory back if less than half of it is needed. The next run takes what it needs.
    pub fn shrink(&mut self, needed: usize) {
        if needed < self.size().div_ceil(2) {
            self.0 = None;
        }
    }

    /// Leaves the memory mapped and charged for good, since a failed device may still write to it.
    pub fn abandon(&mut self) {
        std::mem::forget(self.0.take());
    }
}

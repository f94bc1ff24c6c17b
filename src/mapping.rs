//! Clients' memory in the daemon's address space.

use std::collections::BTreeMap;
use std::sync::Arc;

use ork_protocol::{ErrorKind, MemoryId, Refusal, SharedMemory};
use parking_lot::Mutex;

use crate::quota::Charge;

/// Shared memory in the daemon's address space, which may have to outlive its session.
pub struct Mapping {
    pub memory: SharedMemory,
    pub _charge: Charge,
}

/// Clients' memory that a failed device may still write to.
///
/// Nothing says when such a device has stopped, so the memory stays here until the daemon does. It
/// stays mapped, or the writes could land in whatever took its address. And it is never registered
/// again, or they could land in a later result.
#[derive(Default)]
pub struct RetiredMemory(Mutex<BTreeMap<MemoryId, Vec<Arc<Mapping>>>>);

impl RetiredMemory {
    pub fn extend(&self, mappings: impl IntoIterator<Item = Arc<Mapping>>) {
        let mut retired = self.0.lock();
        for mapping in mappings {
            retired.entry(mapping.memory.id()).or_default().push(mapping);
        }
    }

    /// Refuses memory that has been retired.
    pub fn check(&self, mut ids: impl Iterator<Item = MemoryId>) -> Result<(), Refusal> {
        let cause = "a device that failed may still write to this memory: use new memory";
        let retired = self.0.lock();
        match !retired.is_empty() && ids.any(|id| retired.contains_key(&id)) {
            true => Err(ErrorKind::Fault.because(cause)),
            false => Ok(()),
        }
    }
}

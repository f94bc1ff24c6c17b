//! The weights of all sessions, within one memory budget.
//!
//! Memory is what boards lack, and two programs often load the same model. So a weight is stored once,
//! whoever loads it, and stays for a while after its last holder has gone, in case that program starts again.
//! `loading` finds such twins, and `copies` manages what accelerators keep beside the master.

mod copies;
mod loading;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Deref;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

pub use copies::{CopyKey, DeviceMemory, Wanted, WeightCopy};
pub use loading::Loading;
use ork_cpu::{Cpu, PackedWeight};
use ork_guard::WeightNorms;
use ork_protocol::{ErrorKind, Refusal};
use parking_lot::Mutex;

use crate::memory::SystemMemory;
use crate::quota::{Charge, Limit, Meter, bytes};

/// More than the tensors of any model, and far fewer than the mappings that a process may have.
const MAX_IDLE: usize = 4096;

/// Hashes of a weight's type, shape and first row, and of its type, shape and all its bytes.
/// The first finds a likely twin while the bytes are still arriving. Neither is proof: a hash that
/// is would take a board longer than all the rest of loading, so twins are compared.
type Key = (u64, u64);

pub struct Store {
    cpu: Arc<Cpu>,
    memory: SystemMemory,
    budget: AtomicUsize,
    used: Meter,
    /// The part of `used` that is reserved, which the system still counts as available.
    promised: Meter,
    /// Starts every hash, so that no client can foresee one.
    seed: u64,
    index: Mutex<BTreeMap<Key, Weak<Weight>>>,
    /// Keeps alive the weights that nobody holds, oldest first.
    idle: Mutex<VecDeque<(Instant, Arc<Weight>)>>,
}

pub struct Weight {
    pub master: PackedWeight,
    pub norms: WeightNorms,
    size: usize,
    /// Changed only under the lock of the store's idle list.
    holders: AtomicUsize,
    usage: Mutex<copies::Usage>,
    charge: Charge,
}

/// A session's hold on a weight. The weight lingers after the last one goes.
pub struct HeldWeight {
    weight: Arc<Weight>,
    store: Arc<Store>,
}

/// Distinct weights, their bytes, and the bytes of those that nobody holds.
pub struct WeightCounts {
    pub weights: usize,
    pub bytes: usize,
    pub idle_bytes: usize,
}

impl Store {
    pub fn new(cpu: Arc<Cpu>, memory: SystemMemory) -> Arc<Self> {
        let (budget, used, promised, index, idle) = Default::default();
        Arc::new(Self { cpu, memory, budget, used, promised, seed: fastrand::u64(..), index, idle })
    }

    pub fn budget(&self) -> usize {
        self.budget.load(Relaxed)
    }

    pub fn set_budget(&self, budget: usize) {
        self.budget.store(budget, Relaxed);
    }

    pub fn used(&self) -> usize {
        self.used.used()
    }

    pub fn counts(&self) -> WeightCounts {
        let weights = self.weights();
        let idle = weights.iter().filter(|weight| weight.is_idle());
        WeightCounts {
            weights: weights.len(),
            bytes: weights.iter().map(|weight| weight.size).sum(),
            idle_bytes: idle.map(|weight| weight.size).sum(),
        }
    }

    /// Makes sure that touching this many new bytes of a client's memory exhausts nothing.
    pub fn make_room_for_pages(&self, size: usize) -> Result<(), Refusal> {
        self.make_room(size, || self.memory.available())
    }

    /// Makes sure that there is address space for a client's memory.
    pub fn make_room_for_mapping(&self, size: usize) -> Result<(), Refusal> {
        self.make_room(size, || self.memory.address_space().saturating_sub(self.promised.used()))
    }

    fn make_room(&self, size: usize, spare: impl Fn() -> usize) -> Result<(), Refusal> {
        loop {
            match spare() {
                spare if spare >= size => return Ok(()),
                spare if self.give_way(size - spare) => {}
                spare => return Err(machine_is_full(size, spare)),
            }
        }
    }

    /// Forgets weights that have been idle for `keep`, and gives way if memory is short.
    pub fn free_unused(&self, keep: Duration) {
        while self.evict_idle(keep) {}
        while self.shortfall(0) > 0 && self.evict_any() {}
        self.index.lock().retain(|_, weight| weight.strong_count() > 0);
    }

    fn weights(&self) -> Vec<Arc<Weight>> {
        self.index.lock().values().filter_map(Weak::upgrade).collect()
    }

    /// Takes memory from the budget, if the machine has it too.
    fn charge(&self, size: usize) -> Result<Charge, Refusal> {
        let charge = self.used.charge(size, Limit::Bytes("limits.memory", self.budget()))?;
        let headroom = self.memory.headroom().saturating_sub(self.promised.used());
        if size > headroom { Err(machine_is_full(size, headroom)) } else { Ok(charge) }
    }

    /// How much would have to be freed for [`Store::charge`] to succeed.
    fn shortfall(&self, size: usize) -> usize {
        let over_budget = (self.used() + size).saturating_sub(self.budget());
        // With no headroom at all, there is no telling how much is missing.
        let over_machine =
            (self.promised.used() + size.max(1)).saturating_sub(self.memory.headroom());
        over_budget.max(over_machine)
    }

    /// Frees `size` bytes of idle weights and copies. A request that they could not satisfy is
    /// going to be refused anyway, so then none of them is dropped.
    fn give_way(&self, size: usize) -> bool {
        let expendable = |weight: &Arc<Weight>| {
            weight.copy_bytes() + if weight.is_idle() { weight.charge.amount() } else { 0 }
        };
        let target = self.used().saturating_sub(size);
        if self.weights().iter().map(expendable).sum::<usize>() < size || !self.evict_any() {
            return false;
        }
        while self.used() > target && self.evict_any() {}
        true
    }

    /// Drops an idle weight, or failing that a device's copy, which is only a cache.
    fn evict_any(&self) -> bool {
        self.evict_idle(Duration::ZERO) || self.evict_copy(None, Duration::ZERO)
    }

    fn evict_idle(&self, older_than: Duration) -> bool {
        let evicted = self.idle.lock().pop_front_if(|(since, _)| since.elapsed() >= older_than);
        evicted.is_some()
    }

    fn hold(self: &Arc<Self>, weight: Arc<Weight>) -> HeldWeight {
        let mut idle = self.idle.lock();
        // A weight that has only just been packed is on no list.
        if weight.holders.fetch_add(1, Relaxed) == 0 && Arc::strong_count(&weight) > 1 {
            idle.retain(|(_, other)| !Arc::ptr_eq(other, &weight));
        }
        HeldWeight { weight, store: Arc::clone(self) }
    }
}

impl Weight {
    fn is_idle(&self) -> bool {
        self.holders.load(Relaxed) == 0
    }
}

impl Deref for HeldWeight {
    type Target = Arc<Weight>;

    fn deref(&self) -> &Arc<Weight> {
        &self.weight
    }
}

impl Drop for HeldWeight {
    fn drop(&mut self) {
        let mut idle = self.store.idle.lock();
        if self.weight.holders.fetch_sub(1, Relaxed) == 1 {
            idle.push_back((Instant::now(), Arc::clone(&self.weight)));
        }
        let oldest = (idle.len() > MAX_IDLE).then(|| idle.pop_front());
        // Freeing its copies may call into a kernel, so the lock goes first.
        drop((idle, oldest));
    }
}

fn machine_is_full(size: usize, spare: usize) -> Refusal {
    let (size, spare) = (bytes(size), bytes(spare));
    ErrorKind::Limit.because(format!("no room for {size} more: the machine has {spare} to spare"))
}

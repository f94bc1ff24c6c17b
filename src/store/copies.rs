//! The accelerators' own copies of weights.
//!
//! Each accelerator needs its own layout, and there may be no room for all of a model in it. The CPU can
//! always use the master, so a copy is only a cache. When room is short, those that save the least time for
//! their size are dropped.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ork_driver_api::{Decline, DeviceCopy};
use ork_tensor::Backend;

use super::{Store, Weight};
use crate::quota::{Charge, Limit, Meter, bytes};

/// A copy gives way to any other once its weight has gone unused for this long. It is also the time
/// in which what a weight's copy saved counts for half.
const UNUSED_AFTER: Duration = Duration::from_secs(60);
/// Before that, it gives way to one that saves this many times as much for each byte. So a model that
/// is larger than the budget keeps its best copies, and equal ones do not thrash.
const CLEARLY_BETTER: f64 = 3.0;
/// How long before a copy that could not be built is tried again.
const RETRY: Duration = Duration::from_secs(10);

/// Names one layout on one generation of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopyKey {
    pub backend: Backend,
    pub generation: u64,
    pub layout: u32,
}

/// The limits on the memory that one device takes.
#[derive(Clone)]
pub struct DeviceMemory {
    pub backend: Backend,
    pub meter: Meter,
    pub capacity: usize,
    /// If not, the memory counts against the budget too.
    pub has_own_memory: bool,
}

pub struct WeightCopy {
    pub data: DeviceCopy,
    pub charges: [Charge; 2],
}

/// What a plan finds when it wants a copy.
pub enum Wanted {
    Ready(Arc<WeightCopy>),
    /// Nobody has asked lately. The caller should have it built.
    Missing,
    Building,
    Refused(Arc<Decline>),
}

enum Slot {
    Ready(Arc<WeightCopy>),
    Building,
    Refused(Arc<Decline>, Instant),
}

pub struct Usage {
    last_used: Instant,
    /// The seconds that a copy has saved, or would have, as of then.
    saved: f64,
    slots: Vec<(CopyKey, Slot)>,
}

impl Default for Usage {
    fn default() -> Self {
        Self { last_used: Instant::now(), saved: 0.0, slots: Vec::new() }
    }
}

impl Usage {
    fn saved_at(&self, now: Instant) -> f64 {
        self.saved
            * (-now.saturating_duration_since(self.last_used).div_duration_f64(UNUSED_AFTER)).exp2()
    }

    fn set(&mut self, key: CopyKey, slot: Slot) {
        self.slots.retain(|(other, _)| *other != key);
        self.slots.push((key, slot));
    }
}

impl Weight {
    /// Notes a product, and the time that a copy of the weight saves in it.
    pub fn note_use(&self, now: Instant, copy_saves: Duration) {
        let mut usage = self.usage.lock();
        (usage.saved, usage.last_used) = (usage.saved_at(now) + copy_saves.as_secs_f64(), now);
    }

    /// What its copies on a backend save for each byte, and their bytes, unless one is in use.
    fn worth(&self, backend: Backend, now: Instant) -> Option<(f64, usize)> {
        let (usage, mut bytes) = (self.usage.lock(), 0);
        for (_, slot) in usage.slots.iter().filter(|(key, _)| key.backend == backend) {
            match slot {
                Slot::Ready(copy) if Arc::strong_count(copy) > 1 => return None,
                Slot::Ready(copy) => bytes += copy.charges[0].amount(),
                Slot::Building | Slot::Refused(..) => {}
            }
        }
        (bytes > 0).then(|| (usage.saved_at(now) / bytes as f64, bytes))
    }

    /// After `Missing`, others are told `Building` until [`Weight::settle_copy`].
    pub fn want_copy(&self, key: CopyKey) -> Wanted {
        let mut usage = self.usage.lock();
        match usage.slots.iter().find(|(other, _)| *other == key) {
            Some((_, Slot::Ready(copy))) => Wanted::Ready(Arc::clone(copy)),
            Some((_, Slot::Building)) => Wanted::Building,
            Some((_, Slot::Refused(why, when))) if when.elapsed() < RETRY => {
                Wanted::Refused(Arc::clone(why))
            }
            _ => {
                usage.set(key, Slot::Building);
                Wanted::Missing
            }
        }
    }

    pub fn settle_copy(&self, key: CopyKey, built: Result<Arc<WeightCopy>, Arc<Decline>>) {
        self.usage
            .lock()
            .set(key, built.map_or_else(|why| Slot::Refused(why, Instant::now()), Slot::Ready));
    }

    pub(super) fn copy_bytes(&self) -> usize {
        let size = |(_, slot): &(CopyKey, Slot)| match slot {
            Slot::Ready(copy) => copy.charges[0].amount(),
            _ => 0,
        };
        self.usage.lock().slots.iter().map(size).sum()
    }

    fn has_copy(&self, backend: Option<Backend>) -> bool {
        let usage = self.usage.lock();
        usage.slots.iter().any(|(key, slot)| key.is_on(backend) && matches!(slot, Slot::Ready(_)))
    }

    fn drop_copies(&self, backend: Option<Backend>) {
        self.drop_slots(|key, _| key.is_on(backend));
    }

    fn drop_slots(&self, unwanted: impl Fn(&CopyKey, &Slot) -> bool) {
        // Freeing may call into a kernel, so it happens after the lock is released.
        let dropped: Vec<_> =
            self.usage.lock().slots.extract_if(.., |(key, slot)| unwanted(key, slot)).collect();
        drop(dropped);
    }
}

impl CopyKey {
    fn is_on(&self, backend: Option<Backend>) -> bool {
        backend.is_none_or(|backend| backend == self.backend)
    }
}

impl Store {
    /// Takes a copy's memory from its device's capacity and from the budget.
    pub fn charge_copy(
        &self,
        weight: &Weight,
        size: usize,
        memory: &DeviceMemory,
    ) -> Result<[Charge; 2], Decline> {
        let displace = || self.displace(weight, memory.backend, size);
        self.charge_device(size, memory, displace)
    }

    /// The same for any memory. If there is no room, `make_room` is asked for some, until it has none.
    pub fn charge_device(
        &self,
        size: usize,
        &DeviceMemory { backend, ref meter, capacity, has_own_memory }: &DeviceMemory,
        make_room: impl Fn() -> bool,
    ) -> Result<[Charge; 2], Decline> {
        let key = if backend == Backend::Npu { "npu.memory" } else { "limits.memory" };
        loop {
            let on_host = if has_own_memory { Ok(self.used.add(0)) } else { self.charge(size) };
            let refusal = match (meter.charge(size, Limit::Bytes(key, capacity)), on_host) {
                (Ok(device), Ok(budget)) => return Ok([device, budget]),
                (Ok(_), Err(_)) if self.evict_idle(Duration::ZERO) => continue,
                (Err(_), _) if has_own_memory => {
                    format!("the GPU has no room for {} more", bytes(size))
                }
                (Err(refusal), _) | (_, Err(refusal)) => refusal.message,
            };
            if !self.evict_copy(Some(backend), UNUSED_AFTER) && !make_room() {
                return Err(Decline::new("copy-budget", refusal));
            }
        }
    }

    /// Drops `size` bytes of copies that save clearly less than a new one would, if there are so many.
    fn displace(&self, newcomer: &Weight, backend: Backend, size: usize) -> bool {
        let (now, weights) = (Instant::now(), self.weights());
        let limit = newcomer.usage.lock().saved_at(now) / size as f64 / CLEARLY_BETTER;
        let worths =
            weights.iter().filter_map(|weight| Some((weight.worth(backend, now)?, weight)));
        let mut worse = Vec::from_iter(worths.filter(|&((worth, _), _)| worth < limit));
        worse.sort_by(|((a, _), _), ((b, _), _)| a.total_cmp(b));
        let mut freed = 0;
        let enough = worse.iter().position(|((_, bytes), _)| {
            freed += bytes;
            freed >= size
        });
        let Some(last) = enough else { return false };
        worse[..=last].iter().for_each(|(_, weight)| weight.drop_copies(Some(backend)));
        true
    }

    pub fn drop_copies(&self, backend: Backend) {
        self.weights().iter().for_each(|weight| weight.drop_copies(Some(backend)));
    }

    /// Lets every copy that is not there yet be asked for again, and drops those of earlier generations.
    pub fn renew_copies(&self, backend: Backend, generation: u64) {
        for weight in self.weights() {
            weight.drop_slots(|key, slot| {
                key.backend == backend
                    && (key.generation != generation || !matches!(slot, Slot::Ready(_)))
            });
        }
    }

    /// Drops the copies of the least recently used weight that is idle or has gone `unused`.
    pub(super) fn evict_copy(&self, backend: Option<Backend>, unused: Duration) -> bool {
        let last_used =
            |weight: &Weight| (!weight.is_idle()).then(|| weight.usage.lock().last_used);
        let weights = self.weights();
        let victim = weights
            .iter()
            .filter(|weight| weight.has_copy(backend))
            .min_by_key(|weight| last_used(weight));
        let victim =
            victim.filter(|weight| last_used(weight).is_none_or(|when| when.elapsed() >= unused));
        victim.inspect(|weight| weight.drop_copies(backend)).is_some()
    }
}

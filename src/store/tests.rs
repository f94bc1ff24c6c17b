//! The store on a machine whose free memory the tests choose.

use std::fs;

use ork_tensor::{WeightSpec, WeightType, synthetic};
use tempfile::TempDir;

use super::*;

const FOR_EVER: Duration = Duration::MAX;

/// A machine of 20 MiB, of which the store leaves 1 MiB free.
struct Machine(TempDir);

impl Machine {
    fn with_store() -> (Self, Arc<Store>) {
        let machine = Self(tempfile::tempdir().unwrap());
        fs::create_dir(machine.0.path().join("proc")).unwrap();
        machine.set_available_kib(20 << 10);
        let store = Store::new(Cpu::new(Some(1)).into(), SystemMemory::new(machine.0.path()));
        store.set_budget(1 << 30);
        (machine, store)
    }

    fn set_available_kib(&self, available: usize) {
        let text = format!("MemTotal: 20480 kB\nMemAvailable: {available} kB\n");
        fs::write(self.0.path().join("proc/meminfo"), text).unwrap();
    }
}

fn kib(size: usize) -> WeightSpec {
    WeightSpec::new(WeightType::I8, 16, 64 * size).unwrap()
}

fn load(store: &Arc<Store>, seed: u64) -> HeldWeight {
    let mut loading = store.reserve(kib(1)).unwrap();
    loading.push(synthetic::weight(kib(1), seed)[..].into()).unwrap();
    loading.finish()
}

#[test]
fn what_the_machine_lacks_is_refused_even_within_the_budget() {
    let (machine, store) = Machine::with_store();
    machine.set_available_kib(2 << 10);
    let _reserved = store.reserve(kib(600)).unwrap();
    let refusal = store.reserve(kib(600)).err().unwrap();
    let spare = bytes((1 << 20) - store.cost(kib(600)));
    assert!(refusal.message.contains(&format!("the machine has {spare} to spare")), "{refusal}");

    assert_eq!(store.make_room_for_pages(2 << 20), Ok(()));
    assert_eq!(store.make_room_for_pages(3 << 20).unwrap_err().kind, ErrorKind::Limit);
}

#[test]
fn idle_weights_give_way_when_the_machine_runs_short() {
    let (machine, store) = Machine::with_store();
    let _held = load(&store, 1);
    drop(load(&store, 2));
    store.free_unused(FOR_EVER);
    assert_eq!(store.counts().weights, 2);

    machine.set_available_kib(1000);
    store.free_unused(FOR_EVER);
    assert_eq!((store.counts().weights, store.counts().idle_bytes), (1, 0));
}

#[test]
fn reloading_one_weight_does_not_push_out_the_others() {
    let (_machine, store) = Machine::with_store();
    drop(load(&store, 1));
    (0..=MAX_IDLE).for_each(|_| drop(load(&store, 2)));
    assert_eq!(store.counts().weights, 2);
}

#[test]
fn weights_whose_hashes_collide_stay_apart() {
    let (_machine, store) = Machine::with_store();
    let (_other_machine, other_store) = Machine::with_store();
    let [first, second] = [1, 2].map(|seed| load(&store, seed));
    let twin = load(&other_store, 2);
    store.index.lock().clear();
    for (weight, listed) in [(&first, &first), (&second, &second), (&twin, &second)] {
        assert!(Arc::ptr_eq(&store.list((7, u64::MAX), Arc::clone(weight)), listed));
    }
    assert_eq!(store.counts().weights, 2);
}

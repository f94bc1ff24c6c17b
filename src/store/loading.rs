//! A weight on its way in.
//!
//! It may be a twin of one that is stored already, and packing it would then double the memory for nothing.
//! A client's word for that cannot be trusted. So rows are hashed and compared as they arrive, and packed only
//! once they differ.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

use ork_cpu::Packer;
use ork_driver_api::{SharedSlice, WeightSource, Workers};
use ork_guard::WeightNorms;
use ork_protocol::{ErrorKind, Refusal};
use ork_tensor::WeightSpec;
use twox_hash::XxHash3_64;

use super::{HeldWeight, Key, Store, Weight};
use crate::quota::Charge;

/// What a weight costs beside its master copy, so that tiny ones are not free.
const OVERHEAD: usize = 512;

/// A reservation, and the rows that have arrived for it.
pub struct Loading {
    store: Arc<Store>,
    spec: WeightSpec,
    charge: Charge,
    _promise: Charge,
    /// Depends on the store's seed, and on the type and the shape.
    seed: u64,
    /// The hash of the first row, and the sum of all the rows' hashes.
    key: Key,
    rows: usize,
    sink: Sink,
}

enum Sink {
    Empty,
    /// Every row so far equals this weight's, so none has needed memory of its own.
    Following(Arc<Weight>),
    Packing(Packer),
}

impl Store {
    /// What a weight takes from the budget. Padding can make that many times its own size.
    pub fn cost(&self, spec: WeightSpec) -> usize {
        self.cpu.footprint(spec) + WeightNorms::bytes(spec) + OVERHEAD
    }

    /// Sets memory aside, at the cost of idle weights and devices' copies if need be.
    pub fn reserve(self: &Arc<Self>, spec: WeightSpec) -> Result<Loading, Refusal> {
        let size = self.cost(spec);
        let charge = loop {
            match self.charge(size) {
                Err(_) if self.give_way(self.shortfall(size)) => {}
                result => break result?,
            }
        };
        let seed = XxHash3_64::oneshot_with_seed(self.seed, spec.to_string().as_bytes());
        let (store, _promise) = (Arc::clone(self), self.promised.add(size));
        Ok(Loading { store, spec, charge, _promise, seed, key: (0, 0), rows: 0, sink: Sink::Empty })
    }

    /// Adds a weight to the index, unless an equal one is there. Returns the one that is.
    pub(super) fn list(&self, mut key: Key, weight: Arc<Weight>) -> Arc<Weight> {
        loop {
            let mut index = self.index.lock();
            let Some(other) = index.get(&key).and_then(Weak::upgrade) else {
                index.insert(key, Arc::downgrade(&weight));
                return weight;
            };
            drop(index);
            if other.master == weight.master {
                return other;
            }
            key.1 = key.1.wrapping_add(1);
        }
    }

    fn twin(&self, first_row_hash: u64) -> Option<Arc<Weight>> {
        let alike = (first_row_hash, 0)..=(first_row_hash, u64::MAX);
        let index = self.index.lock();
        index.range(alike).find_map(|(_, weight)| weight.upgrade())
    }
}

impl Loading {
    /// Takes the next rows. A refusal changes nothing.
    pub fn push(&mut self, rows: SharedSlice<u8>) -> Result<(), Refusal> {
        let (spec, row_bytes) = (self.spec, self.spec.row_bytes());
        let missing = spec.bytes() - self.rows * row_bytes;
        if rows.is_empty() || !rows.len().is_multiple_of(row_bytes) || rows.len() > missing {
            let message = format!(
                "cannot write {} bytes: the {spec} weight lacks {missing}, in rows of {row_bytes}",
                rows.len()
            );
            return Err(ErrorKind::Invalid.because(message));
        }
        let (seed, workers, sum) =
            (self.seed, self.store.cpu.workers(), AtomicU64::new(self.key.1));
        if self.rows == 0 {
            self.key.0 = hash_rows(seed, 0, row_bytes, &private(rows.part(0..row_bytes)));
            self.sink = self.store.twin(self.key.0).map_or(Sink::Empty, Sink::Following);
        }
        let add = |first: usize, rows: &[u8]| {
            sum.fetch_add(hash_rows(seed, first, row_bytes, rows), Relaxed);
        };
        match &mut self.sink {
            Sink::Following(twin) if has_rows(twin, self.rows, rows, workers, &add) => {}
            Sink::Packing(packer) => packer.push_shared(rows, workers, &add),
            _ => {
                sum.store(self.key.1, Relaxed);
                let mut packer = self.start_packing()?;
                packer.push_shared(rows, workers, &add);
                self.sink = Sink::Packing(packer);
            }
        }
        self.key.1 = sum.into_inner();
        self.rows += rows.len() / row_bytes;
        Ok(())
    }

    pub fn is_complete(&self) -> bool {
        self.rows == self.spec.rows()
    }

    /// The stored weight with these bytes, whoever loaded it first.
    pub fn finish(self) -> HeldWeight {
        let Self { store, spec, charge, key, sink, .. } = self;
        let master = match sink {
            Sink::Packing(packer) => packer.finish(),
            Sink::Following(twin) => return store.hold(twin),
            Sink::Empty => unreachable!("a complete weight has at least one row"),
        };
        let (size, (holders, usage)) = (store.cpu.packed_bytes(spec), Default::default());
        let norms = WeightNorms::new(spec);
        let ours = Arc::new(Weight { master, norms, size, holders, usage, charge });
        store.hold(store.list(key, ours))
    }

    /// A packer that holds the rows so far.
    fn start_packing(&self) -> Result<Packer, Refusal> {
        let mut packer =
            self.store.cpu.packer(self.spec).map_err(|fault| ErrorKind::Limit.because(fault))?;
        if let Sink::Following(twin) = &self.sink {
            (0..self.rows)
                .for_each(|row| packer.push(&read_rows(twin, row, self.spec.row_bytes())));
        }
        Ok(packer)
    }
}

/// Each row is hashed alone, so that neither the threads nor the client's chunks change the sum.
fn hash_rows(seed: u64, first: usize, row_bytes: usize, rows: &[u8]) -> u64 {
    let hash = |(number, row): (usize, &[u8])| {
        XxHash3_64::oneshot_with_seed(seed.wrapping_add(number as u64), row)
    };
    (first..).zip(rows.chunks(row_bytes)).map(hash).fold(0, u64::wrapping_add)
}

/// Whether `rows` are the weight's own from `first` on. `see` is as in [`Packer::push_shared`].
fn has_rows(
    weight: &Weight,
    first: usize,
    rows: SharedSlice<u8>,
    workers: &dyn Workers,
    see: &(dyn Fn(usize, &[u8]) + Sync),
) -> bool {
    const JOB_BYTES: usize = 32 << 10;
    let (row_bytes, is_equal) = (weight.master.spec().row_bytes(), AtomicBool::new(true));
    let job_bytes = JOB_BYTES.next_multiple_of(row_bytes);
    workers.run(rows.len().div_ceil(job_bytes), &|job| {
        let (start, first) = (job * job_bytes, first + job * job_bytes / row_bytes);
        let part = private(rows.part(start..rows.len().min(start + job_bytes)));
        see(first, &part);
        is_equal.fetch_and(read_rows(weight, first, part.len()) == part, Relaxed);
    });
    is_equal.into_inner()
}

fn private(rows: SharedSlice<u8>) -> Vec<u8> {
    let mut copy = vec![0; rows.len()];
    rows.copy_to(&mut copy);
    copy
}

fn read_rows(weight: &Weight, first: usize, len: usize) -> Vec<u8> {
    let mut rows = vec![0; len];
    weight.master.read_rows(first, &mut rows);
    rows
}

//! A weight on its way in.

use std::hash::Hasher;
use std::sync::{Arc, Weak};

use ork_cpu::Packer;
use ork_driver_api::{SharedSlice, WeightSource};
use ork_guard::WeightNorms;
use ork_protocol::{ErrorKind, Refusal};
use ork_tensor::WeightSpec;
use twox_hash::XxHash3_64;

use super::{Held, Key, Store, Weight};
use crate::quota::{Charge, try_vec};

/// What a weight costs beside its master copy, so that tiny ones are not free.
const OVERHEAD: usize = 512;

/// A reservation, and the rows that have arrived for it.
pub struct Loading {
    store: Arc<Store>,
    spec: WeightSpec,
    charge: Charge,
    _promise: Charge,
    hasher: XxHash3_64,
    opening: u64,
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
        let mut hasher = XxHash3_64::with_seed(self.seed);
        hasher.write(format!("{spec}\0").as_bytes());
        let (store, _promise) = (Arc::clone(self), self.promised.add(size));
        Ok(Loading {
            store,
            spec,
            charge,
            _promise,
            hasher,
            opening: 0,
            rows: 0,
            sink: Sink::Empty,
        })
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

    fn twin(&self, opening: u64) -> Option<Arc<Weight>> {
        let index = self.index.lock();
        index.range((opening, 0)..=(opening, u64::MAX)).find_map(|(_, weight)| weight.upgrade())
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
        // Hashed and packed from one private copy, so that the key is always of what is stored.
        // The copy is no larger than the reservation, which has been charged.
        let mut private = try_vec(rows.len())?;
        private.resize(rows.len(), 0);
        rows.copy_to(&mut private);
        let rows = &private[..];
        if self.rows == 0 {
            self.opening = XxHash3_64::oneshot_with_seed(self.hasher.finish(), &rows[..row_bytes]);
            self.sink = self.store.twin(self.opening).map_or(Sink::Empty, Sink::Following);
        }
        match &mut self.sink {
            Sink::Following(twin) if has_rows(twin, self.rows, rows) => {}
            Sink::Packing(packer) => packer.push(rows),
            _ => {
                let mut packer = self.start_packing()?;
                packer.push(rows);
                self.sink = Sink::Packing(packer);
            }
        }
        self.hasher.write(rows);
        self.rows += rows.len() / row_bytes;
        Ok(())
    }

    pub fn is_complete(&self) -> bool {
        self.rows == self.spec.rows()
    }

    /// The stored weight with these bytes, whoever loaded it first.
    pub fn finish(self) -> Held {
        let Self { store, spec, charge, hasher, opening, sink, .. } = self;
        let master = match sink {
            Sink::Packing(packer) => packer.finish(),
            Sink::Following(twin) => return store.hold(twin),
            Sink::Empty => unreachable!("a complete weight has at least one row"),
        };
        let (size, (holders, usage)) = (store.cpu.packed_bytes(spec), Default::default());
        let norms = WeightNorms::new(spec);
        let ours = Arc::new(Weight { master, norms, size, holders, usage, charge });
        store.hold(store.list((opening, hasher.finish()), ours))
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

/// Whether `rows` are the weight's own from `first` on.
fn has_rows(weight: &Weight, first: usize, rows: &[u8]) -> bool {
    const AT_ONCE: usize = 16;
    let mut parts =
        (first..).step_by(AT_ONCE).zip(rows.chunks(AT_ONCE * weight.master.spec().row_bytes()));
    parts.all(|(first, part)| read_rows(weight, first, part.len()) == part)
}

fn read_rows(weight: &Weight, first: usize, len: usize) -> Vec<u8> {
    let mut rows = vec![0; len];
    weight.master.read_rows(first, &mut rows);
    rows
}

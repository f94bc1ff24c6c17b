//! All that the process shares with the daemon: its connection, memory, weights and graphs.

mod allowance;
mod compute;
mod matrix;
mod models;
mod origin;
mod planning;
mod plans;
mod regions;
mod weights;

use std::ops::Range;

use anyhow::{Error, Result};
use ork_client::{Client, WeightSpec};
use ork_plugin::{Link, Tally};

use self::allowance::Allowance;
pub use self::compute::Caller;
use self::models::Models;
pub use self::planning::target;
use self::plans::Plans;
use self::regions::Regions;
use self::weights::Weights;
use crate::abi::Tensor;
use crate::buffers::Kind;
use crate::notices::GGML;

pub struct Session {
    link: Link,
    pub regions: Regions,
    weights: Weights,
    models: Models,
    pub allowance: Allowance,
    plans: Plans,
    tally: Option<Tally>,
    /// An error in one of the calls for which ggml has no way to report one.
    failure: Option<Error>,
    /// This process is a forked child, and all the daemon's handles are still its parent's.
    is_inherited: bool,
}

impl Session {
    pub fn new(client: Client) -> Result<Self> {
        Ok(Self {
            regions: Regions::new(&client)?,
            link: Link::new(GGML, client)?,
            weights: Weights::default(),
            models: Models::default(),
            allowance: Allowance::default(),
            plans: Plans::default(),
            tally: Tally::from_environment()?,
            failure: None,
            is_inherited: false,
        })
    }

    /// A child cannot read its parent's weights back from the daemon, so it must inherit the bytes.
    /// One that cannot be had now fails whichever process needs it later.
    pub fn before_fork(&mut self) {
        let _ = self.weights.restore_from_daemon();
    }

    /// Notes that this is a forked child. It connects only when it must, since most never do.
    pub fn mark_inherited(&mut self) {
        self.is_inherited = true;
    }

    /// Promises a model loader that a matrix will be taken, unless the daemon's budget is too small.
    pub fn promise(&mut self, name: &str, spec: WeightSpec) -> Result<(), String> {
        self.leave_parent();
        self.allowance.promise(name, spec, || budget_of(self.link.try_client()?))
    }

    /// The memory of a new buffer, filled with zeros.
    pub fn allocate(&mut self, kind: Kind, bytes: usize) -> Result<*mut u8> {
        match kind {
            Kind::Weights => self.weights.allocate(bytes),
            Kind::Device | Kind::Host => {
                self.regions.allocate(self.link.last_client(), kind, bytes)
            }
        }
    }

    pub fn free(&mut self, buffer: Range<usize>) {
        self.plans.clear();
        self.weights.free(buffer.clone());
        self.regions.free(buffer.start);
        self.allowance.keep_only(self.weights.loaded());
    }

    /// Prepares for all of a buffer to be filled with a byte. Returns whether that is already done,
    /// as zeros can be without touching its pages.
    pub fn clear(&mut self, buffer: Range<usize>, byte: u8) -> bool {
        self.leave_parent();
        self.regions.mark_variable(buffer.start);
        self.regions.note_write(buffer.clone());
        if self.weights.forget(buffer.clone()) {
            self.plans.clear();
        }
        self.leave_children(buffer.start);
        byte == 0 && self.regions.clear(buffer.start)
    }

    /// Sends a matrix of a model that is being loaded. Returns whether it can be read from its file
    /// again, so that the plug-in needs no copy.
    pub fn load(&mut self, tensor: &Tensor, bytes: &[u8]) -> bool {
        self.weights.load(self.link.try_client(), tensor, bytes)
    }

    /// The same for a tensor in the device's default type, which may be anything.
    pub fn load_unstated(&mut self, tensor: &Tensor, bytes: &[u8]) -> bool {
        self.regions.weights_bytes(tensor.address()).is_some()
            && self.weights.load_unstated(self.link.try_client(), tensor, bytes)
    }

    /// Call this before the program overwrites all of these addresses, whoever's they are.
    pub fn before_write(&mut self, addresses: Range<usize>) {
        self.leave_parent();
        self.leave_children(addresses.start);
        self.regions.note_write(addresses.clone());
        if let Err(error) = self.weights.restore_around(addresses.clone()) {
            self.failure = Some(error);
            self.plans.clear();
        } else if self.weights.forget(addresses.clone()) {
            self.regions.mark_variable(addresses.start);
            self.plans.clear();
        }
    }

    /// Brings back any weights at these addresses that were left to the daemon, or returns false.
    pub fn before_read(&mut self, addresses: Range<usize>) -> bool {
        self.weights.restore(addresses).map_err(|error| self.failure = Some(error)).is_ok()
    }

    /// Makes sure that no forked child sees a write to this address.
    fn leave_children(&mut self, address: usize) {
        if self.regions.leave_children(|shared| shared.contains(address)) {
            self.plans.clear();
        }
    }

    /// Gives a forked child its own counts, and has it connect for itself.
    fn leave_parent(&mut self) {
        if std::mem::take(&mut self.is_inherited) {
            self.tally = self.tally.take().and_then(|tally| tally.reopen().ok());
            self.drop_handles();
            self.link.mark_inherited();
        }
    }

    /// Drops the handles of a connection that has ended. Each is made again when a graph needs it.
    fn drop_handles(&mut self) {
        self.plans.clear();
        self.weights.drop_handles();
        self.regions.drop_handles();
    }
}

/// The daemon's `limits.memory`, unless it has gone.
fn budget_of(client: &Client) -> Option<usize> {
    Some(client.status().ok()?.memory.budget_bytes)
}

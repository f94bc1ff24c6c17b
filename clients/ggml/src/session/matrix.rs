//! One weight: whether its bytes are at its address, and how to get them back if they are not.

use std::ops::Range;
use std::{ptr, slice};

use anyhow::{Context, Result, ensure};
use ork_client::{Client, Weight, WeightSpec};

use super::origin::{Origin, whole_pages};
use crate::abi::{Repacked, Tensor};
use crate::buffers::{self, Kind};
use crate::plugin;
use crate::translate::weight_spec;

pub struct Matrix {
    pub name: String,
    /// Part of a buffer, which outlives this entry.
    pub addresses: Range<usize>,
    /// Its buffer is of the host type, which a forked child may share.
    pub is_on_host: bool,
    pub origin: Option<Origin>,
    /// Without an origin, it may still give up its pages while the daemon has all of it.
    pub relies_on_daemon: bool,
    /// Whether its bytes are at its addresses.
    pub is_resident: bool,
    /// Graphs read it where it lies, so its pages must stay.
    pub is_pinned: bool,
    /// The shape in which a model loader set it.
    pub loaded_as: Option<WeightSpec>,
    /// The daemon's copies, each with its address. A graph may multiply by views of the matrix.
    pub packed: Vec<(usize, Weight)>,
    /// The copy for ggml's CPU code, once one has been asked for. Some types have none.
    pub repacked: Option<Option<Repacked>>,
    /// Whether this process has needed its bytes since the last sweep.
    pub was_needed: bool,
}

impl Matrix {
    pub fn resident(tensor: &Tensor) -> Self {
        Self {
            name: tensor.name(),
            addresses: plugin().ggml.addresses(tensor),
            is_on_host: buffers::kind_of(tensor) == Some(Kind::Host),
            origin: None,
            relies_on_daemon: false,
            is_resident: true,
            is_pinned: false,
            loaded_as: None,
            packed: Vec::new(),
            repacked: None,
            was_needed: false,
        }
    }

    /// One that has gone to the daemon in its own shape, if the daemon is there and has room.
    pub fn sent(client: Option<&Client>, tensor: &Tensor, bytes: &[u8]) -> Self {
        let loaded_as = weight_spec(tensor).ok();
        let packed = client.zip(loaded_as).and_then(|(client, spec)| client.load(spec, bytes).ok());
        let packed = Vec::from_iter(packed.map(|weight| (tensor.address(), weight)));
        Self { loaded_as, packed, ..Self::resident(tensor) }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        let start = ptr::with_exposed_provenance_mut(self.addresses.start);
        // SAFETY: the buffer is live, and all other use of a weight holds the session too.
        unsafe { slice::from_raw_parts_mut(start, self.addresses.len()) }
    }

    /// Puts its bytes at its addresses.
    pub fn restore(&mut self) -> Result<()> {
        self.was_needed = true;
        if !self.is_resident {
            self.read_again().with_context(|| format!("cannot read {:?} again", self.name))?;
            self.is_resident = true;
        }
        Ok(())
    }

    fn read_again(&mut self) -> Result<()> {
        if let Some(origin) = self.origin.clone() {
            return origin.read(self.bytes());
        }
        ensure!(self.relies_on_daemon, "part of it was set while the rest could not be read");
        let index = self.whole_copy().context("the daemon had the only copy, and has ended")?;
        let copy = self.packed.swap_remove(index);
        let result = copy.1.read(self.bytes());
        self.packed.push(copy);
        Ok(result?)
    }

    /// Drops every way to get its bytes back, so that each use of it is an error.
    pub fn lose(&mut self) {
        (self.origin, self.relies_on_daemon, self.repacked) = (None, false, None);
        self.packed.clear();
    }

    /// Which of the daemon's copies has all of it.
    fn whole_copy(&self) -> Option<usize> {
        self.packed.iter().position(|(_, weight)| weight.spec().bytes() == self.addresses.len())
    }

    /// Gives its pages back, if it can be restored.
    pub fn discard(&mut self) {
        let can_be_restored =
            self.origin.is_some() || self.relies_on_daemon && self.whole_copy().is_some();
        if can_be_restored && !self.is_pinned {
            self.is_resident = false;
            let pages = whole_pages(self.bytes());
            let (start, len) = (pages.cast_mut().cast(), pages.len());
            // SAFETY: the pages hold only this matrix, which is restored before it is read. The
            // first advice frees shared memory, and the second private memory.
            unsafe {
                libc::munlock(start, len);
                if libc::madvise(start, len, libc::MADV_REMOVE) != 0 {
                    libc::madvise(start, len, libc::MADV_DONTNEED);
                }
            }
        }
    }
}

//! One weight: whether its bytes are at its address, and how to get them back if they are not.

use std::ops::Range;
use std::{ptr, slice};

use anyhow::{Context, Result};
use ork_client::{Weight, WeightSpec};

use super::origin::{Origin, whole_pages};
use crate::abi::{Repacked, Tensor};
use crate::buffers::{self, Kind};
use crate::plugin;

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
            addresses: plugin().host.addresses(tensor),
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

    pub fn bytes<'buffer>(&mut self) -> &'buffer mut [u8] {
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
        let bytes = self.bytes();
        if let Some(origin) = &self.origin {
            return origin.read(bytes);
        }
        let copy = self.whole_copy().context("the daemon had the only copy, and has ended")?;
        Ok(copy.read(bytes)?)
    }

    fn whole_copy(&self) -> Option<&Weight> {
        let mut copies = self.packed.iter().map(|(_, weight)| weight);
        copies.find(|weight| weight.spec().bytes() == self.addresses.len())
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

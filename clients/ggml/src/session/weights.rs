//! The matrices that the daemon packs: what it has of each, and how to get their bytes back.
//!
//! A matrix has an address in one of the plug-in's buffers. While its file is known and nothing in
//! this process reads it, the pages there are given back to the system.

use std::collections::BTreeMap;
use std::ops::Range;
use std::{ptr, slice};

use anyhow::{Context, Result};
use foldhash::HashSet;
use memmap2::{MmapOptions, MmapRaw};
use ork_client::graph::WeightId;
use ork_client::{Client, Weight, WeightSpec};

use super::origin::{ModelFiles, Origin, whole_pages};
use crate::abi::{Repacked, Tensor};
use crate::plugin;
use crate::translate::{Decline, weight_spec};

/// The nodes that the daemon runs between looks for copies that ggml no longer needs: more than any
/// one graph has, and some dozens of tokens' worth.
const NODES_BETWEEN_SWEEPS: usize = 1 << 15;

#[derive(Default)]
pub struct Weights {
    /// The memory of the buffers of weights.
    buffers: Vec<MmapRaw>,
    /// By address.
    matrices: BTreeMap<usize, Matrix>,
    /// The addresses of the leaves that graphs write to, which are never packed.
    variables: HashSet<usize>,
    files: ModelFiles,
    nodes_since_sweep: usize,
}

struct Matrix {
    name: String,
    /// Part of a buffer, which outlives this entry.
    addresses: Range<usize>,
    origin: Option<Origin>,
    /// Whether its bytes are at its addresses. They always are if it has no origin.
    is_resident: bool,
    /// The shape in which a model loader set it.
    loaded_as: Option<WeightSpec>,
    /// The daemon's copies, each with its address. A graph may multiply by views of the matrix.
    packed: Vec<(usize, Weight)>,
    /// The copy for ggml's CPU code, once one has been asked for. Some types have none.
    repacked: Option<Option<Repacked>>,
    /// Whether this process has needed its bytes since the last sweep.
    was_needed: bool,
}

impl Weights {
    pub fn allocate(&mut self, bytes: usize) -> Result<*mut u8> {
        let memory = MmapRaw::from(MmapOptions::new().len(bytes).no_reserve_swap().map_anon()?);
        let start = memory.as_mut_ptr();
        self.buffers.push(memory);
        Ok(start)
    }

    /// Drops all that lies in a buffer, and its memory if it is a buffer of weights.
    pub fn free(&mut self, buffer: Range<usize>) {
        self.forget(buffer.clone());
        self.variables.retain(|address| !buffer.contains(address));
        self.buffers.retain(|memory| memory.as_ptr().addr() != buffer.start);
    }

    /// Drops the matrices that overlap these addresses. Returns whether there were any.
    pub fn forget(&mut self, addresses: Range<usize>) -> bool {
        let starts: Vec<_> =
            self.overlapping(addresses).map(|matrix| matrix.addresses.start).collect();
        starts.iter().for_each(|start| drop(self.matrices.remove(start)));
        !starts.is_empty()
    }

    /// Notes that a graph writes to the leaf at this address. Returns whether that is news.
    pub fn note_variable(&mut self, address: usize) -> bool {
        self.variables.insert(address)
    }

    /// Sends a matrix, if the daemon is there and has room. Otherwise a graph tries again. Returns
    /// whether its file is known; if not, the caller must copy the bytes to their address.
    pub fn load(&mut self, client: Option<&Client>, tensor: &Tensor, bytes: &[u8]) -> bool {
        let loaded_as = weight_spec(tensor).ok();
        let packed = client.zip(loaded_as).and_then(|(client, spec)| client.load(spec, bytes).ok());
        let packed = Vec::from_iter(packed.map(|weight| (tensor.address(), weight)));
        let origin = self.files.take(bytes);
        let is_resident = origin.is_none();
        let matrix = Matrix { origin, is_resident, loaded_as, packed, ..Matrix::resident(tensor) };
        self.matrices.insert(tensor.address(), matrix);
        !is_resident
    }

    /// The names and shapes of the matrices that model loaders have set.
    pub fn loaded(&self) -> impl Iterator<Item = (String, WeightSpec)> {
        self.matrices.values().filter_map(|matrix| Some((matrix.name.clone(), matrix.loaded_as?)))
    }

    /// Gives a table that was read straight into memory the origin of a matrix with the same bytes,
    /// so that its pages can go. Returns whether it has an origin.
    pub fn find_twin(&mut self, table: &Tensor) -> bool {
        if let Some(known) = self.matrices.get(&table.address()) {
            return known.origin.is_some();
        }
        let (mut matrix, name) = (Matrix::resident(table), table.name());
        let namesakes = self.matrices.values().filter(|other| other.name == name);
        let mut origins = namesakes.filter_map(|other| other.origin.as_ref());
        matrix.origin = origins.find(|origin| origin.held(matrix.bytes())).cloned();
        self.matrices.entry(table.address()).or_insert(matrix).origin.is_some()
    }

    /// The daemon's handle for a tensor, which is sent if need be. The outer error is fatal: the
    /// bytes cannot be had at all.
    pub fn packed(
        &mut self,
        client: &Client,
        tensor: &Tensor,
        spec: WeightSpec,
    ) -> Result<Result<WeightId, Decline>> {
        let (owner, address) = (tensor.owner(), tensor.address());
        if self.variables.contains(&owner.address()) {
            return Ok(Err(Decline::Unsupported("graphs write to its weight".to_owned())));
        }
        let matrix =
            self.matrices.entry(owner.address()).or_insert_with(|| Matrix::resident(owner));
        let is_wanted =
            |(start, weight): &&(usize, Weight)| (*start, weight.spec()) == (address, spec);
        if let Some((_, weight)) = matrix.packed.iter().find(is_wanted) {
            return Ok(Ok(weight.id()));
        }
        let upload = match client.reserve(spec) {
            Ok(upload) => upload,
            Err(refusal) => return Ok(Err(Decline::Refused(refusal))),
        };
        matrix.restore()?;
        let sent = upload.load(&matrix.bytes()[address - owner.address()..][..spec.bytes()]);
        matrix.discard();
        Ok(sent.map_err(Decline::Refused).map(|weight| {
            let id = weight.id();
            matrix.packed.push((address, weight));
            matrix.repacked = None;
            id
        }))
    }

    /// Puts the bytes of every matrix that overlaps these addresses in their place.
    pub fn restore(&mut self, addresses: Range<usize>) -> Result<()> {
        self.overlapping(addresses).try_for_each(Matrix::restore)
    }

    /// Makes a copy of a product's weight for ggml's fastest kernel, as llama.cpp's loader would
    /// have. Returns whether there is one.
    pub fn repack(&mut self, product: &Tensor) -> Result<bool> {
        let Some(weight) = product.source(0).filter(|weight| !weight.is_view()) else {
            return Ok(false);
        };
        let matrix = self.matrices.get_mut(&weight.address());
        // Where the bytes have to stay, a copy would double the memory.
        let Some(matrix) = matrix.filter(|matrix| matrix.origin.is_some()) else {
            return Ok(false);
        };
        matrix.was_needed = true;
        if matrix.repacked.is_none() {
            let repacked = plugin().cpu.repacking_type(product).map(|kind| {
                matrix.restore()?;
                let repacked = kind.repack(weight, matrix.bytes());
                matrix.discard();
                anyhow::Ok(repacked)
            });
            matrix.repacked = Some(repacked.transpose()?.flatten());
        }
        Ok(matches!(matrix.repacked, Some(Some(_))))
    }

    /// What [`Weights::repack`] made.
    pub fn repacked(&self, product: &Tensor) -> Option<&Repacked> {
        self.matrices.get(&product.source(0)?.address())?.repacked.as_ref()?.as_ref()
    }

    /// A graph that the daemon refused leaves a second copy of every matrix here. Those go again
    /// once the daemon has been doing all their work for a while.
    pub fn note_daemons_work(&mut self, nodes: usize) {
        self.nodes_since_sweep += nodes;
        if self.nodes_since_sweep < NODES_BETWEEN_SWEEPS {
            return;
        }
        self.nodes_since_sweep = 0;
        // Other buffers may be shared with forked children, who would lose the pages too.
        for buffer in &self.buffers {
            let addresses = buffer.as_ptr().addr()..buffer.as_ptr().addr() + buffer.len();
            for (_, matrix) in self.matrices.range_mut(addresses) {
                if !std::mem::take(&mut matrix.was_needed) && !matrix.packed.is_empty() {
                    matrix.repacked = None;
                    if matrix.is_resident {
                        matrix.discard();
                    }
                }
            }
        }
    }

    pub fn drop_handles(&mut self) {
        self.matrices.values_mut().for_each(|matrix| matrix.packed.clear());
    }

    fn overlapping(&mut self, addresses: Range<usize>) -> impl Iterator<Item = &mut Matrix> {
        let earlier = self.matrices.range_mut(..addresses.end).rev().map(|(_, matrix)| matrix);
        earlier.take_while(move |matrix| matrix.addresses.end > addresses.start)
    }
}

impl Matrix {
    fn resident(tensor: &Tensor) -> Self {
        let (name, addresses) = (tensor.name(), plugin().host.addresses(tensor));
        Self {
            name,
            addresses,
            origin: None,
            is_resident: true,
            loaded_as: None,
            packed: Vec::new(),
            repacked: None,
            was_needed: false,
        }
    }

    fn bytes(&mut self) -> &mut [u8] {
        let start = ptr::with_exposed_provenance_mut(self.addresses.start);
        // SAFETY: the buffer is live, and all other use of a weight holds the session too.
        unsafe { slice::from_raw_parts_mut(start, self.addresses.len()) }
    }

    fn restore(&mut self) -> Result<()> {
        self.was_needed = true;
        if let Some(origin) = self.origin.clone().filter(|_| !self.is_resident) {
            origin
                .read(self.bytes())
                .with_context(|| format!("cannot read {:?} again", self.name))?;
            self.is_resident = true;
        }
        Ok(())
    }

    /// Gives its pages back, if it can be restored.
    fn discard(&mut self) {
        if self.origin.is_some() {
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

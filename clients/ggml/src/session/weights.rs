//! The matrices that the daemon packs: what it has of each, and how to get their bytes back.
//!
//! A matrix has an address in one of the plug-in's buffers. While its file is known and nothing in
//! this process reads it, the pages there are given back to the system.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use foldhash::HashSet;
use memmap2::{MmapOptions, MmapRaw};
use ork_client::graph::WeightId;
use ork_client::{Client, Weight, WeightSpec, WeightType};

use super::matrix::Matrix;
use super::origin::{ModelFiles, Origin};
use crate::abi::{Repacked, Tensor};
use crate::plugin;
use crate::translate::{Decline, weight_spec};

/// The nodes that the daemon runs between looks for copies that ggml no longer needs: more than any
/// one graph has, and some dozens of tokens' worth.
const NODES_BETWEEN_SWEEPS: usize = 1 << 15;
/// A second copy of a smaller tensor is not worth a search for its file.
const LEAST_FOLLOWED_BYTES: usize = 32 << 10;

/// Whether a tensor of no stated purpose may be held by the daemon alone. The plug-in keeps all
/// others, whether they have a file or not. Graphs read inputs, and write results, where they lie.
fn is_worth_following(tensor: &Tensor) -> bool {
    let owner = tensor.owner();
    owner.is_leaf()
        && !owner.is_graph_input()
        && owner.ne[1..] != [1; 3]
        && plugin().ggml.addresses(owner).len() >= LEAST_FOLLOWED_BYTES
}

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
    /// A matrix has been sent since [`Weights::sent_if_changed`] was last called.
    has_sent_more: bool,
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
        // Taking the origin drops a mapped file's pages, so it comes after their last use.
        let matrix = Matrix::sent(client, tensor, bytes);
        let origin = self.files.take(bytes);
        self.add(matrix, origin)
    }

    /// The same for a loader, such as whisper.cpp's, that does not say which tensors are matrices.
    /// A wrong guess costs a second copy of that tensor.
    pub fn load_unstated(
        &mut self,
        client: Option<&Client>,
        tensor: &Tensor,
        bytes: &[u8],
    ) -> bool {
        let Some(origin) = is_worth_following(tensor).then(|| self.files.take(bytes)).flatten()
        else {
            return false;
        };
        match weight_spec(tensor) {
            Ok(WeightSpec { ty, experts: 1, .. }) if ty != WeightType::F32 => {
                self.add(Matrix::sent(client, tensor, bytes), Some(origin))
            }
            // Tables of positions are f32, and kernels have more axes. The first graph will tell.
            _ => {
                self.entry(tensor).origin = Some(origin);
                false
            }
        }
    }

    /// Adds a matrix that is being loaded, and returns whether its bytes can stay away.
    fn add(&mut self, matrix: Matrix, origin: Option<Origin>) -> bool {
        let is_resident = origin.is_none();
        self.has_sent_more = true;
        self.matrices.insert(matrix.addresses.start, Matrix { origin, is_resident, ..matrix });
        !is_resident
    }

    pub fn has(&self, address: usize) -> bool {
        self.matrices.contains_key(&address)
    }

    /// Whether the bytes of the matrix that starts at this address have left this process.
    pub fn has_left(&self, address: usize) -> bool {
        self.matrices.get(&address).is_some_and(|matrix| !matrix.is_resident)
    }

    /// Brings a weight back for good, for graphs that read it where it lies.
    pub fn pin(&mut self, owner: &Tensor) -> Result<()> {
        let matrix = self.entry(owner);
        matrix.is_pinned = true;
        matrix.restore()
    }

    /// The names and shapes of the matrices that model loaders have set.
    pub fn loaded(&self) -> impl Iterator<Item = (String, WeightSpec)> {
        self.matrices.values().filter_map(|matrix| Some((matrix.name.clone(), matrix.loaded_as?)))
    }

    /// The matrices that the daemon has, unless none has been sent since the last call.
    pub fn sent_if_changed(&mut self) -> Option<impl Iterator<Item = &Matrix>> {
        let has_sent_more = std::mem::take(&mut self.has_sent_more);
        // A table in a host buffer is the twin of a matrix that counts already.
        has_sent_more
            .then(|| self.matrices.values().filter(|it| !it.packed.is_empty() && !it.is_on_host))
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
    /// bytes cannot be had at all. `must_save_memory` is whether the daemon's is to be the only copy,
    /// even of a matrix that has no file.
    pub fn packed(
        &mut self,
        client: &Client,
        tensor: &Tensor,
        spec: WeightSpec,
        must_save_memory: impl FnOnce() -> bool,
    ) -> Result<Result<WeightId, Decline>> {
        let (owner, address) = (tensor.owner(), tensor.address());
        if self.variables.contains(&owner.address()) {
            return Ok(Err(Decline::Unsupported("graphs write to its weight".to_owned())));
        }
        let matrix = self.entry(owner);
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
        let id = sent.map_err(Decline::Refused).map(|weight| {
            let id = weight.id();
            matrix.packed.push((address, weight));
            matrix.repacked = None;
            id
        });
        matrix.relies_on_daemon =
            matrix.origin.is_none() && is_worth_following(owner) && must_save_memory();
        matrix.discard();
        self.has_sent_more = true;
        Ok(id)
    }

    /// Puts the bytes of every matrix that overlaps these addresses in their place.
    pub fn restore(&mut self, addresses: Range<usize>) -> Result<()> {
        self.overlapping(addresses).try_for_each(Matrix::restore)
    }

    /// Puts back the matrices that only the daemon has.
    pub fn restore_from_daemon(&mut self) -> Result<()> {
        self.matrices.values_mut().filter(|it| it.relies_on_daemon).try_for_each(Matrix::restore)
    }

    /// Puts back the matrices of which a write to these addresses leaves something. One that cannot
    /// be had stays lost until all of it is written, since its copies are about to be stale.
    pub fn restore_around(&mut self, written: Range<usize>) -> Result<()> {
        let is_partly_kept = |matrix: &&mut Matrix| {
            matrix.addresses.start < written.start || written.end < matrix.addresses.end
        };
        let mut partly_kept = self.overlapping(written.clone()).filter(is_partly_kept);
        partly_kept.try_for_each(|matrix| matrix.restore().inspect_err(|_| matrix.lose()))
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
        // A forked child would lose the pages of a host buffer too.
        for matrix in self.matrices.values_mut().filter(|matrix| !matrix.is_on_host) {
            if !std::mem::take(&mut matrix.was_needed) && !matrix.packed.is_empty() {
                matrix.repacked = None;
                if matrix.is_resident {
                    matrix.discard();
                }
            }
        }
    }

    pub fn drop_handles(&mut self) {
        self.matrices.values_mut().for_each(|matrix| matrix.packed.clear());
    }

    fn entry(&mut self, owner: &Tensor) -> &mut Matrix {
        self.matrices.entry(owner.address()).or_insert_with(|| Matrix::resident(owner))
    }

    fn overlapping(&mut self, addresses: Range<usize>) -> impl Iterator<Item = &mut Matrix> {
        let earlier = self.matrices.range_mut(..addresses.end).rev().map(|(_, matrix)| matrix);
        earlier.take_while(move |matrix| matrix.addresses.end > addresses.start)
    }
}

//! The tensors in buffers of weights: what the daemon has of each, and how to send it again.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::ops::Range;

use anyhow::{Context, Result, bail};
use ork_client::{Client, Upload, Weight};
use ork_tensor::WeightSpec;

use crate::origin::{ModelFiles, Origin};
use crate::product::Part;

/// A weight's name and shape, which are all that is known of it before it has an address.
pub type Claim = (String, WeightSpec);

#[derive(Default)]
pub struct Weights {
    /// What model loaders were promised. Two threads may be loading one model, so none is removed.
    claims: HashSet<Claim>,
    /// The daemon's memory for those that have not been set.
    reservations: HashMap<Claim, Upload>,
    /// By address.
    tensors: HashMap<usize, Stored>,
    files: ModelFiles,
}

struct Stored {
    name: String,
    source: Source,
    /// Nearly always the whole tensor, but a graph may multiply by views of it.
    loaded: Vec<(Part, Weight)>,
}

enum Source {
    File(Origin),
    /// The program read the weight into memory that it has since reused.
    Unknown,
    /// ggml put the tensor here unasked, as it does with a LoRA adapter's. Those are small.
    Kept(Vec<u8>),
}

impl Weights {
    /// Has the daemon set memory aside. llama.cpp asks again for each trial load of a model.
    pub fn claim(&mut self, client: &Client, claim: &Claim) -> Result<()> {
        if !self.reservations.contains_key(claim) {
            self.reservations.insert(claim.clone(), client.reserve(claim.1)?);
            self.claims.insert(claim.clone());
        }
        Ok(())
    }

    /// Whether this is a promised weight that has not yet been set at `address`.
    pub fn is_awaited(&self, claim: &Claim, address: usize) -> bool {
        self.claims.contains(claim) && !self.tensors.contains_key(&address)
    }

    /// Sends a claimed weight to the daemon.
    pub fn load(
        &mut self,
        client: &Client,
        claim: &Claim,
        address: usize,
        bytes: &[u8],
    ) -> Result<()> {
        let (name, spec) = claim.clone();
        let upload = self.reservations.remove(claim).map_or_else(|| client.reserve(spec), Ok)?;
        let loaded = vec![(Part::whole(spec), upload.load(bytes)?)];
        let source = self.files.take(bytes).map_or(Source::Unknown, Source::File);
        self.tensors.insert(address, Stored { name, source, loaded });
        Ok(())
    }

    /// Writes into a tensor of `size` bytes that is kept here, and sent when a product needs it.
    pub fn keep(
        &mut self,
        name: String,
        address: usize,
        size: usize,
        offset: usize,
        bytes: &[u8],
    ) -> Result<()> {
        let mut kept = match self.tensors.remove(&address) {
            Some(Stored { source: Source::Kept(kept), .. }) => kept,
            Some(stored) if bytes.len() < size => stored.read()?.into_owned(),
            _ => Vec::new(),
        };
        kept.resize(size, 0);
        kept[offset..][..bytes.len()].copy_from_slice(bytes);
        self.tensors
            .insert(address, Stored { name, source: Source::Kept(kept), loaded: Vec::new() });
        Ok(())
    }

    /// Whether the tensor's bytes were left to the daemon.
    pub fn is_claimed(&self, address: usize) -> bool {
        self.tensors.get(&address).is_some_and(|stored| !matches!(stored.source, Source::Kept(_)))
    }

    /// All of a tensor's bytes.
    pub fn read(&self, address: usize) -> Result<Cow<'_, [u8]>> {
        self.tensors.get(&address).context(NEVER_SET)?.read()
    }

    /// Sends this part of a tensor, unless the daemon has it.
    pub fn send(&mut self, client: &Client, address: usize, part: Part) -> Result<()> {
        let stored = self.tensors.get_mut(&address).context(NEVER_SET)?;
        if stored.loaded.iter().all(|(loaded, _)| *loaded != part) {
            let bytes = stored.read()?;
            let weight = client.load(part.spec, &part.gather(&bytes))?;
            stored.loaded.push((part, weight));
        }
        Ok(())
    }

    /// The daemon's handle for a part that has been sent.
    pub fn get(&self, address: usize, part: Part) -> Option<&Weight> {
        let loaded = &self.tensors.get(&address)?.loaded;
        loaded.iter().find(|(loaded, _)| *loaded == part).map(|(_, weight)| weight)
    }

    /// Gives back the memory that was reserved for models that were only tried.
    pub fn end_loading(&mut self) {
        self.reservations.clear();
    }

    /// Drops the handles of a daemon that has gone.
    pub fn disconnect(&mut self) {
        self.reservations.clear();
        self.tensors.values_mut().for_each(|stored| stored.loaded.clear());
    }

    /// Drops the tensors of a buffer.
    pub fn forget(&mut self, addresses: Range<usize>) {
        self.tensors.retain(|address, _| !addresses.contains(address));
    }
}

const NEVER_SET: &str = "a weight was never set, or the daemon did not take it";

impl Stored {
    fn read(&self) -> Result<Cow<'_, [u8]>> {
        let bytes = match &self.source {
            Source::Kept(bytes) => return Ok(bytes.into()),
            Source::File(origin) => origin.read(),
            Source::Unknown => bail!(
                "cannot read {:?} again: its file is unknown, as the model was loaded without \
                 mmap or removed while it loaded; restart the program",
                self.name
            ),
        };
        Ok(bytes.with_context(|| format!("cannot read {:?} again", self.name))?.into())
    }
}

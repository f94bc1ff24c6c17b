//! The buffers that the daemon maps too.

use std::io::PipeReader;
use std::ops::Range;

use anyhow::Result;
use ork_client::graph::RegionId;
use ork_client::{Client, Region};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::buffers::Kind;
use crate::translate::SPARE_BYTES;

pub struct Regions {
    /// The first is the spare one, for copies of inputs. The rest are ggml's buffers.
    all: Vec<Shared>,
    /// A pipe for each forked child, which hangs up when the child ends or runs another program.
    children: Vec<PipeReader>,
}

pub struct Shared {
    pub kind: Kind,
    region: Region,
    /// What the present daemon said to it, once a graph has needed it.
    registration: Option<ork_client::Result<RegionId>>,
    /// A child has been forked since it got its memory.
    may_be_inherited: bool,
    /// It has been cleared, or a node has written to it, or a weight in it has been overwritten.
    is_variable: bool,
}

impl Shared {
    pub fn contains(&self, address: usize) -> bool {
        address.wrapping_sub(self.region.as_ptr().addr()) < self.region.size()
    }
}

impl Regions {
    pub fn new(client: &Client) -> Result<Self> {
        let mut regions = Self { all: Vec::new(), children: Vec::new() };
        regions.add(Kind::Device, Region::deferred(client, SPARE_BYTES)?);
        Ok(regions)
    }

    /// The first byte of the spare region.
    pub fn spare(&self) -> *mut u8 {
        self.all[0].region.as_ptr()
    }

    /// llama.cpp asks for a whole context's cache and the largest graph's results, and touches
    /// little of either. So these regions are sparse.
    pub fn allocate(&mut self, client: &Client, kind: Kind, bytes: usize) -> Result<*mut u8> {
        let mut region = Region::deferred(client, bytes)?;
        // Programs write to this kind only through the plug-in.
        if kind == Kind::Device {
            region.track_changes();
        }
        Ok(self.add(kind, region))
    }

    fn add(&mut self, kind: Kind, region: Region) -> *mut u8 {
        let start = region.as_ptr();
        let (registration, may_be_inherited, is_variable) = Default::default();
        self.all.push(Shared { kind, region, registration, may_be_inherited, is_variable });
        start
    }

    pub fn free(&mut self, address: usize) {
        self.all.retain(|shared| !shared.contains(address));
    }

    /// Fills the region at this address with zeros, if there is one.
    pub fn clear(&mut self, address: usize) -> bool {
        self.at(address).is_some_and(|shared| shared.region.clear().is_ok())
    }

    /// Has the next graph tell the daemon that this process has written to these addresses.
    pub fn note_write(&mut self, addresses: Range<usize>) {
        if let Some(Shared { region, .. }) = self.at(addresses.start) {
            let offset = addresses.start - region.as_ptr().addr();
            region.note_change(offset..offset + addresses.len());
        }
    }

    /// Notes that the region at this address holds more than weights.
    pub fn mark_variable(&mut self, address: usize) {
        self.at(address).into_iter().for_each(|shared| shared.is_variable = true);
    }

    /// The size of the region at this address, if it seems to hold only weights.
    ///
    /// whisper.cpp says what a buffer is for only once it is full, and ggml's RPC server never does.
    /// But programs clear their caches, and nodes write to the buffers of results.
    pub fn weights_bytes(&self, address: usize) -> Option<usize> {
        let shared = self.all.iter().find(|shared| shared.contains(address))?;
        (shared.kind == Kind::Device && !shared.is_variable).then(|| shared.region.size())
    }

    /// The region that an address lies in, if any, and its offset there.
    pub fn locate(
        &mut self,
        client: &Client,
        address: usize,
    ) -> Option<ork_client::Result<(RegionId, usize)>> {
        let Shared { region, registration, .. } = self.at(address)?;
        let id = registration.get_or_insert_with(|| region.move_to(client).map(|()| region.id()));
        Some(id.clone().map(|id| (id, address - region.as_ptr().addr())))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Region> {
        self.all.iter().map(|shared| &shared.region)
    }

    /// Has the next graph ask again for the regions that the daemon refused.
    pub fn forget_refusals(&mut self) {
        for shared in &mut self.all {
            shared.registration.take_if(|registration| registration.is_err());
        }
    }

    pub fn drop_handles(&mut self) {
        self.all.iter_mut().for_each(|shared| shared.registration = None);
    }

    pub fn note_child(&mut self, pipe: Option<PipeReader>) {
        self.forget_ended_children();
        self.children.extend(pipe);
        self.all.iter_mut().for_each(|shared| shared.may_be_inherited = true);
    }

    /// Moves the chosen regions out of reach of forked children. Returns whether any has moved.
    ///
    /// A child copies a region only when it first uses it, and until then sees its parent's writes.
    /// It should see the KV cache as it was at the fork, so the parent leaves that memory to it.
    pub fn leave_children(&mut self, is_chosen: impl Fn(&Shared) -> bool) -> bool {
        if !self.all.iter().any(|shared| shared.may_be_inherited && is_chosen(shared)) {
            return false;
        }
        self.forget_ended_children();
        let mut has_moved = false;
        for shared in
            self.all.iter_mut().filter(|shared| shared.may_be_inherited && is_chosen(shared))
        {
            shared.may_be_inherited = false;
            // Without memory for a copy, the parent carries on where it is.
            if !self.children.is_empty() && shared.region.detach().is_ok() {
                (shared.registration, has_moved) = (None, true);
            }
        }
        has_moved
    }

    fn forget_ended_children(&mut self) {
        self.children.retain(|pipe| {
            poll(&mut [PollFd::new(pipe, PollFlags::IN)], Some(&Timespec::default())) != Ok(1)
        });
    }

    fn at(&mut self, address: usize) -> Option<&mut Shared> {
        self.all.iter_mut().find(|shared| shared.contains(address))
    }
}

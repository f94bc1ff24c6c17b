//! Zeroed, aligned memory whose allocation can fail.

use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};
use memmap2::{Advice, MmapMut};
use ork_driver_api::Fault;

/// From this size on, memory is mapped, so that dropping it gives it back to the system.
const MAPPED: usize = 64 << 10;
const HUGE_PAGE: usize = 2 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct CacheLine([u8; 64]);

/// Bytes that start on a cache line.
pub enum Memory {
    Heap(Box<[CacheLine]>),
    Mapped(MmapMut),
}

impl Memory {
    /// At least `len` zeros.
    pub fn zeroed(len: usize) -> Result<Self, Fault> {
        let refused = || Fault::Memory(format!("the system refused {len} bytes"));
        if len < MAPPED {
            let lines = bytemuck::try_zeroed_slice_box(len.div_ceil(size_of::<CacheLine>()));
            return lines.map(Self::Heap).map_err(|()| refused());
        }
        let map = MmapMut::map_anon(len).map_err(|_| refused())?;
        if len >= HUGE_PAGE {
            // Only a hint, and kernels without huge pages refuse it.
            let _ = map.advise(Advice::HugePage);
        }
        Ok(Self::Mapped(map))
    }
}

impl Default for Memory {
    fn default() -> Self {
        Self::Heap(Box::default())
    }
}

impl Deref for Memory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Heap(lines) => bytemuck::cast_slice(lines),
            Self::Mapped(map) => map,
        }
    }
}

impl DerefMut for Memory {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(lines) => bytemuck::cast_slice_mut(lines),
            Self::Mapped(map) => map,
        }
    }
}

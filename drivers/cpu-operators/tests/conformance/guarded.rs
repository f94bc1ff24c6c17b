//! Memory that ends where a page without access begins, so that reading past it is a fault.

use std::ops::Range;

use memmap2::MmapMut;
use ork_driver_api::Tensor;
use ork_graph::View;

/// The largest page that Linux uses on either architecture.
const PAGE: usize = 1 << 16;

pub struct Guarded {
    mapping: MmapMut,
    place: Range<usize>,
    /// The address that the first byte of the whole region would have.
    origin: *mut u8,
}

impl Guarded {
    /// A copy of part of a region.
    pub fn new(region: &[u8], part: Range<usize>) -> Self {
        let end = part.len().next_multiple_of(PAGE);
        let (mut mapping, place) = (MmapMut::map_anon(end + PAGE).unwrap(), end - part.len()..end);
        mapping[place.clone()].copy_from_slice(&region[part.clone()]);
        // SAFETY: the page is the mapping's last, and nothing uses it.
        let status = unsafe { libc::mprotect(mapping.as_mut_ptr().add(end).cast(), PAGE, 0) };
        assert_eq!(status, 0);
        let origin = mapping.as_mut_ptr().wrapping_add(place.start).wrapping_sub(part.start);
        Self { mapping, place, origin }
    }

    pub fn tensor(&self, view: &View) -> Tensor<'_> {
        Tensor::new(self.origin.wrapping_add(view.offset), view.layout)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.mapping[self.place.clone()]
    }
}

//! Buffers, and the address windows through which the NPU reaches them.

mod buffer;
mod window;

pub(crate) use buffer::{Buffer, Caching, memfd};
pub(crate) use window::{Placement, WINDOW, Window};

pub(crate) const PAGE: usize = 4096;

/// A range of NPU addresses.
pub(crate) type Span = std::ops::Range<usize>;

/// The addresses that lie in both spans, if there are any.
pub(crate) fn overlap(a: &Span, b: &Span) -> Option<Span> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|shared| !shared.is_empty())
}

//! Operands that stay in a client's dma-buf.

use std::sync::Arc;

use ork_driver_api::DmaBufRange;

use super::launch::ClientRows;
use crate::kernel::Buffer;

/// An operand in an imported dma-buf.
#[derive(Clone)]
pub struct Imported<'a> {
    pub buffer: Arc<Buffer>,
    pub range: DmaBufRange<'a>,
    pub stride: usize,
}

/// Which operands of a product stay where they are.
#[derive(Clone, Default)]
pub struct InPlace<'a> {
    pub x: Option<Imported<'a>>,
    pub y: Option<Imported<'a>>,
}

impl Imported<'_> {
    /// Its rows from `first` on.
    pub fn rows(&self, first: usize) -> ClientRows {
        let offset = self.range.offset + first * self.stride;
        ClientRows { buffer: self.buffer.clone(), offset, stride: self.stride }
    }
}

//! Operands that the NPU reads or writes in a client's dma-buf, with no copy.

use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use ork_driver_api::{DmaBufRange, Kernel, Layout, Op};
use ork_tensor::ElementType;
use parking_lot::Mutex;

use super::Stop;
use super::member::Member;
use crate::kernel::{Buffer, Device, dma_buf};
use crate::plan::{Arithmetic, Modes};

/// Operands start on a cache line, so that a sync of Y cannot disturb its neighbours.
const ALIGNMENT: usize = 64;
/// Imports take from an address space that weights and other programs need too.
const MOST_IMPORTED_BYTES: usize = 256 << 20;

/// The dma-bufs that have been mapped for the NPU, or have failed to be.
#[derive(Default)]
pub struct Imports(Mutex<HashMap<u64, Result<Arc<Buffer>, String>>>);

/// An operand in an imported dma-buf.
pub struct Imported<'a> {
    pub buffer: Arc<Buffer>,
    range: DmaBufRange<'a>,
    stride: usize,
}

/// Which operands of a product stay where they are.
#[derive(Default)]
pub struct InPlace<'a> {
    pub x: Option<Imported<'a>>,
    pub y: Option<Imported<'a>>,
}

impl Imports {
    pub fn forget(&self, id: u64) {
        self.0.lock().remove(&id);
    }

    /// Why some live dma-buf is copied and not imported, if one is.
    pub fn refusal(&self) -> Option<String> {
        self.0.lock().values().find_map(|import| import.as_ref().err().cloned())
    }

    fn get<'a>(
        &self,
        device: &dyn Device,
        range: DmaBufRange<'a>,
        layout: Layout,
    ) -> Option<Imported<'a>> {
        let is_dense = layout.stride == layout.columns * layout.element.bytes();
        if !(is_dense || layout.rows == 1) || !range.offset.is_multiple_of(ALIGNMENT) {
            return None;
        }
        let known = self.0.lock().get(&range.id).cloned();
        let import = known.unwrap_or_else(|| {
            let held: usize = self.0.lock().values().flatten().map(|buffer| buffer.len()).sum();
            // Not under the lock: an import can block, and `status` must not.
            let import = if held + range.len > MOST_IMPORTED_BYTES {
                Err(format!("imports are limited to {} MiB", MOST_IMPORTED_BYTES >> 20))
            } else {
                device
                    .import(range.fd.as_raw_fd(), range.len)
                    .map(Arc::new)
                    .map_err(|why| why.to_string())
            };
            self.0.lock().insert(range.id, import.clone());
            import
        });
        Some(Imported { buffer: import.ok()?, range, stride: layout.stride })
    }
}

impl Imported<'_> {
    /// Where a row starts in the buffer.
    pub fn offset(&self, row: usize) -> usize {
        self.range.offset + row * self.stride
    }

    pub fn flush(&self, kernel: &dyn Kernel) -> Result<(), Stop> {
        dma_buf::flush_dma_buf(kernel, self.range.fd).map_err(unsynced)
    }

    pub fn invalidate(&self, kernel: &dyn Kernel) -> Result<(), Stop> {
        dma_buf::invalidate_dma_buf(kernel, self.range.fd).map_err(unsynced)
    }
}

/// A client's dma-buf that will not sync is no reason to blame the NPU, so this leads to a rerun.
fn unsynced(error: std::io::Error) -> Stop {
    Stop::Wrong(format!("its dma-buf cannot be synced: {error}"))
}

impl<'a> InPlace<'a> {
    /// Whether a product is of a kind whose operands could stay in place: a plain one of one slice,
    /// in the NPU's own types, with some operand in a dma-buf.
    pub fn suits(member: &Member, modes: &Modes) -> bool {
        let Member { task, depth, resident, x, .. } = member;
        let is_native = match depth.arithmetic {
            Arithmetic::Exact => true,
            Arithmetic::Rotated => false,
            Arithmetic::Half => x.layout().element == ElementType::F16,
        };
        is_native
            && modes.of(depth.format()).in_place
            && matches!(task.op, Op::Matmul { .. })
            && resident.is_some()
            && depth.slices.len() == 1
            && x.dma_buf().or(task.y.dma_buf()).is_some()
    }

    /// Imports what it can of a product that [suits](InPlace::suits).
    pub fn new(member: &Member<'a>, imports: &Imports, device: &dyn Device) -> Self {
        let Member { task, depth, resident, x, .. } = member;
        let x_range = x.dma_buf().filter(|_| depth.padded() == depth.k);
        let x = x_range.and_then(|range| imports.get(device, range, x.layout()));

        // The NPU's results are Y itself only if they fill whole rows and need no scaling.
        let is_y = resident.is_some_and(|weight| match &weight.experts[0][..] {
            [panel] if panel.columns.len() == task.shape.weight.n => {
                depth.arithmetic == Arithmetic::Exact
                    || x.is_some() && panel.scales.iter().all(|&scale| scale == 1.0)
            }
            _ => false,
        });
        let y_range = task.y.dma_buf().filter(|_| is_y);
        Self { x, y: y_range.and_then(|range| imports.get(device, range, task.y.layout())) }
    }
}

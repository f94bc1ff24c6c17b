//! Operands that the NPU reads or writes in a client's dma-buf, with no copy.
//!
//! A cache sync of a dma-buf covers all of it, at about 80 µs for each megabyte. So a call syncs each
//! at most once before its jobs and once after, and only if its operands fill most of it.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use ork_driver_api::{DmaBufRange, Layout};
use ork_linux::dma_buf;
use ork_tensor::ElementType;
use parking_lot::Mutex;

use super::Engine;
use super::imported::{Imported, InPlace};
use super::planned::PlannedTask;
use crate::kernel::{Buffer, Device};
use crate::plan::{Arithmetic, Modes};

/// Operands start on a cache line, so that a sync of Y cannot disturb its neighbours.
const ALIGNMENT: usize = 64;
/// Imports take from an address space that weights and other programs need too.
const MOST_IMPORTED_BYTES: usize = 256 << 20;

/// What became of each dma-buf that a call could have used in place.
#[derive(Default)]
pub struct Imports(Mutex<HashMap<u64, Import>>);

#[derive(Clone)]
enum Import {
    Mapped(Arc<Buffer>),
    /// It is not tried again.
    Failed(String),
    /// The last call's operands were too small a part of it.
    Declined(String),
}

/// An operand whose type and layout would let it stay in its dma-buf.
type Candidate<'a> = Option<(DmaBufRange<'a>, Layout)>;

impl Import {
    fn refusal(&self) -> Option<String> {
        match self {
            Self::Mapped(_) => None,
            Self::Failed(why) | Self::Declined(why) => Some(why.clone()),
        }
    }
}

impl Imports {
    /// Lets go of a dma-buf. Returns why it was copied and not imported, if it was.
    pub fn forget(&self, id: u64) -> Option<String> {
        let import = self.0.lock().remove(&id);
        import?.refusal()
    }

    /// Why some live dma-buf is copied and not imported, if one is.
    pub fn refusal(&self) -> Option<String> {
        self.0.lock().values().find_map(Import::refusal)
    }

    /// Imports a dma-buf if the `used` bytes are most of it. Otherwise it gives up any earlier
    /// import, since syncs cost nothing while no device has the buffer mapped.
    fn update(&self, device: &dyn Device, range: DmaBufRange, used: usize) -> Option<Arc<Buffer>> {
        let known = self.0.lock().get(&range.id).cloned();
        // Not under the lock: an import or a release can block, and `status` must not.
        let import = match known.clone() {
            None if used == 0 => return None,
            Some(failed @ Import::Failed(_)) => failed,
            _ if used <= range.len / 2 => Import::Declined(format!(
                "operands that could stay in place fill only {used} of its {} bytes, and each sync covers them all",
                range.len
            )),
            Some(mapped @ Import::Mapped(_)) => mapped,
            _ => self.import(device, range),
        };
        self.0.lock().insert(range.id, import.clone());
        if let Import::Mapped(buffer) = import { Some(buffer) } else { None }
    }

    fn import(&self, device: &dyn Device, range: DmaBufRange) -> Import {
        let len =
            |import: &Import| if let Import::Mapped(buffer) = import { buffer.len() } else { 0 };
        if self.0.lock().values().map(len).sum::<usize>() + range.len > MOST_IMPORTED_BYTES {
            return Import::Declined(format!(
                "imports are limited to {} MiB",
                MOST_IMPORTED_BYTES >> 20
            ));
        }
        match device.import(range.fd.as_raw_fd(), range.len) {
            Ok(buffer) => Import::Mapped(Arc::new(buffer)),
            Err(why) => Import::Failed(why.to_string()),
        }
    }
}

/// Decides which of a call's operands stay in place, and flushes each of their dma-bufs once.
pub fn arrange(engine: &Engine, planned_tasks: &mut [PlannedTask], modes: &Modes) {
    // Each dma-buf's candidates by their offsets, so that an X that tasks share counts once.
    let mut dma_bufs: BTreeMap<u64, (DmaBufRange, BTreeMap<usize, usize>)> = BTreeMap::new();
    for planned in &*planned_tasks {
        let ranges = [planned.x.dma_buf(), planned.task.y.dma_buf()];
        for (range, candidate) in ranges.into_iter().zip(candidates(planned, modes)) {
            let Some(range) = range else { continue };
            let (_, spans) = dma_bufs.entry(range.id).or_insert((range, BTreeMap::new()));
            spans.extend(candidate.map(|(_, layout)| (range.offset, layout.span())));
        }
    }
    let ready = dma_bufs.into_iter().filter_map(|(id, (range, spans))| {
        let buffer = engine.imports.update(&*engine.device, range, spans.values().sum())?;
        // A client's dma-buf that will not sync is no reason to blame the NPU.
        dma_buf::sync(&*engine.kernel, range.fd, dma_buf::Sync::AfterWriting)
            .ok()
            .map(|()| (id, buffer))
    });
    let ready: BTreeMap<u64, Arc<Buffer>> = ready.collect();
    if ready.is_empty() {
        return;
    }
    for planned in planned_tasks {
        let [x, y] = candidates(planned, modes).map(|candidate| {
            let (range, Layout { stride, .. }) = candidate?;
            Some(Imported { buffer: ready.get(&range.id)?.clone(), range, stride })
        });
        // A converted row of floats has a scale, which its results would still need.
        let y = y.filter(|_| x.is_some() || planned.depth.arithmetic == Arithmetic::Exact);
        planned.in_place = InPlace { x, y };
    }
}

/// X and Y, if the product is a plain one of one slice in the NPU's own types.
fn candidates<'a>(planned: &PlannedTask<'a>, modes: &Modes) -> [Candidate<'a>; 2] {
    let PlannedTask { task, depth, resident, x, routes, .. } = planned;
    let is_native = match depth.arithmetic {
        Arithmetic::Exact => true,
        Arithmetic::Rotated => false,
        Arithmetic::Half => x.layout().element == ElementType::F16,
    };
    let modes = modes.of(depth.format());
    let suits = is_native && modes.in_place && routes.is_none() && depth.slices.len() == 1;
    let Some(weight) = resident.filter(|_| suits) else { return [None; 2] };
    let candidate = |range: Option<DmaBufRange<'a>>, layout: Layout| {
        let is_dense = layout.rows == 1 || layout.stride == layout.columns * layout.element.bytes();
        Some((range.filter(|range| is_dense && range.offset.is_multiple_of(ALIGNMENT))?, layout))
    };
    let x = candidate(x.dma_buf(), x.layout()).filter(|_| depth.padded() == depth.k);

    // The NPU's results are Y itself only if each task fills whole rows and none needs scaling.
    let n = task.shape.weight.n;
    let y = candidate(task.y.dma_buf(), task.y.layout()).filter(|_| match &weight.experts[0][..] {
        [panel] if panel.columns.len() == n && n <= depth.task_columns(modes) => {
            depth.arithmetic == Arithmetic::Exact
                || x.is_some() && panel.scales.iter().all(|&scale| scale == 1.0)
        }
        _ => false,
    });
    [x, y]
}

//! How a weight is laid out on the NPU. One layout serves every M.

use std::ops::Range;

use ork_tensor::WeightSpec;

use super::{Arithmetic, Depth, Gate, Modes, Panel, Recipe};
use crate::KernelDriver;
use crate::program::MAX_COLUMNS;

/// The size of a panel that is converted for one call.
pub const PER_CALL_PANEL_BYTES: usize = 2 << 20;
/// The most of a resident copy that may be on the heap, outside the NPU's memory. Only weights of
/// millions of columns or of tiny matrices come near it.
pub const MOST_HEAP_BYTES: usize = 16 << 20;
/// A panel's own record, with room for the lists that hold it.
const PANEL_RECORD_BYTES: usize = 320;

const ARITHMETICS: [Arithmetic; 3] = [Arithmetic::Exact, Arithmetic::Rotated, Arithmetic::Half];

impl Recipe {
    pub fn new(arithmetic: Arithmetic, modes: &Modes) -> Self {
        let windows = match modes.driver {
            KernelDriver::Rknpu => 1,
            KernelDriver::Rocket => modes.of(arithmetic.format()).cores,
        };
        Self { arithmetic, driver: modes.driver, is_cube: modes.is_cube, gate: modes.gate, windows }
    }

    /// The number by which the daemon knows this layout.
    pub fn number(self) -> u32 {
        let windows = u8::try_from(self.windows).expect("there are few cores");
        let Gate { powers_of_two, extended } = self.gate;
        let flags = u8::from(powers_of_two) | u8::from(self.is_cube) << 1;
        u32::from_le_bytes([self.arithmetic as u8, windows, flags, extended])
    }

    pub fn from_number(number: u32, driver: KernelDriver) -> Self {
        let [arithmetic, windows, flags, extended] = number.to_le_bytes();
        Self {
            arithmetic: ARITHMETICS[usize::from(arithmetic)],
            driver,
            is_cube: flags & 2 != 0,
            gate: Gate { powers_of_two: flags & 1 != 0, extended },
            windows: windows.into(),
        }
    }

    /// A self-test can withdraw a mode while weights are still laid out for it.
    pub fn is_allowed(self, modes: &Modes) -> bool {
        modes.gate.covers(self.gate)
            && modes.is_cube == self.is_cube
            && self.windows <= Self::new(self.arithmetic, modes).windows
    }

    pub fn depth(self, k: usize) -> Depth {
        Depth::new(self, k)
    }

    /// The size of a resident panel. Mainline flushes whole buffers, so they are smaller there.
    pub fn panel_bytes(self) -> usize {
        match self.driver {
            KernelDriver::Rknpu => 16 << 20,
            KernelDriver::Rocket => 4 << 20,
        }
    }

    /// Cuts `n` columns, padded to whole kernel groups, into even panels of about `bytes` at most.
    /// Panels take the windows in turn.
    pub fn panels(self, depth: &Depth, n: usize, bytes: usize) -> Vec<Range<usize>> {
        let group = depth.format().group();
        let groups = n.div_ceil(group);
        let widest = (bytes / depth.row_bytes()).clamp(group, MAX_COLUMNS) / group;
        let fewest = groups.div_ceil(widest);
        // A core is not worth waking for less than two groups.
        let count = fewest.next_multiple_of(self.windows).min(groups / 2).max(fewest);
        even_parts(groups, count).map(|part| part.start * group..part.end * group).collect()
    }

    /// What the planner would know of an expert's panels, if they were made.
    pub fn outline(self, expert: usize, panels: &[Range<usize>]) -> Vec<Panel> {
        let panel = |(index, columns): (usize, &Range<usize>)| Panel {
            columns: columns.len(),
            window: (expert + index) % self.windows,
            buffer: 0,
        };
        panels.iter().enumerate().map(panel).collect()
    }
}

/// What a copy keeps on the heap when each matrix has `panels` panels: a scale for each column, and a
/// record and a checksum for each panel.
pub fn heap_bytes(weight: WeightSpec, depth: &Depth, panels: usize) -> usize {
    let scales = 4 * weight.n.next_multiple_of(depth.format().group());
    weight.experts * (scales + panels * (PANEL_RECORD_BYTES + 4 * depth.padded()))
}

/// `0..total` in `count` runs whose lengths differ by at most one.
pub(super) fn even_parts(total: usize, count: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).map(move |part| part * total / count..(part + 1) * total / count)
}

//! How a weight is laid out on the NPU. One layout serves every M.

use std::ops::Range;

use super::{Arithmetic, Depth, Gate, Modes};
use crate::KernelDriver;
use crate::program::MAX_COLUMNS;

/// The size of a panel that is converted for one call.
pub const PER_CALL_PANEL_BYTES: usize = 2 << 20;

const ARITHMETICS: [Arithmetic; 3] = [Arithmetic::Exact, Arithmetic::Rotated, Arithmetic::Half];

/// Everything beside a weight's shape that its layout depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipe {
    pub arithmetic: Arithmetic,
    pub driver: KernelDriver,
    gate: Gate,
    /// How many windows share the columns.
    pub windows: usize,
}

impl Recipe {
    pub fn new(arithmetic: Arithmetic, modes: &Modes) -> Self {
        let windows = match modes.driver {
            KernelDriver::Rknpu => 1,
            KernelDriver::Rocket => modes.of(arithmetic.format()).cores,
        };
        Self { arithmetic, driver: modes.driver, gate: modes.gate, windows }
    }

    /// The number by which the daemon knows this layout.
    pub fn number(self) -> u32 {
        let windows = u8::try_from(self.windows).expect("there are few cores");
        let Gate { powers_of_two, extended } = self.gate;
        u32::from_le_bytes([self.arithmetic as u8, windows, powers_of_two.into(), extended])
    }

    pub fn from_number(number: u32, driver: KernelDriver) -> Self {
        let [arithmetic, windows, powers_of_two, extended] = number.to_le_bytes();
        Self {
            arithmetic: ARITHMETICS[usize::from(arithmetic)],
            driver,
            gate: Gate { powers_of_two: powers_of_two == 1, extended },
            windows: windows.into(),
        }
    }

    /// A self-test can withdraw a mode while weights are still laid out for it.
    pub fn is_allowed(self, modes: &Modes) -> bool {
        modes.gate.covers(self.gate) && self.windows <= Self::new(self.arithmetic, modes).windows
    }

    pub fn depth(self, k: usize) -> Depth {
        Depth::new(self.arithmetic, self.driver, self.gate, k)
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
}

/// `0..total` in `count` runs whose lengths differ by at most one.
pub(super) fn even_parts(total: usize, count: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).map(move |part| part * total / count..(part + 1) * total / count)
}

//! The full-K gate, the slices that K is cut into, and the rows that one task may have.

use std::ops::Range;

use super::{Arithmetic, CORES, FormatModes, Model, Modes};
use crate::KernelDriver;
use crate::host::Rotation;
use crate::program::{Dialect, Format, K_STEP, Matmul};

/// The int8 depths beside powers of two that the M-scheduler has run at on a board.
pub const EXTENDED_K: [usize; 4] = [1536, 2560, 3072, 3584];
/// A slice of any depth up to this is safe.
const SAFE_SLICE: usize = 1024;
/// The most rows in any task known to have run on the mainline kernel.
const CUBE_ROWS: usize = 256;
/// The NPU slows down once plain rows of results pass 4 KiB, to half its speed at 32 KiB.
const ROW_MAJOR_COLUMNS: usize = 1024;
/// An fp16 task of 8192 columns can break the next int8 job. This many are reported to be safe.
const CUBE_COLUMNS: usize = 4096;
/// The most columns in the tasks of the one generator that never streams weights.
const NARROW_COLUMNS: usize = 256;
/// How much of X is converted and kept at once.
const PASS_BYTES: usize = 16 << 20;

/// Which K may be one task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gate {
    pub powers_of_two: bool,
    /// A bit for each of [`EXTENDED_K`].
    pub extended: u8,
}

impl Gate {
    pub const CLOSED: Self = Self { powers_of_two: false, extended: 0 };

    fn admits(self, format: Format, k: usize) -> bool {
        let deepest = if format == Format::Int8 { 4096 } else { SAFE_SLICE };
        let extended = EXTENDED_K.iter().position(|&known| known == k);
        let is_extended = extended.is_some_and(|bit| self.extended >> bit & 1 == 1);
        k <= deepest && (is_extended || self.powers_of_two && k.is_power_of_two())
    }

    /// Whether it admits every K that `other` does.
    pub fn covers(self, other: Self) -> bool {
        self.powers_of_two >= other.powers_of_two && other.extended & !self.extended == 0
    }
}

/// Everything beside a weight's shape that its layout depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipe {
    pub arithmetic: Arithmetic,
    pub driver: KernelDriver,
    pub(super) is_cube: bool,
    pub(super) gate: Gate,
    /// How many windows share the columns.
    pub windows: usize,
}

/// How a weight, and so every row of X against it, is cut along K.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Depth {
    pub arithmetic: Arithmetic,
    pub driver: KernelDriver,
    /// Whether X and the results are cubes of atoms, and not plain rows.
    pub is_cube: bool,
    /// K before any padding.
    pub k: usize,
    /// The clause under which the gate refused K, if it did.
    pub refusal: Option<&'static str>,
    /// End to end from zero. The last may reach into padding.
    pub slices: Vec<Range<usize>>,
}

impl Depth {
    pub const WIDEST_PART: usize = SAFE_SLICE;

    pub fn new(Recipe { arithmetic, driver, is_cube, gate, .. }: Recipe, k: usize) -> Self {
        let format = arithmetic.format();
        let needed = if arithmetic == Arithmetic::Rotated { Rotation::new(k).depth() } else { k };
        let refusal = match needed {
            _ if gate.admits(format, needed) => None,
            _ if !gate.powers_of_two => Some("full-k-off"),
            deep if deep.is_power_of_two() => Some("k-over-full-k-limit"),
            _ => Some("k-not-a-power-of-two"),
        };
        let needed = needed.next_multiple_of(K_STEP);
        let with = |slices| Self { arithmetic, driver, is_cube, k, refusal, slices };
        if refusal.is_none() {
            return with(end_to_end([needed]));
        }
        let admitted = |&width: &usize| width == SAFE_SLICE || gate.admits(format, width);
        let widths = [4096, 3584, 3072, 2560, 2048, 1536, SAFE_SLICE];
        let widths: Vec<usize> = widths.into_iter().filter(admitted).collect();
        (0..widths.len())
            .flat_map(|widest| cuts(needed, &widths[widest..]))
            .map(with)
            .min_by(|a, b| a.typical_cost().total_cmp(&b.typical_cost()))
            .expect("K can always be cut at 1024")
    }

    /// Some fp16 parts of one `width`, in as few slices as are safe without cutting a part.
    pub fn of_parts(&Modes { driver, is_cube, .. }: &Modes, parts: usize, width: usize) -> Self {
        assert!(width <= Self::WIDEST_PART && width.is_multiple_of(K_STEP));
        let k = parts * width;
        let slices = end_to_end(if k <= SAFE_SLICE { vec![k] } else { vec![width; parts] });
        Self { arithmetic: Arithmetic::Half, driver, is_cube, k, refusal: None, slices }
    }

    /// One prompt and some decoding, under fixed costs so that a layout never changes.
    fn typical_cost(&self) -> f64 {
        let (model, columns) = (Model::published(self.driver, 1e9), 1024);
        let product = |rows| {
            self.device_time(&model, rows, columns, CORES)
                + model.collect(rows * columns * CORES, self.slices.len())
        };
        product(512) + 32.0 * product(1)
    }

    /// One core's time for `rows` rows against `columns` columns, while `cores` work.
    pub fn device_time(&self, model: &Model, rows: usize, columns: usize, cores: usize) -> f64 {
        let slice = |slice: &Range<usize>| {
            let bytes = slice.len() * columns * self.format().bytes();
            model.pass(rows, self.tile_rows(slice.len()), bytes, cores)
        };
        self.slices.iter().map(slice).sum()
    }

    pub fn format(&self) -> Format {
        self.arithmetic.format()
    }

    /// K with all its padding.
    pub fn padded(&self) -> usize {
        self.slices.last().map_or(0, |slice| slice.end)
    }

    pub fn row_bytes(&self) -> usize {
        self.padded() * self.format().bytes()
    }

    /// How many rows of X are converted and kept at once.
    pub fn rows_per_pass(&self) -> usize {
        1 << (PASS_BYTES / self.row_bytes()).clamp(4, 8192).ilog2()
    }

    /// Whether each core has a window of its own, and so runs only the tasks in that window.
    pub fn has_window_for_each_core(&self) -> bool {
        self.driver == KernelDriver::Rocket
    }

    /// The rows that the NPU computes for `rows` real ones.
    pub fn padded_rows(&self, rows: usize) -> usize {
        if self.is_cube { rows.next_multiple_of(4) } else { rows }
    }

    /// The dialect for a slice of depth `k` in a product of `rows` rows.
    pub fn dialect(&self, k: usize, rows: usize) -> Dialect {
        if self.is_cube {
            Dialect::CubeRdma
        } else {
            Dialect::RowMajor { scheduled: rows > 1 && has_scheduler(self.format(), k) }
        }
    }

    /// The most rows in a task of depth `k`.
    pub fn tile_rows(&self, k: usize) -> usize {
        let dialect = self.dialect(k, usize::MAX);
        let rows = self.format().most_rows(dialect, k);
        if self.is_cube { rows.min(CUBE_ROWS) } else { rows }
    }

    /// The most columns in a task, a multiple of the kernel group.
    pub fn task_columns(&self, modes: FormatModes) -> usize {
        if modes.wide {
            return if self.is_cube { CUBE_COLUMNS } else { ROW_MAJOR_COLUMNS };
        }
        let resident = |k| {
            let (dialect, m) = (self.dialect(k, usize::MAX), self.tile_rows(k));
            Matmul { format: self.format(), dialect, m, k, n: NARROW_COLUMNS }.resident_columns()
        };
        self.slices.iter().map(Range::len).map(resident).fold(NARROW_COLUMNS, usize::min)
    }
}

/// The depths at which the M-scheduler has run on a board.
fn has_scheduler(format: Format, k: usize) -> bool {
    match format {
        Format::Int8 => k.is_multiple_of(512) && k <= 4096,
        Format::Fp16 => matches!(k, 256 | 512 | 1024),
    }
}

/// Ways to cut `k` greedily into falling `widths`. They differ in what becomes of the remainder:
/// it stays whole, gives up a slice that the M-scheduler can run, or is padded to one.
fn cuts(k: usize, widths: &[usize]) -> Vec<Vec<Range<usize>>> {
    let (mut whole, mut rest) = (Vec::new(), k);
    for &width in widths {
        whole.extend(std::iter::repeat_n(width, rest / width));
        rest %= width;
    }
    let mut tails = vec![vec![rest]];
    if rest > 0 {
        let padded = rest.next_power_of_two();
        tails.push(vec![padded / 2, rest - padded / 2]);
        // Padding is paid for in memory too, which the cost model does not see.
        if 7 * (padded - rest) <= k {
            tails.push(vec![padded]);
        }
    }
    tails.retain(|tail| tail.iter().all(|width| width.is_multiple_of(K_STEP)));
    tails.into_iter().map(|tail| end_to_end(whole.iter().copied().chain(tail))).collect()
}

fn end_to_end(widths: impl IntoIterator<Item = usize>) -> Vec<Range<usize>> {
    let mut end = 0;
    let next = |width| {
        end += width;
        end - width..end
    };
    widths.into_iter().filter(|&width| width > 0).map(next).collect()
}

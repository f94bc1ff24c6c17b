//! Planning, which is pure: shapes and modes go in, and jobs and their costs come out.
//!
//! A weight is cut once, into [`Depth`] slices along K and panels along N. Each product is then cut
//! into jobs (one submit each), and each job into tasks (one program each) that are dealt to cores.

mod cost;
mod depth;
mod estimate;
mod jobs;
mod layout;
mod tasks;
#[cfg(test)]
mod tests;
mod work;

pub use cost::Model;
pub use depth::{Depth, EXTENDED_K, Gate, Recipe};
pub use estimate::Estimate;
pub use layout::{MOST_HEAP_BYTES, PER_CALL_PANEL_BYTES, heap_bytes};
use ork_driver_api::{Rounding, Shape};
use ork_tensor::{ElementType, Precision};
use ork_timeline::cycles;
pub use tasks::{InputBlock, Job, OutputBlock, PROGRAM_BYTES, Task, Tile};
pub use work::{Limits, Panel, ProductOutline, Work};

use crate::KernelDriver;
use crate::kernel::Start;
use crate::program::Format;

/// The most cores, and so the most windows.
pub const CORES: usize = 3;

/// How a product's numbers reach the NPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// i8 operands as they are.
    Exact,
    /// Both operands rotated, and rounded to int8 with one scale to a row.
    Rotated,
    /// Both operands in fp16, with one scale to a row.
    Half,
}

impl Arithmetic {
    pub fn of(shape: &Shape) -> Self {
        match (shape.input, shape.precision) {
            (ElementType::I8, _) => Self::Exact,
            (_, Precision::Auto) => Self::Rotated,
            _ => Self::Half,
        }
    }

    /// The steps of int8 depend on the rotated rows, so a run reports them as staging errors.
    pub fn rounding(self) -> Rounding {
        if self == Self::Half { Rounding::F16 } else { Rounding::F32 }
    }

    /// A Cortex-A76's cycles to convert one element.
    pub fn cycles(self) -> f64 {
        match self {
            Self::Exact => cycles::ARITHMETIC,
            Self::Rotated => cycles::ROTATE,
            Self::Half => cycles::TO_HALF,
        }
    }

    pub fn format(self) -> Format {
        if self == Self::Half { Format::Fp16 } else { Format::Int8 }
    }
}

/// What the self-test has shown to work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Modes {
    pub driver: KernelDriver,
    /// Whether X and the results are cubes of atoms, and not plain rows.
    pub is_cube: bool,
    pub start: Start,
    pub gate: Gate,
    pub int8: FormatModes,
    pub fp16: FormatModes,
    /// Whether attention's jobs work.
    pub attention: bool,
}

/// What works for one type of operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FormatModes {
    pub cores: usize,
    /// Whether a core may be given several tasks in one submit.
    pub chains: bool,
    /// Whether operands in a dma-buf may be used where they are.
    pub in_place: bool,
    /// Whether a task may have more weights than its banks hold, which then stream through them.
    pub wide: bool,
}

impl Modes {
    /// What every public project has run: one program at a time, on one core.
    pub fn cautious(driver: KernelDriver) -> Self {
        let least = FormatModes { cores: 1, chains: false, in_place: false, wide: false };
        let (is_cube, start) = (driver == KernelDriver::Rocket, Start::Together);
        Self {
            driver,
            is_cube,
            start,
            gate: Gate::CLOSED,
            int8: least,
            fp16: least,
            attention: false,
        }
    }

    pub fn of(&self, format: Format) -> FormatModes {
        match format {
            Format::Int8 => self.int8,
            Format::Fp16 => self.fp16,
        }
    }

    pub fn of_mut(&mut self, format: Format) -> &mut FormatModes {
        match format {
            Format::Int8 => &mut self.int8,
            Format::Fp16 => &mut self.fp16,
        }
    }
}

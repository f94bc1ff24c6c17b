//! What is to be cut into jobs.

use super::{Depth, FormatModes, Model};

/// Products that are cut alike along K.
pub struct Work<'a> {
    pub depth: &'a Depth,
    pub modes: FormatModes,
    pub model: &'a Model,
    pub products: &'a [ProductOutline],
    /// Whether each task must write whole rows of its panel, as when it writes straight to Y.
    pub whole_rows: bool,
    /// Whether this tests a mode, and so uses every core and the fewest jobs, whatever is quickest.
    pub is_probe: bool,
}

/// Some rows of X against some columns of one matrix.
#[derive(Clone, Debug)]
pub struct ProductOutline {
    pub rows: usize,
    /// The first product that has the same rows of X.
    pub input: usize,
    pub panels: Vec<Panel>,
}

/// Some columns of a matrix, at full depth, in one piece of memory.
#[derive(Clone, Copy, Debug)]
pub struct Panel {
    pub columns: usize,
    pub window: usize,
    /// Equal for panels in one buffer.
    pub buffer: usize,
}

/// What a job should stay within. A job of one panel and four rows may exceed them.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Bytes of X in a window.
    pub input: usize,
    /// Bytes of results in a window.
    pub output: usize,
    pub seconds: f64,
}

impl Limits {
    pub fn roomy(seconds: f64) -> Self {
        Self { input: 7 << 20, output: 32 << 20, seconds }
    }

    /// For when other programs have left little of the address space.
    pub const fn short_of_memory(seconds: f64) -> Self {
        Self { input: 1 << 20, output: 2 << 20, seconds }
    }
}

//! The blocked loop: some rows of X against one matrix, cut into jobs that share no output.
//!
//! Each output's sum is taken in the same order however the product is cut, so results do not
//! depend on the number of threads.

use std::mem::MaybeUninit;
use std::ops::Range;

use ork_driver_api::{Output, WeightSource};

use crate::PackedWeight;
use crate::activations::Activations;
use crate::kernels::{Filling, Kernels, MAX_TILE_ROWS, Method, Routine, SPAN, Stage, Tile};
use crate::layout::{GROUP, PANEL};
use crate::memory::CacheLine;
use crate::tactic::Form;

/// The weights that a job keeps in the L2 cache while its rows of X pass by.
const BLOCK_BYTES: usize = if cfg!(target_arch = "x86_64") { 384 << 10 } else { 192 << 10 };
/// The depth of such a block. A tile's rows of X stay in the L1 cache.
const BLOCK_DEPTH: usize = 2048;
/// With few rows a block is shallow and one tile wide, and stays in the L1 cache. Prefetches for the
/// next one are then under way while it is multiplied.
const FEW_ROWS: usize = 32;
/// The rows of a job: enough to make light of fetching and staging a block.
const JOB_ROWS: usize = 288;
/// Most jobs are whole multiples of this wide, which every kernel's tile divides.
const JOB_COLUMNS: usize = 64;
/// Every job rotates its weights anew, so such jobs are as tall as can be, and narrow if need be.
const LEAST_ROTATED_JOB_ROWS: usize = 128;
const MOST_ROTATED_JOB_ROWS: usize = 1024;
const ROTATED_JOB_COLUMNS: usize = 32;

/// Which rows of Y a product computes.
pub enum Rows {
    All(Range<usize>),
    /// Row `i` of Y comes from row `i / outputs_per_input` of X.
    Routed {
        rows: Vec<usize>,
        outputs_per_input: usize,
    },
}

impl Rows {
    pub fn len(&self) -> usize {
        match self {
            Self::All(rows) => rows.len(),
            Self::Routed { rows, .. } => rows.len(),
        }
    }

    /// The row of X and the row of Y.
    fn get(&self, i: usize) -> (usize, usize) {
        match self {
            Self::All(rows) => (rows.start + i, rows.start + i),
            Self::Routed { rows, outputs_per_input } => (rows[i] / outputs_per_input, rows[i]),
        }
    }
}

pub struct Multiplication<'a> {
    x: &'a Activations<'a>,
    panels: &'a [u8],
    panel_bytes: usize,
    y: &'a Output<'a>,
    rows: Rows,
    routine: Routine,
    /// The depth and the columns of a block.
    block: (usize, usize),
    /// Jobs down and across.
    grid: (usize, usize),
    first_job: usize,
}

/// Part `index` of `len` things, cut into `parts` that are as even as whole `unit`s allow.
fn part(len: usize, unit: usize, parts: usize, index: usize) -> Range<usize> {
    let edge = |index: usize| (len.div_ceil(unit) * index / parts * unit).min(len);
    edge(index)..edge(index + 1)
}

fn steps(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(step).map(move |start| start..(start + step).min(range.end))
}

impl<'a> Multiplication<'a> {
    /// A product of one job. `x` must have the form that was chosen for the weight's type.
    pub fn new(
        x: &'a Activations<'a>,
        (weight, expert): (&'a PackedWeight, usize),
        y: &'a Output<'a>,
        rows: Rows,
        kernels: &Kernels,
    ) -> Self {
        let (spec, panel_bytes) = (weight.spec(), weight.panel_bytes());
        assert!(x.k == spec.k && y.layout().columns == spec.n && y.layout().element.bytes() == 4);
        let method = x.form.method(spec.ty, rows.len());
        let routine = (kernels.routine)(method, spec.ty);
        let k = spec.k.next_multiple_of(GROUP);
        let streamed = routine.stage.is_none() && rows.len() * x.form.passes() <= routine.rows;
        let block = if streamed {
            (k, spec.n)
        } else if rows.len() <= FEW_ROWS && routine.rows > 1 {
            let is_direct = matches!(method, Method::Float | Method::Exact);
            (if is_direct { SPAN } else { 2 * SPAN }, routine.columns.max(PANEL))
        } else {
            let depth = k.div_ceil(k.div_ceil(BLOCK_DEPTH)).next_multiple_of(SPAN).min(k);
            let bytes_per_group = match routine.stage {
                Some(stage) => stage.bytes_per_group,
                None => (panel_bytes / PANEL).div_ceil(k / GROUP),
            };
            let unit = routine.columns.max(PANEL);
            (depth, (BLOCK_BYTES / (depth / GROUP * bytes_per_group) / unit).max(1) * unit)
        };
        let panels = weight.panels(expert);
        Self { x, panels, panel_bytes, y, rows, routine, block, grid: (1, 1), first_job: 0 }
    }

    fn rows(&self) -> usize {
        self.rows.len()
    }

    /// Cuts the product into about this many jobs, which are numbered from `first_job` on.
    pub fn cut(&mut self, jobs: usize, first_job: usize) {
        self.first_job = first_job;
        let (rows, most_across) =
            (self.rows(), self.y.layout().columns.div_ceil(self.job_columns()));
        let (least_down, most_down) = match self.x.form {
            Form::Rotated => (rows.div_ceil(MOST_ROTATED_JOB_ROWS), rows / LEAST_ROTATED_JOB_ROWS),
            _ => (rows.div_ceil(JOB_ROWS), rows.div_ceil(4 * self.routine.rows)),
        };
        let across = jobs.div_ceil(least_down).clamp(1, most_across);
        let down = if self.x.form == Form::Rotated { jobs / across } else { jobs.div_ceil(across) };
        self.grid = (down.min(most_down).max(least_down), across);
    }

    fn job_columns(&self) -> usize {
        if self.x.form == Form::Rotated {
            ROTATED_JOB_COLUMNS.max(self.routine.columns)
        } else {
            JOB_COLUMNS
        }
    }

    pub fn jobs(&self) -> Range<usize> {
        self.first_job..self.first_job + self.grid.0 * self.grid.1
    }

    /// Computes one job's part of Y.
    ///
    /// # Safety
    /// Nothing else uses that part meanwhile.
    pub unsafe fn run(&self, job: usize) {
        let ((down, across), job) = (self.grid, job - self.first_job);
        let rows = part(self.rows(), self.routine.rows, down, job % down);
        let columns = part(self.y.layout().columns, self.job_columns(), across, job / down);
        // SAFETY: the caller vouches for exclusive use.
        unsafe {
            match self.routine.stage {
                Some(stage) => self.run_with_stage(stage, rows, columns),
                None => self.run_blocks(rows, columns, std::ptr::null_mut()),
            }
        }
    }

    /// A function of its own, so that other products do not pay for probing this much stack.
    #[inline(never)]
    unsafe fn run_with_stage(&self, stage: Stage, rows: Range<usize>, columns: Range<usize>) {
        let mut staged = MaybeUninit::<[CacheLine; BLOCK_BYTES / size_of::<CacheLine>()]>::uninit();
        assert!(self.block.0 / GROUP * self.block.1 * stage.bytes_per_group <= BLOCK_BYTES);
        // SAFETY: as in `run`, and a block fits the stage.
        unsafe { self.run_blocks(rows, columns, staged.as_mut_ptr().cast()) }
    }

    unsafe fn run_blocks(&self, rows: Range<usize>, columns: Range<usize>, staged: *mut u8) {
        let layout = self.y.layout();
        for columns in steps(columns, self.block.1) {
            for depth in steps(0..self.x.k.next_multiple_of(GROUP), self.block.0) {
                let mut tile = Tile {
                    panels: self.panels[columns.start / PANEL * self.panel_bytes..].as_ptr(),
                    panel_bytes: self.panel_bytes,
                    staged,
                    columns: columns.len(),
                    depth,
                    rows: 0,
                    x: [self.x.row(self.rows.get(0).0, 0).as_ptr(); MAX_TILE_ROWS],
                    y: [std::ptr::null_mut(); MAX_TILE_ROWS],
                    accumulate: [false; MAX_TILE_ROWS],
                };
                if let Some(stage) = self.routine.stage {
                    let Tile { panels, panel_bytes, columns, .. } = tile;
                    let (depth, decoder) = (tile.depth.clone(), stage.decoder);
                    let block =
                        Filling { panels, panel_bytes, columns, depth, decoder, out: staged };
                    // SAFETY: the block is within the weight, and there is room to stage it.
                    unsafe { (stage.fill)(&block) };
                }
                for (x_row, y_row) in rows.clone().map(|i| self.rows.get(i)) {
                    assert!(y_row < layout.rows);
                    let y =
                        self.y.as_mut_ptr().wrapping_add(y_row * layout.stride + 4 * columns.start);
                    for pass in 0..self.x.form.passes() {
                        tile.x[tile.rows] = self.x.row(x_row, pass).as_ptr();
                        tile.y[tile.rows] = y;
                        tile.accumulate[tile.rows] = tile.depth.start > 0 || pass > 0;
                        tile.rows += 1;
                        if tile.rows == self.routine.rows {
                            // SAFETY: `new` checked that the shapes agree, and the rows were just
                            // checked. The caller vouches for exclusive use of Y.
                            unsafe { (self.routine.multiply)(&tile) };
                            tile.rows = 0;
                        }
                    }
                }
                if tile.rows > 0 {
                    // SAFETY: as above.
                    unsafe { (self.routine.multiply)(&tile) };
                }
            }
        }
    }
}

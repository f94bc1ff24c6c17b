//! Cutting products into jobs that are short, fit their buffers, and overlap the host's work.

use std::mem;
use std::ops::Range;

use super::tasks::{Job, Tile};
use super::{Arithmetic, CORES, Depth, FormatModes, Model};

/// Well under the 4095 that the hardware can count, since one panel's tasks are never split.
const TASKS_PER_JOB: usize = 1024;
/// With fewer rows than this, a job mostly waits for its weights.
const FEW_ROWS: usize = 128;

/// Products that are cut alike along K.
pub struct Work<'a> {
    pub depth: &'a Depth,
    pub modes: FormatModes,
    pub model: &'a Model,
    pub products: &'a [Product],
    /// Whether each task must write whole rows of its panel, as when it writes straight to Y.
    pub whole_rows: bool,
}

/// Some rows of X against some columns of one matrix.
#[derive(Clone, Debug)]
pub struct Product {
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
    pub const fn cramped(seconds: f64) -> Self {
        Self { input: 1 << 20, output: 2 << 20, seconds }
    }
}

/// What a job asks of one window.
#[derive(Clone, Copy, Default)]
struct Load {
    input: usize,
    output: usize,
    tasks: usize,
    seconds: f64,
}

impl Load {
    fn plus(self, more: Self) -> Self {
        Self {
            input: self.input + more.input,
            output: self.output + more.output,
            tasks: self.tasks + more.tasks,
            seconds: self.seconds + more.seconds,
        }
    }

    fn fits(&self, limits: &Limits) -> bool {
        self.input <= limits.input
            && self.output <= limits.output
            && self.tasks <= TASKS_PER_JOB
            && self.seconds <= limits.seconds
    }
}

impl Work<'_> {
    /// The jobs, in order.
    ///
    /// An integer product gets as few as the limits allow. A float product has more for the host
    /// to do, and is cut further wherever hiding that behind the NPU's work models faster.
    pub fn jobs(&self, limits: Limits) -> Vec<Job> {
        let mut best = self.cut(&limits, limits.seconds);
        let device: f64 = best.iter().map(|job| job.device_time).sum();
        for pieces in [2.0, 4.0, 8.0] {
            let seconds = 1.1 * device / pieces;
            let is_worth_a_try = (2.0 * self.model.submit..limits.seconds).contains(&seconds);
            if self.depth.arithmetic != Arithmetic::Exact && is_worth_a_try {
                let finer = self.cut(&limits, seconds);
                if Job::overlapped_time(&finer) < 0.97 * Job::overlapped_time(&best) {
                    best = finer;
                }
            }
        }
        best
    }

    /// Packs blocks of rows, a panel at a time, into jobs of about `seconds` each.
    fn cut(&self, limits: &Limits, seconds: f64) -> Vec<Job> {
        let wanted = Limits { seconds, ..*limits };
        let mut jobs = Vec::new();
        let (mut tiles, mut loads) = (Vec::<Tile>::new(), [Load::default(); CORES]);
        for (index, product) in self.products.iter().enumerate() {
            let height = self.block_height(product, limits, &wanted);
            for start in (0..product.rows).step_by(height) {
                let rows = start..product.rows.min(start + height);
                for (place, panel) in product.panels.iter().enumerate() {
                    let alone = self.load(rows.len(), panel);
                    let shares_input = self.has_input(&tiles, product, &rows, panel.window);
                    let more = if shares_input { Load { input: 0, ..alone } } else { alone };
                    let mut load = loads[panel.window].plus(more);
                    let is_full = loads[panel.window].tasks > 0 && !load.fits(&wanted);
                    if is_full || !self.may_join(&tiles, panel) {
                        jobs.push(self.job(mem::take(&mut tiles)));
                        (loads, load) = (Default::default(), alone);
                    }
                    loads[panel.window] = load;
                    match tiles.last_mut() {
                        Some(tile) if place > 0 => tile.panels.end += 1,
                        _ => tiles.push(Tile::new(index, rows.clone(), place)),
                    }
                }
            }
        }
        jobs.extend((!tiles.is_empty()).then(|| self.job(tiles)));
        jobs
    }

    /// As many rows as let a job have every panel. If those are too few to pay for streaming the
    /// weights, a job has more rows and only some of the panels.
    fn block_height(&self, product: &Product, limits: &Limits, wanted: &Limits) -> usize {
        let tile = self.depth.tile_rows(self.depth.slices[0].len());
        let all_fit = |rows: usize| {
            let mut loads = [Load::default(); CORES];
            product.panels.iter().all(|panel| {
                let load = &mut loads[panel.window];
                *load = Load { input: 0, ..*load }.plus(self.load(rows, panel));
                load.fits(wanted)
            })
        };
        let each_fits =
            |rows| product.panels.iter().all(|panel| self.load(rows, panel).fits(limits));
        let height = match most_rows(product.rows, all_fit) {
            rows if rows >= product.rows => rows,
            rows if rows >= tile => rows / tile * tile,
            rows => rows.max(most_rows(tile.min(FEW_ROWS), each_fits)),
        };
        self.depth.padded_rows(product.rows.div_ceil(product.rows.div_ceil(height)))
    }

    fn load(&self, rows: usize, panel: &Panel) -> Load {
        let (depth, cores) = (self.depth, self.modes.cores);
        let rows = depth.padded_rows(rows);
        let sharers = if depth.is_cube() { 1 } else { cores };
        let tiles = depth.slices.iter().map(|slice| rows.div_ceil(depth.tile_rows(slice.len())));
        Load {
            input: rows * depth.row_bytes(),
            output: 4 * rows * panel.columns * depth.slices.len(),
            tasks: sharers * tiles.sum::<usize>(),
            seconds: depth.device_time(self.model, rows, panel.columns.div_ceil(sharers), cores),
        }
    }

    fn has_input(&self, tiles: &[Tile], of: &Product, rows: &Range<usize>, window: usize) -> bool {
        tiles.iter().rev().any(|tile| {
            let product = &self.products[tile.product];
            (product.input, &tile.rows) == (of.input, rows)
                && product.panels[tile.panels.clone()].iter().any(|panel| panel.window == window)
        })
    }

    /// On the vendor kernel, fp16 jobs whose weights lay in different buffers have reset the NPU.
    fn may_join(&self, tiles: &[Tile], panel: &Panel) -> bool {
        let is_fussy = self.depth.arithmetic == Arithmetic::Half && !self.depth.is_cube();
        let buffer = |tile: &Tile| self.products[tile.product].panels[tile.panels.start].buffer;
        !is_fussy || tiles.first().is_none_or(|tile| buffer(tile) == panel.buffer)
    }
}

/// `wanted` if it fits, or else the largest multiple of four that does, and four if none does.
fn most_rows(wanted: usize, fits: impl Fn(usize) -> bool) -> usize {
    if wanted <= 4 || fits(wanted) {
        return wanted;
    }
    let (mut fitting, mut too_many) = (1, wanted.div_ceil(4));
    while fitting + 1 < too_many {
        let quads = fitting.midpoint(too_many);
        *(if fits(4 * quads) { &mut fitting } else { &mut too_many }) = quads;
    }
    4 * fitting
}

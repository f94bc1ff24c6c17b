//! Cutting products into jobs that are short, fit their buffers, and overlap the host's work.

use std::iter;
use std::ops::Range;

use super::tasks::{Job, Pipeline, Tile};
use super::{Arithmetic, CORES, Limits, Panel, ProductOutline, Work};
use crate::KernelDriver;

/// Well under the 4095 that the hardware can count, since one panel's tasks are never split.
const TASKS_PER_JOB: usize = 1024;
/// With fewer rows than this, a job mostly waits for its weights.
const FEW_ROWS: usize = 128;
/// With this many jobs, the host's work is hidden well enough.
const MANY_JOBS: usize = 8;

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
    /// The jobs, in order. A product can have millions, so all but a few are made as they are taken.
    ///
    /// An integer product gets as few as the limits allow. A float product has more for the host
    /// to do, and is cut further wherever hiding that behind the NPU's work models faster.
    pub fn jobs(&self, limits: Limits) -> impl Iterator<Item = Job> {
        let mut rest = self.cut(limits, limits.seconds);
        let mut best: Vec<Job> = rest.by_ref().take(MANY_JOBS).collect();
        if !self.is_probe && best.len() < MANY_JOBS && self.depth.arithmetic != Arithmetic::Exact {
            let device: f64 = best.iter().map(|job| job.device_time).sum();
            for seconds in [2.0, 4.0, 8.0].map(|pieces| 1.1 * device / pieces) {
                if (2.0 * self.model.submit..limits.seconds).contains(&seconds) {
                    let finer: Vec<Job> = self.cut(limits, seconds).collect();
                    if Pipeline::time_for(&finer) < 0.97 * Pipeline::time_for(&best) {
                        best = finer;
                    }
                }
            }
        }
        best.into_iter().chain(rest)
    }

    /// The most rows, up to `wanted`, with which products that share an X are one job.
    pub fn rows_in_one_job(&self, wanted: usize, limits: &Limits) -> usize {
        most_rows(wanted, |rows| {
            self.fits(self.products.iter().flat_map(|it| &it.panels), rows, limits)
        })
    }

    /// Whether some rows of X against some panels would be one job.
    fn fits<'p>(
        &self,
        mut panels: impl Iterator<Item = &'p Panel>,
        rows: usize,
        limits: &Limits,
    ) -> bool {
        let mut loads = [Load::default(); CORES];
        panels.all(|panel| {
            let load = &mut loads[panel.window];
            *load = Load { input: 0, ..*load }.plus(self.load(rows, panel));
            load.fits(limits)
        })
    }

    /// Packs blocks of rows, a panel at a time, into jobs of about `seconds` each.
    fn cut(&self, limits: Limits, seconds: f64) -> impl Iterator<Item = Job> {
        let wanted = Limits { seconds, ..limits };
        let pieces = self.products.iter().enumerate().flat_map(move |(index, product)| {
            let height = self.block_height(product, &limits, &wanted);
            (0..product.rows).step_by(height).flat_map(move |start| {
                let rows = start..product.rows.min(start + height);
                (0..product.panels.len()).map(move |place| (index, rows.clone(), place))
            })
        });
        let mut pieces = pieces.peekable();
        iter::from_fn(move || {
            let (mut tiles, mut loads) = (Vec::<Tile>::new(), [Load::default(); CORES]);
            while let Some((index, rows, place)) = pieces.peek().cloned() {
                let product = &self.products[index];
                let panel = &product.panels[place];
                let mut more = self.load(rows.len(), panel);
                if self.has_input(&tiles, product, &rows, panel.window) {
                    more.input = 0;
                }
                let load = loads[panel.window].plus(more);
                let is_full = loads[panel.window].tasks > 0 && !load.fits(&wanted);
                if is_full || !self.may_join(&tiles, panel) {
                    break;
                }
                loads[panel.window] = load;
                match tiles.last_mut() {
                    Some(tile) if place > 0 => tile.panels.end += 1,
                    _ => tiles.push(Tile::new(index, rows, place)),
                }
                pieces.next();
            }
            (!tiles.is_empty()).then(|| self.job(tiles))
        })
    }

    /// As many rows as let a job have every panel. If those are too few to pay for streaming the
    /// weights, a job has more rows and only some of the panels.
    fn block_height(&self, product: &ProductOutline, limits: &Limits, wanted: &Limits) -> usize {
        let tile = self.depth.tile_rows(self.depth.slices[0].len());
        let all_fit = |rows| self.fits(product.panels.iter(), rows, wanted);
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
        let sharers = if depth.has_window_for_each_core() { 1 } else { cores };
        let tiles = depth.slices.iter().map(|slice| rows.div_ceil(depth.tile_rows(slice.len())));
        let tiles: usize = tiles.sum();
        let blocks = panel.columns.div_ceil(depth.task_columns(self.modes));
        let further_tasks = tiles * (blocks.div_ceil(sharers) - 1);
        Load {
            input: rows * depth.row_bytes(),
            output: 4 * rows * panel.columns * depth.slices.len(),
            tasks: sharers * tiles * blocks,
            seconds: depth.device_time(self.model, rows, panel.columns.div_ceil(sharers), cores)
                + further_tasks as f64 * self.model.next_task,
        }
    }

    fn has_input(
        &self,
        tiles: &[Tile],
        of: &ProductOutline,
        rows: &Range<usize>,
        window: usize,
    ) -> bool {
        tiles.iter().rev().any(|tile| {
            let product = &self.products[tile.product];
            (product.input, &tile.rows) == (of.input, rows)
                && product.panels[tile.panels.clone()].iter().any(|panel| panel.window == window)
        })
    }

    /// On the vendor kernel, fp16 jobs whose weights lay in different buffers have reset the NPU.
    fn may_join(&self, tiles: &[Tile], panel: &Panel) -> bool {
        let is_fussy =
            self.depth.arithmetic == Arithmetic::Half && self.depth.driver == KernelDriver::Rknpu;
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

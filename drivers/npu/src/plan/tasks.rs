//! One job: where its operands lie, and which core runs which task.

use std::ops::Range;

use super::layout::even_parts;
use super::{Arithmetic, CORES, Model, ProductOutline, Work};
use crate::program::{ATOM, Matmul};

/// Room for a program of either dialect.
pub const PROGRAM_BYTES: usize = 1024;
const CACHE_LINE: usize = 64;

/// What the NPU does between two visits of the host. Offsets are into a window's input or output
/// buffer.
#[derive(Clone, Debug, Default)]
pub struct Job {
    pub inputs: Vec<InputBlock>,
    pub tiles: Vec<Tile>,
    /// The tasks of each core that has any.
    pub chains: Vec<Vec<Task>>,
    pub input_bytes: [usize; CORES],
    pub output_bytes: [usize; CORES],
    /// One, unless chains are off.
    pub submits: usize,
    /// Modelled seconds on the host before the job.
    pub stage_time: f64,
    pub device_time: f64,
    /// Modelled seconds on the host after it.
    pub collect_time: f64,
}

/// Rows of X, copied into a window.
#[derive(Clone, Debug)]
pub struct InputBlock {
    pub product: usize,
    pub rows: Range<usize>,
    pub window: usize,
    /// One for each slice of K.
    pub strips: Vec<Strip>,
}

/// Some rows of a product against some of its panels.
#[derive(Clone, Debug)]
pub struct Tile {
    pub product: usize,
    pub rows: Range<usize>,
    pub panels: Range<usize>,
    pub outputs: Vec<OutputBlock>,
}

/// A tile's results for some columns of one panel.
#[derive(Clone, Debug)]
pub struct OutputBlock {
    pub panel: usize,
    pub window: usize,
    /// Within the panel.
    pub columns: Range<usize>,
    /// One for each slice of K.
    pub strips: Vec<Strip>,
}

/// Rows of A or C for one slice: those of each task in turn, in the dialect's order.
#[derive(Clone, Copy, Debug)]
pub struct Strip {
    pub offset: usize,
    pub rows: usize,
    pub row_bytes: usize,
    /// The rows in each task, if they are laid out as cubes.
    pub cube_rows: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct Task {
    pub matmul: Matmul,
    pub window: usize,
    pub product: usize,
    /// The product's rows. The task may have rows of padding after them.
    pub rows: Range<usize>,
    pub panel: usize,
    pub slice: usize,
    pub a: usize,
    /// Within the panel.
    pub b: usize,
    pub c: usize,
}

/// How work in one window is spread over the cores.
#[derive(Clone, Copy)]
enum Split {
    /// No further than it must be.
    Tasks,
    /// Each core streams all the weights for some of the rows.
    Rows,
    /// Each core streams some of the weights for all the rows.
    Columns,
}

impl Strip {
    /// The offset of a row's first atom, and the distance from each of its atoms to the next.
    #[inline]
    pub fn locate(&self, row: usize) -> (usize, usize) {
        let Some(height) = self.cube_rows else {
            return (self.offset + row * self.row_bytes, ATOM);
        };
        let first = row / height * height;
        let start = self.offset + first * self.row_bytes + (row - first) * ATOM;
        (start, height.min(self.rows - first) * ATOM)
    }
}

impl Tile {
    pub(super) fn new(product: usize, rows: Range<usize>, panel: usize) -> Self {
        Self { product, rows, panels: panel..panel + 1, outputs: Vec::new() }
    }
}

impl Task {
    pub fn results_end(&self) -> usize {
        self.c + 4 * self.matmul.m * self.matmul.n
    }
}

impl Job {
    pub fn tasks(&self) -> impl Iterator<Item = &Task> {
        self.chains.iter().flatten()
    }

    /// The copies of a product's X, one in each window that needs it.
    pub fn inputs_of(&self, product: usize) -> impl Iterator<Item = &InputBlock> {
        self.inputs.iter().filter(move |block| block.product == product)
    }

    /// Its seconds on the NPU under a model.
    pub fn time_on_device(&self, model: &Model) -> f64 {
        let task = |task: &Task| model.task(&task.matmul, self.chains.len());
        let chains = self.chains.iter().map(|chain| chain.iter().map(task).sum());
        chains.fold(0.0, f64::max) + self.submits as f64 * (model.submit - model.next_task)
    }

    /// The bytes that the NPU reads and writes.
    pub fn bus_bytes(&self) -> usize {
        let bytes = |Matmul { format, m, k, n, .. }| (m + n) * k * format.bytes() + 4 * m * n;
        self.tasks().map(|task| bytes(task.matmul)).sum()
    }
}

/// The time for jobs in turn, when the host collects the last and stages the next during each.
#[derive(Default)]
pub(super) struct Pipeline {
    host: f64,
    device: f64,
    uncollected: f64,
}

impl Pipeline {
    pub fn time_for(jobs: &[Job]) -> f64 {
        let mut pipeline = Self::default();
        jobs.iter().for_each(|job| pipeline.add(job));
        pipeline.time()
    }

    pub fn add(&mut self, job: &Job) {
        let starts = self.device.max(self.host + job.stage_time);
        self.host = starts + self.uncollected;
        self.device = starts + job.device_time;
        self.uncollected = job.collect_time;
    }

    pub fn time(&self) -> f64 {
        self.host.max(self.device) + self.uncollected
    }
}

impl Work<'_> {
    /// The quickest way to run all the products as one job, with a tile for each.
    pub fn one_job(&self) -> Job {
        self.job(self.whole_tiles())
    }

    /// The same with no more tasks than there must be, for many products that are each small.
    pub fn one_job_unsplit(&self) -> Job {
        self.split_job(self.whole_tiles(), Split::Tasks)
    }

    fn whole_tiles(&self) -> Vec<Tile> {
        let tile = |(index, product): (usize, &ProductOutline)| Tile {
            panels: 0..product.panels.len(),
            ..Tile::new(index, 0..product.rows, 0)
        };
        self.products.iter().enumerate().map(tile).collect()
    }

    /// The quickest way to run some tiles. A split must gain something to be worth more cores.
    pub(super) fn job(&self, tiles: Vec<Tile>) -> Job {
        let splits: &[Split] = match self.whole_rows {
            _ if self.depth.has_window_for_each_core() || self.modes.cores == 1 => &[],
            // A cube's layout depends on its task's height, which is fixed when X is staged.
            _ if self.depth.is_cube => &[Split::Columns],
            true => &[Split::Rows],
            false => &[Split::Columns, Split::Rows],
        };
        if let (true, [split, ..]) = (self.is_probe, splits) {
            return self.split_job(tiles, *split);
        }
        let plain = self.split_job(tiles.clone(), Split::Tasks);
        splits.iter().map(|&split| self.split_job(tiles.clone(), split)).fold(plain, |best, job| {
            if job.device_time < 0.95 * best.device_time { job } else { best }
        })
    }

    fn split_job(&self, mut tiles: Vec<Tile>, split: Split) -> Job {
        let (mut job, mut tasks) = (Job::default(), Vec::new());
        let (group, widest) = (self.depth.format().group(), self.depth.task_columns(self.modes));
        for tile in &mut tiles {
            for index in tile.panels.clone() {
                let panel = self.products[tile.product].panels[index];
                let input = self.input_block(&mut job, tile, panel.window);
                let groups = panel.columns / group;
                let sharers = if let Split::Columns = split { self.modes.cores } else { 1 };
                let fewest = panel.columns.div_ceil(widest);
                let parts = fewest.next_multiple_of(sharers).min(groups / 2).max(fewest);
                for part in even_parts(groups, parts) {
                    let end = &mut job.output_bytes[panel.window];
                    let output = OutputBlock {
                        panel: index,
                        window: panel.window,
                        columns: part.start * group..part.end * group,
                        strips: self.strips(end, tile.rows.len(), |_| 4 * part.len() * group),
                    };
                    self.add_tasks(&mut tasks, tile, &job.inputs[input], &output, split);
                    let outputs = tile.rows.len() * output.columns.len();
                    job.collect_time += self.model.collect(outputs, output.strips.len());
                    tile.outputs.push(output);
                }
            }
            job.stage_time += self.conversion_time(tile);
        }
        job.stage_time += job.input_bytes.iter().sum::<usize>() as f64 * self.model.host_byte;
        job.tiles = tiles;
        self.deal(tasks, &mut job);
        job
    }

    /// Floats are converted once, for the first tile that has them.
    fn conversion_time(&self, tile: &Tile) -> f64 {
        let is_first = tile.panels.start == 0 && self.products[tile.product].input == tile.product;
        let converts = is_first && self.depth.arithmetic != Arithmetic::Exact;
        (usize::from(converts) * 4 * tile.rows.len() * self.depth.k) as f64 * self.model.host_byte
    }

    /// The index of the block with a tile's rows of X, which tiles share where they can.
    fn input_block(&self, job: &mut Job, tile: &Tile, window: usize) -> usize {
        let product = self.products[tile.product].input;
        let has_them = |block: &InputBlock| {
            (block.product, &block.rows, block.window) == (product, &tile.rows, window)
        };
        job.inputs.iter().rposition(has_them).unwrap_or_else(|| {
            let row_bytes = |k| k * self.depth.format().bytes();
            let strips = self.strips(&mut job.input_bytes[window], tile.rows.len(), row_bytes);
            job.inputs.push(InputBlock { product, rows: tile.rows.clone(), window, strips });
            job.inputs.len() - 1
        })
    }

    /// Adds a strip for each slice at the `end` of a buffer.
    fn strips(
        &self,
        end: &mut usize,
        rows: usize,
        row_bytes: impl Fn(usize) -> usize,
    ) -> Vec<Strip> {
        let rows = self.depth.padded_rows(rows);
        let strip = |slice: &Range<usize>| {
            let (offset, row_bytes) = (*end, row_bytes(slice.len()));
            *end += (rows * row_bytes).next_multiple_of(CACHE_LINE);
            let cube_rows =
                self.depth.is_cube.then(|| self.task_rows(rows, slice.len(), Split::Tasks));
            Strip { offset, rows, row_bytes, cube_rows }
        };
        self.depth.slices.iter().map(strip).collect()
    }

    /// The height of the fewest even tasks that hold `rows` rows of depth `k`.
    fn task_rows(&self, rows: usize, k: usize, split: Split) -> usize {
        let sharers = if let Split::Rows = split { self.modes.cores } else { 1 };
        let tasks = rows.div_ceil(self.depth.tile_rows(k)).next_multiple_of(sharers);
        self.depth.padded_rows(rows.div_ceil(tasks))
    }

    fn add_tasks(
        &self,
        tasks: &mut Vec<Task>,
        tile: &Tile,
        input: &InputBlock,
        output: &OutputBlock,
        split: Split,
    ) {
        let (product, format) = (&self.products[tile.product], self.depth.format());
        let panel_columns = product.panels[output.panel].columns;
        for (index, slice) in self.depth.slices.iter().enumerate() {
            let (a, c, k) = (input.strips[index], output.strips[index], slice.len());
            let (dialect, height) =
                (self.depth.dialect(k, product.rows), self.task_rows(a.rows, k, split));
            tasks.extend((0..a.rows).step_by(height).map(|row| {
                let (m, first) = (height.min(a.rows - row), tile.rows.start + row);
                Task {
                    matmul: Matmul { format, dialect, m, k, n: output.columns.len() },
                    window: output.window,
                    product: tile.product,
                    rows: first..tile.rows.end.min(first + m),
                    panel: output.panel,
                    slice: index,
                    a: a.locate(row).0,
                    b: (panel_columns * slice.start + output.columns.start * k) * format.bytes(),
                    c: c.locate(row).0,
                }
            }));
        }
    }

    /// Gives each task, longest first, to the core with least to do, or to its window's core.
    fn deal(&self, mut tasks: Vec<Task>, job: &mut Job) {
        let cores = self.modes.cores.min(tasks.len());
        let time = |task: &Task| self.model.task(&task.matmul, cores);
        tasks.sort_by(|a, b| time(b).total_cmp(&time(a)));
        let mut busy = [0.0f64; CORES];
        job.chains = vec![Vec::new(); CORES];
        for task in tasks {
            let idlest = (0..cores).min_by(|&a, &b| busy[a].total_cmp(&busy[b])).unwrap_or(0);
            let core = if self.depth.has_window_for_each_core() { task.window } else { idlest };
            busy[core] += time(&task);
            job.chains[core].push(task);
        }
        job.chains.retain(|chain| !chain.is_empty());
        let longest = job.chains.iter().map(Vec::len).max().unwrap_or(0);
        job.submits = if self.modes.chains { 1 } else { longest };
        job.device_time = job.time_on_device(self.model);
    }
}

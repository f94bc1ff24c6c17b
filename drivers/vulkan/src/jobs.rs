//! Cuts tasks into jobs that each are one dispatch, within every limit of the device.

use std::ops::Range;
use std::sync::Arc;

use ork_driver_api::{Input, Op};

use crate::cost::Rates;
use crate::gpu::Caps;
use crate::kernel::{Kernel, Method, Tile};
use crate::stage::Form;
use crate::tactics;
use crate::weights::{GROUP, PANEL_ROWS, Resident, cut};

/// The device time to aim for between checkpoints, far below any GPU's watchdog.
pub const SLICE_SECONDS: f64 = 0.05;
/// With these, no axis has more than the 65,535 workgroups that every device allows.
const MAX_ROWS: usize = 4096;
const MAX_PANELS: usize = 8192;

/// What a job reads as X.
#[derive(Clone)]
pub enum Source<'a> {
    Activations {
        x: Input<'a>,
        rows: Vec<usize>,
        form: Form,
    },
    /// Rows of the weight, counted from the job's first panel.
    WeightRows(Vec<u32>),
}

impl Source<'_> {
    /// Bytes from one row to the next.
    pub fn pitch(&self) -> usize {
        match self {
            Self::Activations { x, form, .. } => form.pitch(x.layout().columns),
            Self::WeightRows(_) => 4,
        }
    }

    /// Whether one staged copy serves both.
    pub fn is_same(&self, other: &Self) -> bool {
        use Source::Activations;
        matches!((self, other), (Activations { x, rows, form }, Activations { x: x2, rows: rows2, form: form2 })
            if x.is_same(x2) && form == form2 && rows == rows2)
    }
}

/// One dispatch, and where its result belongs.
pub struct Job<'a> {
    /// The index of its task.
    pub task: usize,
    pub kernel: Kernel,
    pub weight: Arc<Resident>,
    pub panels: Range<usize>,
    pub source: Source<'a>,
    /// The rows of the task's Y that it computes.
    pub rows: Vec<usize>,
    /// The columns of those rows.
    pub columns: Range<usize>,
    /// The estimated device time.
    pub seconds: f64,
}

impl Job<'_> {
    pub fn x_bytes(&self) -> usize {
        self.rows.len() * self.source.pitch()
    }

    /// Bytes from one row of its result to the next: whole panels, or whole groups.
    pub fn y_pitch(&self) -> usize {
        4 * self.columns.len().next_multiple_of(GROUP)
    }

    pub fn y_bytes(&self) -> usize {
        self.rows.len() * self.y_pitch()
    }

    pub fn workgroups(&self) -> [usize; 2] {
        let columns = match self.kernel.tile.method {
            Method::Rows => self.weight.panels.groups,
            _ => self.panels.len() * PANEL_ROWS,
        };
        self.kernel.workgroups(self.rows.len(), columns)
    }
}

/// Gathers the jobs of a batch.
pub struct Cutter<'a, 'c> {
    pub caps: &'c Caps,
    pub rates: Rates,
    /// A tile to use for every product.
    pub forced: Option<Tile>,
    /// How many tasks the batch has.
    pub tasks: usize,
    pub jobs: Vec<Job<'a>>,
}

impl<'a> Cutter<'a, '_> {
    /// The most bytes of X, and of Y, in one job and in one submission.
    pub fn operand_bytes(&self) -> usize {
        // A board's GPU takes these buffers from the memory that the model needs.
        self.caps.max_buffer.min(if self.caps.is_discrete() { 64 << 20 } else { 8 << 20 })
    }

    /// Adds a task with `m` rows of Y. Rows that name no expert are left out.
    pub fn add(&mut self, task: usize, op: Op<'a>, m: usize, weight: &Arc<Resident>) {
        match op {
            Op::Matmul { x } => {
                self.add_product(task, weight, 0, x, &Vec::from_iter(0..m), |row| row);
            }
            Op::MatmulId { x, routes } => {
                for (expert, rows) in routes.by_expert() {
                    let Some(expert) = expert else { continue };
                    self.add_product(task, weight, expert, x, &rows, |row| routes.input_row(row));
                }
            }
            Op::GetRows { rows } => self.add_lookup(task, weight, rows),
        }
    }

    fn add_product(
        &mut self,
        task: usize,
        weight: &Arc<Resident>,
        expert: usize,
        x: Input<'a>,
        rows: &[usize],
        input_row: impl Fn(usize) -> usize,
    ) {
        let layout = &weight.panels;
        let format = layout.format.against(x.layout().element);
        let (n, first_panel) = (layout.spec.n, expert * layout.per_expert());
        let together = self.tasks * layout.spec.experts;
        // Even shares, so that no remainder is left to a slower kernel.
        let most_rows = (self.operand_bytes() / Form::F32.pitch(layout.spec.k)).clamp(1, MAX_ROWS);
        let shares = rows.len().div_ceil(most_rows);
        for share in 0..shares {
            let rows = &rows[rows.len() * share / shares..rows.len() * (share + 1) / shares];
            let m = rows.len();
            let kernel = match self.forced {
                Some(tile) => Kernel::new(self.caps, tile, format, m)
                    .expect("a forced tile must fit the device and M"),
                None => tactics::product(self.caps, format, [m, n], together),
            };
            let source = Source::Activations {
                x,
                rows: rows.iter().map(|&row| input_row(row)).collect(),
                form: kernel.form(),
            };
            let panel_seconds = self.rates.kernel_seconds(&kernel, layout, m, 1);
            #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "saturates")]
            let in_time = ((SLICE_SECONDS / panel_seconds) as usize).max(8);
            let in_memory = self.operand_bytes() / (4 * PANEL_ROWS * m);
            let parts = weight.parts(first_panel..first_panel + layout.per_expert());
            for panels in
                parts.flat_map(|part| cut(part, in_time.min(in_memory).clamp(1, MAX_PANELS)))
            {
                let column = |panel: usize| n.min((panel - first_panel) * PANEL_ROWS);
                self.jobs.push(Job {
                    task,
                    kernel,
                    weight: weight.clone(),
                    source: source.clone(),
                    rows: rows.to_vec(),
                    columns: column(panels.start)..column(panels.end),
                    seconds: panel_seconds * panels.len() as f64,
                    panels,
                });
            }
        }
    }

    fn add_lookup(&mut self, task: usize, weight: &Arc<Resident>, ids: &[i32]) {
        let layout = &weight.panels;
        let kernel = tactics::rows(self.caps, layout.format);
        let most_rows = (self.operand_bytes() / (4 * GROUP * layout.groups)).clamp(1, MAX_ROWS);
        for panels in weight.parts(0..layout.count()) {
            let held = crate::gpu::word(panels.start * PANEL_ROWS)
                ..crate::gpu::word(panels.end * PANEL_ROWS);
            let (rows, local): (Vec<usize>, Vec<u32>) =
                (ids.iter().map(|id| id.cast_unsigned()).enumerate())
                    .filter(|(_, id)| held.contains(id))
                    .map(|(row, id)| (row, id - held.start))
                    .unzip();
            for (rows, local) in rows.chunks(most_rows).zip(local.chunks(most_rows)) {
                self.jobs.push(Job {
                    task,
                    kernel,
                    weight: weight.clone(),
                    panels: panels.clone(),
                    source: Source::WeightRows(local.to_vec()),
                    rows: rows.to_vec(),
                    columns: 0..layout.spec.k,
                    seconds: self.rates.kernel_seconds(&kernel, layout, rows.len(), 0),
                });
            }
        }
    }
}

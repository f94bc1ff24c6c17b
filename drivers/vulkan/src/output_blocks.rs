//! Cuts tasks into blocks that each are one dispatch, within every limit of the device.
//!
//! A legal batch can make millions of blocks, so they are made one by one as rounds take them.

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

/// The most panels in one dispatch, if each takes this long.
#[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
pub fn most_panels(panel_seconds: f64) -> usize {
    ((SLICE_SECONDS / panel_seconds) as usize).clamp(8, MAX_PANELS)
}

/// What a block reads as X.
#[derive(Clone)]
pub enum Source<'a> {
    Activations {
        x: Input<'a>,
        rows: Vec<usize>,
        form: Form,
    },
    /// Rows of the weight, counted from the block's first panel.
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
pub struct OutputBlock<'a> {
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

impl OutputBlock<'_> {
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

/// What decides how a batch is cut.
#[derive(Clone, Copy)]
pub struct Cutter<'c> {
    pub caps: &'c Caps,
    pub rates: Rates,
    /// A tile to use for every product.
    pub forced: Option<Tile>,
    /// How many tasks the batch has.
    pub tasks: usize,
}

impl<'c> Cutter<'c> {
    /// The most bytes of X, and of Y, in one block and in one submission.
    pub fn operand_bytes(&self) -> usize {
        // A board's GPU takes these buffers from the memory that the model needs.
        self.caps.max_buffer.min(if self.caps.is_discrete() { 64 << 20 } else { 8 << 20 })
    }

    /// The blocks of a task with `m` rows of Y. Rows that name no expert are left out.
    pub fn blocks<'a: 'c>(
        self,
        task: usize,
        op: Op<'a>,
        m: usize,
        weight: &'a Arc<Resident>,
    ) -> Box<dyn Iterator<Item = OutputBlock<'a>> + 'c> {
        match op {
            Op::Matmul { x } => Box::new(self.shares(m, weight).flat_map(move |share| {
                let rows = Vec::from_iter(share);
                self.product(task, weight, 0, x, rows.clone(), rows)
            })),
            Op::MatmulId { x, routes } => {
                let experts = routes.by_expert().into_iter();
                let experts = experts.filter_map(|(expert, rows)| Some((expert?, rows)));
                Box::new(experts.flat_map(move |(expert, rows)| {
                    self.shares(rows.len(), weight).flat_map(move |share| {
                        let y_rows = rows[share].to_vec();
                        let x_rows = y_rows.iter().map(|&row| routes.input_row(row)).collect();
                        self.product(task, weight, expert, x, x_rows, y_rows)
                    })
                }))
            }
            Op::GetRows { rows } => Box::new(self.lookup(task, weight, rows).into_iter()),
        }
    }

    /// Cuts rows into even shares that fit a block, so that no remainder is left to a slower kernel.
    fn shares(&self, rows: usize, weight: &Resident) -> impl Iterator<Item = Range<usize>> + use<> {
        let row_bytes = Form::F32.pitch(weight.panels.spec.k);
        let shares = rows.div_ceil((self.operand_bytes() / row_bytes).clamp(1, MAX_ROWS));
        (0..shares).map(move |share| rows * share / shares..rows * (share + 1) / shares)
    }

    /// The blocks for one share of rows against one matrix.
    fn product<'a>(
        &self,
        task: usize,
        weight: &'a Arc<Resident>,
        expert: usize,
        x: Input<'a>,
        x_rows: Vec<usize>,
        y_rows: Vec<usize>,
    ) -> impl Iterator<Item = OutputBlock<'a>> + use<'a> {
        let layout = &weight.panels;
        let format = layout.format.against(x.layout().element);
        let (m, n, first_panel) = (y_rows.len(), layout.spec.n, expert * layout.per_expert());
        let kernel = match self.forced {
            Some(tile) => Kernel::new(self.caps, tile, format, m)
                .expect("a forced tile must fit the device and M"),
            None => tactics::product(self.caps, format, [m, n], self.tasks * layout.spec.experts),
        };
        let source = Source::Activations { x, rows: x_rows, form: kernel.form() };
        let panel_seconds = self.rates.kernel_seconds(&kernel, layout, m, 1);
        let in_memory = self.operand_bytes() / (4 * PANEL_ROWS * m);
        let most_panels = most_panels(panel_seconds).min(in_memory).max(1);
        let column = move |panel: usize| n.min((panel - first_panel) * PANEL_ROWS);
        let parts = weight.parts(first_panel..first_panel + layout.per_expert());
        parts.flat_map(move |part| cut(part, most_panels)).map(move |panels| OutputBlock {
            task,
            kernel,
            weight: weight.clone(),
            source: source.clone(),
            rows: y_rows.clone(),
            columns: column(panels.start)..column(panels.end),
            seconds: panel_seconds * panels.len() as f64,
            panels,
        })
    }

    /// There is at most a block for each id, and a call has few of those.
    fn lookup<'a>(&self, task: usize, weight: &Arc<Resident>, ids: &[i32]) -> Vec<OutputBlock<'a>> {
        let (layout, mut blocks) = (&weight.panels, Vec::new());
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
                blocks.push(OutputBlock {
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
        blocks
    }
}

//! Weights in the NPU's layout.
//!
//! A panel holds its slices end to end. A slice holds its kernel groups end to end, and a group
//! holds 32 values of each of its columns, then the next 32 of each.

use std::ops::Range;
use std::sync::Arc;

use half::f16;
use half::slice::HalfFloatSliceExt;
use ork_driver_api::{Fault, Host, SharedSlice, Variance, WeightSource};
use ork_tensor::{WeightSpec, WeightType};
use parking_lot::Mutex;

use crate::checksum::{Checksum, ColumnSum};
use crate::host::{self, Rotation, RowScratch, Scaled};
use crate::memory::{Lease, Pool};
use crate::plan::{self, Arithmetic, Depth, MOST_HEAP_BYTES, Recipe, heap_bytes};
use crate::program::{Format, K_STEP};

/// About a millisecond of one thread's conversion.
const WEIGHTS_PER_STEP: usize = 1 << 19;
/// Panels shrink to this when the address space has only small holes.
const SMALLEST_PANEL_BYTES: usize = 1 << 20;
/// A worker converts a kernel group at once, or as much of it as fits in this.
const BATCH_BYTES: usize = 256 << 10;

/// A whole weight on the NPU.
pub struct Resident {
    pub spec: WeightSpec,
    /// Where its panels are. Their addresses mean nothing to another NPU.
    pub pool: Arc<Pool>,
    pub recipe: Recipe,
    pub depth: Depth,
    pub experts: Vec<Vec<Arc<Panel>>>,
}

/// Some columns of one matrix, at full depth.
pub struct Panel {
    pub memory: Lease,
    pub window: usize,
    /// The columns of Y that it gives, running on past N to a whole kernel group.
    pub columns: Range<usize>,
    /// The scale of each column below N.
    pub scales: Vec<f32>,
    /// Its part of the variance behind [`StagingError::weight`](ork_driver_api::StagingError).
    pub variance: Variance,
    pub checksum: Checksum,
}

impl Panel {
    /// What the planner needs to know of a product with these panels.
    pub fn outline(panels: &[Arc<Self>], rows: usize, input: usize) -> plan::ProductOutline {
        let outline = |panel: &Arc<Self>| plan::Panel {
            columns: panel.columns.len(),
            window: panel.window,
            buffer: Arc::as_ptr(panel.memory.buffer()).addr(),
        };
        plan::ProductOutline { rows, input, panels: panels.iter().map(outline).collect() }
    }

    /// [`StagingError::weight`](ork_driver_api::StagingError) for a matrix with these panels.
    pub fn error(panels: &[Arc<Self>]) -> Variance {
        panels.iter().map(|panel| panel.variance).sum()
    }

    /// The columns of Y that some of its own give, and their scales. Padding gives none.
    #[inline]
    pub fn outputs(&self, own: &Range<usize>) -> (Range<usize>, &[f32]) {
        let scales = &self.scales[own.start..own.end.min(self.scales.len())];
        let first = self.columns.start + own.start;
        (first..first + scales.len(), scales)
    }

    fn measure_variance(&self, depth: &Depth, rows: &[Scaled]) -> Variance {
        match depth.arithmetic {
            Arithmetic::Rotated => {
                rows.iter().map(|&row| Rotation::new(depth.k).variance(row)).sum()
            }
            // Rows that were fp16 already are not scaled, so their subnormals may be lost.
            Arithmetic::Half if self.scales.contains(&1.0) => Variance {
                mean: self.checksum.subnormal_norm.powi(2) / depth.k as f64,
                excess: 0.0,
            },
            _ => Variance::default(),
        }
    }

    /// Reads one column of an fp16 panel back.
    pub fn read_column(&self, depth: &Depth, column: usize, out: &mut [f32]) {
        const GROUP: usize = Format::Fp16.group();
        for slice in &depth.slices {
            let range = self.locate_group(depth, slice, column);
            // SAFETY: a panel is written only by the packer that has yet to share it.
            let group: &[f16] =
                bytemuck::cast_slice(unsafe { self.memory.buffer().memory().bytes(range) });
            let runs = group.chunks_exact(K_STEP).skip(column % GROUP).step_by(GROUP);
            for (run, out) in runs.zip(out[slice.clone()].chunks_exact_mut(K_STEP)) {
                run.convert_to_f32_slice(out);
            }
        }
    }

    /// Where a slice has the kernel group with `column`, in the panel's buffer.
    fn locate_group(&self, depth: &Depth, slice: &Range<usize>, column: usize) -> Range<usize> {
        let (group, bytes) = (depth.format().group(), depth.format().bytes());
        let offset = self.columns.len() * slice.start + column / group * group * slice.len();
        self.memory.locate(offset * bytes, group * slice.len() * bytes)
    }
}

/// Makes panels of one weight.
pub struct Packer<'a> {
    pub source: &'a dyn WeightSource,
    pub recipe: Recipe,
    pub depth: &'a Depth,
    pub pool: &'a Arc<Pool>,
    pub host: &'a Host<'a>,
}

/// Turns rows of floats, whether of X or of W, into the NPU's type.
#[derive(Default)]
pub struct RowConverter(RowScratch);

impl RowConverter {
    /// Fills `out`, padding and all, and says how the row was scaled.
    pub fn convert(
        &mut self,
        depth: &Depth,
        row: SharedSlice<f32>,
        was_half: bool,
        out: &mut [u8],
    ) -> Scaled {
        let rotation = Rotation::new(depth.k);
        let is_half = depth.format() == Format::Fp16;
        let (out, padding) = out.split_at_mut(if is_half { 2 * depth.k } else { rotation.depth() });
        padding.fill(0);
        if is_half {
            Scaled::by(host::to_half(row, was_half, &mut self.0, bytemuck::cast_slice_mut(out)))
        } else {
            let scale = host::to_int8(row, rotation, &mut self.0, bytemuck::cast_slice_mut(out));
            Scaled { scale, gathering: rotation.gathering(row, scale) }
        }
    }
}

impl Resident {
    pub fn new(
        source: &dyn WeightSource,
        recipe: Recipe,
        pool: &Arc<Pool>,
        host: &Host,
    ) -> Result<Self, Fault> {
        let (spec, depth) = (source.spec(), recipe.depth(source.spec().k));
        let packer = Packer { source, recipe, depth: &depth, pool, host };
        let mut bytes = recipe.panel_bytes();
        loop {
            let panels = recipe.panels(&depth, spec.n, bytes);
            if heap_bytes(spec, &depth, panels.len()) > MOST_HEAP_BYTES {
                return Err(Fault::Memory("the weight would be in too many pieces".into()));
            }
            // All the memory comes first, so that a weight which cannot fit wastes no conversion.
            let leased = (0..spec.experts).map(|expert| packer.lease(expert, &panels));
            match leased.collect::<Result<Vec<_>, _>>() {
                Ok(experts) => {
                    let filled = experts
                        .into_iter()
                        .enumerate()
                        .map(|(expert, empty)| packer.fill(expert, empty));
                    let experts = filled.collect::<Result<_, _>>()?;
                    return Ok(Self { spec, pool: pool.clone(), recipe, depth, experts });
                }
                Err(fault)
                    if bytes.min(panels[0].len() * depth.row_bytes()) <= SMALLEST_PANEL_BYTES =>
                {
                    return Err(fault);
                }
                Err(_) => bytes /= 4,
            }
        }
    }
}

impl Packer<'_> {
    /// Empty panels for some of an expert's columns.
    pub fn lease(&self, expert: usize, panels: &[Range<usize>]) -> Result<Vec<Panel>, Fault> {
        let panel = |(index, columns): (usize, &Range<usize>)| {
            let window = (expert + index) % self.recipe.windows;
            let memory = self.pool.lease(window, columns.len() * self.depth.row_bytes())?;
            Ok(Panel {
                memory,
                window,
                columns: columns.clone(),
                scales: Vec::new(),
                variance: Variance::default(),
                checksum: Checksum::default(),
            })
        };
        panels.iter().enumerate().map(panel).collect()
    }

    pub fn fill(&self, expert: usize, panels: Vec<Panel>) -> Result<Vec<Arc<Panel>>, Fault> {
        panels.into_iter().map(|panel| self.fill_panel(expert, panel).map(Arc::new)).collect()
    }

    fn fill_panel(&self, expert: usize, mut panel: Panel) -> Result<Panel, Fault> {
        let Self { source, depth, host, .. } = *self;
        let (width, n) = (panel.columns.len(), source.spec().n);
        let threads = host.workers.threads();
        let share = (WEIGHTS_PER_STEP / depth.padded()).min(width.div_ceil(threads));
        let share = share.max(1).next_multiple_of(depth.format().group());
        let new_sum = || ColumnSum::new(depth.format(), depth.padded());
        let (mut scales, total) = (vec![Scaled::by(1.0); width], Mutex::new(new_sum()));

        for (first, scales) in
            (0..).step_by(threads * share).zip(scales.chunks_mut(threads * share))
        {
            host.checkpoint()?;
            host.workers.for_each(scales.chunks_mut(share).enumerate(), |(job, scales)| {
                let mut sum = new_sum();
                // SAFETY: no job has the panel yet. A share is whole kernel groups, which no other
                // worker has.
                unsafe {
                    pack(source, depth, expert * n, &panel, first + job * share, scales, &mut sum)
                };
                total.lock().merge(&sum);
            });
        }
        scales.truncate(n - panel.columns.start);
        let is_rotated = depth.arithmetic == Arithmetic::Rotated;
        let shortfall = if is_rotated { Rotation::new(depth.k).shortfall() } else { 1.0 };
        panel.scales = scales.iter().map(|row| shortfall * row.scale).collect();
        panel.checksum = total.into_inner().finish(width);
        panel.variance = panel.measure_variance(depth, &scales);
        let whole = panel.memory.locate(0, width * depth.row_bytes());
        let flushed = panel.memory.buffer().flush(whole);
        flushed
            .map_err(|error| Fault::Device(format!("cannot sync weights to the NPU: {error}")))?;
        Ok(panel)
    }
}

/// Converts a panel's columns from `start` on, one for each of `scales`, and adds them to `sum`.
///
/// # Safety
/// Nothing else uses the kernel groups of those columns.
unsafe fn pack(
    source: &dyn WeightSource,
    depth: &Depth,
    first_row: usize,
    panel: &Panel,
    start: usize,
    scales: &mut [Scaled],
    sum: &mut ColumnSum,
) {
    let (spec, format, row_bytes) = (source.spec(), depth.format(), depth.row_bytes());
    let batch =
        1 << (BATCH_BYTES / row_bytes.max(spec.row_bytes())).clamp(1, format.group()).ilog2();
    let (mut blocks, mut floats) = (vec![0; batch * spec.row_bytes()], vec![0.0; depth.padded()]);
    let mut converted = vec![0u16; batch * row_bytes / 2];
    let converted: &mut [u8] = bytemuck::cast_slice_mut(&mut converted);
    let mut converter = RowConverter::default();

    for (column, scales) in (start..).step_by(batch).zip(scales.chunks_mut(batch)) {
        let first = panel.columns.start + column;
        let real = batch.min(spec.n.saturating_sub(first));
        let blocks = &mut blocks[..real * spec.row_bytes()];
        if real > 0 {
            source.read_rows(first_row + first, blocks);
        }
        converted[real * row_bytes..].fill(0);
        let rows = blocks.chunks_exact(spec.row_bytes()).zip(converted.chunks_exact_mut(row_bytes));
        for ((blocks, row), scale) in rows.zip(scales) {
            if depth.arithmetic == Arithmetic::Exact {
                row[..spec.k].copy_from_slice(blocks);
            } else {
                let decoded = &mut floats[..spec.k];
                spec.ty.decode(blocks, decoded);
                *scale =
                    converter.convert(depth, decoded[..].into(), spec.ty == WeightType::F16, row);
            }
            if format == Format::Int8 {
                sum.add_integers(bytemuck::cast_slice(row));
            } else {
                bytemuck::cast_slice::<u8, f16>(row).convert_to_f32_slice(&mut floats);
                sum.add_floats(&floats);
            }
        }
        for slice in &depth.slices {
            let range = panel.locate_group(depth, slice, column);
            // SAFETY: the caller vouches for the group.
            let group = unsafe { panel.memory.buffer().memory().bytes_mut(range) };
            match format {
                Format::Int8 => interleave::<K_STEP>(depth, converted, slice, column, group),
                Format::Fp16 => {
                    interleave::<{ 2 * K_STEP }>(depth, converted, slice, column, group)
                }
            }
        }
    }
}

/// Stores a slice of some rows as the columns of a kernel group, from `column` on. They go in runs
/// of 32 values, which take `RUN` bytes.
fn interleave<const RUN: usize>(
    depth: &Depth,
    rows: &[u8],
    slice: &Range<usize>,
    column: usize,
    group: &mut [u8],
) {
    let (width, runs) = (depth.format().group(), rows.as_chunks::<RUN>().0);
    let runs_per_row = depth.padded() / K_STEP;
    let tiles = group.as_chunks_mut::<RUN>().0.chunks_exact_mut(width);
    for (tile, first) in tiles.zip(slice.start / K_STEP..) {
        for (out, run) in
            tile[column % width..].iter_mut().zip(runs[first..].iter().step_by(runs_per_row))
        {
            *out = *run;
        }
    }
}

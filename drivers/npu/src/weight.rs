//! Weights in the NPU's layout.
//!
//! A panel holds its slices end to end. A slice holds its kernel groups end to end, and a group
//! holds 32 values of each of its columns, then the next 32 of each.

use std::ops::Range;
use std::sync::Arc;

use ork_driver_api::{Fault, Host, WeightSource};
use ork_tensor::WeightType;
use parking_lot::Mutex;

use crate::host::{self, Rotation, RowScratch};
use crate::memory::{Lease, Pool};
use crate::plan::{Arithmetic, Depth, Recipe};
use crate::program::{Format, K_STEP};

/// About a millisecond of one thread's conversion.
const WEIGHTS_PER_STEP: usize = 1 << 19;
/// Panels shrink to this when the address space has only small holes.
const SMALLEST_PANEL_BYTES: usize = 1 << 20;

/// A whole weight on the NPU.
pub struct Resident {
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
    /// For int8, the sum of its columns, against which every result is checked.
    pub sum: Vec<i32>,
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
    /// Fills `out`, padding and all, and returns the row's scale.
    pub fn convert(&mut self, depth: &Depth, row: &[f32], was_half: bool, out: &mut [u8]) -> f32 {
        let rotation = Rotation::new(depth.k);
        let is_half = depth.format() == Format::Fp16;
        let (out, padding) = out.split_at_mut(if is_half { 2 * depth.k } else { rotation.depth() });
        padding.fill(0);
        if is_half {
            host::to_half(row, was_half, &mut self.0, bytemuck::cast_slice_mut(out))
        } else {
            host::to_int8(row, rotation, &mut self.0, bytemuck::cast_slice_mut(out))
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
            // All the memory comes first, so that a weight which cannot fit wastes no conversion.
            let leased = (0..spec.experts).map(|expert| packer.lease(expert, &panels));
            match leased.collect::<Result<Vec<_>, _>>() {
                Ok(experts) => {
                    let filled = experts
                        .into_iter()
                        .enumerate()
                        .map(|(expert, empty)| packer.fill(expert, empty));
                    let experts = filled.collect::<Result<_, _>>()?;
                    return Ok(Self { recipe, depth, experts });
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
                sum: Vec::new(),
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
        let checked = if depth.format() == Format::Int8 { depth.padded() } else { 0 };
        let totals = Mutex::new((vec![0.0; width], vec![0; checked]));

        for first in (0..width).step_by(threads * share) {
            host.checkpoint()?;
            host.workers.run(threads.min((width - first).div_ceil(share)), &|job| {
                let start = first + job * share;
                let columns = start..width.min(start + share);
                let mut sum = vec![0; checked];
                let scales = pack(source, depth, expert * n, &panel, columns.clone(), &mut sum);
                let mut totals = totals.lock();
                totals.0[columns].copy_from_slice(&scales);
                host::add_integers(&mut totals.1, &sum);
            });
        }
        (panel.scales, panel.sum) = totals.into_inner();
        panel.scales.truncate(n - panel.columns.start);
        let whole = panel.memory.locate(0, width * depth.row_bytes());
        let flushed = panel.memory.buffer().flush(whole);
        flushed
            .map_err(|error| Fault::Device(format!("cannot sync weights to the NPU: {error}")))?;
        Ok(panel)
    }
}

/// Converts some of a panel's columns, adds them to `sum`, and returns their scales.
fn pack(
    source: &dyn WeightSource,
    depth: &Depth,
    first_row: usize,
    panel: &Panel,
    columns: Range<usize>,
    sum: &mut [i32],
) -> Vec<f32> {
    let (spec, format) = (source.spec(), depth.format());
    let (mut blocks, mut decoded) = (vec![0; format.group() * spec.row_bytes()], vec![0.0; spec.k]);
    let mut converted = vec![0u16; format.group() * depth.row_bytes() / 2];
    let converted: &mut [u8] = bytemuck::cast_slice_mut(&mut converted);
    let (mut converter, mut scales) = (RowConverter::default(), vec![1.0; columns.len()]);
    let is_rotated = depth.arithmetic == Arithmetic::Rotated;
    let shortfall = if is_rotated { Rotation::new(depth.k).shortfall() } else { 1.0 };

    for (column, scales) in columns.step_by(format.group()).zip(scales.chunks_mut(format.group())) {
        let first = panel.columns.start + column;
        let real = format.group().min(spec.n - first);
        let blocks = &mut blocks[..real * spec.row_bytes()];
        source.read_rows(first_row + first, blocks);
        converted[real * depth.row_bytes()..].fill(0);
        let rows = blocks
            .chunks_exact(spec.row_bytes())
            .zip(converted.chunks_exact_mut(depth.row_bytes()));
        for ((blocks, row), scale) in rows.zip(scales) {
            if depth.arithmetic == Arithmetic::Exact {
                row[..spec.k].copy_from_slice(blocks);
            } else {
                spec.ty.decode(blocks, &mut decoded);
                *scale =
                    shortfall * converter.convert(depth, &decoded, spec.ty == WeightType::F16, row);
            }
            host::add_bytes(sum, bytemuck::cast_slice(row));
        }
        match format {
            Format::Int8 => interleave::<K_STEP>(depth, converted, panel, column),
            Format::Fp16 => interleave::<{ 2 * K_STEP }>(depth, converted, panel, column),
        }
    }
    scales
}

/// Stores one kernel group's rows in runs of 32 values, which take `RUN` bytes.
fn interleave<const RUN: usize>(depth: &Depth, rows: &[u8], panel: &Panel, column: usize) {
    let (format, runs) = (depth.format(), rows.as_chunks::<RUN>().0);
    let runs_per_row = depth.padded() / K_STEP;
    for slice in &depth.slices {
        let offset = (panel.columns.len() * slice.start + column * slice.len()) * format.bytes();
        let range = panel.memory.locate(offset, format.group() * slice.len() * format.bytes());
        // SAFETY: no job has the panel yet, and each worker has kernel groups of its own.
        let group = unsafe { panel.memory.buffer().memory().bytes_mut(range) };
        let tiles = group.as_chunks_mut::<RUN>().0.chunks_exact_mut(format.group());
        for (tile, first) in tiles.zip(slice.start / K_STEP..) {
            for (out, run) in tile.iter_mut().zip(runs[first..].iter().step_by(runs_per_row)) {
                *out = *run;
            }
        }
    }
}

//! From weights and values to sums.

use std::ops::Range;

use half::f16;

use crate::ahead::{Ahead, Upcoming};
use crate::attention::ChunkWork;
use crate::fp16::Fp16;
use crate::routines::PanelOperands;
use crate::rows::RowList;
use crate::tiling::{TILE, tile_stride};

/// No weight is above 1, so a tile of values up to this size cannot overflow a sum in fp16.
const LARGEST_HALF: f32 = 60_000.0 / TILE as f32;
/// The largest power of two in fp16.
const LARGEST_GAIN: f32 = 32_768.0;

/// What a converted tile holds.
#[derive(Clone, Copy)]
enum Form {
    /// f16. Weights are multiplied by the gain, which lifts their products as far from the subnormal
    /// numbers as is safe.
    Halves {
        fp16: &'static dyn Fp16,
        gain: f32,
    },
    Floats,
    /// f32, with NaN or infinity that may be masked. Its weight is zero then, but zero times NaN is
    /// not.
    NotFinite,
}

/// The tile of values that a block's panels are meeting.
pub struct Values<'a> {
    job: &'a ChunkWork<'a>,
    tile: &'a mut [f32],
    form: Form,
    first_cell: usize,
    half_weights: &'a mut [f16],
}

impl<'a> Values<'a> {
    /// The scratch memory that [`Values::new`] needs.
    pub fn floats(job: &ChunkWork) -> usize {
        TILE * (tile_stride(job.node.values.len()) + job.kernels.panel / 2)
    }

    pub fn new(job: &'a ChunkWork, scratch: &'a mut [f32]) -> Self {
        let (tile, rest) = scratch.split_at_mut(TILE * tile_stride(job.node.values.len()));
        Self {
            job,
            tile,
            form: Form::Floats,
            first_cell: 0,
            half_weights: bytemuck::cast_slice_mut(rest),
        }
    }

    /// Converts some cells of one tile.
    pub fn load(&mut self, cells: Range<usize>, any_is_masked: bool) {
        let ChunkWork { kernels, node, block, .. } = self.job;
        self.first_cell = cells.start;
        let mut list = RowList::new();
        let rows = node.values.cells(&mut list, cells, block.stream).of_head(block.heads.start);
        if let Some(fp16) = node.values.fp16(kernels) {
            let halves = &mut bytemuck::cast_slice_mut(self.tile)[..rows.count() * rows.len()];
            fp16.to_halves(rows, halves, Ahead::NOTHING);
            let room = LARGEST_HALF / fp16.largest(halves);
            if room >= 1.0 {
                self.form = Form::Halves { fp16, gain: power_of_two_below(room.min(LARGEST_GAIN)) };
                return;
            }
        }
        let stride = tile_stride(rows.len());
        let floats = &mut self.tile[..rows.count() * stride];
        kernels.routines.to_floats(rows, 1.0, floats, stride, Ahead::NOTHING);
        let is_safe = !any_is_masked || kernels.routines.are_finite(floats, rows.len(), stride);
        self.form = if is_safe { Form::Floats } else { Form::NotFinite };
    }

    /// Multiplies a panel of sums by `kept`, and adds some of those cells with these weights.
    pub fn add(
        &mut self,
        cells: Range<usize>,
        weights: &[f32],
        kept: &[f32],
        ahead: Upcoming,
        sums: &mut [f32],
    ) {
        let (routines, width) = (self.job.kernels.routines, self.job.node.values.len());
        let (skipped, sums) = (cells.start - self.first_cell, &mut sums[..width * kept.len()]);
        let stride = tile_stride(width);
        let product =
            PanelOperands { matrix: &self.tile[skipped * stride..], stride, panel: weights, ahead };
        match self.form {
            Form::Floats => routines.add_columns_times_panel(product, kept, sums),
            Form::NotFinite => routines.add_columns_times_nonzero(product, kept, sums),
            Form::Halves { fp16, gain } => {
                let matrix =
                    &bytemuck::cast_slice(self.tile)[skipped * width..][..cells.len() * width];
                let panel = &mut self.half_weights[..weights.len()];
                fp16.round(weights, gain, panel);
                fp16.add_columns_times_panel(
                    PanelOperands { matrix, stride: width, panel, ahead },
                    gain.recip(),
                    kept,
                    sums,
                );
            }
        }
    }
}

/// Clears the fraction of a positive float.
fn power_of_two_below(value: f32) -> f32 {
    f32::from_bits(value.to_bits() & f32::INFINITY.to_bits())
}

//! Rows of X in the NPU's type, in memory that no client can change.
//!
//! A row is converted when the first job needs it, and serves every later job, core and weight.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use ork_driver_api::{Host, Input, Variance};
use ork_timeline::Load;

use super::in_parallel;
use crate::checksum::SMALLEST_NORMAL;
use crate::host::{Rotation, Scaled};
use crate::plan::{Arithmetic, Depth};
use crate::weight::RowConverter;

pub struct Activations<'a> {
    x: Input<'a>,
    depth: &'a Depth,
    /// Whether the NPU reads X where it is, so that nothing is converted.
    is_in_place: bool,
    first: usize,
    /// The scale of each row that has been converted.
    scales: Vec<Option<Scaled>>,
    storage: &'a mut [u8],
}

impl<'a> Activations<'a> {
    pub fn new(
        x: Input<'a>,
        rows: Range<usize>,
        depth: &'a Depth,
        is_in_place: bool,
        storage: &'a mut Vec<u16>,
    ) -> Self {
        let halves = if is_in_place { 0 } else { rows.len() * depth.row_bytes() / 2 };
        if storage.len() < halves {
            // Growing it would hold the old rows and up to twice the new.
            *storage = Vec::new();
            *storage = vec![0; halves];
        }
        let scales = vec![is_in_place.then_some(Scaled::by(1.0)); rows.len()];
        Self {
            x,
            depth,
            is_in_place,
            first: rows.start,
            scales,
            storage: bytemuck::cast_slice_mut(storage),
        }
    }

    /// Converts those of `rows` that have not been.
    pub fn convert(&mut self, rows: impl Iterator<Item = usize>, host: &Host) {
        let (x, depth) = (self.x, self.depth);
        let mut is_wanted = vec![false; self.scales.len()];
        rows.for_each(|row| is_wanted[row - self.first] = true);
        let slots = self.storage.chunks_exact_mut(depth.row_bytes()).zip(&mut self.scales);
        let mut missing: Vec<_> = (self.first..)
            .zip(slots)
            .filter(|(row, (_, scale))| is_wanted[row - self.first] && scale.is_none())
            .collect();

        let bytes = missing.len() * depth.k * x.layout().element.bytes();
        host.note(
            Load::of(missing.len() * depth.k, depth.arithmetic.cycles()) + Load::traffic(bytes),
        );
        in_parallel(host.workers, &mut missing, bytes, |share| {
            let (mut converter, mut widened) = (RowConverter::default(), Vec::new());
            for (row, (out, scale)) in share {
                **scale = Some(if depth.arithmetic == Arithmetic::Exact {
                    let (values, padding) = out.split_at_mut(depth.k);
                    x.row::<i8>(*row).copy_to(bytemuck::cast_slice_mut(values));
                    padding.fill(0);
                    Scaled::by(1.0)
                } else {
                    converter.convert(depth, x.floats(*row, &mut widened), false, out)
                });
            }
        });
    }

    /// A converted row, with its padding.
    #[inline]
    pub fn row(&self, row: usize) -> &[u8] {
        assert!(!self.is_in_place);
        &self.storage[(row - self.first) * self.depth.row_bytes()..][..self.depth.row_bytes()]
    }

    /// An int8 row as the NPU had it, unless the client has changed an X that is in place.
    pub fn integers<'s>(&'s self, row: usize, scratch: &'s mut Vec<i8>) -> &'s [i8] {
        if !self.is_in_place {
            return bytemuck::cast_slice(self.row(row));
        }
        scratch.resize(self.depth.k, 0);
        self.x.row(row).copy_to(scratch);
        scratch
    }

    /// The same for an fp16 row, which is widened.
    pub fn floats<'s>(&'s self, row: usize, scratch: &'s mut Vec<f32>) -> &'s [f32] {
        if self.is_in_place {
            return self.x.row_as_f32(row, scratch);
        }
        scratch.resize(self.depth.padded(), 0.0);
        bytemuck::cast_slice::<u8, f16>(self.row(row)).convert_to_f32_slice(scratch);
        scratch
    }

    /// [`StagingError::x`](ork_driver_api::StagingError) for a row. It is 0 if no job used the row.
    pub fn error(&self, row: usize) -> Variance {
        let scaled = self.scales[row - self.first].unwrap_or_default();
        match self.depth.arithmetic {
            Arithmetic::Rotated => Rotation::new(self.depth.k).variance(scaled),
            // Nothing has scaled the row clear of the subnormals.
            Arithmetic::Half if self.is_in_place => {
                Variance { mean: SMALLEST_NORMAL.powi(2), excess: 0.0 }
            }
            _ => Variance::default(),
        }
    }

    #[inline]
    pub fn scale(&self, row: usize) -> f32 {
        self.scales[row - self.first].expect("a job's rows are converted before it starts").scale
    }
}

//! Rows of X in the NPU's type, in memory that no client can change.
//!
//! A row is converted when the first job needs it, and serves every later job, core and weight.

use std::ops::Range;

use ork_driver_api::{Input, Workers};

use super::in_parallel;
use crate::plan::{Arithmetic, Depth};
use crate::weight::RowConverter;

pub struct Activations<'a> {
    x: Input<'a>,
    depth: &'a Depth,
    /// Whether the NPU reads X where it is, so that nothing is converted.
    is_in_place: bool,
    first: usize,
    /// The scale of each row that has been converted.
    scales: Vec<Option<f32>>,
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
        storage.resize(storage.len().max(halves), 0);
        let scales = vec![is_in_place.then_some(1.0); rows.len()];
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
    pub fn convert(&mut self, rows: impl Iterator<Item = usize>, workers: &dyn Workers) {
        let (x, depth) = (self.x, self.depth);
        let mut is_wanted = vec![false; self.scales.len()];
        rows.for_each(|row| is_wanted[row - self.first] = true);
        let slots = self.storage.chunks_exact_mut(depth.row_bytes()).zip(&mut self.scales);
        let mut missing: Vec<_> = (self.first..)
            .zip(slots)
            .filter(|(row, (_, scale))| is_wanted[row - self.first] && scale.is_none())
            .collect();

        let bytes = missing.len() * depth.k * x.layout().element.bytes();
        in_parallel(workers, &mut missing, bytes, |share| {
            let (mut converter, mut widened) = (RowConverter::default(), Vec::new());
            for (row, (out, scale)) in share {
                **scale = Some(if depth.arithmetic == Arithmetic::Exact {
                    let (values, padding) = out.split_at_mut(depth.k);
                    x.row::<i8>(*row).copy_to(bytemuck::cast_slice_mut(values));
                    padding.fill(0);
                    1.0
                } else {
                    converter.convert(depth, x.row_as_f32(*row, &mut widened), false, out)
                });
            }
        });
    }

    /// A converted row, with its padding.
    #[inline]
    pub fn row(&self, row: usize) -> &[u8] {
        let row_bytes = self.depth.row_bytes();
        if !self.is_in_place {
            return &self.storage[(row - self.first) * row_bytes..][..row_bytes];
        }
        let layout = self.x.layout();
        assert!(row < layout.rows);
        // SAFETY: the row was just checked, and the view is borrowed.
        unsafe {
            std::slice::from_raw_parts(
                self.x.as_ptr().add(row * layout.stride),
                layout.columns * layout.element.bytes(),
            )
        }
    }

    #[inline]
    pub fn scale(&self, row: usize) -> f32 {
        self.scales[row - self.first].expect("a job's rows are converted before it starts")
    }
}

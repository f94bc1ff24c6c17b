//! After a job of products: its results are checked, scaled and written to Y.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::OnceLock;

use bytemuck::cast_slice;
use ork_timeline::{Load, cycles};

use super::activations::Activations;
use super::pass::{BoundProduct, Pass};
use super::results::{QUAD, Results, quads};
use super::verify::{self, DoubtfulRows};
use super::{Stop, in_parallel};
use crate::checksum::add_pair;
use crate::host;
use crate::plan::{Arithmetic, Depth, OutputBlock, Tile};

impl Pass<'_> {
    pub(super) fn collect(&self, results: &Results, products: &[BoundProduct]) -> Result<(), Stop> {
        let (job, x, depth) = (results.job(), &self.x, self.launcher.depth);
        let mut all_quads = Vec::new();
        for (index, tile) in job.tiles.iter().enumerate() {
            all_quads.extend(quads(0..tile.rows.len()).map(|quad| (index, quad)));
            let columns: usize = tile.outputs.iter().map(|block| block.columns.len()).sum();
            self.host.note(
                Load::of(tile.rows.len() * columns, cycles::SCALE)
                    + Load::of(tile.rows.len() * depth.padded(), cycles::CHECK)
                    + Load::traffic(4 * tile.rows.len() * columns),
            );
        }
        let (doubtful, wrong) = (&DoubtfulRows::new(self.launcher.engine), OnceLock::new());
        in_parallel(self.host.workers, &mut all_quads, job.output_bytes.iter().sum(), |share| {
            let mut space = WorkingSpace::default();
            let collected = share.chunk_by(|a, b| a.0 == b.0).try_for_each(|quads| {
                let tile = &job.tiles[quads[0].0];
                let product = &products[tile.product];
                let collector = Collector { tile, product, x, depth, results, doubtful };
                collector.quads(quads.iter().map(|(_, quad)| quad), &mut space)
            });
            if let Err(stop) = collected {
                wrong.get_or_init(|| stop);
            }
        });
        wrong.into_inner().map_or(Ok(()), Err)
    }
}

/// Writes and checks rows of one tile of Y. Its job is over, and no other worker has these rows.
struct Collector<'a> {
    tile: &'a Tile,
    product: &'a BoundProduct<'a>,
    x: &'a Activations<'a>,
    depth: &'a Depth,
    results: &'a Results<'a>,
    doubtful: &'a DoubtfulRows<'a>,
}

/// One worker's buffers.
#[derive(Default)]
struct WorkingSpace {
    /// Results, summed over their slices.
    sums: Vec<i32>,
    x_integers: Vec<i8>,
    x_floats: Vec<f32>,
    /// The totals of a quad's fp16 results, for each panel.
    totals: Vec<[[f64; 2]; QUAD]>,
}

impl Collector<'_> {
    fn quads<'b>(
        &self,
        mut quads: impl Iterator<Item = &'b Range<usize>>,
        space: &mut WorkingSpace,
    ) -> Result<(), Stop> {
        if self.depth.arithmetic == Arithmetic::Half {
            return quads.try_for_each(|quad| self.float_quad(quad, space));
        }
        // An exact check loses nothing by covering all the tile's panels at once.
        let panels = &self.product.panels[self.tile.panels.clone()];
        let mut weight_sum = Cow::from(&panels[0].checksum.integers);
        for panel in &panels[1..] {
            host::add_integers(weight_sum.to_mut(), &panel.checksum.integers);
        }
        quads.try_for_each(|quad| self.integer_quad(quad, &weight_sum, space))
    }

    fn integer_quad(
        &self,
        quad: &Range<usize>,
        weight_sum: &[i32],
        space: &mut WorkingSpace,
    ) -> Result<(), Stop> {
        let mut totals = [0i32; QUAD];
        for block in &self.tile.outputs {
            self.results.each_row(block, quad, &mut space.sums, |row, results| {
                let total = &mut totals[row - quad.start];
                *total = total.wrapping_add(self.write(block, row, results));
            });
        }
        quad.clone().zip(totals).try_for_each(|(row, total)| {
            let x = self.x.integers(self.input_row(row), &mut space.x_integers);
            verify::check_total(total, host::dot(x, weight_sum))
        })
    }

    /// Each panel is checked alone, since the tolerance grows with the number of columns.
    fn float_quad(&self, quad: &Range<usize>, space: &mut WorkingSpace) -> Result<(), Stop> {
        let WorkingSpace { sums, x_floats, totals, .. } = space;
        totals.clear();
        totals.resize(self.tile.panels.len(), Default::default());
        for block in &self.tile.outputs {
            let totals = &mut totals[block.panel - self.tile.panels.start];
            self.results.each_row(block, quad, sums, |row, results| {
                self.write(block, row, results);
                add_pair(
                    &mut totals[row - quad.start],
                    host::total_and_magnitude(cast_slice(results)),
                );
            });
        }
        for (index, row) in quad.clone().enumerate() {
            let x = self.x.floats(self.input_row(row), x_floats);
            for (panel, totals) in self.tile.panels.clone().zip(&*totals) {
                let verdict = self.product.panels[panel].checksum.judge(x, totals[index]);
                self.doubtful.settle(verdict, || self.recompute(panel, row, x, sums))?;
            }
        }
        Ok(())
    }

    /// Checks each of a panel's results in one row.
    fn recompute(
        &self,
        panel: usize,
        row: usize,
        x: &[f32],
        sums: &mut Vec<i32>,
    ) -> Result<(), Stop> {
        let weights = &self.product.panels[panel];
        self.tile.outputs.iter().filter(|block| block.panel == panel).try_for_each(|block| {
            self.results.try_each_row(block, row..row + 1, sums, |_, results| {
                verify::check_each(results, x, self.depth, weights, block.columns.start)
            })
        })
    }

    /// The row of X behind one of the tile's rows.
    fn input_row(&self, row: usize) -> usize {
        self.product.input_row(self.tile.rows.start + row)
    }

    /// Writes a block's part of a row of Y, and returns the total of its integer results.
    fn write(&self, block: &OutputBlock, row: usize, results: &[i32]) -> i32 {
        let (product, row) = (self.product, self.tile.rows.start + row);
        let (columns, scales) = product.panels[block.panel].outputs(&block.columns);
        let results = &results[..scales.len()];
        let scale = self.x.scale(product.input_row(row));
        // SAFETY: tiles do not overlap, and each worker has rows of its own.
        let floats = || unsafe { product.y.segment_mut(product.rows[row], columns.clone()) };
        match self.depth.arithmetic {
            Arithmetic::Exact => {
                // SAFETY: as above.
                unsafe { product.y.segment_mut(product.rows[row], columns.clone()) }
                    .copy_from_slice(results);
                host::total(results)
            }
            Arithmetic::Rotated => host::scale_integers(results, scales, scale, floats()),
            Arithmetic::Half => {
                host::scale_floats(cast_slice(results), scales, scale, floats());
                0
            }
        }
    }
}

//! After a job: its slices are added up, checked, scaled and written to Y.

use std::ops::Range;
use std::sync::OnceLock;
use std::time::Instant;

use bytemuck::{cast_slice, cast_slice_mut};

use super::activations::Activations;
use super::pass::{Pass, Product};
use super::stage::{Buffers, Flight};
use super::submitter::Elapsed;
use super::{Stop, in_parallel, verify};
use crate::host;
use crate::plan::{Arithmetic, CORES, Job, OutputBlock, Tile};
use crate::program::ATOM;

/// Rows that are collected together. In a cube, their atoms share a cache line.
const BAND: usize = 4;

impl Pass<'_> {
    pub(super) fn land(
        &mut self,
        Flight { ticket, job, products, outputs }: Flight,
    ) -> Result<(), Stop> {
        let elapsed = self.engine.submitter.wait(ticket)?;
        let start = Instant::now();
        if let Some(y) = &self.in_place.y {
            y.invalidate(&*self.engine.kernel)?;
        } else {
            for window in (0..CORES).filter(|&window| job.output_bytes[window] > 0) {
                outputs.of(window).invalidate(0..job.output_bytes[window])?;
            }
        }
        let outputs = self.in_place.y.is_none().then_some(&outputs);
        for task in job.tasks() {
            let product = &products[task.product];
            let results = verify::Results::new(task, outputs);
            if self.is_marking() {
                results.check_marker()?;
            }
            if self.depth.arithmetic == Arithmetic::Half {
                results.check_samples(product, &self.x, &self.depth.slices[task.slice])?;
            }
        }
        self.collect(&job, &products, outputs)?;
        self.record(&job, elapsed);
        self.timing.host += start.elapsed().as_secs_f64();
        Ok(())
    }

    fn collect(
        &self,
        job: &Job,
        products: &[Product],
        outputs: Option<&Buffers>,
    ) -> Result<(), Stop> {
        let collector =
            |tile| Collector::new(tile, products, &self.x, self.depth.arithmetic, outputs);
        let collectors: Vec<Collector> = job.tiles.iter().map(collector).collect();
        let mut bands = Vec::new();
        for collector in &collectors {
            let rows = collector.tile.rows.len();
            bands.extend((0..rows).step_by(BAND).map(|row| (collector, row..rows.min(row + BAND))));
        }
        let wrong = OnceLock::new();
        in_parallel(self.host.workers, &mut bands, job.output_bytes.iter().sum(), |share| {
            let mut sums = Vec::new();
            if let Err(stop) =
                share.iter().try_for_each(|(collector, band)| collector.band(band, &mut sums))
            {
                wrong.get_or_init(|| stop);
            }
        });
        wrong.into_inner().map_or(Ok(()), Err)
    }

    fn record(&mut self, job: &Job, Elapsed { wall, hardware }: Elapsed) {
        let is_simulated = self.engine.kernel.is_simulated();
        let device = match hardware {
            Some(time) => time.as_secs_f64() + job.submits as f64 * self.model.submit,
            None if is_simulated => job.device_time,
            None => wall.as_secs_f64(),
        };
        let timing = &mut self.timing;
        timing.device += device;
        timing.blocked += if is_simulated { device } else { wall.as_secs_f64() };
        timing.modelled_device += job.device_time;
        timing.modelled_host += job.stage_time + job.collect_time;
        timing.cores = timing.cores.max(job.chains.len());
        timing.longest_chain =
            job.chains.iter().map(Vec::len).fold(timing.longest_chain, usize::max);
    }
}

/// Writes one tile of Y.
struct Collector<'a> {
    tile: &'a Tile,
    product: &'a Product<'a>,
    x: &'a Activations<'a>,
    arithmetic: Arithmetic,
    /// Absent when the NPU has written Y itself.
    outputs: Option<&'a Buffers>,
    /// For int8, the sum of the tile's columns of weights.
    weight_sum: Vec<i32>,
}

impl<'a> Collector<'a> {
    fn new(
        tile: &'a Tile,
        products: &'a [Product],
        x: &'a Activations,
        arithmetic: Arithmetic,
        outputs: Option<&'a Buffers>,
    ) -> Self {
        let product = &products[tile.product];
        let panels = &product.panels[tile.panels.clone()];
        let mut weight_sum = panels[0].sum.clone();
        panels[1..].iter().for_each(|panel| host::add_integers(&mut weight_sum, &panel.sum));
        Self { tile, product, x, arithmetic, outputs, weight_sum }
    }

    /// Finishes some of the tile's rows. `sums` is working space.
    fn band(&self, band: &Range<usize>, sums: &mut Vec<i32>) -> Result<(), Stop> {
        let mut totals = [0i32; BAND];
        for block in &self.tile.outputs {
            let width = block.columns.len();
            let is_cube = block.strips[0].cube_rows.is_some();
            if is_cube {
                self.gather_cubes(block, band.start, sums);
            }
            for (index, row) in band.clone().enumerate() {
                let results = match self.outputs {
                    None => verify::y_row(self.product, self.tile.rows.start + row),
                    Some(_) if is_cube => &sums[index * width..][..width],
                    Some(_) => self.add_rows(block, row, sums),
                };
                totals[index] = totals[index].wrapping_add(self.write(block, row, results));
            }
        }
        if self.arithmetic == Arithmetic::Half {
            return Ok(());
        }
        band.clone().zip(totals).try_for_each(|(row, total)| {
            let x = self.x.row(self.product.input_row(self.tile.rows.start + row));
            verify::check_total(total, cast_slice(x), &self.weight_sum)
        })
    }

    /// One row of a block, summed over its slices.
    fn add_rows<'s>(
        &'s self,
        block: &OutputBlock,
        row: usize,
        sums: &'s mut Vec<i32>,
    ) -> &'s [i32] {
        let mut parts = block
            .strips
            .iter()
            .map(|strip| self.words(block, strip.locate(row).0, strip.row_bytes));
        let first = parts.next().expect("K has a slice");
        if block.strips.len() == 1 {
            return first;
        }
        first.clone_into(sums);
        match self.arithmetic {
            Arithmetic::Half => {
                parts.for_each(|part| host::add_floats(cast_slice_mut(sums), cast_slice(part)))
            }
            _ => parts.for_each(|part| host::add_integers(sums, part)),
        }
        sums
    }

    /// A band of a block as rows, summed over its slices.
    fn gather_cubes(&self, block: &OutputBlock, first_row: usize, sums: &mut Vec<i32>) {
        let atoms = block.columns.len() * 4 / ATOM;
        sums.clear();
        sums.resize(BAND * block.columns.len(), 0);
        for strip in &block.strips {
            let (start, step) = strip.locate(first_row);
            let cube = self.words(block, start, (atoms - 1) * step + BAND * ATOM);
            match self.arithmetic {
                Arithmetic::Half => {
                    host::gather_floats(cast_slice_mut(sums), cast_slice(cube), step / ATOM)
                }
                _ => host::gather_integers(sums, cube, step / ATOM),
            }
        }
    }

    fn words(&self, block: &OutputBlock, start: usize, bytes: usize) -> &[i32] {
        let memory =
            self.outputs.expect("the results are in the job's buffers").of(block.window).memory();
        // SAFETY: the job is over, and the buffer is still its own.
        cast_slice(unsafe { memory.bytes(start..start + bytes) })
    }

    /// Writes a block's part of a row of Y, and returns the total of its integer results.
    fn write(&self, block: &OutputBlock, row: usize, results: &[i32]) -> i32 {
        let (product, row) = (self.product, self.tile.rows.start + row);
        let panel = &product.panels[block.panel];
        let scales = &panel.scales[block.columns.start..block.columns.end.min(panel.scales.len())];
        let first = panel.columns.start + block.columns.start;
        let (columns, results) = (first..first + scales.len(), &results[..scales.len()]);
        let scale = self.x.scale(product.input_row(row));
        // SAFETY: tiles do not overlap, and each worker has rows of its own.
        let floats = || unsafe { product.y.segment_mut(product.rows[row], columns.clone()) };
        match self.arithmetic {
            _ if self.outputs.is_none() => host::total(results),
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

//! After a job: its slices are added up, checked, scaled and written to Y.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytemuck::{cast_slice, cast_slice_mut};

use super::activations::Activations;
use super::pass::{Pass, Product};
use super::stage::{Buffers, Flight};
use super::submitter::Elapsed;
use super::{Stop, in_parallel, verify};
use crate::checksum::{Verdict, add_pair};
use crate::host;
use crate::plan::{Arithmetic, CORES, Depth, Job, OutputBlock, Tile};
use crate::program::ATOM;

/// Rows that are collected together. In a cube, their atoms share a cache line.
const BAND: usize = 4;
/// The most rows of one panel that are computed again for one job. Operands that put every row in
/// doubt would otherwise have the CPU repeat all the NPU's work.
const MOST_RECOMPUTED_ROWS: usize = 4;

impl Pass<'_> {
    pub(super) fn land(
        &mut self,
        Flight { ticket, job, products, outputs }: Flight,
    ) -> Result<(), Stop> {
        let elapsed = self.engine.submitter.wait(ticket)?;
        let start = Instant::now();
        // A Y that is in place is synced and checked once, after the last job of the call.
        if self.in_place.y.is_none() {
            for window in (0..CORES).filter(|&window| job.output_bytes[window] > 0) {
                outputs.of(window).invalidate(0..job.output_bytes[window])?;
            }
            if self.is_marking() {
                // SAFETY: the job is over, and its buffers are held here.
                job.tasks().try_for_each(|task| unsafe { verify::check_marker(task, &outputs) })?;
            }
            self.collect(&job, &products, &outputs)?;
        }
        self.record(&job, elapsed);
        self.timing.host += start.elapsed().as_secs_f64();
        Ok(())
    }

    fn collect(&self, job: &Job, products: &[Product], outputs: &Buffers) -> Result<(), Stop> {
        let mut bands = Vec::new();
        for (index, tile) in job.tiles.iter().enumerate() {
            let rows = tile.rows.len();
            bands.extend((0..rows).step_by(BAND).map(|row| (index, row..rows.min(row + BAND))));
        }
        let (x, depth, doubts, wrong) =
            (&self.x, self.depth, &AtomicUsize::new(0), OnceLock::new());
        in_parallel(self.host.workers, &mut bands, job.output_bytes.iter().sum(), |share| {
            let mut space = WorkingSpace::default();
            let collected = share.chunk_by(|a, b| a.0 == b.0).try_for_each(|bands| {
                let tile = &job.tiles[bands[0].0];
                let product = &products[tile.product];
                let collector = Collector { tile, product, x, depth, outputs, doubts };
                collector.bands(bands.iter().map(|(_, band)| band), &mut space)
            });
            if let Err(stop) = collected {
                wrong.get_or_init(|| stop);
            }
        });
        self.engine.doubtful_rows.fetch_add(doubts.load(Relaxed), Relaxed);
        wrong.into_inner().map_or(Ok(()), Err)
    }

    fn record(&mut self, job: &Job, Elapsed { wall, round_trip, hardware }: Elapsed) {
        let is_simulated = self.engine.kernel.is_simulated();
        let device = match hardware {
            Some(time) => time.as_secs_f64() + job.submits as f64 * self.model.submit,
            None if is_simulated => job.device_time,
            None => wall.as_secs_f64(),
        };
        let timing = &mut self.timing;
        timing.device += device;
        timing.round_trip += if is_simulated { device } else { round_trip.as_secs_f64() };
        timing.modelled_device += job.device_time;
        timing.modelled_host += job.stage_time + job.collect_time;
        timing.cores = timing.cores.max(job.chains.len());
        timing.longest_chain =
            job.chains.iter().map(Vec::len).fold(timing.longest_chain, usize::max);
    }
}

/// Writes and checks rows of one tile of Y. Its job is over, and no other worker has these rows.
struct Collector<'a> {
    tile: &'a Tile,
    product: &'a Product<'a>,
    x: &'a Activations<'a>,
    depth: &'a Depth,
    outputs: &'a Buffers,
    /// How many of the job's fp16 rows have been in doubt.
    doubts: &'a AtomicUsize,
}

/// One worker's buffers.
#[derive(Default)]
struct WorkingSpace {
    /// Results, summed over their slices.
    sums: Vec<i32>,
    x_integers: Vec<i8>,
    x_floats: Vec<f32>,
    /// The totals of a band's fp16 results, for each panel.
    totals: Vec<[[f64; 2]; BAND]>,
}

impl Collector<'_> {
    fn bands<'b>(
        &self,
        mut bands: impl Iterator<Item = &'b Range<usize>>,
        space: &mut WorkingSpace,
    ) -> Result<(), Stop> {
        if self.depth.arithmetic == Arithmetic::Half {
            return bands.try_for_each(|band| self.float_band(band, space));
        }
        // An exact check loses nothing by covering all the tile's panels at once.
        let panels = &self.product.panels[self.tile.panels.clone()];
        let mut weight_sum = Cow::from(&panels[0].checksum.integers);
        for panel in &panels[1..] {
            host::add_integers(weight_sum.to_mut(), &panel.checksum.integers);
        }
        bands.try_for_each(|band| self.integer_band(band, &weight_sum, space))
    }

    fn integer_band(
        &self,
        band: &Range<usize>,
        weight_sum: &[i32],
        space: &mut WorkingSpace,
    ) -> Result<(), Stop> {
        let mut totals = [0i32; BAND];
        for block in &self.tile.outputs {
            self.each_row(block, band, &mut space.sums, |row, results| {
                let total = &mut totals[row - band.start];
                *total = total.wrapping_add(self.write(block, row, results));
            });
        }
        band.clone().zip(totals).try_for_each(|(row, total)| {
            let x = self.x.integers(self.input_row(row), &mut space.x_integers);
            verify::check_total(total, x, weight_sum)
        })
    }

    /// Each panel is checked alone, since the tolerance grows with the number of columns.
    fn float_band(&self, band: &Range<usize>, space: &mut WorkingSpace) -> Result<(), Stop> {
        let WorkingSpace { sums, x_floats, totals, .. } = space;
        totals.clear();
        totals.resize(self.tile.panels.len(), Default::default());
        for block in &self.tile.outputs {
            let totals = &mut totals[block.panel - self.tile.panels.start];
            self.each_row(block, band, sums, |row, results| {
                self.write(block, row, results);
                add_pair(
                    &mut totals[row - band.start],
                    host::total_and_magnitude(cast_slice(results)),
                );
            });
        }
        for (index, row) in band.clone().enumerate() {
            let x = self.x.floats(self.input_row(row), x_floats);
            for (panel, totals) in self.tile.panels.clone().zip(&*totals) {
                match self.product.panels[panel].checksum.judge(x, totals[index]) {
                    Verdict::Doubtful
                        if self.doubts.fetch_add(1, Relaxed) < MOST_RECOMPUTED_ROWS =>
                    {
                        self.recompute(panel, band, row, x, sums)?;
                    }
                    Verdict::Right | Verdict::Doubtful => {}
                    Verdict::Wrong { expected } => {
                        let [total, _] = totals[index];
                        let what =
                            format!("a row of fp16 results adds up to {total}, not {expected}");
                        return Err(Stop::Wrong(what));
                    }
                }
            }
        }
        Ok(())
    }

    /// Checks each of a panel's results in one row of a band.
    fn recompute(
        &self,
        panel: usize,
        band: &Range<usize>,
        row: usize,
        x: &[f32],
        sums: &mut Vec<i32>,
    ) -> Result<(), Stop> {
        let (weights, mut checked) = (&self.product.panels[panel], Ok(()));
        for block in self.tile.outputs.iter().filter(|block| block.panel == panel) {
            self.each_row(block, band, sums, |visited, results| {
                if visited == row && checked.is_ok() {
                    let first = block.columns.start;
                    checked =
                        verify::check_each(cast_slice(results), x, self.depth, weights, first);
                }
            });
        }
        checked
    }

    /// The row of X behind one of the tile's rows.
    fn input_row(&self, row: usize) -> usize {
        self.product.input_row(self.tile.rows.start + row)
    }

    /// Shows `visit` a block's results in each row of a band. `sums` is working space.
    fn each_row(
        &self,
        block: &OutputBlock,
        band: &Range<usize>,
        sums: &mut Vec<i32>,
        mut visit: impl FnMut(usize, &[i32]),
    ) {
        if self.depth.is_cube {
            self.gather_cubes(block, band.start, sums);
            band.clone()
                .zip(sums.chunks(block.columns.len()))
                .for_each(|(row, results)| visit(row, results));
        } else {
            band.clone().for_each(|row| visit(row, self.add_rows(block, row, sums)));
        }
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
        match self.depth.arithmetic {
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
            match self.depth.arithmetic {
                Arithmetic::Half => {
                    host::gather_floats(cast_slice_mut(sums), cast_slice(cube), step / ATOM)
                }
                _ => host::gather_integers(sums, cube, step / ATOM),
            }
        }
    }

    fn words(&self, block: &OutputBlock, start: usize, bytes: usize) -> &[i32] {
        let memory = self.outputs.of(block.window).memory();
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

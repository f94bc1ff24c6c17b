//! Runs a chain of row operators. A thread takes a few units through all the nodes, and then the
//! next few, so that what passes between the nodes stays in its cache.

use std::cell::RefCell;
use std::ops::Range;

use ork_cpu::RowSource;
use ork_cpu_operators::Operators;
use ork_driver_api::{Cancelled, Input, Pacer};
use ork_graph::View;
use ork_planner::Chain;

use super::bindings::{Band, Bindings};
use super::indices::Indices;
use crate::session::program::Program;

/// The nanoseconds that a band should take: enough to make light of binding each node's operands,
/// and little enough for its rows to stay in the first-level cache.
const BAND_TIME: f32 = 3_000.0;
/// A band has one unit, or else takes no more scratch memory than this.
const BAND_BYTES: usize = 32 << 10;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "reached through pointers")] [u8; 64]);

thread_local! {
    static SCRATCH: RefCell<Vec<CacheLine>> = const { RefCell::new(Vec::new()) };
}

pub struct ChainRunner<'r> {
    chain: &'r Chain,
    program: &'r Program,
    bindings: &'r Bindings<'r>,
    indices: &'r Indices<'r>,
    operators: Operators,
    unit_time: f32,
}

/// A chain, and the X of which each of its units computes a row.
pub struct Source<'r>(pub ChainRunner<'r>, pub &'r View);

impl<'r> ChainRunner<'r> {
    pub fn new(
        chain: &'r Chain,
        program: &'r Program,
        bindings: &'r Bindings,
        indices: &'r Indices,
        operators: Operators,
    ) -> Self {
        let time: f32 = chain.nodes.iter().map(|&node| program.costs[node].time).sum();
        Self { chain, program, bindings, indices, operators, unit_time: time / chain.units as f32 }
    }

    pub fn run(&self, pacer: &mut Pacer) -> Result<(), Cancelled> {
        let units = self.chain.units;
        let job_time = pacer.job_time(self.unit_time * units as f32).max(BAND_TIME);
        let per_job = Pacer::count(job_time / self.unit_time).min(units);
        pacer.run(units.div_ceil(per_job), per_job as f32 * self.unit_time, &|job| {
            let units = job * per_job..units.min((job + 1) * per_job);
            // SAFETY: each unit belongs to one job.
            unsafe { self.run_units(units, false, &mut |_| {}) };
        })
    }

    /// Computes some units, and calls `after` with each band of them.
    ///
    /// # Safety
    /// No other thread is computing the same units.
    unsafe fn run_units(&self, units: Range<usize>, is_source: bool, after: &mut dyn FnMut(&Band)) {
        let unit_bytes = self.chain.unit_bytes;
        let per_band =
            Pacer::count(BAND_TIME / self.unit_time).min(BAND_BYTES / unit_bytes.max(1)).max(1);
        SCRATCH.with_borrow_mut(|scratch| {
            let lines = (per_band * unit_bytes).div_ceil(size_of::<CacheLine>());
            scratch.resize(lines.max(scratch.len()), CacheLine([0; 64]));
            for first in units.clone().step_by(per_band) {
                let units = first..units.end.min(first + per_band);
                let band = Band { units, scratch: scratch.as_mut_ptr().cast(), is_source };
                // SAFETY: passed on to the caller.
                self.chain.nodes.iter().for_each(|&node| unsafe { self.run_node(node, &band) });
                after(&band);
            }
        });
    }

    /// # Safety
    /// As [`ChainRunner::run_units`], and the band's scratch has room for its slots.
    unsafe fn run_node(&self, index: usize, band: &Band) {
        let node = &self.program.graph.nodes[index];
        let per_unit = ork_planner::rows(node) / self.chain.units;
        let rows = band.units.start * per_unit..band.units.end * per_unit;
        let result =
            self.bindings.with_operands(index, self.indices, Some(band), |inputs, output| {
                // SAFETY: the node was checked, and its views are bound to memory that is borrowed for
                // the run. The planner fuses away only what is touched row by row, and keeps each
                // unit's bytes from the others.
                unsafe { self.operators.run_rows(&node.operator, inputs, output, rows) }
            });
        result.expect("the indices are a private copy that has been checked");
    }
}

impl RowSource for Source<'_> {
    fn row_time(&self) -> f32 {
        self.0.unit_time
    }

    unsafe fn produce(&self, rows: Range<usize>, take: &mut dyn FnMut(&Input)) {
        let Self(runner, x) = self;
        let mut lend = |band: &Band| {
            let (start, layout, _) = runner.bindings.matrix(x, band.units.clone(), Some(band));
            // SAFETY: these rows of X have just been written, and stay until the next band.
            take(&unsafe { Input::from_raw(start, layout, None) });
        };
        // SAFETY: no other thread has the same rows, and so the same units.
        unsafe { runner.run_units(rows, true, &mut lend) };
    }
}

//! Runs a chain of row operators. A thread takes a few units through all the nodes, and then the
//! next few, so that what passes between the nodes stays in its cache.

use std::cell::RefCell;
use std::ops::Range;

use ork_cpu::RowSource;
use ork_cpu_operators::Operators;
use ork_driver_api::{Cancelled, Input, Pacer};
use ork_graph::View;
use ork_planner::Chain;

use super::bindings::{Bindings, CacheLine, Fusion, Scratch};
use super::indices::Indices;
use crate::session::program::Program;

/// The nanoseconds that a batch of units should take: enough to make light of binding each node's
/// operands, and little enough for its rows to stay in the first-level cache.
const BATCH_TIME: f32 = 3_000.0;
/// A batch has one unit, or else takes no more scratch memory than this.
pub const BATCH_BYTES: usize = 32 << 10;

thread_local! {
    static SCRATCH: RefCell<Vec<CacheLine>> = const { RefCell::new(Vec::new()) };
}

pub struct ChainRunner<'r> {
    pub chain: &'r Chain,
    program: &'r Program,
    bindings: &'r Bindings<'r>,
    indices: &'r Indices<'r>,
    operators: Operators,
    /// In nanoseconds.
    pub unit_time: f32,
}

/// A chain, and the X of which each of its units computes a row.
#[derive(Clone, Copy)]
pub struct Source<'r> {
    pub runner: &'r ChainRunner<'r>,
    pub x: &'r View,
    /// The row of X that a call to the driver counts from.
    pub first_row: usize,
}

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
        let job_time = pacer.job_time(self.unit_time * units as f32).max(BATCH_TIME);
        let per_job = Pacer::count(job_time / self.unit_time).min(units);
        pacer.run(units.div_ceil(per_job), per_job as f32 * self.unit_time, &|job| {
            let units = job * per_job..units.min((job + 1) * per_job);
            // SAFETY: each unit belongs to one job.
            unsafe { self.run_units(units, None) };
        })
    }

    /// Computes some units. `results` has them of the products before the chain, unless those are stored.
    ///
    /// # Safety
    /// No other thread is computing the same units.
    pub unsafe fn run_units(&self, units: Range<usize>, results: Option<Scratch>) {
        // SAFETY: passed on to the caller.
        unsafe { self.in_batches(units, Fusion { results, ..Fusion::default() }, &mut |_, _| {}) }
    }

    /// The same, where each unit computes a row of `x`, which is lent to `take`.
    ///
    /// # Safety
    /// As [`ChainRunner::run_units`].
    pub unsafe fn produce(
        &self,
        x: &View,
        units: Range<usize>,
        results: Option<Scratch>,
        take: &mut dyn FnMut(&Input),
    ) {
        let mut lend = |units, fusion: &Fusion| {
            let (start, layout, _) = self.bindings.matrix(x, units, fusion);
            // SAFETY: these rows of X have just been written, and stay until the next batch.
            take(&unsafe { Input::from_raw(start, layout, None) });
        };
        // SAFETY: passed on to the caller.
        unsafe {
            self.in_batches(units, Fusion { chain: None, is_source: true, results }, &mut lend)
        }
    }

    /// # Safety
    /// As [`ChainRunner::run_units`].
    unsafe fn in_batches(
        &self,
        units: Range<usize>,
        fusion: Fusion,
        after: &mut dyn FnMut(Range<usize>, &Fusion),
    ) {
        let unit_bytes = self.chain.unit_bytes;
        let per_batch =
            Pacer::count(BATCH_TIME / self.unit_time).min(BATCH_BYTES / unit_bytes.max(1)).max(1);
        for first in units.clone().step_by(per_batch) {
            let batch = first..units.end.min(first + per_batch);
            Scratch::lend(&SCRATCH, &batch, unit_bytes, |scratch| {
                let fusion = Fusion { chain: Some(scratch), ..fusion };
                // SAFETY: passed on to the caller.
                self.chain
                    .nodes
                    .iter()
                    .for_each(|&node| unsafe { self.run_node(node, &batch, &fusion) });
                after(batch.clone(), &fusion);
            });
        }
    }

    /// # Safety
    /// As [`ChainRunner::run_units`], and the fusion has scratch for these units.
    unsafe fn run_node(&self, index: usize, units: &Range<usize>, fusion: &Fusion) {
        let node = &self.program.graph.nodes[index];
        let per_unit = ork_planner::rows(node) / self.chain.units;
        let rows = units.start * per_unit..units.end * per_unit;
        let result =
            self.bindings.with_operands(index, self.indices.of(index), fusion, |inputs, output| {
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
        self.runner.unit_time
    }

    unsafe fn produce(&self, rows: Range<usize>, take: &mut dyn FnMut(&Input)) {
        let units = self.first_row + rows.start..self.first_row + rows.end;
        // SAFETY: no other thread has the same rows, and so the same units.
        unsafe { self.runner.produce(self.x, units, None, take) };
    }
}

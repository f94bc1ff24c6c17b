//! The host's work on one band between two of its jobs.
//!
//! A thread takes a few rows of the previous products' results, judges them, runs the next chain on
//! them, and puts the rows that it gives for the next products. None of that leaves its cache.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::OnceLock;

use ork_driver_api::{Band, Fault, Input, Output, Pacer};
use ork_graph::View;
use ork_guard::{Guard, Watcher};
use parking_lot::Mutex;

use super::bindings::{Bindings, CacheLine, Fusion, Scratch};
use super::rows::{BATCH_BYTES, ChainRunner};

/// The rows in one of the pool's jobs. Any band's `rows_together` divides it.
const JOB_ROWS: usize = 4;
/// Roughly the nanoseconds to take a result, and to put an element of X.
const ELEMENT_TIME: [f32; 2] = [0.3, 1.5];

thread_local! {
    static RESULTS: RefCell<Vec<CacheLine>> = const { RefCell::new(Vec::new()) };
}

/// One step, as all its bands and threads see it. It has a chain, products, or both.
pub struct Phase<'s> {
    pub chain: Option<ChainRunner<'s>>,
    /// The products' X.
    pub x: Option<&'s View>,
    pub ys: Vec<&'s View>,
    pub guards: Vec<Guard<'s>>,
}

/// A phase's products for one band.
pub type Products<'p> = (&'p Phase<'p>, &'p dyn Band);

pub struct Pass<'p> {
    pub bindings: &'p Bindings<'p>,
    /// The band's tokens. Rows are counted as tokens are, except by the band itself.
    pub tokens: Range<usize>,
    /// The products whose results are taken.
    pub previous: Option<Products<'p>>,
    pub chain: Option<&'p ChainRunner<'p>>,
    /// The products whose X is put.
    pub next: Option<Products<'p>>,
}

/// A row of one of the previous products that missed its precision.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Miss {
    pub product: usize,
    pub row: usize,
}

impl Pass<'_> {
    /// Runs every row, and returns the misses in order. What was computed from those is wrong.
    pub fn run(&self, pacer: &mut Pacer) -> Result<Vec<Miss>, Fault> {
        let (misses, fault) = (Mutex::new(Vec::new()), OnceLock::new());
        let result_bytes = self.chain.map_or(0, |runner| runner.chain.result_bytes);
        let together = match self.previous {
            Some((_, band)) if JOB_ROWS * result_bytes > BATCH_BYTES => band.rows_together(),
            _ => JOB_ROWS,
        };
        let jobs = self.tokens.len().div_ceil(JOB_ROWS);
        pacer.run(jobs, JOB_ROWS as f32 * self.row_time(), &|job| {
            let first = self.tokens.start + job * JOB_ROWS;
            for first in (first..self.tokens.end.min(first + JOB_ROWS)).step_by(together) {
                let rows = first..self.tokens.end.min(first + together);
                Scratch::lend(&RESULTS, &rows, result_bytes, |scratch| {
                    let results = self.previous.and(self.chain).map(|_| scratch);
                    // SAFETY: each row belongs to one job, and the scratch is for these rows.
                    match unsafe { self.take_and_judge(&rows, results, &misses) } {
                        // SAFETY: as above.
                        Ok(()) => unsafe { self.feed(rows.clone(), results) },
                        Err(found) => drop(fault.set(found)),
                    }
                });
            }
        })?;
        let mut misses = misses.into_inner();
        misses.sort_unstable();
        fault.into_inner().map_or(Ok(misses), Err)
    }

    /// Writes some rows of products' results: to their slots in `results`, and otherwise to where
    /// they are stored.
    ///
    /// # Safety
    /// No other thread has these rows, and any scratch is for them.
    pub unsafe fn take(
        &self,
        (phase, band): Products,
        rows: &Range<usize>,
        results: Option<Scratch>,
    ) -> Result<Vec<Output<'_>>, Fault> {
        let output = |y: &&View| {
            let (start, layout, _) =
                self.bindings.matrix(y, rows.clone(), &Fusion { results, ..Fusion::default() });
            // SAFETY: the view was checked and is bound for the run. In a segment, each token's part
            // of it is that token's alone.
            unsafe { Output::from_raw(start, layout, None) }
        };
        let mut ys = Vec::from_iter(phase.ys.iter().map(output));
        band.take(rows.start - self.tokens.start..rows.end - self.tokens.start, &mut ys)?;
        Ok(ys)
    }

    /// # Safety
    /// As [`Pass::take`].
    unsafe fn take_and_judge(
        &self,
        rows: &Range<usize>,
        results: Option<Scratch>,
        misses: &Mutex<Vec<Miss>>,
    ) -> Result<(), Fault> {
        let Some(previous @ (phase, band)) = self.previous else { return Ok(()) };
        // SAFETY: passed on to the caller.
        let ys = unsafe { self.take(previous, rows, results) }?;
        for (product, (guard, y)) in phase.guards.iter().zip(&ys).enumerate() {
            for row in rows.clone() {
                let staging = band.staging_error(product, row - self.tokens.start);
                if guard.misses(row, y.written().row(row - rows.start), staging) {
                    misses.lock().push(Miss { product, row });
                }
            }
        }
        Ok(())
    }

    /// Runs the chain on some rows, and puts the next products' rows of X.
    ///
    /// # Safety
    /// As [`Pass::take`].
    pub unsafe fn feed(&self, rows: Range<usize>, results: Option<Scratch>) {
        let Some((Phase { x: Some(x), guards, .. }, band)) = self.next else {
            // SAFETY: passed on to the caller.
            self.chain.inspect(|chain| unsafe { chain.run_units(rows, results) });
            return;
        };
        let (mut watcher, mut row) = (Watcher::new(guards), rows.start);
        let mut put = |x: &Input| {
            watcher.watch(row, x);
            band.put(row - self.tokens.start, x);
            row += x.layout().rows;
        };
        if let Some(chain) = self.chain {
            // SAFETY: passed on to the caller.
            unsafe { chain.produce(x, rows, results, &mut put) };
        } else {
            let (start, layout, _) = self.bindings.matrix(x, rows, &Fusion::default());
            // SAFETY: the view was checked, and is bound to memory that is borrowed for the run.
            put(&unsafe { Input::from_raw(start, layout, None) });
        }
    }

    fn row_time(&self) -> f32 {
        let columns = |view: &View| view.layout.sizes[0] as f32;
        let results: f32 =
            self.previous.iter().flat_map(|(phase, _)| &phase.ys).map(|y| columns(y)).sum();
        let x = self.next.and_then(|(phase, _)| phase.x).map_or(0.0, columns);
        self.chain.map_or(0.0, |chain| chain.unit_time)
            + results * ELEMENT_TIME[0]
            + x * ELEMENT_TIME[1]
    }
}

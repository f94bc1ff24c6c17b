//! Checks on every job in service.
//!
//! They compare the NPU's raw sums with the very operands that it was given, so neither rounding
//! nor a client's values can fail them. Operands used in place are the exception, and a product that
//! fails with those is run again on copies before the NPU is blamed.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use ork_driver_api::{Output, SharedSlice, Workers};

use super::planned::PlannedTask;
use super::{Engine, Stop, in_parallel};
use crate::checksum::{Verdict, recompute};
use crate::host;
use crate::plan::{Arithmetic, Depth};
use crate::weight::Panel;

/// The most rows of one panel that are computed again for one job. Operands that put every row in
/// doubt would otherwise have the CPU repeat all the NPU's work.
const MOST_RECOMPUTED_ROWS: usize = 4;

/// Counts the rows of one job's fp16 results that are in doubt.
pub struct DoubtfulRows<'a> {
    engine: &'a Engine,
    count: AtomicUsize,
}

impl<'a> DoubtfulRows<'a> {
    pub fn new(engine: &'a Engine) -> Self {
        Self { engine, count: AtomicUsize::new(0) }
    }

    /// Acts on a row's verdict. `recompute` checks each of its results.
    #[inline]
    pub fn settle(
        &self,
        verdict: Verdict,
        recompute: impl FnOnce() -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        match verdict {
            Verdict::Right => Ok(()),
            Verdict::Doubtful => {
                self.engine.doubtful_rows.fetch_add(1, Relaxed);
                let is_few = self.count.fetch_add(1, Relaxed) < MOST_RECOMPUTED_ROWS;
                if is_few { recompute() } else { Ok(()) }
            }
            Verdict::Wrong { total, expected } => Err(Stop::Wrong(format!(
                "a row of fp16 results adds up to {total}, not {expected}"
            ))),
        }
    }
}

/// A row of int8 results adds up to that row of X times the sum of the weights, exactly.
pub fn check_total(total: i32, expected: i32) -> Result<(), Stop> {
    if total == expected {
        return Ok(());
    }
    Err(Stop::Wrong(format!("a row of int8 results adds up to {total}, not {expected}")))
}

/// Computes some fp16 results of row `x` again, from column `first` of a panel on.
pub fn check_each(
    results: &[f32],
    x: &[f32],
    depth: &Depth,
    panel: &Panel,
    first: usize,
) -> Result<(), Stop> {
    let mut weights = vec![0.0; depth.padded()];
    (first..).zip(results).try_for_each(|(column, &result)| {
        panel.read_column(depth, column, &mut weights);
        recompute(x, &weights, result)
            .map_err(|expected| Stop::Wrong(format!("an fp16 result is {result}, not {expected}")))
    })
}

/// Whether a Y that the NPU has written in place agrees with its checksums. A doubt is settled by
/// the run on copies.
pub fn is_right_in_place(planned: &PlannedTask, workers: &dyn Workers) -> bool {
    let (PlannedTask { task, x, depth, .. }, n) = (planned, planned.task.shape.weight.n);
    let checksum = &planned.resident.expect("only resident weights suit").experts[0][0].checksum;
    let is_right = AtomicBool::new(true);
    for start in (0..task.shape.m).step_by(depth.rows_per_pass()) {
        let mut rows: Vec<usize> = (start..task.shape.m).take(depth.rows_per_pass()).collect();
        let (bytes, y) = (rows.len() * (depth.row_bytes() + 4 * n), &task.y);
        in_parallel(workers, &mut rows, bytes, |share| {
            let (mut integers, mut floats, mut results) =
                (vec![0; depth.k], Vec::new(), vec![0; n]);
            let agrees = |&row: &usize| {
                result_words(y, row).copy_to(&mut results);
                if depth.arithmetic == Arithmetic::Exact {
                    x.row(row).copy_to(&mut integers);
                    host::total(&results) == host::dot(&integers, &checksum.integers)
                } else {
                    let totals = host::total_and_magnitude(bytemuck::cast_slice(&results));
                    checksum.judge(x.row_as_f32(row, &mut floats), totals) == Verdict::Right
                }
            };
            is_right.fetch_and(share.iter().all(agrees), Relaxed);
        });
    }
    is_right.into_inner()
}

/// A row of Y, whether of i32 or of f32.
fn result_words<'a>(y: &'a Output, row: usize) -> SharedSlice<'a, i32> {
    let layout = y.layout();
    assert!(row < layout.rows && layout.element.bytes() == size_of::<i32>());
    let start = y.as_mut_ptr().wrapping_add(row * layout.stride);
    // SAFETY: the row is in Y, and its elements have the size and alignment of an i32.
    unsafe { SharedSlice::from_raw(NonNull::new_unchecked(start).cast(), layout.columns) }
}

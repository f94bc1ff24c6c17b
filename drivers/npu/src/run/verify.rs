//! Checks on every job in service.
//!
//! They compare the NPU's raw sums with the very operands that it was given, so neither rounding
//! nor a client's values can fail them. Operands used in place are the exception, and a product that
//! fails with those is run again on copies before the NPU is blamed.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ork_driver_api::Workers;

use super::activations::copy_integers;
use super::member::Member;
use super::stage::{Buffers, MARKER};
use super::{Stop, in_parallel};
use crate::checksum::{Verdict, recompute};
use crate::host;
use crate::plan::{Arithmetic, Depth, Task};
use crate::weight::Panel;

/// A row of int8 results adds up to that row of X times the sum of the weights, exactly.
pub fn check_total(total: i32, x: &[i8], weight_sum: &[i32]) -> Result<(), Stop> {
    match host::dot(x, weight_sum) {
        expected if expected == total => Ok(()),
        expected => {
            Err(Stop::Wrong(format!("a row of int8 results adds up to {total}, not {expected}")))
        }
    }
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

/// The last word of a task's output must no longer be the marker.
///
/// # Safety
/// The task's job is over, and `outputs` are still its own.
pub unsafe fn check_marker(task: &Task, outputs: &Buffers) -> Result<(), Stop> {
    let end = task.c + 4 * task.matmul.m * task.matmul.n;
    // SAFETY: the caller rules out writers.
    let last = unsafe { outputs.of(task.window).memory().bytes(end - 4..end) };
    if last == MARKER.to_ne_bytes() { Err(Stop::Unwritten) } else { Ok(()) }
}

/// Whether a Y that the NPU has written in place agrees with its checksums. A doubt is settled by
/// the run on copies.
///
/// # Safety
/// The product's jobs are over, and nothing else in this process uses its Y.
pub unsafe fn is_right_in_place(member: &Member, workers: &dyn Workers) -> bool {
    let (Member { task, x, depth, .. }, n) = (member, member.task.shape.weight.n);
    let checksum = &member.resident.expect("only resident weights suit").experts[0][0].checksum;
    let is_right = AtomicBool::new(true);
    for start in (0..task.shape.m).step_by(depth.rows_per_pass()) {
        let mut rows: Vec<usize> = (start..task.shape.m).take(depth.rows_per_pass()).collect();
        let (bytes, y) = (rows.len() * (depth.row_bytes() + 4 * n), &task.y);
        in_parallel(workers, &mut rows, bytes, |share| {
            let (mut integers, mut floats) = (vec![0; depth.k], Vec::new());
            let agrees = |&row: &usize| {
                if depth.arithmetic == Arithmetic::Exact {
                    copy_integers(*x, row, &mut integers);
                    // SAFETY: each worker has rows of its own, and the caller rules out others.
                    let total = host::total(unsafe { y.segment_mut(row, 0..n) });
                    check_total(total, &integers, &checksum.integers).is_ok()
                } else {
                    // SAFETY: as above.
                    let totals = host::total_and_magnitude(unsafe { y.segment_mut(row, 0..n) });
                    checksum.judge(x.row_as_f32(row, &mut floats), totals) == Verdict::Right
                }
            };
            is_right.fetch_and(share.iter().all(agrees), Relaxed);
        });
    }
    is_right.into_inner()
}

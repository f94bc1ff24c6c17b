//! Checks on every job in service.
//!
//! They compare the NPU's raw sums with the very operands that it was given, so neither rounding
//! nor a client's values can fail them. Operands used in place are the exception, and a product that
//! fails with those is run again on copies before the NPU is blamed.

use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ork_driver_api::{Output, SharedSlice, Workers};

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
pub fn is_right_in_place(member: &Member, workers: &dyn Workers) -> bool {
    let (Member { task, x, depth, .. }, n) = (member, member.task.shape.weight.n);
    let checksum = &member.resident.expect("only resident weights suit").experts[0][0].checksum;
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
                    check_total(host::total(&results), &integers, &checksum.integers).is_ok()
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

//! Rows of X that are computed just before they are converted.

use std::ops::Range;

use ork_driver_api::Input;

/// Computes X a few rows at a time, so that it is never stored whole and read again.
pub trait RowSource: Sync {
    /// The estimated nanoseconds for one row.
    fn row_time(&self) -> f32;

    /// Computes some rows, and lends them to `take` in order, in matrices of any height.
    ///
    /// # Safety
    /// No row is asked for twice.
    unsafe fn produce(&self, rows: Range<usize>, take: &mut dyn FnMut(&Input));
}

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
    /// No other thread is producing the same rows.
    unsafe fn produce(&self, rows: Range<usize>, take: &mut dyn FnMut(&Input));
}

/// An X that is stored already.
impl RowSource for Input<'_> {
    fn row_time(&self) -> f32 {
        0.0
    }

    unsafe fn produce(&self, rows: Range<usize>, take: &mut dyn FnMut(&Input)) {
        rows.for_each(|row| take(&self.rows(row..row + 1)));
    }
}

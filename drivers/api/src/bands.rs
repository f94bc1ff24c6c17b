//! Products whose X is put, and whose results are taken, a row at a time.
//!
//! [`Driver::run`](crate::Driver::run) wants all of X in memory, leaves all of Y there, and keeps
//! its caller waiting. Between two products of a layer, that is two f32 matrices and an idle device.
//! With a [`Band`], a thread takes a row of one product's results, computes the next product's row of
//! X from it, and puts that, all within its cache. Meanwhile the device has another band.

use std::ops::Range;
use std::time::Duration;

use crate::{Decline, DeviceCopy, Fault, Host, Input, Output, Shape, StagingError};

/// A device that has bands.
pub trait RunsBands {
    /// The most rows that a band of these products should have. They share one X.
    fn band_rows(&self, shapes: &[Shape]) -> Result<usize, Decline>;

    /// An empty band of some products, given by the copies that their plans asked for.
    fn open_band<'a>(
        &'a self,
        rows: usize,
        copies: &[&'a DeviceCopy],
    ) -> Result<Box<dyn Band + 'a>, Fault>;
}

/// Some rows of X against each of a few weights. The methods come in the order of their use.
///
/// The device works only in its own memory, so a band may be dropped at any time.
pub trait Band: Sync {
    /// How many rows are best put, and taken, together.
    fn rows_together(&self) -> usize;

    /// Converts some rows of X, from row `first` of the band on. A row may be put again.
    fn put(&self, first: usize, x: &Input);

    /// Hands the band to the device, once every row has been put.
    fn start(&mut self, host: &Host) -> Result<(), Fault>;

    /// Waits for the device, and returns the time that it took.
    fn finish(&mut self, host: &Host) -> Result<Duration, Fault>;

    /// Writes some rows of each product's results to a matrix of that height, and checks them. They
    /// may be taken again.
    fn take(&self, rows: Range<usize>, ys: &mut [Output]) -> Result<(), Fault>;

    /// What [`Task::staging_errors`](crate::Task::staging_errors) would hold for a row.
    fn staging_error(&self, product: usize, row: usize) -> StagingError;
}

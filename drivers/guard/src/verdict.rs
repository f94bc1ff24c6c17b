//! Setting each row's error against its size.

use ork_driver_api::{Cancelled, Pacer, SharedSlice, StagingError, Task};
use ork_simd::prefetch;
use ork_tensor::Precision;
use parking_lot::Mutex;

use crate::forecast::{Forecast, Guard};
use crate::in_jobs;
use crate::norms::{BAD_LUCK, Norms};
use crate::squares::has_energy;

/// A smaller row may have lost terms to underflow, and its own squares may underflow.
const LEAST_ENERGY: f64 = 1e-30;
/// The nanoseconds for one row, most of which go in fetching a few lines of it.
const ROW_TIME: f32 = 60.0;
/// Rows between the one that is judged and the one that is being fetched.
const ROWS_AHEAD: usize = 8;

/// The predicted error that a row may have, as a share of its size.
fn limit(precision: Precision) -> f64 {
    match precision {
        Precision::Auto => 0.05,
        _ => 0.002 / BAD_LUCK,
    }
}

/// The rows of a task that has run whose errors may be over the limit, in order.
pub fn missed_rows(guard: &Guard, task: &Task, pacer: &mut Pacer) -> Result<Vec<usize>, Cancelled> {
    let (y, limit) = (task.y.written(), limit(guard.standard.precision));
    let stride = y.layout().stride;
    let misses = |&row: &usize| {
        guard.forecast(row).zip(guard.norms(row)).is_some_and(|(forecast, norms)| {
            // The probe's outputs have to be read anyway, and are among the largest.
            let (y, start) = (y.row::<f32>(row), norms.probe.outputs.start);
            let ahead = y.as_ptr().wrapping_add(start).wrapping_byte_add(ROWS_AHEAD * stride);
            prefetch::<0>(ahead.cast());
            prefetch::<64>(ahead.cast());
            let staging = task.staging_errors.get(row).copied().unwrap_or_default();
            let error = error_energy(forecast, staging, norms, y);
            !has_energy(y, start, error / limit.powi(2) + LEAST_ENERGY)
        })
    };
    let missed = Mutex::new(Vec::new());
    in_jobs(pacer, task.shape.m, ROW_TIME, |rows| {
        rows.filter(misses).for_each(|row| missed.lock().push(row));
    })?;
    let mut missed = missed.into_inner();
    missed.sort_unstable();
    Ok(missed)
}

fn error_energy(
    forecast: Forecast,
    staging: StagingError,
    norms: &Norms,
    y: SharedSlice<f32>,
) -> f64 {
    let noise = f64::from(forecast.noise)
        + f64::from(staging.x).powi(2) * norms.energy
        + f64::from(staging.weight).powi(2) * f64::from(forecast.x_energy);
    noise * norms.margin.powi(2) + norms.probe.shared_error(y, forecast.probe).powi(2)
}

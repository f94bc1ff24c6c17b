//! Setting each row's error against its size.

use ork_driver_api::{Cancelled, Pacer, SharedSlice, StagingError, Task, Variance};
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
pub fn limit(precision: Precision) -> f64 {
    match precision {
        Precision::Auto => 0.05,
        _ => 0.002 / BAD_LUCK,
    }
}

impl Guard<'_> {
    /// Whether the error of a row, whose results are `y`, may be over the limit.
    #[inline]
    pub fn misses(&self, row: usize, y: SharedSlice<f32>, staging: StagingError) -> bool {
        self.forecast(row).zip(self.norms(row)).is_some_and(|(forecast, norms)| {
            let error = error_energy(forecast, staging, norms, y);
            let needed = error / limit(self.standard.precision).powi(2) + LEAST_ENERGY;
            // The probe's outputs have to be read anyway, and are among the largest.
            !has_energy(y, norms.probe.outputs.start, needed)
        })
    }
}

/// The rows of a task that has run whose errors may be over the limit, in order.
pub fn missed_rows(guard: &Guard, task: &Task, pacer: &mut Pacer) -> Result<Vec<usize>, Cancelled> {
    let y = task.y.written();
    let misses = |&row: &usize| {
        let (results, start) =
            (y.row::<f32>(row), guard.norms(row).map_or(0, |it| it.probe.outputs.start));
        let ahead =
            results.as_ptr().wrapping_add(start).wrapping_byte_add(ROWS_AHEAD * y.layout().stride);
        prefetch::<0>(ahead.cast());
        prefetch::<64>(ahead.cast());
        guard.misses(row, results, task.staging_errors.get(row).copied().unwrap_or_default())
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
    let (x_energy, x_peak_energy) =
        (f64::from(forecast.x_energy), f64::from(forecast.x_peak_energy));
    let noise = f64::from(forecast.noise)
        + noise_against(staging.x, norms.energy, norms.peak_energy)
        + noise_against(staging.weight, x_energy, x_peak_energy);
    noise * norms.margin.powi(2) + norms.probe.shared_error(y, forecast.probe).powi(2)
}

/// The noise that one operand's errors make against the other operand, which has this `energy`.
/// Errors that gather may all fall on its strongest columns, and `peak_energy` bounds what they do there.
fn noise_against(errors: Variance, energy: f64, peak_energy: f64) -> f64 {
    errors.mean * energy + (errors.excess * energy).min(errors.mean * peak_energy)
}

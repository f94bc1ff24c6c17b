//! Setting each row's error against its size.

use bytemuck::cast_slice;
use ork_driver_api::{Cancelled, Pacer, SharedSlice, StagingError, Task};
use ork_simd::vectorised;
use ork_tensor::Precision;
use parking_lot::Mutex;

use crate::forecast::{Forecast, Guard, last_group};
use crate::norms::Norms;
use crate::{GROUP, in_jobs};

/// A smaller row may have lost terms to underflow, and its own squares may underflow.
const LEAST_ENERGY: f64 = 1e-30;
/// How far a row's error may be over its limit, by bad luck that has about one chance in 10,000.
const BAD_LUCK: f64 = 1.4;
/// The nanoseconds for one row, most of which go in fetching a few lines of it.
const ROW_TIME: f32 = 150.0;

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
    let misses = |&row: &usize| {
        guard.forecasts[row].get().zip(guard.norms(row)).is_some_and(|(forecast, norms)| {
            let staging = task.staging_errors.get(row).copied().unwrap_or_default();
            let error = error_energy(forecast, staging, norms, y.row(row));
            !has_energy(y.row(row), error / limit.powi(2) + LEAST_ENERGY)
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
    forecast: &Forecast,
    staging: StagingError,
    norms: &Norms,
    y: SharedSlice<f32>,
) -> f64 {
    let noise = forecast.noise
        + f64::from(staging.x).powi(2) * norms.energy
        + f64::from(staging.weight).powi(2) * forecast.x_energy;
    // Over many outputs the error comes close to its prediction. Where a few outweigh the others,
    // it may be several times that.
    let margin = ((1.0 + 3.5 / norms.effective_rows.sqrt()) / BAD_LUCK).max(1.0);
    noise * margin.powi(2) + norms.probe.shared_error(y, forecast.probe).powi(2)
}

vectorised! {
    /// Whether a row's squares add up to `needed`, which is false if either is not a number. A row
    /// that is well within its limit gets there early, so little of it is read.
    fn has_energy<S>(s, y: SharedSlice<f32>, needed: f64) -> bool {
        let mut energy = 0.0;
        for group in y.runs::<GROUP>() {
            let mut squares = s.splat(0);
            for values in cast_slice(&group) {
                let values = s.load_floats(values);
                squares = s.fma(squares, values, values);
            }
            energy += f64::from(s.sum_of_floats(squares));
            if energy > needed {
                return true;
            }
        }
        let rest = last_group(y).map_or(0.0, |y| y.iter().map(|value| value * value).sum::<f32>());
        energy + f64::from(rest) > needed
    }
}

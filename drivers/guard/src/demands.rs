//! The forecast in a form that a device can apply: one number for each group of X.

use ork_cpu::{Cpu, PackedWeight};
use ork_driver_api::{Cancelled, Pacer, Rounding, WeightSource};

use crate::Standard;
use crate::forecast::F32_ERROR;
use crate::squares::{GROUP, LINE};
use crate::verdict::limit;

/// For each group along K: the energy that a row of the result needs, for each unit of the energy in
/// that group of X. It assumes the group's strongest column, and the most demanding expert.
///
/// Of `rounding`, only the errors of terms and of rows count.
pub fn demands(
    cpu: &Cpu,
    weight: &PackedWeight,
    rounding: Rounding,
    standard: Standard,
    pacer: &mut Pacer,
) -> Result<Vec<f64>, Cancelled> {
    let (spec, square) = (weight.spec(), |share: f32| f64::from(share).powi(2));
    let of_terms = square(rounding.of_terms) + square(F32_ERROR) * spec.k as f64 / 2.0;
    let mut demands = vec![0.0; spec.k.div_ceil(GROUP)];
    for expert in 0..spec.experts {
        standard.norms.measure(cpu, (weight, expert), rounding, pacer)?;
        let norms = standard.norms.of(expert);
        let of_rows = 2.0 * square(rounding.of_rows) * norms.energy;
        for (group, demand) in demands.iter_mut().enumerate() {
            let noise =
                of_terms * f64::from(norms.groups[group / LINE].strongest[group % LINE]) + of_rows;
            let own = noise * (norms.margin / limit(standard.precision)).powi(2);
            *demand = if own.is_nan() { f64::INFINITY } else { own.max(*demand) };
        }
    }
    Ok(demands)
}

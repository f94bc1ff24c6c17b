//! The last resort: a product in f64, where no product of two f32s is rounded or out of range.

use bytemuck::Zeroable;
use ork_cpu::{Column, Cpu, PANEL, SPAN};
use ork_driver_api::{Cancelled, Host, Pacer, Task};
use ork_simd::vectorised;

use crate::packed;
use crate::squares::WEIGHT_TIME;

/// The most rows that share the decoding of a panel.
const JOB_ROWS: usize = 32;
/// The nanoseconds of one multiply-add, roughly.
const TERM_TIME: f32 = 0.25;

/// Runs a [`Redo`](crate::Redo)'s task, whatever its plan.
pub fn multiply_in_f64(cpu: &Cpu, task: &mut Task, host: &Host) -> Result<(), Cancelled> {
    let (weight, spec, y) = (packed(task), task.shape.weight, &task.y);
    let (x, routes) = (task.op.x().expect("it is a product"), task.op.routes());
    let by_expert = match routes {
        Some(routes) => routes.by_expert(),
        None => vec![(Some(0), (0..task.shape.m).collect())],
    };
    let (pacer, panel_weights) = (&mut Pacer::new(host), (PANEL * spec.k) as f32);
    let job_rows = Pacer::count(Pacer::LONG_JOB / (panel_weights * TERM_TIME)).min(JOB_ROWS);
    for (expert, rows) in by_expert {
        let expert = expert.expect("a row of zeros never misses");
        for rows in rows.chunks(job_rows) {
            let job_time = panel_weights * (WEIGHT_TIME + rows.len() as f32 * TERM_TIME);
            pacer.run(spec.n.div_ceil(PANEL), job_time, &|panel| {
                let (mut sums, mut widened) = ([[0.0; PANEL]; JOB_ROWS], Zeroable::zeroed());
                let mut values = [0.0; SPAN];
                for (slice, first) in (0..spec.k).step_by(SPAN).enumerate() {
                    let columns = cpu.widen(weight, [expert, panel, slice], &mut widened);
                    let values = &mut values[..columns.len()];
                    for (&row, sums) in rows.iter().zip(&mut sums) {
                        x.row(row).part(first..first + columns.len()).copy_to(values);
                        add_products(values, columns, sums);
                    }
                }
                for (&row, sums) in rows.iter().zip(sums) {
                    let outputs = panel * PANEL..spec.n.min((panel + 1) * PANEL);
                    // SAFETY: each job has a panel's outputs to itself.
                    let outputs: &mut [f32] = unsafe { y.segment_mut(row, outputs) };
                    #[allow(clippy::cast_possible_truncation, reason = "results are f32")]
                    outputs.iter_mut().zip(sums).for_each(|(output, sum)| *output = sum as f32);
                }
            })?;
        }
    }
    Ok(())
}

vectorised! {
    fn add_products<S>(_s, x: &[f32], columns: &[Column], sums: &mut [f64; PANEL]) -> () {
        let mut held = *sums;
        for (&x, Column(weights)) in x.iter().zip(columns) {
            for (sum, &weight) in held.iter_mut().zip(weights) {
                *sum += f64::from(x) * f64::from(weight);
            }
        }
        *sums = held;
    }
}

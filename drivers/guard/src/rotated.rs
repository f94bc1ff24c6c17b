//! The noise of a product whose operands are rotated in groups, and have a scale for each span.
//!
//! The 32 values of a rotated group mostly round independently, and their errors then spread evenly
//! over its columns. But a group that is sparse or constant rotates to equal magnitudes, which round
//! alike. Its errors then gather in a few columns, or have one sign. So the weights' errors are
//! measured, and those of X are bounded.

use std::iter::once;

use bytemuck::Zeroable;
use ork_cpu::{Column, Cpu, PANEL, PackedWeight, SPAN};
use ork_driver_api::{Cancelled, Pacer, WeightSource};
use ork_tensor::WeightSpec;
use parking_lot::Mutex;

use crate::probe::Probe;
use crate::squares::{GROUP, GroupLine, LINE, WEIGHT_TIME};

const GROUPS: usize = SPAN / GROUP;
/// Measuring every panel would delay a model's first prompt by seconds. So this many are, evenly
/// spread, besides that of the strongest row.
const SAMPLED_PANELS: usize = 8;
/// The nanoseconds that measuring one weight's error takes, roughly.
const ERROR_TIME: f32 = 8.0 * WEIGHT_TIME;

/// One factor for each group of a matrix. Times the energy of X in that group, it is the energy of
/// the error that rounding the group's weights gives a row of Y.
pub struct RotationErrors(Vec<f32>);

/// What one span of the sampled rows holds.
#[derive(Default)]
struct Sample {
    weight_energy: f64,
    /// As in [`RotationErrors`], for an X that is in one column, or equal in a group or the span.
    by_group: Vec<f32>,
    /// The sum of each row's errors.
    sums: Vec<f32>,
}

fn energy(values: &[f32]) -> f32 {
    values.iter().map(|value| value * value).sum()
}

/// The sum of each row.
fn sums(columns: &[Column]) -> [f32; PANEL] {
    columns.iter().fold([0.0; PANEL], |sums, it| std::array::from_fn(|row| sums[row] + it.0[row]))
}

impl Sample {
    fn new(cpu: &Cpu, weight: &PackedWeight, [expert, span]: [usize; 2], panels: &[usize]) -> Self {
        let (mut sample, mut widened) = (Self::default(), Zeroable::zeroed());
        let (mut of_columns, mut of_sums, mut len) = ([0.0; SPAN], [0.0; GROUPS], 0);
        for &panel in panels {
            let columns = cpu.widen(weight, [expert, panel, span], &mut widened);
            sample.weight_energy += f64::from(columns.iter().map(|it| energy(&it.0)).sum::<f32>());
            cpu.to_rotation_errors(weight, [expert, panel, span], columns);
            for (total, column) in of_columns.iter_mut().zip(&*columns) {
                *total += energy(&column.0);
            }
            for (total, group) in of_sums.iter_mut().zip(columns.chunks(GROUP)) {
                *total += energy(&sums(group)) / group.len() as f32;
            }
            sample.sums.extend(sums(columns));
            len = columns.len();
        }
        let of_span = energy(&sample.sums) / len as f32;
        let worst = |(columns, of_sums): (&[f32], f32)| {
            columns.iter().fold(of_span.max(of_sums), |a, &b| a.max(b))
        };
        sample.by_group = of_columns[..len].chunks(GROUP).zip(of_sums).map(worst).collect();
        sample
    }
}

impl RotationErrors {
    /// The memory that they take.
    pub fn bytes(k: usize) -> usize {
        k.div_ceil(GROUP) * size_of::<f32>()
    }

    /// A job has a span to itself, so no sum depends on the number of threads.
    #[allow(clippy::cast_possible_truncation, reason = "an estimate, which may become infinite")]
    pub fn new(
        cpu: &Cpu,
        (weight, expert): (&PackedWeight, usize),
        (probe, matrix_energy): (&Probe, f64),
        pacer: &mut Pacer,
    ) -> Result<Self, Cancelled> {
        let (WeightSpec { n, k, .. }, strongest) = (weight.spec(), probe.outputs.start / PANEL);
        let spread = (0..n.div_ceil(PANEL)).step_by(n.div_ceil(PANEL * SAMPLED_PANELS));
        let panels = Vec::from_iter(spread.filter(|&it| it != strongest).chain(once(strongest)));
        let samples = Vec::from_iter((0..k.div_ceil(SPAN)).map(|_| Mutex::new(Sample::default())));
        let job_time = (panels.len() * PANEL * SPAN.min(k)) as f32 * ERROR_TIME;
        pacer.run(samples.len(), job_time, &|span| {
            *samples[span].lock() = Sample::new(cpu, weight, [expert, span], &panels);
        })?;
        let samples = Vec::from_iter(samples.into_iter().map(Mutex::into_inner));
        let row_sum = |row: usize| samples.iter().map(|sample| sample.sums[row]).sum();
        let of_rows = energy(&Vec::from_iter((0..panels.len() * PANEL).map(row_sum))) / k as f32;
        // The other rows are taken to err as much for their size. The floor is what underflow may hide.
        let sampled: f64 = samples.iter().map(|sample| sample.weight_energy).sum();
        let gain = (matrix_energy / sampled.max(f32::MIN_POSITIVE.into())) as f32;
        let whole = |sampled: &f32| sampled.max(of_rows) * gain + n as f32 * f32::MIN_POSITIVE;
        Ok(Self(samples.iter().flat_map(|sample| &sample.by_group).map(whole).collect()))
    }

    /// The expected energy of a row's error. `share` is [`ork_driver_api::Rounding::of_rotated_spans`].
    pub fn noise(&self, share: f32, x: &[GroupLine], matrix: &[GroupLine]) -> f32 {
        let of_span = |(span, errors): (usize, &[f32])| {
            let (line, first) = (span * GROUPS / LINE, span * GROUPS % LINE);
            let (x, matrix) = (&x[line], &matrix[line]);
            let (mut peak, mut columns, mut of_weights) = (0f32, 0.0, 0.0);
            for (lane, error) in (first..).zip(errors) {
                let (energy, largest) = (x.energy[lane], x.strongest[lane]);
                peak = peak.max(largest_sum(energy, largest));
                // As much of a group's error as of its energy may be in one column.
                let gathered = GROUP as f32 * (largest / energy.max(f32::MIN_POSITIVE));
                columns += matrix.energy[lane].max(gathered * matrix.strongest[lane]);
                of_weights += energy * error;
            }
            (share * peak).powi(2) / GROUP as f32 * columns + of_weights
        };
        self.0.chunks(GROUPS).enumerate().map(of_span).sum()
    }
}

/// The most that a group's magnitudes can add up to, and so any element of its transform. Rotating
/// the row here too would give the very figure, at several times the cost.
fn largest_sum(energy: f32, largest_square: f32) -> f32 {
    largest_square.sqrt() + ((GROUP - 1) as f32 * (energy - largest_square).max(0.0)).sqrt()
}

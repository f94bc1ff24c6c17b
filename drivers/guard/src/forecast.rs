//! Predicting the noise in each row of Y, from its row of X and the weight's norms.
//!
//! X may exist only for a moment, between a source and the driver. So a [`Watched`] source looks at
//! each row as it passes, and leaves a [`Forecast`] for each row of Y that comes from it.

use std::ops::Range;
use std::sync::OnceLock;

use bytemuck::cast_slice;
use ork_cpu::{Cpu, RowSource};
use ork_driver_api::{Cancelled, Input, Pacer, Rounding, Routes, SharedSlice, Task};
use ork_simd::{Simd, vectorised};

use crate::norms::Norms;
use crate::{GROUP, Standard, packed};

/// The RMS error of one operation in f32, as a share of its result.
const F32_ERROR: f64 = 3.5e-8;
/// Beyond this product of the operands' energies, a sum or a square might overflow in f32.
const MOST_ENERGY: f64 = 1e36;
/// The nanoseconds for each element of X: once, and again for each row of Y that it gives.
const ELEMENT_TIME: f32 = 0.1;

/// One task, and what is expected of its rows.
pub struct Guard<'a> {
    /// The task's index.
    pub task: usize,
    pub x: Input<'a>,
    pub standard: Standard<'a>,
    routes: Option<Routes<'a>>,
    rounding: Rounding,
    /// For each row of Y. A row that rounding cannot spoil, or that is not finite anyway, has none.
    pub forecasts: Vec<OnceLock<Forecast>>,
}

#[derive(Clone, Copy)]
pub struct Forecast {
    /// The expected energy of the row's error, leaving out what only the driver knows.
    pub noise: f64,
    pub x_energy: f64,
    /// What the probe's outputs should add up to.
    pub probe: f32,
}

/// The squares of one group of a row of X.
#[derive(Clone, Copy, Default)]
struct Squares {
    largest: f32,
    sum: f32,
}

impl<'a> Guard<'a> {
    pub fn new(
        cpu: &Cpu,
        index: usize,
        task: &Task<'a>,
        standard: Standard<'a>,
        pacer: &mut Pacer,
    ) -> Result<Self, Cancelled> {
        let routes = task.op.routes();
        let ids = routes.map_or(&[0][..], |routes| routes.ids);
        for expert in ids.iter().filter_map(|&id| usize::try_from(id).ok()) {
            standard.norms.measure(cpu, packed(task), expert, pacer)?;
        }
        let x = task.op.x().expect("a product that rounds has an X");
        let forecasts = vec![OnceLock::new(); task.shape.m];
        Ok(Self { task: index, x, standard, routes, rounding: task.plan.rounding, forecasts })
    }

    pub fn shares_x(&self, other: &Self) -> bool {
        self.x.is_same(&other.x)
    }

    /// The norms behind a row of Y, unless it is a row of zeros.
    pub fn norms(&self, row: usize) -> Option<&'a Norms> {
        let expert = usize::try_from(self.routes.map_or(0, |routes| routes.ids[row])).ok()?;
        Some(self.standard.norms.of(expert)).filter(|norms| norms.energy != 0.0)
    }

    fn outputs_per_input(&self) -> usize {
        self.routes.map_or(1, |routes| routes.outputs_per_input)
    }

    fn forecast(&self, x_row: usize, x: SharedSlice<f32>, squares: &[Squares]) {
        for row in x_row * self.outputs_per_input()..(x_row + 1) * self.outputs_per_input() {
            if let Some(norms) = self.norms(row) {
                let _ = self.forecasts[row].set(Forecast::new(self.rounding, x, squares, norms));
            }
        }
    }
}

impl Forecast {
    fn new(rounding: Rounding, x: SharedSlice<f32>, squares: &[Squares], norms: &Norms) -> Self {
        let [mut x_energy, mut terms, mut x_groups, mut weight_groups] = [0.0; 4];
        for (x, weight) in squares.iter().zip(&norms.groups) {
            // As with the weight's energies, a floor makes up for squares that underflowed.
            let [largest, sum] = [x.largest, x.sum].map(|it| f64::from(it + f32::MIN_POSITIVE));
            x_energy += sum;
            terms += sum * f64::from(weight.strongest);
            x_groups += largest * f64::from(weight.energy);
            weight_groups += sum * f64::from(weight.energy);
        }
        let (squared, both) = (|share: f32| f64::from(share).powi(2), x_energy * norms.energy);
        // Each of K additions rounds a partial sum, which on average has half the terms in it.
        let of_sums = F32_ERROR.powi(2) * x.len() as f64 / 2.0;
        let noise = (squared(rounding.of_terms) + of_sums) * terms
            + squared(rounding.of_x_groups) * x_groups
            + squared(rounding.of_weight_groups) * weight_groups
            + squared(rounding.of_rows) * 2.0 * both;
        let noise = if both < MOST_ENERGY { noise } else { f64::INFINITY };
        Self { noise, x_energy, probe: norms.probe.expected(x) }
    }
}

/// A source whose rows are shown to the guards of all the tasks that share them.
pub struct Watched<'a> {
    pub source: &'a dyn RowSource,
    pub guards: &'a [Guard<'a>],
}

impl RowSource for Watched<'_> {
    fn row_time(&self) -> f32 {
        let outputs: usize = self.guards.iter().map(Guard::outputs_per_input).sum();
        let elements = (1 + outputs) * (self.guards[0].x.layout().columns + 8 * GROUP);
        self.source.row_time() + elements as f32 * ELEMENT_TIME
    }

    unsafe fn produce(&self, rows: Range<usize>, take: &mut dyn FnMut(&Input)) {
        let groups = self.guards[0].x.layout().columns.div_ceil(GROUP);
        let (mut squares, mut widened) = (vec![Squares::default(); groups], Vec::new());
        let mut numbers = rows.clone();
        let mut watch = |x: &Input| {
            for (row, number) in (0..x.layout().rows).zip(&mut numbers) {
                let x = x.floats(row, &mut widened);
                let energy = measure_squares(x, &mut squares);
                if energy.is_normal() || is_finite_and_not_zero(x) {
                    self.guards.iter().for_each(|guard| guard.forecast(number, x, &squares));
                }
            }
            take(x);
        };
        // SAFETY: passed on to the caller.
        unsafe { self.source.produce(rows, &mut watch) };
    }
}

fn is_finite_and_not_zero(x: SharedSlice<f32>) -> bool {
    x.values().all(f32::is_finite) && x.values().any(|value| value != 0.0)
}

/// The elements after the last whole group, padded with zeros, if there are any.
#[inline(always)]
pub fn last_group(x: SharedSlice<f32>) -> Option<[f32; GROUP]> {
    let rest = x.remainder(GROUP);
    (!rest.is_empty()).then(|| {
        let mut group = [0.0; GROUP];
        rest.copy_to(&mut group[..rest.len()]);
        group
    })
}

vectorised! {
    /// Returns the row's energy.
    fn measure_squares<S>(s, x: SharedSlice<f32>, groups: &mut [Squares]) -> f32 {
        let mut energy = 0.0;
        for (x, group) in x.runs::<GROUP>().zip(&mut *groups) {
            *group = squares_of(s, &x);
            energy += group.sum;
        }
        if let (Some(x), [.., group]) = (last_group(x), groups) {
            *group = squares_of(s, &x);
            energy += group.sum;
        }
        energy
    }
}

#[inline(always)]
fn squares_of<S: Simd>(s: S, group: &[f32; GROUP]) -> Squares {
    let vectors: &[S::Floats] = cast_slice(group);
    let first = s.load_floats(&vectors[0]);
    let [mut largest, mut sum] = [s.fmul(first, first); 2];
    for values in &vectors[1..] {
        let values = s.load_floats(values);
        let squares = s.fmul(values, values);
        (largest, sum) = (s.fmax(largest, squares), s.fadd(sum, squares));
    }
    Squares { largest: s.largest_float(largest), sum: s.sum_of_floats(sum) }
}

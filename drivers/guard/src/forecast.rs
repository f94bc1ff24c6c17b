//! Predicting the noise in each row of Y, from its row of X and the weight's norms.
//!
//! X may exist only for a moment, between a source and the driver. So a [`Watched`] source looks at
//! each row as it passes, and leaves a [`Forecast`] for each row of Y that comes from it.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable};
use ork_cpu::{Cpu, PackedWeight, RowSource};
use ork_driver_api::{Cancelled, Input, Op, Pacer, Rounding, Routes, SharedSlice};

use crate::Standard;
use crate::norms::Norms;
use crate::squares::{self, GROUP, GroupLine};

/// The RMS error of one operation in f32, as a share of its result.
pub const F32_ERROR: f32 = 3.5e-8;
/// Beyond this product of the operands' energies, a sum or a square might overflow in f32.
const MOST_ENERGY: f64 = 1e36;
/// The nanoseconds for each element of X: once, and again for each row of Y that it gives.
const ELEMENT_TIME: f32 = 0.08;
/// Up to this many ids, waiting for the norms to arrive from memory would be much of a call's time.
const FEW_ROWS: usize = 8;

/// Some rows of one product, and what is expected of them.
pub struct Guard<'a> {
    /// Where X is, if it is stored.
    pub(crate) x: Input<'a>,
    pub(crate) standard: Standard<'a>,
    routes: Option<Routes<'a>>,
    rounding: Rounding,
    /// The bits of each row's [`Forecast`], which any thread may write.
    forecasts: Vec<[AtomicU32; 4]>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Forecast {
    /// The expected energy of the row's error, leaving out what only the driver knows.
    pub noise: f32,
    pub x_energy: f32,
    /// The largest square in the row of X, times its length.
    pub x_peak_energy: f32,
    /// What the probe's outputs should add up to.
    pub probe: f32,
}

impl<'a> Guard<'a> {
    /// A guard for a product that is not exact, and that will be rounded in this way.
    pub fn new(
        cpu: &Cpu,
        (op, weight): (Op<'a>, &PackedWeight),
        rounding: Rounding,
        standard: Standard<'a>,
        pacer: &mut Pacer,
    ) -> Result<Self, Cancelled> {
        let routes = op.routes();
        let ids = routes.map_or(&[0][..], |routes| routes.ids);
        for expert in ids.iter().filter_map(|&id| usize::try_from(id).ok()) {
            standard.norms.measure(cpu, (weight, expert), rounding, pacer)?;
            if ids.len() <= FEW_ROWS {
                standard.norms.of(expert).prefetch();
            }
        }
        let x = op.x().expect("a product that rounds has an X");
        let rows = routes.map_or(x.layout().rows, |routes| routes.ids.len());
        let forecasts = (0..rows).map(|_| Default::default()).collect();
        Ok(Self { x, standard, routes, rounding, forecasts })
    }

    pub(crate) fn shares_x(&self, other: &Self) -> bool {
        self.x.is_same(&other.x)
    }

    /// The norms behind a row of Y, unless it is a row of zeros.
    pub(crate) fn norms(&self, row: usize) -> Option<&'a Norms> {
        let expert = usize::try_from(self.routes.map_or(0, |routes| routes.ids[row])).ok()?;
        Some(self.standard.norms.of(expert)).filter(|norms| norms.energy != 0.0)
    }

    fn outputs_per_input(&self) -> usize {
        self.routes.map_or(1, |routes| routes.outputs_per_input)
    }

    /// A row that rounding cannot spoil, or that is not finite anyway, has none.
    pub(crate) fn forecast(&self, row: usize) -> Option<Forecast> {
        let bits = self.forecasts[row].each_ref().map(|word| word.load(Relaxed));
        Some(bytemuck::cast::<_, Forecast>(bits)).filter(|forecast| forecast.x_energy != 0.0)
    }

    fn make_forecasts(&self, x_row: usize, x: &MeasuredRow) {
        for row in x_row * self.outputs_per_input()..(x_row + 1) * self.outputs_per_input() {
            if let Some(norms) = self.norms(row) {
                let bits: [u32; 4] = bytemuck::cast(Forecast::new(self.rounding, x, norms));
                self.forecasts[row].iter().zip(bits).for_each(|(word, it)| word.store(it, Relaxed));
            }
        }
    }
}

/// A row of X.
struct MeasuredRow<'a> {
    values: SharedSlice<'a, f32>,
    groups: &'a [GroupLine],
    energy: f32,
    /// The largest square.
    largest: f32,
}

impl Forecast {
    #[allow(clippy::cast_possible_truncation, reason = "an estimate, which may become infinite")]
    fn new(rounding: Rounding, x: &MeasuredRow, norms: &Norms) -> Self {
        let Rounding { of_terms, of_x_groups, of_weight_groups, of_rows, of_rotated_spans } =
            rounding;
        let k = x.values.len() as f32;
        // Each of K additions rounds a partial sum, which on average has half the terms in it.
        let of_sums = F32_ERROR.powi(2) * k / 2.0;
        let factors = [of_terms.powi(2) + of_sums, of_x_groups.powi(2), of_weight_groups.powi(2)];
        let mut by_groups = f64::from(squares::weigh_groups(x.groups, &norms.groups, factors));
        if of_rotated_spans != 0.0 {
            let errors = norms.rotated.get().expect("the guard measured them");
            by_groups += f64::from(errors.noise(of_rotated_spans, x.groups, &norms.groups));
        }
        // An element whose square underflowed is taken to be all error.
        let x_energy = x.energy + k * f32::MIN_POSITIVE;
        let underflow = f64::from(f32::MIN_POSITIVE) * norms.energy;
        let noise = match f64::from(x_energy) * norms.energy {
            both @ ..MOST_ENERGY => by_groups + f64::from(of_rows).powi(2) * 2.0 * both + underflow,
            _ => f64::INFINITY,
        };
        Self {
            noise: noise as f32,
            x_energy,
            x_peak_energy: k * x.largest,
            probe: norms.probe.expected(x.values),
        }
    }
}

/// Shows rows of X to the guards of all the products that share them. Each thread has its own.
pub struct Watcher<'a> {
    guards: &'a [Guard<'a>],
    groups: Vec<GroupLine>,
    widened: Vec<f32>,
}

impl<'a> Watcher<'a> {
    /// A watcher for guards with the same X.
    pub fn new(guards: &'a [Guard<'a>]) -> Self {
        let lines = guards.first().map_or(0, |guard| squares::lines(guard.x.layout().columns));
        Self { guards, groups: vec![GroupLine::default(); lines], widened: Vec::new() }
    }

    /// Forecasts the errors that come of these rows of X, which start at the guards' row `first`.
    pub fn watch(&mut self, first: usize, x: &Input) {
        for row in 0..x.layout().rows {
            let values = x.floats(row, &mut self.widened);
            let energy = squares::measure_groups(values, &mut self.groups);
            if energy.is_normal() || is_finite_and_not_zero(values) {
                let largest = squares::strongest(&self.groups);
                let measured = MeasuredRow { values, groups: &self.groups, energy, largest };
                self.guards.iter().for_each(|guard| guard.make_forecasts(first + row, &measured));
            }
        }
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
        let (mut watcher, mut next) = (Watcher::new(self.guards), rows.start);
        let mut watch = |x: &Input| {
            watcher.watch(next, x);
            next += x.layout().rows;
            take(x);
        };
        // SAFETY: passed on to the caller.
        unsafe { self.source.produce(rows, &mut watch) };
    }
}

fn is_finite_and_not_zero(x: SharedSlice<f32>) -> bool {
    x.values().all(f32::is_finite) && x.values().any(|value| value != 0.0)
}

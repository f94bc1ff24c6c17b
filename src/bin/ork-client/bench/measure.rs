//! Times one product through the socket, checking every result.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ork_client::{Backend, Client, Element, ElementType, Op, Options, Precision, Weight};
use ork_tensor::{WeightSpec, WeightType, synthetic};
use serde::Serialize;

use super::check::Checker;
use crate::args::Route;
use crate::output;

/// The fewest calls for a median. A product gets fewer only if they take `MOST_BUDGETS` budgets.
const MIN_CALLS: usize = 3;
const MOST_BUDGETS: u32 = 8;
const MAX_CALLS: usize = 1 << 20;
/// As an f32 a NaN, and as an i32 more than any product can be.
const POISON: u32 = 0x7fff_ffff;

/// One line of a benchmark.
#[derive(Clone, Serialize)]
pub struct Timing {
    pub m: usize,
    pub k: usize,
    pub n: usize,
    #[serde(rename = "type")]
    pub ty: WeightType,
    /// The weight's name in its file.
    pub tensor: Option<String>,
    pub backend: Backend,
    pub tactic: String,
    pub simulated: bool,
    /// The median call, as the client sees it.
    pub seconds: f64,
    /// The median on the device's own clock, if it has one.
    pub device_seconds: Option<f64>,
    /// The worst relative RMS error of any call.
    pub error: f64,
    pub calls: usize,
}

impl Timing {
    pub fn operations(&self) -> f64 {
        2.0 * self.m as f64 * self.k as f64 * self.n as f64
    }

    pub fn backend_label(&self) -> String {
        output::backend(self.backend, self.simulated)
    }
}

/// i8 weights are timed against i8 activations, and all others against f32.
pub fn input_type(spec: WeightSpec) -> ElementType {
    if spec.ty == WeightType::I8 { ElementType::I8 } else { ElementType::F32 }
}

/// A loaded weight, and the means to check products with it.
pub struct Subject<'a> {
    client: &'a Client,
    weight: Weight,
    checker: Checker,
    tensor: Option<String>,
}

impl<'a> Subject<'a> {
    /// Loads a file's named blocks, or random ones.
    pub fn load(client: &'a Client, spec: WeightSpec, from: Option<(&str, &[u8])>) -> Result<Self> {
        // First, so that a weight over the daemon's budget is refused before it is generated.
        let upload = client.reserve(spec)?;
        let random = if from.is_none() { synthetic::weight(spec, 1) } else { vec![] };
        let bytes = from.map_or(&random[..], |(_, bytes)| bytes);
        let (weight, checker) = (upload.load(bytes)?, Checker::new(spec, bytes));
        Ok(Self { client, weight, checker, tensor: from.map(|(name, _)| name.into()) })
    }

    /// Fails if any result is less accurate than Ork promises.
    pub fn time(&self, m: usize, route: Route, budget: Duration) -> Result<Timing> {
        match self.weight.spec().ty {
            WeightType::I8 => self.time_with(m, route, budget, synthetic::integers, 0.0),
            WeightType::F32 => {
                self.time_with(m, route, budget, synthetic::floats, Precision::High.tolerance())
            }
            _ => self.time_with(m, route, budget, synthetic::floats, route.precision.tolerance()),
        }
    }

    fn time_with<X: Element<Product: Into<f64>> + Into<f64>>(
        &self,
        m: usize,
        route: Route,
        budget: Duration,
        random: fn(usize, u64) -> Vec<X>,
        tolerance: f64,
    ) -> Result<Timing> {
        let WeightSpec { ty, n, k, .. } = self.weight.spec();
        let mut x = self.client.device_region(m * k * size_of::<X>())?;
        let mut y = self.client.device_region(m * n * size_of::<X::Product>())?;
        let input = &mut x.as_mut_slice()[..m * k];
        input.copy_from_slice(&random(m * k, 2));
        let expected = self.checker.expect(input);
        let tolerance = expected.limit(tolerance);

        let mut call = |options: Options| -> Result<_> {
            y.as_mut_slice().fill(POISON);
            let op =
                Op::matmul(&self.weight, x.matrix::<X>(0, m, k), y.matrix::<X::Product>(0, m, n));
            let start = Instant::now();
            let report = self.client.run(&[op.with(options)])?.remove(0);
            let seconds = start.elapsed().as_secs_f64();
            let error = expected.error::<X::Product>(&y.as_mut_slice()[..m * n]);
            ensure!(
                error <= tolerance,
                "{} on {} gave a wrong result, with a relative error of {error:.1e} where \
                 {tolerance:.0e} is allowed; please report this with `ork-client selftest --json`",
                report.tactic,
                report.backend
            );
            Ok((report, seconds, error))
        };

        // Naming the router's choice waits for the device's copy of the weight, which would
        // otherwise arrive part-way through.
        call(Options::from(route).backend(self.first_choice(m, route)?))?;
        let (start, mut calls) = (Instant::now(), vec![]);
        loop {
            calls.push(call(route.into())?);
            let limit = if calls.len() < MIN_CALLS { MOST_BUDGETS * budget } else { budget };
            if start.elapsed() >= limit || calls.len() == MAX_CALLS {
                break;
            }
        }

        let error = calls.iter().map(|(_, _, error)| *error).fold(0.0, f64::max);
        let last = calls[calls.len() - 1].0.clone();
        calls.retain(|(report, ..)| {
            (report.backend, &report.tactic) == (last.backend, &last.tactic)
        });
        Ok(Timing {
            m,
            k,
            n,
            ty,
            tensor: self.tensor.clone(),
            backend: last.backend,
            tactic: last.tactic.into(),
            simulated: last.simulated,
            seconds: median(calls.iter().map(|(_, seconds, _)| *seconds)).unwrap_or_default(),
            device_seconds: median(calls.iter().filter_map(|(report, ..)| report.device_seconds)),
            error,
            calls: calls.len(),
        })
    }

    fn first_choice(&self, m: usize, route: Route) -> Result<Option<Backend>> {
        let spec = self.weight.spec();
        let plans = self.client.explain(spec, m, input_type(spec), route.precision)?.candidates;
        let first = plans.iter().find(|plan| !plan.only_by_name);
        Ok(route.backend.or(first.map(|plan| plan.backend)))
    }
}

fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

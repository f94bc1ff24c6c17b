//! Runs cases on a driver as the daemon would, and judges the results.

use ork_driver_api::{Decline, Driver, Host, PlainWeight, Plan, Task, WeightSource, Workers};
use ork_tensor::{ElementType, OpKind, reference};

use crate::operands::{self, GuardedOutput, Inputs};
use crate::{Activations, Case};

/// The error of a few outputs says more about cancellation than about the driver, so smaller cases
/// are repeated on new data until they have this many.
const SAMPLE: usize = 96;

/// A device may fuse a decoder's multiply and add, which moves the last bit.
const ROUNDING: f64 = f32::EPSILON as f64;

type Loader<'a> = Box<dyn Fn(&PlainWeight) -> Box<dyn WeightSource> + 'a>;

/// A driver under test, which has passed its self-test if it needs one.
pub struct Harness<'a> {
    pub(crate) driver: &'a dyn Driver,
    host: Host<'a>,
    load: Loader<'a>,
}

/// How a case ran.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// The driver's plan.
    pub plan: Plan,
    /// The relative RMS error, which is within the promise.
    pub error: f64,
}

/// Values as computed and as expected.
#[derive(Default)]
struct Sample {
    actual: Vec<f64>,
    expected: Vec<f64>,
}

impl<'a> Harness<'a> {
    /// A harness that gives the driver plain weights.
    pub fn new(driver: &'a dyn Driver, workers: &'a dyn Workers) -> Self {
        Self {
            driver,
            host: Host::uninterrupted(workers),
            load: Box::new(|weight| Box::new(weight.clone())),
        }
    }

    /// For a driver that runs on a master copy of its own making.
    pub fn with_master(self, load: impl Fn(&PlainWeight) -> Box<dyn WeightSource> + 'a) -> Self {
        Self { load: Box::new(load), ..self }
    }

    /// Runs one case. Panics on a fault or a wrong result.
    pub fn run(&self, case: Case) -> Result<Outcome, Decline> {
        self.run_together(&[case]).map(|outcomes| outcomes[0])
    }

    /// Runs cases in one call. Neighbours with equal K, M, input type and seed share their X.
    pub fn run_together(&self, cases: &[Case]) -> Result<Vec<Outcome>, Decline> {
        let plans: Vec<Plan> = cases
            .iter()
            .map(|case| self.driver.plan(&case.shape, case.residency))
            .collect::<Result<_, _>>()?;
        let mut samples: Vec<Sample> = cases.iter().map(|_| Sample::default()).collect();
        let wants_more = |(case, sample): (&Case, &Sample)| {
            tolerance(case) > ROUNDING && sample.actual.len() < SAMPLE
        };
        for round in 0.. {
            let reseeded: Vec<Case> =
                cases.iter().map(|&case| Case { seed: case.seed + 1000 * round, ..case }).collect();
            self.sample(&reseeded, &plans, &mut samples);
            if !cases.iter().zip(&samples).any(wants_more) {
                break;
            }
        }
        let judged = cases.iter().zip(plans).zip(samples).map(|((case, plan), sample)| {
            let error = sample.error(case);
            let tolerance = tolerance(case);
            assert!(
                error <= tolerance,
                "error {error:.2e} is over {tolerance} with {}: {case:?}",
                plan.tactic
            );
            Outcome { plan, error }
        });
        Ok(judged.collect())
    }

    fn sample(&self, cases: &[Case], plans: &[Plan], samples: &mut [Sample]) {
        let weights: Vec<PlainWeight> = cases.iter().map(operands::weight).collect();
        let masters: Vec<_> = weights.iter().map(&self.load).collect();
        let prepare = |(master, plan): (&dyn WeightSource, &Plan)| {
            let copy = self.driver.prepare(master, plan.copy?.layout, &self.host);
            Some(copy.unwrap_or_else(|fault| panic!("{fault}, preparing {}", master.spec())))
        };
        let copies: Vec<_> = masters.iter().map(Box::as_ref).zip(plans).map(prepare).collect();
        let groups = cases.chunk_by(shares_input).map(|group| (Inputs::new(group[0]), group.len()));
        let groups: Vec<_> = groups.collect();
        let inputs: Vec<&Inputs> =
            groups.iter().flat_map(|(inputs, len)| std::iter::repeat_n(inputs, *len)).collect();
        let mut outputs: Vec<GuardedOutput> = cases.iter().map(GuardedOutput::new).collect();

        let tasks = outputs.iter_mut().enumerate().map(|(i, output)| {
            Task::new(
                (cases[i].shape, plans[i]),
                inputs[i].op(),
                masters[i].as_ref(),
                copies[i].as_ref(),
                output.view(),
            )
        });
        let result = self.driver.run(&mut tasks.collect::<Vec<_>>(), &self.host);
        result.unwrap_or_else(|fault| panic!("{fault}: {cases:?}"));

        for (i, (case, sample)) in cases.iter().zip(samples).enumerate() {
            let context = format!("with {}: {case:?}", plans[i].tactic);
            let mut actual =
                outputs[i].values().unwrap_or_else(|problem| panic!("{problem} {context}"));
            let mut expected = inputs[i].expected(&weights[i]);
            if let Activations::Poisoned(_) = case.activations {
                let row = outputs[i].columns..2 * outputs[i].columns;
                expected.drain(row.clone());
                assert!(
                    actual.drain(row).any(|value| !value.is_finite()),
                    "the poison vanished {context}"
                );
            }
            sample.actual.append(&mut actual);
            sample.expected.append(&mut expected);
        }
    }
}

impl Sample {
    fn error(&self, case: &Case) -> f64 {
        let span = if case.activations == Activations::UnevenRows {
            case.shape.weight.n
        } else {
            self.actual.len()
        };
        let spans = self.actual.chunks(span).zip(self.expected.chunks(span));
        spans
            .map(|(actual, expected)| reference::relative_error(actual, expected))
            .fold(0.0, f64::max)
    }
}

fn tolerance(Case { shape, .. }: &Case) -> f64 {
    match shape.op {
        _ if shape.input == ElementType::I8 => 0.0,
        OpKind::GetRows => ROUNDING,
        _ => shape.precision.tolerance(),
    }
}

fn shares_input(a: &Case, b: &Case) -> bool {
    let key =
        |Case { shape, seed, .. }: &Case| (shape.op, shape.m, shape.weight.k, shape.input, *seed);
    a.shape.op == OpKind::Matmul && key(a) == key(b)
}

//! Whether a group of steps is faster on the daemon than on ONNX Runtime's CPU provider.
//!
//! The daemon estimates each product twice: as it would run it, and with its own plain kernel on the
//! CPU, which stands in for the host's. Against the difference count the call, the copies in and
//! out, and what convolutions cost beyond their products.

use std::collections::HashMap;

use ork_client::{Backend, Client, ElementType, Precision, WeightSpec, WeightType};

use crate::claims::nodes_of;
use crate::model::{Model, ValueId};
use crate::settings::Settings;
use crate::steps::{Operation, Step};

/// Waking the daemon's threads, and the host's again afterwards.
const CALL_SECONDS: f64 = 150e-6;
/// One thread copies an input or an output, and the other side then finds it in another's cache.
const COPY_SECONDS: f64 = 0.4e-9;
/// For each element that a convolution reads or writes: gathering windows, and the bias and the
/// activation, all of which the host's convolution does in passing.
const CONV_ELEMENT_SECONDS: f64 = 0.15e-9;
/// The host's convolutions have kernels and a layout of their own, so their time is less certain.
const CONV_SHARE: f64 = 0.8;
/// What a size other than the batch is taken to be, if it is unknown.
const LIKELY_SIZE: usize = 32;

pub struct Costs<'a> {
    model: &'a Model,
    client: Client,
    settings: Settings,
    estimates: HashMap<Question, Option<f64>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Question {
    weight: WeightSpec,
    rows: usize,
    input: ElementType,
    precision: Precision,
    backend: Option<Backend>,
}

impl<'a> Costs<'a> {
    pub fn new(model: &'a Model, client: Client, settings: Settings) -> Self {
        Self { model, client, settings, estimates: HashMap::new() }
    }

    pub fn claims_all(&self) -> bool {
        self.settings.claims_all
    }

    /// Whether this daemon has the step's operators. Earlier ones lack convolutions' windows.
    pub fn is_offered(&self, step: &Step) -> bool {
        let needed = if is_conv(step) { "windows" } else { "matmul" };
        self.client.operators().iter().any(|operator| operator == needed)
    }

    pub fn is_worthwhile(&mut self, group: &[&Step]) -> bool {
        let products = Vec::from_iter(group.iter().filter(|step| step.weight().is_some()));
        // Whoever names a backend wants the matrix products there.
        let is_asked_for = self.settings.route.backend.is_some()
            && !products.is_empty()
            && !products.iter().any(|step| is_conv(step));
        if self.claims_all() || is_asked_for {
            return true;
        }
        let saved: Option<f64> = products.iter().map(|step| self.saved_seconds(step)).sum();
        saved.is_some_and(|it| it > CALL_SECONDS + COPY_SECONDS * self.copied_elements(group))
    }

    fn saved_seconds(&mut self, step: &Step) -> Option<f64> {
        let (weight, route) = (step.weight()?, self.settings.route);
        let mut sizes = self.likely_sizes(step.outputs[0]);
        if sizes.len() > 1 {
            sizes.remove(if is_conv(step) { 1 } else { sizes.len() - 1 });
        } else {
            sizes = vec![if sizes.is_empty() { LIKELY_SIZE } else { 1 }];
        }
        let rows = sizes.iter().product();
        let spec = |ty| WeightSpec::new(ty, weight.n, weight.k).ok();
        let (host_type, host_input) = match weight.usual_type(Precision::High) {
            WeightType::I8 => (WeightType::I8, ElementType::I8),
            _ => (WeightType::F32, ElementType::F32),
        };
        let is_exact = matches!(step.operation, Operation::IntegerProduct(_));
        let on_daemon = self.estimate(Question {
            weight: spec(weight.usual_type(route.precision))?,
            rows,
            input: if is_exact { ElementType::I8 } else { ElementType::F32 },
            precision: route.precision,
            backend: route.backend,
        })?;
        let on_host = self.estimate(Question {
            weight: spec(host_type)?,
            rows,
            input: host_input,
            precision: Precision::High,
            backend: Some(Backend::Cpu),
        })?;
        Some(if is_conv(step) {
            let elements = rows as f64 * (weight.n + weight.k) as f64;
            CONV_SHARE * on_host - on_daemon - CONV_ELEMENT_SECONDS * elements
        } else {
            on_host - on_daemon
        })
    }

    fn estimate(&mut self, question: Question) -> Option<f64> {
        *self.estimates.entry(question).or_insert_with(|| {
            let Question { weight, rows, input, precision, backend } = question;
            let plans = self.client.explain(weight, rows, input, precision).ok()?.candidates;
            let mut plans = plans.into_iter();
            let plan =
                plans.find(|it| backend.map_or(!it.only_by_name, |named| it.backend == named));
            Some(plan?.seconds)
        })
    }

    /// The elements that enter or leave a group in each run.
    fn copied_elements(&self, group: &[&Step]) -> f64 {
        let (nodes, values) = (nodes_of(group), &self.model.values);
        let mut crossing = Vec::from_iter(group.iter().flat_map(|step| {
            let inputs = step.reads().filter(|&input| {
                !values[input].is_constant
                    && values[input].producer.is_none_or(|it| !nodes.contains(&it))
            });
            let outputs = step.outputs.iter().copied().filter(|&output| {
                values[output].is_output
                    || values[output].consumers.iter().any(|it| !nodes.contains(it))
            });
            inputs.chain(outputs)
        }));
        crossing.sort_unstable();
        crossing.dedup();
        let elements =
            |value| self.likely_sizes(value).iter().map(|&it| it as f64).product::<f64>();
        crossing.into_iter().map(elements).sum()
    }

    /// An unknown first axis is taken to be a batch of one, unless it may hold tokens too.
    fn likely_sizes(&self, value: ValueId) -> Vec<usize> {
        let value = &self.model.values[value];
        let likely = |(axis, size): (usize, &Option<usize>)| {
            size.unwrap_or(if axis == 0 { 1 } else { LIKELY_SIZE })
        };
        value.sizes.iter().enumerate().map(likely).collect()
    }
}

fn is_conv(step: &Step) -> bool {
    matches!(step.operation, Operation::Conv(..))
}

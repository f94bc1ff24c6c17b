//! Whether a group of steps is faster on the daemon than on ONNX Runtime's CPU provider.
//!
//! The daemon estimates each product twice: as it would run it, and with its own plain kernel on the
//! CPU, which stands in for the host's. Against the difference count the call, the copies in and
//! out, and what convolutions cost beyond their products.

use std::collections::HashMap;

use ork_client::{Backend, Candidate, Client, ElementType, Precision, WeightSpec, WeightType};

use crate::model::{Model, ValueId};
use crate::settings::Settings;
use crate::steps::{Operation, Step, nodes_of};

/// Waking the daemon's threads, and the host's again afterwards.
const CALL_SECONDS: f64 = 150e-6;
/// One thread copies an input or an output, and the other side then finds it in another's cache.
const COPY_SECONDS: f64 = 0.4e-9;
/// The host runs attention as about eight nodes, and stores its scores and transposed heads.
const ATTENTION_SECONDS: f64 = 50e-6;
/// For each element of a convolution's windows and results: gathering, the bias and the activation,
/// all of which the host's convolution does in passing. It is twice what two Zen 5 cores take.
const CONV_ELEMENT_SECONDS: f64 = 0.5e-9;
/// An image that enters or leaves is rearranged twice more: for the host's kernels, and for Ork's.
const IMAGE_COPIES: f64 = 3.0;
/// A convolution must win clearly, since the host's has a kernel of its own, whose time is unknown.
const CONV_SHARE: f64 = 0.8;
/// What an unknown size is taken to be, but for a batch of sequences or images, which is taken as 1.
const LIKELY_SIZE: usize = 32;
/// Unknown sizes may be 1. Reading this many weights in f16, and not f32, then still pays for a call.
const LEAST_WEIGHTS: usize = 1 << 20;
/// Beside a simulated NPU the host is taken to be an RK3588 too, so that the choice is a board's.
/// These are its multiply-adds a second. The first is published for ONNX Runtime on four Cortex-A76,
/// and the second is a guess from that.
const SIMULATED_F32_RATE: f64 = 38e9;
const SIMULATED_I8_RATE: f64 = 3.0 * SIMULATED_F32_RATE;

pub struct Costs<'a> {
    model: &'a Model,
    client: Client,
    settings: Settings,
    plans: HashMap<Question, Option<Candidate>>,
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
        Self { model, client, settings, plans: HashMap::new() }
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
        let has_conv = products.iter().any(|step| is_conv(step));
        // Whoever names a backend wants the matrix products there.
        let is_asked_for =
            self.settings.route.backend.is_some() && !products.is_empty() && !has_conv;
        if self.claims_all() || is_asked_for {
            return true;
        }
        let weights: usize =
            products.iter().filter_map(|it| it.weight()).map(|it| it.n * it.k).sum();
        let has_unknown_rows = |step: &&&Step| {
            let sizes = &self.model.values[step.outputs[0]].sizes;
            sizes.is_empty() || sizes.contains(&None)
        };
        if weights < LEAST_WEIGHTS && products.iter().any(has_unknown_rows) {
            return false;
        }
        let saved: Option<f64> = products.iter().map(|step| self.saved_seconds(step)).sum();
        let attentions =
            group.iter().filter(|it| matches!(it.operation, Operation::Attention { .. }));
        let fused = ATTENTION_SECONDS * attentions.count() as f64;
        let copied = self.copied_elements(group) * if has_conv { IMAGE_COPIES } else { 1.0 };
        saved.is_some_and(|saved| saved + fused > CALL_SECONDS + COPY_SECONDS * copied)
    }

    fn saved_seconds(&mut self, step: &Step) -> Option<f64> {
        let (weight, route, rows) = (step.weight()?, self.settings.route, self.likely_rows(step));
        let spec = |ty| WeightSpec::new(ty, weight.n, weight.k).ok();
        let is_exact = matches!(step.operation, Operation::IntegerProduct(_));
        let on_daemon = self.plan(Question {
            weight: spec(weight.usual_type(route.precision))?,
            rows,
            input: if is_exact { ElementType::I8 } else { ElementType::F32 },
            precision: route.precision,
            backend: route.backend,
        })?;
        let (ty, input, simulated_rate) = match weight.usual_type(Precision::High) {
            WeightType::I8 => (WeightType::I8, ElementType::I8, SIMULATED_I8_RATE),
            _ => (WeightType::F32, ElementType::F32, SIMULATED_F32_RATE),
        };
        let (n, k) = (weight.n as f64, weight.k as f64);
        let on_host = if on_daemon.simulated {
            rows as f64 * n * k / simulated_rate
        } else {
            let (precision, backend) = (Precision::High, Some(Backend::Cpu));
            self.plan(Question { weight: spec(ty)?, rows, input, precision, backend })?.seconds
        };
        Some(if is_conv(step) {
            CONV_SHARE * on_host - on_daemon.seconds - CONV_ELEMENT_SECONDS * rows as f64 * (n + k)
        } else {
            on_host - on_daemon.seconds
        })
    }

    fn plan(&mut self, question: Question) -> Option<Candidate> {
        let ask = || {
            let Question { weight, rows, input, precision, backend } = question;
            let plans = self.client.explain(weight, rows, input, precision).ok()?.candidates;
            plans
                .into_iter()
                .find(|it| backend.map_or(!it.only_by_name, |named| it.backend == named))
        };
        self.plans.entry(question).or_insert_with(ask).clone()
    }

    /// The rows of a product: tokens, or the positions of a window.
    fn likely_rows(&self, step: &Step) -> usize {
        let mut sizes = self.likely_sizes(step.outputs[0]);
        let Some(last) = sizes.len().checked_sub(1) else { return LIKELY_SIZE };
        sizes.remove(if is_conv(step) { 1 } else { last });
        sizes.iter().product()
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

    fn likely_sizes(&self, value: ValueId) -> Vec<usize> {
        let value = &self.model.values[value];
        let likely = |(axis, size): (usize, &Option<usize>)| {
            size.unwrap_or(if axis == 0 && value.sizes.len() > 2 { 1 } else { LIKELY_SIZE })
        };
        value.sizes.iter().enumerate().map(likely).collect()
    }
}

fn is_conv(step: &Step) -> bool {
    matches!(step.operation, Operation::Conv(..))
}

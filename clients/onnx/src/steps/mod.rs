//! Reads a model's nodes as *steps*: computations that the plug-in can translate for any shapes.
//!
//! Most steps are one node. But exporters spell out a norm, an activation or attention in five to
//! ten, where the daemon has a single operator. Such a pattern becomes one step.

mod activations;
mod attention;
mod matcher;
mod nodes;
mod norms;
mod quantised;

use std::collections::BTreeSet;

use ork_client::graph::{Arithmetic, Function, Norm};

use self::matcher::Matcher;
use crate::model::{Model, NodeId, ValueId};
use crate::tensor::Type;
use crate::weight_source::WeightSource;

pub struct Step {
    pub operation: Operation,
    /// In the order that the operation lists. A weight is not among them.
    pub inputs: Vec<Option<ValueId>>,
    pub outputs: Vec<ValueId>,
    /// The nodes that it stands for.
    pub nodes: Vec<NodeId>,
}

/// Where a variant lists no inputs, they are those of ONNX's operator.
pub enum Operation {
    /// `a`, `b`, `c`: `alpha * a b + beta * c`. If there is a weight, it takes the place of `b`.
    Product {
        weight: Option<WeightSource>,
        transposes: [bool; 2],
        alpha: f32,
        beta: f32,
    },
    /// `x`, `scale`: `x` times a weight of integers, with a scale for each column of the result.
    ScaledProduct(WeightSource),
    /// MatMulInteger, whose result is exact.
    IntegerProduct(WeightSource),
    Conv(WeightSource, Geometry),
    /// `q`, the transpose of `k`, `v`, `mask`: `softmax(scale * q k' + mask) v`.
    Attention {
        scale: f32,
        along: Along,
    },
    /// ONNX's Attention, with no cache. Operands of three axes have these numbers of heads in their
    /// last, for `q` and for `k` and `v`.
    AttentionNode {
        scale: Option<f32>,
        heads: [Option<i64>; 2],
    },
    /// `x`, `gains`, `biases`. Further outputs are the mean, and the reciprocal of the deviation.
    Norm {
        kind: Norm,
        epsilon: f32,
        along: Along,
    },
    Softmax(Along),
    /// ReduceSum or ReduceMean. With no axes, it is over all of them.
    Sum {
        axes: Vec<i64>,
        keeps_axes: bool,
        is_mean: bool,
    },
    Arithmetic(Arithmetic),
    Apply(Function),
    Clip {
        min: f32,
        max: f32,
    },
    LeakyRelu {
        alpha: f32,
    },
    HardSigmoid {
        alpha: f32,
        beta: f32,
    },
    Concat {
        axis: i64,
    },
    Split {
        axis: i64,
        sizes: Option<Vec<i64>>,
    },
    View(View),
    Shape {
        start: i64,
        end: i64,
    },
    /// Only of integers that come from shapes.
    Cast,
}

/// Operations that give the same elements, or some of them, in another arrangement.
pub enum View {
    Identity,
    Reshape {
        allows_zero: bool,
    },
    Flatten {
        axis: i64,
    },
    /// With no axes, it removes all of size 1.
    Squeeze(Option<Vec<i64>>),
    Unsqueeze(Vec<i64>),
    /// With no order, it reverses the axes.
    Transpose(Option<Vec<i64>>),
    Slice,
    /// Only with a few constant indices. More than one needs a copy.
    Gather {
        axis: i64,
    },
    Expand,
}

/// The elements that form a row, for a norm or a softmax.
#[derive(Clone, Copy)]
pub enum Along {
    Axis(i64),
    /// This axis and all later ones.
    AxesFrom(i64),
}

/// How a convolution's window moves. Each pair is for the height and the width, and a convolution
/// in one dimension has a height of 1.
#[derive(Clone, Copy)]
pub struct Geometry {
    pub window: [usize; 2],
    pub strides: [usize; 2],
    pub dilations: [usize; 2],
    pub padding: Padding,
}

#[derive(Clone, Copy)]
pub enum Padding {
    Given {
        before: [usize; 2],
        after: [usize; 2],
    },
    /// As much as keeps the size, but for the stride. An odd total has one more on one side.
    Same {
        has_more_before: bool,
    },
}

impl Step {
    pub fn input(&self, index: usize) -> Option<ValueId> {
        *self.inputs.get(index)?
    }

    pub fn reads(&self) -> impl Iterator<Item = ValueId> {
        self.inputs.iter().flatten().copied()
    }

    pub fn weight(&self) -> Option<&WeightSource> {
        match &self.operation {
            Operation::Product { weight, .. } => weight.as_ref(),
            Operation::ScaledProduct(weight)
            | Operation::IntegerProduct(weight)
            | Operation::Conv(weight, _) => Some(weight),
            _ => None,
        }
    }
}

/// The steps, each after those whose outputs it reads.
pub fn find(model: &Model) -> Vec<Step> {
    let patterns = [attention::recognise, norms::recognise, activations::recognise];
    let mut steps =
        Vec::from_iter(model.nodes.iter().flat_map(|it| quantised::recognise(model, it)));
    let mut is_covered = vec![false; model.nodes.len()];
    steps.iter().flat_map(|step| &step.nodes).for_each(|&node| is_covered[node] = true);
    // A pattern is found from its last node.
    for id in (0..model.nodes.len()).rev() {
        if is_covered[id] || model.nodes[id].is_taken {
            continue;
        }
        let matches = patterns.iter().filter_map(|pattern| Matcher::attempt(model, id, pattern));
        let mut candidates = matches.chain(nodes::step(model, id));
        if let Some(step) = candidates.find(|step| step.nodes.iter().all(|&it| !is_covered[it])) {
            step.nodes.iter().for_each(|&node| is_covered[node] = true);
            steps.push(step);
        }
    }
    steps.sort_by_key(|step| step.nodes.iter().max().copied());
    steps
}

/// Those of the steps whose types are handled.
pub fn claimable(model: &Model) -> Vec<Step> {
    let mut steps = find(model);
    let mut is_from_shapes = vec![false; model.values.len()];
    steps.retain(|step| {
        let is_known = works_on_shapes(model, step, &is_from_shapes);
        step.outputs.iter().for_each(|&output| is_from_shapes[output] = is_known);
        is_known || suits_the_daemon(model, step)
    });
    steps
}

/// Whether the step can be computed during translation, from the shapes of tensors.
fn works_on_shapes(model: &Model, step: &Step, is_from_shapes: &[bool]) -> bool {
    let is_known = |id: ValueId| {
        let value = &model.values[id];
        // The host may compute a part of a shape too, and then passes it in.
        let is_short_list = matches!(value.sizes[..], [Some(0..=8)]) && value.ty == Type::I64;
        is_from_shapes[id] || value.numbers.is_some() || is_short_list
    };
    let has_known_type = step
        .outputs
        .iter()
        .all(|&output| matches!(model.values[output].ty, Type::F32 | Type::I32 | Type::I64));
    match step.operation {
        Operation::Shape { .. } => step.reads().all(|x| model.values[x].ty == Type::F32),
        Operation::View(View::Expand) => false,
        // If the float were an input of the partition, translation would not know it.
        Operation::Cast if step.reads().any(|x| model.values[x].ty == Type::F32) => false,
        Operation::View(_)
        | Operation::Concat { .. }
        | Operation::Arithmetic(_)
        | Operation::Apply(Function::Sqrt)
        | Operation::Cast => {
            has_known_type
                && step.reads().all(is_known)
                && step.reads().any(|it| is_from_shapes[it])
        }
        _ => false,
    }
}

fn suits_the_daemon(model: &Model, step: &Step) -> bool {
    let is_float = |value: ValueId| model.values[value].ty == Type::F32;
    let has_float_results = step.outputs.iter().copied().all(is_float);
    match step.operation {
        Operation::Shape { .. } | Operation::Cast => false,
        Operation::IntegerProduct(_) => true,
        Operation::View(_) | Operation::Split { .. } => {
            has_float_results && step.reads().skip(1).all(|it| model.values[it].ty.is_index())
        }
        _ => has_float_results && step.reads().all(is_float),
    }
}

pub fn nodes_of(group: &[&Step]) -> BTreeSet<NodeId> {
    group.iter().flat_map(|step| &step.nodes).copied().collect()
}

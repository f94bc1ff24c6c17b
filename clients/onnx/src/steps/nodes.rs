//! The steps that are a single node.

use ork_client::graph::{Arithmetic, Function, Norm};

use super::{Along, Geometry, Operation, Padding, Step, View};
use crate::model::{Model, Node, NodeId, Value};
use crate::tensor::{Type, float};
use crate::weight_source::{Order, WeightSource};

/// A later definition of an operator may have a meaning that is unknown here.
const NEWEST_VERSION: i32 = 25;

/// A node's step, unless its operator or its attributes are not handled.
pub fn step(model: &Model, id: NodeId) -> Option<Step> {
    let node = &model.nodes[id];
    let reader = Reader { model, node };
    let operation = match node.domain.as_str() {
        "" if node.version > NEWEST_VERSION => return None,
        "" => reader.computation().or_else(|| reader.view().map(Operation::View))?,
        "com.microsoft" => reader.extension()?,
        _ => return None,
    };
    let outputs = Vec::from_iter(node.writes());
    let most_outputs = match operation {
        Operation::Split { .. } => usize::MAX,
        Operation::Norm { kind: Norm::Layer, .. } => 3,
        _ => 1,
    };
    let has_no_gaps = node.outputs[..outputs.len()].iter().all(Option::is_some);
    let is_handled = (1..=most_outputs).contains(&outputs.len()) && has_no_gaps;
    let mut step = Step { operation, inputs: node.inputs.clone(), outputs, nodes: vec![id] };
    match step.operation {
        Operation::Apply(_) | Operation::Clip { .. } | Operation::Sum { .. } => {
            step.inputs.truncate(1)
        }
        _ if step.weight().is_some() => step.inputs[1] = None,
        _ => {}
    }
    is_handled.then_some(step)
}

/// The row of a Softmax node. Until version 13 it ran from the axis to the end.
pub fn softmax_row(node: &Node) -> Along {
    match node.integer("axis") {
        axis if node.version >= 13 => Along::Axis(axis.unwrap_or(-1)),
        axis => Along::AxesFrom(axis.unwrap_or(1)),
    }
}

/// A node's axes, which later versions moved from an attribute to the second input. The inner
/// option is empty if it has none, and the outer one if they are not constant.
pub fn axes(model: &Model, node: &Node) -> Option<Option<Vec<i64>>> {
    match node.input(1) {
        Some(axes) => model.values[axes].integers().map(Some),
        None => Some(node.integers("axes")),
    }
}

struct Reader<'a> {
    model: &'a Model,
    node: &'a Node,
}

impl Reader<'_> {
    fn computation(&self) -> Option<Operation> {
        use Operation::Apply;
        let node = self.node;
        let arithmetic = |kind| (node.version >= 7).then_some(Operation::Arithmetic(kind));
        Some(match node.operator.as_str() {
            "MatMul" | "Gemm" => self.product(),
            "MatMulInteger" => Operation::IntegerProduct(self.weight(Order::Columns)?.exact()?),
            "Conv" => self.conv()?,
            "Attention" => self.attention()?,
            "LayerNormalization" => self.norm(Norm::Layer),
            "RMSNormalization" | "SimplifiedLayerNormalization" => self.norm(Norm::Rms),
            "Softmax" => Operation::Softmax(softmax_row(node)),
            "ReduceSum" => self.sum(false)?,
            "ReduceMean" => self.sum(true)?,
            "GlobalAveragePool" => {
                let rank = i64::try_from(self.input(0)?.sizes.len()).ok().filter(|&it| it > 2)?;
                Operation::Sum { axes: (2..rank).collect(), keeps_axes: true, is_mean: true }
            }
            "Add" => arithmetic(Arithmetic::Add)?,
            "Sub" => arithmetic(Arithmetic::Subtract)?,
            "Mul" => arithmetic(Arithmetic::Multiply)?,
            "Div" => arithmetic(Arithmetic::Divide)?,
            "Pow" if self.is_square() => Apply(Function::Square),
            "Relu" => Apply(Function::Relu),
            "Sigmoid" => Apply(Function::Sigmoid),
            "Tanh" => Apply(Function::Tanh),
            "Exp" => Apply(Function::Exp),
            "Log" => Apply(Function::Log),
            "Neg" => Apply(Function::Negate),
            "Sqrt" => Apply(Function::Sqrt),
            "Softplus" => Apply(Function::Softplus),
            "Gelu" if node.text("approximate") == Some("tanh") => Apply(Function::Gelu),
            "Gelu" => Apply(Function::GeluErf),
            "Clip" => {
                let (min, max) = (self.bound("min", 1, f32::MIN)?, self.bound("max", 2, f32::MAX)?);
                // Where the bounds cross, ONNX gives the upper one.
                Operation::Clip { min: min.min(max), max }
            }
            "LeakyRelu" => Operation::LeakyRelu { alpha: node.float("alpha").unwrap_or(0.01) },
            "HardSigmoid" => Operation::HardSigmoid {
                alpha: node.float("alpha").unwrap_or(0.2),
                beta: node.float("beta").unwrap_or(0.5),
            },
            "Concat" => Operation::Concat { axis: node.integer("axis")? },
            "Split" => Operation::Split {
                axis: node.integer("axis").unwrap_or(0),
                sizes: node.integers("split"),
            },
            "Shape" => Operation::Shape {
                start: node.integer("start").unwrap_or(0),
                end: node.integer("end").unwrap_or(i64::MAX),
            },
            "Cast" if node.integer("to")? == self.input(0)?.ty as i64 => {
                Operation::View(View::Identity)
            }
            "Cast" => Operation::Cast,
            _ => return None,
        })
    }

    fn view(&self) -> Option<View> {
        let node = self.node;
        Some(match node.operator.as_str() {
            "Identity" => View::Identity,
            "Reshape" if node.version >= 5 => View::Reshape { allows_zero: node.flag("allowzero") },
            "Flatten" => View::Flatten { axis: node.integer("axis").unwrap_or(1) },
            "Squeeze" => View::Squeeze(axes(self.model, node)?.filter(|axes| !axes.is_empty())),
            "Unsqueeze" => View::Unsqueeze(axes(self.model, node)??),
            "Transpose" => View::Transpose(node.integers("perm")),
            "Slice" if node.version >= 10 && self.goes_forwards() => View::Slice,
            "Gather" if self.input(1)?.numbers.is_some() => {
                View::Gather { axis: node.integer("axis").unwrap_or(0) }
            }
            "Expand" => View::Expand,
            _ => return None,
        })
    }

    /// Operators of ONNX Runtime's own, which its offline optimiser writes.
    fn extension(&self) -> Option<Operation> {
        let function = match (self.node.operator.as_str(), self.node.float("alpha")) {
            ("Gelu", _) => Function::GeluErf,
            ("FastGelu", _) if self.node.input(1).is_none() => Function::Gelu,
            ("QuickGelu", Some(1.0)) => Function::Silu,
            ("QuickGelu", None | Some(1.702)) => Function::GeluQuick,
            _ => return None,
        };
        Some(Operation::Apply(function))
    }

    fn input(&self, index: usize) -> Option<&Value> {
        Some(&self.model.values[self.node.input(index)?])
    }

    fn weight(&self, order: Order) -> Option<WeightSource> {
        WeightSource::new(self.model, self.node.input(1)?, order)
    }

    fn product(&self) -> Operation {
        let node = self.node;
        let transposes = [node.flag("transA"), node.flag("transB")];
        let weight = self.weight(if transposes[1] { Order::Rows } else { Order::Columns });
        let [alpha, beta] = ["alpha", "beta"].map(|name| node.float(name).unwrap_or(1.0));
        Operation::Product { weight, transposes, alpha, beta }
    }

    fn conv(&self) -> Option<Operation> {
        let (node, filters) = (self.node, self.input(1)?.shape()?);
        let dimensions = filters.len().checked_sub(2).filter(|it| (1..=2).contains(it))?;
        let list = |name, count, default| {
            let given = node.integers(name).unwrap_or_else(|| vec![default; count]);
            let sizes = given.into_iter().map(|size| usize::try_from(size).ok());
            Option::<Vec<_>>::from_iter(sizes).filter(|sizes| sizes.len() == count)
        };
        let pair = |sizes: &[usize], height| match *sizes {
            [width] => [height, width],
            _ => [sizes[0], sizes[1]],
        };
        let padding = match node.text("auto_pad") {
            Some("SAME_UPPER") => Padding::Same { has_more_before: false },
            Some("SAME_LOWER") => Padding::Same { has_more_before: true },
            Some("VALID") => Padding::Given { before: [0; 2], after: [0; 2] },
            _ => {
                let pads = list("pads", 2 * dimensions, 0)?;
                let (before, after) = pads.split_at(dimensions);
                Padding::Given { before: pair(before, 0), after: pair(after, 0) }
            }
        };
        let geometry = Geometry {
            window: pair(&filters[2..], 1),
            strides: pair(&list("strides", dimensions, 1)?, 1),
            dilations: pair(&list("dilations", dimensions, 1)?, 1),
            padding,
        };
        let is_handled = node.integer("group").unwrap_or(1) == 1
            && !geometry.strides.contains(&0)
            && !geometry.dilations.contains(&0);
        is_handled.then_some(Operation::Conv(self.weight(Order::Filters)?, geometry))
    }

    fn attention(&self) -> Option<Operation> {
        let node = self.node;
        let has_only =
            |names: &[&str]| node.attributes.iter().all(|(it, _)| names.contains(&it.as_str()));
        let is_plain = node.inputs.iter().skip(4).all(Option::is_none)
            && !node.flag("is_causal")
            && node.float("softcap").unwrap_or(0.0) == 0.0
            && has_only(&[
                "is_causal",
                "kv_num_heads",
                "q_num_heads",
                "qk_matmul_output_mode",
                "scale",
                "softcap",
            ]);
        let heads = ["q_num_heads", "kv_num_heads"].map(|name| node.integer(name));
        is_plain.then_some(Operation::AttentionNode { scale: node.float("scale"), heads })
    }

    fn norm(&self, kind: Norm) -> Operation {
        let along = Along::AxesFrom(self.node.integer("axis").unwrap_or(-1));
        Operation::Norm { kind, epsilon: self.node.float("epsilon").unwrap_or(1e-5), along }
    }

    fn sum(&self, is_mean: bool) -> Option<Operation> {
        let axes = axes(self.model, self.node)?.unwrap_or_default();
        Some(if axes.is_empty() && self.node.flag("noop_with_empty_axes") {
            Operation::View(View::Identity)
        } else {
            Operation::Sum { axes, keeps_axes: self.node.integer("keepdims") != Some(0), is_mean }
        })
    }

    /// An exponent with more axes than the base would add to the result's.
    fn is_square(&self) -> bool {
        self.input(0).zip(self.input(1)).is_some_and(|(base, exponent)| {
            exponent.scalar() == Some(2.0) && exponent.sizes.len() <= base.sizes.len()
        })
    }

    /// A bound of Clip, which is an attribute in early versions and an input in later ones.
    fn bound(&self, name: &str, input: usize, default: f32) -> Option<f32> {
        match self.input(input) {
            Some(bound) => bound.scalar().filter(|_| bound.ty == Type::F32).map(float),
            None => Some(self.node.float(name).unwrap_or(default)),
        }
    }

    /// The daemon's strides are never negative.
    fn goes_forwards(&self) -> bool {
        let are_positive = |steps: Vec<i64>| steps.iter().all(|&step| step > 0);
        self.input(4).is_none_or(|steps| steps.integers().is_some_and(are_positive))
    }
}

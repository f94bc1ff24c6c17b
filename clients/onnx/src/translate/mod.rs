//! Translates a partition's steps into a graph for the daemon, for one run's shapes.
//!
//! Each value becomes an [`Array`]. Views and arithmetic on shapes are settled here, and leave no
//! node. An error is never fatal: it sends the run to the fallback, which has ONNX Runtime's own
//! answer for whatever is odd about it.

mod array;
mod attention;
mod builder;
mod elements;
mod products;
mod rows;
mod views;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use ork_client::Weight;
use ork_client::graph::{Graph, Operator, RegionId};

use self::array::{Array, Storage};
use crate::model::{MOST_NUMBERS, ValueId};
use crate::partition::Run;
use crate::steps::{Operation, Step};
use crate::tensor::{Type, integer};
use crate::transfers::{Output, Transfers};

/// What the daemon holds for the partition.
#[derive(Clone, Copy)]
pub struct Handles<'a> {
    /// By the first output of each weight's step.
    pub weights: &'a BTreeMap<ValueId, Weight>,
    /// The region of the other constants, and the offset of each.
    pub constants: (RegionId, &'a BTreeMap<ValueId, usize>),
    /// The region through which inputs and outputs pass.
    pub exchange: RegionId,
}

struct Translator<'a> {
    run: Run<'a>,
    handles: Handles<'a>,
    arrays: BTreeMap<ValueId, Array>,
    /// The outputs that a step has arranged for by itself.
    outputs: BTreeMap<ValueId, Output>,
    graph: Graph,
    transfers: Transfers,
}

pub fn translate(run: Run, handles: Handles) -> Result<(Graph, Transfers)> {
    let mut translator = Translator {
        run,
        handles,
        arrays: BTreeMap::new(),
        outputs: BTreeMap::new(),
        graph: Graph::default(),
        transfers: Transfers::default(),
    };
    let partition = run.partition;
    for step in &partition.steps {
        let last = &partition.model.nodes[step.nodes[step.nodes.len() - 1]];
        let arrays = translator.step(step).with_context(|| last.operator.clone())?;
        translator.arrays.extend(step.outputs.iter().copied().zip(arrays));
    }
    for &value in &partition.outputs {
        let output = translator.output(value)?;
        translator.transfers.outputs.push(output);
    }
    Ok((translator.graph, translator.transfers))
}

impl Translator<'_> {
    fn step(&mut self, step: &Step) -> Result<Vec<Array>> {
        if let Operation::IntegerProduct(weight) = &step.operation {
            return self.integer_product(step, weight).map(|()| Vec::new());
        }
        let x = self.required(step, 0)?;
        let ty = self.run.partition.model.values[step.outputs[0]].ty;
        let result = match &step.operation {
            &Operation::Product { ref weight, transposes, alpha, beta } => {
                let product = self.product(step, x, weight.is_some(), transposes)?;
                self.scale_and_add(product, alpha, self.optional(step, 2)?, beta)
            }
            Operation::ScaledProduct(_) => self.scaled_product(step, &x),
            Operation::IntegerProduct(_) => unreachable!("it has no array"),
            Operation::Conv(_, geometry) => self.conv(step, x, geometry),
            &Operation::Attention { scale, along } => {
                let [k, v] = [1, 2].map(|input| self.required(step, input));
                self.attention([x, k?, v?], self.optional(step, 3)?, scale, along)
            }
            &Operation::AttentionNode { scale, heads } => self.attention_node(step, scale, heads),
            &Operation::Norm { kind, epsilon, along } => {
                return self.norm(step, &x, kind, epsilon, along);
            }
            &Operation::Softmax(along) => self.softmax(&x, along),
            Operation::Sum { axes, keeps_axes, is_mean } => {
                self.sum(&x, axes, *keeps_axes, *is_mean)
            }
            &Operation::Arithmetic(kind) => self.arithmetic(kind, &x, &self.required(step, 1)?, ty),
            &Operation::Apply(function) => self.apply(function, &x),
            &Operation::Clip { min, max } => self.map(Operator::Clamp { min, max }, &[&x]),
            &Operation::LeakyRelu { alpha } => self.leaky_relu(&x, alpha),
            &Operation::HardSigmoid { alpha, beta } => self.hard_sigmoid(&x, alpha, beta),
            &Operation::Concat { axis } => self.concat(step, axis),
            Operation::Split { axis, sizes } => return self.split(step, &x, *axis, sizes.clone()),
            Operation::View(view) => self.view(step, x, view),
            &Operation::Shape { start, end } => Ok(views::shape(&x, start, end)),
            Operation::Cast => elements::cast(&x, ty),
        };
        Ok(vec![result?])
    }

    fn output(&mut self, value: ValueId) -> Result<Output> {
        if let Some(output) = self.outputs.remove(&value) {
            return Ok(output);
        }
        let (array, ty) = (self.array(value)?, self.run.partition.model.values[value].ty);
        let shape = array.shape();
        if let Some(numbers) = array.numbers() {
            return Ok(Output::Known { shape, ty, numbers });
        }
        ensure!(ty == Type::F32, "an output of {ty:?} is too large");
        let offset = self.copy_out(&array)?;
        Ok(Output::Floats { shape, offset })
    }

    /// A value that an earlier step has computed, or else an input.
    fn array(&self, value: ValueId) -> Result<Array> {
        if let Some(array) = self.arrays.get(&value) {
            return Ok(array.clone());
        }
        let tensor = self.run.input(value)?;
        let is_small_constant = self.run.partition.model.values[value].numbers.is_some();
        if tensor.ty == Type::F32 && !is_small_constant {
            return Ok(Array::dense(Storage::Input(value), &tensor.shape));
        }
        let is_few = tensor.shape.iter().product::<usize>() <= MOST_NUMBERS;
        ensure!(is_few && (is_small_constant || tensor.ty.is_index()), "an input is no shape");
        Ok(Array::known(tensor.numbers()?, &tensor.shape))
    }

    fn optional(&self, step: &Step, index: usize) -> Result<Option<Array>> {
        step.input(index).map(|value| self.array(value)).transpose()
    }

    fn required(&self, step: &Step, index: usize) -> Result<Array> {
        self.optional(step, index)?.with_context(|| format!("it has no input {index}"))
    }

    /// An input that is a shape, or a list of axes or positions.
    fn integers(&self, step: &Step, index: usize) -> Result<Option<Vec<i64>>> {
        let integers = |array: Array| {
            let numbers = array.numbers().context("a shape depends on the daemon's results")?;
            Ok(numbers.into_iter().map(integer).collect())
        };
        self.optional(step, index)?.map(integers).transpose()
    }
}

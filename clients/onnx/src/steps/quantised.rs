//! Recognises the products of a dynamically quantised model:
//!
//! ```text
//! rounded, x_scale, zero_point = DynamicQuantizeLinear(x)
//! y = Cast(MatMulInteger(rounded, w, zero_point, w_zero_point)) * (x_scale * w_scale)
//! ```
//!
//! That stands for `x` times the weight, with `x` rounded to one scale for the whole tensor. The
//! daemon rounds `x` itself, more finely and a few rows at a time, so it is given `x` as it is.

use super::matcher::{Matcher, is_closed};
use super::{Operation, Step};
use crate::model::{Model, Node, ValueId};
use crate::weight_source::{Order, WeightSource};

/// A step for each product that shares this node's result, if nothing else needs that.
pub fn recognise(model: &Model, node: &Node) -> Vec<Step> {
    let steps = || {
        let rounded = node.output(0).filter(|_| node.is("DynamicQuantizeLinear"))?;
        let sums = model.values[rounded].consumers.iter().map(|&it| model.nodes[it].output(0));
        let results = sums.map(|sums| next(model, next(model, sums?)?));
        let steps: Vec<_> = Option::from_iter(results.map(|it| product(model, node, it?)))?;
        let nodes = Vec::from_iter(steps.iter().flat_map(|step| step.nodes.clone()));
        let results = Vec::from_iter(steps.iter().map(|step| step.outputs[0]));
        is_closed(model, &nodes, &results).then_some(steps)
    };
    steps().unwrap_or_default()
}

/// The result of the first node that reads a value.
fn next(model: &Model, value: ValueId) -> Option<ValueId> {
    model.nodes[*model.values[value].consumers.first()?].output(0)
}

fn product(model: &Model, rounding: &Node, result: ValueId) -> Option<Step> {
    let mut matcher = Matcher::new(model);
    let pair = matcher.binary(result, "Mul")?;
    let (weight, scale) = matcher.either_way(pair, |matcher, cast, scales| {
        let sums = matcher.unary(cast, "Cast")?;
        let (product, scales) =
            (matcher.node(sums, "MatMulInteger")?, matcher.binary(scales, "Mul")?);
        let scale = matcher.either_way(scales, |_, x_scale, scale| {
            (Some(x_scale) == rounding.output(1) && model.values[scale].is_constant)
                .then_some(scale)
        })?;
        let operands = [product.input(0), product.input(2)];
        (operands == [rounding.output(0), rounding.output(2)]).then_some(())?;
        matcher.node(product.input(0)?, "DynamicQuantizeLinear")?;
        let weight = WeightSource::new(model, product.input(1)?, Order::Columns)?;
        Some((weight.less(model, product.input(3))?, scale))
    })?;
    Some(Step {
        operation: Operation::ScaledProduct(weight),
        inputs: vec![rounding.input(0), Some(scale)],
        outputs: vec![result],
        nodes: matcher.into_nodes(),
    })
}

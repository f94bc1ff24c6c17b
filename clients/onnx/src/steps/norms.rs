//! Recognises `d / sqrt(mean(d²) + epsilon)`, which is a layer norm if `d` is `x - mean(x)`, and
//! otherwise an RMS norm. Gains and biases stay steps of their own.

use ork_client::graph::Norm;

use super::matcher::{Match, Matcher};
use super::{Along, Operation, nodes};
use crate::model::ValueId;
use crate::tensor::float;

pub fn recognise(matcher: &mut Matcher, result: ValueId) -> Option<Match> {
    let [deviation, root] = quotient(matcher, result)?;
    let shifted = matcher.unary(root, "Sqrt")?;
    let (variance, epsilon) = matcher.plus_number(shifted).filter(|&(_, it)| it >= 0.0)?;
    let (squares, axis) = mean(matcher, variance)?;
    squared(matcher, squares).filter(|&base| base == deviation)?;
    let centred = matcher.optional(|matcher| {
        let [x, average] = matcher.binary(deviation, "Sub")?;
        (mean(matcher, average)? == (x, axis)).then_some(x)
    });
    let (kind, x) = centred.map_or((Norm::Rms, deviation), |x| (Norm::Layer, x));
    let along = Along::Axis(axis);
    Some((Operation::Norm { kind, epsilon: float(epsilon), along }, vec![Some(x)]))
}

/// A dividend and its divisor, of which the model may take the reciprocal first.
fn quotient(matcher: &mut Matcher, value: ValueId) -> Option<[ValueId; 2]> {
    if let Some(pair) = matcher.binary(value, "Div") {
        return Some(pair);
    }
    let pair = matcher.binary(value, "Mul")?;
    matcher.either_way(pair, |matcher, dividend, reciprocal| {
        let divisor = matcher.unary(reciprocal, "Reciprocal").or_else(|| {
            let [one, divisor] = matcher.binary(reciprocal, "Div")?;
            (matcher.scalar(one, divisor)? == 1.0).then_some(divisor)
        });
        Some([dividend, divisor?])
    })
}

/// What a value is the mean of, and along which one axis.
fn mean(matcher: &mut Matcher, value: ValueId) -> Option<(ValueId, i64)> {
    let node = matcher.node(value, "ReduceMean").filter(|it| it.integer("keepdims") != Some(0))?;
    let [axis] = nodes::axes(matcher.model, node)??[..] else { return None };
    Some((node.input(0)?, axis))
}

/// What a value is the square of.
fn squared(matcher: &mut Matcher, value: ValueId) -> Option<ValueId> {
    if let Some([base, exponent]) = matcher.binary(value, "Pow") {
        return (matcher.scalar(exponent, base)? == 2.0).then_some(base);
    }
    let [first, second] = matcher.binary(value, "Mul")?;
    (first == second).then_some(first)
}

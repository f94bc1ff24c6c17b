//! Recognises `softmax(scale * q k' + mask) v`. Exporters put the scale on the scores, on `q`, or
//! half on `q` and half on `k`.

use super::matcher::{Match, Matcher};
use super::{Operation, nodes};
use crate::model::ValueId;
use crate::tensor::float;

pub fn recognise(matcher: &mut Matcher, result: ValueId) -> Option<Match> {
    let [shares, v] = matcher.binary(result, "MatMul")?;
    let shares = matcher.optional(|it| with_nans(it, shares)).unwrap_or(shares);
    let softmax = matcher.node(shares, "Softmax")?;
    let logits = softmax.input(0)?;
    let masked = matcher.optional(|matcher| {
        let terms = matcher.binary(logits, "Add")?;
        matcher.either_way(terms, |it, unmasked, mask| Some((scores(it, unmasked)?, Some(mask))))
    });
    let ((scale, [q, k]), mask) = masked.or_else(|| Some((scores(matcher, logits)?, None)))?;
    // A product with a constant is better done as a product with a weight.
    let has_weight = [k, v].iter().any(|&operand| matcher.model.values[operand].is_constant);
    let operation =
        Operation::Attention { scale: float(scale), along: nodes::softmax_row(softmax) };
    (!has_weight).then(|| (operation, vec![Some(q), Some(k), Some(v), mask]))
}

/// The scale, `q` and the transpose of `k`.
fn scores(matcher: &mut Matcher, value: ValueId) -> Option<(f64, [ValueId; 2])> {
    let (outer, product) = matcher.scaled(value);
    let [(first, q), (second, k)] = matcher.binary(product, "MatMul")?.map(|it| matcher.scaled(it));
    Some((outer * first * second, [q, k]))
}

/// Looks through `Where(IsNaN(x), 0, x)`. With that PyTorch makes zeros of a row whose cells are
/// all hidden, as the daemon's softmax does by itself.
fn with_nans(matcher: &mut Matcher, value: ValueId) -> Option<ValueId> {
    let choice = matcher.node(value, "Where")?;
    let (x, zero) = (matcher.unary(choice.input(0)?, "IsNaN")?, choice.input(1)?);
    (choice.input(2)? == x && matcher.scalar(zero, x)? == 0.0).then_some(x)
}

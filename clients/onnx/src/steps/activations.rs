//! Recognises SiLU and the three forms of GELU. Each is `x` times a function of a polynomial in `x`.

use std::array;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use ork_client::graph::Function;

use super::Operation;
use super::matcher::{Match, Matcher};
use crate::model::ValueId;

/// Coefficients, from that of 1 to that of x³.
type Polynomial = [f64; 4];

const X: Polynomial = [0.0, 1.0, 0.0, 0.0];
const ROOT_OF_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

/// Each function, with ONNX's operator in it and that operator's argument.
const FORMS: [(Function, &str, Polynomial); 4] = [
    (Function::Silu, "Sigmoid", X),
    (Function::GeluQuick, "Sigmoid", [0.0, 1.702, 0.0, 0.0]),
    (Function::GeluErf, "Erf", [0.0, FRAC_1_SQRT_2, 0.0, 0.0]),
    (Function::Gelu, "Tanh", [0.0, ROOT_OF_2_OVER_PI, 0.0, 0.044715 * ROOT_OF_2_OVER_PI]),
];

/// The most operators from `x` to the argument.
const DEPTH: usize = 6;

pub fn recognise(matcher: &mut Matcher, result: ValueId) -> Option<Match> {
    let (coefficient, factors) = matcher.factors(result);
    matcher.either_way(factors.try_into().ok()?, |matcher, x, gate| {
        // Erf and Tanh run from -1 to 1, so they come as (1 + f) / 2.
        let shifted = matcher.optional(|it| it.plus_number(gate).filter(|&(_, one)| one == 1.0));
        let (gate, wanted) = shifted.map_or((gate, 1.0), |(inner, _)| (inner, 0.5));
        let forms = FORMS.iter().filter(|(_, it, _)| (*it == "Sigmoid") == shifted.is_none());
        forms.filter(|_| coefficient == wanted).find_map(|&(function, operator, argument)| {
            matcher.optional(|matcher| {
                let found = matcher.unary(gate, operator)?;
                let found = polynomial(matcher, found, x, DEPTH)?;
                let is_near =
                    |power: usize| (found[power] - argument[power]).abs() <= 1e-4 * argument[power];
                (0..4).all(is_near).then(|| (Operation::Apply(function), vec![Some(x)]))
            })
        })
    })
}

/// Reads a value as a polynomial in `x`.
fn polynomial(
    matcher: &mut Matcher,
    value: ValueId,
    x: ValueId,
    depth: usize,
) -> Option<Polynomial> {
    if value == x {
        return Some(X);
    }
    if let Some(number) = matcher.scalar(value, x) {
        return Some([number, 0.0, 0.0, 0.0]);
    }
    let mut operators = ["Add", "Mul", "Div", "Pow"].into_iter();
    let (operator, pair) = operators.find_map(|it| Some((it, matcher.binary(value, it)?)))?;
    let [a, b] = pair.map(|operand| polynomial(matcher, operand, x, depth.checked_sub(1)?));
    match (operator, a?, b?) {
        ("Add", a, b) => Some(array::from_fn(|power| a[power] + b[power])),
        ("Mul", a, b) => multiply(a, b),
        ("Div", a, [divisor, 0.0, 0.0, 0.0]) => Some(a.map(|it| it / divisor)),
        ("Pow", a, [2.0, 0.0, 0.0, 0.0]) => multiply(a, a),
        ("Pow", a, [3.0, 0.0, 0.0, 0.0]) => multiply(multiply(a, a)?, a),
        _ => None,
    }
}

fn multiply(a: Polynomial, b: Polynomial) -> Option<Polynomial> {
    let mut product = [0.0; 7];
    for (i, j) in (0..4).flat_map(|i| (0..4).map(move |j| (i, j))) {
        product[i + j] += a[i] * b[j];
    }
    (product[4..] == [0.0; 3]).then(|| array::from_fn(|power| product[power]))
}

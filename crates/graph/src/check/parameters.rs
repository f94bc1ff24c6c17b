//! The parameters that are floats. A bad one could only make results NaN, but that would be silent.

use crate::{Attention, Gate, Operator, Rope, Softmax, Yarn};

pub fn check(operator: &Operator) -> Result<(), String> {
    match *operator {
        Operator::Attention(Attention { softmax: Softmax { scale, alibi, .. }, cap, .. }) => {
            finite([("scale", scale), ("alibi", alibi), ("cap", cap)])
        }
        Operator::Softmax(Softmax { scale, alibi, .. }) => {
            finite([("scale", scale), ("alibi", alibi)])
        }
        Operator::Norm { epsilon, .. } => {
            require!(
                (0.0..f32::INFINITY).contains(&epsilon),
                "epsilon is {epsilon}, but must be finite and at least 0"
            );
            Ok(())
        }
        Operator::Scale { factor, offset } => numbers([("factor", factor), ("offset", offset)]),
        Operator::Clamp { min, max } => numbers([("min", min), ("max", max)]),
        Operator::Gate(Gate::Shifted { alpha, limit }) => {
            numbers([("alpha", alpha), ("limit", limit)])
        }
        Operator::Gate(Gate::Clamped { limit }) => numbers([("limit", limit)]),
        Operator::Rope(Rope { base, scale, magnitude, yarn, .. }) => {
            require!(base.is_sign_positive() && base != 0.0, "base is {base}, but must be above 0");
            if let Some(Yarn { mix, low, high }) = yarn {
                numbers([("mix", mix), ("low", low), ("high", high)])?;
            }
            finite([("base", base), ("scale", scale), ("magnitude", magnitude)])
        }
        _ => Ok(()),
    }
}

fn finite<const N: usize>(parameters: [(&str, f32); N]) -> Result<(), String> {
    for (name, value) in parameters {
        require!(value.is_finite(), "{name} is {value}, but must be finite");
    }
    Ok(())
}

fn numbers<const N: usize>(parameters: [(&str, f32); N]) -> Result<(), String> {
    for (name, value) in parameters {
        require!(!value.is_nan(), "{name} is not a number");
    }
    Ok(())
}

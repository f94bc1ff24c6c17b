//! Functions of one or two numbers.

use std::f64::consts::{FRAC_2_PI, FRAC_2_SQRT_PI, SQRT_2};

use ork_graph::{Arithmetic, Function, Gate};

pub fn arithmetic(arithmetic: Arithmetic, x: f64, b: f64) -> f64 {
    match arithmetic {
        Arithmetic::Add => x + b,
        Arithmetic::Subtract => x - b,
        Arithmetic::Multiply => x * b,
        Arithmetic::Divide => x / b,
    }
}

pub fn apply(function: Function, x: f64) -> f64 {
    match function {
        Function::Silu => x * sigmoid(x),
        Function::Gelu => 0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
        Function::GeluQuick => x * sigmoid(1.702 * x),
        Function::GeluErf => 0.5 * x * (1.0 + erf(x / SQRT_2)),
        // Above 40 the two are the same f64, and later the exponential overflows.
        Function::Softplus if x > 40.0 => x,
        Function::Softplus => x.exp().ln_1p(),
        Function::Step => f64::from(x > 0.0),
        Function::Relu => clamp(x, 0.0, f32::INFINITY),
        Function::Sigmoid => sigmoid(x),
        Function::Tanh => x.tanh(),
        Function::Exp => x.exp(),
        Function::Log => x.ln(),
        Function::Negate => -x,
        Function::Square => x * x,
        Function::Sqrt => x.sqrt(),
    }
}

pub fn gate(gate: Gate, x: f64, b: f64) -> f64 {
    let at_most = |limit| clamp(x, f32::NEG_INFINITY, limit);
    match gate {
        Gate::Plain(function) => apply(function, x) * b,
        Gate::Shifted { alpha, limit } => {
            let a = at_most(limit);
            a * sigmoid(f64::from(alpha) * a) * (clamp(b, -limit, limit) + 1.0)
        }
        Gate::Clamped { limit } => apply(Function::Silu, at_most(limit)) * clamp(b, -limit, limit),
    }
}

/// Unlike [`f64::clamp`], it allows bounds in the wrong order.
pub fn clamp(x: f64, min: f32, max: f32) -> f64 {
    if x.is_nan() { x } else { x.min(max.into()).max(min.into()) }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// By the series `2 / sqrt(pi) * exp(-x^2) * (x + 2x^3 / 3 + 4x^5 / 15 + ...)`, whose terms all have
/// one sign, so that nothing cancels.
fn erf(x: f64) -> f64 {
    if x.abs() > 6.0 {
        return x.signum();
    }
    let (mut term, mut sum) = (x, 0.0);
    for n in 0..150 {
        sum += term;
        term *= 2.0 * x * x / f64::from(2 * n + 3);
    }
    FRAC_2_SQRT_PI * (-x * x).exp() * sum
}

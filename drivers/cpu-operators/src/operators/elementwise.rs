//! Operators whose every result needs one element of each input.
//!
//! Each is a formula, which becomes a loop over dense f32. The code that feeds rows to such a loop
//! calls it through a pointer, and so is compiled once and not once for each formula.

use std::ops::Range;

use ork_driver_api::BadIndex;
use ork_graph::{Arithmetic, Function, Gate};
use ork_simd::{Exponential, Simd};

use crate::functions::Functions;
use crate::memory::{Buffer, Floats, Operand, Row, chunks, transform};

/// Sets `y` from `N` inputs of its length.
type Loop<'a, const N: usize> = &'a dyn Fn(&[Floats; N], Floats);

/// Makes a [`Loop`] of a formula in vectors.
macro_rules! formula {
    ($s:ident, |$($input:ident),*| $result:expr) => {
        &move |inputs: &[Floats; _], y: Floats| {
            with_instructions!($s, transform($s, *inputs, [y], inlined!(|[$($input),*]| [$result])))
        }
    };
}

pub fn scale<S: Simd>(s: S, factor: f32, offset: f32, x: Operand, y: Operand, rows: Range<usize>) {
    unary(s, x, y, rows, formula!(s, |x| s.polynomial([offset, factor], x)));
}

pub fn clamp<S: Simd>(s: S, min: f32, max: f32, x: Operand, y: Operand, rows: Range<usize>) {
    unary(s, x, y, rows, formula!(s, |x| s.clamp(x, min, max)));
}

pub fn apply<S: Simd>(s: S, function: Function, x: Operand, y: Operand, rows: Range<usize>) {
    with_function(s, function, &mut |function| unary(s, x, y, rows.clone(), function));
}

pub fn arithmetic<S: Simd>(
    s: S,
    kind: Arithmetic,
    x: Operand,
    b: Operand,
    y: Operand,
    rows: Range<usize>,
) {
    let run = |formula: Loop<2>| binary(s, x, b, y, rows, formula);
    match kind {
        Arithmetic::Add => run(formula!(s, |x, b| s.fadd(x, b))),
        Arithmetic::Subtract => run(formula!(s, |x, b| s.fsub(x, b))),
        Arithmetic::Multiply => run(formula!(s, |x, b| s.fmul(x, b))),
        Arithmetic::Divide => run(formula!(s, |x, b| s.fdiv(x, b))),
    }
}

pub fn gate<S: Simd>(s: S, gate: Gate, x: Operand, b: Operand, y: Operand, rows: Range<usize>) {
    let run = |formula: Loop<2>| binary(s, x, b, y, rows.clone(), formula);
    let unbounded = f32::NEG_INFINITY;
    match gate {
        Gate::Plain(Function::Silu) => run(formula!(s, |x, b| s.fmul(s.swish(x, 1.0), b))),
        Gate::Plain(Function::Gelu) => run(formula!(s, |x, b| s.fmul(s.gelu(x), b))),
        // The rarer gates take two passes, and so need no loops of their own.
        Gate::Plain(function) => with_function(s, function, &mut |function| {
            let multiply: Loop<2> = formula!(s, |x, b| s.fmul(x, b));
            run(&|&[x, b], y| {
                let buffer = &mut Buffer::new();
                let activated = buffer.floats(y.len());
                function(&[x], activated);
                multiply(&[activated, b], y);
            });
        }),
        Gate::Shifted { alpha, limit } => run(formula!(s, |x, b| {
            let shifted = s.fadd(s.clamp(b, -limit, limit), s.splat_float(1.0));
            s.fmul(s.swish(s.clamp(x, unbounded, limit), alpha), shifted)
        })),
        Gate::Clamped { limit } => run(formula!(s, |x, b| {
            s.fmul(s.swish(s.clamp(x, unbounded, limit), 1.0), s.clamp(b, -limit, limit))
        })),
    }
}

pub fn add_id<S: Simd>(
    s: S,
    x: Operand,
    table: Operand,
    ids: Operand,
    y: Operand,
    rows: Range<usize>,
) -> Result<(), BadIndex> {
    let add: Loop<2> = formula!(s, |x, b| s.fadd(x, b));
    for at @ [used, token, _] in y.positions(rows) {
        match ids.row([token, 0, 0]).optional_index(used, table.sizes()[1])? {
            Some(id) => binary_row(s, x.row(at), table.row([id, 0, 0]), y.row(at), add),
            None => y.row(at).copy_from(s, x.row(at)),
        }
    }
    Ok(())
}

/// Lends the loop for a function.
fn with_function<S: Simd>(s: S, function: Function, run: &mut dyn FnMut(Loop<1>)) {
    match function {
        Function::Silu => run(formula!(s, |x| s.swish(x, 1.0))),
        Function::Gelu => run(formula!(s, |x| s.gelu(x))),
        Function::GeluQuick => run(formula!(s, |x| s.swish(x, 1.702))),
        Function::GeluErf => run(formula!(s, |x| s.gelu_erf(x))),
        Function::Softplus => run(formula!(s, |x| s.softplus(x))),
        Function::Step => run(formula!(s, |x| s.and(s.fless(s.splat(0), x), s.splat_float(1.0)))),
        Function::Relu => run(formula!(s, |x| s.fmax(s.splat(0), x))),
        Function::Sigmoid => run(formula!(s, |x| s.sigmoid(x))),
        Function::Tanh => run(formula!(s, |x| s.tanh(x))),
        Function::Exp => run(formula!(s, |x| s.exp(x))),
        Function::Log => run(formula!(s, |x| s.ln(x))),
        Function::Negate => run(formula!(s, |x| s.negate(x))),
        Function::Square => run(formula!(s, |x| s.fmul(x, x))),
        Function::Sqrt => run(formula!(s, |x| s.fsqrt(x))),
    }
}

#[inline(never)]
fn unary<S: Simd>(s: S, x: Operand, y: Operand, rows: Range<usize>, formula: Loop<1>) {
    let (x_buffer, y_buffer) = (&mut Buffer::new(), &mut Buffer::new());
    for at in y.positions(rows) {
        let (x, y) = (x.row(at), y.row(at));
        for chunk in chunks(y.len()) {
            let x = x.part(chunk.clone()).read(s, x_buffer);
            y.part(chunk).write(s, y_buffer, |y| formula(&[x], y));
        }
    }
}

/// `b` is tiled.
#[inline(never)]
fn binary<S: Simd>(s: S, x: Operand, b: Operand, y: Operand, rows: Range<usize>, formula: Loop<2>) {
    let len = y.sizes()[0];
    for at in y.positions(rows) {
        let (x, b, y) = (x.row(at), b.tiled_row(at), y.row(at));
        let b = if b.len() == 1 { b.first_repeated(len) } else { b };
        let mut tile = 0..b.len();
        while tile.start < len {
            binary_row(s, x.part(tile.clone()), b, y.part(tile.clone()), formula);
            tile = tile.end..tile.end + b.len();
        }
    }
}

#[inline(always)]
fn binary_row<S: Simd>(s: S, x: Row, b: Row, y: Row, formula: Loop<2>) {
    let [x_buffer, b_buffer, y_buffer] = &mut [Buffer::new(), Buffer::new(), Buffer::new()];
    for chunk in chunks(y.len()) {
        let x = x.part(chunk.clone()).read(s, x_buffer);
        let b = b.part(chunk.clone()).read(s, b_buffer);
        y.part(chunk).write(s, y_buffer, |y| formula(&[x, b], y));
    }
}

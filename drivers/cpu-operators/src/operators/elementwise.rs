//! Operators whose every result needs one element of each input.
//!
//! Each is a formula, which becomes a loop over dense f32. The code that feeds rows to such a loop
//! calls it through a pointer, and so is compiled once and not once for each formula.

use std::ops::Range;

use ork_driver_api::BadIndex;
use ork_graph::{Arithmetic, DataType, Function, Gate};
use ork_simd::{Exponential, Simd};

use crate::functions::Functions;
use crate::memory::{Buffer, FloatRows, Grid, Operand, chunks, transform};

/// Sets `y` from `N` inputs of its sizes.
type Loop<'a, const N: usize> = &'a dyn Fn(&[FloatRows; N], &FloatRows);

/// Makes a [`Loop`] of a formula in vectors.
macro_rules! formula {
    ($s:ident, |$($input:ident),*| $result:expr) => {
        &move |inputs: &[FloatRows; _], y: &FloatRows| {
            with_instructions!($s, {
                let ([$($input),*], y) = (*inputs, *y);
                for row in 0..y.count() {
                    let formula = inlined!(|[$($input),*]: [_; _]| [$result]);
                    transform($s, [$($input.row(row)),*], [y.row(row)], formula);
                }
            })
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
    let is_plain = |x: Operand| x.layout().ty == DataType::F32 && x.layout().has_dense_rows();
    if kind == Arithmetic::Multiply && b.sizes()[0] == 1 && [x, b, y].into_iter().all(is_plain) {
        return with_instructions!(s, weigh_rows(s, x, b, y, rows));
    }
    let run = |formula: Loop<2>| binary(s, x, b, y, rows, formula);
    match kind {
        Arithmetic::Add => run(formula!(s, |x, b| s.fadd(x, b))),
        Arithmetic::Subtract => run(formula!(s, |x, b| s.fsub(x, b))),
        Arithmetic::Multiply => run(formula!(s, |x, b| s.fmul(x, b))),
        Arithmetic::Divide => run(formula!(s, |x, b| s.fdiv(x, b))),
    }
}

/// Multiplies each row by one number, as routers and gates by head do. The general path would first
/// spread that number over a buffer.
#[inline(always)]
fn weigh_rows<S: Simd>(s: S, x: Operand, weights: Operand, y: Operand, rows: Range<usize>) {
    for at in y.positions(rows) {
        let weight = s.splat_float(weights.tiled_row(at).floats().get(0));
        transform(
            s,
            [x.row(at).floats()],
            [y.row(at).floats()],
            inlined!(|[x]| [s.fmul(x, weight)]),
        );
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
            run(&|inputs, y| in_two_passes(function, formula!(s, |x, b| s.fmul(x, b)), inputs, y));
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
            Some(id) => feed(s, [x.grid(at, 1), table.grid([id, 0, 0], 1)], y.grid(at, 1), add),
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

/// `y = second(first(x), b)`.
fn in_two_passes(first: Loop<1>, second: Loop<2>, [x, b]: &[FloatRows; 2], y: &FloatRows) {
    let buffer = &mut Buffer::new();
    for row in 0..y.count() {
        for chunk in chunks(y.row(row).len()) {
            let [x, b, y] = [x, b, y].map(|rows| FloatRows::one(rows.row(row).part(chunk.clone())));
            let between = FloatRows::one(buffer.floats(chunk.len()));
            first(&[x], &between);
            second(&[between, b], &y);
        }
    }
}

#[inline(never)]
fn unary<S: Simd>(s: S, x: Operand, y: Operand, rows: Range<usize>, formula: Loop<1>) {
    for (at, count) in y.runs(rows) {
        feed(s, [x.grid(at, count)], y.grid(at, count), formula);
    }
}

/// `b` is tiled.
#[inline(never)]
fn binary<S: Simd>(s: S, x: Operand, b: Operand, y: Operand, rows: Range<usize>, formula: Loop<2>) {
    let (len, tile) = (y.sizes()[0], b.sizes()[0]);
    for (mut at, mut left) in y.runs(rows) {
        while left > 0 {
            let b = b.tiled_grid(at, left);
            let (x, y) = (x.grid(at, b.row_count()), y.grid(at, b.row_count()));
            if tile == len {
                feed(s, [x, b], y, formula);
            } else if tile == 1 {
                feed_converted(s, [x, b.first_column_repeated(len)], y, formula);
            } else {
                for columns in (0..len).step_by(tile).map(|first| first..first + tile) {
                    feed(s, [x.columns(columns.clone()), b], y.columns(columns), formula);
                }
            }
            at[0] += b.row_count();
            left -= b.row_count();
        }
    }
}

#[inline(always)]
fn feed<S: Simd, const N: usize>(s: S, inputs: [Grid; N], y: Grid, formula: Loop<N>) {
    match y.as_float_rows() {
        Some(y) if inputs.iter().all(|x| x.as_float_rows().is_some()) => {
            formula(&std::array::from_fn(|input| inputs[input].float_rows()), &y);
        }
        _ => feed_converted(s, inputs, y, formula),
    }
}

#[inline(never)]
fn feed_converted<S: Simd, const N: usize>(s: S, inputs: [Grid; N], y: Grid, formula: Loop<N>) {
    let (mut buffers, results) = ([const { Buffer::new() }; N], &mut Buffer::new());
    for row in 0..y.row_count() {
        for chunk in chunks(y.row(row).len()) {
            let mut parts = inputs.iter().map(|x| x.row(row).part(chunk.clone()));
            let inputs = buffers.each_mut().map(|buffer| {
                FloatRows::one(parts.next().expect("each has a buffer").read(s, buffer))
            });
            y.row(row).part(chunk).write(s, results, |y| formula(&inputs, &FloatRows::one(y)));
        }
    }
}

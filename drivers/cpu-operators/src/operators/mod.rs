//! The operators that compute a range of rows.

mod convolution;
mod elementwise;
mod hadamard;
mod indexed;
mod movement;
mod norm;
mod reduce;
mod rope;
mod softmax;
mod sort;
mod whole_rows;
mod windows;

use std::ops::Range;

use ork_driver_api::BadIndex;
use ork_graph::Operator;
use ork_simd::Simd;

use crate::memory::Operands;

pub fn run<S: Simd>(
    s: S,
    operator: &Operator,
    operands: Operands,
    rows: Range<usize>,
) -> Result<(), BadIndex> {
    let (x, y, input) = (operands.input(0), operands.output(), |index| operands.input(index));
    let counted = if matches!(operator, Operator::Scatter) { x } else { y };
    assert!(rows.end <= counted.layout().rows(), "{} has no rows {rows:?}", operator.name());
    if rows.is_empty() {
        return Ok(());
    }
    match *operator {
        Operator::Norm { kind, epsilon } => norm::normalise(s, kind, epsilon, x, y, rows),
        Operator::Arithmetic(kind) => elementwise::arithmetic(s, kind, x, input(1), y, rows),
        Operator::AddId => elementwise::add_id(s, x, input(1), input(2), y, rows)?,
        Operator::Scale { factor, offset } => elementwise::scale(s, factor, offset, x, y, rows),
        Operator::Clamp { min, max } => elementwise::clamp(s, min, max, x, y, rows),
        Operator::Apply(function) => elementwise::apply(s, function, x, y, rows),
        Operator::Gate(gate) => elementwise::gate(s, gate, x, input(1), y, rows),
        Operator::Rope(ref parameters) => rope::rotate(s, parameters, operands, rows),
        Operator::Softmax(parameters) => softmax::softmax(s, parameters, operands, rows),
        Operator::Hadamard => hadamard::hadamard(s, x, y, rows),
        Operator::SumRows => norm::sum_rows(s, x, y, rows),
        Operator::Argsort { descending } => sort::argsort(s, descending, x, y, rows),
        Operator::Copy => movement::copy(s, x, y, rows),
        Operator::Gather => indexed::gather(s, x, input(1), y, rows)?,
        Operator::Scatter => indexed::scatter(s, x, input(1), y, rows)?,
        Operator::Concat { axis } => movement::concat(s, axis, x, input(1), y, rows),
        Operator::Repeat => movement::repeat(s, x, y, rows),
        Operator::Pad { before } => movement::pad(s, before, x, y, rows),
        Operator::Windows(ref parameters) => windows::gather(s, parameters, x, y, rows),
        Operator::SsmConv => convolution::convolve(s, x, input(1), y, rows),
        Operator::Matmul(_)
        | Operator::MatmulId(_)
        | Operator::GetRows(_)
        | Operator::MatmulViews
        | Operator::Attention(_)
        | Operator::SsmScan
        | Operator::GatedDelta => panic!("{} is not a row operator", operator.name()),
    }
    Ok(())
}

//! Estimates of how long work takes on one core, by which it is cut into jobs.
//!
//! They need only be right to a factor of two or so. The costs of elements were measured with AVX2
//! on a Xeon, with operands in the cache. Those for Arm are scaled from them, and are not measured.

use ork_graph::{DataType, Function, Gate, Layout, Operator, Windows};

/// An A76 has half the lanes of AVX2, and a slower clock.
const SLOWDOWN: f32 = if cfg!(target_arch = "x86_64") { 1.0 } else { 2.5 };

/// Finding a row, and starting a loop over it.
const ROW: f32 = 8.0;
/// For each element: one pass of light arithmetic, an exponential, and a move on its own.
const PASS: f32 = 0.1;
const EXPONENTIAL: f32 = 0.5;
const SINGLE_MOVE: f32 = 0.4;

/// The nanoseconds that [`Operators::run_rows`](crate::Operators::run_rows) takes for one row, which
/// for a scatter is a row of `x`.
pub fn row_time(operator: &Operator, inputs: &[Layout], output: &Layout) -> f32 {
    let is_of_x =
        matches!(operator, Operator::Scatter | Operator::SumRows | Operator::Argsort { .. });
    let len = if is_of_x { inputs[0].sizes[0] } else { output.sizes[0] };
    let arithmetic = match *operator {
        Operator::Apply(function) | Operator::Gate(Gate::Plain(function)) => {
            function_time(function)
        }
        Operator::Gate(_) => EXPONENTIAL + PASS,
        Operator::Softmax(_) => EXPONENTIAL + 3.0 * PASS,
        Operator::Norm { .. } | Operator::Rope(_) => 1.5 * PASS,
        Operator::Hadamard => PASS * len.ilog2() as f32 / 2.0,
        Operator::Argsort { .. } => 2.0 + output.sizes[0].ilog2() as f32,
        Operator::Windows(Windows { sizes, .. }) => PASS + (ROW / sizes[0] as f32).min(SINGLE_MOVE),
        Operator::SsmConv => 2.0 * PASS * inputs[1].sizes[0] as f32,
        _ => PASS,
    };
    let is_data = |&(index, _): &(usize, _)| Some(index) != operator.index_input();
    let data = inputs.iter().enumerate().filter(is_data).map(|(_, layout)| layout);
    let conversions: f32 = data.chain([output]).map(conversion_time).sum();
    // Short rows are moved many at a time.
    let is_batched = match operator {
        Operator::Copy => len.min(inputs[0].sizes[0]) < 8 && !inputs[0].is_dense(),
        Operator::Concat { axis: 0 } => len < 8,
        Operator::Scatter => len == 1,
        _ => false,
    };
    let start = if is_batched { len as f32 * SINGLE_MOVE } else { ROW };
    SLOWDOWN * (start + len as f32 * (arithmetic + conversions))
}

/// The nanoseconds that one token takes for so many rows of a recurrent state.
pub(crate) fn band_time(rows: usize, width: usize, passes: usize) -> f32 {
    SLOWDOWN * (6.0 * ROW + (rows * passes) as f32 * (2.0 + width as f32 * PASS))
}

fn function_time(function: Function) -> f32 {
    match function {
        Function::Step | Function::Relu | Function::Negate | Function::Square => PASS,
        Function::GeluErf | Function::Softplus | Function::Log => 2.0 * EXPONENTIAL,
        _ => EXPONENTIAL,
    }
}

/// What each element costs beyond one of dense f32.
fn conversion_time(layout: &Layout) -> f32 {
    let spacing = if layout.has_dense_rows() { 0.0 } else { SINGLE_MOVE };
    match layout.ty {
        DataType::F16 | DataType::BF16 => spacing + PASS,
        DataType::Q8_0 | DataType::Q4_0 => 3.0 * PASS,
        _ => spacing,
    }
}

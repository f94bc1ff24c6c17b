//! Reads one of ggml's nodes as one of Ork's.
//!
//! ggml extends an operator by giving it another source, or a meaning for a parameter word that was
//! zero. So each operator here states how many of both it knows, and a node with more is declined.
//! Whether the shapes suit the daemon is for `ork_graph::check` to say.

use ork_client::graph::{
    Arithmetic, Attention, DataType, Function, Gate, Layout, Norm, Operator, Product, Softmax,
};
use ork_tensor::{Precision, WeightSpec};

use super::preludes::Prelude;
use super::reading::{Operand, Reader, Reading, Unknown, data_type, product, weight_spec};
use super::{Role, rope, windows};
use crate::abi::Tensor;

/// Reads a node whose operator ggml calls `name`. `role` says what a leaf's memory is for.
pub fn read<'graph>(
    name: &str,
    node: &'graph Tensor,
    role: impl Fn(&Tensor) -> Role,
) -> Result<Reading<'graph>, Unknown> {
    let node = Reader(node);
    let arithmetic = |kind| node.plain(Operator::Arithmetic(kind), 2, 0);
    let norm = |kind| node.plain(Operator::Norm { kind, epsilon: node.float(0) }, 1, 1);
    let function = |function| node.plain(Operator::Apply(function), 1, 0);
    // These are all one operator to ggml, whose first word says which.
    let unary = |function| node.plain(Operator::Apply(function), 1, 1);
    let gated = |function| gate(node.known(2, 2)?, Gate::Plain(function));
    match name {
        "MUL_MAT" => matmul(node.known(2, 4)?, role),
        "MUL_MAT_ID" => matmul_id(node.known(3, 4)?, role),
        "GET_ROWS" => get_rows(node.known(2, 0)?, role),
        "FLASH_ATTN_EXT" => attention(node.known(5, 5)?),
        "SOFT_MAX" => softmax(node.known(3, 2)?),
        "ROPE" => rope::read(node.known(3, 16)?),
        "IM2COL" => windows::im2col(node.known(2, 7)?),
        "CONV_2D" if node.tensor(0).is_ok_and(|kernel| is_constant(kernel, role(kernel))) => {
            windows::convolution(node.known(2, 6)?)
        }
        "CONV_2D" => Err("its kernel is not a weight".to_owned()),
        "POOL_1D" => windows::pool(node.known(1, 4)?, 1),
        "POOL_2D" => windows::pool(node.known(1, 7)?, 2),
        "ADD" => arithmetic(Arithmetic::Add),
        "SUB" => arithmetic(Arithmetic::Subtract),
        "MUL" => arithmetic(Arithmetic::Multiply),
        "DIV" => arithmetic(Arithmetic::Divide),
        "ADD_ID" => node.plain(Operator::AddId, 3, 0),
        "SCALE" => {
            node.plain(Operator::Scale { factor: node.float(0), offset: node.float(1) }, 1, 2)
        }
        "CLAMP" => node.plain(Operator::Clamp { min: node.float(0), max: node.float(1) }, 1, 2),
        "RMS_NORM" => norm(Norm::Rms),
        "NORM" => norm(Norm::Layer),
        "L2_NORM" => norm(Norm::L2),
        "SQR" => function(Function::Square),
        "SQRT" => function(Function::Sqrt),
        "LOG" => function(Function::Log),
        "SILU" => unary(Function::Silu),
        "GELU" => unary(Function::Gelu),
        "GELU_QUICK" => unary(Function::GeluQuick),
        "GELU_ERF" => unary(Function::GeluErf),
        "SOFTPLUS" => unary(Function::Softplus),
        "STEP" => unary(Function::Step),
        "RELU" => unary(Function::Relu),
        "SIGMOID" => unary(Function::Sigmoid),
        "TANH" => unary(Function::Tanh),
        "EXP" => unary(Function::Exp),
        "NEG" => unary(Function::Negate),
        "REGLU" => gated(Function::Relu),
        "GEGLU" => gated(Function::Gelu),
        "GEGLU_ERF" => gated(Function::GeluErf),
        "GEGLU_QUICK" => gated(Function::GeluQuick),
        "SWIGLU" => gated(Function::Silu),
        "SWIGLU_OAI" => {
            gate(node.known(2, 4)?, Gate::Shifted { alpha: node.float(2), limit: node.float(3) })
        }
        "SWIGLU_CLAMP" => gate(node.known(2, 4)?, Gate::Clamped { limit: node.float(3) }),
        "CONT" | "DUP" => node.plain(Operator::Copy, 1, 0),
        // The last source of these two is the destination.
        "CPY" => node.known(2, 0)?.with(Operator::Copy, node.operands(1)?),
        "SET_ROWS" => node.known(3, 0)?.with(Operator::Scatter, node.operands(2)?),
        "CONCAT" => node.plain(Operator::Concat { axis: node.count(0)? }, 2, 1),
        "REPEAT" => node.plain(Operator::Repeat, 1, 0),
        "PAD" => {
            let before = [node.count(0)?, node.count(2)?, node.count(4)?, node.count(6)?];
            node.plain(Operator::Pad { before }, 1, 8)
        }
        "SUM_ROWS" => node.plain(Operator::SumRows, 1, 0),
        "ARGSORT" => match node.integer(0) {
            order @ (0 | 1) => node.plain(Operator::Argsort { descending: order == 1 }, 1, 1),
            _ => Err(node.unknown(0)),
        },
        "TOP_K" => node.plain(Operator::Argsort { descending: true }, 1, 0),
        "SSM_CONV" => node.plain(Operator::SsmConv, 2, 0),
        "SSM_SCAN" => with_one_snapshot(node)?.plain(Operator::SsmScan, 7, 1),
        "GATED_DELTA_NET" => gated_delta(with_one_snapshot(node)?.known(6, 1)?),
        _ => Err("Ork has no such operator".to_owned()),
    }
}

/// Whether the daemon may keep a packed copy of a tensor: whether it is unlikely to change.
fn is_constant(tensor: &Tensor, role: Role) -> bool {
    // A KV cache has no stated role either, but is only ever read through views.
    role.is_weight()
        || role == Role::Unstated
            && tensor.is_leaf()
            && !tensor.is_view()
            && !tensor.is_graph_input()
}

fn packed<'graph>(
    node: Reader<'graph>,
    operator: fn(Product) -> Operator,
    precision: Precision,
    inputs: Vec<Operand<'graph>>,
) -> Result<Reading<'graph>, Unknown> {
    let weight = node.tensor(0)?;
    Ok(Reading {
        weight: Some((weight, weight_spec(weight)?)),
        ..node.with(operator(product(precision)), inputs)?
    })
}

/// `High` where the graph asks for f32 accumulation, or forbids 8-bit activations.
fn precision(node: Reader) -> Result<Precision, Unknown> {
    const ACCUMULATOR: usize = 0;
    const NARROWEST_X: usize = 3;
    const F32: i32 = 10;
    const F16: i32 = 20;
    let is_high =
        node.integer(ACCUMULATOR) == F32 || (F32..=F16).contains(&node.integer(NARROWEST_X));
    match node.integer(2) {
        0 => Ok(if is_high { Precision::High } else { Precision::Auto }),
        _ => Err(node.unknown(2)),
    }
}

fn matmul<'graph>(
    node: Reader<'graph>,
    role: impl Fn(&Tensor) -> Role,
) -> Result<Reading<'graph>, Unknown> {
    const HINT: usize = 1;
    const IS_HADAMARD: i32 = 1;
    let (matrix, second, precision) = (node.tensor(0)?, node.tensor(1)?, precision(node)?);
    match node.integer(HINT) {
        0 => {}
        IS_HADAMARD => return node.with(Operator::Hadamard, vec![node.operand(1)?]),
        _ => return Err(node.unknown(HINT)),
    }
    let (role, is_second_a_weight) = (role(matrix), role(second).is_weight());
    // In ggml's convolutions the weight comes second, so the result is Ork's transposed.
    if is_second_a_weight
        && !is_constant(matrix, role)
        && let Ok(spec @ WeightSpec { experts: 1, .. }) = weight_spec(second)
    {
        let results = Layout::dense(DataType::F32, &[spec.n, matrix.ne[1]]);
        return Ok(Reading {
            preludes: vec![Prelude::transposing(Operator::Matmul(product(precision)), results)],
            weight: Some((second, spec)),
            ..node.with(Operator::Copy, node.operands(1)?)?
        });
    }
    let x = node.operand(1)?;
    if role != Role::Packed
        && let Some(reading) = depthwise(node, x)
    {
        return Ok(reading);
    }
    // Floats of no stated role may be set anew for each run, and can be multiplied where they lie.
    let is_worth_packing =
        role != Role::Unstated || !data_type(matrix).is_some_and(DataType::is_float);
    let must_be_packed = role == Role::Packed || data_type(matrix).is_none();
    if is_constant(matrix, role)
        && (must_be_packed || is_worth_packing && weight_spec(matrix).is_ok())
    {
        packed(node, Operator::Matmul, precision, vec![x])
    } else {
        node.with(Operator::MatmulViews, vec![node.operand(0)?, x])
    }
}

/// A depthwise convolution has a matrix of one short row for each channel, and many windows. That is
/// several times faster with the windows for the matrix, and the results lie in the same order.
fn depthwise<'graph>(node: Reader<'graph>, windows: Operand<'graph>) -> Option<Reading<'graph>> {
    let (mut kernels, [len, _, channels, images]) = (node.operand(0).ok()?, windows.layout.sizes);
    let Layout { ty, sizes, strides } = &mut kernels.layout;
    if channels == 1 || *sizes != [len, 1, channels, 1] || !ty.is_float() {
        return None;
    }
    (sizes[3], strides[3]) = (images, 0);
    let reading = node.with(Operator::MatmulViews, vec![windows, kernels]).ok()?;
    Some(Reading { output: reading.output.transposed(0, 1), ..reading })
}

fn matmul_id<'graph>(
    node: Reader<'graph>,
    role: impl Fn(&Tensor) -> Role,
) -> Result<Reading<'graph>, Unknown> {
    let experts = node.tensor(0)?;
    if node.integer(1) != 0 {
        return Err(node.unknown(1));
    }
    if !is_constant(experts, role(experts)) {
        return Err("its experts are not weights".to_owned());
    }
    packed(node, Operator::MatmulId, precision(node)?, vec![node.operand(1)?, node.operand(2)?])
}

fn get_rows<'graph>(
    node: Reader<'graph>,
    role: impl Fn(&Tensor) -> Role,
) -> Result<Reading<'graph>, Unknown> {
    let (table, role) = (node.tensor(0)?, role(node.tensor(0)?));
    let is_sent = role == Role::Sent && !table.is_view();
    if role == Role::Packed || is_sent || data_type(table).is_none() && is_constant(table, role) {
        packed(node, Operator::GetRows, Precision::Auto, vec![node.operand(1)?])
    } else {
        node.with(Operator::Gather, node.operands(2)?)
    }
}

fn gate(node: Reader, gate: Gate) -> Result<Reading, Unknown> {
    const IS_SWAPPED: usize = 1;
    let x = node.operand(0)?;
    let inputs = match (node.optional(1)?, x.halves()) {
        (Some(b), _) => vec![x, b],
        (None, [first, second]) if node.integer(IS_SWAPPED) == 0 => vec![first, second],
        (None, [first, second]) => vec![second, first],
    };
    node.with(Operator::Gate(gate), inputs)
}

/// Reads the parameters that both forms of softmax share. The mask and the sinks follow `inputs`,
/// the first of which has a row for each token.
fn softmax_of<'graph>(
    node: Reader<'graph>,
    inputs: &mut Vec<Operand<'graph>>,
) -> Result<Softmax, Unknown> {
    let (mask, sinks) = (node.optional(inputs.len())?, node.optional(inputs.len() + 1)?);
    // Before ggml 0.9.5 a mask is padded with spare rows.
    let tokens = inputs[0].layout.sizes[1];
    inputs.extend(mask.map(|mask| mask.first(1, tokens)).into_iter().chain(sinks));
    let (scale, alibi) = (node.float(0), node.float(1));
    Ok(Softmax { scale, alibi, has_mask: mask.is_some(), has_sinks: sinks.is_some() })
}

fn softmax(node: Reader) -> Result<Reading, Unknown> {
    let mut inputs = node.operands(1)?;
    node.with(Operator::Softmax(softmax_of(node, &mut inputs)?), inputs)
}

/// Words 3 and 4, the precision and a bound on a row's unmasked cells, change nothing here.
fn attention(node: Reader) -> Result<Reading, Unknown> {
    let mut inputs = node.operands(3)?;
    let attention =
        Attention { softmax: softmax_of(node, &mut inputs)?, cap: node.float(2), backend: None };
    node.with(Operator::Attention(attention), inputs)
}

/// Recent recurrent operators can also return the states after earlier tokens. Ork's cannot.
fn with_one_snapshot(node: Reader) -> Result<Reader, Unknown> {
    if matches!(node.integer(0), 0 | 1) { Ok(node) } else { Err(node.unknown(0)) }
}

fn gated_delta(node: Reader) -> Result<Reading, Unknown> {
    let mut inputs = node.operands(6)?;
    // Versions of ggml give the same states different shapes.
    let [size, heads, _, sequences] = inputs[2].layout.sizes;
    inputs[5] = inputs[5].reshaped(&[size, size, heads, sequences])?;
    node.with(Operator::GatedDelta, inputs)
}

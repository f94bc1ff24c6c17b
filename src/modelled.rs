//! What the CPU's work would cost an RK3588's four Cortex-A76 cores, for the [`ork_timeline`].
//!
//! The NPU's driver accounts for its own work, and for the host's on its operands.

use ork_cpu::{ROTATED_ROWS, spread};
use ork_driver_api::{AttentionTask, Shape};
use ork_graph::{Node, Operator, View};
use ork_tensor::OpKind;
use ork_timeline::{Load, cycles};

/// A product on the CPU, with the conversion of its X.
pub fn product(shape: &Shape) -> Load {
    let Shape { op, weight, m, .. } = *shape;
    if op == OpKind::GetRows {
        return Load::of(m * weight.k, cycles::PACK)
            + Load::traffic(m * (weight.row_bytes() + 4 * weight.k));
    }
    let ((experts, rows), terms) = (spread(shape), (m * weight.n).saturating_mul(weight.k));
    let weights = weight.experts.min(m) * weight.n * weight.row_bytes();
    let arithmetic = if rows >= ROTATED_ROWS {
        Load::of(terms, cycles::ROTATED_PRODUCT)
            + Load::of(experts * weight.n * weight.k, cycles::WEIGHT_ROTATION)
    } else {
        Load::of(terms, cycles::PRODUCT)
    };
    arithmetic
        + Load::of(m * weight.k, cycles::TO_HALF)
        + Load::traffic(weights + 4 * m * (weight.k + weight.n))
}

/// The guard's look at each row of a product's X.
pub fn forecast(shape: &Shape) -> Load {
    Load::of(if shape.is_exact() { 0 } else { shape.m * shape.weight.k }, cycles::FORECAST)
}

/// Attention on the CPU, which would take `work` multiply-adds if the mask hid nothing.
#[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "an estimate")]
pub fn attention(task: &AttentionTask, work: usize) -> Load {
    let visible = (work as f64 * task.visible_share()) as usize;
    let rows = task.cells() * task.cache_heads() * task.streams();
    Load::of(visible, cycles::ATTENTION)
        + Load::traffic(rows * (task.keys.row_bytes() + task.values.row_bytes()))
}

/// Any other node, with this much `work`. Only its views that are `stored` cross the bus.
pub fn node(node: &Node, work: usize, is_stored: impl Fn(&View) -> bool) -> Load {
    let each = match node.operator {
        Operator::MatmulViews => 2.0 * cycles::ATTENTION,
        Operator::Norm { .. } => cycles::NORM,
        Operator::Rope(_) => cycles::ROPE,
        Operator::Arithmetic(_)
        | Operator::AddId
        | Operator::Scale { .. }
        | Operator::Clamp { .. }
        | Operator::SumRows
        | Operator::Copy
        | Operator::Gather
        | Operator::Scatter
        | Operator::Concat { .. }
        | Operator::Repeat
        | Operator::Pad { .. }
        | Operator::SsmScan
        | Operator::GatedDelta => cycles::ARITHMETIC,
        _ => cycles::GATE,
    };
    // A scatter's view is a whole cache, of which it touches a few rows.
    let touched = |view: &View| view.layout.span().min(work.saturating_mul(4));
    Load::of(work, each)
        + Load::traffic(node.views().filter(|view| is_stored(view)).map(touched).sum())
}

//! A node with a weight, as drivers see it.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use ork_driver_api::{Input, Op, Output, Routes, Shape, WeightSource};
use ork_graph::{Node, Operator, View};
use ork_guard::Standard;
use ork_tensor::{Backend, ElementType, OpKind, Precision};

use super::bindings::{Bindings, Fusion};
use super::calls::OpRows;
use crate::session::miss_history::{MissHistory, Start};
use crate::store::Weight;

#[derive(Clone, Copy)]
pub struct ProductNode<'r> {
    /// The node's index.
    pub node: usize,
    /// Its M is that of [`OpRows::evenly_spaced`].
    pub shape: Shape,
    pub backend: Option<Backend>,
    /// Whether the weight's history has changed the precision or the backend that was asked for.
    pub is_raised: bool,
    pub standard: Standard<'r>,
    pub weight: &'r Arc<Weight>,
    pub history: &'r Cell<MissHistory>,
    pub rows: OpRows,
    pub x: Option<&'r View>,
    pub y: &'r View,
    ids: &'r [i32],
}

impl<'r> ProductNode<'r> {
    /// `ids` are the node's checked indices, if it has any.
    pub fn new(
        index: usize,
        node: &'r Node,
        weight: &'r Arc<Weight>,
        history: &'r Cell<MissHistory>,
        ids: &'r [i32],
    ) -> Self {
        let parameters = node.operator.product().expect("the node has a weight");
        let (op, x) = match node.operator {
            Operator::GetRows(_) => (OpKind::GetRows, None),
            _ if ids.is_empty() => (OpKind::Matmul, node.inputs.first()),
            _ => (OpKind::MatmulId, node.inputs.first()),
        };
        let (y, count) = (&node.output, node.output.layout.rows());
        let is_even = x.into_iter().chain([y]).all(|view| view.layout.row_stride().is_some());
        let rows = OpRows {
            rows: count,
            evenly_spaced: if is_even { count } else { y.layout.sizes[1] },
            outputs_per_input: x.map_or(1, |x| count / x.layout.rows()),
        };
        let input = x.and_then(|x| x.layout.ty.element()).unwrap_or(ElementType::F32);
        let asked =
            Shape::new(op, weight.master.spec(), rows.evenly_spaced, input, parameters.precision);
        let start = if asked.is_exact() { Start::AsAsked } else { history.get().start };
        let precision = if start == Start::AsAsked { asked.precision } else { Precision::High };
        let backend = parameters.backend.or((start == Start::HighOnCpu).then_some(Backend::Cpu));
        Self {
            node: index,
            shape: Shape { precision, ..asked },
            backend,
            is_raised: (precision, backend) != (asked.precision, parameters.backend),
            standard: Standard { norms: &weight.norms, precision: asked.precision },
            weight,
            history,
            rows,
            x,
            y,
            ids,
        }
    }

    /// The inputs for some rows of the result, which are a [`Part`](super::calls::Part)'s.
    pub fn inputs(&self, rows: Range<usize>, bindings: &Bindings<'r>) -> Op<'r> {
        let per_input = self.rows.outputs_per_input;
        let Some(x) = self.x else { return Op::GetRows { rows: &self.ids[rows] } };
        let (start, layout, dma_buf) = bindings.matrix(
            x,
            rows.start / per_input..rows.end.div_ceil(per_input),
            &Fusion::default(),
        );
        // SAFETY: the view was checked, and is bound to memory that is borrowed for the run.
        let x = unsafe { Input::from_raw(start, layout, dma_buf) };
        if self.ids.is_empty() {
            return Op::Matmul { x };
        }
        let outputs_per_input = per_input.min(rows.len());
        Op::MatmulId { x, routes: Routes { ids: &self.ids[rows], outputs_per_input } }
    }

    /// Some rows of the result.
    ///
    /// # Safety
    /// While the view lives, only its other rows and the other products of its step have views.
    pub unsafe fn output(&self, rows: Range<usize>, bindings: &Bindings<'r>) -> Output<'r> {
        let (start, layout, dma_buf) = bindings.matrix(self.y, rows, &Fusion::default());
        // SAFETY: as in `inputs`; and the planner keeps a step's other operands off these bytes.
        unsafe { Output::from_raw(start, layout, dma_buf) }
    }
}

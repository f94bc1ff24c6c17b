//! What a step would take without an offload.

use std::time::Duration;

use ork_driver_api::{Driver, Residency, Shape};
use ork_graph::{Node, Operator};
use ork_planner::Step;
use ork_tensor::{ElementType, OpKind, Precision, WeightSpec, WeightType};

use crate::session::execute::Run;
use crate::session::execute::indices::Indices;
use crate::session::execute::product::ProductNode;

impl<'r, 'a: 'r> Run<'r, 'a> {
    /// A product's shape, and how many calls of that shape it takes.
    pub(super) fn product_shape(&self, index: usize, indices: &Indices) -> Option<(Shape, u32)> {
        let node = &self.program.graph.nodes[index];
        let (weight, history) =
            self.handles.weight_with_history(node.operator.product()?.weight).ok()?;
        let ProductNode { shape, rows, .. } =
            ProductNode::new(index, node, weight, history, indices.of(index));
        Some((shape, u32::try_from(rows.rows / rows.evenly_spaced).ok()?))
    }

    /// Each of its products goes wherever is cheapest.
    pub(super) fn time_on_host(&mut self, step: &Step, indices: &Indices) -> Duration {
        let (program, cpu) = (self.program, &self.service.cpu);
        let time = |index: usize| {
            let (node, cost) = (&program.graph.nodes[index], program.costs[index]);
            match (self.product_shape(index, indices), node.operator) {
                (Some((shape, calls)), _) => Some(self.router.cheapest(&shape)? * calls),
                (_, Operator::Attention(_) | Operator::MatmulViews) => {
                    Some(cpu.plan(&as_product(node, cost.work)?, Residency::Resident).ok()?.cost)
                }
                _ => {
                    Some(Duration::from_secs_f32(cost.time * 1e-9 / cpu.workers().threads() as f32))
                }
            }
        };
        step.nodes().filter_map(time).sum()
    }
}

/// Attention costs about what a product of as much work does, with a weight of its cache's size.
fn as_product(node: &Node, work: usize) -> Option<Shape> {
    const ROW: usize = 256;
    let cache =
        if node.operator == Operator::MatmulViews { &node.inputs[..1] } else { &node.inputs[1..3] };
    let elements: usize = cache.iter().map(|view| view.layout.elements()).sum();
    let weight = WeightSpec::new(WeightType::F16, elements.div_ceil(ROW), ROW).ok()?;
    Some(Shape::new(
        OpKind::Matmul,
        weight,
        work.div_ceil(elements),
        ElementType::F32,
        Precision::High,
    ))
}

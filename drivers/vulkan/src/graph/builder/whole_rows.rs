//! Softmax, sums and sorts, whose rows may be too long for registers.

use ork_graph::DataType::{F32, I32};
use ork_graph::{Node, Operator, Softmax};

use super::{Builder, Built};
use crate::graph::launch::{Launch, Operand, bits, folded, strides, type_code};

impl Builder<'_> {
    pub fn whole_rows(&mut self, node: &Node) -> Built {
        let (x, y) = (self.plain_input(node.inputs[0], F32)?, node.output);
        let (len, rows) = (x.layout.sizes[0], x.layout.rows());
        let unused = Softmax { scale: 1.0, alibi: 0.0, has_mask: false, has_sinks: false };
        let (mode, passes, softmax, ty) = match node.operator {
            Operator::Softmax(softmax) => (0, 4, softmax, F32),
            Operator::Argsort { descending } => (2 + usize::from(descending), len, unused, I32),
            _ => (1, 1, unused, F32),
        };
        let (mask, sinks) = softmax.mask_and_sinks(&node.inputs[1..]);
        let sinks = sinks.map(|&sinks| self.plain_input(sinks, F32)).transpose()?;
        let threads = len.next_power_of_two().clamp(32, self.threads());
        let mask_type = mask.map_or(Ok(0), type_code)?;
        let constants =
            [threads, threads, mode, mask.is_some().into(), mask_type, sinks.is_some().into()];
        let (of_mask, mask_start) = mask.map_or(([[1; 4]; 2], 0), |mask| {
            ([mask.layout.sizes, strides(mask)], self.start(mask))
        });
        let numbers =
            [rows, y.layout.sizes[0], mask_start, bits(softmax.scale), bits(softmax.alibi)];
        self.write_plain(y, ty, |this, y| {
            let operands = [Operand::read(x), Operand::write(y)].map(Some).into_iter();
            let others = [mask.copied(), sinks].map(|view| view.map(Operand::read));
            this.launch(Launch {
                push: [&x.layout.sizes, of_mask.as_flattened(), &numbers].concat(),
                workgroups: folded(rows),
                seconds: this.traffic_seconds((rows * len).saturating_mul(passes)),
                ..Launch::new(ork_shaders::WHOLE_ROWS, &constants, operands.chain(others))
            })
        })
    }
}

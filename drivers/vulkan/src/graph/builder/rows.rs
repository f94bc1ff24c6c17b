//! The ops that row operators add to a chain.

use ork_graph::DataType::{F16, F32, I32};
use ork_graph::{Arithmetic, Gate, Node, Operator, Pairing, Rope, View, Yarn};

use super::chain::{ChainOp, Kind};
use super::scatter::Targets;
use super::{Builder, Built};
use crate::graph::launch::{Operand, bits};

impl Builder<'_> {
    pub fn row_operator(&mut self, node: &Node) -> Built {
        let mut inputs = node.inputs.clone();
        // A residual is added to a result as often as a result to it.
        if matches!(node.operator, Operator::Arithmetic(Arithmetic::Add | Arithmetic::Multiply))
            && inputs[0].layout.sizes == inputs[1].layout.sizes
            && self.chain.as_ref().is_some_and(|chain| chain.holds(&inputs[1]))
        {
            inputs.swap(0, 1);
        }
        let (x, rest, y) = (inputs[0], &inputs[1..], node.output);
        self.end_chain_before_reading(rest)?;
        let op = self.op(&node.operator, x, rest)?;
        self.write_output(y, (F32, self.has_chain_rows(&y, F32)), |this, y| {
            this.extend_chain(x, 1, &[op, ChainOp::on_rows(Kind::Store, Operand::write(y))])
        })
    }

    /// Variants are numbered as the graph's own enums are.
    fn op(&mut self, operator: &Operator, x: View, rest: &[View]) -> Built<ChainOp> {
        Ok(match *operator {
            Operator::Norm { kind, epsilon } => {
                ChainOp::new(Kind::Norm, kind as usize, &[bits(epsilon)])
            }
            Operator::Scale { factor, offset } => {
                ChainOp::new(Kind::Scale, 0, &[factor, offset].map(bits))
            }
            Operator::Clamp { min, max } => ChainOp::new(Kind::Clamp, 0, &[min, max].map(bits)),
            Operator::Apply(function) => ChainOp::new(Kind::Apply, function as usize, &[]),
            Operator::Arithmetic(arithmetic) => self.arithmetic(arithmetic, x, rest[0])?,
            Operator::AddId => {
                let rows = self.rows_by_id(rest[0], x.layout.sizes)?;
                ChainOp::on_rows(Kind::Add, Operand::read(rows))
            }
            Operator::Gate(gate) => {
                let (kind, variant, more) = match gate {
                    Gate::Plain(function) => (Kind::Gate, function as usize, vec![]),
                    Gate::Shifted { alpha, limit } => (Kind::GateShifted, 0, vec![limit, alpha]),
                    Gate::Clamped { limit } => (Kind::GateClamped, 0, vec![limit]),
                };
                let mut op = ChainOp::on_rows(kind, Operand::read(self.chain_rows(rest[0])?));
                op.parameters.extend(more.into_iter().map(bits));
                ChainOp { variant, ..op }
            }
            Operator::Rope(rope) => self.rope(rope, x, rest)?,
            _ => unreachable!("it is no op of a chain"),
        })
    }

    fn arithmetic(&mut self, arithmetic: Arithmetic, x: View, b: View) -> Built<ChainOp> {
        let kind = match arithmetic {
            Arithmetic::Add => Kind::Add,
            Arithmetic::Subtract => Kind::Subtract,
            Arithmetic::Multiply => Kind::Multiply,
            Arithmetic::Divide => Kind::Divide,
        };
        let (len, rows) = (b.layout.sizes[0], b.layout.rows());
        let b = if [1, x.layout.sizes[0]].contains(&len) && [1, x.layout.rows()].contains(&rows) {
            self.chain_rows(b)?
        } else {
            let tiled = self.scratch(F32, &x.layout.sizes);
            self.tile(b, tiled).map(|()| tiled)?
        };
        let op = ChainOp::on_rows(kind, Operand::read(b));
        let is_one_for_the_row = b.layout.sizes[0] == 1;
        let is_ragged = op.is_ragged && !is_one_for_the_row;
        Ok(ChainOp { variant: is_one_for_the_row.into(), is_ragged, ..op })
    }

    fn rope(&mut self, rope: Rope, x: View, rest: &[View]) -> Built<ChainOp> {
        if rope.sections.is_some() {
            return Err(self.decline("operator", "has sections, which no shader has"));
        }
        let variant = usize::from(rope.pairing == Pairing::Halves)
            | usize::from(rope.has_factors) << 1
            | usize::from(rope.yarn.is_some()) << 2;
        let ([_, heads, tokens, _], ratio) =
            (x.layout.sizes, rope.base.powf(-2.0 / rope.channels as f32));
        let mut op = ChainOp::new(Kind::Rope, variant, &[rope.first, rope.channels, heads, tokens]);
        let yarn = rope.yarn.into_iter().flat_map(|Yarn { mix, low, high }| [mix, low, high]);
        op.parameters.extend([ratio, rope.scale, rope.magnitude].into_iter().chain(yarn).map(bits));
        for (&view, ty) in rest.iter().zip([I32, F32]) {
            op.operands.push(Operand::read(self.plain_input(view, ty)?));
        }
        Ok(op)
    }

    /// Has a chain do a copy or a scatter from f32 to f16, and returns whether one could.
    pub fn write_from_chain(&mut self, node: &Node) -> Built<bool> {
        let (x, y) = (node.inputs[0], node.output);
        let len = y.layout.sizes[0];
        if !(x.layout.ty == F32
            && x.layout.sizes[0] == len
            && len.is_multiple_of(4)
            && self.has_chain_rows(&y, F16)
            && y.layout.row_stride().is_some_and(|stride| stride.is_multiple_of(4)))
        {
            return Ok(false);
        }
        if node.operator == Operator::Copy {
            let store = ChainOp::on_rows(Kind::StoreF16, Operand::write(y));
            return self.extend_chain(x, 1, &[store]).map(|()| true);
        } else if y.layout.sizes[2..] != [1, 1] {
            return Ok(false);
        }
        // RoPE has a row for each head, and a cache one for all of a token's heads.
        let is_same_elements = |value: &View| {
            (value.memory, value.bytes()) == (x.memory, x.bytes())
                && value.layout.is_dense()
                && x.layout.is_dense()
                && len.is_multiple_of(value.layout.sizes[0])
                && value.layout.sizes[0].is_multiple_of(4)
        };
        let value = self.chain.as_ref().and_then(|chain| chain.value());
        let rows = value.filter(is_same_elements).unwrap_or(x);
        let (ids, Targets { stored, dense }) = self.scatter_operands(node)?;
        let mut op = ChainOp::on_rows(Kind::ScatterF16, Operand::write(stored));
        op.operands.extend([Operand::read(ids), Operand::write(dense)]);
        op.parameters.extend([stored.layout.sizes[1], len / rows.layout.sizes[0]]);
        self.extend_chain(rows, 1, &[op]).map(|()| true)
    }
}

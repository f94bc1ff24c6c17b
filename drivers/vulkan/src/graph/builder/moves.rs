//! Operators that only move elements. These also bring other operators' operands into shape.

use ork_graph::{DataType, Node, Operator, View, Windows};

use super::{Builder, Built};
use crate::graph::launch::{Launch, Operand, folded, strides, type_code};

/// An invocation for each element, with its own divisions, takes about this many words' time.
const WORDS_FOR_AN_ELEMENT: usize = 6;

/// The modes of `shaders/glsl/move.comp`.
#[derive(Clone, Copy)]
enum Move {
    Copy,
    Tile,
    Pad { before: [usize; 4] },
    Gather { ids: View },
    Scatter { ids: View, copy: View },
    GatherOrZeros { ids: View },
}

impl Builder<'_> {
    pub fn movement(&mut self, node: &Node) -> Built {
        let (x, y) = (node.inputs[0], node.output);
        match node.operator {
            Operator::Copy => self.copy(x, y),
            Operator::Repeat => self.tile(x, y),
            Operator::Pad { before } => self.move_elements(Move::Pad { before }, x, y),
            Operator::Concat { axis } => {
                let (middle, end) = (x.layout.sizes[axis], y.layout.sizes[axis]);
                type_code(&y)?;
                self.copy(x, y.part(axis, 0..middle))?;
                self.copy(node.inputs[1], y.part(axis, middle..end))
            }
            Operator::Gather => {
                let ids = self.ids(&node.inputs[1].layout.sizes)?;
                self.move_elements(Move::Gather { ids }, x, y)
            }
            Operator::Scatter => {
                let (ids, targets) = self.scatter_operands(node)?;
                self.move_elements(Move::Scatter { ids, copy: targets.dense }, x, targets.stored)
            }
            _ => Err(self.decline("operator", "has no shader")),
        }
    }

    pub fn copy(&mut self, x: View, y: View) -> Built {
        self.move_elements(Move::Copy, x, y)
    }

    pub fn tile(&mut self, x: View, y: View) -> Built {
        self.move_elements(Move::Tile, x, y)
    }

    /// The rows of a table that an `add_id` of these sizes adds.
    pub fn rows_by_id(&mut self, table: View, sizes: [usize; 4]) -> Built<View> {
        let (ids, rows) = (self.ids(&sizes[1..])?, self.scratch(DataType::F32, &sizes));
        self.move_elements(Move::GatherOrZeros { ids }, table, rows).map(|()| rows)
    }

    fn move_elements(&mut self, mode: Move, x: View, y: View) -> Built {
        let (code, ids, copy) = match mode {
            Move::Copy => (0, None, None),
            Move::Tile => (1, None, None),
            Move::Pad { .. } => (2, None, None),
            Move::Gather { ids } => (3, Some(ids), None),
            Move::Scatter { ids, copy } => (4, Some(ids), Some(copy)),
            Move::GatherOrZeros { ids } => (5, Some(ids), None),
        };
        // An id belongs to a whole row, so the ids' axes are the others' from 1 on.
        let by_row = |[a, b, c, _]: [usize; 4], first: usize| [first, a, b, c];
        let of_ids = match (mode, ids) {
            (Move::Pad { before }, _) => [before, [0; 4]],
            (_, Some(ids)) => [by_row(ids.layout.sizes, 1), by_row(strides(&ids), 0)],
            _ => [[0; 4]; 2],
        };
        let count = if copy.is_some() { x } else { y }.layout.elements();
        let starts = [self.start(&x), self.start(&y), ids.map_or(0, |ids| self.start(&ids)), count];
        let push = [
            x.layout.sizes,
            strides(&x),
            y.layout.sizes,
            strides(&y),
            of_ids[0],
            of_ids[1],
            starts,
        ];
        let constants = [self.threads(), code, type_code(&x)?, type_code(&y)?];
        let operands = [Operand::read(x), Operand::write(y)].map(Some).into_iter();
        let others = [ids.map(Operand::read), Some(self.flags()), copy.map(Operand::write)];
        let launch = Launch::new(ork_shaders::MOVE, &constants, operands.chain(others));
        self.launch_by_element(Launch { push: push.concat(), ..launch }, count)
    }

    pub fn windows(&mut self, node: &Node, windows: Windows) -> Built {
        let (x, y) = (node.inputs[0], node.output);
        self.write_output(y, (y.layout.ty, y.layout.is_dense()), |this, y| {
            let with = |[a, b, c]: [usize; 3], last: usize| [a, b, c, last];
            let Windows { sizes, strides: steps, dilations, before, counts } = windows;
            let (images, count) = (x.layout.sizes[3], y.layout.elements());
            let shape = [with(sizes, 1), with(steps, 1), with(dilations, 1), with(before, 0)];
            // The shader counts in 32 bits, where a far position could come round into the image.
            if (0..3)
                .any(|it| counts[it] * steps[it] + sizes[it] * dilations[it] > i32::MAX as usize)
            {
                return Err(this.decline("too-large", "reaches too far"));
            }
            let (image, starts) =
                ([x.layout.sizes, strides(&x)], [this.start(&x), this.start(&y), count]);
            let push = [image.as_flattened(), shape.as_flattened(), &with(counts, images), &starts];
            let constants = [this.threads(), type_code(&x)?, type_code(&y)?];
            let operands = [Operand::read(x), Operand::write(y)].map(Some);
            let launch = Launch::new(ork_shaders::WINDOWS, &constants, operands);
            this.launch_by_element(Launch { push: push.concat(), ..launch }, count)
        })
    }

    fn launch_by_element(&mut self, launch: Launch, count: usize) -> Built {
        let seconds = self.traffic_seconds(count.saturating_mul(WORDS_FOR_AN_ELEMENT));
        self.launch(Launch {
            workgroups: folded(count.div_ceil(self.threads())),
            seconds,
            ..launch
        })
    }
}

//! Row operators that share one launch of `shaders/glsl/chain.glsl`.
//!
//! A barrier takes longer than most row operators. So a row stays in registers through as many of
//! them as possible, and only the results that others read are stored.

use ork_graph::{DataType, Memory, View};

use super::{Builder, Built};
use crate::gpu::{BINDINGS, PRODUCT_BINDINGS, PUSH_WORDS};
use crate::graph::launch::{Launch, Operand, folded};

const MOST_OPS: usize = 10;
/// The most quads of a row in one invocation's registers.
const MOST_ITEMS: usize = 32;

/// What an op does, numbered as in the shader.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Load = 1,
    Add,
    Subtract,
    Multiply,
    Divide,
    Gate,
    GateShifted,
    GateClamped,
    Scale,
    Clamp,
    Apply,
    Norm,
    Rope,
    Store,
    StoreF16,
    ScatterF16,
    PadF32,
    ScaleToF16,
}

#[derive(Clone)]
pub struct ChainOp {
    pub kind: Kind,
    pub variant: usize,
    pub operands: Vec<Operand>,
    pub parameters: Vec<usize>,
    /// The rows of its operand are not whole chunks.
    pub is_ragged: bool,
}

/// Its first op is a load, and its last writes.
#[derive(Clone)]
pub struct Chain {
    node: usize,
    len: usize,
    rows: usize,
    ops: Vec<ChainOp>,
}

/// How a workgroup holds rows.
#[derive(Clone, Copy)]
pub struct RowSpread {
    pub threads: usize,
    /// The invocations that share a row.
    pub lanes: usize,
    /// The quads that each of them has.
    pub items: usize,
}

impl ChainOp {
    pub fn new(kind: Kind, variant: usize, parameters: &[usize]) -> Self {
        let parameters = parameters.to_vec();
        Self { kind, variant, operands: Vec::new(), parameters, is_ragged: false }
    }

    /// An op that reads or writes evenly spaced rows. A single row serves for all.
    pub fn on_rows(kind: Kind, operand: Operand) -> Self {
        let layout = operand.view.layout;
        let stride = layout.row_stride().filter(|_| layout.rows() > 1).unwrap_or(0);
        let is_ragged = layout.ty == DataType::F32 && !stride.is_multiple_of(16);
        let parameters = vec![stride / layout.ty.block_bytes()];
        Self { kind, variant: 0, operands: vec![operand], parameters, is_ragged }
    }
}

impl Chain {
    pub fn load(node: usize, x: View) -> Self {
        let ops = vec![ChainOp::on_rows(Kind::Load, Operand::read(x))];
        Self { node, len: x.layout.sizes[0], rows: x.layout.rows(), ops }
    }

    /// What it has just stored, and still has in registers.
    pub fn value(&self) -> Option<View> {
        self.ops.last().filter(|last| last.kind == Kind::Store).map(|last| last.operands[0].view)
    }

    /// Whether its value has the rows of `x`.
    pub fn holds(&self, x: &View) -> bool {
        let rows = |View { memory, offset, layout }: &View| {
            (*memory, *offset, layout.ty, layout.sizes[0], layout.rows(), layout.row_stride())
        };
        self.value().is_some_and(|value| rows(&value) == rows(x))
    }

    pub fn operands(&self) -> impl Iterator<Item = Operand> + Clone {
        self.ops.iter().flat_map(|op| &op.operands).copied()
    }

    /// The same, but it only leaves its result in registers.
    pub fn without_stores(&self) -> Self {
        let ops = self.ops.iter().filter(|op| op.kind != Kind::Store).cloned().collect();
        Self { ops, ..*self }
    }

    fn has(&self, kind: Kind) -> bool {
        self.ops.iter().any(|op| op.kind == kind)
    }

    /// The quads of a row, with any padding that it writes.
    fn quads(&self) -> usize {
        let is_padded = self.has(Kind::PadF32) || self.has(Kind::ScaleToF16);
        self.len.div_ceil(4).next_multiple_of(if is_padded { 64 } else { 1 })
    }

    fn spread(&self, threads: usize) -> RowSpread {
        let lanes = self.quads().next_power_of_two().min(threads);
        let needs_whole_rows =
            [Kind::Norm, Kind::Rope, Kind::ScaleToF16].iter().any(|&it| self.has(it));
        let items = if needs_whole_rows { self.quads().div_ceil(lanes) } else { 1 };
        RowSpread { threads, lanes, items }
    }

    fn turned_floats(&self, spread: RowSpread) -> usize {
        if self.has(Kind::Rope) { 4 * spread.threads * spread.items } else { 1 }
    }

    /// Whether a shader with room for this many parameters and bytes of shared memory can run it.
    pub fn fits(&self, spread: RowSpread, parameters: usize, shared_bytes: usize) -> bool {
        self.ops.len() <= MOST_OPS
            && self.operands().count() <= BINDINGS - PRODUCT_BINDINGS
            && self.parameters().len() <= parameters
            && spread.items <= MOST_ITEMS
            && 4 * (self.turned_floats(spread) + 2 * spread.threads) <= shared_bytes
    }

    pub fn parameters(&self) -> Vec<usize> {
        let of_ops = self.ops.iter().flat_map(|op| &op.parameters);
        [self.len].into_iter().chain(of_ops.copied()).collect()
    }

    /// Its specialisation constants, from `FIRST_CONSTANT` on.
    pub fn constants(&self, spread: RowSpread) -> Vec<usize> {
        let is_packed = self.len.is_multiple_of(4) && !self.ops.iter().any(|it| it.is_ragged);
        let mut all =
            vec![spread.lanes, spread.items, is_packed.into(), self.turned_floats(spread)];
        let (mut operand, mut parameter) = (0, 1);
        for op in &self.ops {
            all.push(op.kind as usize | op.variant << 8 | operand << 16 | parameter << 24);
            operand += op.operands.len();
            parameter += op.parameters.len();
        }
        all
    }
}

impl Builder<'_> {
    /// Whether a chain can load or store a view where it is.
    pub fn has_chain_rows(&self, view: &View, ty: DataType) -> bool {
        view.layout.ty == ty
            && view.layout.has_dense_rows()
            && view.layout.row_stride().is_some()
            && self.start(view) == 0
    }

    /// An input that a chain can load, which may be a copy.
    pub fn chain_rows(&mut self, view: View) -> Built<View> {
        match self.has_chain_rows(&view, DataType::F32) {
            true => Ok(view),
            false => self.plain_input(view, DataType::F32),
        }
    }

    /// The open chain, if it holds `x`. It does not store `x` if that has only these `readers`.
    pub fn chain_holding(&self, x: &View, readers: usize) -> Option<Chain> {
        let mut chain = self.chain.clone().filter(|chain| chain.holds(x))?;
        if let Memory::Temporary(index) = x.memory
            && self.graph.uses.get(index) == Some(&(1 + readers))
        {
            chain.ops.pop();
        }
        Some(chain)
    }

    /// A chain fetches all its inputs first, so it ends before anything else reads what it writes.
    pub fn end_chain_before_reading(&mut self, inputs: &[View]) -> Built {
        let is_written = |chain: &Chain| {
            chain
                .operands()
                .any(|it| it.writes && inputs.iter().any(|view| view.overlaps(&it.view)))
        };
        if self.chain.as_ref().is_some_and(is_written) { self.end_chain() } else { Ok(()) }
    }

    /// Takes `x` through some more ops: in the open chain if possible, and otherwise in a new one.
    pub fn extend_chain(&mut self, x: View, readers: usize, ops: &[ChainOp]) -> Built {
        let (threads, shared_bytes) = (self.threads(), self.caps.shared_bytes);
        let extended = |mut chain: Chain| {
            chain.ops.extend_from_slice(ops);
            chain.fits(chain.spread(threads), PUSH_WORDS - 1, shared_bytes).then_some(chain)
        };
        // Other workgroups have other rows, so only a row's own place may be overwritten.
        let keeps_rows_apart = |chain: &Chain| {
            ops.iter().all(|op| {
                let is_safe = |new: &Operand, old: Operand| {
                    !new.conflicts_with(&old)
                        || op.kind == Kind::Store && new.view.is_same(&old.view)
                };
                op.operands.iter().all(|new| chain.operands().all(|old| is_safe(new, old)))
            })
        };
        let joined = self.chain_holding(&x, readers).filter(keeps_rows_apart).and_then(extended);
        let chain = match joined {
            Some(chain) => chain,
            None => {
                self.end_chain()?;
                extended(Chain::load(self.node, self.chain_rows(x)?)).ok_or_else(|| {
                    self.decline("row-too-long", "has rows that no workgroup can hold")
                })?
            }
        };
        if self.chain.insert(chain).value().is_none() { self.end_chain() } else { Ok(()) }
    }

    /// Whether [`Builder::extend_chain`] can take rows of this length through an op that needs them whole.
    pub fn can_hold_rows(&self, len: usize) -> bool {
        len <= 4 * self.threads() * MOST_ITEMS
    }

    pub fn end_chain(&mut self) -> Built {
        let Some(chain) = self.chain.take() else { return Ok(()) };
        let spread @ RowSpread { threads, lanes, items } = chain.spread(self.threads());
        let constants = [&[threads; 2][..], &chain.constants(spread)].concat();
        let [across, down, _] = folded(chain.rows.div_ceil(threads / lanes));
        let launch = Launch {
            push: [vec![chain.rows], chain.parameters()].concat(),
            workgroups: [across, down, chain.quads().div_ceil(lanes * items)],
            seconds: self.traffic_seconds(chain.rows * chain.len * chain.operands().count()),
            ..Launch::new(ork_shaders::CHAIN, &constants, chain.operands().map(Some))
        };
        let in_hand = std::mem::replace(&mut self.node, chain.node);
        self.launch(launch)?;
        self.node = in_hand;
        Ok(())
    }
}

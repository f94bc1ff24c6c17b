//! `run`: a batch of products, which becomes a graph whose operands all lie in regions.
//!
//! A batch has stricter rules than a graph. No output may overlap an input of its own operation or
//! of an earlier one, so a batch has no commit point, and can always be run again.

use std::ops::Range;

use ork_driver_api::{Layout, Shape, WeightSource};
use ork_graph::{Graph, Memory, Node, Operator, Product, View};
use ork_protocol::{
    Batch, ErrorKind, MAX_BATCH_IDS, MAX_BATCH_OPS, MemoryId, Op, OpReport, Operand, Question,
    Refusal, RegionId,
};
use ork_tensor::{Backend, ElementType, MAX_I8_K, MAX_ROWS, OpKind, WeightSpec, WeightType};

use super::execute::{Halt, Origin, Reports, RunOptions};
use super::handles::Handles;
use super::program::Program;
use super::{Failure, Session};

/// Refuses the request unless a condition holds.
macro_rules! require {
    ($condition:expr, $kind:ident, $($message:tt)*) => {
        if !$condition {
            return Err(ErrorKind::$kind.because(format!($($message)*)));
        }
    };
}

/// A batch, and its graph. That has no node for an operation whose result is empty.
pub struct PreparedBatch {
    ops: Vec<Op>,
    program: Program,
}

/// The operands of an operation whose handles, shapes and ranges are in order.
struct Operands {
    x: Option<Matrix>,
    ids: Option<Matrix>,
    y: Matrix,
}

/// An operand that is aligned and lies within its region.
struct Matrix {
    region: RegionId,
    memory: MemoryId,
    bytes: Range<usize>,
    layout: Layout,
}

impl Session<'_> {
    pub(super) fn run_batch(
        &mut self,
        Batch { ops, declines }: Batch,
    ) -> Result<Vec<OpReport>, Failure> {
        // A graph does not name the handles of empty operations, which must be valid too.
        let can_reuse = |last: &PreparedBatch| last.ops == ops && ops.iter().all(has_rows);
        let PreparedBatch { ops, program } = match &mut self.last_batch {
            Some(last) if can_reuse(last) => last,
            last => last.insert(PreparedBatch::new(ops, &self.handles)?),
        };
        let mut reports = Reports { by_node: Vec::new(), declines };
        let client_core = self.channel.peer_core();
        let options =
            RunOptions { control: None, client_core, origin: Origin::Batch(&mut reports) };
        match self.executor.run(program, &self.handles, options) {
            Ok(_) => {}
            Err(Halt::Failed(failure)) => return Err(failure),
            Err(Halt::Stopped) => unreachable!("a batch has no control words"),
            Err(Halt::BadIndex { node, cause }) => {
                let index = (0..ops.len()).filter(|&op| has_rows(&ops[op])).nth(node);
                return Err(name_the_op(
                    index.unwrap_or(node),
                    ops,
                    ErrorKind::Invalid.because(cause),
                )
                .into());
            }
        }
        let mut reports = reports.by_node.into_iter().flatten();
        let report =
            |op| has_rows(op).then(|| reports.next()).flatten().unwrap_or_else(|| empty_report(op));
        Ok(ops.iter().map(report).collect())
    }
}

impl PreparedBatch {
    fn new(ops: Vec<Op>, handles: &Handles) -> Result<Self, Refusal> {
        require!(
            ops.len() <= MAX_BATCH_OPS,
            Limit,
            "the batch has more than {MAX_BATCH_OPS} operations"
        );
        let (mut earlier, mut ids_left) = (Vec::with_capacity(ops.len()), MAX_BATCH_IDS);
        for (index, op) in ops.iter().enumerate() {
            let operands = Operands::new(op, handles, ids_left).and_then(|it| it.follow(&earlier));
            earlier.push(operands.map_err(|refusal| name_the_op(index, &ops, refusal))?);
            ids_left -= op.ids.map_or(0, |_| op.y.rows);
        }
        let with_rows = ops.iter().zip(&earlier).filter(|(op, _)| has_rows(op));
        let nodes = with_rows.map(|(op, operands)| operands.node(op)).collect();
        Ok(Self {
            program: Program::new(Graph { temporaries: Vec::new(), nodes }, handles, |_| Ok(()))?,
            ops,
        })
    }
}

fn has_rows(op: &Op) -> bool {
    op.y.rows > 0
}

fn name_the_op(index: usize, ops: &[Op], refusal: Refusal) -> Refusal {
    match ops {
        [_] => refusal,
        _ => refusal.kind.because(format!("operation {index}: {refusal}")),
    }
}

fn empty_report(op: &Op) -> OpReport {
    OpReport {
        backend: op.backend.unwrap_or(Backend::Cpu),
        tactic: "empty".into(),
        device_seconds: None,
        simulated: false,
        declined: Vec::new(),
        redone: Vec::new(),
    }
}

pub fn question(Question { op, weight, m, input, precision }: Question) -> Result<Shape, Refusal> {
    require!((1..=MAX_ROWS).contains(&m), Invalid, "M is {m}, but must be from 1 to {MAX_ROWS}");
    check_types(op, weight, input)?;
    Ok(Shape::new(
        op,
        weight,
        m,
        if op == OpKind::GetRows { ElementType::F32 } else { input },
        precision,
    ))
}

fn check_types(op: OpKind, weight: WeightSpec, input: ElementType) -> Result<(), Refusal> {
    let WeightSpec { ty, experts, k, .. } = weight;
    require!(
        experts == 1 || op == OpKind::MatmulId,
        Invalid,
        "{op} needs a dense weight, not {experts} experts"
    );
    require!(input != ElementType::I32, Invalid, "x is i32, but must be i8, f16, bf16 or f32");
    if input == ElementType::I8 {
        require!(
            ty == WeightType::I8,
            Invalid,
            "x is i8, which needs an i8 weight, not {ty}: convert x to floats"
        );
        require!(
            k <= MAX_I8_K,
            Invalid,
            "K is {k}, and an i8 product could overflow i32 past {MAX_I8_K}"
        );
    }
    Ok(())
}

impl Operands {
    fn new(op: &Op, handles: &Handles, ids_left: usize) -> Result<Self, Refusal> {
        let (kind, spec) = (op.op, handles.weight(op.weight)?.master.spec());
        let matrix = |name, operand: Option<Operand>, is_needed: bool| {
            require!(
                operand.is_some() == is_needed,
                Invalid,
                "{kind} {} `{name}`",
                if is_needed { "needs" } else { "takes no" }
            );
            operand.map(|operand| Matrix::new(name, operand, handles)).transpose()
        };
        let x = matrix("x", op.x, kind != OpKind::GetRows)?;
        let ids = matrix("ids", op.ids, kind != OpKind::Matmul)?;
        let y = Matrix::new("y", op.y, handles)?;

        let input = op.x.map_or(ElementType::F32, |x| x.element);
        check_types(kind, spec, input)?;
        let m = op.ids.map(|ids| ids.rows * ids.columns).or(op.x.map(|x| x.rows)).unwrap_or(0);
        if let Some(Operand { rows, columns, .. }) = op.x {
            let tokens = op.ids.map_or(m, |ids| ids.rows);
            require!(
                columns == spec.k,
                Invalid,
                "x has {columns} columns, but the {spec} weight needs {}",
                spec.k
            );
            require!(
                rows == m || rows == tokens,
                Invalid,
                "x has {rows} rows, but the ids need {tokens} or {m}"
            );
        }
        let (element, columns) =
            (input.product(), if kind == OpKind::GetRows { spec.k } else { spec.n });
        let Operand { element: y_element, rows: y_rows, columns: y_columns, .. } = op.y;
        require!(
            (y_element, y_rows, y_columns) == (element, m, columns),
            Invalid,
            "y is {y_element} {y_rows}x{y_columns}, but the result is {element} {m}x{columns}"
        );
        require!(
            ids.is_none() || m <= ids_left,
            Limit,
            "the batch has more than {MAX_BATCH_IDS} ids"
        );
        if let Some(Operand { element, .. }) = op.ids {
            require!(
                element == ElementType::I32,
                Invalid,
                "the ids are {element}, but must be i32"
            );
        }
        Ok(Self { x, ids, y })
    }

    /// Checks this against the operations before it.
    fn follow(self, earlier: &[Self]) -> Result<Self, Refusal> {
        require!(!self.reads(&self.y), Invalid, "y overlaps an input of its own operation");
        for (index, other) in earlier.iter().enumerate() {
            require!(
                !other.reads(&self.y),
                Invalid,
                "y overlaps an input of operation {index}, which comes earlier"
            );
            let computed_ids = self.ids.as_ref().is_some_and(|ids| ids.overlaps(&other.y));
            require!(!computed_ids, Invalid, "the ids overlap the output of operation {index}");
        }
        Ok(self)
    }

    fn reads(&self, matrix: &Matrix) -> bool {
        self.x.iter().chain(&self.ids).any(|input| input.overlaps(matrix))
    }

    /// The operation as a node. Its result has rows.
    fn node(&self, op: &Op) -> Node {
        let product = Product { weight: op.weight, precision: op.precision, backend: op.backend };
        let (operator, tokens) = match (op.op, op.ids) {
            (OpKind::Matmul, _) | (_, None) => (Operator::Matmul(product), 1),
            (OpKind::GetRows, _) => (Operator::GetRows(product), 1),
            (_, Some(ids)) => (Operator::MatmulId(product), ids.rows),
        };
        let (x, ids) =
            (self.x.iter().map(|x| x.view(tokens)), self.ids.iter().map(|ids| ids.view(1)));
        Node { operator, inputs: x.chain(ids).collect(), output: self.y.view(tokens) }
    }
}

impl Matrix {
    fn new(name: &str, operand: Operand, handles: &Handles) -> Result<Self, Refusal> {
        let Operand { region: id, offset, element, rows, columns, stride } = operand;
        let region = handles.region(id)?;
        require!(
            rows.max(columns) <= MAX_ROWS,
            Limit,
            "{name} is {rows}x{columns}, over the limit of {MAX_ROWS}"
        );
        let (size, row) = (element.bytes(), columns * element.bytes());
        let stride = stride.filter(|_| rows > 1).unwrap_or(row);
        require!(
            stride >= row,
            Invalid,
            "{name} has rows of {row} bytes, but a stride of {stride}"
        );
        require!(
            offset.is_multiple_of(size) && stride.is_multiple_of(size),
            Invalid,
            "the offset and stride of {name} must be multiples of {size}, the size of {element}"
        );
        let layout = Layout { element, rows, columns, stride };
        let bytes = region.range(offset, layout.span());
        let bytes = bytes.map_err(|why| why.kind.because(format!("{name}: {why}")))?;
        Ok(Self { region: id, memory: region.memory_id(), bytes, layout })
    }

    /// Judged by the bytes from the first element to the last, gaps included.
    fn overlaps(&self, other: &Matrix) -> bool {
        self.memory == other.memory
            && self.bytes.start.max(other.bytes.start) < self.bytes.end.min(other.bytes.end)
    }

    /// Its rows, in this many equal planes.
    fn view(&self, planes: usize) -> View {
        let Layout { element, rows, columns, stride } = self.layout;
        let sizes = [columns, rows / planes, planes, 1];
        let strides = [element.bytes(), stride, stride * sizes[1], 0];
        let layout = ork_graph::Layout { ty: element.into(), sizes, strides };
        View { memory: Memory::Region(self.region), offset: self.bytes.start, layout }
    }
}

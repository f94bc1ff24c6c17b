//! Checks a batch before any of it runs. What passes cannot make a driver leave its operands.

use std::ops::Range;
use std::sync::Arc;

use ork_driver_api::{Input, Layout, Output, Routes, Shape, WeightSource};
use ork_protocol::{
    Batch, ErrorKind, MAX_BATCH_IDS, MAX_BATCH_OPS, Op, Operand, Question, Refusal,
};
use ork_tensor::{Backend, ElementType, MAX_I8_K, MAX_ROWS, OpKind, WeightSpec, WeightType};

use super::calls::OpRows;
use super::handles::Handles;
use super::region::{Mapping, Region};
use crate::quota::{Charge, Limit, to_usize, try_vec};
use crate::service::Service;
use crate::store::Weight;

/// Ids up to this size are not charged, so that one client's long lists cannot make the daemon
/// refuse another's usual ones. The number of sessions bounds them.
const FREE_ID_BYTES: usize = 256 << 10;

/// Refuses the request unless a condition holds.
macro_rules! require {
    ($condition:expr, $kind:ident, $($message:tt)*) => {
        if !$condition {
            return Err(ErrorKind::$kind.because(format!($($message)*)));
        }
    };
}

/// A batch that may run.
pub struct CheckedBatch<'a> {
    pub ops: Vec<CheckedOp<'a>>,
    _id_charge: Option<Charge>,
}

/// An operation whose handles, shapes, ranges and ids are all in order.
pub struct CheckedOp<'a> {
    pub shape: Shape,
    pub backend: Option<Backend>,
    pub weight: &'a Arc<Weight>,
    /// It touches an output of the current stage, so that stage must finish first.
    pub starts_stage: bool,
    x: Option<Matrix<'a>>,
    ids: Option<Matrix<'a>>,
    y: Matrix<'a>,
    /// Copied out of shared memory before they were checked.
    id_values: Vec<i32>,
}

/// An operand that is aligned and lies within its region.
struct Matrix<'a> {
    region: &'a Region<'a>,
    bytes: Range<usize>,
    layout: Layout,
}

pub fn batch<'a>(
    batch: &Batch,
    handles: &'a Handles,
    service: &Service,
) -> Result<CheckedBatch<'a>, Refusal> {
    let count = batch.ops.len();
    require!(count <= MAX_BATCH_OPS, Limit, "the batch has more than {MAX_BATCH_OPS} operations");
    let name_the_op = |index: usize| {
        move |Refusal { kind, message }| match count {
            1 => Refusal { kind, message },
            _ => kind.because(format!("operation {index}: {message}")),
        }
    };
    let mut ops: Vec<CheckedOp> = Vec::with_capacity(count);
    let (mut stage, mut id_count) = (0, 0);
    for (index, op) in batch.ops.iter().enumerate() {
        let op = CheckedOp::new(op, handles, MAX_BATCH_IDS - id_count);
        let op = op.and_then(|op| op.follow(&ops, stage)).map_err(name_the_op(index))?;
        if op.starts_stage {
            stage = index;
        }
        id_count += op.ids.as_ref().map_or(0, |_| op.shape.m);
        ops.push(op);
    }

    let id_bytes = id_count * size_of::<i32>();
    let id_limit = || Limit::Bytes("limits.id_memory", to_usize(service.limits().id_memory));
    let _id_charge = (id_bytes > FREE_ID_BYTES)
        .then(|| service.id_bytes.charge(id_bytes, id_limit()))
        .transpose()?;
    let operands = ops.iter().flat_map(|op| op.x.iter().chain(&op.ids).chain([&op.y]));
    // Another session may have registered the same memory, and lost it to a failed device.
    service.retired_memory.check(operands.clone().map(|matrix| matrix.region.memory_id()))?;
    distinct_dma_bufs(operands).for_each(Region::acquire);
    for (index, op) in ops.iter_mut().enumerate() {
        if let Some(ids) = &op.ids {
            op.id_values =
                ids.read_ids(op.shape.op, op.shape.weight).map_err(name_the_op(index))?;
        }
    }
    Ok(CheckedBatch { ops, _id_charge })
}

/// A sync covers a whole dma-buf and takes about 80 µs for each megabyte, so a batch syncs each of
/// its dma-bufs once, however many operands lie in it.
fn distinct_dma_bufs<'a: 'm, 'm>(
    operands: impl Iterator<Item = &'m Matrix<'a>>,
) -> impl Iterator<Item = &'a Region<'a>> {
    let regions = operands.map(|matrix| matrix.region);
    let mut dma_bufs: Vec<_> = regions.filter(|region| region.is_dma_buf()).collect();
    dma_bufs.sort_by_key(|region| region.memory_id());
    dma_bufs.dedup_by_key(|region| region.memory_id());
    dma_bufs.into_iter()
}

impl CheckedBatch<'_> {
    /// Makes what the CPU wrote to the outputs visible to devices.
    pub fn publish_outputs(&self) {
        distinct_dma_bufs(self.ops.iter().map(|op| &op.y)).for_each(Region::publish);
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

impl<'a> CheckedOp<'a> {
    fn new(op: &Op, handles: &'a Handles, ids_left: usize) -> Result<Self, Refusal> {
        let weight = handles.weight(op.weight)?;
        let (kind, spec) = (op.op, weight.master.spec());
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
        let id_values = Vec::new();
        let shape = Shape::new(kind, spec, m, input, op.precision);
        Ok(Self { shape, backend: op.backend, weight, starts_stage: false, x, ids, y, id_values })
    }

    /// Checks this against the operations before it, of which those from `stage` on run together.
    fn follow(mut self, earlier: &[Self], stage: usize) -> Result<Self, Refusal> {
        require!(!self.reads(&self.y), Invalid, "y overlaps an input of its own operation");
        for (index, other) in earlier.iter().enumerate() {
            require!(
                !other.reads(&self.y),
                Invalid,
                "y overlaps an input of operation {index}, which comes earlier"
            );
            let computed_ids = self.ids.as_ref().is_some_and(|ids| ids.overlaps(&other.y));
            require!(!computed_ids, Invalid, "the ids overlap the output of operation {index}");
            self.starts_stage |=
                index >= stage && (self.reads(&other.y) || self.y.overlaps(&other.y));
        }
        Ok(self)
    }

    fn reads(&self, matrix: &Matrix) -> bool {
        self.x.iter().chain(&self.ids).any(|input| input.overlaps(matrix))
    }

    pub fn multiply_adds(&self) -> usize {
        let Shape { op, weight, m, .. } = self.shape;
        (m * weight.k).saturating_mul(if op == OpKind::GetRows { 1 } else { weight.n })
    }

    /// Its rows, of which it has at least one.
    pub fn rows(&self) -> OpRows {
        let (rows, inputs) = (self.shape.m, self.x.as_ref().map(|x| x.layout.rows));
        let outputs_per_input = inputs.map_or(1, |inputs| rows / inputs);
        OpRows { rows, has_ids: self.ids.is_some(), outputs_per_input }
    }

    /// The inputs for some rows of the result, which are a [`Part`](super::calls::Part)'s.
    pub fn inputs(&self, rows: Range<usize>) -> ork_driver_api::Op<'_> {
        let per_input = self.rows().outputs_per_input;
        let x_rows = rows.start / per_input..rows.end.div_ceil(per_input);
        let x = self.x.as_ref().map(|x| x.rows(x_rows).input());
        match (x, self.shape.op) {
            (None, _) => ork_driver_api::Op::GetRows { rows: &self.id_values[rows] },
            (Some(x), OpKind::Matmul) => ork_driver_api::Op::Matmul { x },
            (Some(x), _) => {
                let outputs_per_input = per_input.min(rows.len());
                let routes = Routes { ids: &self.id_values[rows], outputs_per_input };
                ork_driver_api::Op::MatmulId { x, routes }
            }
        }
    }

    /// Some rows of the result.
    ///
    /// # Safety
    /// While the view lives, only its other rows and the other operations of its stage have views.
    pub unsafe fn output(&self, rows: Range<usize>) -> Output<'_> {
        let Matrix { region, bytes, layout } = self.y.rows(rows);
        // SAFETY: as in `Matrix::input`; and `follow` keeps a stage's other operands off these bytes.
        unsafe { Output::from_raw(region.start_of(&bytes), layout, region.dma_buf_at(bytes.start)) }
    }

    pub fn output_mapping(&self) -> Arc<Mapping> {
        self.y.region.mapping()
    }
}

impl<'a> Matrix<'a> {
    fn new(name: &str, operand: Operand, handles: &'a Handles) -> Result<Self, Refusal> {
        let Operand { region, offset, element, rows, columns, stride } = operand;
        let region = handles.region(region)?;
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
        Ok(Self { region, bytes, layout })
    }

    /// At least one of its rows.
    fn rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.start < rows.end && rows.end <= self.layout.rows);
        let layout = Layout { rows: rows.len(), ..self.layout };
        let start = self.bytes.start + rows.start * layout.stride;
        Self { region: self.region, bytes: start..start + layout.span(), layout }
    }

    /// Judged by the bytes from the first element to the last, gaps included.
    fn overlaps(&self, other: &Matrix) -> bool {
        self.region.memory_id() == other.region.memory_id()
            && self.bytes.start.max(other.bytes.start) < self.bytes.end.min(other.bytes.end)
    }

    fn input(&self) -> Input<'a> {
        let Self { region, bytes, layout } = self;
        // SAFETY: `new` checked the alignment and the span, and the region is borrowed.
        unsafe { Input::from_raw(region.start_of(bytes), *layout, region.dma_buf_at(bytes.start)) }
    }

    fn read_ids(&self, op: OpKind, weight: WeightSpec) -> Result<Vec<i32>, Refusal> {
        let Layout { element, rows, columns, .. } = self.layout;
        require!(element == ElementType::I32, Invalid, "the ids are {element}, but must be i32");
        // Empty rows count against no limit, so they must take no time either.
        let (view, rows) = (self.input(), if columns == 0 { 0 } else { rows });
        let mut ids: Vec<i32> = try_vec(rows * columns)?;
        (0..rows).for_each(|row| ids.extend(view.row::<i32>(row).values()));
        let (count, what) =
            if op == OpKind::GetRows { (weight.n, "rows") } else { (weight.experts, "experts") };
        for &id in &ids {
            let is_valid =
                usize::try_from(id).map_or(id == -1 && op == OpKind::MatmulId, |id| id < count);
            require!(is_valid, Invalid, "id {id} is out of range: the weight has {count} {what}");
        }
        Ok(ids)
    }
}

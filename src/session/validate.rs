//! Checks a batch before any of it runs. What passes cannot make a driver leave its operands.

use std::ops::Range;
use std::sync::Arc;

use ork_driver_api::{Input, Layout, Output, Routes, Shape, WeightSource};
use ork_protocol::{
    Batch, ErrorKind, MAX_BATCH_IDS, MAX_BATCH_OPS, Op, Operand, Question, Refusal,
};
use ork_tensor::{Backend, ElementType, MAX_I8_K, MAX_ROWS, OpKind, WeightSpec, WeightType};

use super::handles::{Handles, Region};
use crate::store::Weight;

/// Refuses the request unless a condition holds.
macro_rules! require {
    ($condition:expr, $kind:ident, $($message:tt)*) => {
        if !$condition {
            return Err(ErrorKind::$kind.because(format!($($message)*)));
        }
    };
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

pub fn batch<'a>(batch: &Batch, handles: &'a Handles) -> Result<Vec<CheckedOp<'a>>, Refusal> {
    let count = batch.ops.len();
    require!(
        count <= MAX_BATCH_OPS,
        Limit,
        "a batch of {count} operations is over the limit of {MAX_BATCH_OPS}"
    );
    let mut checked: Vec<CheckedOp> = Vec::with_capacity(count);
    let (mut stage, mut ids_left) = (0, MAX_BATCH_IDS);
    for (index, op) in batch.ops.iter().enumerate() {
        let op = CheckedOp::new(op, handles, ids_left).and_then(|op| op.follow(&checked, stage));
        let op = op.map_err(|Refusal { kind, message }| match count {
            1 => Refusal { kind, message },
            _ => kind.because(format!("operation {index}: {message}")),
        })?;
        if op.starts_stage {
            stage = index;
        }
        ids_left -= op.id_values.len();
        checked.push(op);
    }
    Ok(checked)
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

        x.iter().chain(&ids).chain([&y]).for_each(|matrix| matrix.region.acquire());
        let id_values =
            ids.as_ref().map(|ids| ids.read_ids(kind, spec)).transpose()?.unwrap_or_default();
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

    pub fn inputs(&self) -> ork_driver_api::Op<'_> {
        let ids = &self.id_values;
        match (self.x.as_ref().map(Matrix::input), self.shape.op) {
            (None, _) => ork_driver_api::Op::GetRows { rows: ids },
            (Some(x), OpKind::Matmul) => ork_driver_api::Op::Matmul { x },
            (Some(x), _) => {
                let routes = Routes { ids, outputs_per_input: ids.len() / x.layout().rows };
                ork_driver_api::Op::MatmulId { x, routes }
            }
        }
    }

    /// # Safety
    /// While the view lives, only the other operations of its stage have views.
    pub unsafe fn output(&self) -> Output<'_> {
        let Matrix { region, bytes, layout } = &self.y;
        // SAFETY: as in `Matrix::input`; and `follow` keeps a stage's other operands off these bytes.
        unsafe { Output::from_raw(region.start_of(bytes), *layout, region.dma_buf_at(bytes.start)) }
    }

    pub fn publish_output(&self) {
        self.y.region.publish();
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
        let span =
            rows.checked_sub(1).map_or(0, |gaps| gaps.saturating_mul(stride).saturating_add(row));
        let bytes =
            region.range(offset, span).map_err(|why| why.kind.because(format!("{name}: {why}")))?;
        Ok(Self { region, bytes, layout: Layout { element, rows, columns, stride } })
    }

    /// Judged by the bytes from the first element to the last, gaps included.
    fn overlaps(&self, other: &Matrix) -> bool {
        self.region.is_same_memory(other.region)
            && self.bytes.start.max(other.bytes.start) < self.bytes.end.min(other.bytes.end)
    }

    fn input(&self) -> Input<'_> {
        let Self { region, bytes, layout } = self;
        // SAFETY: `new` checked the alignment and the span, and the region is borrowed.
        unsafe { Input::from_raw(region.start_of(bytes), *layout, region.dma_buf_at(bytes.start)) }
    }

    fn read_ids(&self, op: OpKind, weight: WeightSpec) -> Result<Vec<i32>, Refusal> {
        let Layout { element, rows, columns, .. } = self.layout;
        require!(element == ElementType::I32, Invalid, "the ids are {element}, but must be i32");
        // Empty rows count against no limit, so they must take no time either.
        let (view, rows) = (self.input(), if columns == 0 { 0 } else { rows });
        let ids: Vec<i32> = (0..rows).flat_map(|row| view.row(row)).copied().collect();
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

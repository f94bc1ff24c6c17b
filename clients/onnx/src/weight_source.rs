//! Which of a model's constants are weights, and how each holds its rows.

use ork_client::{Precision, WeightSpec, WeightType};

use crate::model::{Model, ValueId};
use crate::tensor::Type;

/// The longest row for which the daemon's product of integers is exact.
const LONGEST_EXACT_ROW: usize = 1 << 16;

/// Where a weight comes from.
#[derive(Clone, Copy)]
pub struct WeightSource {
    pub value: ValueId,
    pub order: Order,
    pub kind: Kind,
    pub n: usize,
    pub k: usize,
}

/// How a constant holds a weight's rows.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    /// `[N, K]`.
    Rows,
    /// `[K, N]`.
    Columns,
    /// `[N, channels, height, width]`. A row has the channels fastest, as a window of the image does.
    Filters,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Floats,
    /// Bytes less their zero points, which multiply floats.
    Quantised {
        zero_points: Option<ValueId>,
    },
    /// Bytes less their type's [`midpoint`], which multiply bytes.
    Exact,
}

/// What is taken from a byte of this type to make it signed.
pub fn midpoint(ty: Type) -> u8 {
    if ty == Type::U8 { 128 } else { 0 }
}

impl WeightSource {
    /// Nothing, unless the value is a constant that the daemon can hold.
    pub fn new(model: &Model, value: ValueId, order: Order) -> Option<Self> {
        let constant = Some(&model.values[value]).filter(|it| it.is_constant)?;
        let (n, k) = match (order, &constant.shape()?[..]) {
            (Order::Rows, &[n, k]) | (Order::Columns, &[k, n]) => (n, k),
            (Order::Filters, [n, filter @ ..]) => (*n, filter.iter().product()),
            _ => return None,
        };
        let kind = match constant.ty {
            Type::F32 => Kind::Floats,
            Type::U8 | Type::I8 => Kind::Quantised { zero_points: None },
            _ => return None,
        };
        WeightSpec::new(WeightType::F32, n, k).is_ok().then_some(Self { value, order, kind, n, k })
    }

    /// The same bytes less constant zero points: one for all rows, or one for each.
    pub fn less(self, model: &Model, zero_points: Option<ValueId>) -> Option<Self> {
        let is_constant = zero_points.is_none_or(|it| model.values[it].is_constant);
        is_constant.then_some(Self { kind: Kind::Quantised { zero_points }, ..self })
    }

    /// The same bytes, for a product with other bytes.
    pub fn exact(self) -> Option<Self> {
        (self.k <= LONGEST_EXACT_ROW).then_some(Self { kind: Kind::Exact, ..self })
    }

    /// The type in which it will most likely be sent.
    pub fn usual_type(&self, precision: Precision) -> WeightType {
        match (self.kind, precision) {
            (Kind::Floats, Precision::High) => WeightType::F32,
            (Kind::Floats, _) => WeightType::F16,
            _ => WeightType::I8,
        }
    }
}

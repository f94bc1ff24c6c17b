//! Planning: a shape goes in, and a plan or a reason comes out.

use std::collections::BTreeMap;
use std::time::Duration;

use ork_tensor::{ElementType, OpKind, Precision, WeightSpec, WeightType};

use crate::Rounding;

/// Named values for people to read. Numbers are written in plain decimal.
pub type Facts = BTreeMap<String, String>;

/// Everything about an operation that a plan may depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// The operation.
    pub op: OpKind,
    /// The weight. It has one expert unless the operation is `matmul_id`.
    pub weight: WeightSpec,
    /// Rows of Y, at least 1. For `matmul_id` that is tokens times experts used.
    pub m: usize,
    /// The type of X: i8 only with i8 weights, and f32 for `get_rows`.
    pub input: ElementType,
    /// The precision, which is `High` wherever [`Shape::new`] leaves no choice.
    pub precision: Precision,
}

impl Shape {
    /// A shape whose precision is `High` for f32 weights, integer products and `get_rows`.
    pub fn new(
        op: OpKind,
        weight: WeightSpec,
        m: usize,
        input: ElementType,
        precision: Precision,
    ) -> Self {
        let no_choice = input == ElementType::I8 || op == OpKind::GetRows;
        Self {
            op,
            weight,
            m,
            input,
            precision: if no_choice { Precision::High } else { precision.for_weights(weight.ty) },
        }
    }

    /// Whether every driver gives the result without rounding it.
    pub fn is_exact(&self) -> bool {
        self.input == ElementType::I8 || self.op == OpKind::GetRows
    }

    /// The kind of work that this is.
    pub fn claim(&self) -> Claim {
        Claim { op: self.op, weight: self.weight.ty, input: self.input, precision: self.precision }
    }
}

/// Whether the device may keep its own copy of the weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Residency {
    /// It may, and the cost assumes that the copy exists.
    Resident,
    /// It may not: the plan converts the weight on every call, and the cost includes that.
    PerCall,
}

/// How a driver would run a shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Plan {
    /// The tactic's name, which clients see.
    pub tactic: &'static str,
    /// Estimated wall time, with transfers and host work.
    pub cost: Duration,
    /// The copy of the weight that it runs on, if any.
    pub copy: Option<CopyNeed>,
    /// Why a faster tactic of the same driver was passed over, if one was.
    pub passed_over: Option<&'static str>,
    /// How it rounds, at worst. This means nothing for a shape that [is exact](Shape::is_exact).
    pub rounding: Rounding,
}

/// A copy of a weight in a device's own layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CopyNeed {
    /// The driver's number for the layout, which serves every M.
    pub layout: u32,
    /// The memory that it takes.
    pub bytes: usize,
}

/// Why a driver cannot or should not do something.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{detail}")]
pub struct Decline {
    /// The condition that failed, in kebab case. Declines are counted by it.
    pub clause: &'static str,
    /// The values that failed it, and the cure if there is one.
    pub detail: String,
}

impl Decline {
    /// A decline under `clause`.
    pub fn new(clause: &'static str, detail: impl Into<String>) -> Self {
        Self { clause, detail: detail.into() }
    }
}

/// A kind of work, whatever its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    /// The operation.
    pub op: OpKind,
    /// The weight's type.
    pub weight: WeightType,
    /// The type of X: i8 only with i8 weights, and f32 for `get_rows`.
    pub input: ElementType,
    /// The precision asked for.
    pub precision: Precision,
}

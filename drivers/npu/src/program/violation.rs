//! A rule of the hardware's that a task would break.

/// A rule of the hardware that a program breaks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{rule}: {detail}")]
pub struct Violation {
    /// `unsupported`, `field-range`, `bank-sum`, `data-banks`, `weight-banks`, `weight-margin` or
    /// `surface-stride`.
    pub rule: &'static str,
    /// The values that break it.
    pub detail: String,
}

impl Violation {
    pub(super) fn field_range(detail: String) -> Self {
        Self { rule: "field-range", detail }
    }

    pub(super) fn unsupported(detail: String) -> Self {
        Self { rule: "unsupported", detail }
    }
}

//! The choices that a caller has for an operation.

use ork_tensor::{Backend, Precision};

/// How an operation may run. By default: anywhere, at precision `auto`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub(crate) backend: Option<Backend>,
    pub(crate) precision: Precision,
    pub(crate) declines: bool,
}

impl Options {
    /// Run on this backend or fail with the reason. `None` lets the daemon choose and fall back.
    pub fn backend(self, backend: impl Into<Option<Backend>>) -> Self {
        Self { backend: backend.into(), ..self }
    }

    /// How close the result must be.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Have the report say why other backends did not run it.
    pub fn report_declines(self) -> Self {
        Self { declines: true, ..self }
    }
}

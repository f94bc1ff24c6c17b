//! The one error type.

use ork_protocol::{ErrorKind, MemoryError, Refusal, Reply};
use ork_tensor::SpecError;

/// A failed call. Its message names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(pub(crate) Refusal);

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// What a program can act on.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self(kind.because(message))
    }

    pub(crate) fn unexpected(reply: &Reply) -> Self {
        Self::new(
            ErrorKind::Protocol,
            format!("the daemon's reply does not fit the request: {reply:?}"),
        )
    }

    pub(crate) fn memory(error: impl Into<MemoryError>) -> Self {
        match error.into() {
            error @ MemoryError::Io(_) => Self::new(ErrorKind::Limit, error),
            error => Self::new(ErrorKind::Invalid, error),
        }
    }
}

impl From<SpecError> for Error {
    fn from(error: SpecError) -> Self {
        Self::new(ErrorKind::Invalid, error)
    }
}

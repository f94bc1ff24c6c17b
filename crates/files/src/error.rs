//! Why a file cannot be used.

use std::io;
use std::path::{Path, PathBuf};

use ork_tensor::SpecError;

/// Why a file, or a tensor in it, cannot be used. Names from the file are quoted and escaped.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
#[non_exhaustive]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot write {}: {cause}", path.display())]
    Write { path: PathBuf, cause: io::Error },
    #[error("{}: {cause}", path.display())]
    Malformed { path: PathBuf, cause: Malformed },
    #[error("{} has no tensor named {name:?}", path.display())]
    NoSuchTensor { path: PathBuf, name: String },
    #[error("tensor {name:?} cannot be used: {cause}")]
    Unusable { name: String, cause: Unusable },
}

impl Error {
    pub(crate) fn read(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Read { path: path.into(), cause }
    }

    pub(crate) fn malformed(path: &Path) -> impl FnOnce(Malformed) -> Self {
        move |cause| Self::Malformed { path: path.into(), cause }
    }
}

/// What is wrong with a file's contents.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub(crate) String);

impl Malformed {
    /// Says where in the file the fault is.
    pub(crate) fn within(self, place: impl std::fmt::Display) -> Self {
        Self(format!("{place}: {self}"))
    }
}

/// A [`Malformed`] with a formatted message.
macro_rules! malformed {
    ($($message:tt)*) => { $crate::error::Malformed(format!($($message)*)) };
}

/// Returns a [`Malformed`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::error::malformed!($($message)*));
        }
    };
}

pub(crate) use malformed;
pub(crate) use require;

/// Why a well-formed tensor is not a weight.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
#[non_exhaustive]
pub enum Unusable {
    #[error("Ork has no kernels for {0}; convert it to f16, q8_0 or another supported type")]
    Type(String),
    #[error("it is too small to show which of the two layouts of GGUF type 42 it has")]
    AmbiguousType,
    #[error("integer weights must be from -128 to 127; convert with astype(\"float32\")")]
    WideIntegers,
    #[error("it has a value that does not fit in float32")]
    WideFloats,
    #[error("it is empty")]
    Empty,
    #[error("it is not a matrix")]
    NotAMatrix,
    #[error("it has {0} dimensions, and a weight has 2, or 3 for experts")]
    Rank(usize),
    #[error(transparent)]
    Shape(#[from] SpecError),
}

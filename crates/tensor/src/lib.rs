//! What every part of Ork agrees on: weight types and shapes, what their bytes mean, and what a
//! product should come to.

mod code_books;
mod decode;
pub mod hadamard;
mod options;
pub mod reference;
mod spec;
pub mod synthetic;
mod types;

pub use code_books::CodeBook;
pub use options::{Backend, OpKind, Precision};
pub use spec::{MAX_I8_K, MAX_K, MAX_ROWS, SpecError, WeightSpec};
pub use types::{Element, ElementType, WeightType};

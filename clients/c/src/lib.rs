//! libork. The comments on its public items become `include/ork.h`.

#![allow(non_camel_case_types, reason = "the names are C's")]
#![allow(clippy::missing_safety_doc, reason = "the header states the rules for pointers once")]

mod boundary;
mod handles;
mod operations;

pub use boundary::*;
pub use handles::*;
pub use operations::*;

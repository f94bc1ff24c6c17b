//! One test suite for every driver, generated from what the driver claims.
//!
//! Each [`Case`] runs with strided operands, a poisoned output and guard bytes around every row,
//! and is compared with the f64 reference. A wrong result panics. The suites return a [`Report`],
//! whose count the caller asserts, so that a missing kernel cannot look like a pass.
//!
//! [`nodes`] does the same for attention and products of views, and [`rows`] for row operators.

mod case;
mod harness;
pub mod nodes;
mod operands;
pub mod rows;
mod suites;

pub use case::{Activations, Case};
pub use harness::{Harness, Outcome};
pub use suites::Report;

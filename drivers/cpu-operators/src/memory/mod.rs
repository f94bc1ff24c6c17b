//! How operators reach their operands. Nearly all of the crate's `unsafe` is here.
//!
//! A client can change an operand at any time, so nothing makes a Rust reference to one. These
//! types hold addresses, and check every part that is taken of them:
//!
//! - an [`Operand`] is four-dimensional;
//! - a [`Grid`] is some evenly spaced rows, and serves to move many short ones at once;
//! - a [`Row`] has any type and stride;
//! - [`Floats`] are dense f32, and all arithmetic is done on them;
//! - [`FloatRows`] are a grid of those.

mod blocks;
mod convert;
mod float_rows;
mod floats;
mod grid;
mod operand;
mod row;
mod scratch;

pub use float_rows::FloatRows;
pub use floats::{Floats, Lanes, fold, for_each_vector, transform, transform_pairs};
pub use grid::Grid;
pub use operand::{Operand, Operands, Position};
pub use row::{Buffer, Row, chunks};
pub use scratch::Scratch;

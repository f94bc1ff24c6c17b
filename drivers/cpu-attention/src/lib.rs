//! The CPU's attention, and its products of two views.
//!
//! Both read operands that nobody has packed, and both have two methods. A few rows are multiplied
//! straight from memory by dot products. Many rows are transposed into *panels*, in which each lane
//! belongs to one row, and share each element of the other operand.
//!
//! `attention` and `matmul` cut a node into jobs and loop over tiles, in code that is compiled once.
//! `routines` has the inner loops, which are compiled for each instruction set, and `fp16` has
//! faster ones for Arm.

mod ahead;
mod attention;
mod fp16;
mod kernels;
mod matmul;
mod routines;
mod rows;
mod scratch;
mod tiling;

pub use kernels::Kernels;

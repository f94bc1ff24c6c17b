//! The CPU's row operators and recurrences: all of a graph but its products and its attention.
//!
//! Each operator is written once, over `ork-simd`, for rows of dense f32. Rows of any other type or
//! stride pass through a buffer, by the one conversion in `memory`.

#[macro_use]
mod instructions;

mod functions;
mod memory;
mod operators;
mod recurrence;
mod time;

use std::ops::Range;

use ork_driver_api::{BadIndex, Cancelled, Pacer, Tensor};
use ork_graph::Operator;

use crate::instructions::InstructionSet;
use crate::memory::Operands;
pub use crate::time::row_time;

/// The operators, compiled for one instruction set that this machine has.
#[derive(Clone, Copy)]
pub struct Operators {
    set: InstructionSet,
}

impl Operators {
    /// Those for the fastest set.
    pub fn best() -> Self {
        Self::all().remove(0)
    }

    /// Those for every set that this machine has, fastest first.
    pub fn all() -> Vec<Self> {
        InstructionSet::available().map(|set| Self { set }).collect()
    }

    /// Those for the set with this [`NAME`](ork_simd::Simd::NAME), if this machine has it.
    pub fn named(name: &str) -> Option<Self> {
        Self::all().into_iter().find(|operators| operators.name() == name)
    }

    /// The set's name.
    pub fn name(&self) -> &'static str {
        self.set.name()
    }

    /// Computes these rows of the output, on this thread. For a scatter they are rows of `x`, and
    /// are written in order. A row comes out the same whichever range it is part of.
    ///
    /// # Errors
    /// At the first index that is out of range. Earlier rows may have been written.
    ///
    /// # Panics
    /// If the operator is a product, attention or a recurrence, or there are not so many rows.
    ///
    /// # Safety
    /// The layouts have passed [`ork_graph::check::layouts`], and each operand is aligned for its
    /// type. The rows that are written are valid, and no other thread of this process uses them.
    ///
    /// Of these inputs, only the rows in `rows` need be valid: one that
    /// [is read by row](Operator::reads_by_row) and has the output's sizes, and the `x` of a
    /// scatter, a sum or a sort. Other inputs are valid throughout. An input that is read by row
    /// may be the output itself, and no other overlaps it.
    pub unsafe fn run_rows(
        &self,
        operator: &Operator,
        inputs: &[Tensor],
        output: &Tensor,
        rows: Range<usize>,
    ) -> Result<(), BadIndex> {
        // SAFETY: the caller vouches for the rows that the operator uses.
        let operands = unsafe { Operands::new(inputs, output) };
        on_set!(self.set, |s| operators::run(s, operator, operands, rows))
    }

    /// Computes all of an [`Operator::SsmScan`] or an [`Operator::GatedDelta`], in jobs of its own.
    /// The result does not depend on the number of threads.
    ///
    /// # Errors
    /// The outer one if a checkpoint cancels it, and the inner one for a slot that is out of range.
    /// Part of the output may have been written.
    ///
    /// # Panics
    /// For any other operator.
    ///
    /// # Safety
    /// The layouts have passed [`ork_graph::check::layouts`], and each operand is valid throughout
    /// and aligned. No input overlaps the output, and no other thread of this process uses it.
    pub unsafe fn run_recurrence(
        &self,
        operator: &Operator,
        inputs: &[Tensor],
        output: &Tensor,
        pacer: &mut Pacer,
    ) -> Result<Result<(), BadIndex>, Cancelled> {
        // SAFETY: the caller vouches for all rows.
        let operands = unsafe { Operands::new(inputs, output) };
        on_set!(self.set, |s| recurrence::run(s, operator, operands, pacer))
    }
}

impl std::fmt::Debug for Operators {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_tuple("Operators").field(&self.name()).finish()
    }
}

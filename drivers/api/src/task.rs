//! One operation with its operands, checked and ready to run.

use std::time::Duration;

use crate::{DeviceCopy, Input, Output, Plan, Shape, StagingError, WeightSource};

/// The most rows of Y in all the tasks of one call to a driver. The driver and the daemon keep a
/// record for each, so the daemon cuts larger work into several calls.
pub const MAX_CALL_ROWS: usize = 1 << 14;

/// One operation. The daemon has checked that all sizes, types and ids agree with `shape`.
pub struct Task<'a> {
    /// What was planned, or some of its rows.
    pub shape: Shape,
    /// The driver's own plan for it.
    pub plan: Plan,
    /// The inputs.
    pub op: Op<'a>,
    /// The master copy of the weight.
    pub weight: &'a dyn WeightSource,
    /// The copy that the plan asked for.
    pub copy: Option<&'a DeviceCopy>,
    /// The output, which overlaps no other operand.
    pub y: Output<'a>,
    /// Set by drivers whose device has a clock of its own.
    pub device_time: Option<Duration>,
    /// Set, for each row of Y, by drivers whose plan's [`Rounding`](crate::Rounding) is not all.
    pub staging_errors: Vec<StagingError>,
}

impl<'a> Task<'a> {
    /// A task that has not run.
    pub fn new(
        (shape, plan): (Shape, Plan),
        op: Op<'a>,
        weight: &'a dyn WeightSource,
        copy: Option<&'a DeviceCopy>,
        y: Output<'a>,
    ) -> Self {
        Self { shape, plan, op, weight, copy, y, device_time: None, staging_errors: Vec::new() }
    }
}

/// An operation's inputs. Ids are private copies; activations may be in shared memory.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Op<'a> {
    /// `Y = X * W^T`.
    Matmul { x: Input<'a> },
    /// Each row of Y is the row of X and the expert that `routes` gives it.
    MatmulId { x: Input<'a>, routes: Routes<'a> },
    /// Row `i` of Y is row `rows[i]` of the weight.
    GetRows { rows: &'a [i32] },
}

impl<'a> Op<'a> {
    /// X, unless the operation is `get_rows`.
    pub fn x(&self) -> Option<Input<'a>> {
        match *self {
            Self::Matmul { x } | Self::MatmulId { x, .. } => Some(x),
            Self::GetRows { .. } => None,
        }
    }

    /// The routes of a `matmul_id`.
    pub fn routes(&self) -> Option<Routes<'a>> {
        if let Self::MatmulId { routes, .. } = *self { Some(routes) } else { None }
    }
}

/// Which expert and which row of X each row of Y comes from.
#[derive(Clone, Copy, Debug)]
pub struct Routes<'a> {
    /// An expert for each row of Y, or -1 for a row of zeros.
    pub ids: &'a [i32],
    /// How many consecutive rows of Y share one row of X.
    pub outputs_per_input: usize,
}

impl Routes<'_> {
    /// The row of X behind a row of Y.
    pub fn input_row(&self, output_row: usize) -> usize {
        output_row / self.outputs_per_input
    }

    /// The rows of Y, gathered by expert. `None` has the rows of zeros.
    pub fn by_expert(&self) -> Vec<(Option<usize>, Vec<usize>)> {
        let mut rows: Vec<usize> = (0..self.ids.len()).collect();
        rows.sort_by_key(|&row| self.ids[row]);
        rows.chunk_by(|&a, &b| self.ids[a] == self.ids[b])
            .map(|rows| (usize::try_from(self.ids[rows[0]]).ok(), rows.to_vec()))
            .collect()
    }
}

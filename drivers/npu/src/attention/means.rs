//! The result while it is being made: each row is the weighted mean of the values in the tiles so far.

use std::f64::consts::LOG2_E;

use ork_driver_api::AttentionTask;
use parking_lot::Mutex;

use super::share::SHARE_ROWS;
use super::sizes::{Query, Sizes};
use super::weights::Part;
use super::{Call, unsuited};
use crate::host::{self, LARGEST_WEIGHT};
use crate::run::Stop;

/// What lies behind each row of the result, by stack and share.
pub struct Means(Vec<Mutex<[Mean; SHARE_ROWS]>>);

/// A row's softmax over the tiles so far, and its sink.
#[derive(Clone, Copy)]
pub struct Mean {
    largest: f64,
    /// The weights' total, where the largest has 1.
    total: f32,
    is_written: bool,
}

impl Mean {
    /// Takes in one more tile, whose weighted values are `sums` times `scale`.
    #[allow(clippy::cast_possible_truncation, reason = "a difference beyond f32 gives 0 anyway")]
    pub fn add(&mut self, part: Part, sums: &[f32], scale: f32, result: &mut [f32]) {
        let smaller = (-(part.largest - self.largest).abs() as f32).exp2();
        let [old, new] = if part.largest > self.largest { [smaller, 1.0] } else { [1.0, smaller] };
        let (kept, unit) = (old * self.total, new / LARGEST_WEIGHT);
        let total = kept + unit * part.total;
        if !self.is_written {
            result.fill(0.0);
        }
        host::blend(result, kept / total, sums, unit / total * scale);
        *self = Self { largest: self.largest.max(part.largest), total, is_written: true };
    }
}

impl Means {
    pub fn new(task: &AttentionTask, sizes: &Sizes) -> Result<Self, Stop> {
        let sink = |head| task.sink(head).unwrap_or(f32::NEG_INFINITY);
        let sinks = Vec::from_iter((0..task.heads()).map(sink));
        if !sinks.iter().all(|&sink| sink < f32::INFINITY) {
            return Err(unsuited("a sink that is not finite"));
        }
        let share = |stack, first: usize| {
            Mutex::new(std::array::from_fn(|row| {
                let largest = f64::from(sinks[sizes.query(stack, first + row).head]) * LOG2_E;
                Mean { largest, total: 1.0, is_written: false }
            }))
        };
        let of_stack = |stack| {
            (0..sizes.stack_rows()).step_by(SHARE_ROWS).map(move |first| share(stack, first))
        };
        Ok(Self((0..sizes.stacks()).flat_map(of_stack).collect()))
    }

    /// Those of the share that has a row of a stack.
    pub fn of(&self, sizes: &Sizes, stack: usize, row: usize) -> &Mutex<[Mean; SHARE_ROWS]> {
        &self.0[stack * sizes.stack_rows().div_ceil(SHARE_ROWS) + row / SHARE_ROWS]
    }
}

impl Call<'_> {
    pub(super) fn zero_rows_that_saw_nothing(&self) {
        let (sizes, rows) = (&self.sizes, self.sizes.stack_rows());
        for (stack, first) in (0..sizes.stacks())
            .flat_map(|stack| (0..rows).step_by(SHARE_ROWS).map(move |first| (stack, first)))
        {
            let means = self.means.of(sizes, stack, first).lock();
            for (row, _) in (first..rows).zip(&*means).filter(|(_, mean)| !mean.is_written) {
                let Query { token, head, stream } = sizes.query(stack, row);
                // SAFETY: the row's mean is locked.
                unsafe { self.task.result(token, head, stream) }.fill(0.0);
            }
        }
    }
}

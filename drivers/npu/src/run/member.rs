//! One of the daemon's tasks, as a member of a batch.

use std::borrow::Cow;
use std::ops::Range;

use ork_driver_api::{Fault, Input, Op, Output, Routes, Task};

use super::in_place::InPlace;
use crate::plan::{Arithmetic, Depth, Modes, Recipe};
use crate::weight::Resident;

/// A task, with what the driver makes of it.
pub struct Member<'a> {
    pub task: &'a Task<'a>,
    pub x: Input<'a>,
    pub resident: Option<&'a Resident>,
    pub depth: Cow<'a, Depth>,
    pub recipe: Recipe,
    pub routes: Option<Routes<'a>>,
    pub suits_in_place: bool,
}

impl<'a> Member<'a> {
    pub fn new(task: &'a Task<'a>, modes: &Modes) -> Result<Self, Fault> {
        let (x, routes) = match task.op {
            Op::Matmul { x } => (x, None),
            Op::MatmulId { x, routes } => (x, Some(routes)),
            Op::GetRows { .. } => unreachable!("the NPU plans no get_rows"),
        };
        let resident =
            task.copy.map(|copy| copy.downcast_ref::<Resident>().expect("the NPU made it"));
        let recipe = resident.map_or_else(
            || Recipe::new(Arithmetic::of(&task.shape), modes),
            |weight| weight.recipe,
        );
        if !recipe.is_allowed(modes) {
            return Err(Fault::Memory("the weight is laid out for a mode that is now off".into()));
        }
        let depth = match resident {
            Some(weight) => Cow::Borrowed(&weight.depth),
            None => Cow::Owned(recipe.depth(task.shape.weight.k)),
        };
        let member = Self { task, x, resident, depth, recipe, routes, suits_in_place: false };
        Ok(Self { suits_in_place: InPlace::suits(&member, modes), ..member })
    }

    /// Whether one conversion of X serves both.
    pub fn can_share(&self, next: &Self) -> bool {
        self.x.is_same(&next.x)
            && self.depth == next.depth
            && !self.suits_in_place
            && !next.suits_in_place
    }

    pub fn outputs_per_input(&self) -> usize {
        self.routes.map_or(1, |routes| routes.outputs_per_input)
    }

    /// Each expert's rows of Y among those of some rows of X. Rows with no expert are zeroed.
    pub fn rows_by_expert(&self, inputs: &Range<usize>) -> Vec<(usize, Vec<usize>)> {
        let outputs =
            inputs.start * self.outputs_per_input()..inputs.end * self.outputs_per_input();
        let Some(routes) = self.routes else { return vec![(0, outputs.collect())] };
        let mut routed = Vec::new();
        for (expert, mut rows) in
            (Routes { ids: &routes.ids[outputs.clone()], ..routes }).by_expert()
        {
            rows.iter_mut().for_each(|row| *row += outputs.start);
            match expert {
                Some(expert) => routed.push((expert, rows)),
                None => rows.into_iter().for_each(|row| zero_row(&self.task.y, row)),
            }
        }
        routed
    }
}

fn zero_row(y: &Output, row: usize) {
    let layout = y.layout();
    assert!(row < layout.rows);
    // SAFETY: the row is in Y, and no tile has it.
    unsafe { y.as_mut_ptr().add(row * layout.stride).write_bytes(0, 4 * layout.columns) };
}

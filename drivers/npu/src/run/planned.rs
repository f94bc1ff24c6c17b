//! One of the daemon's tasks, with what the driver has planned for it.

use std::borrow::Cow;
use std::ops::Range;

use ork_driver_api::{Fault, Input, Routes, Shape, StagingError, Task, Variance};
use ork_tensor::ElementType;
use parking_lot::Mutex;

use super::Engine;
use super::activations::Activations;
use super::imported::InPlace;
use crate::plan::{Arithmetic, Depth, Modes, Recipe};
use crate::weight::Resident;

/// A task, with what the driver makes of it.
pub struct PlannedTask<'a> {
    pub task: &'a Task<'a>,
    pub x: Input<'a>,
    pub resident: Option<&'a Resident>,
    pub depth: Cow<'a, Depth>,
    pub recipe: Recipe,
    pub routes: Option<Routes<'a>>,
    pub in_place: InPlace<'a>,
    /// What becomes [`Task::staging_errors`].
    pub errors: Mutex<Vec<StagingError>>,
}

impl<'a> PlannedTask<'a> {
    /// Panics if the task's parts disagree, since the NPU's addresses are worked out from them.
    pub fn new(task: &'a Task<'a>, engine: &Engine, modes: &Modes) -> Result<Self, Fault> {
        let (x, routes) = (task.op.x().expect("the NPU plans no get_rows"), task.op.routes());
        let resident = task.copy.map(|copy| engine.resident(copy));
        assert_operands_fit(task, x, routes);
        if let Some(Resident { spec, recipe, .. }) = resident {
            let is_alike =
                (*spec, recipe.arithmetic) == (task.shape.weight, Arithmetic::of(&task.shape));
            assert!(is_alike, "the copy was not prepared for this task");
        }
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
        let rounded_rows = if task.shape.is_exact() { 0 } else { task.shape.m };
        let errors = Mutex::new(vec![StagingError::default(); rounded_rows]);
        Ok(Self { task, x, resident, depth, recipe, routes, in_place: InPlace::default(), errors })
    }

    /// Notes the variance of the panels that gave these rows of Y.
    pub fn note_weight_error(&self, rows: &[usize], variance: Variance) {
        if let errors @ [_, ..] = &mut self.errors.lock()[..] {
            rows.iter().for_each(|&row| errors[row].weight = variance);
        }
    }

    /// Notes the errors of some rows of X, once all their jobs have started.
    pub fn note_x_errors(&self, x: &Activations, rows: Range<usize>) {
        let mut errors = self.errors.lock();
        for (row, errors) in
            rows.clone().zip(errors.chunks_mut(self.outputs_per_input()).skip(rows.start))
        {
            errors.iter_mut().for_each(|error| error.x = x.error(row));
        }
    }

    /// Whether one conversion of X serves both.
    pub fn can_share(&self, next: &Self) -> bool {
        self.x.is_same(&next.x)
            && self.depth == next.depth
            && self.in_place.x.is_none()
            && next.in_place.x.is_none()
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
                None => rows.into_iter().for_each(|row| self.zero_row(row)),
            }
        }
        routed
    }

    fn zero_row(&self, row: usize) {
        let (y, columns) = (&self.task.y, 0..self.task.shape.weight.n);
        // SAFETY: a row with no expert is in no tile, and only the call's own thread comes here.
        unsafe {
            match y.layout().element {
                ElementType::I32 => y.segment_mut(row, columns).fill(0i32),
                _ => y.segment_mut(row, columns).fill(0f32),
            }
        }
    }
}

fn assert_operands_fit(task: &Task, x: Input, routes: Option<Routes>) {
    let (Shape { weight, m, input, .. }, x, y) = (task.shape, x.layout(), task.y.layout());
    let (ids, each) = routes.map_or((m, 1), |routes| (routes.ids.len(), routes.outputs_per_input));
    assert!(
        (x.element, x.columns, x.rows.checked_mul(each)) == (input, weight.k, Some(m))
            && (y.element, y.columns, y.rows, ids) == (input.product(), weight.n, m, m)
            && task.weight.spec() == weight,
        "{x:?} and {y:?} do not fit {:?}",
        task.shape
    );
}

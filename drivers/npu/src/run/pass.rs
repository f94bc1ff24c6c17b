//! From tasks that share an X to a pipeline of jobs.

use std::borrow::Cow;
use std::mem;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ork_driver_api::{Fault, Host, Input, Op, Output, Routes, Task};

use super::activations::Activations;
use super::in_place::InPlace;
use super::stage::Flight;
use super::{Engine, Settings, Stop};
use crate::plan::{self, Arithmetic, Depth, Job, Model, Modes, PER_CALL_PANEL_BYTES, Recipe, Work};
use crate::weight::{Packer, Panel, Resident};

/// Seconds spent, beside what the model expected.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    /// On the NPU and in its submits. Modelled if a simulated kernel tells no time.
    pub device: f64,
    pub modelled_device: f64,
    /// Blocked in the kernel, which includes waiting for other programs' jobs.
    pub blocked: f64,
    pub host: f64,
    pub modelled_host: f64,
    pub conversion: f64,
    pub modelled_conversion: f64,
    /// The most cores in one job.
    pub cores: usize,
    /// The most tasks that one core had in one job.
    pub longest_chain: usize,
}

impl Timing {
    /// Measured and modelled seconds, in the order of [`Model::slowed`].
    pub fn comparisons(&self) -> [(f64, f64); 3] {
        [
            (self.device, self.modelled_device),
            (self.host, self.modelled_host),
            (self.conversion, self.modelled_conversion),
        ]
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.device += other.device;
        self.modelled_device += other.modelled_device;
        self.blocked += other.blocked;
        self.host += other.host;
        self.modelled_host += other.modelled_host;
        self.conversion += other.conversion;
        self.modelled_conversion += other.modelled_conversion;
        self.cores = self.cores.max(other.cores);
        self.longest_chain = self.longest_chain.max(other.longest_chain);
    }
}

/// A task, with what the driver makes of it.
pub struct Member<'a> {
    pub task: &'a Task<'a>,
    pub x: Input<'a>,
    pub resident: Option<&'a Resident>,
    pub depth: Cow<'a, Depth>,
    recipe: Recipe,
    routes: Option<Routes<'a>>,
    suits_in_place: bool,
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

    fn outputs_per_input(&self) -> usize {
        self.routes.map_or(1, |routes| routes.outputs_per_input)
    }

    /// Each expert's rows of Y among those of some rows of X. Rows with no expert are zeroed.
    fn rows_by_expert(&self, inputs: &Range<usize>) -> Vec<(usize, Vec<usize>)> {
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

/// Some rows of X against some panels, and where the results go.
pub struct Product<'a> {
    pub y: &'a Output<'a>,
    /// The row of Y for each of its rows.
    pub rows: Vec<usize>,
    pub panels: Vec<Arc<Panel>>,
    outputs_per_input: usize,
    /// Whether it has every row of X in order, like others of its kind.
    is_plain: bool,
}

impl Product<'_> {
    /// The row of X behind one of its rows.
    #[inline]
    pub fn input_row(&self, row: usize) -> usize {
        self.rows[row] / self.outputs_per_input
    }
}

/// Tasks that share an X.
pub struct Batch<'a> {
    engine: &'a Engine,
    members: &'a [Member<'a>],
    settings: Settings,
    host: &'a Host<'a>,
    in_place: InPlace<'a>,
}

impl<'a> Batch<'a> {
    pub fn new(
        engine: &'a Engine,
        members: &'a [Member<'a>],
        settings: Settings,
        host: &'a Host<'a>,
    ) -> Self {
        let in_place = match members {
            [only] if only.suits_in_place => InPlace::new(only, &engine.imports, &*engine.device),
            _ => InPlace::default(),
        };
        Self { engine, members, settings, host, in_place }
    }

    /// Makes the next run copy its operands. Returns whether that changes anything.
    pub fn stop_working_in_place(&mut self) -> bool {
        let InPlace { x, y } = mem::take(&mut self.in_place);
        let was_in_place = x.or(y).is_some();
        self.engine.in_place.reruns.fetch_add(was_in_place.into(), Relaxed);
        was_in_place
    }

    pub fn run(&self) -> Result<Timing, Stop> {
        let Self { engine, in_place, .. } = self;
        for operand in in_place.x.iter().chain(&in_place.y) {
            operand.flush(&*engine.kernel)?;
        }
        let Member { x, depth, .. } = &self.members[0];
        let (mut storage, mut timing) =
            (mem::take(&mut *engine.spare_rows.lock()), Timing::default());
        let (all_rows, step) = (x.layout().rows, depth.rows_per_pass());
        for start in (0..all_rows).step_by(step) {
            let rows = start..all_rows.min(start + step);
            let mut pass = Pass {
                engine,
                host: self.host,
                settings: self.settings,
                model: engine.calibration.model(),
                depth,
                in_place,
                x: Activations::new(*x, rows.clone(), depth, in_place.x.is_some(), &mut storage),
                timing: Timing::default(),
                flying: None,
            };
            let started = pass.start_all(self.members, &rows);
            timing.add(&pass.finish(started)?);
        }
        *engine.spare_rows.lock() = storage;
        engine.in_place.inputs.fetch_add(in_place.x.is_some().into(), Relaxed);
        engine.in_place.outputs.fetch_add(in_place.y.is_some().into(), Relaxed);
        Ok(timing)
    }
}

/// The jobs for as many rows of X as are converted at once.
pub struct Pass<'a> {
    pub engine: &'a Engine,
    pub host: &'a Host<'a>,
    pub settings: Settings,
    pub model: Model,
    pub depth: &'a Depth,
    pub in_place: &'a InPlace<'a>,
    pub x: Activations<'a>,
    pub timing: Timing,
    flying: Option<Flight<'a>>,
}

impl<'a> Pass<'a> {
    /// Starts every job, and collects all but the last.
    fn start_all(&mut self, members: &'a [Member<'a>], inputs: &Range<usize>) -> Result<(), Stop> {
        let mut resident = Vec::new();
        for member in members {
            for (expert, rows) in member.rows_by_expert(inputs) {
                let product = |rows, panels| Product {
                    y: &member.task.y,
                    rows,
                    panels,
                    outputs_per_input: member.outputs_per_input(),
                    is_plain: member.routes.is_none(),
                };
                if let Some(weight) = member.resident {
                    resident.push(product(rows, weight.experts[expert].clone()));
                    continue;
                }
                let panels = member.recipe.panels(
                    self.depth,
                    member.task.shape.weight.n,
                    PER_CALL_PANEL_BYTES,
                );
                for wave in panels.chunks(member.recipe.windows) {
                    let panels = self.convert(member, expert, wave)?;
                    self.multiply(Rc::new([product(rows.clone(), panels)]))?;
                }
            }
        }
        self.multiply(resident.into())
    }

    /// Converts panels of a weight that is not resident.
    fn convert(
        &mut self,
        member: &Member,
        expert: usize,
        wave: &[Range<usize>],
    ) -> Result<Vec<Arc<Panel>>, Fault> {
        let (source, recipe, pool) = (member.task.weight, member.recipe, &self.engine.transient);
        let host = Host::uninterrupted(self.host.workers);
        let (packer, start) =
            (Packer { source, recipe, depth: self.depth, pool, host: &host }, Instant::now());
        let panels = packer.fill(expert, packer.lease(expert, wave)?)?;
        let weights = wave.iter().map(Range::len).sum::<usize>() * self.depth.padded();
        self.timing.conversion += start.elapsed().as_secs_f64();
        self.timing.modelled_conversion += weights as f64 * self.model.conversion;
        Ok(panels)
    }

    fn multiply(&mut self, products: Rc<[Product<'a>]>) -> Result<(), Stop> {
        for job in self.plan(&products) {
            let launched = self.launch(products.clone(), job)?;
            if let Some(previous) = self.flying.replace(launched) {
                self.land(previous)?;
                self.host.checkpoint()?;
            }
        }
        Ok(())
    }

    fn plan(&self, products: &[Product]) -> Vec<Job> {
        let first_plain = products.iter().position(|product| product.is_plain);
        let outline = |panel: &Arc<Panel>| plan::Panel {
            columns: panel.columns.len(),
            window: panel.window,
            buffer: Arc::as_ptr(panel.memory.buffer()).addr(),
        };
        let outline = |(index, product): (usize, &Product)| plan::Product {
            rows: product.rows.len(),
            input: first_plain.filter(|_| product.is_plain).unwrap_or(index),
            panels: product.panels.iter().map(outline).collect(),
        };
        let work = Work {
            depth: self.depth,
            modes: self.settings.modes.of(self.depth.format()),
            model: &self.model,
            products: &products.iter().enumerate().map(outline).collect::<Vec<_>>(),
            whole_rows: self.in_place.y.is_some(),
        };
        work.jobs(self.engine.limits())
    }

    /// Sees the last job off the NPU, whatever became of the others.
    fn finish(mut self, started: Result<(), Stop>) -> Result<Timing, Stop> {
        match (started, self.flying.take()) {
            (Ok(()), Some(last)) => self.land(last)?,
            (Err(stop), Some(last)) => {
                let waited = self.engine.submitter.wait(last.ticket);
                return Err(waited.err().filter(|worse| *worse == Stop::Runaway).unwrap_or(stop));
            }
            (started, None) => started?,
        }
        Ok(self.timing)
    }
}

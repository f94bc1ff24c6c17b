//! From tasks that share an X to a pipeline of jobs.

use std::mem;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use ork_driver_api::{Fault, Host, Output};
use ork_timeline::{Load, cycles};

use super::activations::Activations;
use super::imported::{Imported, InPlace};
use super::launch::{Launcher, RunningJob, StagedJob};
use super::planned::PlannedTask;
use super::{Engine, Settings, Stop, Timing, in_parallel};
use crate::plan::{self, InputBlock, Job, PER_CALL_PANEL_BYTES, Work};
use crate::run::Results;
use crate::weight::{Packer, Panel};

/// Products are planned together until they list this many rows and panels. More would take memory,
/// and would not fit in one job anyway.
const MOST_LISTED: usize = 1 << 16;
/// Host memory for converted rows is kept between calls, up to this size.
const MOST_SPARE_BYTES: usize = 8 << 20;

/// Some rows of X against some panels, and where the results go.
pub struct BoundProduct<'a> {
    pub y: &'a Output<'a>,
    /// The row of Y for each of its rows.
    pub rows: Vec<usize>,
    pub panels: Vec<Arc<Panel>>,
    outputs_per_input: usize,
    /// Whether it has every row of X in order, like others of its kind.
    is_plain: bool,
}

impl BoundProduct<'_> {
    /// The row of X behind one of its rows.
    #[inline]
    pub fn input_row(&self, row: usize) -> usize {
        self.rows[row] / self.outputs_per_input
    }
}

impl AsRef<[Arc<Panel>]> for BoundProduct<'_> {
    fn as_ref(&self) -> &[Arc<Panel>] {
        &self.panels
    }
}

/// Tasks that share an X. A task with an operand in place is alone.
pub struct Batch<'a> {
    engine: &'a Engine,
    planned_tasks: &'a [&'a PlannedTask<'a>],
    settings: Settings,
    host: &'a Host<'a>,
    in_place: InPlace<'a>,
}

impl<'a> Batch<'a> {
    pub fn new(
        engine: &'a Engine,
        planned_tasks: &'a [&'a PlannedTask<'a>],
        settings: Settings,
        host: &'a Host<'a>,
    ) -> Self {
        let in_place = planned_tasks[0].in_place.clone();
        Self { engine, planned_tasks, settings, host, in_place }
    }

    /// Makes the next run copy its operands. Returns whether that changes anything.
    pub fn stop_working_in_place(&mut self) -> bool {
        let InPlace { x, y } = mem::take(&mut self.in_place);
        let was_in_place = x.or(y).is_some();
        self.engine.in_place.lock().reruns += u64::from(was_in_place);
        was_in_place
    }

    pub fn run(&self) -> Result<Timing, Stop> {
        let Self { engine, in_place, .. } = self;
        let PlannedTask { x, depth, .. } = self.planned_tasks[0];
        let (mut storage, mut timing) =
            (mem::take(&mut *engine.spare_rows.lock()), Timing::default());
        let (all_rows, step) = (x.layout().rows, depth.rows_per_pass());
        for start in (0..all_rows).step_by(step) {
            if start > 0 {
                // A pass of one job has no checkpoint of its own.
                self.host.checkpoint()?;
            }
            let rows = start..all_rows.min(start + step);
            let mut pass = Pass {
                launcher: Launcher::new(engine, self.settings, depth),
                host: self.host,
                in_place,
                x: Activations::new(*x, rows.clone(), depth, in_place.x.is_some(), &mut storage),
                timing: Timing::default(),
                running: None,
            };
            let started = pass.start_all(self.planned_tasks, &rows);
            self.planned_tasks
                .iter()
                .for_each(|planned| planned.note_x_errors(&pass.x, rows.clone()));
            timing.add(&pass.finish(started)?);
        }
        if size_of_val(&storage[..]) <= MOST_SPARE_BYTES {
            *engine.spare_rows.lock() = storage;
        }
        // A Y in place is counted once it has been checked.
        engine.in_place.lock().inputs += u64::from(in_place.x.is_some() && in_place.y.is_none());
        Ok(timing)
    }
}

/// The jobs for as many rows of X as are converted at once.
pub struct Pass<'a> {
    pub launcher: Launcher<'a>,
    pub host: &'a Host<'a>,
    pub x: Activations<'a>,
    in_place: &'a InPlace<'a>,
    timing: Timing,
    running: Option<(RunningJob<'a>, Rc<[BoundProduct<'a>]>)>,
}

impl<'a> Pass<'a> {
    /// Starts every job, and collects all but the last.
    fn start_all(
        &mut self,
        planned_tasks: &[&'a PlannedTask<'a>],
        inputs: &Range<usize>,
    ) -> Result<(), Stop> {
        let (mut resident, mut listed) = (Vec::new(), 0);
        for planned in planned_tasks {
            for (expert, rows) in planned.rows_by_expert(inputs) {
                let product = |rows, panels| BoundProduct {
                    y: &planned.task.y,
                    rows,
                    panels,
                    outputs_per_input: planned.outputs_per_input(),
                    is_plain: planned.routes.is_none(),
                };
                if let Some(weight) = planned.resident {
                    planned.note_weight_error(&rows, Panel::error(&weight.experts[expert]));
                    // A product's own record is as large as about 16 of those.
                    listed += 16 + rows.len() + weight.experts[expert].len();
                    resident.push(product(rows, weight.experts[expert].clone()));
                    if listed > MOST_LISTED {
                        self.multiply(mem::take(&mut resident).into())?;
                        listed = 0;
                    }
                    continue;
                }
                let panels = planned.recipe.panels(
                    self.launcher.depth,
                    planned.task.shape.weight.n,
                    PER_CALL_PANEL_BYTES,
                );
                let mut errors = Vec::new();
                for wave in panels.chunks(planned.recipe.windows) {
                    let panels = self.convert(planned, expert, wave)?;
                    errors.push(Panel::error(&panels));
                    self.multiply(Rc::new([product(rows.clone(), panels)]))?;
                }
                planned.note_weight_error(&rows, errors.into_iter().sum());
            }
        }
        self.multiply(resident.into())
    }

    /// Converts panels of a weight that is not resident.
    fn convert(
        &mut self,
        planned: &PlannedTask,
        expert: usize,
        wave: &[Range<usize>],
    ) -> Result<Vec<Arc<Panel>>, Fault> {
        let Launcher { engine, depth, model, .. } = self.launcher;
        let (source, recipe, pool) = (planned.task.weight, planned.recipe, &engine.transient);
        let host = Host::uninterrupted(self.host.workers);
        let (packer, start) = (Packer { source, recipe, depth, pool, host: &host }, Instant::now());
        let panels = packer.fill(expert, packer.lease(expert, wave)?)?;
        let columns = wave.iter().map(Range::len).sum::<usize>();
        self.timing.conversion += start.elapsed().as_secs_f64();
        self.timing.modelled_conversion += (columns * depth.padded()) as f64 * model.conversion;
        self.host.note(
            Load::of(columns * depth.padded(), cycles::PACK + depth.arithmetic.cycles())
                + Load::traffic(columns * (source.spec().row_bytes() + depth.row_bytes())),
        );
        self.host.timeline.inspect(|timeline| timeline.sync(columns * depth.row_bytes()));
        Ok(panels)
    }

    fn multiply(&mut self, products: Rc<[BoundProduct<'a>]>) -> Result<(), Stop> {
        let (launcher, outlines) = (self.launcher, outline(&products));
        let work = Work { whole_rows: self.in_place.y.is_some(), ..launcher.work(&outlines) };
        for job in work.jobs(launcher.engine.limits()) {
            let running = self.launch(job, &products)?;
            if let Some((previous, products)) = self.running.replace((running, products.clone())) {
                self.wait_and_collect(previous, &products)?;
                self.host.checkpoint()?;
            }
        }
        Ok(())
    }

    fn launch(&mut self, job: Job, products: &[BoundProduct]) -> Result<RunningJob<'a>, Stop> {
        let start = Instant::now();
        let rows = |operand: &Option<Imported>| Some(operand.as_ref()?.rows(products[0].rows[0]));
        let InPlace { x, y } = self.in_place;
        let staged = self.launcher.stage_in_place(job, rows(x), rows(y))?;
        if x.is_none() {
            self.put_rows(&staged, products);
        }
        let running = staged.start(products, self.host)?;
        self.timing.host += start.elapsed().as_secs_f64();
        Ok(running)
    }

    fn put_rows(&mut self, staged: &StagedJob, products: &[BoundProduct]) {
        let mut rows: Vec<(&InputBlock, usize)> = Vec::new();
        for block in &staged.job.inputs {
            rows.extend((0..block.rows.len()).map(|row| (block, row)));
        }
        let input_row = |&(block, row): &(&InputBlock, usize)| {
            products[block.product].input_row(block.rows.start + row)
        };
        self.x.convert(rows.iter().map(input_row), self.host);
        let x = &self.x;
        in_parallel(self.host.workers, &mut rows, staged.job.input_bytes.iter().sum(), |share| {
            for row in share {
                // SAFETY: each row is listed once.
                unsafe { staged.put_row(row.0, row.1, x.row(input_row(row))) };
            }
        });
    }

    fn wait_and_collect(
        &mut self,
        running: RunningJob,
        products: &[BoundProduct],
    ) -> Result<(), Stop> {
        let (results, start) = (Results::wait_for(running, self.host)?, Instant::now());
        // A Y that is in place is synced and checked once, after the last job of the call.
        if self.in_place.y.is_none() {
            self.collect(&results, products)?;
        }
        self.timing.add(&results.timing);
        self.timing.host += start.elapsed().as_secs_f64();
        self.timing.modelled_host += results.job().stage_time + results.job().collect_time;
        Ok(())
    }

    /// Sees the last job off the NPU, whatever became of the others.
    fn finish(mut self, started: Result<(), Stop>) -> Result<Timing, Stop> {
        match (started, self.running.take()) {
            (Ok(()), Some((last, products))) => self.wait_and_collect(last, &products)?,
            (Err(stop), Some((last, _))) => return Err(last.abandon(stop)),
            (started, None) => started?,
        }
        Ok(self.timing)
    }
}

/// What the planner needs to know of some products.
fn outline(products: &[BoundProduct]) -> Vec<plan::ProductOutline> {
    let first_plain = products.iter().position(|product| product.is_plain);
    let product = |(index, product): (usize, &BoundProduct)| {
        let input = first_plain.filter(|_| product.is_plain).unwrap_or(index);
        Panel::outline(&product.panels, product.rows.len(), input)
    };
    products.iter().enumerate().map(product).collect()
}

//! Finds the rows of a product that rounding has spoiled, on any driver. See docs/precision.md.
//!
//! Rounding errs in proportion to the operands. So offsets, mixed units and outliers can leave a
//! row of the result that is mostly noise, with nothing in it to show that.
//!
//! [`run`] runs some tasks, and names the rows that *miss* their precision. `forecast` predicts each
//! row's noise while its X passes on the way to the driver, from the weight's `norms`. `verdict`
//! sets that against the row's size. The caller gathers the rows that missed into a [`Redo`], and
//! runs that more precisely: in the end by [`multiply_in_f64`].
//!
//! A caller that moves the rows itself uses a [`Watcher`] and [`Guard::misses`] in place of [`run`].
//! A device whose rows never reach the host judges them itself, by their [`demands()`].

mod demands;
mod forecast;
mod in_f64;
mod norms;
mod probe;
mod redo;
mod rotated;
mod squares;
mod verdict;

use std::any::Any;
use std::ops::Range;
use std::time::Duration;

pub use demands::demands;
use forecast::Watched;
pub use forecast::{Guard, Watcher};
pub use in_f64::multiply_in_f64;
pub use norms::WeightNorms;
use ork_cpu::{Cpu, PackedWeight, RowSource};
use ork_driver_api::{Cancelled, Driver, Fault, Host, Pacer, Task};
use ork_tensor::Precision;
pub use redo::Redo;

/// What a task's rows are judged by.
#[derive(Clone, Copy)]
pub struct Standard<'a> {
    /// Those of the task's weight.
    pub norms: &'a WeightNorms,
    /// What the client asked for. The task may have a higher one.
    pub precision: Precision,
}

/// What runs the tasks.
#[derive(Clone, Copy)]
pub enum Runner<'a> {
    /// The CPU, with a source as in [`Cpu::run_from`] or with an X that is stored.
    Cpu(Option<&'a dyn RowSource>),
    /// Another device.
    Accelerator(&'a dyn Driver),
}

/// What [`run`] found.
#[derive(Debug, Default)]
pub struct Outcome {
    /// Each task that has rows which missed, by its index, with those rows in order.
    pub missed: Vec<(usize, Vec<usize>)>,
    /// The time that computing and converting the rows of a source took.
    pub source_time: Duration,
}

/// Runs tasks whose weights are [`PackedWeight`]s, and judges each by `standard` of its index.
pub fn run<'a>(
    cpu: &Cpu,
    runner: Runner,
    tasks: &mut [Task<'a>],
    standard: impl Fn(usize) -> Standard<'a>,
    host: &Host,
) -> Result<Outcome, Fault> {
    let (pacer, mut outcome) = (&mut Pacer::new(host), Outcome::default());
    let mut guards = Vec::with_capacity(tasks.len());
    for (index, task) in tasks.iter().enumerate().filter(|(_, task)| !task.shape.is_exact()) {
        let product = (task.op, packed(task));
        guards.push(Guard::new(cpu, product, task.plan.rounding, standard(index), pacer)?);
    }
    let is_one_conversion = guards.len() == tasks.len()
        && guards.chunk_by(Guard::shares_x).count() == 1
        && cpu.can_share_x(tasks.iter().map(|task| task.shape));
    match runner {
        Runner::Cpu(Some(source)) => {
            outcome.source_time =
                cpu.run_from(&Watched { source, guards: &guards }, tasks, host)?;
        }
        // Each row is then read from memory once, for both the guards and the driver.
        Runner::Cpu(None) if is_one_conversion => {
            cpu.run_from(&Watched { source: &guards[0].x, guards: &guards }, tasks, host)?;
        }
        Runner::Cpu(None) => watch_then_run(cpu, &guards, tasks, host, pacer)?,
        Runner::Accelerator(driver) => watch_then_run(driver, &guards, tasks, host, pacer)?,
    }
    let guarded = tasks.iter().enumerate().filter(|(_, task)| !task.shape.is_exact());
    for (guard, (index, task)) in guards.iter().zip(guarded) {
        let rows = verdict::missed_rows(guard, task, pacer)?;
        outcome.missed.extend((!rows.is_empty()).then_some((index, rows)));
    }
    Ok(outcome)
}

fn watch_then_run(
    driver: &dyn Driver,
    guards: &[Guard],
    tasks: &mut [Task],
    host: &Host,
    pacer: &mut Pacer,
) -> Result<(), Fault> {
    for guards in guards.chunk_by(Guard::shares_x) {
        let watched = Watched { source: &guards[0].x, guards };
        in_jobs(pacer, guards[0].x.layout().rows, watched.row_time(), |rows| {
            // SAFETY: each row belongs to one job.
            unsafe { watched.produce(rows, &mut |_| {}) }
        })?;
    }
    driver.run(tasks, host)
}

/// Shares out some rows, each of which takes about `row_time` nanoseconds.
fn in_jobs(
    pacer: &mut Pacer,
    rows: usize,
    row_time: f32,
    job: impl Fn(Range<usize>) + Sync,
) -> Result<(), Cancelled> {
    let per_job = Pacer::count(pacer.job_time(rows as f32 * row_time) / row_time).min(rows);
    pacer.run(rows.div_ceil(per_job), per_job as f32 * row_time, &|index| {
        job(index * per_job..rows.min((index + 1) * per_job));
    })
}

fn packed<'a>(task: &Task<'a>) -> &'a PackedWeight {
    (task.weight as &dyn Any).downcast_ref().expect("the daemon's weights are packed")
}

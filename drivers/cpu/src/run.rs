//! From tasks to jobs: converting X once, cutting the products, and running them in slices.

use std::any::Any;
use std::ops::Range;
use std::time::{Duration, Instant};

use ork_driver_api::{Fault, Host, Op, Pacer, Routes, Task};
use ork_tensor::WeightType;

use crate::activations::{Activations, Conversion};
use crate::product::{Multiplication, Rows};
use crate::tactic::Form;
use crate::{Cpu, PackedWeight, RowSource};

/// Elements that one job of `get_rows` decodes.
const ROWS_JOB_ELEMENTS: usize = 16 << 10;

impl Cpu {
    /// Returns the time spent on the rows of a source.
    pub(crate) fn run_tasks(
        &self,
        tasks: &mut [Task],
        source: Option<&dyn RowSource>,
        host: &Host,
    ) -> Result<Duration, Fault> {
        let form = |task: &Task| Form::of(&task.shape, self.kernels.has_dot);
        let share = |a: &Task, b: &Task| {
            a.op.x().zip(b.op.x()).is_some_and(|(x, other)| x.is_same(&other)) && form(a) == form(b)
        };
        assert!(source.is_none() || tasks.chunk_by(share).count() == 1);
        let (mut pacer, mut source_time) = (Pacer::new(host), Duration::ZERO);
        for tasks in tasks.chunk_by_mut(share) {
            let Some(x) = tasks[0].op.x() else {
                get_rows(&mut tasks[0], &mut pacer)?;
                continue;
            };
            let (form, rows) = (form(&tasks[0]), x.layout().rows);
            let conversion = Conversion { x, source, form, kernels: &self.kernels };
            let stride = form.stride(x.layout().columns);
            // X is converted in even chunks of rows, each of at least one row.
            let most_rows = (self.scratch.allowance() / stride).max(1);
            let chunk = rows.div_ceil(rows.div_ceil(most_rows).max(1)).max(1);
            self.scratch.with(chunk * stride, |scratch| {
                (0..rows).step_by(chunk).try_for_each(|first| {
                    let chunk = first..(first + chunk).min(rows);
                    let start = source.map(|_| Instant::now());
                    let x = conversion.run(chunk.clone(), &mut pacer, scratch)?;
                    source_time += start.map_or(Duration::ZERO, |start| start.elapsed());
                    run_products(self.products(tasks, &x, chunk)?, &mut pacer)
                })
            })??;
        }
        Ok(source_time)
    }

    /// The products for a chunk of X, each with its time on one thread.
    fn products<'a>(
        &self,
        tasks: &'a mut [Task],
        x: &'a Activations,
        chunk: Range<usize>,
    ) -> Result<Vec<(Multiplication<'a>, f32)>, Fault> {
        let mut products = Vec::with_capacity(tasks.len());
        for task in tasks {
            let spec = task.shape.weight;
            let weight = (task.weight as &dyn Any).downcast_ref::<PackedWeight>();
            let weight = weight.ok_or_else(|| Fault::Device("the weight is not packed".into()))?;
            assert!(
                task.weight.spec() == spec
                    && (x.form != Form::Integers || spec.ty == WeightType::I8)
            );
            let mut routed = Vec::new();
            if let Op::MatmulId { routes: Routes { ids, outputs_per_input }, .. } = task.op {
                let outputs = chunk.start * outputs_per_input..chunk.end * outputs_per_input;
                let routes = Routes { ids: &ids[outputs.clone()], outputs_per_input };
                for (expert, mut rows) in routes.by_expert() {
                    rows.iter_mut().for_each(|row| *row += outputs.start);
                    match expert {
                        Some(expert) => {
                            routed.push((expert, Rows::Routed { rows, outputs_per_input }))
                        }
                        None => rows.into_iter().for_each(|row| task.y.zero_row(row)),
                    }
                }
            }
            let dense = matches!(task.op, Op::Matmul { .. }).then(|| (0, Rows::All(chunk.clone())));
            for (expert, rows) in routed.into_iter().chain(dense) {
                let time = self.costs.product(spec, x.form, rows.len());
                products.push((
                    Multiplication::new(x, (weight, expert), &task.y, rows, &self.kernels),
                    time,
                ));
            }
        }
        Ok(products)
    }
}

/// Cuts all the products into jobs of about equal length, and runs them together.
fn run_products(mut products: Vec<(Multiplication, f32)>, pacer: &mut Pacer) -> Result<(), Fault> {
    let total: f32 = products.iter().map(|(_, time)| time).sum();
    let wanted = pacer.job_time(total);
    let mut jobs = 0;
    for (product, time) in &mut products {
        product.cut(Pacer::count(*time / wanted), jobs);
        jobs = product.jobs().end;
    }
    let run = |job: usize| {
        let (product, _) = &products[products.partition_point(|(p, _)| p.jobs().end <= job)];
        // SAFETY: each job runs once, and no two products have the same row of an output.
        unsafe { product.run(job) };
    };
    Ok(pacer.run(jobs, total / jobs as f32, &run)?)
}

fn get_rows(task: &mut Task, pacer: &mut Pacer) -> Result<(), Fault> {
    let Op::GetRows { rows } = task.op else { unreachable!("the other operations have an input") };
    let (weight, y) = (task.weight, &task.y);
    let spec = weight.spec();
    let per_job = ROWS_JOB_ELEMENTS.div_ceil(spec.k);
    let job_time = (per_job.min(rows.len()) * spec.k) as f32 * crate::cost::DECODE;
    Ok(pacer.run(rows.len().div_ceil(per_job), job_time, &|job| {
        let mut blocks = vec![0; spec.row_bytes()];
        for (i, &row) in rows.iter().enumerate().skip(job * per_job).take(per_job) {
            weight.read_rows(usize::try_from(row).expect("rows are checked"), &mut blocks);
            // SAFETY: each row of Y belongs to one job.
            spec.ty.decode(&blocks, unsafe { y.segment_mut(i, 0..spec.k) });
        }
    })?)
}

//! Computes the rows that missed their precision again, by ever more precise means until they meet it.

use std::ops::Range;
use std::time::Duration;

use ork_cpu::RowSource;
use ork_driver_api::{Driver, Fault, Plan, Residency};
use ork_guard::{Outcome, Redo, Runner};
use ork_protocol::Redone;
use ork_tensor::Backend;

use super::Run;
use super::product_step::Pending;
use super::turns::Unfinished;
use crate::modelled;

/// Ways to compute a row more precisely, in the order in which they are tried.
#[derive(Clone, Copy)]
enum Remedy {
    /// The higher precision on the accelerator that the client named. An unnamed one is not worth
    /// it: a few rows would need another copy of the weight.
    NamedAccelerator,
    /// The higher precision on the CPU.
    Cpu,
    F64,
}

/// Rows that have been computed again.
struct Recomputed {
    backend: Backend,
    tactic: &'static str,
    /// Those of them that missed again.
    missed: Vec<usize>,
}

impl<'r, 'a: 'r> Run<'r, 'a> {
    /// `missed` counts from the start of `part`, which is the rows that one call computed.
    pub(super) fn redo(
        &mut self,
        pending: &mut Pending<'_, 'a>,
        part: Range<usize>,
        source: Option<&dyn RowSource>,
        missed: &[usize],
    ) -> Result<Duration, Unfinished> {
        let (product, mut busy) = (pending.product, Duration::ZERO);
        let op = product.inputs(part.clone(), self.bindings);
        let stored = op.x().expect("only products miss");
        // SAFETY: the call's tasks have been dropped.
        let mut y = unsafe { product.output(part, self.bindings) };
        for rows in missed.chunks(Redo::most_rows(product.shape.weight)) {
            // SAFETY: the call is over, so nothing else uses its source.
            let mut redo = unsafe {
                Redo::gather(product.shape, source.unwrap_or(&stored), op.routes(), rows)
            };
            for remedy in [Remedy::NamedAccelerator, Remedy::Cpu, Remedy::F64] {
                let done = match remedy {
                    _ if redo.shape().m == 0 => break,
                    Remedy::NamedAccelerator => {
                        self.on_named_accelerator(pending, &mut redo, &mut busy)
                    }
                    Remedy::Cpu => self.on_cpu(pending, &mut redo, &mut busy),
                    Remedy::F64 => self.in_f64(pending, &mut redo, &mut busy).map(Some),
                };
                if let Err(Unfinished::Fault(Fault::Runaway(_))) = done {
                    // The device may still write to it.
                    std::mem::forget(redo);
                    return done.map(|_| busy);
                } else if let Some(done) = done? {
                    done.count(redo.shape().m, &mut pending.redone);
                    redo.deliver(&mut y, &done.missed);
                }
            }
        }
        Ok(busy)
    }

    fn on_named_accelerator(
        &mut self,
        Pending { product, route, .. }: &Pending<'_, 'a>,
        redo: &mut Redo,
        busy: &mut Duration,
    ) -> Result<Option<Recomputed>, Unfinished> {
        let (cpu, first) = (&self.service.cpu, &route.candidate);
        if product.backend.is_none_or(|backend| backend == Backend::Cpu) {
            return Ok(None);
        }
        let mut done = None;
        let result = self.on_device(
            (first.processor, first.generation),
            std::iter::empty(),
            |driver, host| {
                let Some(plan) = other_plan(driver, redo, &first.plan) else { return Ok(()) };
                let copy =
                    route.copy.as_ref().filter(|_| plan.copy.is_some()).map(|copy| &copy.data);
                let tasks = &mut [redo.task(plan, &product.weight.master, copy)];
                let runner = Runner::Accelerator(driver);
                let outcome = ork_guard::run(cpu, runner, tasks, |_| product.standard, &host)?;
                done = Some(Recomputed::new(first.processor.backend, plan.tactic, outcome));
                Ok(())
            },
        );
        match result {
            Err(Unfinished::Fault(Fault::Memory(_))) => {}
            result => *busy += result?,
        }
        Ok(done)
    }

    fn on_cpu(
        &mut self,
        Pending { product, route, .. }: &Pending<'_, 'a>,
        redo: &mut Redo,
        busy: &mut Duration,
    ) -> Result<Option<Recomputed>, Unfinished> {
        let (service, first, mut done) = (self.service, &route.candidate, None);
        let plan = match first.processor.backend {
            Backend::Cpu => other_plan(&*service.cpu, redo, &first.plan),
            _ => service.cpu.plan(&redo.shape(), Residency::PerCall).ok(),
        };
        let Some(plan) = plan else { return Ok(None) };
        *busy += self.turns.on(service.processor(Backend::Cpu), |host| {
            let tasks = &mut [redo.task(plan, &product.weight.master, None)];
            host.timeline.inspect(|it| it.stream(modelled::product(&tasks[0].shape)));
            let standard = |_| product.standard;
            let outcome = ork_guard::run(&service.cpu, Runner::Cpu(None), tasks, standard, &host);
            done = Some(Recomputed::new(
                Backend::Cpu,
                plan.tactic,
                outcome.map_err(Unfinished::Fault)?,
            ));
            Ok(())
        })?;
        Ok(done)
    }

    fn in_f64(
        &mut self,
        Pending { product, route, .. }: &Pending<'_, 'a>,
        redo: &mut Redo,
        busy: &mut Duration,
    ) -> Result<Recomputed, Unfinished> {
        let service = self.service;
        *busy += self.turns.on(service.processor(Backend::Cpu), |host| {
            let task = &mut redo.task(route.candidate.plan, &product.weight.master, None);
            let result = ork_guard::multiply_in_f64(&service.cpu, task, &host);
            result.map_err(|cancelled| Unfinished::Fault(cancelled.into()))
        })?;
        Ok(Recomputed::new(Backend::Cpu, "f64", Outcome::default()))
    }
}

/// A plan that rounds otherwise than the driver's `first` did, and needs no new copy of the weight.
fn other_plan(driver: &dyn Driver, redo: &Redo, first: &Plan) -> Option<Plan> {
    let plan = |residency| driver.plan(&redo.shape(), residency).ok();
    let resident = plan(Residency::Resident).filter(|plan| plan.copy == first.copy);
    resident.or_else(|| plan(Residency::PerCall)).filter(|plan| plan.rounding != first.rounding)
}

impl Recomputed {
    fn new(backend: Backend, tactic: &'static str, mut outcome: Outcome) -> Self {
        Self { backend, tactic, missed: outcome.missed.pop().unwrap_or_default().1 }
    }

    /// Adds those of `rows` rows that are now final to a product's report.
    fn count(&self, rows: usize, report: &mut Vec<Redone>) {
        let (backend, rows) = (self.backend, (rows - self.missed.len()) as u64);
        match report.iter_mut().find(|it| it.backend == backend && it.tactic == self.tactic) {
            Some(redone) => redone.rows += rows,
            None if rows > 0 => report.push(Redone { backend, tactic: self.tactic.into(), rows }),
            None => {}
        }
    }
}

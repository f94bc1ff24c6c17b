//! Runs a step of products: routes each, gives each device its share in one turn, and falls back.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ork_cpu::RowSource;
use ork_driver_api::{Driver, Fault, Host, Shape, Task};
use ork_guard::{Outcome, Runner};
use ork_planner::Chain;
use ork_protocol::{ErrorKind, OpReport, Redone, Refusal};
use ork_tensor::Backend;

use super::bindings::Bindings;
use super::calls::{self, Part};
use super::indices::Indices;
use super::product::ProductNode;
use super::rows::Source;
use super::timeline::put_tasks_on_timeline;
use super::turns::{NO_MEMORY, NOT_READY, Unfinished};
use super::{Halt, Run};
use crate::mapping::Mapping;
use crate::processor::{Processor, contain};
use crate::router::{Candidate, Declines, Preference, Route};
use crate::session::Failure;
use crate::session::miss_history::Attempt;
use crate::status;

/// A product that has a route and no result yet.
pub(super) struct Pending<'r, 'a> {
    pub product: ProductNode<'r>,
    pub route: Route<'a>,
    /// The backends that failed it come first.
    declines: Declines<'a>,
    failures: usize,
    pub device_time: Option<Duration>,
    pub redone: Vec<Redone>,
}

/// The time that a group of products took.
#[derive(Default)]
struct Times {
    busy: Duration,
    /// The part of it that went to the rows of a source.
    source: Duration,
}

impl<'r, 'a: 'r> Run<'r, 'a> {
    pub(super) fn route_all<'p>(
        &mut self,
        nodes: &[usize],
        indices: &'p Indices,
    ) -> Result<Vec<Pending<'p, 'a>>, Refusal>
    where
        'r: 'p,
    {
        let route = |&index: &usize| {
            let node = &self.program.graph.nodes[index];
            let id = node.operator.product().expect("it has a weight").weight;
            let (weight, history) = self.handles.weight_with_history(id)?;
            self.route(
                ProductNode::new(index, node, weight, history, indices.of(index)),
                Preference::Cheapest,
                Declines::new(),
            )
        };
        nodes.iter().map(route).collect()
    }

    pub(super) fn products(
        &mut self,
        source: Option<&Chain>,
        mut pending: Vec<Pending<'_, 'a>>,
        indices: &Indices,
    ) -> Result<(), Halt> {
        match source {
            Some(chain) if self.can_take_rows(&pending) => {
                return self.run_from(chain, pending, indices);
            }
            Some(chain) => self.chain(chain, indices)?,
            None => {}
        }
        while let Some(first) = pending.first() {
            let device = first.device();
            let mut group: Vec<Pending> =
                pending.extract_if(.., |other| other.device() == device).collect();
            match self.run_group(&mut group, None) {
                Ok(times) => self.finish(group, times.busy),
                Err(unfinished) => pending.extend(self.route_again(group, unfinished)?),
            }
        }
        Ok(())
    }

    /// `declines` holds the backends that have already failed the product.
    pub(super) fn route<'p>(
        &mut self,
        product: ProductNode<'p>,
        unless_named: Preference,
        mut declines: Declines<'a>,
    ) -> Result<Pending<'p, 'a>, Refusal> {
        let ProductNode { shape, weight, backend, .. } = product;
        // The router waits for a named device to open, and for its copy of the weight.
        if backend.is_some_and(|backend| backend != Backend::Cpu) {
            self.turns.leave_cpu();
        }
        let failures = declines.len();
        let preference = backend.map_or(unless_named, Preference::Named);
        if let Some(route) = self.router.route(&shape, weight, preference, &mut declines) {
            let (device_time, redone) = Default::default();
            return Ok(Pending { product, route, declines, failures, device_time, redone });
        }
        count(&declines, None);
        let reasons: Vec<String> = declines
            .iter()
            .map(|(processor, why)| format!("{}: {why}", processor.backend))
            .collect();
        let kind = match &declines[..failures] {
            [] => ErrorKind::Declined,
            [.., (_, last)] if last.clause == NO_MEMORY => ErrorKind::Limit,
            _ => ErrorKind::Fault,
        };
        Err(kind.because(format!("cannot run {} on {}", shape.op, reasons.join("; "))))
    }

    /// A backend that failed the products is not tried again.
    pub(super) fn route_again<'p>(
        &mut self,
        group: Vec<Pending<'p, 'a>>,
        unfinished: Unfinished,
    ) -> Result<Vec<Pending<'p, 'a>>, Halt> {
        // A driver that was stuck may come back long after its session was hung up on.
        if self.peer.has_left() {
            return Err(Halt::Failed(Failure::Hangup));
        }
        let processor = group[0].route.candidate.processor;
        let why = unfinished.into_decline()?;
        // A device that is only getting ready has failed nobody.
        let has_failed = why.as_ref().is_none_or(|why| why.clause != NOT_READY);
        let reroute = |Pending { product, mut declines, failures, .. }: Pending<'p, 'a>| {
            declines.truncate(failures);
            declines.extend(why.clone().map(|why| (processor, why)));
            let pending = self.route(product, Preference::Cheapest, declines)?;
            processor.counters.lock().fallbacks +=
                u64::from(has_failed && pending.device().0 != processor.backend);
            Ok(pending)
        };
        group.into_iter().map(reroute).collect()
    }

    /// A source's rows can go straight to products on the CPU, which converts X once, if all the
    /// products of each call start at the same row.
    fn can_take_rows(&self, group: &[Pending]) -> bool {
        let is_one_matrix = matches!(group, [only] if only.product.rows.is_plain());
        group.iter().all(|pending| pending.device().0 == Backend::Cpu)
            && (is_one_matrix || calls::fit_in_one(group.iter().map(|it| it.product.rows)))
            && self.service.cpu.can_share_x(group.iter().map(|pending| pending.product.shape))
    }

    fn run_from(
        &mut self,
        chain: &Chain,
        mut group: Vec<Pending<'_, 'a>>,
        indices: &Indices,
    ) -> Result<(), Halt> {
        let runner = self.runner(chain, indices);
        let x = group[0].product.x.expect("a source computes an X");
        let source = Source { runner: &runner, x, first_row: 0 };
        let times = self.run_group(&mut group, Some(source)).map_err(Unfinished::into_halt)?;
        self.count_chain(chain, times.source.min(times.busy), true);
        self.put_chain_on_timeline(chain, 1.0, |view| self.bindings.slot(view, true).is_none());
        self.finish(group, times.busy.saturating_sub(times.source));
        Ok(())
    }

    /// Runs products that share a device: in one call, unless they have very many rows or planes.
    /// After each call, the rows that missed their precision are redone.
    fn run_group(
        &mut self,
        group: &mut [Pending<'_, 'a>],
        source: Option<Source>,
    ) -> Result<Times, Unfinished> {
        let (candidate, mut times) = (Rc::clone(&group[0].route.candidate), Times::default());
        let Self { service, bindings, .. } = *self;
        let may_wait = group.iter().any(|pending| pending.product.backend.is_some());
        let sizes = Vec::from_iter(group.iter().map(|pending| pending.product.rows));
        for (call, parts) in calls::cut(sizes.into_iter()).enumerate() {
            let source = source.map(|all| Source { first_row: parts[0].rows.start, ..all });
            let source = source.as_ref().map(|source| source as &dyn RowSource);
            // SAFETY: the group is part of one step, its parts have no row in common, and the tasks
            // are dropped before any other view is made.
            let task =
                |Part { op, rows }: &Part| unsafe { group[*op].task(rows.clone(), bindings) };
            let (mut tasks, mut outcome) =
                (Vec::from_iter(parts.iter().map(task)), Outcome::default());
            let outputs =
                parts.iter().filter_map(|part| bindings.mapping(group[part.op].product.y));
            times.busy += self.on_device(
                (candidate.processor, candidate.generation),
                outputs,
                |driver, mut host| {
                    host.may_wait = may_wait;
                    if call > 0 {
                        host.checkpoint()?;
                    }
                    let runner = match candidate.processor.backend {
                        Backend::Cpu => Runner::Cpu(source),
                        _ => Runner::Accelerator(driver),
                    };
                    let standard = |index: usize| group[parts[index].op].product.standard;
                    host.timeline.inspect(|timeline| {
                        put_tasks_on_timeline(timeline, candidate.processor.backend, &tasks)
                    });
                    outcome = ork_guard::run(&service.cpu, runner, &mut tasks, standard, &host)?;
                    Ok(())
                },
            )?;
            times.source += outcome.source_time;
            let on_device =
                parts.iter().zip(tasks).filter_map(|(it, task)| Some((it.op, task.device_time?)));
            for (op, time) in Vec::from_iter(on_device) {
                *group[op].device_time.get_or_insert_default() += time;
            }
            for (index, missed) in outcome.missed {
                let Part { op, rows } = parts[index].clone();
                times.busy += self.redo(&mut group[op], rows, source, &missed)?;
            }
        }
        Ok(times)
    }

    /// Calls the driver of one generation of a processor's device, in a turn on it. `outputs` is the client's
    /// memory that the device writes to.
    pub(super) fn on_device(
        &mut self,
        (processor, generation): (&'a Processor, u64),
        outputs: impl Iterator<Item = Arc<Mapping>>,
        work: impl FnOnce(&dyn Driver, Host) -> Result<(), Fault>,
    ) -> Result<Duration, Unfinished> {
        let Self { service, peer, .. } = *self;
        let has_lost_arena = &mut *self.has_lost_arena;
        self.turns.on(processor, |host| {
            let device = processor.device().ok().filter(|device| device.generation == generation);
            let device = device.ok_or(Unfinished::DeviceLeft)?;
            let is_accelerator = processor.backend != Backend::Cpu;
            if is_accelerator {
                peer.lend_outputs(outputs);
            }
            let result = contain(|| work(&*device.driver, host));
            match result {
                Err(Fault::Runaway(_)) => {
                    *has_lost_arena = true;
                    peer.retire_outputs_and_hang_up(&service.retired_memory);
                }
                _ if is_accelerator => peer.take_back_outputs(),
                _ => {}
            }
            result.map_err(Unfinished::Fault)
        })
    }

    /// Counts and reports products that ran together. They share the time by their estimated costs.
    pub(super) fn finish(&mut self, group: Vec<Pending>, busy: Duration) {
        let estimate =
            |pending: &Pending| pending.route.candidate.plan.cost.as_secs_f64().max(1e-9);
        let total: f64 = group.iter().map(estimate).sum();
        self.peer.count_products(group.len());
        for pending in group {
            let time = busy.mul_f64(estimate(&pending) / total);
            let Pending { product, route, mut declines, device_time, redone, .. } = pending;
            let Candidate { processor, plan, simulated, .. } = *route.candidate;
            let (cost, rows) = (self.program.costs[product.node], product.rows.rows as u64);
            let redone_rows = redone.iter().map(|redone| redone.rows).sum();
            if let Some((backend, why)) =
                product.is_raised.then(|| product.history.get().decline()).flatten()
            {
                declines.retain(|(processor, _)| processor.backend != backend);
                declines.push((self.service.processor(backend), Arc::new(why)));
            }
            if !product.shape.is_exact() {
                let (backend, precision) = (processor.backend, product.shape.precision);
                product.history.update(|history| {
                    history.after(Attempt { backend, precision, rows, missed: redone_rows })
                });
            }
            let times = [time, device_time.unwrap_or(time)];
            processor.counters.lock().ran(plan.tactic, rows, cost.work, times).redone_rows +=
                redone_rows;
            count(&declines, Some(processor.backend));
            self.profile.count(cost.profile_row, time.as_secs_f64());
            if let Some(reports) = &mut self.reports {
                reports.by_node[product.node] = Some(OpReport {
                    backend: processor.backend,
                    tactic: plan.tactic.into(),
                    device_seconds: device_time.map(|time| time.as_secs_f64()),
                    simulated,
                    declined: if reports.declines {
                        status::declined(&declines, Some(processor.backend))
                    } else {
                        Vec::new()
                    },
                    redone,
                });
            } else {
                let work = self.work_of(processor.backend, simulated);
                work.products += 1;
                work.redone_rows += redone_rows;
                work.arithmetic += cost.work as u64;
                *work.tactics.entry(plan.tactic.into()).or_default() += 1;
            }
        }
    }
}

impl Pending<'_, '_> {
    pub fn device(&self) -> (Backend, u64) {
        (self.route.candidate.processor.backend, self.route.candidate.generation)
    }

    /// # Safety
    /// As [`ProductNode::output`].
    unsafe fn task<'t>(&'t self, rows: Range<usize>, bindings: &Bindings<'t>) -> Task<'t> {
        let Self { product, route, .. } = self;
        let shape = Shape { m: rows.len(), ..product.shape };
        let (op, copy) =
            (product.inputs(rows.clone(), bindings), route.copy.as_ref().map(|copy| &copy.data));
        // SAFETY: passed on to the caller.
        let y = unsafe { product.output(rows, bindings) };
        Task::new((shape, route.candidate.plan), op, &product.weight.master, copy, y)
    }
}

fn count(declines: &Declines, ran_on: Option<Backend>) {
    for (processor, why) in declines {
        match ran_on == Some(processor.backend) {
            true => processor.counters.lock().passed_over(why),
            false => processor.counters.lock().declined(why),
        }
    }
}

//! Runs a step of products: routes each, gives each device its share in one turn, and falls back.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ork_driver_api::{Decline, Driver, Fault, Host, Shape, Task};
use ork_planner::Chain;
use ork_protocol::{ErrorKind, OpReport, Refusal};
use ork_tensor::Backend;

use super::bindings::Bindings;
use super::calls::{self, Part};
use super::indices::Indices;
use super::product::Product;
use super::rows::{ChainRunner, Source};
use super::turns::Setback;
use super::{Halt, Run};
use crate::backend::contain;
use crate::router::{Candidate, Declines, Route};
use crate::status;

const NO_MEMORY: &str = "no-memory";
const NOT_READY: &str = "not-ready";

/// A product that has a route and no result yet.
struct Pending<'r, 'a> {
    product: Product<'r>,
    route: Route<'a>,
    /// The backends that failed it come first.
    declines: Declines<'a>,
    failures: usize,
    device_time: Option<Duration>,
}

impl<'r, 'a: 'r> Run<'r, 'a> {
    pub(super) fn products(
        &mut self,
        source: Option<&Chain>,
        nodes: &[usize],
        indices: &Indices,
    ) -> Result<(), Halt> {
        let mut pending = Vec::with_capacity(nodes.len());
        for &index in nodes {
            let node = &self.program.graph.nodes[index];
            let weight =
                self.handles.weight(node.operator.product().expect("it has a weight").weight)?;
            pending.push(
                self.route(Product::new(index, node, weight, indices.of(index)), Declines::new())?,
            );
        }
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
            match self.run_group(&mut group) {
                Ok(busy) => self.finish(group, busy),
                Err(setback) => pending.extend(self.route_again(group, setback)?),
            }
        }
        Ok(())
    }

    /// `declines` holds the backends that have already failed the product.
    fn route<'p>(
        &mut self,
        product: Product<'p>,
        mut declines: Declines<'a>,
    ) -> Result<Pending<'p, 'a>, Refusal> {
        let Product { shape, weight, backend, .. } = product;
        // The router waits for a named device to open, and for its copy of the weight.
        if backend.is_some_and(|backend| backend != Backend::Cpu) {
            self.turns.leave_cpu();
        }
        let failures = declines.len();
        if let Some(route) = self.router.route(&shape, weight, backend, &mut declines) {
            return Ok(Pending { product, route, declines, failures, device_time: None });
        }
        count(&declines);
        let reasons: Vec<String> =
            declines.iter().map(|(lane, why)| format!("{}: {why}", lane.backend)).collect();
        let kind = match &declines[..failures] {
            [] => ErrorKind::Declined,
            [.., (_, last)] if last.clause == NO_MEMORY => ErrorKind::Limit,
            _ => ErrorKind::Fault,
        };
        Err(kind.because(format!("cannot run {} on {}", shape.op, reasons.join("; "))))
    }

    /// A backend that failed the products is not tried again.
    fn route_again<'p>(
        &mut self,
        group: Vec<Pending<'p, 'a>>,
        setback: Setback,
    ) -> Result<Vec<Pending<'p, 'a>>, Halt> {
        let lane = group[0].route.candidate.lane;
        let failure = match setback {
            Setback::DeviceLeft => None,
            Setback::Fault(fault @ Fault::Memory(_)) => Some((NO_MEMORY, fault)),
            Setback::Fault(fault @ Fault::NotReady(_)) => Some((NOT_READY, fault)),
            Setback::Fault(fault @ Fault::Device(_)) => Some(("fault", fault)),
            Setback::Stopped | Setback::Fault(Fault::Cancelled | Fault::Runaway(_)) => {
                return Err(setback.into_halt());
            }
        };
        let why = failure.map(|(clause, fault)| Arc::new(Decline::new(clause, fault.to_string())));
        // A device that is only getting ready has failed nobody.
        let has_failed = why.as_ref().is_none_or(|why| why.clause != NOT_READY);
        let reroute = |Pending { product, mut declines, failures, .. }: Pending<'p, 'a>| {
            declines.truncate(failures);
            declines.extend(why.clone().map(|why| (lane, why)));
            let pending = self.route(product, declines)?;
            lane.counters.lock().fallbacks +=
                u64::from(has_failed && pending.device().0 != lane.backend);
            Ok(pending)
        };
        group.into_iter().map(reroute).collect()
    }

    /// A source may update memory in place, so it must run exactly once. Its rows can go straight
    /// to the products only if those are one call to the CPU, which converts X once.
    fn can_take_rows(&self, group: &[Pending]) -> bool {
        group.iter().all(|pending| pending.device().0 == Backend::Cpu)
            && calls::fit_in_one(group.iter().map(|pending| pending.product.rows))
            && self.service.cpu.can_share_x(group.iter().map(|pending| pending.product.shape))
    }

    fn run_from(
        &mut self,
        chain: &Chain,
        group: Vec<Pending>,
        indices: &Indices,
    ) -> Result<(), Halt> {
        let (service, bindings) = (self.service, self.bindings);
        let runner = ChainRunner::new(chain, self.program, bindings, indices, service.operators);
        let source = Source(runner, group[0].product.x.expect("a source computes an X"));
        let mut source_time = Duration::ZERO;
        let busy = self.turns.on_cpu(|host| {
            // SAFETY: these are the step's only tasks.
            let tasks =
                group.iter().map(|it| unsafe { it.task(0..it.product.rows.rows, bindings) });
            source_time = service.cpu.run_from(&source, &mut Vec::from_iter(tasks), &host)?;
            Ok(())
        })?;
        self.count_chain(chain, source_time.min(busy), true);
        self.finish(group, busy.saturating_sub(source_time));
        Ok(())
    }

    /// Runs products that share a device, in one turn.
    fn run_group(&mut self, group: &mut [Pending<'_, 'a>]) -> Result<Duration, Setback> {
        let Candidate { lane, opening, .. } = *group[0].route.candidate;
        let Self { service, peer, bindings, .. } = *self;
        let has_lost_arena = &mut *self.has_lost_arena;
        self.turns.on(lane, |mut host| {
            let device = lane.device().ok().filter(|device| device.opening == opening);
            let device = device.ok_or(Setback::DeviceLeft)?;
            host.may_wait = group.iter().any(|pending| pending.product.backend.is_some());
            let is_accelerator = lane.backend != Backend::Cpu;
            if is_accelerator {
                peer.lend_outputs(group.iter().filter_map(|it| bindings.mapping(it.product.y)));
            }
            let result = contain(|| call_driver(&*device.driver, group, bindings, &host));
            match result {
                Err(Fault::Runaway(_)) => {
                    *has_lost_arena = true;
                    peer.retire_outputs_and_hang_up(service);
                }
                _ if is_accelerator => peer.take_back_outputs(),
                _ => {}
            }
            result.map_err(Setback::Fault)
        })
    }

    /// Counts and reports products that ran together. They share the time by their estimated costs.
    fn finish(&mut self, group: Vec<Pending>, busy: Duration) {
        let estimate =
            |pending: &Pending| pending.route.candidate.plan.cost.as_secs_f64().max(1e-9);
        let total: f64 = group.iter().map(estimate).sum();
        self.peer.count_products(group.len());
        for pending in &group {
            let Pending { product, route, declines, device_time, .. } = pending;
            let Candidate { lane, plan, simulated, .. } = *route.candidate;
            let (cost, time) =
                (self.program.costs[product.node], busy.mul_f64(estimate(pending) / total));
            lane.counters.lock().ran(plan.tactic, cost.work, time, *device_time);
            count(declines);
            self.profile.count(cost.profile_row, time.as_secs_f64());
            if let Some(reports) = &mut self.reports {
                reports.by_node[product.node] = Some(OpReport {
                    backend: lane.backend,
                    tactic: plan.tactic.into(),
                    device_seconds: device_time.map(|time| time.as_secs_f64()),
                    simulated,
                    declined: if reports.declines {
                        status::declined(declines)
                    } else {
                        Vec::new()
                    },
                });
            } else {
                let work = self.work_of(lane.backend, simulated);
                work.products += 1;
                work.arithmetic += cost.work as u64;
                *work.tactics.entry(plan.tactic.into()).or_default() += 1;
            }
        }
    }
}

/// Gives the products to their driver: in one call, unless they have very many ids or planes.
fn call_driver(
    driver: &dyn Driver,
    group: &mut [Pending],
    bindings: &Bindings,
    host: &Host,
) -> Result<(), Fault> {
    let mut device_times = Vec::new();
    for (index, parts) in calls::cut(group.iter().map(|pending| pending.product.rows)).enumerate() {
        if index > 0 {
            host.checkpoint()?;
        }
        // SAFETY: the group is part of one step, its parts have no row in common, and the tasks
        // are dropped before any others are made.
        let task = |Part { op, rows }: &Part| unsafe { group[*op].task(rows.clone(), bindings) };
        let mut tasks: Vec<Task> = parts.iter().map(task).collect();
        driver.run(&mut tasks, host)?;
        let times = parts.iter().zip(&tasks);
        device_times.extend(times.filter_map(|(part, task)| Some((part.op, task.device_time?))));
    }
    for (op, time) in device_times {
        *group[op].device_time.get_or_insert_default() += time;
    }
    Ok(())
}

impl Pending<'_, '_> {
    fn device(&self) -> (Backend, u64) {
        (self.route.candidate.lane.backend, self.route.candidate.opening)
    }

    /// # Safety
    /// As [`Product::output`].
    unsafe fn task<'t>(&'t self, rows: Range<usize>, bindings: &Bindings<'t>) -> Task<'t> {
        Task {
            shape: Shape { m: rows.len(), ..self.product.shape },
            plan: self.route.candidate.plan,
            op: self.product.inputs(rows.clone(), bindings),
            weight: &self.product.weight.master,
            copy: self.route.copy.as_ref().map(|copy| &copy.data),
            // SAFETY: passed on to the caller.
            y: unsafe { self.product.output(rows, bindings) },
            device_time: None,
        }
    }
}

fn count(declines: &Declines) {
    declines.iter().for_each(|(lane, why)| lane.counters.lock().declined(why));
}

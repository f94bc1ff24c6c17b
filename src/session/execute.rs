//! Runs a checked batch: routes each operation, takes turns on the devices, and falls back.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ork_driver_api::{Cancelled, Decline, Driver, Fault, Host, Shape, Task};
use ork_protocol::{ErrorKind, OpReport, Priority, Refusal};
use ork_tensor::Backend;

use super::Peer;
use super::calls::{self, Part};
use super::validate::CheckedOp;
use crate::backend::{Lane, contain};
use crate::quota::Limit;
use crate::router::{Candidate, Declines, Route, Router};
use crate::scheduler::Share;
use crate::service::Service;
use crate::status;

/// How long a batch of operations that are too short for checkpoints runs on for a client that has left.
const UNWATCHED: Duration = Duration::from_millis(2);

const NO_MEMORY: &str = "no-memory";
const NOT_READY: &str = "not-ready";

/// Why a request has no result.
pub enum Failure {
    Refused(Refusal),
    /// The session must end without a reply.
    Hangup,
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

pub struct Executor<'a> {
    service: &'a Service,
    peer: &'a Peer,
    share: Arc<Share>,
    router: Router<'a>,
    /// Time on devices since the batch began, or the client was last seen to be there.
    unwatched: Duration,
}

/// Why a group of operations was not finished.
enum Setback {
    /// The device went out of service after they were routed, through no fault of theirs.
    DeviceLeft,
    Fault(Fault),
}

/// An operation that has a route and no result yet.
struct Pending<'a, 'b> {
    op: &'b CheckedOp<'b>,
    report: &'b mut OpReport,
    route: Route<'a>,
    /// The backends that failed it come first.
    declines: Declines<'a>,
    failures: usize,
}

impl<'a> Executor<'a> {
    pub fn new(service: &'a Service, peer: &'a Peer, priority: Priority) -> Self {
        Self {
            service,
            peer,
            share: Share::new(peer.id, Arc::clone(&peer.user.share), priority),
            router: Router::new(service, peer.id),
            unwatched: Duration::ZERO,
        }
    }

    pub fn run(
        &mut self,
        ops: &[CheckedOp],
        report_declines: bool,
    ) -> Result<Vec<OpReport>, Failure> {
        let work = ops.iter().map(CheckedOp::multiply_adds).fold(0, usize::saturating_add);
        let limit =
            Limit::Count("limits.per_user.queued_work", self.service.limits().per_user.queued_work);
        let _queued = self.peer.user.queued_work.charge(work, limit)?;

        self.unwatched = Duration::ZERO;
        let mut reports: Vec<OpReport> = ops.iter().map(empty_report).collect();
        let mut unreported = reports.iter_mut();
        for stage in ops.chunk_by(|_, next| !next.starts_stage) {
            let mut pending = Vec::with_capacity(stage.len());
            for (op, report) in stage.iter().zip(&mut unreported).filter(|(op, _)| op.shape.m > 0) {
                pending.push(self.route(op, report, Declines::new())?);
            }
            while let Some(first) = pending.first() {
                let device = first.device();
                let group = pending.extract_if(.., |other| other.device() == device);
                let mut group: Vec<Pending> = group.collect();
                match self.run_group(&mut group) {
                    Ok(()) => group.into_iter().for_each(|done| done.finish(report_declines)),
                    Err(setback) => pending.extend(self.route_again(group, setback)?),
                }
            }
        }
        Ok(reports)
    }

    /// `declines` holds the backends that have already failed the operation.
    fn route<'b>(
        &mut self,
        op: &'b CheckedOp<'b>,
        report: &'b mut OpReport,
        mut declines: Declines<'a>,
    ) -> Result<Pending<'a, 'b>, Refusal> {
        let failures = declines.len();
        if let Some(route) = self.router.route(&op.shape, op.weight, op.backend, &mut declines) {
            return Ok(Pending { op, report, route, declines, failures });
        }
        count(&declines);
        let reasons: Vec<String> =
            declines.iter().map(|(lane, why)| format!("{}: {why}", lane.backend)).collect();
        let kind = match &declines[..failures] {
            [] => ErrorKind::Declined,
            [.., (_, last)] if last.clause == NO_MEMORY => ErrorKind::Limit,
            _ => ErrorKind::Fault,
        };
        Err(kind.because(format!("cannot run {} on {}", op.shape.op, reasons.join("; "))))
    }

    /// A backend that failed the operations is not tried again.
    fn route_again<'b>(
        &mut self,
        group: Vec<Pending<'a, 'b>>,
        setback: Setback,
    ) -> Result<Vec<Pending<'a, 'b>>, Failure> {
        let lane = group[0].route.candidate.lane;
        let failure = match setback {
            Setback::DeviceLeft => None,
            Setback::Fault(Fault::Cancelled | Fault::Runaway(_)) => return Err(Failure::Hangup),
            Setback::Fault(fault @ Fault::Memory(_)) => Some((NO_MEMORY, fault)),
            Setback::Fault(fault @ Fault::NotReady(_)) => Some((NOT_READY, fault)),
            Setback::Fault(fault @ Fault::Device(_)) => Some(("fault", fault)),
        };
        let why = failure.map(|(clause, fault)| Arc::new(Decline::new(clause, fault.to_string())));
        // A device that is only getting ready has failed nobody.
        let has_failed = why.as_ref().is_none_or(|why| why.clause != NOT_READY);
        let reroute = |Pending { op, report, mut declines, failures, .. }: Pending<'a, 'b>| {
            declines.truncate(failures);
            declines.extend(why.clone().map(|why| (lane, why)));
            let pending = self.route(op, report, declines)?;
            lane.counters.lock().fallbacks +=
                u64::from(has_failed && pending.device().0 != lane.backend);
            Ok(pending)
        };
        group.into_iter().map(reroute).collect()
    }

    /// Runs independent operations that share a device, in one turn.
    fn run_group(&mut self, group: &mut [Pending]) -> Result<(), Setback> {
        let Candidate { lane, opening, .. } = *group[0].route.candidate;
        let _in_use = lane.start_using().map_err(|_| Setback::DeviceLeft)?;
        let (turn, waited) = lane.turnstile.enter(&self.share);
        if waited || self.unwatched > UNWATCHED {
            self.unwatched = Duration::ZERO;
            if self.peer.has_left() {
                return Err(Setback::Fault(Fault::Cancelled));
            }
        }
        let device = lane.device().ok().filter(|device| device.opening == opening);
        let device = device.ok_or(Setback::DeviceLeft)?;
        let paused = Cell::new(Duration::ZERO);
        // Whoever overtakes at a checkpoint may leave the device broken.
        let checkpoint = || {
            paused.set(paused.get() + turn.checkpoint());
            if self.peer.has_left() || lane.is_quarantined() { Err(Cancelled) } else { Ok(()) }
        };

        let mut host = Host::new(self.service.cpu.workers(), &checkpoint);
        host.may_wait = group.iter().any(|pending| pending.op.backend.is_some());

        let is_accelerator = lane.backend != Backend::Cpu;
        if is_accelerator {
            self.peer.lend_outputs(group.iter().map(|pending| pending.op.output_mapping()));
        }
        let start = Instant::now();
        let result = contain(|| call_driver(&*device.driver, group, &host));
        let busy = start.elapsed().saturating_sub(paused.get());
        match result {
            Err(Fault::Runaway(_)) => self.peer.retire_outputs_and_hang_up(self.service),
            _ if is_accelerator => self.peer.take_back_outputs(),
            _ => {}
        }
        // Reported within the turn, so that nobody else's work starts on a failed device.
        result.inspect_err(|fault| lane.report(fault)).map_err(|fault| match fault {
            Fault::Cancelled if lane.is_quarantined() => Setback::DeviceLeft,
            fault => Setback::Fault(fault),
        })?;
        drop(turn);

        self.unwatched += busy;
        self.peer.count(group.len(), busy);
        profile(lane, group, busy);
        Ok(())
    }
}

/// Gives the operations to their driver: in one call, unless they have very many ids.
fn call_driver(driver: &dyn Driver, group: &mut [Pending], host: &Host) -> Result<(), Fault> {
    let mut device_times = Vec::new();
    for (index, parts) in calls::cut(group.iter().map(|pending| pending.op.rows())).enumerate() {
        if index > 0 {
            host.checkpoint()?;
        }
        // SAFETY: the group is part of one stage, its parts have no row in common, and the tasks
        // are dropped before any others are made.
        let task = |Part { op, rows }: &Part| unsafe { group[*op].task(rows.clone()) };
        let mut tasks: Vec<Task> = parts.iter().map(task).collect();
        driver.run(&mut tasks, host)?;
        let times = parts.iter().zip(&tasks);
        device_times.extend(times.filter_map(|(part, task)| Some((part.op, task.device_time?))));
    }
    for (op, time) in device_times {
        *group[op].report.device_seconds.get_or_insert(0.0) += time.as_secs_f64();
    }
    Ok(())
}

impl Pending<'_, '_> {
    fn device(&self) -> (Backend, u64) {
        (self.route.candidate.lane.backend, self.route.candidate.opening)
    }

    /// # Safety
    /// As [`CheckedOp::output`].
    unsafe fn task(&self, rows: Range<usize>) -> Task<'_> {
        Task {
            shape: Shape { m: rows.len(), ..self.op.shape },
            plan: self.route.candidate.plan,
            op: self.op.inputs(rows.clone()),
            weight: &self.op.weight.master,
            copy: self.route.copy.as_ref().map(|copy| &copy.data),
            // SAFETY: passed on to the caller.
            y: unsafe { self.op.output(rows) },
            device_time: None,
        }
    }

    fn finish(self, report_declines: bool) {
        let Self { report, route: Route { candidate, .. }, declines, .. } = self;
        count(&declines);
        report.backend = candidate.lane.backend;
        report.tactic = candidate.plan.tactic.into();
        report.simulated = candidate.simulated;
        if report_declines {
            report.declined = status::declined(&declines);
        }
    }
}

/// Adds operations that ran together to their backend's profile.
fn profile(lane: &Lane, group: &[Pending], busy: Duration) {
    let estimate = |pending: &Pending| pending.route.candidate.plan.cost.as_secs_f64().max(1e-9);
    let total: f64 = group.iter().map(estimate).sum();
    let mut counters = lane.counters.lock();
    for pending in group {
        counters.ran(
            pending.route.candidate.plan.tactic,
            pending.op.multiply_adds(),
            busy.mul_f64(estimate(pending) / total),
            pending.report.device_seconds.map(Duration::from_secs_f64),
        );
    }
}

fn count(declines: &Declines) {
    declines.iter().for_each(|(lane, why)| lane.counters.lock().declined(why));
}

fn empty_report(op: &CheckedOp) -> OpReport {
    let backend = op.backend.unwrap_or(Backend::Cpu);
    OpReport {
        backend,
        tactic: "empty".into(),
        device_seconds: None,
        simulated: false,
        declined: Vec::new(),
    }
}

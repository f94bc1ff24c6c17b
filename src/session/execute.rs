//! Runs a checked batch: routes each operation, takes turns on the devices, and falls back.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ork_driver_api::{Cancelled, Decline, Fault, Host, Task};
use ork_protocol::{ErrorKind, OpReport, Priority, Refusal};
use ork_tensor::Backend;

use super::Peer;
use super::validate::CheckedOp;
use crate::backend::{Lane, contain};
use crate::quota::Limit;
use crate::router::{Candidate, Declines, Route, Router};
use crate::scheduler::Share;
use crate::service::Service;
use crate::status;

/// How long a batch of operations that are too short for checkpoints runs on for a client that has left.
const UNWATCHED: Duration = Duration::from_millis(2);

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
            share: Share::new(Arc::clone(&peer.user.share), priority),
            router: Router::new(service),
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
        let kind = if failures > 0 { ErrorKind::Fault } else { ErrorKind::Declined };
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
            Setback::Fault(fault @ Fault::Memory(_)) => Some(("no-memory", fault)),
            Setback::Fault(fault @ Fault::Device(_)) => Some(("fault", fault)),
        };
        let why = failure.map(|(clause, fault)| Arc::new(Decline::new(clause, fault.to_string())));
        let reroute = |Pending { op, report, mut declines, failures, .. }: Pending<'a, 'b>| {
            declines.truncate(failures);
            declines.extend(why.clone().map(|why| (lane, why)));
            let pending = self.route(op, report, declines)?;
            lane.counters.lock().fallbacks += u64::from(pending.device().0 != lane.backend);
            Ok(pending)
        };
        group.into_iter().map(reroute).collect()
    }

    /// Runs independent operations that share a device, in one turn and one call to its driver.
    fn run_group(&mut self, group: &mut [Pending]) -> Result<(), Setback> {
        let Candidate { lane, opening, .. } = *group[0].route.candidate;
        let _in_use = lane.in_use.read();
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

        let mut tasks: Vec<Task> = group.iter().map(Pending::task).collect();
        let start = Instant::now();
        let result = contain(|| {
            device.driver.run(&mut tasks, &Host::new(self.service.cpu.workers(), &checkpoint))
        });
        let busy = start.elapsed().saturating_sub(paused.get());
        // Reported within the turn, so that nobody else's work starts on a failed device.
        result.inspect_err(|fault| lane.report(fault)).map_err(|fault| match fault {
            Fault::Cancelled if lane.is_quarantined() => Setback::DeviceLeft,
            fault => Setback::Fault(fault),
        })?;
        drop(turn);

        self.unwatched += busy;
        self.peer.count(group.len(), busy);
        let device_times = profile(lane, group, &tasks, busy);
        for (pending, time) in group.iter_mut().zip(device_times) {
            pending.report.device_seconds = time.as_ref().map(Duration::as_secs_f64);
        }
        Ok(())
    }
}

impl Pending<'_, '_> {
    fn device(&self) -> (Backend, u64) {
        (self.route.candidate.lane.backend, self.route.candidate.opening)
    }

    fn task(&self) -> Task<'_> {
        Task {
            shape: self.op.shape,
            plan: self.route.candidate.plan,
            op: self.op.inputs(),
            weight: &self.op.weight.master,
            copy: self.route.copy.as_ref().map(|copy| &copy.data),
            // SAFETY: a group is part of one stage, and its tasks are dropped before the next runs.
            y: unsafe { self.op.output() },
            device_time: None,
        }
    }

    fn finish(self, report_declines: bool) {
        let Self { op, report, route: Route { candidate, .. }, declines, .. } = self;
        op.publish_output();
        count(&declines);
        report.backend = candidate.lane.backend;
        report.tactic = candidate.plan.tactic.into();
        report.simulated = candidate.simulated;
        if report_declines {
            report.declined = status::declined(&declines);
        }
    }
}

/// Adds tasks that ran together to their backend's profile, and returns their device times.
fn profile(
    lane: &Lane,
    group: &[Pending],
    tasks: &[Task],
    busy: Duration,
) -> Vec<Option<Duration>> {
    let estimate = |task: &Task| task.plan.cost.as_secs_f64().max(1e-9);
    let total: f64 = tasks.iter().map(estimate).sum();
    let mut counters = lane.counters.lock();
    for (task, pending) in tasks.iter().zip(group) {
        counters.ran(
            task.plan.tactic,
            pending.op.multiply_adds(),
            busy.mul_f64(estimate(task) / total),
            task.device_time,
        );
    }
    tasks.iter().map(|task| task.device_time).collect()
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

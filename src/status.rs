//! Answers to `status`, `explain` and `self_test`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use ork_driver_api::{Decline, Description, Shape, StepOutcome};
use ork_protocol::{
    BackendState, BackendStatus, Candidate, Declined, Explanation, MemoryStatus, SelfTestReport,
    SelfTestStep, Status, TestOutcome,
};
use ork_tensor::Backend;

use crate::peer::Peer;
use crate::processor::{DeviceRequest, Health, Processor, State};
use crate::router::Ranking;
use crate::service::Service;

pub fn status(service: &Service, viewer: &Peer) -> Status {
    let counts = service.store.counts();
    let mut backends = Vec::from_iter(service.processors.iter().map(backend_status));
    let arithmetic: f64 = backends.iter().map(|backend| backend.arithmetic).sum();
    for backend in &mut backends {
        backend.arithmetic_share = backend.arithmetic / arithmetic.max(1.0);
    }
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        board: service.board.name.clone(),
        uptime_seconds: service.started.elapsed().as_secs_f64(),
        threads: service.cpu.workers().threads(),
        backends,
        clients: service.peers.lock().values().map(|peer| peer.status(viewer)).collect(),
        memory: MemoryStatus {
            budget_bytes: service.store.budget(),
            used_bytes: service.store.used(),
            weights: counts.weights,
            weight_bytes: counts.bytes,
            idle_bytes: counts.idle_bytes,
            region_bytes: service.region_bytes.used(),
            id_bytes: service.id_bytes.used(),
        },
        refusals: service.refusals.load(Relaxed),
        operators: service.profile.lock().report(),
        warnings: service.warnings.lock().clone(),
    }
}

pub fn explain(service: &Service, shape: &Shape) -> Explanation {
    let ranking = Ranking::of(shape, service);
    let candidates = ranking.candidates.iter().map(|candidate| Candidate {
        backend: candidate.processor.backend,
        tactic: candidate.plan.tactic.into(),
        seconds: candidate.plan.cost.as_secs_f64(),
        seconds_in_graph: (candidate.processor.device().ok())
            .and_then(|device| device.driver.graphs()?.product_time(shape))
            .map(|time| time.as_secs_f64()),
        simulated: candidate.simulated,
        copy_bytes: candidate.plan.copy.map_or(0, |need| need.bytes),
        only_by_name: candidate.only_by_name.is_some(),
        facts: (candidate.processor.device())
            .map(|device| device.driver.explain(shape, &candidate.plan))
            .unwrap_or_default(),
    });
    Explanation { candidates: candidates.collect(), declined: declined(&ranking.declines, None) }
}

pub fn self_test(service: &Service, only: Option<Backend>, switch_on: bool) -> Vec<SelfTestReport> {
    // One after another, so that no device's timings disturb another's.
    let test = |processor: &Processor| {
        let (done, wait) = mpsc::channel();
        processor.ask(DeviceRequest::SelfTest { switch_on, done });
        let is_running =
            || wait.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout);
        while is_running() && !processor.is_stuck() {}
        self_test_report(processor)
    };
    service
        .processors
        .iter()
        .filter(|processor| only.is_none_or(|only| only == processor.backend))
        .map(test)
        .collect()
}

pub fn declined(declines: &[(&Processor, Arc<Decline>)], ran_on: Option<Backend>) -> Vec<Declined> {
    let declined = |(processor, why): &(&Processor, Arc<Decline>)| Declined {
        backend: processor.backend,
        clause: why.clause.into(),
        detail: why.detail.clone(),
        ran_another_tactic: ran_on == Some(processor.backend),
    };
    declines.iter().map(declined).collect()
}

fn backend_status(processor: &Processor) -> BackendStatus {
    let (health, counters) = (processor.health(), processor.counters.lock().clone());
    let Description {
        device, simulated, only_by_name, copy_capacity, has_own_memory, facts, ..
    } = describe(&health);
    let (state, reason) = match &health.state {
        State::Starting => (BackendState::Starting, None),
        State::Ready => (BackendState::Ready, only_by_name.as_ref()),
        State::Testing => (BackendState::Testing, None),
        State::Quarantined(why) => (BackendState::Quarantined, Some(&**why)),
        State::Unavailable(why) | State::AwaitsSelfTest(why) => {
            (BackendState::Unavailable, Some(&**why))
        }
        State::Unopened { why, .. } => (BackendState::Ready, Some(&**why)),
    };
    BackendStatus {
        name: processor.backend,
        state,
        reason: reason.map(Decline::to_string),
        awaits_selftest: matches!(health.state, State::AwaitsSelfTest(_)),
        device,
        simulated,
        ops: counters.tactics.iter().map(|tactic| tactic.calls).sum(),
        arithmetic: counters.arithmetic(),
        arithmetic_share: 0.0,
        queued: processor.queue.queued(),
        faults: counters.faults,
        fallbacks: counters.fallbacks,
        copy_bytes: processor.copy_bytes.used(),
        copy_capacity_bytes: copy_capacity,
        has_own_memory,
        declines: counters.declines(),
        last_fault: counters.last_fault,
        tactics: counters.tactics,
        facts,
    }
}

fn self_test_report(processor: &Processor) -> SelfTestReport {
    let health = processor.health();
    let Description { device, simulated, mut facts, .. } = describe(&health);
    facts.extend(health.self_test.facts.clone());
    let (outcome, reason) = match (&health.state, &health.self_test.failure) {
        (State::Unavailable(why), _) => (TestOutcome::Unavailable, Some(why.to_string())),
        (State::Quarantined(why), _) => (TestOutcome::Failed, Some(why.to_string())),
        (_, Some(failure)) => (TestOutcome::Failed, Some(failure.clone())),
        (State::AwaitsSelfTest(why) | State::Unopened { why, .. }, None) => {
            (TestOutcome::Unavailable, Some(why.to_string()))
        }
        (_, None) => (TestOutcome::Passed, None),
    };
    let steps = health.self_test.steps.iter().cloned();
    let steps = steps.map(|step| SelfTestStep {
        name: step.name,
        outcome: match step.outcome {
            StepOutcome::Passed => TestOutcome::Passed,
            StepOutcome::Failed => TestOutcome::Failed,
            StepOutcome::Skipped => TestOutcome::Skipped,
        },
        detail: step.detail,
    });
    SelfTestReport {
        backend: processor.backend,
        outcome,
        reason,
        device,
        simulated,
        steps: steps.collect(),
        facts,
    }
}

fn describe(health: &Health) -> Description {
    match (&health.device, &health.state) {
        (Some(device), _) => device.driver.describe(),
        (None, State::Unopened { device, .. }) => {
            Description { device: device.clone(), ..Description::default() }
        }
        (None, _) => Description::default(),
    }
}

//! The thread that looks after a device: opens it, tests it, builds its copies of weights, and
//! brings it back after a fault.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ork_driver_api::{Cancelled, CopyNeed, Decline, Host, Inline, SelfTest};
use ork_tensor::Backend;
use parking_lot::RwLockWriteGuard;
use tracing::{info, warn};

use super::{Device, Lane, State, contain};
use crate::devices::{NotOpened, Occasion, Opener};
use crate::service::Service;
use crate::store::Weight;

const FIRST_BACK_OFF: Duration = Duration::from_millis(250);
/// Each test of a wedged NPU may reset it for its other users too.
const LONGEST_BACK_OFF: Duration = Duration::from_secs(3600);
/// A device that has worked for this long starts again from the first back-off.
const FORGIVEN_AFTER: Duration = Duration::from_secs(600);

pub enum Job {
    Build(Weak<Weight>, CopyNeed),
    Recover,
    /// Opens a device that was left closed until a request named it.
    OpenByName,
    /// Runs the thorough self-test, and then drops `done`. Without `switch_on`, a device that is
    /// out of service stays so.
    SelfTest {
        switch_on: bool,
        done: Sender<()>,
    },
    Stop,
}

pub struct Keeper<'a> {
    service: &'a Service,
    lane: &'a Lane,
    opener: Opener,
    started: Instant,
    openings: u64,
    next_try: Option<Instant>,
    back_off: Duration,
    healthy_since: Option<Instant>,
    /// Before this, a client that asks for a self-test gets the last one's report, so that asking
    /// again and again cannot keep the device out of service.
    next_thorough_test: Instant,
}

impl<'a> Keeper<'a> {
    pub fn new(service: &'a Service, lane: &'a Lane, opener: Opener) -> Self {
        let now = Instant::now();
        Self {
            service,
            lane,
            opener,
            started: now,
            openings: 0,
            next_try: None,
            back_off: FIRST_BACK_OFF,
            healthy_since: None,
            next_thorough_test: now,
        }
    }

    pub fn run(mut self, jobs: &Receiver<Job>) {
        self.service.cpu.prefer_big_cores();
        self.bring_up(Occasion::Routine);
        while !self.service.is_stopping() {
            let wait = self
                .next_try
                .map_or(Duration::MAX, |when| when.saturating_duration_since(Instant::now()));
            match jobs.recv_timeout(wait) {
                Ok(Job::Build(weight, need)) => self.build(&weight, need),
                Ok(Job::Recover) => self.quarantine(),
                Ok(Job::OpenByName) => self.bring_up(Occasion::NamedRequest),
                Ok(Job::SelfTest { switch_on, done: _done }) => self.test_thoroughly(switch_on),
                Err(RecvTimeoutError::Timeout) => self.bring_up(Occasion::Routine),
                Ok(Job::Stop) | Err(RecvTimeoutError::Disconnected) => break,
            }
        }
    }

    /// One thread, so that the pool stays free for the requests that the CPU serves meanwhile.
    fn build(&self, weight: &Weak<Weight>, need: CopyNeed) {
        if let (Some(weight), Ok(device)) = (weight.upgrade(), self.lane.device()) {
            let _ = self.lane.build_copy(
                &device,
                &weight,
                need,
                &self.service.store,
                &Host::uninterrupted(&Inline),
                None,
            );
        }
    }

    fn test_thoroughly(&mut self, switch_on: bool) {
        let start = Instant::now();
        let may_be_tested = match self.lane.health().state {
            State::Ready | State::Unopened { .. } => start >= self.next_thorough_test,
            State::AwaitsSelfTest(_) => switch_on,
            // Only the thorough test tries a step that hung under an earlier kernel.
            State::Quarantined(_) => switch_on && !self.lane.is_stuck(),
            _ => false,
        };
        // The CPU is tested once: nothing could serve while it was tested again.
        if may_be_tested && self.lane.backend != Backend::Cpu {
            self.lane.change(|health| health.state = State::Testing);
            self.bring_up(Occasion::SelfTest);
            self.next_thorough_test = Instant::now() + 4 * start.elapsed();
        }
    }

    /// Opens the device unless it is open, and puts it in service if it passes its self-test.
    fn bring_up(&mut self, occasion: Occasion) {
        let backend = self.lane.backend;
        self.next_try = None;
        let device = match self.lane.health().device.map_or_else(|| self.open(occasion), Ok) {
            Ok(device) => device,
            Err(why) => return self.leave_closed(why),
        };
        let Some(alone) = self.have_the_device_alone() else { return self.try_later() };
        // The NPU's test keeps a record, in which a step that was cut short would look failed.
        let may_stop = || backend == Backend::Vulkan && self.service.is_stopping();
        let checkpoint = || if may_stop() { Err(Cancelled) } else { Ok(()) };
        let host = Host::new(self.service.cpu.workers(), &checkpoint);
        let test = || Ok(device.driver.self_test(occasion == Occasion::SelfTest, &host));
        self.lane.change(|health| health.device = Some(Arc::clone(&device)));
        let report = self.lane.outside_turn(None, test).unwrap_or_else(|panic| SelfTest {
            failure: Some(panic.to_string()),
            ..SelfTest::default()
        });
        self.lane.is_stuck.store(false, Relaxed);
        drop(alone);
        if may_stop() {
            return;
        }
        let (state, device) = match &report.failure {
            Some(failure) if backend != Backend::Cpu => {
                warn!("{backend} self-test failed: {failure}");
                self.lane.counters.lock().fault(failure);
                self.quarantine();
                // A lost GPU only comes back by being opened again.
                (State::Quarantined(Decline::new("self-test-failed", failure).into()), None)
            }
            failure => {
                if let Some(failure) = failure {
                    warn!(
                        "{backend} self-test failed, but nothing could take its place: {failure}"
                    );
                }
                info!("{backend} ready: {}", device.driver.describe().device);
                // Requests to build that came while it was out of service were dropped.
                self.service.store.renew_copies(backend, device.opening);
                self.healthy_since.get_or_insert_with(Instant::now);
                (State::Ready, Some(device))
            }
        };
        self.lane.change(|health| {
            (health.state, health.device, health.self_test) = (state, device, report.into())
        });
    }

    /// Waits for the work on the device to end, unless that is stuck.
    fn have_the_device_alone(&self) -> Option<RwLockWriteGuard<'a, ()>> {
        loop {
            let alone = self.lane.in_use.try_write_for(Duration::from_secs(1));
            if alone.is_some() || self.lane.is_stuck() {
                return alone;
            }
        }
    }

    fn open(&mut self, occasion: Occasion) -> Result<Arc<Device>, NotOpened> {
        let (lane, opener) = (self.lane, &self.opener);
        let opened = contain(|| {
            lane.is_probing.store(true, SeqCst);
            let probed = (opener.probe)(occasion);
            // A daemon that is stopping waits for no probe, so it may be about to exit.
            lane.is_probing.store(false, SeqCst);
            if self.service.is_stopping() {
                return Err(Cancelled.into());
            }
            Ok(probed.and_then(|()| (opener.open)(occasion)))
        });
        let driver = opened.map_err(|fault| Decline::new("open", fault.to_string()))??;
        self.openings += 1;
        Ok(Arc::new(Device { driver, opening: self.openings }))
    }

    fn leave_closed(&mut self, why: NotOpened) {
        let state = match why {
            NotOpened::Unavailable(why) => {
                if self.openings > 0 || self.started.elapsed() < self.opener.patience {
                    self.try_later();
                }
                State::Unavailable(why.into())
            }
            NotOpened::AwaitsSelfTest(why) => State::AwaitsSelfTest(why.into()),
            NotOpened::OnlyByName { device, why } => State::Unopened { device, why: why.into() },
        };
        if let (State::Starting, Some(why)) = (self.lane.health().state, state.reason()) {
            info!("{} is not in use: {why}", self.lane.backend);
        }
        self.lane.change(|health| health.state = state);
    }

    fn quarantine(&mut self) {
        // A damaged copy may be what went wrong.
        self.service.store.drop_copies(self.lane.backend);
        if self.healthy_since.take().is_some_and(|since| since.elapsed() > FORGIVEN_AFTER) {
            self.back_off = FIRST_BACK_OFF;
        }
        self.try_later();
    }

    fn try_later(&mut self) {
        self.next_try = Some(Instant::now() + self.back_off);
        self.back_off = LONGEST_BACK_OFF.min(2 * self.back_off);
    }
}

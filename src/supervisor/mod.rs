//! The thread that looks after one processor's device.
//!
//! Opening a device, testing it and building its copies of weights take seconds, and may hang. No session
//! should wait for that while the CPU could serve it. So this thread does all three, and sessions see only
//! the resulting [`State`]. After a fault it tests the device again, at growing intervals, until it passes.

mod stalls;

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ork_driver_api::{Cancelled, CopyNeed, Decline, Description, Host, Inline, SelfTest};
use ork_tensor::Backend;
use parking_lot::RwLockWriteGuard;
use tracing::{info, warn};

pub use self::stalls::StallWatch;
use crate::devices::{NotOpened, OpenReason, Opener};
use crate::processor::{Device, DeviceRequest, Processor, State, contain};
use crate::service::Service;
use crate::store::Weight;

const FIRST_BACK_OFF: Duration = Duration::from_millis(250);
/// Each test of a wedged NPU may reset it for its other users too.
const LONGEST_BACK_OFF: Duration = Duration::from_secs(3600);
/// A device that has worked for this long starts again from the first back-off.
const BACK_OFF_RESET_AFTER: Duration = Duration::from_secs(600);

pub struct Supervisor<'a> {
    service: &'a Service,
    processor: &'a Processor,
    opener: Opener,
    started: Instant,
    generations: u64,
    next_try: Option<Instant>,
    back_off: Duration,
    healthy_since: Option<Instant>,
    /// Before this, a client that asks for a self-test gets the last one's report, so that asking
    /// again and again cannot keep the device out of service.
    next_thorough_test: Instant,
}

impl<'a> Supervisor<'a> {
    pub fn new(service: &'a Service, processor: &'a Processor, opener: Opener) -> Self {
        let now = Instant::now();
        Self {
            service,
            processor,
            opener,
            started: now,
            generations: 0,
            next_try: None,
            back_off: FIRST_BACK_OFF,
            healthy_since: None,
            next_thorough_test: now,
        }
    }

    pub fn run(mut self, requests: &Receiver<DeviceRequest>) {
        self.service.cpu.prefer_big_cores();
        self.bring_up(OpenReason::Routine);
        while !self.service.is_stopping() {
            let wait = self
                .next_try
                .map_or(Duration::MAX, |when| when.saturating_duration_since(Instant::now()));
            match requests.recv_timeout(wait) {
                Ok(DeviceRequest::Build(weight, need)) => self.build(&weight, need),
                Ok(DeviceRequest::Recover) => self.quarantine(),
                Ok(DeviceRequest::OpenByName) => self.bring_up(OpenReason::NamedRequest),
                Ok(DeviceRequest::SelfTest { switch_on, done: _done }) => {
                    self.test_thoroughly(switch_on)
                }
                Err(RecvTimeoutError::Timeout) => self.bring_up(OpenReason::Routine),
                Ok(DeviceRequest::Stop) | Err(RecvTimeoutError::Disconnected) => break,
            }
        }
    }

    /// One thread, so that the pool stays free for the requests that the CPU serves meanwhile.
    fn build(&self, weight: &Weak<Weight>, need: CopyNeed) {
        if let (Some(weight), Ok(device)) = (weight.upgrade(), self.processor.device()) {
            let _ = self.processor.build_copy(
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
        let may_be_tested = match self.processor.health().state {
            State::Ready | State::Unopened { .. } => start >= self.next_thorough_test,
            State::AwaitsSelfTest(_) => switch_on,
            // Only the thorough test tries a step that hung under an earlier kernel.
            State::Quarantined(_) => switch_on && !self.processor.is_stuck(),
            _ => false,
        };
        // The CPU is tested once: nothing could serve while it was tested again.
        if may_be_tested && self.processor.backend != Backend::Cpu {
            self.processor.change(|health| health.state = State::Testing);
            self.bring_up(OpenReason::SelfTest);
            self.next_thorough_test = Instant::now() + 4 * start.elapsed();
        }
    }

    /// Opens the device unless it is open, and puts it in service if it passes its self-test.
    fn bring_up(&mut self, reason: OpenReason) {
        let backend = self.processor.backend;
        self.next_try = None;
        let device = match self.processor.health().device.map_or_else(|| self.open(reason), Ok) {
            Ok(device) => device,
            Err(why) => return self.leave_closed(why),
        };
        let Some(alone) = self.have_the_device_alone() else { return self.try_later() };
        // The NPU's test keeps a record, in which a step that was cut short would look failed.
        let may_stop = || backend == Backend::Vulkan && self.service.is_stopping();
        let checkpoint = || if may_stop() { Err(Cancelled) } else { Ok(()) };
        let host = Host::new(self.service.cpu.workers(), &checkpoint);
        let test = || Ok(device.driver.self_test(reason == OpenReason::SelfTest, &host));
        self.processor.change(|health| health.device = Some(Arc::clone(&device)));
        let report = self.processor.outside_turn(None, test).unwrap_or_else(|panic| SelfTest {
            failure: Some(panic.to_string()),
            ..SelfTest::default()
        });
        self.processor.is_stuck.store(false, Relaxed);
        drop(alone);
        if may_stop() {
            return;
        }
        let (state, device) = match &report.failure {
            Some(failure) if backend != Backend::Cpu => {
                warn!("{backend} self-test failed: {failure}");
                self.processor.counters.lock().fault(failure);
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
                self.service.store.renew_copies(backend, device.generation);
                self.healthy_since.get_or_insert_with(Instant::now);
                (State::Ready, Some(device))
            }
        };
        self.processor.change(|health| {
            (health.state, health.device, health.self_test) = (state, device, report.into())
        });
    }

    /// Waits for the work on the device to end, unless that is stuck.
    fn have_the_device_alone(&self) -> Option<RwLockWriteGuard<'a, ()>> {
        loop {
            let alone = self.processor.in_use.try_write_for(Duration::from_secs(1));
            if alone.is_some() || self.processor.is_stuck() {
                return alone;
            }
        }
    }

    fn open(&mut self, reason: OpenReason) -> Result<Arc<Device>, NotOpened> {
        let (processor, opener) = (self.processor, &self.opener);
        let opened = contain(|| {
            processor.is_probing.store(true, SeqCst);
            let probed = (opener.probe)(reason);
            // A daemon that is stopping waits for no probe, so it may be about to exit.
            processor.is_probing.store(false, SeqCst);
            if self.service.is_stopping() {
                return Err(Cancelled.into());
            }
            Ok(probed.and_then(|()| (opener.open)(reason)))
        });
        let driver = opened.map_err(|fault| Decline::new("open", fault.to_string()))??;
        self.generations += 1;
        let Description { simulated, longest_wait, .. } = driver.describe();
        Ok(Arc::new(Device { driver, generation: self.generations, simulated, longest_wait }))
    }

    fn leave_closed(&mut self, why: NotOpened) {
        let state = match why {
            NotOpened::Unavailable(why) => {
                if self.generations > 0 || self.started.elapsed() < self.opener.retry_for {
                    self.try_later();
                }
                State::Unavailable(why.into())
            }
            NotOpened::AwaitsSelfTest(why) => State::AwaitsSelfTest(why.into()),
            NotOpened::OnlyByName { device, why } => State::Unopened { device, why: why.into() },
        };
        if let (State::Starting, Some(why)) = (self.processor.health().state, state.reason()) {
            info!("{} is not in use: {why}", self.processor.backend);
        }
        self.processor.change(|health| health.state = state);
    }

    fn quarantine(&mut self) {
        // A damaged copy may be what went wrong.
        self.service.store.drop_copies(self.processor.backend);
        if self.healthy_since.take().is_some_and(|since| since.elapsed() > BACK_OFF_RESET_AFTER) {
            self.back_off = FIRST_BACK_OFF;
        }
        self.try_later();
    }

    fn try_later(&mut self) {
        self.next_try = Some(Instant::now() + self.back_off);
        self.back_off = LONGEST_BACK_OFF.min(2 * self.back_off);
    }
}

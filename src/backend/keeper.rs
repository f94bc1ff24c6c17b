//! The thread that looks after a device: opens it, tests it, builds its copies of weights, and
//! brings it back after a fault.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ork_driver_api::{CopyNeed, Decline, Host, Inline, SelfTest};
use ork_tensor::Backend;
use tracing::{info, warn};

use super::{Device, Lane, State, contain};
use crate::devices::Opener;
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
    /// Runs the thorough self-test, and then drops the sender.
    SelfTest(Sender<()>),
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
        self.bring_up(false);
        while !self.service.is_stopping() {
            let wait = self
                .next_try
                .map_or(Duration::MAX, |when| when.saturating_duration_since(Instant::now()));
            match jobs.recv_timeout(wait) {
                Ok(Job::Build(weight, need)) => self.build(&weight, need),
                Ok(Job::Recover) => self.quarantine(),
                Ok(Job::SelfTest(_done)) => self.test_thoroughly(),
                Err(RecvTimeoutError::Timeout) => self.bring_up(false),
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
            );
        }
    }

    fn test_thoroughly(&mut self) {
        let start = Instant::now();
        // The CPU is tested once: nothing could serve while it was tested again.
        if start >= self.next_thorough_test
            && self.lane.backend != Backend::Cpu
            && self.lane.device().is_ok()
        {
            self.lane.change(|health| health.state = State::Testing);
            self.bring_up(true);
            self.next_thorough_test = Instant::now() + 4 * start.elapsed();
        }
    }

    /// Opens the device unless it is open, and puts it in service if it passes its self-test.
    fn bring_up(&mut self, thorough: bool) {
        let backend = self.lane.backend;
        self.next_try = None;
        let device = match self.lane.health().device.map_or_else(|| self.open(), Ok) {
            Ok(device) => device,
            Err(why) => return self.give_up(why),
        };
        let report = {
            let _alone = self.lane.in_use.write();
            let host = Host::uninterrupted(self.service.cpu.workers());
            contain(|| Ok(device.driver.self_test(thorough, &host))).unwrap_or_else(|panic| {
                SelfTest { failure: Some(panic.to_string()), ..SelfTest::default() }
            })
        };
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

    fn open(&mut self) -> Result<Arc<Device>, Decline> {
        let opened = contain(|| Ok((self.opener.open)()));
        let driver = opened.unwrap_or_else(|panic| Err(Decline::new("open", panic.to_string())))?;
        self.openings += 1;
        Ok(Arc::new(Device { driver, opening: self.openings }))
    }

    fn give_up(&mut self, why: Decline) {
        if let State::Starting = self.lane.health().state {
            info!("{} unavailable: {why}", self.lane.backend);
        }
        if self.openings > 0 || self.started.elapsed() < self.opener.patience {
            self.try_later();
        }
        self.lane.change(|health| health.state = State::Unavailable(why.into()));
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

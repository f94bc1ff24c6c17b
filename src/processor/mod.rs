//! A backend at run time: its device if it has one, that device's health, and its queue of sessions.

mod counters;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};

pub use counters::Counters;
use ork_driver_api::{CopyNeed, Decline, Description, Driver, Fault, Host, SelfTest};
use ork_tensor::Backend;
use parking_lot::{Condvar, Mutex, RwLock, RwLockReadGuard};
use tracing::warn;

use crate::quota::Meter;
use crate::scheduler::FairQueue;
use crate::store::{CopyKey, DeviceMemory, Store, Wanted, Weight, WeightCopy};

/// A driver that has been opened.
pub struct Device {
    pub driver: Arc<dyn Driver>,
    /// How many times the device has been opened. Copies of weights from an earlier generation are useless.
    pub generation: u64,
    /// No time on it is a measurement.
    pub simulated: bool,
    /// From its [`Description`], since a driver that is stuck cannot be asked.
    pub longest_wait: Option<Duration>,
}

#[derive(Clone)]
pub enum State {
    Starting,
    Ready,
    Testing,
    Quarantined(Arc<Decline>),
    Unavailable(Arc<Decline>),
    /// It is there, but stays closed until its owner asks for a self-test.
    AwaitsSelfTest(Arc<Decline>),
    /// It serves only requests that name it, and stays closed until the first.
    Unopened {
        device: String,
        why: Arc<Decline>,
    },
}

impl State {
    /// Why the device gets no work, unless that is about to change.
    pub fn reason(&self) -> Option<&Arc<Decline>> {
        match self {
            Self::Starting | Self::Ready | Self::Testing => None,
            Self::Quarantined(why)
            | Self::Unavailable(why)
            | Self::AwaitsSelfTest(why)
            | Self::Unopened { why, .. } => Some(why),
        }
    }
}

#[derive(Clone)]
pub struct Health {
    pub state: State,
    pub device: Option<Arc<Device>>,
    pub self_test: Arc<SelfTest>,
}

/// Work for the thread that supervises a device.
pub enum DeviceRequest {
    Build(Weak<Weight>, CopyNeed),
    Recover,
    /// Opens a device that was left closed until a request named it.
    OpenByName,
    /// Runs the thorough self-test, and then drops `done`. Without `switch_on`, a device that is
    /// out of service stays so.
    SelfTest {
        switch_on: bool,
        done: mpsc::Sender<()>,
    },
    Stop,
}

/// The CPU, the GPU or the NPU, as all sessions share it.
pub struct Processor {
    pub backend: Backend,
    pub queue: FairQueue,
    pub counters: Mutex<Counters>,
    pub copy_bytes: Meter,
    /// Read-locked around all work on the device, so that a self-test can have it alone.
    pub in_use: RwLock<()>,
    /// The supervisor is waiting for a child process, and has nothing open in this one.
    pub is_probing: AtomicBool,
    /// A call to the driver seems never to return.
    pub is_stuck: AtomicBool,
    /// When the running self-test, or the building of a copy, began, and for which session.
    call_outside_turn: Mutex<Option<(Instant, Option<u64>)>>,
    health: Mutex<Health>,
    health_changed: Condvar,
    /// Counts changes of health, which make cached routes stale.
    changes: AtomicU64,
    building: Mutex<()>,
    supervisor: mpsc::Sender<DeviceRequest>,
}

impl Processor {
    pub fn new(index: usize, backend: Backend, supervisor: mpsc::Sender<DeviceRequest>) -> Self {
        let health =
            Mutex::new(Health { state: State::Starting, device: None, self_test: Arc::default() });
        let (counters, copy_bytes, in_use, health_changed, changes, building) = Default::default();
        let queue = FairQueue::new(index);
        Self {
            backend,
            queue,
            counters,
            copy_bytes,
            in_use,
            is_probing: AtomicBool::new(false),
            is_stuck: AtomicBool::new(false),
            call_outside_turn: Mutex::new(None),
            health,
            health_changed,
            changes,
            building,
            supervisor,
        }
    }

    pub fn health(&self) -> Health {
        self.health.lock().clone()
    }

    pub fn changes(&self) -> u64 {
        self.changes.load(Relaxed)
    }

    /// The device, if it may be given work.
    pub fn device(&self) -> Result<Arc<Device>, Arc<Decline>> {
        match &*self.health.lock() {
            Health { state: State::Ready, device: Some(device), .. } => Ok(Arc::clone(device)),
            Health { state, .. } => Err(state.reason().cloned().unwrap_or_else(|| {
                Decline::new("self-test", "the device is being opened or tested").into()
            })),
        }
    }

    /// Keeps self-tests off the device until the result is dropped.
    pub fn start_using(&self) -> Result<RwLockReadGuard<'_, ()>, Arc<Decline>> {
        let free = self.in_use.try_read();
        free.map_or_else(|| self.while_in_service(|wait| self.in_use.try_read_for(wait)), Ok)
    }

    /// Waits for a lock whose holder may be stuck in the driver, for as long as the device serves.
    fn while_in_service<T>(&self, lock: impl Fn(Duration) -> Option<T>) -> Result<T, Arc<Decline>> {
        loop {
            if let Some(guard) = lock(Duration::from_millis(20)) {
                return Ok(guard);
            }
            self.device()?;
        }
    }

    pub fn is_quarantined(&self) -> bool {
        matches!(self.health.lock().state, State::Quarantined(_))
    }

    /// Waits until the device has been opened and tested, or has turned out to be unusable.
    pub fn wait_until_tested(&self, deadline: Instant) {
        let is_unsettled =
            |health: &mut Health| matches!(health.state, State::Starting | State::Testing);
        self.health_changed.wait_while_until(&mut self.health.lock(), is_unsettled, deadline);
    }

    /// Readies the device for a request that names it, opening it if that has been put off.
    pub fn open_for_named_request(&self, deadline: Instant) {
        let is_unopened = |health: &Health| matches!(health.state, State::Unopened { .. });
        if is_unopened(&self.health.lock()) {
            self.change(|health| {
                if is_unopened(health) {
                    health.state = State::Starting;
                    self.ask(DeviceRequest::OpenByName);
                }
            });
        }
        self.wait_until_tested(deadline);
    }

    /// Gives the supervisor a request. It is dropped if the daemon is stopping.
    pub fn ask(&self, request: DeviceRequest) {
        let _ = self.supervisor.send(request);
    }

    /// Takes note of a fault, and quarantines the device if it was to blame.
    pub fn report(&self, fault: &Fault) {
        let (Fault::Device(cause) | Fault::Runaway(cause)) = fault else { return };
        warn!("{} fault: {cause}", self.backend);
        self.counters.lock().fault(cause);
        // The CPU is what everything falls back to, so it stays in use whatever happens.
        if self.backend != Backend::Cpu {
            self.change(|health| {
                if let State::Ready = health.state {
                    health.state = State::Quarantined(Decline::new("quarantined", cause).into());
                    self.ask(DeviceRequest::Recover);
                }
            });
        }
    }

    /// Quarantines the device, whatever its state, until the call that is stuck has returned.
    pub fn declare_stuck(&self, cause: &str) {
        if !self.is_stuck.swap(true, Relaxed) {
            warn!("{} is stuck: {cause}", self.backend);
            self.counters.lock().fault(cause);
            self.change(|health| {
                health.state = State::Quarantined(Decline::new("quarantined", cause).into());
            });
            self.ask(DeviceRequest::Recover);
        }
    }

    pub fn is_stuck(&self) -> bool {
        self.is_stuck.load(Relaxed)
    }

    /// Calls the driver outside any turn, where the watch for stalls would not otherwise see it.
    /// `in_use` and `building` keep two such calls from overlapping.
    pub fn outside_turn<T>(
        &self,
        session: Option<u64>,
        work: impl FnOnce() -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        *self.call_outside_turn.lock() = Some((Instant::now(), session));
        let result = contain(work);
        *self.call_outside_turn.lock() = None;
        result
    }

    pub fn time_outside_turn(&self) -> Duration {
        self.call_outside_turn.lock().map_or(Duration::ZERO, |(began, _)| began.elapsed())
    }

    pub fn session_outside_turn(&self) -> Option<u64> {
        self.call_outside_turn.lock().and_then(|(_, session)| session)
    }

    pub fn copy_key(&self, generation: u64, need: CopyNeed) -> CopyKey {
        CopyKey { backend: self.backend, generation, layout: need.layout }
    }

    /// What the memory that a device takes counts against.
    pub fn memory(&self, device: &Device) -> DeviceMemory {
        let Description { copy_capacity, has_own_memory, .. } = device.driver.describe();
        let (backend, meter) = (self.backend, self.copy_bytes.clone());
        DeviceMemory {
            backend,
            meter,
            capacity: copy_capacity.unwrap_or(usize::MAX),
            has_own_memory,
        }
    }

    /// The device's copy of a weight, built now unless it exists or was lately refused.
    /// `session` is the one that waits for it, if any.
    pub fn build_copy(
        &self,
        device: &Device,
        weight: &Weight,
        need: CopyNeed,
        store: &Store,
        host: &Host,
        session: Option<u64>,
    ) -> Result<Arc<WeightCopy>, Arc<Decline>> {
        let key = self.copy_key(device.generation, need);
        let _one_at_a_time = self.while_in_service(|wait| self.building.try_lock_for(wait))?;
        match weight.want_copy(key) {
            Wanted::Ready(copy) => return Ok(copy),
            Wanted::Refused(why) => return Err(why),
            Wanted::Missing | Wanted::Building => {}
        }
        let built =
            store.charge_copy(weight, need.bytes, &self.memory(device)).and_then(|charges| {
                let _in_use = self.start_using().map_err(|why| Decline::clone(&why))?;
                let data = self.outside_turn(session, || {
                    device.driver.prepare(&weight.master, need.layout, host)
                });
                let data = data.inspect_err(|fault| self.report(fault));
                Ok(Arc::new(WeightCopy {
                    data: data.map_err(|fault| Decline::new("copy-failed", fault.to_string()))?,
                    charges,
                }))
            });
        let built = built.map_err(Arc::new);
        weight.settle_copy(key, built.clone());
        built
    }

    pub fn change(&self, change: impl FnOnce(&mut Health)) {
        let mut health = self.health.lock();
        change(&mut health);
        self.changes.fetch_add(1, Relaxed);
        self.health_changed.notify_all();
    }
}

/// Turns a driver's panic into a fault.
pub fn contain<T>(work: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(Fault::Device(format!(
            "a bug in Ork caused a panic: {}",
            message.unwrap_or("no message")
        )))
    })
}

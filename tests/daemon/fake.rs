//! An accelerator that computes on the CPU, and fails or stalls when a test says so.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use ork_client::Backend;
use ork_cpu::Cpu;
use ork_daemon::{Daemon, Devices};
use ork_driver_api::{
    Cancelled, Claim, CopyNeed, Decline, Description, DeviceCopy, Driver, Fault, Host, Plan,
    Residency, Rounding, SelfTest, Shape, Task, WeightSource,
};
use parking_lot::Mutex;

use crate::support::{daemon_on, eventually};

/// Products with this many rows are declined.
pub const DECLINED_M: usize = 13;
/// Products with this many rows go on, slice after slice, until [`Fake::long`] opens.
pub const LONG_M: usize = 11;

pub struct Fake {
    backend: Backend,
    cpu: Cpu,
    /// The size of its copy of any weight, if it needs one.
    copy_bytes: Option<usize>,
    pub copy_capacity: Mutex<Option<usize>>,
    pub longest_wait: Mutex<Option<Duration>>,
    /// What the next run does instead, after spoiling the output.
    pub mishap: Mutex<Option<fn() -> Fault>>,
    pub fails_self_tests: AtomicBool,
    pub self_tests: Mutex<Vec<Instant>>,
    pub cancellations: AtomicUsize,
    pub long: Gate,
    pub running: Gate,
    pub preparing: Gate,
    pub testing: Gate,
}

/// A place where a test can hold the driver up.
#[derive(Default)]
pub struct Gate {
    is_shut: AtomicBool,
    arrivals: AtomicUsize,
}

impl Gate {
    /// Also starts the count of arrivals again.
    pub fn shut(&self) {
        self.arrivals.store(0, SeqCst);
        self.is_shut.store(true, SeqCst);
    }

    pub fn open(&self) {
        self.is_shut.store(false, SeqCst);
    }

    pub fn arrivals(&self) -> usize {
        self.arrivals.load(SeqCst)
    }

    #[track_caller]
    pub fn await_arrival(&self) {
        eventually("the driver is held up", || self.arrivals() > 0);
    }

    fn pass(&self) {
        let _ = self.pass_with(|| Ok(()));
    }

    fn pass_with(&self, meanwhile: impl Fn() -> Result<(), Cancelled>) -> Result<(), Cancelled> {
        self.arrivals.fetch_add(1, SeqCst);
        // A test that has failed never opens the gate, and its threads must still end.
        let deadline = Instant::now() + Duration::from_secs(90);
        while self.is_shut.load(SeqCst) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
            meanwhile()?;
        }
        Ok(())
    }
}

impl Fake {
    pub fn new(backend: Backend, copy_bytes: Option<usize>) -> Arc<Self> {
        let (copy_capacity, mishap, fails_self_tests, self_tests, cancellations) =
            Default::default();
        let [long, running, preparing, testing] = Default::default();
        let cpu = Cpu::new(Some(1));
        Arc::new(Self {
            backend,
            cpu,
            copy_bytes,
            copy_capacity,
            longest_wait: Mutex::default(),
            mishap,
            fails_self_tests,
            self_tests,
            cancellations,
            long,
            running,
            preparing,
            testing,
        })
    }

    /// A daemon whose NPU is a fake.
    pub fn npu(copy_bytes: Option<usize>, config: &str) -> (Arc<Self>, Daemon) {
        let npu = Self::new(Backend::Npu, copy_bytes);
        (npu.clone(), daemon_on(npu.add_to(Devices::none()), config))
    }

    pub fn add_to(self: &Arc<Self>, devices: Devices) -> Devices {
        let fake = self.clone();
        devices.with(self.backend, move || Ok(Arc::new(Opened(fake.clone()))))
    }

    pub fn fail_next(&self, mishap: fn() -> Fault) {
        *self.mishap.lock() = Some(mishap);
    }

    /// How many openings of it the daemon has, given that a test and the opener hold it too.
    pub fn openings(self: &Arc<Self>) -> usize {
        Arc::strong_count(self) - 2
    }
}

struct Opened(Arc<Fake>);

impl Driver for Opened {
    fn backend(&self) -> Backend {
        self.0.backend
    }

    fn describe(&self) -> Description {
        let copy_capacity = *self.0.copy_capacity.lock();
        let longest_wait = *self.0.longest_wait.lock();
        Description { device: "fake".into(), copy_capacity, longest_wait, ..Description::default() }
    }

    fn claims(&self, claim: Claim) -> bool {
        self.0.cpu.claims(claim)
    }

    fn plan(&self, shape: &Shape, residency: Residency) -> Result<Plan, Decline> {
        if shape.m == DECLINED_M || residency == Residency::PerCall {
            return Err(Decline::new("unlucky", "M is unlucky"));
        }
        let copy = self.0.copy_bytes.map(|bytes| CopyNeed { layout: 0, bytes });
        Ok(Plan {
            tactic: "fake",
            cost: Duration::ZERO,
            copy,
            passed_over: None,
            rounding: Rounding::F32,
        })
    }

    fn prepare(&self, _: &dyn WeightSource, _: u32, _: &Host) -> Result<DeviceCopy, Fault> {
        self.0.preparing.pass();
        Ok(Box::new(()))
    }

    fn run(&self, tasks: &mut [Task], host: &Host) -> Result<(), Fault> {
        let Self(fake) = self;
        assert_eq!(tasks[0].copy.is_some(), fake.copy_bytes.is_some());
        fake.running.pass();
        let mishap = fake.mishap.lock().take();
        if let Some(mishap) = mishap {
            tasks[0].y.row_mut::<i32>(0).fill(-1);
            return Err(mishap());
        }
        if tasks[0].shape.m == LONG_M {
            let sliced = fake.long.pass_with(|| host.checkpoint());
            fake.cancellations.fetch_add(sliced.is_err().into(), SeqCst);
            sliced?;
        }
        fake.cpu.run(tasks, host)
    }

    fn self_test(&self, _: bool, _: &Host) -> SelfTest {
        self.0.testing.pass();
        self.0.self_tests.lock().push(Instant::now());
        let failure = self.0.fails_self_tests.load(SeqCst).then(|| "2 + 2 gave 5".into());
        SelfTest { failure, ..SelfTest::default() }
    }
}

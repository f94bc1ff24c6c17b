//! The Vulkan driver.
//!
//! A task's way: `tactics` picks a `kernel`, `jobs` cuts the task to the device's limits, and `round`
//! has `stage` convert X, submits the jobs through `gpu` and collects Y. `weights` builds the copies
//! that the shaders decode. Vulkan is loaded at run time, and its absence is a [`Decline`].

mod config;
mod cost;
mod engine;
mod gpu;
mod jobs;
mod kernel;
mod plan;
mod probe;
mod range;
mod round;
mod selftest;
mod stage;
mod tactics;
mod trial;
mod weights;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ork_driver_api::{
    Claim, Decline, Description, DeviceCopy, Driver, Facts, Fault, Host, Plan, Residency, SelfTest,
    Shape, Task, WeightSource,
};
use ork_tensor::{Backend, OpKind};
use parking_lot::Mutex;

pub use crate::config::{Tier, Transfer, VulkanConfig};
use crate::engine::Engine;
pub use crate::engine::Tuning;
pub use crate::kernel::{Method, Tile};
use crate::plan::Work;
use crate::weights::Format;

/// One Vulkan device.
pub struct Vulkan {
    config: VulkanConfig,
    cache_dir: Option<PathBuf>,
    engine: Mutex<Arc<Engine>>,
    /// Whether the device has failed, so that the next self-test must open it afresh.
    failed: AtomicBool,
    tuning: Tuning,
}

impl Vulkan {
    /// Tries the driver in a child process, and opens the device if it works there.
    ///
    /// Compiled shaders are kept in `cache_dir`. Costs are pessimistic until the first self-test.
    pub fn open(config: &VulkanConfig, cache_dir: Option<&Path>) -> Result<Self, Decline> {
        if !config.enabled {
            return Err(Decline::new("disabled", "vulkan.enabled is false"));
        }
        probe::check(config)?;
        Ok(Self {
            config: config.clone(),
            cache_dir: cache_dir.map(Path::to_owned),
            engine: Mutex::new(Arc::new(Engine::open(config, cache_dir)?)),
            failed: AtomicBool::new(false),
            tuning: Tuning::default(),
        })
    }

    /// For benchmarks and tests: the same device, running its tasks in another way.
    pub fn tuned(&self, tuning: Tuning) -> Self {
        Self {
            config: self.config.clone(),
            cache_dir: self.cache_dir.clone(),
            engine: Mutex::new(self.engine()),
            failed: AtomicBool::new(false),
            tuning,
        }
    }

    fn engine(&self) -> Arc<Engine> {
        self.engine.lock().clone()
    }

    fn reopen(&self) -> Result<(), Decline> {
        probe::check(&self.config)?;
        let fresh = Arc::new(Engine::open(&self.config, self.cache_dir.as_deref())?);
        // Closing a failed device can be slow, so it happens after the lock is released.
        let _failed = std::mem::replace(&mut *self.engine.lock(), fresh);
        Ok(())
    }

    fn note(&self, fault: &Fault) {
        self.failed
            .fetch_or(matches!(fault, Fault::Device(_) | Fault::Runaway(_)), Ordering::Relaxed);
    }
}

impl Driver for Vulkan {
    fn backend(&self) -> Backend {
        Backend::Vulkan
    }

    fn describe(&self) -> Description {
        let engine = self.engine();
        let caps = engine.caps();
        let mut facts = caps.facts();
        facts.append(&mut engine.rates.lock().facts());
        let software =
            format!("{} runs on the CPU, so it serves only requests that name it", caps.name);
        Description {
            device: caps.name.clone(),
            simulated: false,
            only_by_name: caps.is_software().then(|| Decline::new("software-device", software)),
            copy_capacity: Some(caps.heap_bytes / 4 * 3),
            facts,
        }
    }

    fn claims(&self, claim: Claim) -> bool {
        matches!(claim.op, OpKind::Matmul | OpKind::MatmulId | OpKind::GetRows)
            && Format::of(claim.weight).is_some()
    }

    fn plan(&self, shape: &Shape, residency: Residency) -> Result<Plan, Decline> {
        if residency == Residency::PerCall {
            let detail = format!(
                "{} has no copy on the GPU, and making one costs more than a call",
                shape.weight
            );
            return Err(Decline::new("not-resident", detail));
        }
        let engine = self.engine();
        Ok(Work::of(&engine, shape)?.plan(&engine))
    }

    fn explain(&self, shape: &Shape, _plan: &Plan) -> Facts {
        let engine = self.engine();
        Work::of(&engine, shape).map(|work| work.facts(&engine)).unwrap_or_default()
    }

    fn prepare(
        &self,
        weight: &dyn WeightSource,
        _layout: u32,
        host: &Host,
    ) -> Result<DeviceCopy, Fault> {
        self.engine().prepare(weight, host).inspect_err(|fault| self.note(fault))
    }

    fn run(&self, tasks: &mut [Task], host: &Host) -> Result<(), Fault> {
        self.engine().run(tasks, self.tuning, host).inspect_err(|fault| self.note(fault))
    }

    fn self_test(&self, thorough: bool, host: &Host) -> SelfTest {
        if self.failed.load(Ordering::Relaxed)
            && let Err(decline) = self.reopen()
        {
            return SelfTest { failure: Some(decline.detail), ..SelfTest::default() };
        }
        let report = selftest::run(&self.engine(), thorough, host);
        self.failed.store(report.failure.is_some(), Ordering::Relaxed);
        report
    }
}

fn facts<const N: usize>(pairs: [(&str, String); N]) -> Facts {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

/// Calls `job` with each item, on the host's workers.
fn for_each<T: Send>(host: &Host, items: impl IntoIterator<Item = T>, job: impl Fn(T) + Sync) {
    let items: Vec<Mutex<Option<T>>> =
        items.into_iter().map(|item| Mutex::new(Some(item))).collect();
    host.workers.run(items.len(), &|index| items[index].lock().take().into_iter().for_each(&job));
}

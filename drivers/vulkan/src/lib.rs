//! The Vulkan driver.
//!
//! A task's way: `tactics` picks a `kernel`, `jobs` cuts the task to the device's limits, and `round`
//! has `stage` convert X, submits the jobs through `gpu` and collects Y. `weights` builds the copies
//! that the shaders decode. `graph` runs whole graphs on the same kernels, and on others.
//!
//! Vulkan is loaded at run time, and its absence is a [`Decline`].

mod config;
mod copying;
mod cost;
mod engine;
mod gpu;
mod graph;
mod kernel;
mod output_blocks;
mod plan;
mod probe;
mod range;
mod recordings;
mod round;
mod selftest;
mod stage;
mod tactics;
mod trial;
mod weights;

use std::path::Path;
use std::sync::Arc;

use ork_driver_api::{
    Claim, Decline, Description, DeviceCopy, Driver, Facts, Fault, Host, Plan, Residency,
    RunsGraphs, SelfTest, Shape, Task, WeightSource,
};
use ork_tensor::{Backend, OpKind};

pub use crate::config::{Tier, Transfer, VulkanConfig};
use crate::engine::Engine;
pub use crate::engine::Tuning;
pub use crate::graph::NoSupplies;
pub use crate::kernel::{Method, Tile};
use crate::plan::Work;
pub use crate::probe::{Probed, serve_probe_if_child};
use crate::weights::Format;

/// One Vulkan device. Once it is lost every call fails, and only opening it again brings it back.
pub struct Vulkan {
    engine: Arc<Engine>,
    tuning: Tuning,
}

impl Vulkan {
    /// Tries the driver in a child process, and loads nothing into this one.
    ///
    /// A software device takes seconds and over 100 MiB to start, so unless `tries_software` is
    /// set, it is only named.
    pub fn probe(
        config: &VulkanConfig,
        cache_dir: Option<&Path>,
        tries_software: bool,
    ) -> Result<Probed, Decline> {
        if !config.enabled {
            return Err(Decline::new("disabled", "vulkan.enabled is false"));
        }
        probe::check(config, cache_dir, tries_software)
    }

    /// Opens the device. A driver that crashes takes the process with it, so a daemon [probes](Vulkan::probe)
    /// first. Compiled shaders are kept in `cache_dir`. Costs are pessimistic until the first self-test.
    pub fn open(config: &VulkanConfig, cache_dir: Option<&Path>) -> Result<Self, Decline> {
        Ok(Self { engine: Arc::new(Engine::open(config, cache_dir)?), tuning: Tuning::default() })
    }

    /// Why the software device of this name gets no work unasked.
    pub fn software_decline(name: &str) -> Decline {
        let detail = format!("{name} runs on the CPU, so it serves only requests that name it");
        Decline::new("software-device", detail)
    }

    /// For benchmarks and tests: the same device, running its tasks in another way.
    pub fn tuned(&self, tuning: Tuning) -> Self {
        Self { engine: self.engine.clone(), tuning }
    }

    /// For tests: the tiles that any kind of device would use for this work, if this one can run them.
    pub fn tiles(&self, claim: Claim) -> Vec<Tile> {
        let tiles =
            |format: Format| tactics::all_tiles(self.engine.caps(), format.against(claim.input));
        Format::of(claim.weight).map(tiles).unwrap_or_default()
    }
}

impl Driver for Vulkan {
    fn backend(&self) -> Backend {
        Backend::Vulkan
    }

    fn describe(&self) -> Description {
        let engine = &self.engine;
        let caps = engine.caps();
        let mut facts = caps.facts();
        facts.append(&mut engine.rates.lock().facts());
        Description {
            device: caps.name.clone(),
            simulated: false,
            only_by_name: caps.is_software().then(|| Self::software_decline(&caps.name)),
            copy_capacity: Some(caps.heap_bytes / 4 * 3),
            has_own_memory: caps.is_discrete(),
            longest_wait: Some(engine.submissions.gpu.longest_wait()),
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
        let engine = &self.engine;
        Ok(Work::of(engine, shape)?.plan(engine))
    }

    fn explain(&self, shape: &Shape, _plan: &Plan) -> Facts {
        let engine = &self.engine;
        Work::of(engine, shape).map(|work| work.facts(engine)).unwrap_or_default()
    }

    fn prepare(
        &self,
        weight: &dyn WeightSource,
        _layout: u32,
        host: &Host,
    ) -> Result<DeviceCopy, Fault> {
        Ok(Box::new(self.engine.upload(weight, host)?))
    }

    fn run(&self, tasks: &mut [Task], host: &Host) -> Result<(), Fault> {
        self.engine.run(tasks, self.tuning, host)
    }

    fn graphs(&self) -> Option<&dyn RunsGraphs> {
        self.engine.caps().binds_operands.then_some(&*self.engine)
    }

    fn self_test(&self, thorough: bool, host: &Host) -> SelfTest {
        selftest::run(&self.engine, thorough, host)
    }
}

fn facts<const N: usize>(pairs: [(&str, String); N]) -> Facts {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

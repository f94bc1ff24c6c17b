//! The software device, posing as a GPU of a chosen speed and size.

use std::time::Duration;

use ork_client::Backend;
use ork_client::graph::View;
use ork_driver_api::{
    CheckedGraph, Claim, CopyNeed, Decline, Description, DeviceCopy, Driver, Fault, Host, Mirrors,
    Plan, Recording, Residency, RunsGraphs, SelfTest, Shape, Supplies, Task, Tensor, WeightSource,
};
use ork_tensor::WeightSpec;
use ork_vulkan::Vulkan;

/// It never wins a single product, so whatever it runs unasked is part of a graph.
pub struct Paced {
    pub vulkan: Vulkan,
    /// Every estimate.
    pub time: Duration,
    pub capacity: usize,
}

impl Paced {
    fn real(&self) -> &dyn RunsGraphs {
        self.vulkan.graphs().unwrap()
    }
}

impl Driver for Paced {
    fn backend(&self) -> Backend {
        Backend::Vulkan
    }

    fn describe(&self) -> Description {
        let copy_capacity = Some(self.capacity);
        Description { only_by_name: None, copy_capacity, ..self.vulkan.describe() }
    }

    fn claims(&self, claim: Claim) -> bool {
        self.vulkan.claims(claim)
    }

    fn plan(&self, shape: &Shape, residency: Residency) -> Result<Plan, Decline> {
        Ok(Plan { cost: Duration::from_secs(1), ..self.vulkan.plan(shape, residency)? })
    }

    fn prepare(
        &self,
        weight: &dyn WeightSource,
        layout: u32,
        host: &Host,
    ) -> Result<DeviceCopy, Fault> {
        self.vulkan.prepare(weight, layout, host)
    }

    fn run(&self, tasks: &mut [Task], host: &Host) -> Result<(), Fault> {
        self.vulkan.run(tasks, host)
    }

    fn graphs(&self) -> Option<&dyn RunsGraphs> {
        Some(self)
    }

    fn self_test(&self, thorough: bool, host: &Host) -> SelfTest {
        self.vulkan.self_test(thorough, host)
    }
}

impl RunsGraphs for Paced {
    fn product_time(&self, _: &Shape) -> Option<Duration> {
        Some(self.time)
    }

    fn transfer_time(&self, _: usize) -> Duration {
        self.time
    }

    fn estimate(&self, graph: &CheckedGraph, nodes: &[usize]) -> Result<Duration, Decline> {
        self.real().estimate(graph, nodes).map(|_| self.time)
    }

    fn copy_need(&self, weight: WeightSpec) -> Option<CopyNeed> {
        self.real().copy_need(weight)
    }

    fn mirrors(&self) -> Box<dyn Mirrors> {
        self.real().mirrors()
    }

    fn record(
        &self,
        graph: &CheckedGraph,
        nodes: &[usize],
        supplies: &dyn Supplies,
        mirrors: &mut dyn Mirrors,
        host: &Host,
    ) -> Result<Recording, Fault> {
        self.real().record(graph, nodes, supplies, mirrors, host)
    }

    unsafe fn replay<'t>(
        &self,
        recording: &Recording,
        ids: &[i32],
        bind: &dyn Fn(&View) -> Tensor<'t>,
        mirrors: &mut dyn Mirrors,
        host: &Host,
    ) -> Result<Option<Duration>, Fault> {
        // SAFETY: passed on to the caller.
        unsafe { self.real().replay(recording, ids, bind, mirrors, host) }
    }
}

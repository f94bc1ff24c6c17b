//! The CPU of a simulated board.

use std::sync::Arc;
use std::time::Duration;

use ork_cpu::Cpu;
use ork_driver_api::{
    Claim, Decline, Description, DeviceCopy, Driver, Facts, Fault, Host, Plan, Residency, SelfTest,
    Shape, Task, WeightSource,
};
use ork_tensor::Backend;

use crate::modelled;

/// A simulated NPU's costs are an RK3588's, and mean nothing beside those of this machine's CPU. So this
/// computes as the CPU does, but gives the router the costs of that board's four big cores.
pub struct BoardCpu(pub Arc<Cpu>);

impl Driver for BoardCpu {
    fn plan(&self, shape: &Shape, residency: Residency) -> Result<Plan, Decline> {
        let cost = Duration::from_secs_f64(modelled::product(shape).streamed_seconds());
        Ok(Plan { cost, ..self.0.plan(shape, residency)? })
    }

    fn backend(&self) -> Backend {
        Backend::Cpu
    }

    fn describe(&self) -> Description {
        self.0.describe()
    }

    fn claims(&self, claim: Claim) -> bool {
        self.0.claims(claim)
    }

    fn explain(&self, shape: &Shape, plan: &Plan) -> Facts {
        self.0.explain(shape, plan)
    }

    fn prepare(
        &self,
        weight: &dyn WeightSource,
        layout: u32,
        host: &Host,
    ) -> Result<DeviceCopy, Fault> {
        self.0.prepare(weight, layout, host)
    }

    fn run(&self, tasks: &mut [Task], host: &Host) -> Result<(), Fault> {
        Driver::run(&*self.0, tasks, host)
    }

    fn self_test(&self, thorough: bool, host: &Host) -> SelfTest {
        self.0.self_test(thorough, host)
    }
}

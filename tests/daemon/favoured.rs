//! A real driver that the router picks unasked.

use std::time::Duration;

use ork_driver_api::{
    Attends, Claim, Decline, Description, DeviceCopy, Driver, Fault, Host, Plan, Residency,
    RunsBands, SelfTest, Shape, Task, WeightSource,
};
use ork_tensor::Backend;

/// Its costs are cut, so that no test depends on how fast this machine's CPU is.
pub struct Favoured<D>(pub D);

impl<D: Driver> Driver for Favoured<D> {
    fn backend(&self) -> Backend {
        self.0.backend()
    }

    fn describe(&self) -> Description {
        Description { only_by_name: None, ..self.0.describe() }
    }

    fn claims(&self, claim: Claim) -> bool {
        self.0.claims(claim)
    }

    fn plan(&self, shape: &Shape, residency: Residency) -> Result<Plan, Decline> {
        let cost = Duration::from_nanos((residency == Residency::PerCall).into());
        Ok(Plan { cost, ..self.0.plan(shape, residency)? })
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
        self.0.run(tasks, host)
    }

    fn bands(&self) -> Option<&dyn RunsBands> {
        self.0.bands()
    }

    fn attention(&self) -> Option<&dyn Attends> {
        self.0.attention()
    }

    fn self_test(&self, thorough: bool, host: &Host) -> SelfTest {
        self.0.self_test(thorough, host)
    }

    fn forget_dma_buf(&self, id: u64) {
        self.0.forget_dma_buf(id);
    }
}

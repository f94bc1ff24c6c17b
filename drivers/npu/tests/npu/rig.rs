//! The driver on a simulated board.

use std::sync::Arc;

use ork_conformance::Harness;
use ork_driver_api::{Driver, Host, SelfTest, Workers};
use ork_npu::{Npu, NpuConfig};
use ork_npu_sim::{Board, Profile};

pub const KERNELS: [Profile; 2] = [Profile::Rk3588, Profile::Rk3588Rocket];

/// Runs jobs backwards on the calling thread, but has work cut as for four.
pub struct FourWorkers;

impl Workers for FourWorkers {
    fn threads(&self) -> usize {
        4
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        (0..jobs).rev().for_each(job);
    }
}

pub fn host() -> Host<'static> {
    Host::uninterrupted(&FourWorkers)
}

/// An NPU that has passed its self-test. Dropping it checks that the board saw no violation.
pub struct Rig {
    pub board: Arc<Board>,
    pub npu: Npu,
    pub report: SelfTest,
}

impl Rig {
    pub fn new(profile: Profile) -> Self {
        Self::on(Board::new(profile), &NpuConfig::default())
    }

    pub fn on(board: Arc<Board>, config: &NpuConfig) -> Self {
        let npu = Npu::open(board.clone(), config, None).unwrap();
        let report = npu.self_test(false, &host());
        assert_eq!(report.failure, None, "{report:#?}");
        Self { board, npu, report }
    }

    pub fn harness(&self) -> Harness<'_> {
        Harness::new(&self.npu, &FourWorkers)
    }

    pub fn fact(&self, name: &str) -> String {
        self.npu.describe().facts[name].clone()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.board.assert_clean();
        }
    }
}

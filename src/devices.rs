//! How each accelerator is found and opened.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ork_driver_api::{Decline, Driver};
use ork_tensor::Backend;

use crate::{Board, Config, StartError};

/// How long after start-up an NPU's node may still appear.
const NPU_PATIENCE: Duration = Duration::from_secs(60);

/// The accelerators that a daemon will try. The CPU is always there.
pub struct Devices {
    pub(crate) board: Board,
    pub(crate) npu: Opener,
    pub(crate) vulkan: Opener,
}

pub(crate) struct Opener {
    pub open: Box<dyn Fn() -> Result<Arc<dyn Driver>, Decline> + Send>,
    /// How long to keep trying if it does not open at once.
    pub patience: Duration,
}

impl Opener {
    pub fn new(open: impl Fn() -> Result<Arc<dyn Driver>, Decline> + Send + 'static) -> Self {
        Self { open: Box::new(open), patience: Duration::ZERO }
    }

    fn off(clause: &'static str, why: &str) -> Self {
        let decline = Decline::new(clause, why);
        Self::new(move || Err(decline.clone()))
    }
}

impl Devices {
    /// The machine's own devices, or the simulated board that the configuration names.
    pub fn new(config: &Config) -> Result<Self, StartError> {
        let board = Board::detect(Path::new("/"));
        let mut devices = Self { board, ..Self::none() };
        let _ = config;
        if let Some(why) = &devices.board.npu_off {
            devices.npu = Opener::off("board", why);
        }
        if let Some(why) = &devices.board.vulkan_off {
            devices.vulkan = Opener::off("board", why);
        }
        if devices.board.expects_npu() {
            devices.npu.patience = NPU_PATIENCE;
        }
        Ok(devices)
    }

    /// No accelerator at all.
    pub fn none() -> Self {
        let off = || Opener::off("disabled", "it was left out when the daemon was started");
        Self { board: Board::matching(""), npu: off(), vulkan: off() }
    }

    /// Opens one accelerator in another way. For Ork's own tests; not a stable interface.
    #[doc(hidden)]
    pub fn with(
        self,
        backend: Backend,
        open: impl Fn() -> Result<Arc<dyn Driver>, Decline> + Send + 'static,
    ) -> Self {
        match backend {
            Backend::Npu => Self { npu: Opener::new(open), ..self },
            _ => Self { vulkan: Opener::new(open), ..self },
        }
    }
}

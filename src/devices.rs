//! How each accelerator is found and opened.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ork_driver_api::{Decline, Driver, Kernel};
use ork_npu::{Linux, Npu, NpuConfig};
use ork_tensor::Backend;
use ork_vulkan::{Vulkan, VulkanConfig};

use crate::{Board, Config, StartError};

/// How long after start-up an NPU's node may still appear.
const NPU_PATIENCE: Duration = Duration::from_secs(60);

/// The accelerators that a daemon will try. The CPU is always there.
pub struct Devices {
    pub(crate) board: Board,
    pub(crate) npu: Opener,
    pub(crate) vulkan: Opener,
    /// What stands in for the kernel on a simulated board.
    pub(crate) stand_in: Option<Arc<dyn Kernel>>,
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

    fn npu(kernel: Arc<dyn Kernel>, config: &NpuConfig, state_dir: Option<PathBuf>) -> Self {
        let config = config.clone();
        Self::new(move || Ok(Arc::new(Npu::open(kernel.clone(), &config, state_dir.as_deref())?)))
    }

    fn vulkan(config: &VulkanConfig) -> Self {
        let config = config.clone();
        Self::new(move || Ok(Arc::new(Vulkan::open(&config, cache_dir().as_deref())?)))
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
        devices.npu = Opener::npu(Arc::new(Linux), &config.npu, state_dir());
        devices.vulkan = Opener::vulkan(&config.vulkan);
        if let Some(why) = &devices.board.npu_off {
            devices.npu = Opener::off("board", why);
        }
        if let Some(why) = &devices.board.vulkan_off {
            devices.vulkan = Opener::off("board", why);
        }
        if devices.board.expects_npu() {
            devices.npu.patience = NPU_PATIENCE;
        }
        let Some(name) = &config.simulate else { return Ok(devices) };
        let profile = name.parse().map_err(|_| StartError::UnknownSimulation(name.clone()))?;
        Ok(devices.simulating(ork_npu_sim::Board::new(profile), &config.npu))
    }

    /// Takes the NPU from a simulated board. For Ork's own tests; not a stable interface.
    #[doc(hidden)]
    pub fn simulating(self, board: Arc<dyn Kernel>, config: &NpuConfig) -> Self {
        let npu = Opener { patience: NPU_PATIENCE, ..Opener::npu(board.clone(), config, None) };
        Self { npu, stand_in: Some(board), ..self }
    }

    /// No accelerator at all.
    pub fn none() -> Self {
        let off = || Opener::off("disabled", "it was left out when the daemon was started");
        Self { board: Board::matching(""), npu: off(), vulkan: off(), stand_in: None }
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

/// Where the NPU's self-test keeps its record: systemd's choice, or else the user's own place.
fn state_dir() -> Option<PathBuf> {
    let own = || xdg::BaseDirectories::with_prefix("ork").get_state_home();
    std::env::var_os("STATE_DIRECTORY").map(PathBuf::from).or_else(own)
}

/// Where compiled shaders are kept, chosen in the same way.
fn cache_dir() -> Option<PathBuf> {
    let own = || xdg::BaseDirectories::with_prefix("ork").get_cache_home();
    std::env::var_os("CACHE_DIRECTORY").map(PathBuf::from).or_else(own)
}

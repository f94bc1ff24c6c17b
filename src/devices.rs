//! How each accelerator is found and opened.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ork_driver_api::{Decline, Driver, Kernel};
use ork_npu::{Linux, Npu, NpuConfig};
use ork_tensor::Backend;
use ork_vulkan::{Probed, Vulkan, VulkanConfig};

use crate::{Board, Config, StartError};

/// How long after start-up an NPU's node may still appear.
const NPU_PATIENCE: Duration = Duration::from_secs(60);

/// A longer silence than any driver's own deadlines allow.
const STALL_LIMIT: Duration = Duration::from_secs(60);

/// The accelerators that a daemon will try. The CPU is always there.
pub struct Devices {
    pub(crate) board: Board,
    pub(crate) npu: Opener,
    pub(crate) vulkan: Opener,
    /// What stands in for the kernel on a simulated board.
    pub(crate) stand_in: Option<Arc<dyn Kernel>>,
    /// How long a device may go without progress before it counts as stuck.
    pub(crate) stall_limit: Duration,
}

/// Why a device is being opened.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Occasion {
    /// Nobody asked: the daemon is starting, or trying again after a fault.
    Routine,
    NamedRequest,
    SelfTest,
}

pub(crate) enum NotOpened {
    Unavailable(Decline),
    AwaitsSelfTest(Decline),
    /// It would cost much to open, and serves only requests that name it.
    OnlyByName {
        device: String,
        why: Decline,
    },
}

impl From<Decline> for NotOpened {
    fn from(why: Decline) -> Self {
        Self::Unavailable(why)
    }
}

type OpenFn<T> = Box<dyn Fn(Occasion) -> Result<T, NotOpened> + Send>;

pub(crate) struct Opener {
    /// Finds out whether to open the device, with nothing of it in this process.
    pub probe: OpenFn<()>,
    pub open: OpenFn<Arc<dyn Driver>>,
    /// How long to keep trying if it does not open at once.
    pub patience: Duration,
}

impl Opener {
    pub fn new(open: impl Fn() -> Result<Arc<dyn Driver>, Decline> + Send + 'static) -> Self {
        let (probe, open) = (Box::new(|_| Ok(())), Box::new(move |_| Ok(open()?)));
        Self { probe, open, patience: Duration::ZERO }
    }

    /// A first test may freeze a board, so only its owner's `selftest` opens an untested NPU.
    fn npu(kernel: Arc<dyn Kernel>, config: &NpuConfig, state_dir: Option<PathBuf>) -> Self {
        let config = config.clone();
        let open = move |occasion| -> Result<Arc<dyn Driver>, NotOpened> {
            let state_dir = state_dir.as_deref();
            let unless_asked =
                |is_untested: bool| match is_untested && occasion != Occasion::SelfTest {
                    true => Err(NotOpened::AwaitsSelfTest(Decline::new(
                        "awaits-selftest",
                        "it stays off until its first self-test has passed; to switch it on, run \
                     `ork-client selftest`",
                    ))),
                    false => Ok(()),
                };
            unless_asked(ork_npu::awaits_selftest(&*kernel, &config, state_dir))?;
            let npu = Npu::open(kernel.clone(), &config, state_dir)?;
            // Early in a boot, the NPU may have appeared only after that look at sysfs.
            unless_asked(ork_npu::is_untested(&*kernel, &config, state_dir))?;
            if !kernel.is_simulated() {
                // A self-test follows, perhaps the first on this kernel. If the board freezes,
                // everyone's files should be on the disks.
                nix::unistd::sync();
            }
            Ok(Arc::new(npu))
        };
        Self { probe: Box::new(|_| Ok(())), open: Box::new(open), patience: Duration::ZERO }
    }

    fn vulkan(config: &VulkanConfig) -> Self {
        let [config, same] = [(); 2].map(|()| config.clone());
        let probe = move |occasion| match Vulkan::probe(
            &config,
            cache_dir().as_deref(),
            occasion != Occasion::Routine,
        )? {
            Probed::Working => Ok(()),
            Probed::Software(device) => {
                Err(NotOpened::OnlyByName { why: Vulkan::software_decline(&device), device })
            }
        };
        let open = move || Ok(Arc::new(Vulkan::open_probed(&same, cache_dir().as_deref())?) as _);
        Self { probe: Box::new(probe), ..Self::new(open) }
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
        self.simulating_with_record(board, config, None)
    }

    /// The same, with a folder for the self-test's record.
    #[doc(hidden)]
    pub fn simulating_with_record(
        self,
        board: Arc<dyn Kernel>,
        config: &NpuConfig,
        state_dir: Option<PathBuf>,
    ) -> Self {
        let npu = Opener::npu(board.clone(), config, state_dir);
        Self { npu: Opener { patience: NPU_PATIENCE, ..npu }, stand_in: Some(board), ..self }
    }

    /// Changes when a device counts as stuck. For Ork's own tests; not a stable interface.
    #[doc(hidden)]
    pub fn with_stall_limit(self, stall_limit: Duration) -> Self {
        Self { stall_limit, ..self }
    }

    /// No accelerator at all.
    pub fn none() -> Self {
        let off = || Opener::off("disabled", "it was left out when the daemon was started");
        Self {
            board: Board::matching(""),
            npu: off(),
            vulkan: off(),
            stand_in: None,
            stall_limit: STALL_LIMIT,
        }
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

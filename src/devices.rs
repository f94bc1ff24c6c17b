//! How each accelerator is found and opened.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ork_cpu::Cpu;
use ork_driver_api::{Decline, Driver};
use ork_linux::{Linux, Syscalls};
use ork_npu::{Npu, NpuConfig};
use ork_tensor::Backend;
use ork_vulkan::{Probed, Vulkan, VulkanConfig};

use crate::simulation::BoardCpu;
use crate::{Board, Config, StartError};

/// How long after start-up an NPU's node may still appear.
const NPU_MAY_APPEAR_FOR: Duration = Duration::from_secs(60);

/// A longer silence than any driver's own deadlines allow.
const STALL_LIMIT: Duration = Duration::from_secs(60);

/// The accelerators that a daemon will try. The CPU is always there.
pub struct Devices {
    pub(crate) board: Board,
    pub(crate) npu: Opener,
    pub(crate) vulkan: Opener,
    /// Makes the CPU's driver from its kernels.
    pub(crate) cpu_driver: fn(Arc<Cpu>) -> Arc<dyn Driver>,
    pub(crate) syscalls: Arc<dyn Syscalls>,
    /// How long a device may go without progress before it counts as stuck.
    pub(crate) stall_limit: Duration,
}

/// Why a device is being opened.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OpenReason {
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

type OpenFn<T> = Box<dyn Fn(OpenReason) -> Result<T, NotOpened> + Send>;

pub(crate) struct Opener {
    /// Finds out whether to open the device, with nothing of it in this process.
    pub probe: OpenFn<()>,
    pub open: OpenFn<Arc<dyn Driver>>,
    /// How long to keep trying if it does not open at once.
    pub retry_for: Duration,
}

impl Opener {
    pub fn new(open: impl Fn() -> Result<Arc<dyn Driver>, Decline> + Send + 'static) -> Self {
        let (probe, open) = (Box::new(|_| Ok(())), Box::new(move |_| Ok(open()?)));
        Self { probe, open, retry_for: Duration::ZERO }
    }

    /// A first test may freeze a board, so only its owner's `selftest` opens an untested NPU.
    fn npu(kernel: Arc<dyn Syscalls>, config: &NpuConfig, state_dir: Option<PathBuf>) -> Self {
        let config = config.clone();
        let open = move |reason| -> Result<Arc<dyn Driver>, NotOpened> {
            let state_dir = state_dir.as_deref();
            let unless_asked =
                |is_untested: bool| match is_untested && reason != OpenReason::SelfTest {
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
                rustix::fs::sync();
            }
            Ok(Arc::new(npu))
        };
        Self { probe: Box::new(|_| Ok(())), open: Box::new(open), retry_for: Duration::ZERO }
    }

    fn vulkan(config: &VulkanConfig) -> Self {
        let [config, same] = [(); 2].map(|()| config.clone());
        let probe = move |reason| match Vulkan::probe(
            &config,
            cache_dir().as_deref(),
            reason != OpenReason::Routine,
        )? {
            Probed::Working => Ok(()),
            Probed::Software(device) => {
                Err(NotOpened::OnlyByName { why: Vulkan::software_decline(&device), device })
            }
        };
        let open = move || Ok(Arc::new(Vulkan::open(&same, cache_dir().as_deref())?) as _);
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
            devices.npu.retry_for = NPU_MAY_APPEAR_FOR;
        }
        let Some(name) = &config.simulate else { return Ok(devices) };
        let profile = name.parse().map_err(|_| StartError::UnknownSimulation(name.clone()))?;
        Ok(devices.simulating(ork_npu_sim::Board::new(profile), &config.npu))
    }

    /// Takes the NPU from a simulated board. For Ork's own tests; not a stable interface.
    #[doc(hidden)]
    pub fn simulating(self, board: Arc<dyn Syscalls>, config: &NpuConfig) -> Self {
        self.simulating_with_record(board, config, None)
    }

    /// The same, with a folder for the self-test's record.
    #[doc(hidden)]
    pub fn simulating_with_record(
        self,
        board: Arc<dyn Syscalls>,
        config: &NpuConfig,
        state_dir: Option<PathBuf>,
    ) -> Self {
        let npu = Opener::npu(board.clone(), config, state_dir);
        Self {
            npu: Opener { retry_for: NPU_MAY_APPEAR_FOR, ..npu },
            cpu_driver: |cpu| Arc::new(BoardCpu(cpu)),
            syscalls: board,
            ..self
        }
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
            cpu_driver: |cpu| cpu,
            syscalls: Arc::new(Linux),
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

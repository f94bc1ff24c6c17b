//! Finding the NPU, and deciding whether it is safe to use.
//!
//! Node numbers depend on probe order, and a request means something else to every other DRM
//! driver. So sysfs picks the node, and the driver's name is confirmed before anything is asked.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ork_driver_api::{Decline, Facts};
use ork_linux::Syscalls;

/// How long `rknpu` leaves an idle NPU powered, unless it is told otherwise. `rocket` is quicker.
const USUAL_POWER_OFF_DELAY: Duration = Duration::from_secs(3);

/// The kernel's driver for the NPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelDriver {
    /// Rockchip's, in vendor kernels.
    Rknpu,
    /// Mainline's, from Linux 6.18.
    Rocket,
}

impl fmt::Display for KernelDriver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rknpu => "rknpu",
            Self::Rocket => "rocket",
        })
    }
}

/// An NPU that Ork supports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The driver that has it.
    pub driver: KernelDriver,
    /// Its device node.
    pub node: PathBuf,
    /// The family of its SoC.
    pub soc: &'static str,
    /// How many cores it has.
    pub cores: usize,
}

/// Finds the NPU from sysfs alone, which needs no permission and opens no device.
pub fn locate(kernel: &dyn Syscalls) -> Result<Location, Decline> {
    let sysfs = Sysfs(kernel);
    if let Some((device, node)) = sysfs.find("drm", "renderD", "device/driver", "RKNPU") {
        let device = device.join("device");
        let is_fused =
            sysfs.strings(&device.join("of_node/nvmem-cell-names")).contains(&"cores".into());
        return Ok(Location {
            driver: KernelDriver::Rknpu,
            node: Path::new("/dev/dri").join(node),
            soc: supported_soc(&sysfs.compatible(&device))?,
            cores: if is_fused { 2 } else { 3 },
        });
    }
    if let Some((_, node)) = sysfs.find("accel", "accel", "device", "rknn") {
        let cores = sysfs.rocket_cores();
        let compatible: Vec<_> = cores.iter().flat_map(|core| sysfs.compatible(core)).collect();
        return Ok(Location {
            driver: KernelDriver::Rocket,
            node: Path::new("/dev/accel").join(node),
            soc: supported_soc(&compatible)?,
            cores: cores.len().min(3),
        });
    }
    Err(if sysfs.entries("/sys/class/misc").iter().any(|entry| entry.ends_with("rknpu")) {
        Decline::new(
            "dma-heap-driver",
            "this kernel's rknpu driver is the /dev/rknpu build, which Ork does not support; \
             use a kernel with the DRM build, such as Armbian's",
        )
    } else {
        Decline::new(
            "no-npu",
            "no Rockchip NPU is listed in /sys/class/drm or /sys/class/accel; \
             on an RK3588, check that the kernel has rknpu or rocket and the device tree enables it",
        )
    })
}

/// RK3588 programs finish on other chips without writing anything, or never finish.
fn supported_soc(compatible: &[String]) -> Result<&'static str, Decline> {
    let is = |family: &str| compatible.iter().any(|name| name.starts_with(family));
    let why = if is("rockchip,rk3588-") {
        return Ok("RK3588");
    } else if is("rockchip,rk3576-") {
        "the RK3576's NPU has other registers, and no dependable int32 or fp16 output".into()
    } else if is("rockchip,rk356") || is("rockchip,rknpu") {
        "no matrix program is known to work on the NPU of the RK3562, RK3566 or RK3568".into()
    } else {
        format!("the NPU's device tree node is {compatible:?}, and only the RK3588's is supported")
    };
    Err(Decline::new("unsupported-soc", why))
}

/// The kernel's release, such as `6.1.115-vendor-rk35xx`.
pub fn release(kernel: &dyn Syscalls) -> String {
    let lines = Sysfs(kernel).strings(Path::new("/proc/sys/kernel/osrelease"));
    lines.into_iter().next().unwrap_or_else(|| "unknown".into())
}

/// A name for this run of the kernel.
pub fn boot_id(kernel: &dyn Syscalls) -> Option<String> {
    Sysfs(kernel).strings(Path::new("/proc/sys/kernel/random/boot_id")).pop()
}

/// How long the NPU must be left alone to be sure that it has powered off: the kernel's delay, and
/// a third more for a late timer.
pub fn power_off_time(kernel: &dyn Syscalls, driver: KernelDriver) -> Duration {
    let sysfs = Sysfs(kernel);
    let file = match driver {
        KernelDriver::Rknpu => Some("/sys/kernel/debug/rknpu/delayms".into()),
        KernelDriver::Rocket => {
            sysfs.rocket_cores().pop().map(|core| core.join("power/autosuspend_delay_ms"))
        }
    };
    let milliseconds = file.and_then(|file| sysfs.strings(&file).pop()?.parse::<u16>().ok());
    let delay = milliseconds.map_or(USUAL_POWER_OFF_DELAY, |ms| Duration::from_millis(ms.into()));
    delay + (delay / 3).max(Duration::from_millis(100))
}

/// The present clocks of the NPU, memory, GPU and CPUs, as far as sysfs has them.
pub fn clocks(kernel: &dyn Syscalls) -> Facts {
    let sysfs = Sysfs(kernel);
    let sources = [
        ("/sys/class/devfreq", "cur_freq", "hz"),
        ("/sys/devices/system/cpu/cpufreq", "scaling_cur_freq", "khz"),
    ];
    let mut facts = Facts::new();
    for (folder, file, unit) in sources {
        for entry in sysfs.entries(folder) {
            if let (Some(name), Some(value)) =
                (entry.file_name(), sysfs.strings(&entry.join(file)).pop())
            {
                facts.insert(format!("clock_{unit} {}", name.display()), value);
            }
        }
    }
    facts
}

/// Reads in which a missing file is just empty.
pub struct Sysfs<'a>(pub &'a dyn Syscalls);

impl Sysfs<'_> {
    pub fn entries(&self, folder: &str) -> Vec<PathBuf> {
        self.0.read_dir(Path::new(folder)).unwrap_or_default()
    }

    pub fn rocket_cores(&self) -> Vec<PathBuf> {
        let mut cores = self.entries("/sys/bus/platform/drivers/rocket");
        cores.retain(|entry| entry.extension().is_some_and(|suffix| suffix == "npu"));
        cores
    }

    /// A file's lines, or the items of a device tree list.
    pub fn strings(&self, file: &Path) -> Vec<String> {
        let bytes = self.0.read(file).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        text.split(['\0', '\n']).filter(|item| !item.is_empty()).map(Into::into).collect()
    }

    /// The folder and name of the class's first device whose `link` leads to `target`.
    pub fn find(
        &self,
        class: &str,
        prefix: &str,
        link: &str,
        target: &str,
    ) -> Option<(PathBuf, String)> {
        self.entries(&format!("/sys/class/{class}")).into_iter().find_map(|device| {
            let name = device.file_name()?.to_str().filter(|name| name.starts_with(prefix))?.into();
            self.0.read_link(&device.join(link)).ok()?.ends_with(target).then_some((device, name))
        })
    }

    /// Containers often hide the device tree, but not its copy in `uevent`.
    pub fn compatible(&self, device: &Path) -> Vec<String> {
        let events = self.strings(&device.join("uevent"));
        let copied = events.iter().filter_map(|line| line.strip_prefix("OF_COMPATIBLE_0="));
        let mut names = self.strings(&device.join("of_node/compatible"));
        names.extend(copied.map(Into::into));
        names
    }
}

//! Finding the NPU, and deciding whether it is safe to use.
//!
//! Node numbers depend on probe order, and a request means something else to every other DRM
//! driver. So sysfs picks the node, and the driver's name is confirmed before anything is asked.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, thread};

use ork_driver_api::{Decline, Facts, Kernel};

use super::Device;
use super::abi::{Version, address};
use super::descriptor::Descriptor;
use super::rknpu::Rknpu;
use super::rocket::Rocket;
use crate::NpuConfig;

const OLDEST_SAFE_RKNPU: [i32; 3] = [0, 9, 6];
/// Mainline's node appears with its first core, and a file never sees a core that comes later.
const CORE_PROBE_TIME: Duration = Duration::from_millis(500);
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
pub fn locate(kernel: &dyn Kernel) -> Result<Location, Decline> {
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

/// False only if sysfs shows that [`open`] would decline. A missing IOMMU shows only after opening.
pub fn may_be_usable(kernel: &dyn Kernel, config: &NpuConfig) -> bool {
    let is_too_old = || {
        let version = Sysfs(kernel).strings(Path::new("/sys/module/rknpu/version")).pop()?;
        let numbers: Result<Vec<i32>, _> = version.split('.').map(str::parse).collect();
        Some(<[i32; 3]>::try_from(numbers.ok()?).ok()? < OLDEST_SAFE_RKNPU)
    };
    locate(kernel).is_ok_and(|Location { driver, .. }| {
        driver == KernelDriver::Rocket || config.allow_old_driver || is_too_old() != Some(true)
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

/// Opens the NPU. No job is submitted.
pub fn open(kernel: &Arc<dyn Kernel>, config: &NpuConfig) -> Result<Arc<dyn Device>, Decline> {
    let mut location = locate(kernel.as_ref())?;
    if location.driver == KernelDriver::Rocket && location.cores < 3 && !kernel.is_simulated() {
        thread::sleep(CORE_PROBE_TIME);
        location = locate(kernel.as_ref())?;
    }
    let path = location.node.clone();
    let unusable = |error| explain_open_error(&path, &error);
    let open_node = || {
        let node = Descriptor::open(kernel, &path).map_err(unusable)?;
        let (name, version) = driver_version(&node).map_err(unusable)?;
        if name != location.driver.to_string() {
            let detail = format!("{} belongs to {name:?}, not {}", path.display(), location.driver);
            return Err(Decline::new("wrong-node", detail));
        }
        Ok((node, version))
    };
    let (node, version) = open_node()?;

    if location.driver == KernelDriver::Rocket {
        let mut nodes = vec![node];
        for _ in 1..location.cores {
            nodes.push(open_node()?.0);
        }
        return Ok(Arc::new(Rocket::new(nodes, location, version).map_err(unusable)?));
    }
    if version < OLDEST_SAFE_RKNPU && !config.allow_old_driver {
        let [major, minor, patch] = version;
        let detail = format!(
            "the rknpu driver is {major}.{minor}.{patch}, and those before 0.9.6 are reported to \
             crash; update the kernel, or set npu.allow_old_driver"
        );
        return Err(Decline::new("old-driver", detail));
    }
    let device = Rknpu::new(node, location, version).map_err(unusable)?;
    if !device.identity().has_iommu && !config.allow_no_iommu {
        let detail = "the NPU has no IOMMU, so a wrong address could overwrite any memory; \
                      enable it in the device tree, or set npu.allow_no_iommu";
        return Err(Decline::new("no-iommu", detail));
    }
    Ok(Arc::new(device))
}

fn driver_version(node: &Descriptor) -> io::Result<(String, [i32; 3])> {
    let mut name = [0u8; 32];
    let asked = Version {
        name_len: name.len() as u64,
        name: address(name.as_mut_ptr()),
        ..Default::default()
    };
    // SAFETY: the name has the stated room, and the other strings have length zero.
    let told = unsafe { node.request(asked) }?;
    let len = usize::try_from(told.name_len).map_or(name.len(), |len| len.min(name.len()));
    let version = [told.version_major, told.version_minor, told.version_patchlevel];
    Ok((String::from_utf8_lossy(&name[..len]).into_owned(), version))
}

fn explain_open_error(node: &Path, error: &io::Error) -> Decline {
    let (clause, cure) = match error.raw_os_error() {
        Some(libc::EACCES) => {
            ("no-permission", "the daemon's user must be in the node's group, normally `render`")
        }
        Some(libc::EPERM) => (
            "device-policy",
            "allow the device in the service (DeviceAllow=) or the container, and restart it",
        ),
        Some(libc::ENOENT) => (
            "no-node",
            "sysfs lists it, so it is yet to be created or not passed to this container",
        ),
        _ => ("open-failed", "see the kernel's log"),
    };
    Decline::new(clause, format!("cannot use the NPU at {}: {error}; {cure}", node.display()))
}

/// The kernel's release, such as `6.1.115-vendor-rk35xx`.
pub fn release(kernel: &dyn Kernel) -> String {
    let lines = Sysfs(kernel).strings(Path::new("/proc/sys/kernel/osrelease"));
    lines.into_iter().next().unwrap_or_else(|| "unknown".into())
}

/// A name for this run of the kernel.
pub fn boot_id(kernel: &dyn Kernel) -> Option<String> {
    Sysfs(kernel).strings(Path::new("/proc/sys/kernel/random/boot_id")).pop()
}

/// How long the NPU must be left alone to be sure that it has powered off: the kernel's delay, and
/// a third more for a late timer.
pub fn power_off_time(kernel: &dyn Kernel, driver: KernelDriver) -> Duration {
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
pub fn clocks(kernel: &dyn Kernel) -> Facts {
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
struct Sysfs<'a>(&'a dyn Kernel);

impl Sysfs<'_> {
    fn entries(&self, folder: &str) -> Vec<PathBuf> {
        self.0.read_dir(Path::new(folder)).unwrap_or_default()
    }

    fn rocket_cores(&self) -> Vec<PathBuf> {
        let mut cores = self.entries("/sys/bus/platform/drivers/rocket");
        cores.retain(|entry| entry.extension().is_some_and(|suffix| suffix == "npu"));
        cores
    }

    /// A file's lines, or the items of a device tree list.
    fn strings(&self, file: &Path) -> Vec<String> {
        let bytes = self.0.read(file).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        text.split(['\0', '\n']).filter(|item| !item.is_empty()).map(Into::into).collect()
    }

    /// The folder and name of the class's first device whose `link` leads to `target`.
    fn find(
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
    fn compatible(&self, device: &Path) -> Vec<String> {
        let events = self.strings(&device.join("uevent"));
        let copied = events.iter().filter_map(|line| line.strip_prefix("OF_COMPATIBLE_0="));
        let mut names = self.strings(&device.join("of_node/compatible"));
        names.extend(copied.map(Into::into));
        names
    }
}

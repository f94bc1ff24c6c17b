//! Opening the NPU that has been found, unless its driver is known to be unsafe.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use ork_driver_api::Decline;
use ork_linux::Syscalls;

use super::Device;
use super::abi::{Version, address};
use super::descriptor::Descriptor;
use super::discover::{KernelDriver, Location, Sysfs, locate};
use super::rknpu::Rknpu;
use super::rocket::Rocket;
use crate::NpuConfig;

/// False only if sysfs shows that [`open`] would decline. A missing IOMMU shows only after opening.
pub fn may_be_usable(kernel: &dyn Syscalls, config: &NpuConfig) -> bool {
    let is_too_old = || {
        let version = Sysfs(kernel).strings(Path::new("/sys/module/rknpu/version")).pop()?;
        let numbers: Result<Vec<i32>, _> = version.split('.').map(str::parse).collect();
        Some(<[i32; 3]>::try_from(numbers.ok()?).ok()? < OLDEST_SAFE_RKNPU)
    };
    locate(kernel).is_ok_and(|Location { driver, .. }| {
        driver == KernelDriver::Rocket || config.allow_old_driver || is_too_old() != Some(true)
    })
}

/// Opens the NPU. No job is submitted.
pub fn open(kernel: &Arc<dyn Syscalls>, config: &NpuConfig) -> Result<Arc<dyn Device>, Decline> {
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

const OLDEST_SAFE_RKNPU: [i32; 3] = [0, 9, 6];

/// Mainline's node appears with its first core, and a file never sees a core that comes later.
const CORE_PROBE_TIME: Duration = Duration::from_millis(500);

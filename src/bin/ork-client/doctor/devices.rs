//! The board, its NPU and its GPU, as sysfs shows them. No device is opened.

use std::os::unix::fs::MetadataExt;

use ork_daemon::Board;

use super::Finding;
use crate::machine::Machine;

/// The topic of a finding that every usable NPU has.
pub const NPU_ACCESS: &str = "npu access";
/// The oldest vendor driver that Ork uses.
const OLDEST_RKNPU: [u32; 3] = [0, 9, 6];
const NEWER_KERNEL: &str =
    "install a kernel with rknpu 0.9.6 or later (on Armbian, linux-image-vendor-rk35xx)";
const ROCKET_CORES: &str = "/sys/bus/platform/drivers/rocket";
/// The groups that the service runs with.
const SERVICE_GROUPS: [&str; 3] = ["render", "video", "ork"];

pub fn findings(machine: &Machine) -> Vec<Finding> {
    let profile = Board::detect(&machine.path("/"));
    let model = machine.model().unwrap_or("no device tree".into());
    let kernel = machine.kernel().unwrap_or("unknown".into());
    let mut findings =
        vec![Finding::ok("board", format!("{model}, profile {}, Linux {kernel}", profile.name))];
    match &profile.npu_off {
        Some(reason) => findings.push(Finding::note("npu driver", reason)),
        // Containers often hide the device tree, so an unknown board may still have the NPU.
        None => findings.extend(npu(machine).unwrap_or_else(|| vec![no_driver(machine, &profile)])),
    }
    findings.extend(gpu(machine));
    findings
}

fn npu(machine: &Machine) -> Option<Vec<Finding>> {
    let accel = machine.list("/sys/class/accel").into_iter().find(|name| {
        machine.link(&format!("/sys/class/accel/{name}/device")).is_some_and(|it| it == "rknn")
    });
    Some(if let Some(node) = render_node(machine, "RKNPU") {
        vec![rknpu(machine), access(machine, &node, r#"SUBSYSTEM=="drm", KERNEL=="renderD*""#)]
    } else if let Some(name) = accel {
        vec![
            rocket(machine),
            access(machine, &format!("/dev/accel/{name}"), r#"SUBSYSTEM=="accel""#),
        ]
    } else if machine.path("/sys/class/misc/rknpu").exists() {
        let detail = "this build of rknpu has only /dev/rknpu, and Ork needs its DRM build";
        vec![Finding::problem("npu driver", detail, NEWER_KERNEL)]
    } else {
        return None;
    })
}

fn render_node(machine: &Machine, driver: &str) -> Option<String> {
    let name = machine.list("/sys/class/drm").into_iter().find(|name| {
        let link = machine.link(&format!("/sys/class/drm/{name}/device/driver"));
        name.starts_with("renderD") && link.is_some_and(|link| link == driver)
    });
    name.map(|name| format!("/dev/dri/{name}"))
}

fn rknpu(machine: &Machine) -> Finding {
    let Some(version) = machine.text("/sys/module/rknpu/version") else {
        return Finding::ok("npu driver", "rknpu, whose version only the daemon can read");
    };
    let numbers: Vec<u32> = version.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    if numbers[..] >= OLDEST_RKNPU[..] {
        Finding::ok("npu driver", format!("rknpu {version}"))
    } else {
        let detail = format!("rknpu {version} is older than 0.9.6, and has crashed boards");
        Finding::problem("npu driver", detail, NEWER_KERNEL)
    }
}

fn rocket(machine: &Machine) -> Finding {
    let cores = machine.list(ROCKET_CORES).iter().filter(|name| name.ends_with(".npu")).count();
    let detail = format!(
        "rocket with {cores} cores; it leaves the NPU at 200 MHz, where rknpu runs it at up to 1000"
    );
    Finding::warning("npu driver", detail, format!("for full speed, {NEWER_KERNEL}"))
}

/// The kernel makes a platform device for each node that the device tree enables.
fn no_driver(machine: &Machine, profile: &Board) -> Finding {
    let devices = machine.list("/sys/bus/platform/devices");
    match devices.iter().find(|name| name.ends_with(".npu")) {
        Some(device) => {
            let nodes =
                machine.text(&format!("/sys/bus/platform/devices/{device}/of_node/compatible"));
            let module =
                if nodes.is_some_and(|it| it.contains("rknn-core")) { "rocket" } else { "rknpu" };
            let cure = format!("sudo modprobe {module} && sudo systemctl restart ork");
            Finding::problem("npu driver", format!("no driver has taken {device}"), cure)
        }
        None if !profile.expects_npu() => Finding::note("npu driver", "no Rockchip NPU was found"),
        None => {
            let cure = format!("enable the NPU with a device-tree overlay, or {NEWER_KERNEL}");
            Finding::problem("npu driver", "the device tree does not enable the NPU", cure)
        }
    }
}

/// Whether the service can open a node. Clients never need to.
fn access(machine: &Machine, node: &str, udev_match: &str) -> Finding {
    let Ok(file) = machine.path(node).metadata() else {
        let cure = format!("run the daemon on the host, or give its container --device {node}");
        return Finding::problem(NPU_ACCESS, format!("{node} does not exist"), cure);
    };
    let groups = machine.text("/etc/group").unwrap_or_default();
    let group = groups.lines().find_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
        [name, _, id, ..] if id.parse() == Ok(file.gid()) => Some(name.to_owned()),
        _ => None,
    });
    let (group, mode) = (group.unwrap_or(file.gid().to_string()), file.mode() & 0o777);
    let state = format!("{node} has group {group} and mode {mode:04o}");
    let cure = format!(
        "echo '{udev_match}, GROUP=\"render\", MODE=\"0660\"' | \
         sudo tee /etc/udev/rules.d/99-ork.rules && sudo udevadm control --reload && \
         sudo udevadm trigger --settle && sudo systemctl restart ork"
    );
    if mode & 0o006 == 0o006 {
        Finding::warning(NPU_ACCESS, state + "; any user could take over the kernel", cure)
    } else if mode & 0o060 == 0o060 && SERVICE_GROUPS.contains(&group.as_str()) {
        Finding::ok(NPU_ACCESS, state)
    } else {
        Finding::problem(NPU_ACCESS, state + ", so the service cannot open it", cure)
    }
}

/// A Mali needs the Vulkan driver that matches its kernel driver.
fn gpu(machine: &Machine) -> Option<Finding> {
    let (driver, manifest, cure) = if render_node(machine, "panthor").is_some() {
        ("panthor", "panfrost", "sudo apt install mesa-vulkan-drivers  # Mesa 25.0 or later")
    } else if machine.path("/sys/class/misc/mali0").exists() {
        ("Arm's kbase", "mali", "install libmali g24p0 or later")
    } else {
        render_node(machine, "panfrost")?;
        return Some(Finding::note("gpu driver", "panfrost, whose GPUs have no usable Vulkan"));
    };
    let folders = ["/usr/share/vulkan/icd.d", "/etc/vulkan/icd.d"];
    let found = folders.iter().flat_map(|it| machine.list(it)).find(|name| name.contains(manifest));
    Some(match found {
        Some(manifest) => Finding::ok("gpu driver", format!("{driver}, with {manifest}")),
        None => {
            let detail =
                format!("{driver} has no Vulkan driver; Mali is rarely faster than the CPU");
            Finding { cure: Some(cure.into()), ..Finding::note("gpu driver", detail) }
        }
    })
}

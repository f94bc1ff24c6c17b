//! `doctor` on the sysfs trees of several boards.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use ork_daemon::{Config, Daemon, Devices};
use ork_driver_api::Decline;
use ork_tensor::Backend;
use serde_json::Value;

use crate::{Shell, assert_has, find};

/// A root file system under `board/`.
struct Board(Shell);

impl Board {
    fn new(model: &str, compatible: &str) -> Self {
        let board = Self(Shell::new());
        let gid = board.0.folder.path().metadata().unwrap().gid();
        board
            .file("sys/firmware/devicetree/base/model", &format!("{model}\0"))
            .file("sys/firmware/devicetree/base/compatible", compatible)
            .file("proc/sys/kernel/osrelease", "6.1.115\n")
            .file("etc/group", &format!("render:x:{gid}:\n"))
            .drm("renderD128", "rockchip-drm")
    }

    fn file(self, path: &str, contents: &str) -> Self {
        self.0.write(&format!("board/{path}"), contents);
        self
    }

    fn link(self, path: &str, target: &str) -> Self {
        let path = self.0.path("board").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        symlink(target, path).unwrap();
        self
    }

    fn node(self, path: &str, mode: u32) -> Self {
        let board = self.file(path, "");
        fs::set_permissions(board.0.path("board").join(path), Permissions::from_mode(mode))
            .unwrap();
        board
    }

    fn drm(self, name: &str, driver: &str) -> Self {
        self.link(&format!("sys/class/drm/{name}/device/driver"), &format!("../drivers/{driver}"))
    }

    fn rknpu(self, version: &str) -> Self {
        let board = self.drm("card1", "RKNPU").drm("renderD129", "RKNPU");
        board.file("sys/module/rknpu/version", version).node("dev/dri/renderD129", 0o660)
    }

    fn devfreq(self, name: &str, governor: &str, now: u32, top: u32) -> Self {
        let path = |file| format!("sys/class/devfreq/{name}/{file}");
        self.file(&path("governor"), &format!("{governor}\n"))
            .file(&path("cur_freq"), &format!("{now}000000\n"))
            .file(&path("available_frequencies"), &format!("200000000 {top}000000\n"))
    }

    fn cpufreq(self, governor: &str, limit: u32) -> Self {
        let path = |file| format!("sys/devices/system/cpu/cpufreq/policy4/{file}");
        self.file(&path("scaling_governor"), governor)
            .file(&path("scaling_cur_freq"), &format!("{limit}000\n"))
            .file(&path("scaling_max_freq"), &format!("{limit}000\n"))
            .file(&path("cpuinfo_max_freq"), "2352000\n")
    }

    fn zone(self, index: u8, name: &str, thousandths: &str) -> Self {
        self.file(&format!("sys/class/thermal/thermal_zone{index}/type"), name)
            .file(&format!("sys/class/thermal/thermal_zone{index}/temp"), thousandths)
    }

    /// Checks findings by topic, level and a part of their detail or cure. One is a problem.
    #[track_caller]
    fn finds(&self, expected: &[(&str, &str, &str)]) {
        let (report, _) = self.0.run("doctor --sysroot board --json", 1);
        let report: Value = serde_json::from_str(&report).unwrap();
        for (topic, level, part) in expected {
            let finding = find(&report["findings"], "topic", topic);
            assert_eq!(finding["level"], *level, "{finding}");
            assert_has(&format!("{} {}", finding["detail"], finding["cure"]), part);
        }
    }
}

fn rock_5b() -> Board {
    Board::new("Radxa ROCK 5B", "radxa,rock-5b\0rockchip,rk3588\0")
}

#[test]
fn a_tuned_board_with_a_daemon_has_nothing_to_cure() {
    let board = (rock_5b().rknpu("0.9.10\n").cpufreq("performance\n", 2352))
        .devfreq("dmc", "performance", 2112, 2112)
        .devfreq("fdab0000.npu", "rknpu_ondemand", 1000, 1000)
        .devfreq("fb000000.gpu-mali", "simple_ondemand", 200, 1000)
        .zone(0, "soc-thermal\n", "45307\n")
        .file("sys/class/misc/mali0/dev", "")
        .file("etc/vulkan/icd.d/mali.json", "");
    let text = board.0.text("--simulate rk3588 doctor --sysroot board");
    assert!(!text.contains("cure:"), "{text}");
    for part in ["ROCK 5B, profile RK3588, Linux 6.1.115", "renderD129", "45 °C", "its self-test"]
    {
        assert_has(&text, part);
    }
}

#[test]
fn an_npu_that_the_daemon_cannot_open_is_a_problem() {
    let denied = || Err(Decline::new("denied", "the unit forbids it; restart the service"));
    let devices = Devices::none().with(Backend::Npu, denied);
    let mut board = rock_5b().rknpu("0.9.8");
    board.0.daemon = Some(Daemon::private_on(devices, Config::default()).unwrap());
    board.finds(&[("npu", "problem", r#"forbids it" "restart the service"#), ("cpu", "ok", "")]);
}

#[test]
fn a_stock_vendor_image_is_told_its_governors() {
    let board = (rock_5b().rknpu("0.9.8").cpufreq("ondemand", 2352))
        .devfreq("dmc", "dmc_ondemand", 528, 2112)
        .devfreq("fdab0000.npu", "rknpu_ondemand", 300, 1000);
    board.finds(&[
        ("npu driver", "ok", "rknpu 0.9.8"),
        ("npu access", "ok", "group render"),
        ("cpu clock", "warning", "/sys/devices/system/cpu/cpufreq/policy4/scaling_governor"),
        ("dram clock", "warning", "echo performance | sudo tee /sys/class/devfreq/dmc/governor"),
        ("npu clock", "warning", "300 MHz of 1000 MHz"),
        ("daemon", "problem", "systemctl start ork"),
    ]);
}

#[test]
fn an_old_hot_full_orange_pi() {
    let board = Board::new("Orange Pi 5\x1b[2J", "rockchip,rk3588s-orangepi-5\0rockchip,rk3588\0")
        .rknpu("0.8.2")
        .node("dev/dri/renderD129", 0o666)
        .cpufreq("performance", 1608)
        .zone(0, "soc-thermal", "70000")
        .zone(1, "npu-thermal", "86000")
        .zone(2, "broken", "")
        .file("proc/meminfo", "MemTotal:  4000000 kB\nMemAvailable:  100000 kB\n");
    board.finds(&[
        ("npu driver", "problem", "0.9.6 or later"),
        ("npu access", "warning", "any user"),
        ("cpu clock", "warning", "echo 2352000 | sudo tee"),
        ("temperature", "warning", "86 °C at the hottest sensor, npu-thermal"),
        ("memory", "warning", "smaller model"),
    ]);
    assert_has(&board.0.run("doctor --sysroot board", 1).0, r"Orange Pi 5\u{1b}[2J");
}

#[test]
fn mainline_on_debian_12_has_no_rule_for_the_node() {
    let board = (rock_5b().link("sys/class/accel/accel0/device", "../../../rknn"))
        .link("sys/bus/platform/drivers/rocket/fdab0000.npu", "core")
        .link("sys/bus/platform/drivers/rocket/fdac0000.npu", "core")
        .file("sys/bus/platform/drivers/rocket/bind", "")
        .drm("renderD129", "panthor");
    board.finds(&[("npu access", "problem", "--device /dev/accel/accel0")]);
    board.node("dev/accel/accel0", 0o600).finds(&[
        ("npu driver", "warning", "rocket with 2 cores"),
        ("npu access", "problem", r#"SUBSYSTEM==\"accel\", GROUP=\"render\""#),
        ("gpu driver", "note", "mesa-vulkan-drivers"),
    ]);
}

#[test]
fn a_missing_driver_is_told_from_a_disabled_npu() {
    let rock_5a = Board::new("Radxa ROCK 5A", "radxa,rock-5a\0rockchip,rk3588s\0");
    rock_5a.finds(&[("npu driver", "problem", "device-tree overlay")]);
    let node = "sys/bus/platform/devices/fdab0000.npu/of_node/compatible";
    let unbound = rock_5b().file(node, "rockchip,rk3588-rknn-core\0");
    unbound.finds(&[("npu driver", "problem", "modprobe rocket")]);
    let misc = rock_5b().file("sys/class/misc/rknpu/dev", "");
    misc.finds(&[("npu driver", "problem", "/dev/rknpu")]);
}

#[test]
fn other_machines_are_told_why_the_npu_is_not_used() {
    let rock_4d = Board::new("Radxa ROCK 4D", "radxa,rock-4d\0rockchip,rk3576\0").rknpu("0.9.8");
    let rock_4d = rock_4d.drm("renderD130", "panfrost");
    rock_4d.finds(&[("npu driver", "note", "RK3576"), ("gpu driver", "note", "no usable Vulkan")]);
    Board::new("PC", "").finds(&[("board", "ok", "generic"), ("npu driver", "note", "NPU")]);
}

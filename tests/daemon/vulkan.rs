//! Vulkan that is missing, broken, only in software, or lost in the middle of the work.

mod graphs;
mod paced;

use std::ffi::OsString;
use std::mem::offset_of;
use std::process::Command;
use std::sync::Arc;
use std::{env, fs};

use ash::vk::PhysicalDeviceProperties;
use ork_client::{Backend, BackendState, BackendStatus, Client, Options, WeightType};
use ork_daemon::Devices;
use ork_vulkan::{Vulkan, VulkanConfig};
use tempfile::TempDir;

use crate::extremes::{self, Pace};
use crate::favoured::Favoured;
use crate::hard_numbers;
use crate::memory::many_experts_fit;
use crate::process::Home;
use crate::support::{Known, backend_status, clause, connect, daemon_on, eventually, on, skip};

/// A folder with `fixtures/faulty_vulkan.rs` in it, as `libvulkan.so.1`.
fn faulty_loader() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let mut rustc = Command::new("rustc");
    rustc.args([
        "--edition=2024",
        "--crate-type=cdylib",
        "-Dwarnings",
        "tests/daemon/fixtures/faulty_vulkan.rs",
    ]);
    if let Ok(target) = env::var("CARGO_BUILD_TARGET") {
        let linker = format!("CARGO_TARGET_{}_LINKER", target.to_uppercase().replace('-', "_"));
        rustc.args(["--target", &target]).args(env::var(linker).map(|cc| format!("-Clinker={cc}")));
    }
    assert!(rustc.arg("-o").arg(folder.path().join("libvulkan.so.1")).status().unwrap().success());
    folder
}

/// The library search path with `folder` first.
fn libraries(folder: &TempDir) -> OsString {
    let others = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    env::join_paths([folder.path().into()].into_iter().chain(env::split_paths(&others))).unwrap()
}

/// Whether there is a software device. If not, says that the test is skipped.
fn has_llvmpipe() -> bool {
    let Err(why) = Vulkan::open(&llvmpipe(), None) else { return true };
    skip(&format!("Vulkan: {}", why.detail));
    false
}

/// The loader that `has_llvmpipe` has loaded.
fn real_loader() -> String {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.split_whitespace().find(|word| word.contains("/libvulkan.so")).unwrap().into()
}

/// The environment in which the software device poses as a GPU. See the fixture.
fn as_a_gpu(loader: &TempDir, good_shaders: usize) -> [(&'static str, OsString); 7] {
    let number = |number: usize| number.to_string().into();
    [
        ("LD_LIBRARY_PATH", libraries(loader)),
        ("FAULT", "gpu".into()),
        ("REAL_LOADER", real_loader().into()),
        ("TRIGGER", loader.path().join("trigger").into()),
        ("GOOD_SHADERS", number(good_shaders)),
        ("TYPE_AT", number(offset_of!(PhysicalDeviceProperties, device_type))),
        ("PERIOD_AT", number(offset_of!(PhysicalDeviceProperties, limits.timestamp_period))),
    ]
}

const LLVMPIPE: &str = "device = 'llvmpipe'\ntimeout_ms = 60000\nprobe_timeout_ms = 60000";

fn llvmpipe() -> VulkanConfig {
    toml::from_str(LLVMPIPE).unwrap()
}

fn once(client: &Client, state: BackendState) -> BackendStatus {
    eventually(&format!("Vulkan is {state}"), || {
        backend_status(client, Backend::Vulkan).state == state
    });
    backend_status(client, Backend::Vulkan)
}

#[track_caller]
fn serves_on_the_cpu(config: &str, environment: &[(&str, OsString)], clause: &str, reason: &str) {
    let home = Home::new(config);
    let mut command = home.command();
    command.envs(environment.to_vec());
    let _daemon = home.start_with(command);
    let client = home.connect();
    let given = once(&client, BackendState::Unavailable).reason.unwrap();
    assert!(given.contains(reason), "{given}");
    let known = Known::load(&client, WeightType::Q4_K, 40, 256, 1);
    let report = known.check(17, Options::default());
    assert_eq!(report.backend, Backend::Cpu);
    assert!(
        report.declined.iter().any(|d| d.backend == Backend::Vulkan && d.clause == clause),
        "{report:?}"
    );
    let named = known.weight.matmul_with(&[0f32; 256], Options::default().backend(Backend::Vulkan));
    assert!(named.err().unwrap().to_string().contains(reason));
}

#[test]
fn without_a_loader_the_cpu_serves() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("libvulkan.so.1"), "").unwrap();
    serves_on_the_cpu(
        "",
        &[("LD_LIBRARY_PATH", libraries(&folder))],
        "no-loader",
        "install libvulkan1",
    );
    serves_on_the_cpu("vulkan.enabled = false", &[], "disabled", "vulkan.enabled is false");
}

#[test]
fn a_driver_that_crashes_or_hangs_does_not_take_the_daemon_down() {
    let loader = faulty_loader();
    let faulty = |fault: &str| [("LD_LIBRARY_PATH", libraries(&loader)), ("FAULT", fault.into())];
    serves_on_the_cpu("", &faulty("crash"), "driver-crashed", "SIGABRT");
    serves_on_the_cpu(
        "vulkan.probe_timeout_ms = 200",
        &faulty("hang"),
        "driver-hung",
        "within 200ms",
    );
}

#[test]
fn a_software_device_serves_only_requests_that_name_it() {
    if !has_llvmpipe() {
        return;
    }
    let home = Home::new(&format!("[vulkan]\n{LLVMPIPE}"));
    let daemon = home.start();
    let client = home.connect();
    assert!(once(&client, BackendState::Ready).device.contains("llvmpipe"));
    let known = Known::load(&client, WeightType::Q4_K, 40, 256, 1);
    assert_eq!(clause(&known.check(17, Options::default()), Backend::Vulkan), "software-device");
    // Until it is named, it has compiled nothing and is not even loaded.
    let (usage, files) = (daemon.usage(), fs::read_dir(home.folder()).unwrap());
    assert!(usage.resident_bytes < 32 << 20, "{usage:?}");
    assert!(
        files
            .map(|file| file.unwrap().path())
            .all(|file| !file.to_string_lossy().ends_with(".cache"))
    );
    let named = known.check(1, Options::default().backend(Backend::Vulkan));
    assert_eq!((named.backend, &*named.tactic), (Backend::Vulkan, "gemv"));
    assert!(named.device_seconds.unwrap() > 0.0);
    let unnamed = known.check(17, Options::default());
    assert_eq!(unnamed.backend, Backend::Cpu);
    assert!(unnamed.declined.iter().any(|declined| declined.clause == "software-device"));

    let config = "vulkan.device = 'no such'";
    serves_on_the_cpu(config, &[], "no-device", "does not match vulkan.device");
}

#[test]
fn a_device_lost_on_the_second_fence_falls_back_and_returns() {
    with_faulty_fences(
        "vulkan::a_device_lost_on_the_second_fence_falls_back_and_returns",
        lose_the_device,
    );
}

/// Runs the body of the test with this name once for each way of losing the device.
fn with_faulty_fences(name: &str, body: fn(OsString)) {
    // A library path only counts when a process starts, so the test runs itself again.
    if let Some(trigger) = env::var_os("TRIGGER").filter(|_| env::var_os("REAL_LOADER").is_some()) {
        return body(trigger);
    }
    if !has_llvmpipe() {
        return;
    }
    let (real, loader) = (real_loader(), faulty_loader());
    for fault in ["lose", "stall"] {
        let output = Command::new(env::current_exe().unwrap())
            .args(["--exact", name])
            .env("LD_LIBRARY_PATH", libraries(&loader))
            .envs([("FAULT", fault), ("REAL_LOADER", &real)])
            .env("TRIGGER", loader.path().join("trigger"))
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && text.contains("1 passed"), "{fault}: {text}");
    }
}

fn lose_the_device(trigger: OsString) {
    let open = || Ok(Arc::new(Favoured(Vulkan::open(&llvmpipe(), None)?)) as _);
    let daemon = daemon_on(Devices::none().with(Backend::Vulkan, open), "");
    let client = connect(&daemon);
    once(&client, BackendState::Ready);
    let known = Known::load(&client, WeightType::F16, 40, 256, 1);
    let served_by = || known.check(17, Options::default()).backend;
    eventually("Vulkan has its copy", || served_by() == Backend::Vulkan);

    fs::write(trigger, "").unwrap();
    assert_eq!([served_by(), served_by()], [Backend::Vulkan, Backend::Cpu]);
    let status = backend_status(&client, Backend::Vulkan);
    let cause = if env::var("FAULT").unwrap() == "lose" { "DEVICE_LOST" } else { "did not finish" };
    assert!(status.last_fault.unwrap().contains(cause));
    assert_eq!(status.fallbacks, 1);
    eventually("Vulkan is back", || served_by() == Backend::Vulkan);
}

#[test]
fn a_shader_compiler_that_hangs_at_the_start_delays_nothing() {
    if !has_llvmpipe() {
        return;
    }
    let (loader, home) = (faulty_loader(), Home::new("vulkan.probe_timeout_ms = 600000"));
    fs::write(loader.path().join("trigger"), "").unwrap();
    // With this timeout, a command that waited for the driver would never end.
    let mut status = Command::new(env!("CARGO_BIN_EXE_ork-client"));
    status.args(["--standalone", "status", "--config"]).arg(home.folder().join("ork.toml"));
    status.envs(as_a_gpu(&loader, 1)).env("CACHE_DIRECTORY", home.folder());
    let mut status = crate::process::Process::spawn(status.stdout(std::process::Stdio::null()));
    assert!(status.wait().unwrap().success());

    let config = "vulkan.probe_timeout_ms = 3000";
    serves_on_the_cpu(config, &as_a_gpu(&loader, 1), "driver-hung", "did not answer");
}

#[test]
fn a_gpu_without_a_usable_clock_is_timed_by_the_wall_and_one_that_compiles_holds_nobody_up() {
    let Some(trigger) = env::var_os("TRIGGER").filter(|_| env::var_os("TYPE_AT").is_some()) else {
        // A library path only counts when a process starts, so the test runs itself again.
        return if has_llvmpipe() {
            let loader = faulty_loader();
            let mut test = Command::new(env::current_exe().unwrap());
            let output = test
                .arg("vulkan::a_gpu_without_a_usable_clock")
                .envs(as_a_gpu(&loader, 0))
                .output();
            let text = String::from_utf8(output.unwrap().stdout).unwrap();
            assert!(text.contains("ok. 1 passed"), "{text}");
        };
    };
    let open = || Ok(Arc::new(Favoured(Vulkan::open(&llvmpipe(), None)?)) as _);
    let daemon = daemon_on(Devices::none().with(Backend::Vulkan, open), "");
    let client = connect(&daemon);
    let timed = Known::load(&client, WeightType::F16, 40, 256, 1).check(1, on(Backend::Vulkan));
    assert_eq!(timed.device_seconds, None);

    // The self-test has compiled no shader for this type.
    fs::write(&trigger, "").unwrap();
    let known = Known::load(&client, WeightType::Q5_1, 40, 256, 1);
    eventually("Vulkan has its copy", || {
        let report = known.check(1, Options::default());
        assert_eq!(report.backend, Backend::Cpu);
        clause(&report, Backend::Vulkan) == "not-ready"
    });
    fs::remove_file(trigger).unwrap();
    eventually("Vulkan serves", || known.check(1, Options::default()).backend == Backend::Vulkan);
    let status = backend_status(&client, Backend::Vulkan);
    assert_eq!((status.faults, status.fallbacks), (0, 0));
}

#[test]
fn extreme_shapes_are_answered_or_refused_in_bounded_memory() {
    if !has_llvmpipe() {
        return;
    }
    let home = Home::new(&format!("[vulkan]\n{LLVMPIPE}"));
    many_experts_fit(&home, &home.start(), Backend::Vulkan, 32);
    let pace = Pace { work: 1 << 28, products: 1 << 14 };
    extremes::are_answered_or_refused(&home, &home.start(), Backend::Vulkan, pace);
}

#[test]
fn hard_operands_keep_their_precision() {
    if !has_llvmpipe() {
        return;
    }
    let open = || Ok(Arc::new(Vulkan::open(&llvmpipe(), None)?) as _);
    let daemon = daemon_on(Devices::none().with(Backend::Vulkan, open), "");
    let (client, options) = (connect(&daemon), on(Backend::Vulkan));
    hard_numbers::known_cases_keep_their_precision(&client, options, [64, 128]);
    hard_numbers::random_cases_keep_their_precision(&client, options, 60);
    assert_eq!(backend_status(&client, Backend::Vulkan).faults, 0);
}

//! Tries the driver in a child process, so that one which crashes or hangs takes only that down.
//!
//! The child is this same executable, which finds its request in the environment. So a program that
//! wants a probe calls [`serve_probe_if_child`] at the start of `main`.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{env, io, process, thread};

use ork_driver_api::{Decline, Host, Inline};
use ork_tensor::WeightType;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};

use crate::engine::Engine;
use crate::gpu::Gpu;
use crate::{VulkanConfig, selftest};

/// Holds the child's [`Request`], as JSON.
const REQUEST_VARIABLE: &str = "ORK_VULKAN_PROBE";

static CAN_BE_CHILD: AtomicBool = AtomicBool::new(false);

#[derive(Serialize, Deserialize)]
struct Request {
    config: VulkanConfig,
    cache_dir: Option<PathBuf>,
    tries_software: bool,
}

/// What a probe found, if nothing was wrong.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Probed {
    /// The device compiled shaders and gave right answers.
    Working,
    /// The device of this name is software, and was not tried.
    Software(String),
}

/// What the child reports: a finding, or a clause and its detail.
type Verdict = Result<Probed, (String, String)>;

/// Has a child open the device and run the self-test's products.
pub fn check(
    config: &VulkanConfig,
    cache_dir: Option<&Path>,
    tries_software: bool,
) -> Result<Probed, Decline> {
    if !CAN_BE_CHILD.load(Relaxed) {
        return Err(Decline::new(
            "probe-failed",
            "this program cannot try Vulkan in a child process",
        ));
    }
    // JSON holds only UTF-8. Without the folder, shaders are just compiled twice.
    let cache_dir = cache_dir.filter(|path| path.to_str().is_some()).map(Path::to_owned);
    let verdict = ask_child(&Request { config: config.clone(), cache_dir, tries_software })
        .map_err(|error| {
            Decline::new(
                "probe-failed",
                format!("cannot start a process to try Vulkan in: {error}"),
            )
        })?;
    verdict.map_err(|(clause, detail)| {
        let known = ["no-loader", "no-device", "driver-hung", "driver-crashed"];
        Decline::new(
            known.into_iter().find(|&known| known == clause).unwrap_or("driver-broken"),
            detail,
        )
    })
}

fn ask_child(request: &Request) -> io::Result<Verdict> {
    // The answer comes on the child's standard input, since drivers and layers print to its output.
    let (mut ours, theirs) = UnixStream::pair()?;
    let deadline = Duration::from_millis(request.config.probe_timeout_ms.max(1));
    ours.set_read_timeout(Some(deadline))?;
    // After an upgrade the path names no file, but the kernel still has the running one.
    let program = env::current_exe().ok().filter(|path| path.exists());
    let mut child = Command::new(program.unwrap_or_else(|| "/proc/self/exe".into()))
        .env(REQUEST_VARIABLE, serde_json::to_string(request)?)
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .spawn()?;
    let mut answer = Vec::new();
    let cure = "update the driver, or set vulkan.enabled = false";
    let failure = |clause: &str, what: String| {
        Ok(Err((clause.into(), format!("the Vulkan driver {what}; {cure}"))))
    };
    if let Err(error) = ours.read_to_end(&mut answer) {
        child.kill()?;
        // A process that is stuck in the kernel may never be reaped.
        thread::spawn(move || child.wait());
        return match error.kind() {
            ErrorKind::WouldBlock => {
                failure("driver-hung", format!("did not answer within {deadline:?}"))
            }
            _ => Err(error),
        };
    }
    let status = child.wait()?;
    serde_json::from_slice(&answer)
        .or_else(|_| failure("driver-crashed", format!("crashed when tried ({status})")))
}

/// In a child that was started to try the driver, this does that and exits. Otherwise it notes that
/// this program can be such a child.
pub fn serve_probe_if_child() {
    CAN_BE_CHILD.store(true, Relaxed);
    let Ok(request) = env::var(REQUEST_VARIABLE) else { return };
    let answer = || -> io::Result<()> {
        // The daemon does not wait for a probe when it stops, and a hung one must not stay behind.
        set_parent_process_death_signal(Some(Signal::KILL))?;
        let parent = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        // The parent's timeout starts again with each byte, and JSON may begin with spaces.
        let show_progress = || drop((&parent).write_all(b" "));
        (&parent).write_all(b" ")?;
        let verdict: Verdict = try_device(&serde_json::from_str(&request)?, show_progress)
            .map_err(|decline| (decline.clause.into(), decline.detail));
        (&parent).write_all(&serde_json::to_vec(&verdict)?)
    };
    process::exit(answer().is_err().into())
}

fn try_device(request: &Request, show_progress: impl Fn()) -> Result<Probed, Decline> {
    let software = Gpu::software_name(&request.config)?;
    let types = match software {
        Some(name) if !request.tries_software => return Ok(Probed::Software(name)),
        // It compiles for seconds, and is opened only for a request that is waiting for it.
        Some(_) => &[WeightType::F16],
        None => selftest::USUAL_TYPES,
    };
    let engine = Engine::open(&request.config, request.cache_dir.as_deref())?;
    for &ty in types {
        show_progress();
        selftest::check_products(&engine, ty, &Host::uninterrupted(&Inline)).map_err(|fault| {
            Decline::new("driver-broken", format!("{}: {fault}", engine.caps().name))
        })?;
    }
    Ok(Probed::Working)
}

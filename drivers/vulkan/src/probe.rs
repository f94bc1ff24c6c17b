//! Tries the driver in a child process, so that one which crashes or hangs takes only that down.
//!
//! The child is this same executable. It finds its job in the environment and does it before `main`,
//! so any program that links the driver can host it, test programs included.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, io, process, thread};

use ork_driver_api::{Decline, Host, Inline};
use ork_tensor::WeightType;

use crate::VulkanConfig;
use crate::engine::Engine;
use crate::trial::Trial;

/// Holds the child's configuration, as JSON.
const JOB: &str = "ORK_VULKAN_PROBE";

/// What the child reports: nothing wrong, or a clause and its detail.
type Verdict = Result<(), (String, String)>;

/// Whether a child could open the device and get one product right.
pub fn check(config: &VulkanConfig) -> Result<(), Decline> {
    let verdict = ask_child(config).map_err(|error| {
        Decline::new("probe-failed", format!("cannot start a process to try Vulkan in: {error}"))
    })?;
    verdict.map_err(|(clause, detail)| {
        let known = ["no-loader", "no-device", "driver-hung", "driver-crashed"];
        Decline::new(
            known.into_iter().find(|&known| known == clause).unwrap_or("driver-broken"),
            detail,
        )
    })
}

fn ask_child(config: &VulkanConfig) -> io::Result<Verdict> {
    // The answer comes on the child's standard input, since drivers and layers print to its output.
    let (mut ours, theirs) = UnixStream::pair()?;
    let deadline = Duration::from_millis(config.probe_timeout_ms.max(1));
    ours.set_read_timeout(Some(deadline))?;
    // After an upgrade the path names no file, but the kernel still has the running one.
    let program = env::current_exe().ok().filter(|path| path.exists());
    let mut child = Command::new(program.unwrap_or_else(|| "/proc/self/exe".into()))
        .env(JOB, serde_json::to_string(config)?)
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

#[used]
// SAFETY: the C runtime calls each entry of this section once, before `main`, and this one needs
// nothing that Rust's own start-up provides.
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = serve_if_child;

extern "C" fn serve_if_child() {
    let Ok(job) = env::var(JOB) else { return };
    let answer = || -> io::Result<()> {
        let verdict: Verdict = try_device(&serde_json::from_str(&job)?)
            .map_err(|decline| (decline.clause.into(), decline.detail));
        UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?)
            .write_all(&serde_json::to_vec(&verdict)?)
    };
    process::exit(answer().is_err().into())
}

fn try_device(config: &VulkanConfig) -> Result<(), Decline> {
    let (engine, host) = (Engine::open(config, None)?, Host::uninterrupted(&Inline));
    let product =
        Trial::new(&engine, &host, WeightType::F16, 32, 32).and_then(|trial| trial.run(1, 1));
    product
        .map(drop)
        .map_err(|fault| Decline::new("driver-broken", format!("{}: {fault}", engine.caps().name)))
}

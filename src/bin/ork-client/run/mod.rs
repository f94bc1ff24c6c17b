//! `ork-client run`: starts a program with the plug-ins loaded, and reports what Ork did for it.

mod offloading;
mod plugins;
mod python;
mod report;

use std::fs::{self, File};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus};
use std::{env, io};

use anyhow::{Context, Result, bail};
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use ork_client::{Backend, Client, ConnectOptions};
use ork_daemon::Daemon;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use tempfile::NamedTempFile;

use self::offloading::Offloading;
use self::plugins::Plugins;
use self::python::Hook;
use self::report::Report;
use crate::args::{Global, Run};
use crate::output::complain;
use crate::service::{private_daemon, status_once_the_npu_is_found};

/// Most builds of llama.cpp look for plug-ins only when they parse an option that could name one.
/// This override matches no tensor.
const LOAD_PLUGINS: (&str, &str) = ("LLAMA_ARG_OVERRIDE_TENSOR", "^$=CPU");

/// Runs the program, and ends as it did.
pub fn run(global: &Global, args: &Run) -> Result<ExitCode> {
    let plugins = Plugins::find()?;
    let private = private_daemon(global, None)?;
    let socket = private.as_ref().map(Daemon::socket).or(global.socket.as_deref());
    let socket = socket.map(std::path::absolute).transpose()?;
    // Without a daemon the plug-in says so and the program runs alone, unless a backend was named.
    let options = socket.iter().fold(Client::options(), ConnectOptions::socket);
    let daemon = options.connect().and_then(|client| status_once_the_npu_is_found(&client));
    let daemon_is_up = daemon.is_ok();
    if let Some(backend) = args.route.backend {
        check_available(backend, &daemon?)?;
    } else if let Ok(status) = daemon {
        for backend in status.backends.iter().filter(|backend| backend.awaits_selftest) {
            complain(format!(
                "{}: {}",
                backend.name,
                backend.reason.as_deref().unwrap_or_default()
            ));
        }
    }
    if let Some(path) = &args.report {
        File::options().append(true).create(true).open(path).with_context(|| cannot_write(path))?;
    }
    let tally = NamedTempFile::with_prefix("ork-tally-").context("cannot make a temporary file")?;
    let hook = Hook::write().context("cannot make a temporary folder")?;

    let mut command = Command::new(&args.program[0]);
    if daemon_is_up {
        let offloading = Offloading::of(&args.program, |name| env::var_os(name));
        offloading.notices.iter().for_each(complain);
        offloading.apply(&mut command);
    } else {
        command.args(&args.program[1..]);
    }
    command
        .envs(plugins.ggml.map(|plugin| ("GGML_BACKEND_PATH", plugin)))
        .envs(plugins.onnx_runtime.map(|plugin| ("ORK_ONNX_PLUGIN", plugin)))
        .envs(socket.map(|socket| ("ORK_SOCKET", socket)))
        .env("PYTHONPATH", hook.search_path())
        .env("ORK_TALLY", tally.path());
    let backend = args.route.backend.map_or("auto".into(), |name| name.to_string());
    for prefix in ["ORK_GGML", "ORK_ONNX"] {
        command.env(format!("{prefix}_BACKEND"), &backend);
        command.env(format!("{prefix}_PRECISION"), args.route.precision.to_string());
    }
    command.envs(Some(LOAD_PLUGINS).filter(|(name, _)| env::var_os(name).is_none()));
    let status = supervise(command).with_context(|| format!("cannot run {:?}", args.program[0]))?;

    let report = Report::from_tally(&fs::read_to_string(tally.path())?);
    let text = serde_json::to_string_pretty(&report)? + "\n";
    if let Some(path) = &args.report {
        fs::write(path, &text).with_context(|| cannot_write(path))?;
    }
    // Standard output is the program's.
    if global.json {
        eprint!("{text}");
    } else {
        complain(report.summary());
    }
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// A named backend never falls back, so say now what the first token would find.
fn check_available(backend: Backend, status: &ork_client::Status) -> Result<()> {
    match status.backends.iter().find(|known| known.name == backend) {
        Some(known) if known.state == "unavailable" => {
            bail!("{backend} is unavailable: {}", known.reason.as_deref().unwrap_or_default())
        }
        _ => Ok(()),
    }
}

/// Waits for the program and passes signals on, so that a private daemon outlives it.
fn supervise(mut command: Command) -> io::Result<ExitStatus> {
    let mut signals =
        SignalsInfo::<WithRawSiginfo>::new([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
    // SAFETY: the closure makes one system call, which is allowed between fork and exec.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGTERM)?)) };
    let mut child = command.spawn()?;
    for signal in &mut signals {
        if child.try_wait()?.is_some() {
            break;
        }
        // The terminal's keys reach the program too, and llama.cpp quits at a second Ctrl-C.
        let typed = signal.si_code == libc::SI_KERNEL && signal.si_signo != SIGHUP;
        if signal.si_signo != SIGCHLD && !typed {
            kill(Pid::from_raw(child.id().cast_signed()), Signal::try_from(signal.si_signo)?)?;
        }
    }
    child.wait()
}

//! `ork-client run`: starts a ggml program with the plug-in loaded, and reports what Ork did for it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus};
use std::{env, io};

use anyhow::{Context, Result, bail};
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use ork_client::{Backend, Client, ConnectOptions};
use ork_daemon::Daemon;
use serde::Serialize;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use strum::VariantNames;
use tempfile::NamedTempFile;

use crate::args::{Global, Run};
use crate::output::complain;
use crate::service::{private_daemon, status_once_the_npu_is_found};

const PLUGIN: &str = "libggml-ork.so";
/// Cargo allows no hyphen in a library's name.
const PLUGIN_AS_BUILT: &str = "libggml_ork.so";

/// Most builds of llama.cpp look for plug-ins only when they parse an option that could name one.
/// This override matches no tensor.
const LOAD_PLUGINS: (&str, &str) = ("LLAMA_ARG_OVERRIDE_TENSOR", "^$=CPU");

/// GNU's and LLVM's OpenMP would keep idle threads spinning on the daemon's cores for milliseconds.
const BRIEF_WAITS: [(&str, &str); 2] = [("GOMP_SPINCOUNT", "1000"), ("KMP_BLOCKTIME", "0")];

/// The operations that the daemon ran for the program.
#[derive(Debug, PartialEq, Serialize)]
struct Report {
    ops: BTreeMap<String, u64>,
    tactics: BTreeMap<String, u64>,
}

/// Runs the program, and ends as it did.
pub fn run(global: &Global, args: &Run) -> Result<ExitCode> {
    let plugin = find_plugin()?;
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

    let mut command = Command::new(&args.program[0]);
    command
        .args(&args.program[1..])
        .env("GGML_BACKEND_PATH", plugin)
        .envs(socket.map(|socket| ("ORK_SOCKET", socket)))
        .env("ORK_GGML_BACKEND", args.route.backend.map_or("auto".into(), |name| name.to_string()))
        .env("ORK_GGML_PRECISION", args.route.precision.to_string())
        .env("ORK_GGML_TALLY", tally.path());
    let defaults = BRIEF_WAITS.into_iter().filter(|_| daemon_is_up).chain([LOAD_PLUGINS]);
    command.envs(defaults.filter(|(name, _)| env::var_os(name).is_none()));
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

fn find_plugin() -> Result<PathBuf> {
    let binary = env::current_exe().context("cannot find ork-client's own folder")?;
    let beside = binary.parent().unwrap_or(&binary);
    let installed = beside.parent().unwrap_or(beside).join("lib/ork");
    let folders = [beside, &installed, Path::new("/usr/lib/ork")];
    let places = folders.iter().map(|folder| folder.join(PLUGIN));
    [beside.join(PLUGIN_AS_BUILT)]
        .into_iter()
        .chain(places)
        .find(|path| path.is_file())
        .with_context(|| {
            let [first, second, third] = folders.map(Path::display);
            format!(
                "{PLUGIN} is not in {first}, {second} or {third}; build it with \
             `cargo build --release -p ggml-ork`"
            )
        })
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

impl Report {
    /// Sums the plug-in's lines, each of which is `COUNT BACKEND TACTIC`.
    fn from_tally(tally: &str) -> Self {
        let ops = Backend::VARIANTS.iter().map(|&name| (name.to_owned(), 0)).collect();
        let mut report = Self { ops, tactics: BTreeMap::new() };
        for line in tally.lines() {
            if let [count, backend, tactic] = line.splitn(3, ' ').collect::<Vec<_>>()[..]
                && let Ok(count) = count.parse::<u64>()
            {
                *report.ops.entry(backend.to_owned()).or_default() += count;
                *report.tactics.entry(tactic.to_owned()).or_default() += count;
            }
        }
        report
    }

    fn summary(&self) -> String {
        let total: u64 = self.ops.values().sum();
        if total == 0 {
            return "warning: no operation ran on Ork. Unless a line that begins with `ork:` says \
                    why, the program ran no model, did not load the plug-in, or gave the model to \
                    a GPU (try `--device none`)"
                .to_owned();
        }
        let counts = Backend::VARIANTS.iter().map(|&name| format!("{} on {name}", self.ops[name]));
        format!("{total} operations ran on Ork: {}", counts.collect::<Vec<_>>().join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counts_of_all_processes_add_up() {
        let report = Report::from_tally("007 npu full-k\n010 npu k-split\n001 npu full-k\n");
        assert_eq!(
            serde_json::to_string(&report).unwrap(),
            r#"{"ops":{"cpu":0,"npu":18,"vulkan":0},"tactics":{"full-k":8,"k-split":10}}"#
        );
        assert_eq!(report.summary(), "18 operations ran on Ork: 18 on npu, 0 on vulkan, 0 on cpu");
        assert!(Report::from_tally("").summary().starts_with("warning: no operation"));
    }
}

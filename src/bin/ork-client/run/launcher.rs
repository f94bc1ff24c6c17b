//! The environment in which a program finds the plug-ins and the daemon.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use ork_client::{Backend, BackendState, Client, ConnectOptions, Status};
use ork_daemon::Daemon;
use ork_plugin::{REQUIRE_VARIABLE, is_required, wait_for_daemon};
use tempfile::NamedTempFile;

use super::offloading::Offloading;
use super::python::Hook;
use super::{Ending, Plugins, Report, supervise, unused};
use crate::args::{Global, Launch};
use crate::output::complain;
use crate::service::{private_daemon, status_once_the_npu_is_found};

/// Most builds of llama.cpp look for plug-ins only when they parse an option that could name one.
/// This override matches no tensor.
const LOAD_PLUGINS: (&str, &str) = ("LLAMA_ARG_OVERRIDE_TENSOR", "^$=CPU");

/// Runs one program on Ork, any number of times.
pub struct Launcher<'a> {
    options: &'a Launch,
    /// The program and its arguments.
    program: &'a [OsString],
    plugins: Plugins,
    hook: Hook,
    socket: Option<PathBuf>,
    /// The daemon's status at the start, or why it cannot be reached.
    pub daemon: ork_client::Result<Status>,
    offloading: Offloading,
    _private_daemon: Option<Daemon>,
}

/// One run of the program.
pub struct Launched {
    pub ending: Ending,
    pub report: Report,
}

impl<'a> Launcher<'a> {
    pub fn new(global: &Global, options: &'a Launch, program: &'a [OsString]) -> Result<Self> {
        let plugins = Plugins::find()?;
        let _private_daemon = private_daemon(global, None)?;
        let socket = _private_daemon.as_ref().map(Daemon::socket).or(global.socket.as_deref());
        let socket = socket.map(std::path::absolute).transpose()?;
        let daemon = reach_daemon(socket.as_deref(), options)?;
        if let Some(path) = &options.report {
            File::options()
                .append(true)
                .create(true)
                .open(path)
                .with_context(|| cannot_write(path))?;
        }
        let offloading = match daemon {
            Ok(_) => Offloading::of(program, |name| env::var_os(name)),
            Err(_) => Offloading::unchanged(program),
        };
        offloading.notices.iter().for_each(complain);
        let hook = Hook::write().context("cannot make a temporary folder")?;
        Ok(Self { options, program, plugins, hook, socket, daemon, offloading, _private_daemon })
    }

    /// Runs the program to its end. `adjust` may redirect its streams.
    pub fn run(&self, adjust: impl FnOnce(&mut Command)) -> Result<Launched> {
        let tally =
            NamedTempFile::with_prefix("ork-tally-").context("cannot make a temporary file")?;
        let mut command = self.command();
        adjust(command.env("ORK_TALLY", tally.path()));
        let ending =
            supervise(command).with_context(|| format!("cannot run {:?}", self.program[0]))?;
        let report = Report::from_tally(&fs::read_to_string(tally.path())?);
        if let Some(path) = &self.options.report {
            let text = serde_json::to_string_pretty(&report)? + "\n";
            fs::write(path, text).with_context(|| cannot_write(path))?;
        }
        Ok(Launched { ending, report })
    }

    /// One line on what Ork did in a run, or on why it did nothing.
    pub fn summary(&self, Launched { ending, report }: &Launched) -> String {
        report.summary().unwrap_or_else(|| {
            let option = self.offloading.disabling_option.as_deref();
            let cause = unused::cause(&report.events, option, ending.status, self.program);
            format!("warning: no operation ran on Ork: {cause}")
        })
    }

    fn command(&self) -> Command {
        let Launch { route, priority, name, require, .. } = self.options;
        let mut command = Command::new(&self.program[0]);
        self.offloading.apply(&mut command);
        command
            .envs(self.plugins.ggml.as_ref().map(|plugin| ("GGML_BACKEND_PATH", plugin)))
            .envs(self.plugins.onnx_runtime.as_ref().map(|plugin| ("ORK_ONNX_PLUGIN", plugin)))
            .envs(self.socket.as_ref().map(|socket| ("ORK_SOCKET", socket)))
            .envs(priority.as_ref().map(|priority| ("ORK_PRIORITY", priority)))
            .envs(name.as_ref().map(|name| ("ORK_NAME", name)))
            .envs(require.then_some((REQUIRE_VARIABLE, "1")))
            .envs(Some(LOAD_PLUGINS).filter(|(name, _)| env::var_os(name).is_none()))
            .env("PYTHONPATH", self.hook.search_path());
        let backend = route.backend.map_or("auto".into(), |name| name.to_string());
        for prefix in ["ORK_GGML", "ORK_ONNX"] {
            command.env(format!("{prefix}_BACKEND"), &backend);
            command.env(format!("{prefix}_PRECISION"), route.precision.to_string());
        }
        command
    }
}

/// The outer error ends the command. After the inner one the program runs alone, and its plug-in says why.
fn reach_daemon(socket: Option<&Path>, options: &Launch) -> Result<ork_client::Result<Status>> {
    let connection = socket.iter().fold(Client::options(), ConnectOptions::socket);
    let client = match options.require || is_required() {
        true => Ok(wait_for_daemon(&connection, complain).context("Ork is required")?),
        false => connection.connect(),
    };
    let daemon = client.and_then(|client| status_once_the_npu_is_found(&client));
    if let Some(backend) = options.route.backend {
        let status = daemon?;
        return check_available(backend, &status).map(|()| Ok(status));
    }
    for backend in daemon.iter().flat_map(|status| &status.backends).filter(|it| it.awaits_selftest)
    {
        complain(format!("{}: {}", backend.name, backend.reason.as_deref().unwrap_or_default()));
    }
    Ok(daemon)
}

/// A named backend never falls back, so say now what the first token would find.
fn check_available(backend: Backend, status: &Status) -> Result<()> {
    match status.backends.iter().find(|known| known.name == backend) {
        Some(known) if known.state == BackendState::Unavailable => {
            bail!("{backend} is unavailable: {}", known.reason.as_deref().unwrap_or_default())
        }
        _ => Ok(()),
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

//! The daemon that serves a command: a running one, or a private one in this process.

use std::path::PathBuf;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use ork_client::{Backend, BackendState, BackendStatus, Client, ErrorKind, Options, Status};
use ork_daemon::{Config, Daemon};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::{Handle, Signals};

use crate::args::{Global, Route};

/// How long a report on a private daemon waits for its GPU. A driver may take any time to start.
const BRIEFLY: Duration = Duration::from_secs(2);

/// A session. A private daemon stops when this is dropped.
pub struct Service {
    pub client: Client,
    socket: Option<PathBuf>,
    daemon: Option<Interruptible>,
}

impl Service {
    pub fn connect(global: &Global) -> Result<Self> {
        Self::with_threads(global, None)
    }

    /// `threads` applies to a private daemon.
    pub fn with_threads(global: &Global, threads: Option<usize>) -> Result<Self> {
        let daemon = Interruptible::start(global, threads)?;
        let socket = daemon.as_ref().map(|it| it.socket.clone()).or(global.socket.clone());
        Ok(Self { client: connect(socket.as_ref())?, socket, daemon })
    }

    /// A second session, to watch the daemon while the first waits for it.
    pub fn connect_again(&self) -> Result<Client> {
        connect(self.socket.as_ref())
    }

    /// The status, after giving the devices of a daemon that has only just started a moment.
    pub fn status(&self) -> Result<Status> {
        self.settled_status(if self.daemon.is_some() { BRIEFLY } else { Duration::ZERO })
    }

    /// The status once no device is starting, or after `timeout`.
    pub fn settled_status(&self, timeout: Duration) -> Result<Status> {
        Ok(status_when(&self.client, timeout, |backend| backend.state != BackendState::Starting)?)
    }
}

/// A daemon that this very connection has started may not have looked for its NPU yet.
pub fn status_once_the_npu_is_found(client: &Client) -> ork_client::Result<Status> {
    status_when(client, BRIEFLY, |backend| {
        backend.name != Backend::Npu
            || backend.state != BackendState::Starting
            || !backend.device.is_empty()
    })
}

/// The status once something holds of every backend, or after `timeout`.
fn status_when(
    client: &Client,
    timeout: Duration,
    holds: impl Fn(&BackendStatus) -> bool,
) -> ork_client::Result<Status> {
    let start = Instant::now();
    loop {
        let status = client.status()?;
        if start.elapsed() >= timeout || status.backends.iter().all(&holds) {
            return Ok(status);
        }
        thread::sleep(Duration::from_millis(10));
    }
}

fn connect(socket: Option<&PathBuf>) -> Result<Client> {
    let client = match socket {
        Some(socket) => Client::options().socket(socket).connect(),
        None => Client::connect(),
    };
    client.map_err(|error| match error.kind() {
        ErrorKind::Disconnected => suggest_standalone(&error),
        _ => error.into(),
    })
}

/// The library's own advice is to start the service, which a container cannot follow.
pub fn suggest_standalone(error: &ork_client::Error) -> anyhow::Error {
    anyhow!("{error}. Without systemd, add --standalone for a private daemon")
}

/// A private daemon that Ctrl-C stops in good order, since some kernels do not survive a process
/// that dies with an NPU job in flight. The command then fails, and the signal takes effect here.
struct Interruptible {
    socket: PathBuf,
    signals: Handle,
    owner: Option<JoinHandle<Option<i32>>>,
}

impl Interruptible {
    fn start(global: &Global, threads: Option<usize>) -> Result<Option<Self>> {
        // Before the daemon, whose self-tests already run jobs.
        let signals = global.is_private().then(|| Signals::new([SIGINT, SIGTERM])).transpose()?;
        let Some((mut signals, daemon)) = signals.zip(private_daemon(global, threads)?) else {
            return Ok(None);
        };
        let (socket, handle) = (daemon.socket().to_owned(), signals.handle());
        let owner = thread::spawn(move || {
            let signal = signals.forever().next();
            drop(daemon);
            signal
        });
        Ok(Some(Self { socket, signals: handle, owner: Some(owner) }))
    }
}

impl Drop for Interruptible {
    fn drop(&mut self) {
        self.signals.close();
        if let Some(Ok(Some(signal))) = self.owner.take().map(JoinHandle::join) {
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        }
    }
}

/// Starts a private daemon, if the options ask for one.
pub fn private_daemon(global: &Global, threads: Option<usize>) -> Result<Option<Daemon>> {
    if !global.is_private() {
        return Ok(None);
    }
    let mut config = global.config.as_deref().map(Config::load).transpose()?.unwrap_or_default();
    config.simulate = global.simulate.clone().or(config.simulate);
    config.cpu.threads = threads.or(config.cpu.threads);
    Ok(Some(Daemon::private(config).context("cannot start a private daemon")?))
}

impl From<Route> for Options {
    fn from(Route { backend, precision }: Route) -> Self {
        Self::default().backend(backend).precision(precision)
    }
}

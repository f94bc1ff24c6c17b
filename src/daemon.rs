//! Starting, reconfiguring and stopping a daemon.

use std::net::Shutdown;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use ork_driver_api::Driver;
use ork_tensor::Backend;
use tempfile::TempDir;
use tracing::warn;

use crate::backend::{Job, Keeper, Lane};
use crate::devices::Opener;
use crate::server::{self, Server};
use crate::service::Service;
use crate::{Config, Devices};

/// How long running batches may take to finish before they are cancelled.
const DRAIN: Duration = Duration::from_secs(3);
/// How long a device may then take to come back from its job.
const ABANDON: Duration = Duration::from_secs(20);
/// A longer silence than any driver's own deadlines allow.
const STALLED: Duration = Duration::from_secs(60);
const SETTLE: Duration = Duration::from_secs(120);

/// A running daemon. Dropping it lets running batches finish, within a bound, and stops it.
pub struct Daemon {
    service: Arc<Service>,
    server: Option<Server>,
    keepers: Vec<thread::JoinHandle<()>>,
    socket: PathBuf,
    owns_socket: bool,
    _directory: Option<TempDir>,
}

/// Why a daemon did not start.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
#[non_exhaustive]
pub enum StartError {
    #[error("a daemon is already listening on {}: stop it, or choose another socket", .0.display())]
    AlreadyRunning(PathBuf),
    #[error("cannot listen on {}: {error}; choose another path with --socket", path.display())]
    Listen { path: PathBuf, error: io::Error },
    #[error("there is no simulated board `{0}`: use `rk3588` or `rk3588-rocket`")]
    UnknownSimulation(String),
    #[error("cannot start the daemon: {0}")]
    Io(#[from] io::Error),
}

impl Daemon {
    /// A daemon on a temporary socket, with its devices already opened and tested.
    pub fn private(config: Config) -> Result<Self, StartError> {
        Self::private_on(Devices::new(&config)?, config)
    }

    /// [`Daemon::private`] on the given devices.
    pub fn private_on(devices: Devices, config: Config) -> Result<Self, StartError> {
        let directory = tempfile::Builder::new().prefix("ork-").tempdir()?;
        let mut daemon = Self::listen(&directory.path().join("ork.sock"), devices, &config)?;
        daemon._directory = Some(directory);
        let deadline = Instant::now() + SETTLE;
        daemon.service.lanes.iter().for_each(|lane| lane.settle(deadline));
        Ok(daemon)
    }

    /// A daemon on a new socket. The CPU serves while the other devices are being tested.
    pub fn listen(socket: &Path, devices: Devices, config: &Config) -> Result<Self, StartError> {
        let mut daemon = Self::serve(server::bind(socket)?, devices, config)?;
        (daemon.socket, daemon.owns_socket) = (socket.into(), true);
        Ok(daemon)
    }

    /// A daemon on a socket that is already listening, as systemd passes one.
    pub fn serve(
        listener: UnixListener,
        devices: Devices,
        config: &Config,
    ) -> Result<Self, StartError> {
        const BACKENDS: [Backend; 3] = [Backend::Npu, Backend::Vulkan, Backend::Cpu];
        let channels = BACKENDS.map(|_| mpsc::channel());
        let lanes = std::array::from_fn(|index| {
            Lane::new(index, BACKENDS[index], channels[index].0.clone())
        });
        let service = Arc::new(Service::new(config, devices.board, devices.stand_in, lanes));
        let socket = listener.local_addr()?.as_pathname().map(Path::to_owned).unwrap_or_default();
        let mut daemon = Self {
            service,
            server: None,
            keepers: Vec::new(),
            socket,
            owns_socket: false,
            _directory: None,
        };

        let cpu: Arc<dyn Driver> = daemon.service.cpu.clone();
        let openers = [devices.npu, devices.vulkan, Opener::new(move || Ok(Arc::clone(&cpu)))];
        // The CPU goes first and alone: it must be ready for the first client, and it times itself.
        for (index, (opener, (_, jobs))) in openers.into_iter().zip(channels).enumerate().rev() {
            let service = Arc::clone(&daemon.service);
            let keep = move || Keeper::new(&service, &service.lanes[index], opener).run(&jobs);
            daemon
                .keepers
                .push(thread::Builder::new().name(format!("ork-{}", BACKENDS[index])).spawn(keep)?);
            daemon.service.lane(Backend::Cpu).settle(Instant::now() + SETTLE);
        }
        daemon.server = Some(Server::start(Arc::clone(&daemon.service), listener)?);
        Ok(daemon)
    }

    /// Where it listens.
    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// Takes the limits and the thread count from a new configuration. Devices keep theirs.
    pub fn reload(&self, config: &Config) {
        self.service.set_limits(config.limits);
        self.service.cpu.set_threads(config.cpu.threads);
    }

    /// Whether clients are being accepted and no device is stuck in a job.
    pub fn is_making_progress(&self) -> bool {
        let devices = self.service.lanes.iter().map(|lane| lane.turnstile.stalled_for());
        devices.chain(self.server.as_ref().map(Server::silent_for)).all(|silence| silence < STALLED)
    }

    /// Shuts every session's socket, and waits a while for all threads to end.
    fn wind_down(&self, how: Shutdown, patience: Duration) -> bool {
        for peer in self.service.peers.lock().values() {
            let _ = peer.socket.shutdown(how);
        }
        let deadline = Instant::now() + patience;
        while self.service.sessions.used() > 0
            || !self.keepers.iter().all(thread::JoinHandle::is_finished)
        {
            if Instant::now() > deadline {
                return false;
            }
            thread::sleep(Duration::from_millis(1));
        }
        true
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if self.owns_socket {
            let _ = fs::remove_file(&self.socket);
        }
        self.server = None;
        self.service.begin_stopping();
        self.service.lanes.iter().for_each(|lane| lane.ask(Job::Stop));
        if !self.wind_down(Shutdown::Read, DRAIN) && !self.wind_down(Shutdown::Both, ABANDON) {
            warn!("stopping with a device still busy");
        }
    }
}

//! Starting, reconfiguring and stopping a daemon.

use std::net::Shutdown;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use ork_driver_api::Driver;
use ork_tensor::Backend;
use tempfile::TempDir;
use tracing::warn;

use crate::backend::{Job, Keeper, Lane, StallWatch};
use crate::devices::Opener;
use crate::server::{Server, SocketFile};
use crate::service::Service;
use crate::{Config, Devices, allocator};

/// How long running batches may take to finish before they are cancelled.
const DRAIN: Duration = Duration::from_secs(3);
/// How long a device may then take to come back from its job.
const ABANDON: Duration = Duration::from_secs(20);
const TIDY_EVERY: Duration = Duration::from_secs(2);
const SETTLE: Duration = Duration::from_secs(120);

/// A running daemon. Dropping it lets running batches finish, within a bound, and stops it.
pub struct Daemon {
    service: Arc<Service>,
    server: Option<Server>,
    keepers: Vec<(Backend, thread::JoinHandle<()>)>,
    /// Dropping this stops the thread that frees what is no longer needed.
    tidier: Option<mpsc::Sender<()>>,
    stall_limit: Duration,
    socket: PathBuf,
    socket_file: Option<SocketFile>,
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
    /// A daemon on a temporary socket, with its NPU already opened and tested. A GPU's driver may
    /// take any time to start, so that joins when it is ready.
    pub fn private(config: Config) -> Result<Self, StartError> {
        Self::settled(Devices::new(&config)?, &config, &[Backend::Npu])
    }

    /// A daemon on a temporary socket, with all the given devices opened and tested.
    pub fn private_on(devices: Devices, config: Config) -> Result<Self, StartError> {
        Self::settled(devices, &config, &[Backend::Npu, Backend::Vulkan])
    }

    fn settled(devices: Devices, config: &Config, awaited: &[Backend]) -> Result<Self, StartError> {
        let directory = tempfile::Builder::new().prefix("ork-").tempdir()?;
        let mut daemon = Self::listen(&directory.path().join("ork.sock"), devices, config)?;
        daemon._directory = Some(directory);
        let deadline = Instant::now() + SETTLE;
        awaited.iter().for_each(|&backend| daemon.service.lane(backend).settle(deadline));
        Ok(daemon)
    }

    /// A daemon on a new socket. The CPU serves while the other devices are being tested.
    pub fn listen(socket: &Path, devices: Devices, config: &Config) -> Result<Self, StartError> {
        let (file, listener) = SocketFile::bind(socket)?;
        let mut daemon = Self::serve(listener, devices, config)?;
        (daemon.socket, daemon.socket_file) = (socket.into(), Some(file));
        Ok(daemon)
    }

    /// A daemon on a socket that is already listening, as systemd passes one.
    pub fn serve(
        listener: UnixListener,
        devices: Devices,
        config: &Config,
    ) -> Result<Self, StartError> {
        const BACKENDS: [Backend; 3] = [Backend::Npu, Backend::Vulkan, Backend::Cpu];
        allocator::use_one_heap();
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
            tidier: None,
            stall_limit: devices.stall_limit,
            socket,
            socket_file: None,
            _directory: None,
        };

        let cpu: Arc<dyn Driver> = daemon.service.cpu.clone();
        let openers = [devices.npu, devices.vulkan, Opener::new(move || Ok(Arc::clone(&cpu)))];
        // The CPU goes first and alone: it must be ready for the first client, and it times itself.
        for (index, (opener, (_, jobs))) in openers.into_iter().zip(channels).enumerate().rev() {
            let service = Arc::clone(&daemon.service);
            let keep = move || Keeper::new(&service, &service.lanes[index], opener).run(&jobs);
            let keeper =
                thread::Builder::new().name(format!("ork-{}", BACKENDS[index])).spawn(keep)?;
            daemon.keepers.push((BACKENDS[index], keeper));
            daemon.service.lane(Backend::Cpu).settle(Instant::now() + SETTLE);
        }
        // Freeing a device's copies may block in its kernel, so the control thread must not do it.
        let ((stop, stopped), service) = (mpsc::channel(), Arc::clone(&daemon.service));
        let tidy = move || {
            while stopped.recv_timeout(TIDY_EVERY) == Err(mpsc::RecvTimeoutError::Timeout) {
                service.tidy();
            }
        };
        thread::Builder::new().name("ork-tidy".into()).spawn(tidy)?;
        daemon.tidier = Some(stop);
        let stalls = StallWatch::new(daemon.stall_limit);
        daemon.server = Some(Server::start(Arc::clone(&daemon.service), listener, stalls)?);
        Ok(daemon)
    }

    /// Where it listens.
    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// Takes the limits and the thread count from a new configuration. Devices keep theirs.
    pub fn reload(&self, config: &Config) {
        self.service.set_limits(config);
        self.service.cpu.set_threads(config.cpu.threads);
    }

    /// Whether clients are being accepted and the CPU is not stuck in a job. An accelerator that is
    /// stuck gets quarantined instead.
    pub fn is_making_progress(&self) -> bool {
        let cpu = self.service.lane(Backend::Cpu).turnstile.stalled_for();
        self.server.iter().map(Server::silent_for).chain([cpu]).all(|it| it < self.stall_limit)
    }

    /// Shuts every session's socket, and waits a while for the sessions and the devices to finish.
    fn wind_down(&self, how: Shutdown, patience: Duration) -> bool {
        for peer in self.service.peers.lock().values() {
            let _ = peer.socket.shutdown(how);
        }
        let is_done = |(backend, keeper): &(Backend, thread::JoinHandle<()>)| {
            keeper.is_finished() || self.service.lane(*backend).is_probing.load(SeqCst)
        };
        let deadline = Instant::now() + patience;
        while self.service.sessions.used() > 0 || !self.keepers.iter().all(is_done) {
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
        self.socket_file = None;
        self.server = None;
        self.tidier = None;
        self.service.begin_stopping();
        self.service.lanes.iter().for_each(|lane| lane.ask(Job::Stop));
        if !self.wind_down(Shutdown::Read, DRAIN) && !self.wind_down(Shutdown::Both, ABANDON) {
            warn!("stopping with a device still busy");
        }
    }
}

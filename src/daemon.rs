//! Starting, reconfiguring and stopping a daemon.

use std::net::Shutdown;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use ork_tensor::Backend;
use tempfile::TempDir;
use tracing::warn;

use crate::devices::Opener;
use crate::processor::{DeviceRequest, Processor};
use crate::server::{Server, SocketFile};
use crate::service::Service;
use crate::supervisor::{StallWatch, Supervisor};
use crate::{Config, Devices, StartError, allocator};

/// How long running batches may take to finish before they are cancelled.
const LONGEST_LAST_RUN: Duration = Duration::from_secs(3);
/// How long a device may then take to come back from its job.
const LONGEST_LAST_JOB: Duration = Duration::from_secs(20);
const CLEANING_INTERVAL: Duration = Duration::from_secs(2);
const LONGEST_TEST: Duration = Duration::from_secs(120);

/// A running daemon. Dropping it lets running batches finish, within a bound, and stops it.
pub struct Daemon {
    service: Arc<Service>,
    server: Option<Server>,
    supervisors: Vec<(Backend, thread::JoinHandle<()>)>,
    /// Dropping this stops the thread that frees what is no longer needed.
    cleaner: Option<mpsc::Sender<()>>,
    stall_limit: Duration,
    socket: PathBuf,
    socket_file: Option<SocketFile>,
    _directory: Option<TempDir>,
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
        let deadline = Instant::now() + LONGEST_TEST;
        awaited
            .iter()
            .for_each(|&backend| daemon.service.processor(backend).wait_until_tested(deadline));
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
        let processors = std::array::from_fn(|index| {
            Processor::new(index, BACKENDS[index], channels[index].0.clone())
        });
        let service = Arc::new(Service::new(config, devices.board, devices.syscalls, processors));
        let socket = listener.local_addr()?.as_pathname().map(Path::to_owned).unwrap_or_default();
        let mut daemon = Self {
            service,
            server: None,
            supervisors: Vec::new(),
            cleaner: None,
            stall_limit: devices.stall_limit,
            socket,
            socket_file: None,
            _directory: None,
        };

        let cpu = (devices.cpu_driver)(Arc::clone(&daemon.service.cpu));
        let openers = [devices.npu, devices.vulkan, Opener::new(move || Ok(Arc::clone(&cpu)))];
        // The CPU goes first and alone: it must be ready for the first client, and it times itself.
        for (index, (opener, (_, requests))) in openers.into_iter().zip(channels).enumerate().rev()
        {
            let service = Arc::clone(&daemon.service);
            let supervise = move || {
                Supervisor::new(&service, &service.processors[index], opener).run(&requests)
            };
            let supervisor =
                thread::Builder::new().name(format!("ork-{}", BACKENDS[index])).spawn(supervise)?;
            daemon.supervisors.push((BACKENDS[index], supervisor));
            daemon.service.processor(Backend::Cpu).wait_until_tested(Instant::now() + LONGEST_TEST);
        }
        // Freeing a device's copies may block in its kernel, so the control thread must not do it.
        let ((stop, stopped), service) = (mpsc::channel(), Arc::clone(&daemon.service));
        let free_unused = move || {
            while stopped.recv_timeout(CLEANING_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
                service.free_unused();
            }
        };
        thread::Builder::new().name("ork-clean".into()).spawn(free_unused)?;
        daemon.cleaner = Some(stop);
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
        let cpu = self.service.processor(Backend::Cpu).queue.stalled_for();
        self.server.iter().map(Server::silent_for).chain([cpu]).all(|it| it < self.stall_limit)
    }

    /// Shuts every session's socket, and waits a while for the sessions and the devices to finish.
    fn wind_down(&self, how: Shutdown, timeout: Duration) -> bool {
        for peer in self.service.peers.lock().values() {
            let _ = peer.socket.shutdown(how);
        }
        let is_done = |(backend, supervisor): &(Backend, thread::JoinHandle<()>)| {
            supervisor.is_finished() || self.service.processor(*backend).is_probing.load(SeqCst)
        };
        let deadline = Instant::now() + timeout;
        while self.service.sessions.used() > 0 || !self.supervisors.iter().all(is_done) {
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
        self.cleaner = None;
        self.service.begin_stopping();
        self.service.processors.iter().for_each(|processor| processor.ask(DeviceRequest::Stop));
        if !self.wind_down(Shutdown::Read, LONGEST_LAST_RUN)
            && !self.wind_down(Shutdown::Both, LONGEST_LAST_JOB)
        {
            warn!("stopping with a device still busy");
        }
    }
}

//! The real `ork-daemon`, in a folder of its own.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::{fs, io};

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use ork_client::{BackendState, Client};
use tempfile::TempDir;

use crate::support::eventually;
use crate::usage::Usage;

/// A socket's folder, a configuration and a log, which outlive any one daemon.
pub struct Home(TempDir);

pub struct Process(Child);

impl Home {
    pub fn new(config: &str) -> Self {
        let home = Self(tempfile::tempdir().unwrap());
        home.configure(config);
        home
    }

    pub fn configure(&self, config: impl AsRef<[u8]>) {
        fs::write(self.0.path().join("ork.toml"), config).unwrap();
    }

    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    pub fn socket(&self) -> PathBuf {
        self.0.path().join("run/ork.sock")
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.0.path().join("log")).unwrap()
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ork-daemon"));
        command
            .current_dir(self.0.path())
            .args(["--config", "ork.toml", "--socket"])
            .arg(self.socket());
        command.env_remove("JOURNAL_STREAM").env_remove("NOTIFY_SOCKET");
        command.env("STATE_DIRECTORY", self.0.path()).env("CACHE_DIRECTORY", self.0.path());
        command
    }

    /// `ork-client`, pointed at this socket.
    pub fn ork_client(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ork-client"));
        command.arg("--socket").arg(self.socket());
        command
    }

    pub fn start(&self) -> Process {
        self.start_with(self.command())
    }

    /// Starts it with a resource limit.
    pub fn start_under(&self, resource: Resource, limit: u64) -> Process {
        let mut command = self.command();
        // SAFETY: the hook makes one system call.
        unsafe { command.pre_exec(move || Ok(setrlimit(resource, limit, limit)?)) };
        self.start_with(command)
    }

    pub fn start_with(&self, mut command: Command) -> Process {
        let log = fs::File::create(self.0.path().join("log")).unwrap();
        let process = Process::spawn(command.stderr(log));
        eventually("the daemon listens", || self.log().contains("listening on"));
        process
    }

    /// A client of a daemon that has finished opening its devices, which takes memory and descriptors.
    pub fn connect_when_settled(&self) -> Client {
        let client = self.connect();
        let backends = || client.status().unwrap().backends;
        eventually("no device is starting", || {
            backends().iter().all(|b| b.state != BackendState::Starting)
        });
        client
    }

    pub fn connect(&self) -> Client {
        Client::options().socket(self.socket()).connect().unwrap()
    }
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    pub fn usage(&self) -> Usage {
        Usage::of(self.0.id())
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id().cast_signed())
    }

    /// Lets it map only this much more than it has now.
    pub fn cap_address_space(&self, spare: usize) {
        let limit = Some((self.usage().address_space + spare) as u64);
        let pid = rustix::process::Pid::from_child(&self.0);
        let limit = rustix::process::Rlimit { current: limit, maximum: limit };
        rustix::process::prlimit(Some(pid), rustix::process::Resource::As, limit).unwrap();
    }

    /// Returns once it has really stopped.
    pub fn stop(&self) {
        self.signal(Signal::SIGSTOP);
        waitpid(self.pid(), Some(WaitPidFlag::WUNTRACED)).unwrap();
    }

    pub fn has_exited(&mut self) -> bool {
        self.0.try_wait().unwrap().is_some()
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        eventually("the daemon exits", || self.has_exited());
        self.0.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

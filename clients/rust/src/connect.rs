//! Opening a session.

use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, io};

use ork_protocol::{DEFAULT_SOCKET, ErrorKind, Hello, Priority, Reply, Request};

use crate::connection::Connection;
use crate::{Client, Error, Result, fork};

/// How to connect. Start from [`Client::options`].
#[derive(Clone, Debug)]
pub struct ConnectOptions {
    socket: PathBuf,
    name: String,
    priority: Option<Priority>,
    timeout: Duration,
    mailbox: bool,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        let program = PathBuf::from(env::args_os().next().unwrap_or_default());
        let name =
            variable("ORK_NAME").unwrap_or_else(|| program.file_name().unwrap_or_default().into());
        Self {
            socket: env::var_os("ORK_SOCKET").unwrap_or_else(|| DEFAULT_SOCKET.into()).into(),
            name: name.to_string_lossy().into_owned(),
            priority: None,
            timeout: Duration::from_secs(10),
            mailbox: true,
        }
    }
}

impl ConnectOptions {
    /// The daemon's socket. By default `ORK_SOCKET`, or else `/run/ork/ork.sock`.
    pub fn socket(self, socket: impl Into<PathBuf>) -> Self {
        Self { socket: socket.into(), ..self }
    }

    /// What `status` calls this client. By default `ORK_NAME`, or else the program's name.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// This client's share of a busy device. By default `ORK_PRIORITY`, or else normal.
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority: Some(priority), ..self }
    }

    /// How long the daemon has to answer the greeting. By default 10 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Whether calls may go through shared memory, which is faster but spins briefly. On by default.
    pub fn mailbox(self, mailbox: bool) -> Self {
        Self { mailbox, ..self }
    }

    /// Opens a session.
    pub fn connect(&self) -> Result<Client> {
        let priority = self.priority.map_or_else(priority_from_environment, Ok)?;
        fork::watch()?;
        let connection = UnixStream::connect(&self.socket).and_then(Connection::new);
        let mut connection = connection.map_err(|error| unreachable(&self.socket, &error))?;
        // Under socket activation `connect` succeeds with nobody there.
        connection.set_deadline(Instant::now().checked_add(self.timeout));
        let hello = Hello { version: ork_protocol::VERSION, name: self.name.clone(), priority };
        let operators = match connection.call(&Request::Hello(hello), None)? {
            Reply::Welcome(welcome) => welcome.operators,
            reply => return Err(Error::unexpected(&reply)),
        };
        connection.set_deadline(None);
        if self.mailbox {
            connection.open_mailbox()?;
        }
        Ok(Client::new(connection, operators))
    }
}

/// Compose files and units often set a variable to nothing.
fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

fn priority_from_environment() -> Result<Priority> {
    let Some(value) = variable("ORK_PRIORITY") else { return Ok(Priority::Normal) };
    value.to_string_lossy().parse().map_err(|_| {
        let message =
            format!("ORK_PRIORITY is {value:?}, but must be interactive, normal or batch");
        Error::new(ErrorKind::Invalid, message)
    })
}

fn unreachable(socket: &Path, error: &io::Error) -> Error {
    let cure = match error.kind() {
        io::ErrorKind::PermissionDenied => {
            "join the group `ork` (`sudo usermod -aG ork $USER`) and log in again"
        }
        _ => "start the daemon (`sudo systemctl start ork`), or set ORK_SOCKET to its socket",
    };
    Error::new(
        ErrorKind::Disconnected,
        format!("cannot connect to {}: {error}; {cure}", socket.display()),
    )
}

impl Client {
    /// Connects with the default options.
    pub fn connect() -> Result<Self> {
        Self::options().connect()
    }

    /// The default options, to be changed before connecting.
    pub fn options() -> ConnectOptions {
        ConnectOptions::default()
    }
}

//! Opening a session.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io, process};

use ork_protocol::mailbox::{self, End, Mailbox};
use ork_protocol::{
    Channel, ChannelError, DEFAULT_SOCKET, ErrorKind, Hello, Priority, Reply, Request, SharedMemory,
};

use crate::{Client, Error, Result};

/// How to connect. Start from [`Client::options`].
#[derive(Clone, Debug)]
pub struct ConnectOptions {
    socket: PathBuf,
    name: String,
    priority: Priority,
    timeout: Duration,
    mailbox: bool,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        let program = PathBuf::from(env::args_os().next().unwrap_or_default());
        Self {
            socket: env::var_os("ORK_SOCKET").unwrap_or_else(|| DEFAULT_SOCKET.into()).into(),
            name: program.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            priority: Priority::Normal,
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

    /// What `status` calls this client. By default the program's name.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// This client's share of a busy device.
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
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
        let unreachable = |error| unreachable(&self.socket, &error);
        let socket = UnixStream::connect(&self.socket).map_err(unreachable)?;
        // Under socket activation `connect` succeeds with nobody there.
        socket.set_read_timeout(Some(self.timeout)).map_err(unreachable)?;
        let mut connection =
            Connection { channel: Channel::new(socket), owner: process::id(), lost: None };
        let hello = Hello {
            version: ork_protocol::VERSION,
            name: self.name.clone(),
            priority: self.priority,
        };
        match connection.call(&Request::Hello(hello), None)? {
            Reply::Welcome(_) => {}
            reply => return Err(Error::unexpected(&reply)),
        }
        connection.channel.socket().set_read_timeout(None).map_err(unreachable)?;
        if self.mailbox {
            connection.open_mailbox()?;
        }
        Ok(Client::new(connection))
    }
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

/// A session's channel, which stays unusable once it has failed.
#[derive(Debug)]
pub(crate) struct Connection {
    channel: Channel,
    /// A forked child shares the socket, and would take its parent's replies.
    owner: u32,
    lost: Option<Error>,
}

impl Connection {
    pub fn call(&mut self, request: &Request, fd: Option<BorrowedFd>) -> Result<Reply> {
        if let Some(error) = &self.lost {
            return Err(error.clone());
        }
        if process::id() != self.owner {
            return Err(Error::new(
                ErrorKind::Disconnected,
                "this client belongs to the parent process: connect again",
            ));
        }
        let reply = match self.channel.send(request, fd) {
            // A daemon that turns a connection away says why before it closes the socket.
            Err(ChannelError::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
                self.channel.receive()
            }
            sent => sent.and_then(|()| self.channel.receive()),
        };
        match reply {
            Ok((Reply::Refused(refusal), _)) => Err(Error(refusal)),
            Ok((reply, _)) => Ok(reply),
            Err(error) => Err(self.lost.insert(lost(&error)).clone()),
        }
    }

    fn open_mailbox(&mut self) -> Result<()> {
        let fd = SharedMemory::new_memfd(mailbox::BYTES).map_err(Error::memory)?;
        let mailbox = Mailbox::map(fd.as_fd(), End::Client).map_err(Error::memory)?;
        self.call(&Request::OpenMailbox {}, Some(fd.as_fd()))?;
        self.channel.attach(mailbox);
        Ok(())
    }
}

fn lost(error: &ChannelError) -> Error {
    match error {
        ChannelError::Io(error) if error.kind() == io::ErrorKind::WouldBlock => Error::new(
            ErrorKind::Disconnected,
            "the daemon did not answer in time: see `systemctl status ork`",
        ),
        ChannelError::Io(_) => Error::new(
            ErrorKind::Disconnected,
            "the daemon closed the connection: see `journalctl -u ork`",
        ),
        error => Error::new(ErrorKind::Protocol, error),
    }
}

//! The daemon that serves a command: a running one, or a private one in this process.

use anyhow::{Context, Result, anyhow};
use ork_client::{Client, ErrorKind, Options};
use ork_daemon::{Config, Daemon};

use crate::args::{Global, Route};

/// A session. A private daemon stops when this is dropped.
pub struct Service {
    pub client: Client,
    _daemon: Option<Daemon>,
}

impl Service {
    pub fn connect(global: &Global) -> Result<Self> {
        Self::with_threads(global, None)
    }

    /// `threads` applies to a private daemon.
    pub fn with_threads(global: &Global, threads: Option<usize>) -> Result<Self> {
        let daemon = private_daemon(global, threads)?;
        let client = match daemon.as_ref().map(Daemon::socket).or(global.socket.as_deref()) {
            Some(socket) => Client::options().socket(socket).connect(),
            None => Client::connect(),
        };
        let client = client.map_err(|error| match error.kind() {
            ErrorKind::Disconnected => anyhow!("{error} (--standalone needs no daemon)"),
            _ => error.into(),
        })?;
        Ok(Self { client, _daemon: daemon })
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

//! Why a daemon did not start.

use std::io;
use std::path::PathBuf;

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

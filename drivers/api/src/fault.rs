//! The ways in which planned work can fail.

use crate::Cancelled;

/// Why a driver did not finish. The variant tells the daemon what to do next.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The client has gone, or the daemon is stopping.
    #[error("cancelled")]
    Cancelled,
    /// No room just now. Another driver takes the work, and this one stays in use.
    #[error("out of memory: {0}")]
    Memory(String),
    /// The driver must first prepare something slow, and the [`Host`](crate::Host) does not let it
    /// wait. Another driver takes the work, and this one stays in use.
    #[error("{0}")]
    NotReady(String),
    /// The operands hold numbers that the device must not be given. Another driver takes the work,
    /// and this one stays in use.
    #[error("{0}")]
    Unsuited(String),
    /// The device failed or miscalculated, and cannot write to the outputs any more. Another
    /// driver takes the work, and this one is quarantined.
    #[error("{0}")]
    Device(String),
    /// The device failed and may still write to the client's outputs, so nothing may fall back
    /// into them or reply about them. The session is closed.
    #[error("{0}; the device may still write to the output")]
    Runaway(String),
}

impl From<Cancelled> for Fault {
    fn from(Cancelled: Cancelled) -> Self {
        Self::Cancelled
    }
}

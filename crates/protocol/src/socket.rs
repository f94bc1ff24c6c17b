//! Waiting on the socket, in a way that a client can give up.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Instant;

use rustix::io::Errno;

/// When to stop waiting for a peer that has not answered.
///
/// It is consulted whenever a signal arrives or the socket's own timeout passes, so that timeout
/// sets how quickly a wait can end.
#[derive(Clone, Copy, Debug)]
pub struct WaitPolicy {
    /// After this the wait fails with `WouldBlock`.
    pub deadline: Option<Instant>,
    /// If this returns true the wait fails with `Interrupted`.
    pub is_interrupted: fn() -> bool,
}

/// A stream, and how to wait on it. Without a policy, signals are ignored and a timeout is final.
#[derive(Clone, Copy, Debug)]
pub struct Socket<'a> {
    pub(crate) stream: &'a UnixStream,
    pub(crate) policy: Option<WaitPolicy>,
}

impl<'a> From<&'a UnixStream> for Socket<'a> {
    fn from(stream: &'a UnixStream) -> Self {
        Self { stream, policy: None }
    }
}

impl Socket<'_> {
    /// Repeats a blocking system call until it completes or the policy gives up.
    pub(crate) fn wait<T>(&self, mut call: impl FnMut() -> Result<T, Errno>) -> io::Result<T> {
        loop {
            match (call(), self.policy) {
                (Err(Errno::INTR), None) => {}
                (Err(Errno::INTR | Errno::AGAIN), Some(policy)) => {
                    if (policy.is_interrupted)() {
                        return Err(io::ErrorKind::Interrupted.into());
                    }
                    if policy.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                        return Err(io::ErrorKind::WouldBlock.into());
                    }
                }
                (result, _) => return Ok(result?),
            }
        }
    }

    pub(crate) fn read_exact(&self, mut buffer: &mut [u8]) -> io::Result<()> {
        while !buffer.is_empty() {
            match self.wait(|| rustix::io::read(self.stream, &mut *buffer))? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                read => buffer = &mut buffer[read..],
            }
        }
        Ok(())
    }
}

//! One end of a session: one message format over two carriers.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::mailbox::Mailbox;
use crate::{ChannelError, Socket, WaitPolicy, frame};

/// Real messages nest a few levels deep. The bound keeps a forged one off the stack.
const MAX_DEPTH: usize = 32;
/// One long message must not cost a session a megabyte for the rest of its life.
const KEPT_BYTES: usize = 64 << 10;

/// Sends and receives messages, strictly in turn.
#[derive(Debug)]
pub struct Channel {
    socket: Arc<UnixStream>,
    mailbox: Option<Mailbox>,
    wait_policy: Option<WaitPolicy>,
    message: Vec<u8>,
}

impl Channel {
    /// A channel that uses the socket alone.
    pub fn new(socket: impl Into<Arc<UnixStream>>) -> Self {
        Self { socket: socket.into(), mailbox: None, wait_policy: None, message: Vec::new() }
    }

    /// The socket.
    pub fn socket(&self) -> &UnixStream {
        &self.socket
    }

    /// Uses the mailbox from now on, whenever the peer is awake.
    pub fn attach(&mut self, mailbox: Mailbox) {
        self.mailbox = Some(mailbox);
    }

    /// Lets later waits be given up.
    pub fn set_wait_policy(&mut self, policy: WaitPolicy) {
        self.wait_policy = Some(policy);
    }

    /// The core on which the peer waits, if it has a mailbox and says so. It may be any number.
    pub fn peer_core(&self) -> Option<usize> {
        self.mailbox.as_ref()?.peer_core()
    }

    /// Sends a message, and with it a descriptor if one is given.
    pub fn send(
        &mut self,
        message: &impl Serialize,
        fd: Option<BorrowedFd>,
    ) -> Result<(), ChannelError> {
        self.message.clear();
        rmp_serde::encode::write_named(&mut self.message, message).map_err(io::Error::other)?;
        if let Some(mailbox) = &self.mailbox {
            // Listen first, so that even the quickest answer finds this side awake.
            mailbox.listen();
            if fd.is_none() && mailbox.post(&self.message) {
                return Ok(());
            }
            mailbox.divert();
        }
        frame::send(Socket { stream: &self.socket, policy: self.wait_policy }, &self.message, fd)
    }

    /// Waits for the next message. A peer that has died ends the wait.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<(T, Option<OwnedFd>), ChannelError> {
        self.message.clear();
        self.message.shrink_to(KEPT_BYTES);
        let socket = Socket { stream: &self.socket, policy: self.wait_policy };
        let fd = match &self.mailbox {
            Some(mailbox) if mailbox.collect(&mut self.message)? => None,
            _ => frame::receive(socket, &mut self.message)?,
        };
        Ok((decode(&self.message)?, fd))
    }
}

/// Reads a message or a graph's description, which may be nested only so deep.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, rmp_serde::decode::Error> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(bytes);
    decoder.set_max_depth(MAX_DEPTH);
    T::deserialize(&mut decoder)
}

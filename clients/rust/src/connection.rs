//! Requests and their replies, one at a time.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use ork_protocol::mailbox::{self, End, Mailbox};
use ork_protocol::{
    Batch, Channel, ChannelError, ErrorKind, MemoryId, OpReport, RegionId, Reply, Request,
    SharedMemory, WaitPolicy,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::fork::{self, Process};
use crate::{Error, Result, interrupt};

/// A session's channel, which stays unusable once it has failed.
#[derive(Debug)]
pub(crate) struct Connection {
    channel: Channel,
    process: Process,
    mailbox: Option<MemoryId>,
    /// A request has been sent, and its caller was interrupted before the reply came.
    expects_reply: bool,
    lost: Option<Error>,
}

impl Connection {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_read_timeout(Some(interrupt::CHECK_EVERY))?;
        socket.set_write_timeout(Some(interrupt::CHECK_EVERY))?;
        fork::inheritable().sockets.insert(socket.as_raw_fd(), Process::current());
        let (channel, process) = (Channel::new(socket), Process::current());
        Ok(Self { channel, process, mailbox: None, expects_reply: false, lost: None })
    }

    /// When later waits fail, if ever.
    pub fn set_deadline(&mut self, deadline: Option<Instant>) {
        let is_interrupted = interrupt::is_requested;
        self.channel.set_wait_policy(WaitPolicy { deadline, is_interrupted });
    }

    pub fn call(&mut self, request: &Request, fd: Option<BorrowedFd>) -> Result<Reply> {
        self.finish_interrupted_call()?;
        match self.channel.send(request, fd) {
            Ok(()) => {}
            // A daemon that turns a connection away says why before it closes the socket.
            Err(ChannelError::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => {}
            Err(error) => return Err(self.fail(&error)),
        }
        match self.receive()? {
            Reply::Refused(refusal) => Err(Error(refusal)),
            reply => Ok(reply),
        }
    }

    pub fn register(&mut self, fd: BorrowedFd, sparse: bool) -> Result<RegionId> {
        match self.call(&Request::Register { sparse }, Some(fd))? {
            Reply::Registered { region } => Ok(region),
            reply => Err(Error::unexpected(&reply)),
        }
    }

    pub fn run(&mut self, batch: Batch) -> Result<Vec<OpReport>> {
        let count = batch.ops.len();
        match self.call(&Request::Run(batch), None)? {
            Reply::Ran { ops } if ops.len() == count => Ok(ops),
            reply => Err(Error::unexpected(&reply)),
        }
    }

    pub fn open_mailbox(&mut self) -> Result<()> {
        let fd = SharedMemory::new_memfd(mailbox::BYTES).map_err(Error::memory)?;
        let mailbox = Mailbox::map(fd.as_fd(), End::Client).map_err(Error::memory)?;
        self.call(&Request::OpenMailbox {}, Some(fd.as_fd()))?;
        fork::inheritable().add_mapping(mailbox.memory(), None);
        self.mailbox = Some(mailbox.memory().id());
        self.channel.attach(mailbox);
        Ok(())
    }

    /// Whether the daemon may still be working on an interrupted request, and using its memory.
    pub fn expects_reply(&self) -> bool {
        self.expects_reply
    }

    /// Whether a call would first have to wait for an interrupted one.
    pub fn would_wait_for_reply(&self) -> bool {
        let mut socket = [PollFd::new(self.channel.socket(), PollFlags::IN)];
        self.expects_reply && poll(&mut socket, Some(&Timespec::default())) != Ok(1)
    }

    /// Waits for the reply that an interrupted caller left behind, and frees any handle in it.
    pub fn finish_interrupted_call(&mut self) -> Result<()> {
        if let Some(error) = &self.lost {
            return Err(error.clone());
        }
        if !self.expects_reply {
            return Ok(());
        }
        match self.receive()? {
            Reply::Reserved { weight } => self.call(&Request::Release { weight }, None).map(drop),
            Reply::Registered { region } => {
                self.call(&Request::Unregister { region }, None).map(drop)
            }
            Reply::Prepared { graph } => {
                self.call(&Request::ReleaseGraph { graph }, None).map(drop)
            }
            _ => Ok(()),
        }
    }

    fn receive(&mut self) -> Result<Reply> {
        // Set first, in case the program's interrupt check panics.
        self.expects_reply = true;
        let (reply, _) = self.channel.receive().map_err(|error| self.fail(&error))?;
        self.expects_reply = false;
        Ok(reply)
    }

    /// Ends the session, unless the channel is still in step.
    fn fail(&mut self, error: &ChannelError) -> Error {
        let disconnected = |cause| Error::new(ErrorKind::Disconnected, cause);
        let (lost, is_interrupted) = match error {
            _ if !self.process.is_current() => (fork::inherited(), false),
            ChannelError::Interrupted => return interrupt::error(),
            ChannelError::Io(error) => {
                let cause = match error.kind() {
                    io::ErrorKind::Interrupted => {
                        "a message was interrupted half-way: connect again"
                    }
                    io::ErrorKind::WouldBlock => {
                        "the daemon did not answer in time: see `systemctl status ork`"
                    }
                    _ => "the daemon closed the connection: see `journalctl -u ork`",
                };
                (disconnected(cause), error.kind() == io::ErrorKind::Interrupted)
            }
            error => (Error::new(ErrorKind::Protocol, error), false),
        };
        self.hang_up();
        (self.lost, self.expects_reply) = (Some(lost.clone()), false);
        if is_interrupted { interrupt::error() } else { lost }
    }

    /// Closing the descriptor would not end the session while another process has one too.
    fn hang_up(&self) {
        if self.process.is_current() {
            let _ = self.channel.socket().shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.hang_up();
        let mut listed = fork::inheritable();
        listed.sockets.remove(&self.channel.socket().as_raw_fd());
        self.mailbox.and_then(|mailbox| listed.mappings.remove(&mailbox));
    }
}

//! Noticing that a client's process has ended.
//!
//! Its socket stays open for as long as any process that inherited it lives, and the session's
//! weights and regions would stay held. So the process itself is watched.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::peer::Peer;

pub struct ExitWatch {
    epoll: AsyncFd<OwnedFd>,
}

impl ExitWatch {
    /// Call it within the runtime.
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        // SAFETY: the descriptor is owned, so it stays open for as long as it is registered.
        Ok(Self { epoll: unsafe { AsyncFd::register_with_interest(epoll, Interest::READABLE) }? })
    }

    /// Watches a peer's process until the result is dropped. A process that the kernel cannot show
    /// to the daemon is known only by its socket.
    pub fn watch(&self, peer: &Peer) -> io::Result<Option<OwnedFd>> {
        let Some(pid) = Pid::from_raw(peer.pid) else { return Ok(None) };
        let process = match pidfd_open(pid, PidfdFlags::empty()) {
            Ok(process) => process,
            Err(Errno::SRCH) => {
                peer.hang_up();
                return Ok(None);
            }
            Err(Errno::NOSYS | Errno::PERM) => return Ok(None),
            Err(errno) => return Err(errno.into()),
        };
        let once = EventFlags::IN | EventFlags::ONESHOT;
        epoll::add(self.epoll.get_ref(), &process, EventData::new_u64(peer.id), once)?;
        Ok(Some(process))
    }

    /// The next session whose process has ended.
    pub async fn next(&self) -> io::Result<u64> {
        let take_one = |epoll: &OwnedFd| {
            let mut events = [MaybeUninit::uninit()];
            let (events, _) = epoll::wait(epoll, &mut events, Some(&Timespec::default()))?;
            events.first().map(|event| event.data.u64()).ok_or(io::ErrorKind::WouldBlock.into())
        };
        self.epoll.async_io(Interest::READABLE, take_one).await
    }
}

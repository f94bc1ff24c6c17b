//! Who is at the other end of a session, as other threads see it.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{getsockopt, sockopt};
use ork_protocol::{ClientStatus, ErrorKind, Hello, Priority, Refusal, plain_text};
use tracing::debug;

use crate::quota::{Charge, Limit, Meter, User};
use crate::service::Service;

const MAX_NAME_BYTES: usize = 64;

pub struct Peer {
    pub id: u64,
    pub socket: Arc<UnixStream>,
    pub user: Arc<User>,
    pub weight_bytes: Meter,
    pub region_bytes: Meter,
    uid: u32,
    pid: i32,
    introduction: OnceLock<(String, Priority)>,
    ops: AtomicU64,
    busy_nanoseconds: AtomicU64,
}

/// A peer's place among the daemon's sessions, until dropped.
pub struct Admission {
    pub(super) service: Arc<Service>,
    pub(super) peer: Arc<Peer>,
    _charges: [Charge; 2],
}

impl Admission {
    /// Identifies the peer by the kernel's word, and counts it against the session limits.
    pub fn new(service: &Arc<Service>, socket: &Arc<UnixStream>) -> Result<Self, Refusal> {
        let credentials = getsockopt(socket, sockopt::PeerCredentials)
            .map_err(|errno| ErrorKind::Other.because(errno))?;
        let (user, limits) = (service.user(credentials.uid()), service.limits());
        let _charges = [
            user.sessions
                .charge(1, Limit::Count("limits.per_user.sessions", limits.per_user.sessions))?,
            service.sessions.charge(1, Limit::Count("limits.sessions", limits.sessions))?,
        ];
        let peer = Arc::new(Peer {
            id: service.new_id(),
            socket: Arc::clone(socket),
            user,
            weight_bytes: Meter::default(),
            region_bytes: Meter::default(),
            uid: credentials.uid(),
            pid: credentials.pid(),
            introduction: OnceLock::new(),
            ops: AtomicU64::new(0),
            busy_nanoseconds: AtomicU64::new(0),
        });
        service.peers.lock().insert(peer.id, Arc::clone(&peer));
        Ok(Self { service: Arc::clone(service), peer, _charges })
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.service.peers.lock().remove(&self.peer.id);
    }
}

impl Peer {
    pub fn introduce(&self, Hello { name, priority, .. }: &Hello) {
        let name = plain_text(&name[..name.floor_char_boundary(MAX_NAME_BYTES)]);
        debug!(session = self.id, uid = self.uid, pid = self.pid, "opened by {name}");
        self.introduction.get_or_init(|| (name, *priority));
    }

    /// Whether the socket is closed in both directions, so that no reply could be read.
    pub fn has_left(&self) -> bool {
        poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::empty())], PollTimeout::ZERO)
            == Ok(1)
    }

    pub fn count(&self, ops: usize, busy: Duration) {
        self.ops.fetch_add(ops as u64, Relaxed);
        self.busy_nanoseconds.fetch_add(busy.as_nanos().try_into().unwrap_or(u64::MAX), Relaxed);
    }

    pub fn status(&self) -> ClientStatus {
        let (name, priority) = self.introduction.get().cloned().unwrap_or_default();
        ClientStatus {
            session: self.id,
            name,
            uid: self.uid,
            pid: self.pid,
            priority,
            ops: self.ops.load(Relaxed),
            busy_seconds: Duration::from_nanos(self.busy_nanoseconds.load(Relaxed)).as_secs_f64(),
            weight_bytes: self.weight_bytes.used(),
            region_bytes: self.region_bytes.used(),
        }
    }
}

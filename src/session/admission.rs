//! Whether a client that has connected gets a session.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use ork_protocol::{ErrorKind, Refusal};
use tokio::net::unix::UCred;

use crate::peer::Peer;
use crate::quota::{Charge, Limit};
use crate::service::Service;

/// A peer's place among the daemon's sessions, until dropped.
pub struct Admission {
    pub(super) service: Arc<Service>,
    pub peer: Arc<Peer>,
    _charges: [Charge; 2],
}

impl Admission {
    /// Counts a peer against the session limits. The `credentials` are the kernel's word on who it is.
    pub fn new(
        service: &Arc<Service>,
        socket: &Arc<UnixStream>,
        credentials: UCred,
    ) -> Result<Self, Refusal> {
        let (uid, pid) = (credentials.uid(), credentials.pid().unwrap_or(0));
        let (user, limits) = (service.user(uid), service.limits());
        let _charges = [
            user.sessions
                .charge(1, Limit::Count("limits.per_user.sessions", limits.per_user.sessions))?,
            service.sessions.charge(1, Limit::Count("limits.sessions", limits.sessions))?,
        ];
        if !service.memory.has_room_for_a_session() {
            let cause = "no room for another session: the daemon's address space is limited";
            return Err(ErrorKind::Limit.because(cause));
        }
        let peer = Arc::new(Peer::new(service.new_id(), Arc::clone(socket), user, uid, pid));
        service.peers.lock().insert(peer.id, Arc::clone(&peer));
        Ok(Self { service: Arc::clone(service), peer, _charges })
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.service.peers.lock().remove(&self.peer.id);
    }
}

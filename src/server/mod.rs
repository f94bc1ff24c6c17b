//! The control plane: accepts clients, and watches them and the devices. No request passes through it.

mod exits;
mod socket;

use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use exits::ExitWatch;
use ork_protocol::Channel;
use parking_lot::Mutex;
pub use socket::SocketFile;
use tokio::sync::oneshot;
use tracing::warn;

use crate::service::Service;
use crate::session::{self, Admission};
use crate::supervisor::StallWatch;

/// The thread that accepts clients, until dropped.
pub struct Server {
    running: Option<(oneshot::Sender<()>, thread::JoinHandle<()>)>,
    heartbeat: Arc<Mutex<Instant>>,
}

impl Server {
    pub fn start(
        service: Arc<Service>,
        listener: UnixListener,
        stalls: StallWatch,
    ) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        listener.set_nonblocking(true)?;
        let listener = runtime.block_on(async { tokio::net::UnixListener::from_std(listener) })?;
        let exits = runtime.block_on(async { ExitWatch::new() })?;
        let (stop, stopped) = oneshot::channel();
        let heartbeat = Arc::new(Mutex::new(Instant::now()));
        let beat = Arc::clone(&heartbeat);
        let serve = async move {
            tokio::select! {
                () = accept_clients(&service, &listener, &exits) => {}
                () = close_sessions_of_the_dead(&service, &exits) => {}
                () = watch_devices(&service, stalls, &beat) => {}
                _ = stopped => {}
            }
        };
        let thread = thread::Builder::new()
            .name("ork-control".into())
            .spawn(move || runtime.block_on(serve))?;
        Ok(Self { running: Some((stop, thread)), heartbeat })
    }

    /// How long since the loop last came round.
    pub fn silent_for(&self) -> Duration {
        self.heartbeat.lock().elapsed()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

async fn accept_clients(
    service: &Arc<Service>,
    listener: &tokio::net::UnixListener,
    exits: &ExitWatch,
) {
    loop {
        if let Err(error) =
            listener.accept().await.and_then(|(socket, _)| admit(service, socket, exits))
        {
            warn!("cannot accept a client: {error}");
            // Descriptors or threads have run out, and trying again at once would spin.
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

fn admit(
    service: &Arc<Service>,
    socket: tokio::net::UnixStream,
    exits: &ExitWatch,
) -> io::Result<()> {
    let (credentials, socket) = (socket.peer_cred()?, Arc::new(socket.into_std()?));
    match Admission::new(service, &socket, credentials) {
        Ok(admission) => {
            socket.set_nonblocking(false)?;
            let process = exits.watch(&admission.peer)?;
            thread::Builder::new().name("ork-session".into()).spawn(move || {
                session::serve(&admission);
                drop(process);
            })?;
        }
        Err(refusal) => session::turn_away(service, &mut Channel::new(socket), refusal),
    }
    Ok(())
}

async fn close_sessions_of_the_dead(service: &Service, exits: &ExitWatch) {
    loop {
        if let Ok(session) = exits.next().await
            && let Some(peer) = service.peers.lock().get(&session)
        {
            peer.hang_up();
        }
    }
}

/// Nothing here calls a driver, so a device that is stuck cannot stop the heartbeat.
async fn watch_devices(service: &Service, mut stalls: StallWatch, heartbeat: &Mutex<Instant>) {
    loop {
        tokio::time::sleep(stalls.interval()).await;
        stalls.check(service);
        *heartbeat.lock() = Instant::now();
    }
}

//! Who is at the other end of a session, as other threads see it.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ork_protocol::{ClientStatus, Hello, Priority, plain_text};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::geteuid;
use tracing::debug;

use crate::mapping::{Mapping, RetiredMemory};
use crate::quota::{Meter, User};

const MAX_NAME_BYTES: usize = 64;
/// What Linux itself shows for a user that it will not name.
const NOBODY: u32 = 65_534;

pub struct Peer {
    pub id: u64,
    pub socket: Arc<UnixStream>,
    pub user: Arc<User>,
    pub weight_bytes: Meter,
    pub region_bytes: Meter,
    /// The process that connected, or 0 if that is in a PID namespace which the daemon cannot see.
    pub pid: i32,
    uid: u32,
    /// The memory that an accelerator may be writing to for this session.
    lent_outputs: Mutex<Vec<Arc<Mapping>>>,
    name: Mutex<String>,
    priority: OnceLock<Priority>,
    ops: AtomicU64,
    busy_nanoseconds: AtomicU64,
}

impl Peer {
    pub fn new(id: u64, socket: Arc<UnixStream>, user: Arc<User>, uid: u32, pid: i32) -> Self {
        Self {
            id,
            socket,
            user,
            weight_bytes: Meter::default(),
            region_bytes: Meter::default(),
            uid,
            pid,
            lent_outputs: Mutex::default(),
            name: Mutex::default(),
            priority: OnceLock::new(),
            ops: AtomicU64::new(0),
            busy_nanoseconds: AtomicU64::new(0),
        }
    }

    pub fn introduce(&self, Hello { name, priority, .. }: &Hello) {
        self.rename(name);
        self.priority.get_or_init(|| *priority);
        debug!(session = self.id, uid = self.uid, pid = self.pid, "opened by {}", self.name.lock());
    }

    pub fn rename(&self, name: &str) {
        *self.name.lock() = plain_text(&name[..name.floor_char_boundary(MAX_NAME_BYTES)]);
    }

    /// Whether the socket is closed in both directions, so that no reply could be read.
    pub fn has_left(&self) -> bool {
        poll(&mut [PollFd::new(&self.socket, PollFlags::empty())], Some(&Timespec::default()))
            == Ok(1)
    }

    /// Ends the session. Its thread notices at its next checkpoint or read.
    pub fn hang_up(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    /// Notes the outputs of the work that an accelerator is about to get.
    pub fn lend_outputs(&self, outputs: impl Iterator<Item = Arc<Mapping>>) {
        self.lent_outputs.lock().extend(outputs);
    }

    pub fn take_back_outputs(&self) {
        self.lent_outputs.lock().clear();
    }

    /// Ends a session whose accelerator may never stop writing. No reply about it could be true.
    pub fn retire_outputs_and_hang_up(&self, retired: &RetiredMemory) {
        // In this order, since the client may at once offer the same memory in a new session.
        retired.extend(self.lent_outputs.lock().drain(..));
        self.hang_up();
    }

    pub fn count_products(&self, products: usize) {
        self.ops.fetch_add(products as u64, Relaxed);
    }

    pub fn count_time(&self, busy: Duration) {
        self.busy_nanoseconds.fetch_add(busy.as_nanos().try_into().unwrap_or(u64::MAX), Relaxed);
    }

    /// What `viewer` may know of this session. Names say what people run, so other users' are
    /// shown only to root and to the daemon's own user.
    pub fn status(&self, viewer: &Peer) -> ClientStatus {
        let (name, priority) =
            (self.name.lock().clone(), self.priority.get().copied().unwrap_or_default());
        let anonymous = ![self.uid, 0, geteuid().as_raw()].contains(&viewer.uid);
        let (name, uid, pid) =
            if anonymous { (String::new(), NOBODY, 0) } else { (name, self.uid, self.pid) };
        ClientStatus {
            session: self.id,
            name,
            uid,
            pid,
            anonymous,
            priority,
            ops: self.ops.load(Relaxed),
            busy_seconds: Duration::from_nanos(self.busy_nanoseconds.load(Relaxed)).as_secs_f64(),
            weight_bytes: self.weight_bytes.used(),
            region_bytes: self.region_bytes.used(),
        }
    }
}

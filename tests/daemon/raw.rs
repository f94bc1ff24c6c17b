//! A client that sends whatever it is told to, as the library never would.

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use ork_protocol::{Channel, ChannelError, ErrorKind, Reply, SharedMemory};
use serde::Serialize;
use serde_json::{Value, json};

pub struct Raw(pub Channel);

impl Raw {
    /// A connection that has said nothing yet.
    pub fn connect(socket: &Path) -> Self {
        let socket = UnixStream::connect(socket).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Self(Channel::new(socket))
    }

    pub fn greet(socket: &Path) -> Self {
        let mut raw = Self::connect(socket);
        assert!(matches!(raw.call(json!({"hello": {"version": 1}})), Reply::Welcome(_)));
        raw
    }

    pub fn write(&self, bytes: &[u8]) {
        self.0.socket().write_all(bytes).unwrap();
    }

    pub fn send(&mut self, request: Value) {
        self.0.send(&request, None).unwrap();
    }

    pub fn reply(&mut self) -> Reply {
        self.0.receive().unwrap().0
    }

    pub fn call(&mut self, request: Value) -> Reply {
        self.send(request);
        self.reply()
    }

    pub fn attach(&mut self, request: &str, fd: BorrowedFd) -> Reply {
        self.0.send(&json!({request: {}}), Some(fd)).unwrap();
        self.reply()
    }

    pub fn register(&mut self, fd: impl AsFd) -> u64 {
        match self.attach("register", fd.as_fd()) {
            Reply::Registered { region } => region.0,
            reply => panic!("{reply:?}"),
        }
    }

    pub fn reserve(&mut self, ty: &str, [experts, n, k]: [usize; 3]) -> u64 {
        match self.call(json!({"reserve": {"type": ty, "experts": experts, "n": n, "k": k}})) {
            Reply::Reserved { weight } => weight.0,
            reply => panic!("{reply:?}"),
        }
    }

    /// An i8 weight from the first bytes of a region.
    pub fn load(&mut self, shape: [usize; 3], region: u64) -> u64 {
        let weight = self.reserve("i8", shape);
        assert_eq!(self.call(write(weight, region, 0, shape.iter().product())), Reply::Done {});
        weight
    }

    /// Whether the daemon closes the session without another word.
    pub fn is_hung_up_on(&mut self) -> bool {
        use std::io::ErrorKind::{ConnectionReset, UnexpectedEof};
        let end = self.0.receive::<Reply>();
        matches!(end, Err(ChannelError::Io(error)) if [UnexpectedEof, ConnectionReset].contains(&error.kind()))
    }
}

pub fn memfd(bytes: usize) -> OwnedFd {
    SharedMemory::new_memfd(bytes).unwrap()
}

pub fn header(len: usize, descriptors: u32) -> Vec<u8> {
    [u32::try_from(len).unwrap(), descriptors].map(u32::to_le_bytes).concat()
}

/// A whole frame with no descriptor.
pub fn frame(request: impl Serialize) -> Vec<u8> {
    let message = rmp_serde::to_vec_named(&request).unwrap();
    [header(message.len(), 0), message].concat()
}

pub fn write(weight: u64, region: u64, offset: usize, bytes: usize) -> Value {
    json!({"write": {"weight": weight, "region": region, "offset": offset, "bytes": bytes}})
}

pub fn read(weight: u64, first_row: usize, region: u64, bytes: usize) -> Value {
    json!({"read": {
        "weight": weight, "first_row": first_row, "region": region, "offset": 0, "bytes": bytes,
    }})
}

pub fn operand(region: u64, offset: usize, ty: &str, rows: usize, columns: usize) -> Value {
    json!({"region": region, "offset": offset, "type": ty, "rows": rows, "columns": columns})
}

/// An i8 product of `m` rows with a square weight, whose X is at the start of the region.
pub fn product(weight: u64, region: u64, y_at: usize, m: usize, side: usize) -> Value {
    let (x, y) = (operand(region, 0, "i8", m, side), operand(region, y_at, "i32", m, side));
    json!({"op": "matmul", "weight": weight, "x": x, "y": y})
}

pub fn run(ops: &[Value]) -> Value {
    json!({"run": {"ops": ops}})
}

#[track_caller]
pub fn assert_refused(reply: Reply, kind: ErrorKind, cause: &str) {
    let names_it =
        matches!(&reply, Reply::Refused(why) if why.kind == kind && why.message.contains(cause));
    assert!(names_it, "expected {kind} with `{cause}`, but got {reply:?}");
}

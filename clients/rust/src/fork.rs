//! Keeping a forked child away from its parent's sessions and memory.
//!
//! A child inherits sockets and shared mappings, and locks that threads it does not have may hold.
//! So each session remembers its process and checks that before anything else. That cannot stop
//! pointers that are already out, or a call during which a signal handler forks. So at a fork the
//! child's shared mappings also become private ones, and its sockets are disconnected.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr::{self, null_mut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard};

use ork_protocol::{ErrorKind, MemoryId, SharedMemory};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};
use rustix::net;

use crate::{Error, Result, lock};

/// How many forks lie between the first process that used the library and this one.
static FORKS: AtomicU64 = AtomicU64::new(0);
static INHERITABLE: Mutex<Inheritable> =
    Mutex::new(Inheritable { mappings: BTreeMap::new(), sockets: BTreeMap::new() });

thread_local! {
    /// Held by the forking thread during a fork, so that the child's list is whole and unlocked.
    static HELD: Cell<Option<MutexGuard<'static, Inheritable>>> = const { Cell::new(None) };
}

/// All that the library has open and a child would share with its parent.
pub(crate) struct Inheritable {
    pub mappings: BTreeMap<MemoryId, ListedMapping>,
    /// Each with the process in which it is connected.
    pub sockets: BTreeMap<RawFd, Process>,
}

pub(crate) struct ListedMapping {
    address: usize,
    size: usize,
    fd: Option<RawFd>,
    /// The process in which it is shared. In any other it is private already.
    shared_in: Process,
}

impl Inheritable {
    /// Lists a mapping. The owner removes it before it closes `fd` or unmaps the memory.
    pub fn add_mapping(&mut self, memory: &SharedMemory, fd: Option<BorrowedFd>) {
        let (address, size) = (memory.start().as_ptr().expose_provenance(), memory.size());
        let (fd, shared_in) = (fd.map(|fd| fd.as_raw_fd()), Process::current());
        self.mappings.insert(memory.id(), ListedMapping { address, size, fd, shared_in });
    }
}

/// Tells a process from its forked descendants. A pid would not: pids are reused, and start again
/// in a new namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Process(u64);

impl Process {
    pub fn current() -> Self {
        Self(FORKS.load(Relaxed))
    }

    pub fn is_current(self) -> bool {
        self == Self::current()
    }
}

/// Installs the fork handlers. Call it before opening a session.
pub(crate) fn watch() -> Result<()> {
    // No `Once`, which a child would find locked for ever if it was forked at the wrong moment.
    // Threads that race here install the handlers twice, which does no harm.
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if !IS_WATCHING.load(Acquire) {
        // SAFETY: the handlers take no lock but their own, and the child's allocates nothing.
        if unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) } != 0 {
            return Err(Error::new(ErrorKind::Limit, "there is no memory for a fork handler"));
        }
        IS_WATCHING.store(true, Release);
    }
    Ok(())
}

/// What a child gets for a call on its parent's session.
pub(crate) fn inherited() -> Error {
    Error::new(ErrorKind::Disconnected, "this client belongs to the parent process: connect again")
}

/// Hold this while anything listed is made, changed or removed. No fork happens meanwhile.
pub(crate) fn inheritable() -> MutexGuard<'static, Inheritable> {
    lock(&INHERITABLE)
}

extern "C" fn before() {
    let _ = HELD.try_with(|held| held.set(held.take().or_else(|| Some(inheritable()))));
}

extern "C" fn in_parent() {
    drop(HELD.try_with(Cell::take));
}

extern "C" fn in_child() {
    let parent = Process(FORKS.fetch_add(1, Relaxed));
    let Ok(Some(inherited)) = HELD.try_with(Cell::take) else { return };
    for mapping in inherited.mappings.values().filter(|mapping| mapping.shared_in == parent) {
        // SAFETY: listed mappings and their descriptors are live, and the child has one thread.
        unsafe { mapping.make_private() };
    }
    let Ok(unconnected) = net::socket(net::AddressFamily::UNIX, net::SocketType::STREAM, None)
    else {
        return;
    };
    for (&socket, _) in inherited.sockets.iter().filter(|(_, process)| **process == parent) {
        // SAFETY: the descriptor stays open, so its owner can still close it.
        unsafe { libc::dup3(unconnected.as_raw_fd(), socket, libc::O_CLOEXEC) };
    }
}

impl ListedMapping {
    /// Keeps the address and the contents, and stops writes from reaching anyone else.
    ///
    /// # Safety
    /// The mapping and its descriptor are live, and no other thread uses them.
    unsafe fn make_private(&self) {
        let (start, size) = (ptr::with_exposed_provenance_mut::<c_void>(self.address), self.size);
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
        // SAFETY: each new mapping starts at an address of the kernel's choice, and then takes the
        // place of exactly this one.
        unsafe {
            // A memfd is copied page by page as the child writes, so that a fork stays quick.
            // A dma-buf can only be mapped shared, so it is copied now, as is the small mailbox.
            let fd = self.fd.map(|fd| BorrowedFd::borrow_raw(fd)).ok_or(Errno::BADF);
            let private = fd
                .and_then(|fd| {
                    mm::mmap(null_mut(), size, access, flags | MapFlags::NORESERVE, fd, 0)
                })
                .or_else(|_| {
                    let copy = mm::mmap_anonymous(null_mut(), size, access, flags)?;
                    copy.cast::<u8>().copy_from(start.cast(), size);
                    Ok(copy)
                });
            let replace =
                |private| mm::mremap_fixed(private, size, size, MremapFlags::MAYMOVE, start);
            if private.and_then(replace).is_err() {
                // With no memory to spare, a crash in the child is better than wrong numbers in
                // the parent.
                let _ = mm::mprotect(start, size, mm::MprotectFlags::READ);
            }
        }
    }
}

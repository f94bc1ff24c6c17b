//! Sharing one connection between threads.
//!
//! A plain mutex would not do. A thread that waits for it could not be interrupted, and a handle
//! that is dropped inside an interrupt check would wait for its own thread.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Condvar, Mutex, PoisonError, TryLockError};
use std::time::Instant;

use ork_protocol::{ErrorKind, RegionId, Request};

use crate::connection::Connection;
use crate::fork::{self, Process};
use crate::memory::Memory;
use crate::{Error, Result, interrupt, lock};

#[derive(Debug)]
pub(crate) struct Session {
    pub operators: Vec<String>,
    process: Process,
    /// Locked only for moments, never across a call.
    state: Mutex<State>,
    link_returned: Condvar,
    /// What [`Connection::expects_reply`] said when the link was last returned.
    expects_reply: AtomicBool,
}

#[derive(Debug, Default)]
struct State {
    /// Absent while a thread uses it.
    link: Option<Box<Link>>,
    waiting_threads: usize,
    /// Requests that free dropped handles. Whoever has the link sends them.
    releases: VecDeque<Request>,
}

/// What only one thread may use at a time.
#[derive(Debug)]
pub(crate) struct Link {
    pub connection: Connection,
    pub staging: Staging,
}

/// One thread's use of the link, until dropped.
pub(crate) struct LinkGuard<'a> {
    session: &'a Session,
    link: Option<Box<Link>>,
}

/// The memory that carries the operands of calls on slices. `staging.rs` manages it.
#[derive(Debug, Default)]
pub(crate) struct Staging {
    pub buffer: Option<Buffer>,
    pub last_large_call: Option<Instant>,
    /// A thread will give a large buffer back once it is no longer used.
    pub has_timer: bool,
}

#[derive(Debug)]
pub(crate) struct Buffer {
    pub id: RegionId,
    pub memory: Memory,
}

impl Session {
    pub fn new(connection: Connection, operators: Vec<String>) -> Self {
        let link = Some(Box::new(Link { connection, staging: Staging::default() }));
        Self {
            operators,
            process: Process::current(),
            state: Mutex::new(State { link, ..State::default() }),
            link_returned: Condvar::new(),
            expects_reply: AtomicBool::new(false),
        }
    }

    /// Waits until the link is free and the daemon has answered every earlier request.
    pub fn lock_link(&self) -> Result<LinkGuard<'_>> {
        let mut guard = LinkGuard { session: self, link: Some(self.take_link()?) };
        let connection = &mut guard.link().connection;
        if connection.expects_reply() {
            connection.finish_interrupted_call()?;
            // The call that follows may need the room that these free.
            while let Some(release) = self.next_release() {
                connection.call(&release, None)?;
            }
        }
        Ok(guard)
    }

    /// Frees a handle in the daemon: now if the link is free, and otherwise when it is.
    pub fn release(&self, request: Request) {
        if self.process.is_current() {
            let mut state = lock(&self.state);
            state.releases.push_back(request);
            let guard = LinkGuard { session: self, link: state.link.take() };
            drop(state);
            drop(guard);
        }
    }

    /// Waits until no interrupted request can be using this session's regions.
    pub fn wait_until_idle(&self) -> Result<()> {
        if !(self.process.is_current() && self.expects_reply.load(Acquire)) {
            return Ok(());
        }
        match self.lock_link() {
            Err(error) if self.expects_reply.load(Acquire) => Err(error),
            _ => Ok(()),
        }
    }

    fn next_release(&self) -> Option<Request> {
        lock(&self.state).releases.pop_front()
    }

    fn take_link(&self) -> Result<Box<Link>> {
        loop {
            // The interrupt check may fork, so this is asked each time.
            if !self.process.is_current() {
                return Err(fork::inherited());
            }
            let mut state = lock(&self.state);
            if let Some(link) = state.link.take() {
                return Ok(link);
            }
            if interrupt::is_checking() {
                let cause = "the session is in the middle of a call, so a signal handler or an \
                             interrupt check cannot use it";
                return Err(Error::new(ErrorKind::Invalid, cause));
            }
            state.waiting_threads += 1;
            let waited = self.link_returned.wait_timeout(state, interrupt::CHECK_EVERY);
            let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
            state.waiting_threads -= 1;
            if let Some(link) = state.link.take() {
                return Ok(link);
            }
            drop(state);
            if interrupt::is_requested() {
                return Err(interrupt::error());
            }
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // Only a forked child can find the state locked. It may then be half changed.
        if matches!(self.state.try_lock(), Err(TryLockError::WouldBlock)) {
            mem::forget(mem::take(&mut self.state));
        }
    }
}

impl LinkGuard<'_> {
    pub fn link(&mut self) -> &mut Link {
        self.link.as_mut().expect("only `release` makes a guard without the link")
    }
}

impl Drop for LinkGuard<'_> {
    fn drop(&mut self) {
        let (session, Some(mut link)) = (self.session, self.link.take()) else { return };
        if !session.process.is_current() {
            return;
        }
        let mut state = lock(&session.state);
        // After an interruption the program wants to move on, so releases wait for a later call.
        while !link.connection.would_wait_for_reply()
            && let Some(release) = state.releases.pop_front()
        {
            drop(state);
            // A session that has ended has freed the handle already.
            let _ = link.connection.call(&release, None);
            state = lock(&session.state);
        }
        session.expects_reply.store(link.connection.expects_reply(), Release);
        state.link = Some(link);
        if state.waiting_threads > 0 {
            session.link_returned.notify_one();
        }
    }
}

//! The shared memory that carries operands for the calls that take and return slices.
//!
//! It counts against the daemon's quota for regions, so a large one must not outlast its use. But
//! new memory costs a page fault for every page, which a series of large calls should pay once.
//! So a lone large call gives it back at once, and a series keeps it until a second of quiet.

use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use ork_protocol::{MAX_CHUNK_BYTES, Request};

use crate::Result;
use crate::connection::Connection;
use crate::memory::Memory;
use crate::session::{Buffer, Link, Session, Staging};

const GRANULE: usize = 1 << 20;
/// A buffer up to this size is kept for the life of the session.
const SMALL: usize = MAX_CHUNK_BYTES;
const KEPT_WHILE_UNUSED: Duration = Duration::from_secs(1);

/// Takes the link, and lends `work` a buffer of at least `bytes`.
pub(crate) fn lend<R>(
    session: &Arc<Session>,
    bytes: usize,
    work: impl FnOnce(&mut Connection, &mut Buffer) -> Result<R>,
) -> Result<R> {
    let mut guard = session.lock_link()?;
    let Link { connection, staging } = guard.link();
    let is_series = bytes > SMALL && staging.had_large_call_lately();
    if let Some(Buffer { id, .. }) = staging.buffer.take_if(|buffer| buffer.memory.size() < bytes) {
        connection.call(&Request::Unregister { region: id }, None)?;
    }
    let buffer = match &mut staging.buffer {
        Some(buffer) => buffer,
        None => {
            let memory = Memory::new(bytes.max(1).next_multiple_of(GRANULE))?;
            staging
                .buffer
                .insert(Buffer { id: connection.register(memory.as_fd(), false)?, memory })
        }
    };
    // Calls that use little of a large buffer are no reason to keep it.
    let needs_large_buffer = bytes > SMALL && 2 * bytes >= buffer.memory.size();
    let result = work(connection, buffer);
    if needs_large_buffer {
        staging.last_large_call = Some(Instant::now());
        // After an interruption, only the timer can wait for the daemon to take the buffer back.
        if !staging.has_timer && (is_series || connection.expects_reply()) {
            let session = Arc::downgrade(session);
            let timer = thread::Builder::new().name("ork-staging".into());
            staging.has_timer = timer.spawn(move || give_back_when_quiet(&session)).is_ok();
        }
        if !staging.has_timer {
            staging.give_back_if_large(session);
        }
    }
    result
}

fn give_back_when_quiet(session: &Weak<Session>) {
    loop {
        thread::sleep(KEPT_WHILE_UNUSED / 4);
        let Some(session) = session.upgrade() else { return };
        let Ok(mut guard) = session.lock_link() else { return };
        let staging = &mut guard.link().staging;
        if !staging.had_large_call_lately() {
            staging.has_timer = false;
            return staging.give_back_if_large(&session);
        }
    }
}

impl Staging {
    fn had_large_call_lately(&self) -> bool {
        self.last_large_call.is_some_and(|when| when.elapsed() < KEPT_WHILE_UNUSED)
    }

    fn give_back_if_large(&mut self, session: &Session) {
        if let Some(Buffer { id, .. }) = self.buffer.take_if(|buffer| buffer.memory.size() > SMALL)
        {
            session.release(Request::Unregister { region: id });
        }
    }
}

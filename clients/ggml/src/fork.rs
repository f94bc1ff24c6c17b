//! Keeps the session usable in a forked child.
//!
//! A child has none of its parent's other threads. If one of them held the session, the child would
//! find it half changed and locked for ever. So a fork waits for the session and holds it.

use std::cell::Cell;
use std::io::{self, PipeReader, PipeWriter};
use std::mem;
use std::sync::MutexGuard;

use anyhow::{Result, ensure};

use crate::session::Session;
use crate::{PLUGIN, Plugin};

/// The child keeps the writing end open, so the parent can tell when it has ended or run a program.
type Pipe = (PipeReader, PipeWriter);

thread_local! {
    static HELD: Cell<Option<(MutexGuard<'static, Session>, Option<Pipe>)>> = const { Cell::new(None) };
}

/// Installs the fork handlers. Call it once, after connecting.
///
/// A thread that holds the session may need the lock that the client library takes for a fork.
/// Later handlers run first, so this order takes the two locks as that thread does.
pub fn watch() -> Result<()> {
    // SAFETY: ggml keeps a plug-in that has started, and glibc drops an unloaded one's handlers.
    let status = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    ensure!(status == 0, "there is no memory for a fork handler");
    Ok(())
}

extern "C" fn before() {
    let _ = HELD.try_with(|held| {
        let mut session = PLUGIN.as_ref().map(Plugin::session);
        session.iter_mut().for_each(|session| session.before_fork());
        // Without descriptors to spare, the parent cannot follow this child.
        held.set(session.map(|session| (session, io::pipe().ok())));
    });
}

extern "C" fn in_parent() {
    if let Ok(Some((mut session, pipe))) = HELD.try_with(Cell::take) {
        session.regions.note_child(pipe.map(|(reader, _)| reader));
    }
}

extern "C" fn in_child() {
    if let Ok(Some((mut session, pipe))) = HELD.try_with(Cell::take) {
        mem::forget(pipe.map(|(_, writer)| writer));
        session.mark_inherited();
    }
}

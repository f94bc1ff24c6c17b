//! Keeps the session usable in a forked child.
//!
//! A child has none of its parent's other threads. If one of them held the session, the child would
//! find it half changed and locked for ever. So a fork waits for the session and holds it.

use std::cell::Cell;
use std::sync::MutexGuard;

use anyhow::{Result, ensure};

use crate::PLUGIN;
use crate::session::Session;

thread_local! {
    static HELD: Cell<Option<MutexGuard<'static, Session>>> = const { Cell::new(None) };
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
    let _ = HELD.try_with(|held| held.set(PLUGIN.as_ref().map(|plugin| plugin.session())));
}

extern "C" fn in_parent() {
    drop(HELD.try_with(Cell::take));
}

extern "C" fn in_child() {
    if let Ok(Some(mut session)) = HELD.try_with(Cell::take) {
        session.mark_inherited();
    }
}

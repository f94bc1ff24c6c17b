//! Keeps the session usable in a forked child, which has none of its parent's other threads. If one
//! of those held the session, it would stay locked for ever. So a fork waits for it, and holds it.

use std::cell::Cell;
use std::sync::MutexGuard;

use anyhow::{Result, ensure};

use super::counts::{Counts, counts};
use super::{Session, lock};

type Locks = (MutexGuard<'static, Session>, MutexGuard<'static, Counts>);

thread_local! {
    static HELD: Cell<Option<Locks>> = const { Cell::new(None) };
}

/// Call it once, after the first attempt to connect. Later handlers run first, so a fork then takes the
/// session before the client library's lock, as every other thread does.
pub fn watch() -> Result<()> {
    // SAFETY: glibc drops the handlers of a library that is unloaded.
    let status = unsafe { libc::pthread_atfork(Some(hold), Some(release), Some(disinherit)) };
    ensure!(status == 0, "there is no memory for a fork handler");
    Ok(())
}

extern "C" fn hold() {
    let _ = HELD.try_with(|held| held.set(Some((lock(), counts()))));
}

extern "C" fn release() {
    drop(HELD.try_with(Cell::take));
}

extern "C" fn disinherit() {
    if let Ok(Some((mut session, mut counts))) = HELD.try_with(Cell::take) {
        (session.is_inherited, counts.is_inherited) = (true, true);
    }
}

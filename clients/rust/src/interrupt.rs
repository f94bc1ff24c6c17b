//! Letting a program stop waiting for the daemon.

use std::cell::Cell;
use std::time::Duration;

use ork_protocol::ErrorKind;

use crate::Error;

/// The longest that a wait goes without running the check.
pub(crate) const CHECK_EVERY: Duration = Duration::from_millis(100);

type Check = Box<dyn Fn() -> bool>;

thread_local! {
    static CHECK: Cell<Option<Check>> = const { Cell::new(None) };
    static IS_CHECKING: Cell<bool> = const { Cell::new(false) };
}

/// Makes this thread's calls interruptible, or with `None` no longer so.
///
/// While a call waits, `check` runs about ten times a second, and sooner after most signals. If it returns true,
/// the call fails with [`ErrorKind::Interrupted`]. The session stays usable: the daemon finishes the
/// request, and the next call first waits for that.
///
/// `check` may drop handles. A call from it on a session that is busy fails at once.
pub fn set_interrupt_check(check: Option<Box<dyn Fn() -> bool>>) {
    let _ = CHECK.try_with(|current| current.set(check));
}

/// Runs this thread's check.
pub(crate) fn is_requested() -> bool {
    without_check(|check| {
        check.is_some_and(|check| {
            let _checking = Checking::begin();
            check()
        })
    })
}

/// Whether the caller runs inside the check, and so inside a call that it must not wait for.
pub(crate) fn is_checking() -> bool {
    IS_CHECKING.get()
}

/// Runs `work` with waits that cannot be interrupted. It is given the check that was set.
pub(crate) fn without_check<R>(work: impl FnOnce(Option<&Check>) -> R) -> R {
    // The check is gone while the thread exits, when handles may still be dropped.
    let check = CHECK.try_with(Cell::take).unwrap_or(None);
    let result = work(check.as_ref());
    let _ = CHECK.try_with(|current| current.set(current.take().or(check)));
    result
}

pub(crate) fn error() -> Error {
    Error::new(ErrorKind::Interrupted, "the wait for the daemon was interrupted")
}

/// Sets `IS_CHECKING` until it is dropped, which a panic in the check does too.
struct Checking {
    was_checking: bool,
}

impl Checking {
    fn begin() -> Self {
        Self { was_checking: IS_CHECKING.replace(true) }
    }
}

impl Drop for Checking {
    fn drop(&mut self) {
        IS_CHECKING.set(self.was_checking);
    }
}

//! Which step the self-test has reached, for other threads to show.

use parking_lot::Mutex;

#[derive(Default)]
pub struct Progress(Mutex<Option<String>>);

/// Names the steps of one run. Dropping it clears the name, however the run ends.
pub(super) struct Announcer<'a>(pub &'a Progress);

impl Progress {
    /// The step that is running, if a self-test is.
    pub fn step(&self) -> Option<String> {
        self.0.lock().clone()
    }
}

impl Announcer<'_> {
    pub fn announce(&self, step: &str) {
        *self.0.0.lock() = Some(step.into());
    }
}

impl Drop for Announcer<'_> {
    fn drop(&mut self) {
        *self.0.0.lock() = None;
    }
}

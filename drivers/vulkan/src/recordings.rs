//! Who owns a graph's recorded commands.
//!
//! An idle session may hold a recording for days, and a lost device must be closed long before that.
//! So the device owns what has been recorded, and a session has only a [`Handle`].

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// By address.
type Table = Mutex<HashMap<usize, Arc<dyn Any + Send + Sync>>>;

#[derive(Default)]
pub struct Recordings(Arc<Table>);

/// Dropping it frees the recording, if the device is still open.
pub struct Handle {
    table: Weak<Table>,
    key: usize,
}

impl Recordings {
    pub fn insert<T: Any + Send + Sync>(&self, recording: Arc<T>) -> Handle {
        let key = Arc::as_ptr(&recording).addr();
        self.0.lock().insert(key, recording);
        Handle { table: Arc::downgrade(&self.0), key }
    }

    /// Nothing, if the handle is from before the device was opened again.
    pub fn get<T: Any + Send + Sync>(&self, handle: &Handle) -> Option<Arc<T>> {
        let is_own = handle.table.as_ptr() == Arc::as_ptr(&self.0);
        self.0.lock().get(&handle.key).filter(|_| is_own)?.clone().downcast().ok()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // It is freed after the lock has been released.
        let _recording = self.table.upgrade().and_then(|table| table.lock().remove(&self.key));
    }
}

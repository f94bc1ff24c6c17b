//! Sharing out the host's copying among its workers.

use ork_driver_api::Host;
use parking_lot::Mutex;

/// A share of copying that is worth waking a worker for.
pub const SHARE_BYTES: usize = 128 << 10;

/// Copying of `len` bytes in all, on the workers if it is enough to wake them for.
pub fn share_out<T: Send>(host: &Host, len: usize, shares: Vec<T>, copy: impl Fn(T) + Sync) {
    if len <= 8 * SHARE_BYTES {
        shares.into_iter().for_each(copy)
    } else {
        for_each(host, shares, copy)
    }
}

/// Calls `job` with each item, on the host's workers.
pub fn for_each<T: Send>(host: &Host, items: impl IntoIterator<Item = T>, job: impl Fn(T) + Sync) {
    let items: Vec<Mutex<Option<T>>> =
        items.into_iter().map(|item| Mutex::new(Some(item))).collect();
    host.workers.run(items.len(), &|index| items[index].lock().take().into_iter().for_each(&job));
}

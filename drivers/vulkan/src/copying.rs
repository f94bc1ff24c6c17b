//! Sharing out the host's copying among its workers.

use ork_driver_api::Host;

/// A share of copying that is worth waking a worker for.
pub const SHARE_BYTES: usize = 128 << 10;

/// Copying of `len` bytes in all, on the workers if it is enough to wake them for.
pub fn share_out<T: Send>(host: &Host, len: usize, shares: Vec<T>, copy: impl Fn(T) + Sync) {
    if len <= 8 * SHARE_BYTES {
        shares.into_iter().for_each(copy)
    } else {
        host.workers.for_each(shares, copy)
    }
}

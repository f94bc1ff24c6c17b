//! The two types of buffer. Each buffer's context is its base address.

pub mod shared;
pub mod weights;

use crate::abi::Handle;
use crate::plugin;

/// A cache line, so that no two tensors share one.
extern "C" fn alignment(_kind: Handle) -> usize {
    64
}

unsafe extern "C" fn base(buffer: Handle) -> *mut u8 {
    // SAFETY: ggml calls a buffer's functions with that buffer.
    unsafe { plugin().host.context(buffer) }
}

//! ggml's backend interface, declared by hand so that one binary serves several versions of it.

mod host;
mod layout;
mod tensor;

use std::ffi::{c_char, c_int, c_void};

pub use host::{Host, Library};
pub use layout::{Layout, Slot};
pub use tensor::{Op, Tensor};

/// An object that is only ever handled by address: a registry, device, buffer type or graph.
pub type Handle = *const c_void;

/// `GGML_STATUS_SUCCESS`.
pub const SUCCESS: c_int = 0;
/// `GGML_STATUS_FAILED`.
pub const FAILED: c_int = -1;
/// `GGML_BACKEND_DEVICE_TYPE_ACCEL`.
pub const ACCELERATOR: c_int = 3;

/// `ggml_backend_dev_props`.
#[repr(C)]
pub struct Properties {
    pub name: *const c_char,
    pub description: *const c_char,
    pub memory_free: usize,
    pub memory_total: usize,
    pub kind: c_int,
    pub id: *const c_char,
    /// Asynchronous calls, a host buffer type, buffers over host memory, events.
    pub optional_features: [bool; 4],
    /// Padding before ggml 0.20.
    pub loads_by_mmap: bool,
}

//! ggml's backend interface, declared by hand so that one binary serves several versions of it.

mod cpu;
mod ggml;
mod graph;
mod layout;
mod library;
mod registry;
mod tensor;

use std::ffi::{c_char, c_int, c_void};

pub use cpu::{AbortCallback, CpuBackend, CpuDevice, Repacked};
pub use ggml::{Ggml, Usage};
pub use graph::{Graph, Node};
pub use layout::{Layout, Slot};
pub use registry::{Gpu, Registry};
pub use tensor::Tensor;

/// An object that is only ever handled by address: a registry, device, buffer type or graph.
pub type Handle = *const c_void;

/// `GGML_STATUS_SUCCESS`.
pub const SUCCESS: c_int = 0;
/// `GGML_STATUS_FAILED`.
pub const FAILED: c_int = -1;
/// `GGML_STATUS_ABORTED`.
pub const ABORTED: c_int = 1;

/// `ggml_backend_dev_type`.
pub mod device_type {
    use std::ffi::c_int;

    pub const CPU: c_int = 0;
    pub const GPU: c_int = 1;
    pub const INTEGRATED_GPU: c_int = 2;
}

/// `ggml_backend_dev_props`.
#[repr(C)]
pub struct Properties {
    pub name: *const c_char,
    pub description: *const c_char,
    pub memory_free: usize,
    pub memory_total: usize,
    pub kind: c_int,
    pub id: *const c_char,
    pub is_asynchronous: bool,
    pub has_host_buffer_type: bool,
    pub wraps_host_memory: bool,
    pub has_events: bool,
    /// Padding before ggml 0.20.
    pub loads_by_mmap: bool,
}

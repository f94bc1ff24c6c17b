//! The structures of `onnxruntime_ep_c_api.h` in version 1.23, which the bindings lack.

use std::ffi::{c_char, c_void};

use ort_sys::{
    OrtEpDevice, OrtGraph, OrtHardwareDevice, OrtKernelContext, OrtNode, OrtSessionOptions,
    OrtStatusPtr as Status,
};

use crate::fused_node::FusedNode;
use crate::provider::Provider;

/// A parameter that the plug-in does not look at.
pub type Opaque = *const c_void;
/// An optional function that the plug-in does not have.
type Absent = Option<unsafe extern "C" fn()>;

/// `OrtEpFactory`.
#[repr(C)]
pub struct Factory {
    pub version: u32,
    pub name: extern "C" fn(Opaque) -> *const c_char,
    pub vendor: extern "C" fn(Opaque) -> *const c_char,
    pub supported_devices: unsafe extern "C" fn(
        Opaque,
        *const &OrtHardwareDevice,
        usize,
        *mut *mut OrtEpDevice,
        usize,
        *mut usize,
    ) -> Status,
    pub create_provider: unsafe extern "C" fn(
        Opaque,
        Opaque,
        Opaque,
        usize,
        &OrtSessionOptions,
        Opaque,
        *mut *mut ProviderTable,
    ) -> Status,
    pub release_provider: extern "C" fn(Opaque, Option<Box<ProviderTable>>),
    pub vendor_id: extern "C" fn(Opaque) -> u32,
    pub version_text: extern "C" fn(Opaque) -> *const c_char,
    pub validate_compiled_model: Absent,
    pub create_allocator: unsafe extern "C" fn(Opaque, Opaque, Opaque, *mut Opaque) -> Status,
    pub release_allocator: extern "C" fn(Opaque, Opaque),
    /// The host calls this one even if it is null.
    pub create_data_transfer: unsafe extern "C" fn(Opaque, *mut Opaque) -> Status,
    pub is_stream_aware: extern "C" fn(Opaque) -> bool,
    pub create_stream: Absent,
}

/// `OrtEp`, followed by the plug-in's state for one of the program's sessions.
#[repr(C)]
pub struct ProviderTable {
    pub version: u32,
    pub name: extern "C" fn(Opaque) -> *const c_char,
    pub capability: unsafe extern "C" fn(&mut Self, &OrtGraph, Opaque) -> Status,
    pub compile: unsafe extern "C" fn(
        &mut Self,
        *const &OrtGraph,
        *const &OrtNode,
        usize,
        *mut *mut NodeTable,
        Opaque,
    ) -> Status,
    pub release_nodes: unsafe extern "C" fn(Opaque, *const *mut NodeTable, usize),
    pub preferred_layout: unsafe extern "C" fn(Opaque, *mut u32) -> Status,
    pub should_convert_layout: Absent,
    pub set_dynamic_options: Absent,
    pub on_run_start: extern "C" fn(&Self, Opaque) -> Status,
    pub on_run_end: Absent,
    pub create_allocator: Absent,
    pub create_stream: Absent,
    pub compiled_model_compatibility: Absent,
    pub provider: Provider,
}

/// `OrtNodeComputeInfo`, followed by the plug-in's state for one fused node.
#[repr(C)]
pub struct NodeTable {
    pub version: u32,
    pub create_state: unsafe extern "C" fn(Opaque, Opaque, *mut Opaque) -> Status,
    pub compute: unsafe extern "C" fn(&Self, Opaque, *mut OrtKernelContext) -> Status,
    pub release_state: extern "C" fn(Opaque, Opaque),
    pub node: FusedNode,
}

/// `OrtNodeFusionOptions`.
#[repr(C)]
pub struct FusionOptions {
    pub version: u32,
    pub drops_constants: bool,
}

/// The start of `OrtEpApi`, which is the host's.
#[repr(C)]
pub struct ProviderApi {
    pub create_device: unsafe extern "C" fn(
        Opaque,
        &OrtHardwareDevice,
        Opaque,
        Opaque,
        *mut *mut OrtEpDevice,
    ) -> Status,
    pub release_device: Absent,
    pub fuse: unsafe extern "C" fn(Opaque, *const *const OrtNode, usize, &FusionOptions) -> Status,
}

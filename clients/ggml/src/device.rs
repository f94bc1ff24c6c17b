//! The registry and its one device.
//!
//! The device calls itself a GPU, since llama.cpp gives whole layers and their KV cache to no other.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::{self, null};

use crate::abi::{Handle, Layout, Properties, Slot, Tensor, device_type};
use crate::buffers::Kind;
use crate::name::{NAME, name};
use crate::{backend, claims, plugin};

const DESCRIPTION: &CStr = c"Ork daemon";

/// The objects that ggml knows the plug-in by.
pub struct Objects {
    pub registry: Handle,
    device: Handle,
    /// In the order of [`Kind::ALL`].
    buffer_types: [Handle; 3],
    /// The types that the model loader tries after the default one, and then null.
    extra_types: [Handle; 2],
}

// SAFETY: the objects are never written to or freed once they are made.
unsafe impl Send for Objects {}
// SAFETY: as above.
unsafe impl Sync for Objects {}

impl Objects {
    pub fn new(layout: Layout) -> Self {
        #[repr(C)]
        struct Registry {
            api_version: c_int,
            table: [Slot; 4],
            context: Handle,
        }
        let registry = Box::into_raw(Box::new(Registry {
            api_version: layout.api_version(),
            table: [name as Slot, device_count as Slot, device_at as Slot, function as Slot],
            context: null(),
        })) as Handle;
        let object =
            |table: &[Slot], parent| [table, &[parent, null()]].concat().leak().as_ptr().cast();
        let device = object(&device_table(), registry);
        let buffer_types = Kind::ALL.map(|kind| object(&kind.type_table(layout), device));
        Self {
            registry,
            device,
            buffer_types,
            extra_types: [buffer_types[Kind::Weights as usize], null()],
        }
    }

    /// Which of the plug-in's buffer types this is, if any.
    pub fn kind(&self, buffer_type: Handle) -> Option<Kind> {
        Kind::ALL.into_iter().find(|&kind| self.buffer_types[kind as usize] == buffer_type)
    }
}

/// `ggml_backend_device_i`.
fn device_table() -> [Slot; 15] {
    let (buffer_from_pointer, offload_op) = (null(), null());
    let (new_event, free_event, await_event) = (null(), null(), null());
    [
        name as Slot,
        description as Slot,
        memory as Slot,
        kind as Slot,
        properties as Slot,
        backend::new as Slot,
        default_buffer_type as Slot,
        host_buffer_type as Slot,
        buffer_from_pointer,
        supports_op as Slot,
        supports_buffer_type as Slot,
        offload_op,
        new_event,
        free_event,
        await_event,
    ]
}

extern "C" fn device_count(_registry: Handle) -> usize {
    1
}

extern "C" fn device_at(_registry: Handle, _index: usize) -> Handle {
    plugin().objects.device
}

/// The functions that programs ask a registry for by name.
unsafe extern "C" fn function(_registry: Handle, name: *const c_char) -> Slot {
    // SAFETY: ggml passes a C string.
    match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"ggml_backend_dev_get_extra_bufts" => extra_buffer_types as Slot,
        b"ggml_backend_set_n_threads" => backend::set_threads as Slot,
        b"ggml_backend_set_abort_callback" => backend::set_abort_callback as Slot,
        _ => null(),
    }
}

extern "C" fn description(_device: Handle) -> *const c_char {
    DESCRIPTION.as_ptr()
}

/// All that the device holds is in system memory. With the CPU's figures, llama.cpp's `--fit`
/// chooses the context that it would without Ork.
unsafe extern "C" fn memory(_device: Handle, free: *mut usize, total: *mut usize) {
    // SAFETY: ggml passes two places to write to.
    unsafe { (*free, *total) = plugin().cpu.memory() };
}

extern "C" fn kind(_device: Handle) -> c_int {
    device_type::GPU
}

unsafe extern "C" fn properties(_device: Handle, out: *mut Properties) {
    let (memory_free, memory_total) = plugin().cpu.memory();
    let properties = Properties {
        name: NAME.as_ptr(),
        description: DESCRIPTION.as_ptr(),
        memory_free,
        memory_total,
        kind: device_type::GPU,
        // Old versions list a plug-in again each time they load it, and tell the copies by this.
        id: NAME.as_ptr(),
        is_asynchronous: false,
        has_host_buffer_type: true,
        wraps_host_memory: false,
        has_events: false,
        loads_by_mmap: true,
    };
    // SAFETY: ggml passes a place to write to, of the same size in every known layout.
    unsafe { ptr::write(out, properties) };
}

extern "C" fn default_buffer_type(_device: Handle) -> Handle {
    plugin().objects.buffer_types[Kind::Device as usize]
}

extern "C" fn host_buffer_type(_device: Handle) -> Handle {
    plugin().objects.buffer_types[Kind::Host as usize]
}

extern "C" fn extra_buffer_types(_device: Handle) -> *const Handle {
    plugin().objects.extra_types.as_ptr()
}

/// ggml copies an operand that lies in any other type of buffer into the default one.
extern "C" fn supports_buffer_type(_device: Handle, buffer_type: Handle) -> bool {
    plugin().objects.kind(buffer_type).is_some()
}

extern "C" fn supports_op(_device: Handle, node: &Tensor) -> bool {
    claims::takes(node)
}

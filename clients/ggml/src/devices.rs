//! The registry and its two devices.
//!
//! llama.cpp takes an accelerator's one buffer type both for weights and for activations. Those
//! need different memory, so there are two accelerators: `ORK` computes, in memory that it shares
//! with the daemon, and `ORK_WEIGHTS` only offers a place for weights.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::{self, null};

use ork_tensor::WeightType;

use crate::abi::{ACCELERATOR, Handle, Layout, Op, Properties, Slot, Tensor};
use crate::product::Product;
use crate::{backend, buffers, plugin};

/// The objects that ggml knows the plug-in by.
pub struct Objects {
    pub registry: Handle,
    pub computing_device: Handle,
    weights_device: Handle,
    shared_type: Handle,
    weights_type: Handle,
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
            table: [registry_name as Slot, device_count as Slot, device_at as Slot, null()],
            context: null(),
        })) as Handle;
        let object = |table: &[Slot], parent| [table, &[parent, null()]].concat().leak().as_ptr();
        let [computing_device, weights_device] =
            [(); 2].map(|()| object(&device_table(), registry).cast());
        Self {
            registry,
            computing_device,
            weights_device,
            shared_type: object(&buffers::shared::type_table(layout), computing_device).cast(),
            weights_type: object(&buffers::weights::type_table(layout), weights_device).cast(),
        }
    }
}

/// `ggml_backend_device_i`.
fn device_table() -> [Slot; 15] {
    let (host_buffer_type, buffer_from_pointer, offload_op) = (null(), null(), null());
    let (new_event, free_event, await_event) = (null(), null(), null());
    [
        name as Slot,
        description as Slot,
        memory as Slot,
        kind as Slot,
        properties as Slot,
        backend::new as Slot,
        buffer_type as Slot,
        host_buffer_type,
        buffer_from_pointer,
        supports_op as Slot,
        supports_buffer_type as Slot,
        offload_op,
        new_event,
        free_event,
        await_event,
    ]
}

extern "C" fn registry_name(_registry: Handle) -> *const c_char {
    c"ORK".as_ptr()
}

extern "C" fn device_count(_registry: Handle) -> usize {
    2
}

/// Of the backends that can read a tensor, ggml prefers the first.
extern "C" fn device_at(_registry: Handle, index: usize) -> Handle {
    let objects = &plugin().objects;
    if index == 0 { objects.computing_device } else { objects.weights_device }
}

fn computes(device: Handle) -> bool {
    device == plugin().objects.computing_device
}

fn by_device(device: Handle, computing: &'static CStr, weights: &'static CStr) -> *const c_char {
    if computes(device) { computing.as_ptr() } else { weights.as_ptr() }
}

pub extern "C" fn name(device: Handle) -> *const c_char {
    by_device(device, c"ORK", c"ORK_WEIGHTS")
}

extern "C" fn description(device: Handle) -> *const c_char {
    by_device(device, c"Ork daemon", c"Ork daemon's weights")
}

/// Zeros mean that the device has no memory apart from the system's.
unsafe extern "C" fn memory(_device: Handle, free: *mut usize, total: *mut usize) {
    // SAFETY: ggml passes two places to write to.
    unsafe { (*free, *total) = (0, 0) };
}

extern "C" fn kind(_device: Handle) -> c_int {
    ACCELERATOR
}

unsafe extern "C" fn properties(device: Handle, out: *mut Properties) {
    let properties = Properties {
        name: name(device),
        description: description(device),
        memory_free: 0,
        memory_total: 0,
        kind: ACCELERATOR,
        id: null(),
        optional_features: [false; 4],
        loads_by_mmap: true,
    };
    // SAFETY: ggml passes a place to write to, of the same size in every known layout.
    unsafe { ptr::write(out, properties) };
}

extern "C" fn buffer_type(device: Handle) -> Handle {
    let objects = &plugin().objects;
    if computes(device) { objects.shared_type } else { objects.weights_type }
}

/// ggml copies an input that lies in any other type of buffer into a shared one.
extern "C" fn supports_buffer_type(device: Handle, kind: Handle) -> bool {
    kind == buffer_type(device) || kind == plugin().objects.weights_type
}

extern "C" fn supports_op(device: Handle, node: &Tensor) -> bool {
    let plugin = plugin();
    let op = plugin.host.op(node);
    let Some(weight) = node.source(0).filter(|_| matches!(op, Op::MulMat | Op::MulMatId)) else {
        return op == Op::Nothing && computes(device);
    };
    let product = Product::of(&plugin.host, node);
    if plugin.host.buffer_of(weight).is_some_and(|buffer| buffer.is_trial) {
        !computes(device) && holds(weight) && claim(weight, product)
    } else {
        computes(device) && product.is_some() && (holds(weight) || plugin.settings.all_operands)
    }
}

/// Whether a tensor lies in a buffer of weights.
pub fn holds(tensor: &Tensor) -> bool {
    let plugin = plugin();
    let buffer = plugin.host.buffer_of(tensor);
    buffer.is_some_and(|buffer| buffer.buffer_type == plugin.objects.weights_type)
}

/// Answers the model loader's question: will the daemon take this weight?
fn claim(weight: &Tensor, product: Option<Product>) -> bool {
    let mut session = plugin().session();
    let (topic, reason) = match product {
        Some(product) if product.has_one_weight() => {
            match session.claim(weight.name(), product.spec) {
                Ok(()) => return true,
                Err(error) => ("memory".to_owned(), format!("{error:#}")),
            }
        }
        None if WeightType::from_gguf_id(weight.ty).is_none() => {
            (weight.ty.to_string(), format!("Ork has no kernel for GGUF type {}", weight.ty))
        }
        _ => ("shape".to_owned(), format!("Ork does not take its shape, {:?}", weight.ne)),
    };
    let name = weight.name();
    session.say_once(&topic, format_args!("{name:?} and others like it stay with ggml: {reason}"));
    false
}

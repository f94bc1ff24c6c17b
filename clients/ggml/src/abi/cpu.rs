//! ggml's own CPU backend, on which the plug-in runs whatever the daemon does not.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::transmute_copy;
use std::ptr::{NonNull, null, null_mut};

use anyhow::{Context, Result, ensure};

use super::library::{Library, functions};
use super::{Handle, Registry, Slot, Tensor};

/// `ggml_init_params`.
#[repr(C)]
struct ContextParameters {
    bytes: usize,
    memory: *mut c_void,
    holds_no_data: bool,
}

functions!(Functions {
    fn ggml_init(ContextParameters) -> Handle;
    fn ggml_free(Handle);
    fn ggml_graph_overhead_custom(usize, bool) -> usize;
    fn ggml_new_graph_custom(Handle, usize, bool) -> Handle;
    fn ggml_graph_add_node(Handle, &Tensor);
    fn ggml_backend_dev_backend_reg(Handle) -> Handle;
    fn ggml_backend_dev_init(Handle, *const c_char) -> Handle;
    fn ggml_backend_dev_memory(Handle, &mut usize, &mut usize);
    fn ggml_backend_dev_supports_op(Handle, &Tensor) -> bool;
    fn ggml_backend_reg_get_proc_address(Handle, *const c_char) -> Slot;
    fn ggml_backend_graph_compute(Handle, Handle) -> c_int;
    fn ggml_backend_free(Handle);
    fn ggml_backend_buft_alloc_buffer(Handle, usize) -> Handle;
    fn ggml_backend_buft_get_alloc_size(Handle, &Tensor) -> usize;
    fn ggml_backend_buffer_get_base(Handle) -> *mut u8;
    fn ggml_backend_buffer_free(Handle);
    fn ggml_backend_tensor_alloc(Handle, &mut Tensor, *mut u8) -> c_int;
    fn ggml_backend_tensor_set(&mut Tensor, *const u8, usize, usize);
});

/// What the program wants asked, now and then, about whether to give up a graph.
#[derive(Clone, Copy)]
pub struct AbortCallback {
    pub function: unsafe extern "C" fn(*mut c_void) -> bool,
    pub data: *mut c_void,
}

impl AbortCallback {
    pub fn asks_to_stop(self) -> bool {
        // SAFETY: the program keeps the data alive as long as its backend has the callback.
        unsafe { (self.function)(self.data) }
    }
}

pub struct CpuDevice {
    device: Handle,
    ggml: Functions,
}

// SAFETY: ggml's devices last as long as the process, and any thread may use them.
unsafe impl Send for CpuDevice {}
// SAFETY: as above.
unsafe impl Sync for CpuDevice {}

impl CpuDevice {
    pub fn find(registry: &Registry) -> Result<Self> {
        let device = registry.cpu().context("this program's ggml has no CPU backend")?;
        Ok(Self { device, ggml: Functions::find(Library::base())? })
    }

    /// Free and total bytes.
    pub fn memory(&self) -> (usize, usize) {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the device is live.
        unsafe { (self.ggml.ggml_backend_dev_memory)(self.device, &mut free, &mut total) };
        (free, total)
    }

    pub fn supports(&self, node: &Tensor) -> bool {
        // SAFETY: the device is live.
        unsafe { (self.ggml.ggml_backend_dev_supports_op)(self.device, node) }
    }

    /// One of the functions that a backend may offer by name.
    ///
    /// # Safety
    /// `F` must be a function pointer with that function's signature.
    unsafe fn optional<F>(&self, name: &CStr) -> Option<F> {
        // SAFETY: the device is live, and the caller's promise.
        unsafe {
            let backend = (self.ggml.ggml_backend_dev_backend_reg)(self.device);
            let address = (self.ggml.ggml_backend_reg_get_proc_address)(backend, name.as_ptr());
            (!address.is_null()).then(|| transmute_copy(&address))
        }
    }

    /// The types of buffer that hold weights in the order of a faster kernel, best first.
    fn repacking_types(&self) -> impl Iterator<Item = Handle> {
        type List = unsafe extern "C" fn(Handle) -> *const Handle;
        // SAFETY: that is its signature, and it returns null or a static list that ends in null.
        unsafe {
            let list = self.optional::<List>(c"ggml_backend_dev_get_extra_bufts");
            let list = list.map(|list| list(self.device)).filter(|list| !list.is_null());
            (0..).map_while(move |index| Some(*list?.add(index))).take_while(|kind| !kind.is_null())
        }
    }

    /// The type of buffer that llama.cpp's loader would choose for the weight of this product.
    pub fn repacking_type(&'static self, product: &Tensor) -> Option<RepackingType> {
        let (weight, x) = (product.source(0)?, product.source(1)?.unplaced());
        let suits = |&kind: &Handle| {
            Repacked::allocate(self, kind, weight, 0).is_some_and(|empty| {
                let mut trial = empty.substitute_in(product);
                trial.sources[1] = Some(NonNull::from(&x));
                self.supports(&trial)
            })
        };
        self.repacking_types().find(suits).map(|kind| RepackingType { device: self, kind })
    }
}

/// A type of buffer that suits some weight.
pub struct RepackingType {
    device: &'static CpuDevice,
    kind: Handle,
}

impl RepackingType {
    /// Repacks that weight from all its bytes, if there is memory.
    pub fn repack(self, weight: &Tensor, bytes: &[u8]) -> Option<Repacked> {
        let ggml = &self.device.ggml;
        // SAFETY: the new buffer has the size that its type asks for, and ggml checks the rest.
        unsafe {
            let size = (ggml.ggml_backend_buft_get_alloc_size)(self.kind, weight);
            let mut repacked = Repacked::allocate(self.device, self.kind, weight, size)?;
            let (buffer, tensor) = (repacked.tensor.buffer, &mut *repacked.tensor);
            tensor.buffer = null();
            (ggml.ggml_backend_tensor_alloc)(
                buffer,
                tensor,
                (ggml.ggml_backend_buffer_get_base)(buffer),
            );
            (ggml.ggml_backend_tensor_set)(tensor, bytes.as_ptr(), 0, bytes.len());
            Some(repacked)
        }
    }
}

/// A weight in a buffer of its own, in the form that ggml's CPU code multiplies fastest.
pub struct Repacked {
    device: &'static CpuDevice,
    tensor: Box<Tensor>,
}

// SAFETY: nothing else refers to the tensor or its buffer, and ggml ties neither to a thread.
unsafe impl Send for Repacked {}

impl Repacked {
    fn allocate(
        device: &'static CpuDevice,
        kind: Handle,
        weight: &Tensor,
        size: usize,
    ) -> Option<Self> {
        let mut tensor = Box::new(weight.unplaced());
        // SAFETY: the type is one that the device offers.
        tensor.buffer = unsafe { (device.ggml.ggml_backend_buft_alloc_buffer)(kind, size) };
        (!tensor.buffer.is_null()).then(|| Self { device, tensor })
    }

    /// A copy of a product that has this for its weight. It must not outlive `self`.
    fn substitute_in(&self, product: &Tensor) -> Tensor {
        let mut product = product.duplicate();
        product.sources[0] = Some(NonNull::from(&*self.tensor));
        product
    }
}

impl Drop for Repacked {
    fn drop(&mut self) {
        // SAFETY: the buffer is this value's own.
        unsafe { (self.device.ggml.ggml_backend_buffer_free)(self.tensor.buffer) };
    }
}

/// An instance of the backend, which keeps its scratch memory between graphs.
pub struct CpuBackend {
    device: &'static CpuDevice,
    backend: Handle,
}

impl CpuBackend {
    pub fn new(device: &'static CpuDevice) -> Result<Self> {
        // SAFETY: the device is live, and takes no parameters.
        let backend = unsafe { (device.ggml.ggml_backend_dev_init)(device.device, null()) };
        ensure!(!backend.is_null(), "ggml's CPU backend did not start");
        Ok(Self { device, backend })
    }

    pub fn configure(&mut self, threads: Option<c_int>, abort: Option<AbortCallback>) {
        type SetThreads = unsafe extern "C" fn(Handle, c_int);
        type SetAbort = unsafe extern "C" fn(Handle, Slot, *mut c_void);
        // SAFETY: those are the signatures, and the backend is live.
        unsafe {
            let set_threads = self.device.optional::<SetThreads>(c"ggml_backend_set_n_threads");
            if let Some((set, threads)) = set_threads.zip(threads) {
                set(self.backend, threads);
            }
            if let Some(set) = self.device.optional::<SetAbort>(c"ggml_backend_set_abort_callback")
            {
                let function = abort.map_or(null(), |abort| abort.function as Slot);
                set(self.backend, function, abort.map_or(null_mut(), |abort| abort.data));
            }
        }
    }

    /// Computes nodes in order, each with the repacked weight that stands in for its own, if any.
    /// Returns ggml's status.
    ///
    /// # Safety
    /// Every operand must have memory that holds its contents, which nothing else is using.
    pub unsafe fn compute(&mut self, nodes: &[(&Tensor, Option<&Repacked>)]) -> c_int {
        let ggml = &self.device.ggml;
        let substitutes: Vec<_> = nodes
            .iter()
            .map(|(node, weight)| weight.map(|weight| weight.substitute_in(node)))
            .collect();
        // SAFETY: the context has room for the graph, and the graph for the nodes, which outlive it.
        unsafe {
            let bytes = (ggml.ggml_graph_overhead_custom)(nodes.len(), false);
            let context = (ggml.ggml_init)(ContextParameters {
                bytes,
                memory: null_mut(),
                holds_no_data: true,
            });
            let graph = (ggml.ggml_new_graph_custom)(context, nodes.len(), false);
            for ((node, _), substitute) in nodes.iter().zip(&substitutes) {
                (ggml.ggml_graph_add_node)(graph, substitute.as_ref().unwrap_or(node));
            }
            let status = (ggml.ggml_backend_graph_compute)(self.backend, graph);
            (ggml.ggml_free)(context);
            status
        }
    }
}

impl Drop for CpuBackend {
    fn drop(&mut self) {
        // SAFETY: the backend is this value's own.
        unsafe { (self.device.ggml.ggml_backend_free)(self.backend) };
    }
}

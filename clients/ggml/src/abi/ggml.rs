//! The version of the program's ggml, and its tensors and buffers.

use std::ffi::{CStr, c_char, c_int};
use std::mem::transmute_copy;
use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::library::{Library, functions};
use super::{Handle, Layout, Slot, Tensor};

/// A function that only Ollama's ggml has.
const OLLAMA_MARKER: &CStr = c"ggml_backend_sched_get_attempted_buffer_size";

functions!(Identity {
    fn ggml_version() -> *const c_char;
    fn ggml_tensor_overhead() -> usize;
});

functions!(Functions {
    // Its signature depends on the layout.
    fn ggml_backend_buffer_init();
    fn ggml_backend_buffer_get_type(Handle) -> Handle;
    fn ggml_backend_buffer_get_size(Handle) -> usize;
    fn ggml_backend_buffer_get_usage(Handle) -> c_int;
    fn ggml_nbytes(&Tensor) -> usize;
    fn ggml_op_desc(&Tensor) -> *const c_char;
});

/// A table as C passes it, by value.
#[repr(C)]
struct Table<const SLOTS: usize>([Slot; SLOTS]);

/// The program's ggml.
pub struct Ggml {
    pub layout: Layout,
    /// From ggml 0.10.
    pub(super) numbers_graphs: bool,
    /// From ggml 0.9.6 a graph may have branches that are not taken.
    pub(super) marks_nodes_for_compute: bool,
    functions: Functions,
}

/// What the program says a buffer is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    Any,
    Weights,
    Compute,
}

/// What ggml says of the buffer that holds a tensor.
#[derive(Clone, Copy)]
pub struct BufferFacts {
    pub buffer_type: Handle,
    pub usage: Usage,
    /// The model loader lends a weight such a buffer while it asks who would run its operator.
    pub is_trial: bool,
}

impl Ggml {
    /// Finds the program's ggml, and checks that its layout is a known one.
    pub fn find() -> Result<Self> {
        let ggml = Library::base();
        // Ollama's patches add fields and slots under the same `api_version`, so no version number
        // would show them. Its executable also keeps the list of backends in a static copy of ggml.
        ensure!(
            !ggml.exports(OLLAMA_MARKER),
            "Ollama before 0.30 has its own ggml, whose backend interface differs from llama.cpp's"
        );
        let identity = Identity::find(ggml)
            .context("this program's ggml is too old, or is not a shared library")?;
        // SAFETY: neither has a precondition.
        let (version, overhead) =
            unsafe { ((identity.ggml_version)(), (identity.ggml_tensor_overhead)()) };
        ensure!(!version.is_null(), "this program's ggml does not give its version");
        // SAFETY: it is a static C string.
        let version = unsafe { CStr::from_ptr(version) }.to_string_lossy();
        let layout = Layout::detect(&version, |symbol| ggml.exports(symbol))
            .filter(|_| overhead == Tensor::OVERHEAD)
            .with_context(|| {
                let known = Layout::KNOWN;
                format!("ggml {version:?} has an unknown backend interface (known: {known})")
            })?;
        Ok(Self {
            layout,
            numbers_graphs: !version.starts_with("0.9."),
            marks_nodes_for_compute: ggml.exports(c"ggml_build_forward_select"),
            functions: Functions::find(ggml)?,
        })
    }

    /// The name of a node's operator. Operators' numbers differ between versions of ggml.
    pub(super) fn operator(&self, node: &Tensor) -> &'static str {
        // SAFETY: the numbers in the node are this ggml's own, and their names are static.
        let name = unsafe { CStr::from_ptr((self.functions.ggml_op_desc)(node)) };
        name.to_str().unwrap_or_default()
    }

    /// The addresses from a tensor's first byte to its last.
    pub fn addresses(&self, tensor: &Tensor) -> Range<usize> {
        // SAFETY: the tensor's type is one of this ggml's.
        tensor.address()..tensor.address() + unsafe { (self.functions.ggml_nbytes)(tensor) }
    }

    /// The buffer that holds `tensor`, once it has one.
    pub fn buffer_of(&self, tensor: &Tensor) -> Option<BufferFacts> {
        let (buffer, functions) = (tensor.owner().buffer, &self.functions);
        // SAFETY: a tensor's buffer outlives it.
        (!buffer.is_null()).then(|| unsafe {
            let usage = match (functions.ggml_backend_buffer_get_usage)(buffer) {
                1 => Usage::Weights,
                2 => Usage::Compute,
                _ => Usage::Any,
            };
            let buffer_type = (functions.ggml_backend_buffer_get_type)(buffer);
            BufferFacts {
                buffer_type,
                usage,
                is_trial: usage == Usage::Any && self.size(buffer) == 0,
            }
        })
    }

    /// A buffer's size in bytes.
    ///
    /// # Safety
    /// `buffer` must be a live buffer.
    pub unsafe fn size(&self, buffer: Handle) -> usize {
        // SAFETY: the caller's promise.
        unsafe { (self.functions.ggml_backend_buffer_get_size)(buffer) }
    }

    /// Makes a buffer object, which ggml frees. `functions` are as for [`Layout::buffer_table`].
    pub fn new_buffer(
        &self,
        kind: Handle,
        functions: [Slot; 6],
        base: *mut u8,
        size: usize,
    ) -> Handle {
        let table = self.layout.buffer_table(functions);
        let init = match self.layout {
            Layout::Plain => Self::init_buffer::<9>,
            Layout::Copies2d | Layout::ListAllocation => Self::init_buffer::<11>,
            Layout::ListCopies => Self::init_buffer::<14>,
        };
        init(self, kind, &table, base, size)
    }

    fn init_buffer<const SLOTS: usize>(
        &self,
        kind: Handle,
        table: &[Slot],
        base: *mut u8,
        size: usize,
    ) -> Handle {
        let table = Table(std::array::from_fn(|slot| table[slot]));
        // SAFETY: this is the function's signature where its table has `SLOTS` slots. It only
        // stores its arguments.
        let init: extern "C" fn(Handle, Table<SLOTS>, *mut u8, usize) -> Handle =
            unsafe { transmute_copy(&self.functions.ggml_backend_buffer_init) };
        init(kind, table, base, size)
    }

    /// The `base` that [`Ggml::new_buffer`] was given.
    ///
    /// # Safety
    /// `buffer` must be a live buffer from that function.
    pub unsafe fn context(&self, buffer: Handle) -> *mut u8 {
        // SAFETY: the table is followed by the buffer type, and that by the context.
        unsafe { buffer.cast::<*mut u8>().add(self.layout.buffer_slots() + 1).read() }
    }
}

//! The ggml that loaded the plug-in. Linking to it would tie the plug-in to one soname.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::transmute_copy;

use anyhow::{Context, Result, ensure};

use super::{Handle, Layout, Op, Slot, Tensor};

/// A shared library that the program has loaded already.
#[derive(Clone, Copy)]
pub struct Library(*mut c_void);

impl Library {
    /// The first of `sonames` that is loaded, even privately, or else the program's global scope.
    pub fn loaded(sonames: &[&CStr]) -> Self {
        let handles = sonames.iter().map(|soname| {
            // SAFETY: with RTLD_NOLOAD nothing is loaded, so no initialiser runs.
            unsafe { libc::dlopen(soname.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }
        });
        Self(handles.into_iter().find(|handle| !handle.is_null()).unwrap_or(libc::RTLD_DEFAULT))
    }

    fn address(self, name: &CStr) -> Option<Slot> {
        // SAFETY: the handle is never closed.
        let address = unsafe { libc::dlsym(self.0, name.as_ptr()) };
        (!address.is_null()).then_some(address.cast_const())
    }

    /// The function called `name`.
    ///
    /// # Safety
    /// `F` must be a function pointer with that function's signature.
    pub unsafe fn function<F>(self, name: &CStr) -> Result<F> {
        let address = self.address(name).with_context(|| format!("{name:?} was not found"))?;
        // SAFETY: the caller's promise.
        Ok(unsafe { transmute_copy(&address) })
    }
}

/// A table as C passes it, by value.
#[repr(C)]
struct Table<const SLOTS: usize>([Slot; SLOTS]);

/// The functions and numbering of the program's ggml.
pub struct Host {
    pub layout: Layout,
    ops: Vec<Op>,
    marks_nodes_for_compute: bool,
    buffer_init: unsafe extern "C" fn(),
    buffer_type: unsafe extern "C" fn(Handle) -> Handle,
    buffer_size: unsafe extern "C" fn(Handle) -> usize,
    buffer_usage: unsafe extern "C" fn(Handle) -> c_int,
    block_size: unsafe extern "C" fn(u32) -> usize,
    tensor_bytes: extern "C" fn(&Tensor) -> usize,
    node_count: unsafe extern "C" fn(Handle) -> c_int,
    node: unsafe extern "C" fn(Handle, c_int) -> *const Tensor,
}

/// What ggml says of the buffer that holds a tensor.
pub struct BufferFacts {
    pub buffer_type: Handle,
    /// The model loader lends a weight such a buffer while it asks who would run its operator.
    pub is_trial: bool,
}

impl Host {
    /// Finds the program's ggml, and checks that its layout is a known one.
    pub fn find() -> Result<Self> {
        let ggml =
            Library::loaded(&[c"libggml-base.so.1", c"libggml-base.so.0", c"libggml-base.so"]);
        // SAFETY: these are the signatures in ggml's public headers, in every version that
        // `Layout::detect` accepts; the first two have never had another.
        unsafe {
            let version: extern "C" fn() -> *const c_char = ggml
                .function(c"ggml_version")
                .context("this program's ggml is too old, or is not a shared library")?;
            let overhead: extern "C" fn() -> usize = ggml.function(c"ggml_tensor_overhead")?;
            let version = version();
            // Ollama's returns null.
            ensure!(!version.is_null(), "this program's ggml does not give its version");
            let version = CStr::from_ptr(version).to_string_lossy();
            let layout = Layout::detect(&version, |symbol| ggml.address(symbol).is_some())
                .filter(|_| overhead() == Tensor::OVERHEAD)
                .with_context(|| {
                    let known = Layout::KNOWN;
                    format!("ggml {version:?} has an unknown backend interface (known: {known})")
                })?;
            Ok(Self {
                layout,
                ops: number_ops(ggml.function(c"ggml_op_name")?)?,
                marks_nodes_for_compute: ggml.address(c"ggml_build_forward_select").is_some(),
                buffer_init: ggml.function(c"ggml_backend_buffer_init")?,
                buffer_type: ggml.function(c"ggml_backend_buffer_get_type")?,
                buffer_size: ggml.function(c"ggml_backend_buffer_get_size")?,
                buffer_usage: ggml.function(c"ggml_backend_buffer_get_usage")?,
                block_size: ggml.function(c"ggml_blck_size")?,
                tensor_bytes: ggml.function(c"ggml_nbytes")?,
                node_count: ggml.function(c"ggml_graph_n_nodes")?,
                node: ggml.function(c"ggml_graph_node")?,
            })
        }
    }

    pub fn op(&self, node: &Tensor) -> Op {
        self.ops.get(node.op as usize).copied().unwrap_or(Op::Other)
    }

    /// Elements in one block of the tensor's type.
    pub fn block_size(&self, tensor: &Tensor) -> usize {
        // SAFETY: the type is one that this ggml gave a tensor.
        unsafe { (self.block_size)(tensor.ty) }
    }

    /// Bytes from the tensor's first to its last.
    pub fn bytes(&self, tensor: &Tensor) -> usize {
        (self.tensor_bytes)(tensor)
    }

    /// The buffer that holds `tensor`, once it has one.
    pub fn buffer_of(&self, tensor: &Tensor) -> Option<BufferFacts> {
        let buffer = tensor.owner().buffer;
        // SAFETY: a tensor's buffer outlives it.
        (!buffer.is_null()).then(|| unsafe {
            BufferFacts {
                buffer_type: (self.buffer_type)(buffer),
                is_trial: (self.buffer_size)(buffer) == 0 && (self.buffer_usage)(buffer) == 0,
            }
        })
    }

    /// A buffer's size in bytes.
    ///
    /// # Safety
    /// `buffer` must be a live buffer.
    pub unsafe fn size(&self, buffer: Handle) -> usize {
        // SAFETY: the caller's promise.
        unsafe { (self.buffer_size)(buffer) }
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
            unsafe { transmute_copy(&self.buffer_init) };
        init(kind, table, base, size)
    }

    /// The `base` that [`Host::new_buffer`] was given.
    ///
    /// # Safety
    /// `buffer` must be a live buffer from that function.
    pub unsafe fn context(&self, buffer: Handle) -> *mut u8 {
        // SAFETY: the table is followed by the buffer type, and that by the context.
        unsafe { buffer.cast::<*mut u8>().add(self.layout.buffer_slots() + 1).read() }
    }

    /// The nodes of a graph that have something to compute, in order.
    ///
    /// # Safety
    /// `graph` must be a graph that outlives `'graph`.
    pub unsafe fn work<'graph>(&self, graph: Handle) -> impl Iterator<Item = &'graph Tensor> {
        // SAFETY: the caller's promise, and the indices are below the count.
        let nodes = unsafe { (0..(self.node_count)(graph)).map(move |i| &*(self.node)(graph, i)) };
        nodes.filter(|node| {
            let taken = node.is_marked_for_compute() || !self.marks_nodes_for_compute;
            taken && self.op(node) != Op::Nothing && !node.is_empty()
        })
    }
}

/// Reads operator names up to GET_ROWS, which follows all that matter here. ggml's function does
/// not check its bounds.
fn number_ops(op_name: extern "C" fn(c_int) -> *const c_char) -> Result<Vec<Op>> {
    // SAFETY: the names are static C strings.
    let names = (0..).map(|number| unsafe { CStr::from_ptr(op_name(number)) }.to_bytes());
    let ops: Vec<Op> = names
        .take_while(|name| name != b"GET_ROWS")
        .map(|name| match name {
            b"NONE" | b"VIEW" | b"RESHAPE" | b"PERMUTE" | b"TRANSPOSE" => Op::Nothing,
            b"MUL_MAT" => Op::MulMat,
            b"MUL_MAT_ID" => Op::MulMatId,
            _ => Op::Other,
        })
        .collect();
    ensure!(
        ops.contains(&Op::MulMat),
        "this program's ggml orders its operators in an unknown way"
    );
    Ok(ops)
}

//! ggml's CPU backend.

use std::ffi::c_char;
use std::path::Path;
use std::ptr::null_mut;

use anyhow::Context;
use libloading::Library;

use crate::native::{Pointer, call};
use crate::race::{Problem, Rival};

/// `libggml-cpu.so`, through which `libggml-base.so` is found too.
pub fn load(folder: &Path) -> anyhow::Result<Library> {
    // SAFETY: the user named this library.
    unsafe { Library::new(folder.join("libggml-cpu.so")) }.context("cannot load ggml")
}

#[repr(C)]
struct InitParams {
    size: usize,
    buffer: Pointer,
    no_alloc: bool,
}

/// A graph of products.
pub struct Ggml<'a> {
    library: &'a Library,
    backend: Pointer,
    graph: Pointer,
    contexts: [Pointer; 2],
    buffers: [Pointer; 2],
    outputs: Vec<(&'a Problem, Pointer)>,
    /// Whether the weights are in ggml's interleaved layout, which it has for some types.
    pub repacked: bool,
}

impl<'a> Ggml<'a> {
    /// Repacks the weights if ggml can, as llama.cpp does.
    pub fn new(library: &'a Library, problems: &[&'a Problem], threads: i32) -> Self {
        Self::build(library, problems, threads, true)
            .or_else(|| Self::build(library, problems, threads, false))
            .expect("ggml has this type")
    }

    fn build(
        g: &'a Library,
        problems: &[&'a Problem],
        threads: i32,
        repacked: bool,
    ) -> Option<Self> {
        // SAFETY: the signatures are those of ggml.h, ggml-backend.h and ggml-alloc.h, and every
        // copy has its tensor's size.
        unsafe {
            let backend = call!(g, ggml_backend_cpu_init() -> Pointer);
            call!(g, ggml_backend_cpu_set_n_threads(backend => Pointer, threads => i32));
            let device = call!(g, ggml_backend_get_device(backend => Pointer) -> Pointer);
            let contexts = [(); 2].map(|()| {
                let params = InitParams { size: 4 << 20, buffer: null_mut(), no_alloc: true };
                call!(g, ggml_init(params => InitParams) -> Pointer)
            });
            let matrix = |context: Pointer, ty: u32, k: usize, rows: usize| call!(g, ggml_new_tensor_2d(context => Pointer, ty => u32, k => usize, rows => usize) -> Pointer);
            let graph = call!(g, ggml_new_graph(contexts[1] => Pointer) -> Pointer);
            let product = |&Problem { m, spec, .. }: &Problem| {
                let w = matrix(contexts[0], spec.ty.gguf_id(), spec.k, spec.n);
                let x = matrix(contexts[1], 0, spec.k, m);
                let y = call!(g, ggml_mul_mat(contexts[1] => Pointer, w => Pointer, x => Pointer) -> Pointer);
                call!(g, ggml_build_forward_expand(graph => Pointer, y => Pointer));
                [w, x, y]
            };
            let tensors: Vec<[Pointer; 3]> = problems.iter().copied().map(product).collect();
            let plain = call!(g, ggml_backend_cpu_buffer_type() -> Pointer);
            let for_weights = if repacked { repacking_buffer_type(g, device)? } else { plain };
            let buffers = [(contexts[0], for_weights), (contexts[1], plain)].map(|(context, ty)| {
                call!(g, ggml_backend_alloc_ctx_tensors_from_buft(context => Pointer, ty => Pointer) -> Pointer)
            });
            let outputs =
                problems.iter().zip(&tensors).map(|(&problem, t)| (problem, t[2])).collect();
            let ggml = Self { library: g, backend, graph, contexts, buffers, outputs, repacked };
            for (problem, &[w, x, y]) in problems.iter().zip(&tensors) {
                call!(g, ggml_backend_dev_supports_op(device => Pointer, y => Pointer) -> bool)
                    .then_some(())?;
                for (tensor, bytes) in
                    [(w, &problem.blocks[..]), (x, bytemuck::cast_slice(&problem.floats))]
                {
                    call!(g, ggml_backend_tensor_set(tensor => Pointer, bytes.as_ptr() => *const u8, 0 => usize, bytes.len() => usize));
                }
            }
            Some(ggml)
        }
    }
}

unsafe fn repacking_buffer_type(g: &Library, device: Pointer) -> Option<Pointer> {
    type List = Option<unsafe extern "C" fn(Pointer) -> *const Pointer>;
    let name = c"ggml_backend_dev_get_extra_bufts".as_ptr();
    // SAFETY: the signatures are those of ggml-backend.h, and the list ends in a null.
    unsafe {
        let registry = call!(g, ggml_backend_cpu_reg() -> Pointer);
        let list = call!(g, ggml_backend_reg_get_proc_address(registry => Pointer, name => *const c_char) -> List)?;
        Some(*list(device)).filter(|first| !first.is_null())
    }
}

impl Rival for Ggml<'_> {
    fn run(&mut self) {
        // SAFETY: the graph and its buffers are alive.
        let status = unsafe {
            call!(self.library, ggml_backend_graph_compute(self.backend => Pointer, self.graph => Pointer) -> i32)
        };
        assert_eq!(status, 0);
    }

    fn check(&self) {
        for &(problem, tensor) in &self.outputs {
            // SAFETY: the tensor is in host memory, and has this many floats.
            let y = unsafe {
                let data = call!(self.library, ggml_get_data(tensor => Pointer) -> *const f32);
                std::slice::from_raw_parts(data, problem.m * problem.spec.n)
            };
            problem.check(&problem.floats, y, 2e-2);
        }
    }
}

impl Drop for Ggml<'_> {
    fn drop(&mut self) {
        // SAFETY: each was made by `build`, and is freed once.
        unsafe {
            for (buffer, context) in self.buffers.into_iter().zip(self.contexts) {
                call!(self.library, ggml_backend_buffer_free(buffer => Pointer));
                call!(self.library, ggml_free(context => Pointer));
            }
            call!(self.library, ggml_backend_free(self.backend => Pointer));
        }
    }
}

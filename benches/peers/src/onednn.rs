//! oneDNN's u8 by i8 product, on weights in the layout that it chooses.

use std::path::Path;
use std::ptr::null_mut;

use anyhow::Context;
use libloading::Library;
use ork_cpu::KernelSet;

use crate::native::{Pointer, call};
use crate::race::{Problem, Rival};

// From dnnl_types.h.
const S32: i32 = 4;
const S8: i32 = 5;
const U8: i32 = 6;
const ANY: i32 = 1;
const ROW_MAJOR: i32 = 3;
const COLUMN_MAJOR: i32 = 14;
const QUERY_WEIGHTS: i32 = 131;
const SOURCE: i32 = 1;
const DESTINATION: i32 = 17;
const WEIGHTS: i32 = 33;

#[repr(C)]
struct Argument(i32, Pointer);

/// Calls a function that makes an object and returns a status.
macro_rules! create {
    ($library:expr, $name:ident($($argument:expr => $ty:ty),*)) => {{
        let mut made: Pointer = null_mut();
        let status = call!($library, $name(&mut made => *mut Pointer, $($argument => $ty),*) -> i32);
        assert_eq!(status, 0, stringify!($name));
        made
    }};
}

/// What holds oneDNN to the instructions that Ork's kernels use.
pub fn instruction_limit(set: KernelSet) -> Option<&'static str> {
    match set {
        KernelSet::Avx2 => Some("AVX2"),
        KernelSet::AvxVnni => Some("AVX2_VNNI"),
        KernelSet::Avx512Bw => Some("AVX512_CORE"),
        _ => None,
    }
}

/// Its objects last until the process ends.
pub struct OneDnn<'a> {
    library: &'a Library,
    problem: &'a Problem,
    stream: Pointer,
    matmul: Pointer,
    arguments: [Argument; 3],
    /// Without VNNI it adds pairs of products in 16 bits, where they saturate.
    may_saturate: bool,
}

pub fn load(file: &Path) -> anyhow::Result<Library> {
    // SAFETY: the user named this library.
    unsafe { Library::new(file) }.context("cannot load oneDNN")
}

impl<'a> OneDnn<'a> {
    pub fn new(d: &'a Library, problem: &'a Problem, may_saturate: bool) -> Self {
        let (m, k, n) = (problem.m, problem.spec.k, problem.spec.n);
        let (none, allocate): (Pointer, Pointer) = (null_mut(), usize::MAX as Pointer);
        // SAFETY: the signatures are those of dnnl.h, and the operands outlive the result.
        unsafe {
            call!(d, omp_set_num_threads(1 => i32));
            let engine = create!(d, dnnl_engine_create(1 => i32, 0 => usize));
            let stream = create!(d, dnnl_stream_create(engine => Pointer, 1 => u32));
            let matrix = |sizes: [usize; 2], ty: i32, order: i32| create!(d, dnnl_memory_desc_create_with_tag(2 => i32, sizes.as_ptr() => *const usize, ty => i32, order => i32));
            let memory = |layout: Pointer, data: Pointer| create!(d, dnnl_memory_create(layout => Pointer, engine => Pointer, data => Pointer));
            let (x, y) = (matrix([m, k], U8, ROW_MAJOR), matrix([m, n], S32, ROW_MAJOR));
            let (any, plain) = (matrix([k, n], S8, ANY), matrix([k, n], S8, COLUMN_MAJOR));
            let plan = create!(d, dnnl_matmul_primitive_desc_create(engine => Pointer, x => Pointer, any => Pointer, none => Pointer, y => Pointer, none => Pointer));
            let packed = call!(d, dnnl_primitive_desc_query_md(plan => Pointer, QUERY_WEIGHTS => i32, 0 => i32) -> Pointer);
            let reorder = create!(d, dnnl_reorder_primitive_desc_create(plain => Pointer, engine => Pointer, packed => Pointer, engine => Pointer, none => Pointer));
            let [matmul, reorder] =
                [plan, reorder].map(|plan| create!(d, dnnl_primitive_create(plan => Pointer)));
            let weights = memory(packed, allocate);
            let arguments = [
                Argument(SOURCE, memory(x, problem.integers.as_ptr() as Pointer)),
                Argument(WEIGHTS, weights),
                Argument(DESTINATION, memory(y, allocate)),
            ];
            let rival = Self { library: d, problem, stream, matmul, arguments, may_saturate };
            let source = memory(plain, problem.blocks.as_ptr() as Pointer);
            rival.execute(reorder, &[Argument(SOURCE, source), Argument(DESTINATION, weights)]);
            rival
        }
    }

    fn execute(&self, primitive: Pointer, arguments: &[Argument]) {
        let Self { library: d, stream, .. } = *self;
        // SAFETY: as in `new`.
        let status = unsafe {
            call!(d, dnnl_primitive_execute(primitive => Pointer, stream => Pointer, arguments.len() as i32 => i32, arguments.as_ptr() => *const Argument) -> i32)
                | call!(d, dnnl_stream_wait(stream => Pointer) -> i32)
        };
        assert_eq!(status, 0);
    }
}

impl Rival for OneDnn<'_> {
    fn run(&mut self) {
        self.execute(self.matmul, &self.arguments);
    }

    fn check(&self) {
        let mut data: *const i32 = std::ptr::null();
        // SAFETY: the memory object holds this many i32.
        let y = unsafe {
            call!(self.library, dnnl_memory_get_data_handle(self.arguments[2].1 => Pointer, &mut data => *mut *const i32) -> i32);
            std::slice::from_raw_parts(data, self.problem.m * self.problem.spec.n)
        };
        self.problem.check::<u8, _>(
            bytemuck::cast_slice(&self.problem.integers),
            y,
            if self.may_saturate { 0.2 } else { 0.0 },
        );
    }
}

//! What a call allocates, and how it shares the CPU.

use std::alloc::{GlobalAlloc, Layout as Allocation, System};
use std::cell::Cell;

use ork_cpu_attention::Kernels;
use ork_driver_api::{Cancelled, Host, Inline, Pacer, Tensor};
use ork_graph::DataType::{F16, F32};
use ork_graph::{Attention, Layout, Operator, Softmax, check};

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

/// Counts the bytes that each thread asks for.
struct Counting;

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Allocation) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's conditions are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Allocation) {
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// A node whose inputs repeat one row each, so that any amount of work needs little memory.
struct Repeating {
    operator: Operator,
    layouts: Vec<Layout>,
    memory: Vec<Vec<f32>>,
}

impl Repeating {
    fn new(operator: Operator, inputs: &[Layout], output: [usize; 4], element: f32) -> Self {
        let repeat = |input: &Layout| Layout { strides: [input.strides[0], 0, 0, 0], ..*input };
        let mut layouts = Vec::from_iter(inputs.iter().map(repeat));
        let output = Layout::dense(F32, &output);
        check::layouts(&operator, &layouts, &output, None).unwrap();
        layouts.push(output);
        let memory =
            layouts.iter().map(|layout| vec![element; layout.span().div_ceil(4)]).collect();
        Self { operator, layouts, memory }
    }

    /// The result is `element` throughout.
    fn attention([size, cells, tokens, heads]: [usize; 4], element: f32) -> Self {
        let softmax = Softmax { scale: 0.01, alibi: 0.0, has_mask: false, has_sinks: false };
        let cache = Layout::dense(F32, &[size, cells]);
        let inputs = [Layout::dense(F32, &[size, tokens, heads]), cache, cache];
        let operator = Operator::Attention(Attention { softmax, cap: 0.0, backend: None });
        Self::new(operator, &inputs, [size, heads, tokens, 1], element)
    }

    fn matmul([k, n, m]: [usize; 3]) -> Self {
        let inputs = [Layout::dense(F16, &[k, n]), Layout::dense(F32, &[k, m])];
        Self::new(Operator::MatmulViews, &inputs, [n, m, 1, 1], 0.0)
    }

    /// Also returns the bytes that the call allocated.
    fn run(&mut self, kernels: Kernels, host: &Host) -> (Result<(), Cancelled>, usize) {
        let operands = self.memory.iter_mut().zip(&self.layouts);
        let tensors = Vec::from_iter(
            operands.map(|(at, &layout)| Tensor::new(at.as_mut_ptr().cast(), layout)),
        );
        let before = ALLOCATED.get();
        let (output, inputs) = tensors.split_last().unwrap();
        // SAFETY: the layouts were checked, and each has memory of its own.
        let result = unsafe { kernels.run(&self.operator, inputs, output, &mut Pacer::new(host)) };
        (result, ALLOCATED.get() - before)
    }

    fn has_result(&self, expected: f32) -> bool {
        self.memory[self.memory.len() - 1]
            .iter()
            .all(|result| (result / expected - 1.0).abs() < 0.01)
    }
}

#[test]
fn a_warm_call_allocates_nothing() {
    let shapes = [[64, 100, 1, 4], [64, 1000, 1, 4], [64, 600, 40, 2]];
    let attentions = shapes.map(|shape| Repeating::attention(shape, 1.0));
    let products = [[64, 100, 1], [64, 100, 40]].map(Repeating::matmul);
    let (kernels, host) = (Kernels::best(), Host::uninterrupted(&Inline));
    for mut node in attentions.into_iter().chain(products) {
        node.run(kernels, &host).0.unwrap();
        assert_eq!(node.run(kernels, &host), (Ok(()), 0));
    }
}

/// Any of these would take minutes or hours.
#[test]
fn huge_work_reaches_checkpoints_in_bounded_memory() {
    let most = check::MAX_SIZE;
    let shapes =
        [[1024, most, 1, 256], [1024, most, 512, 2], [1, most, 1 << 18, 1], [1, most, 1, 1 << 18]];
    let attentions = shapes.map(|shape| Repeating::attention(shape, 1.0));
    let products = [[1 << 20, 1 << 20, 1], [1 << 20, 1024, 1024]].map(Repeating::matmul);
    for mut node in attentions.into_iter().chain(products) {
        for kernels in Kernels::all() {
            let (result, allocated) = node.run(kernels, &Host::new(&Inline, &|| Err(Cancelled)));
            assert_eq!(result, Err(Cancelled));
            assert!(allocated < 20 << 20, "{allocated} bytes for {:?}", node.layouts);
        }
    }
}

#[test]
fn another_call_can_run_during_a_checkpoint() {
    let (kernels, interruptions) = (Kernels::best(), Cell::new(0));
    let checkpoint = || {
        let mut other = Repeating::attention([64, 600, 1, 4], 3.0);
        other.run(kernels, &Host::uninterrupted(&Inline)).0?;
        assert!(other.has_result(3.0));
        interruptions.set(interruptions.get() + 1);
        Ok(())
    };
    let mut node = Repeating::attention([64, 16_000, 64, 2], 1.0);
    node.run(kernels, &Host::new(&Inline, &checkpoint)).0.unwrap();
    assert!(interruptions.get() > 0 && node.has_result(1.0));
}

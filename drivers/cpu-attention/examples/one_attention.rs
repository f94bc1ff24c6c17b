//! One warm call of attention on an f16 cache of zeros, for `benches/model_attention.py` to trace.
//!
//! Usage: `one_attention SET SIZE HEADS CACHE_HEADS TOKENS CELLS`

use std::hint::black_box;

use ork_cpu_attention::Kernels;
use ork_driver_api::{Host, Inline, Pacer, Tensor};
use ork_graph::DataType::{F16, F32};
use ork_graph::{Attention, Layout, Operator, Softmax, check};

/// The trace is cut at the first and the last instruction of this function.
#[inline(never)]
fn traced(call: &dyn Fn()) {
    call();
    black_box(());
}

fn main() {
    let mut arguments = std::env::args().skip(1);
    let kernels = arguments.next().and_then(|name| Kernels::named(&name)).expect("a set's name");
    let [size, heads, cache_heads, tokens, cells] =
        [(); 5].map(|()| arguments.next().and_then(|word| word.parse().ok()).expect("five sizes"));

    let softmax = Softmax { scale: 1.0, alibi: 0.0, has_mask: true, has_sinks: false };
    let operator = Operator::Attention(Attention { softmax, cap: 0.0, backend: None });
    let cache = Layout::dense(F16, &[size, cells, cache_heads]);
    let layouts = [
        Layout::dense(F32, &[size, tokens, heads]),
        cache,
        cache,
        Layout::dense(F16, &[cells, tokens]),
        Layout::dense(F32, &[size, heads, tokens]),
    ];
    check::layouts(&operator, &layouts[..4], &layouts[4], None)
        .expect("sizes that suit each other");
    let mut memory = layouts.map(|layout| vec![0u32; layout.span().div_ceil(4)]);
    let [inputs @ .., output]: [_; 5] =
        std::array::from_fn(|index| Tensor::new(memory[index].as_mut_ptr().cast(), layouts[index]));

    let host = Host::uninterrupted(&Inline);
    // SAFETY: the layouts were checked, and each has memory of its own.
    let call =
        || unsafe { kernels.run(&operator, &inputs, &output, &mut Pacer::new(&host)) }.unwrap();
    call();
    traced(black_box(&call));
}

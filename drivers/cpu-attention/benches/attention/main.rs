//! One thread's speed on llama.cpp's layouts, as shares of the FMA peak and of read bandwidth.
//! See docs/performance/cpu-operators.md.
//!
//! Usage: `cargo bench -p ork-cpu-attention -- [SET] [WORDS IN THE NAMES OF CASES]`

mod machine;
mod workload;

use ork_cpu_attention::Kernels;
use ork_graph::DataType::{F16, Q4_0, Q8_0};
use workload::{Kind, Shape, Workload};

const ROUNDS: usize = 5;
const QWEN: Shape = Shape { ty: F16, size: 128, heads: 16, cache_heads: 8, tokens: 1, past: 0 };
const SMOL: Shape = Shape { size: 64, heads: 9, cache_heads: 3, ..QWEN };
const LLAMA: Shape = Shape { heads: 32, ..QWEN };

const CASES: &[(&str, Kind, Shape)] = &[
    ("prompt qwen3 0", Kind::Causal, Shape { tokens: 512, ..QWEN }),
    ("prompt qwen3 2048", Kind::Causal, Shape { tokens: 512, past: 2048, ..QWEN }),
    ("prompt qwen3 8192", Kind::Causal, Shape { tokens: 512, past: 8192, ..QWEN }),
    ("prompt qwen3 2048 q8_0", Kind::Causal, Shape { ty: Q8_0, tokens: 512, past: 2048, ..QWEN }),
    ("prompt qwen3 2048 of 32", Kind::Causal, Shape { tokens: 32, past: 2048, ..QWEN }),
    ("prompt smollm2 0", Kind::Causal, Shape { tokens: 512, ..SMOL }),
    ("prompt smollm2 2048", Kind::Causal, Shape { tokens: 512, past: 2048, ..SMOL }),
    ("token qwen3 128", Kind::Causal, Shape { past: 128, ..QWEN }),
    ("token qwen3 2048", Kind::Causal, Shape { past: 2048, ..QWEN }),
    ("token qwen3 8192", Kind::Causal, Shape { past: 8192, ..QWEN }),
    ("token qwen3 8192 q8_0", Kind::Causal, Shape { ty: Q8_0, past: 8192, ..QWEN }),
    ("token qwen3 8192 q4_0", Kind::Causal, Shape { ty: Q4_0, past: 8192, ..QWEN }),
    ("token llama3 8192", Kind::Causal, Shape { past: 8192, ..LLAMA }),
    ("token smollm2 64", Kind::Causal, Shape { past: 64, ..SMOL }),
    ("token smollm2 2048", Kind::Causal, Shape { past: 2048, ..SMOL }),
    ("draft qwen3 8192 of 4", Kind::Causal, Shape { tokens: 4, past: 8192, ..QWEN }),
    ("sequences qwen3 8", Kind::Sequences, Shape { tokens: 8, past: 8184, ..QWEN }),
    ("sequences qwen3 32", Kind::Sequences, Shape { tokens: 32, past: 8160, ..QWEN }),
    ("views keys 1", Kind::Keys, Shape { past: 2047, ..QWEN }),
    ("views values 1", Kind::Values, Shape { past: 2047, ..QWEN }),
    ("views keys 512", Kind::Keys, Shape { tokens: 512, past: 1536, ..QWEN }),
    ("views values 512", Kind::Values, Shape { tokens: 512, past: 1536, ..QWEN }),
];

fn main() {
    let mut words = Vec::from_iter(std::env::args().skip(1).filter(|word| word != "--bench"));
    let named = words.first().and_then(|name| Kernels::named(name));
    words.drain(..usize::from(named.is_some()));
    let kernels = named.unwrap_or_else(Kernels::best);
    println!(
        "| {kernels:?} | µs | GFLOP/s | Of the peak | GB/s | Of a plain read |\n|---|---|---|---|---|---|"
    );
    for &(name, kind, shape) in CASES {
        if !words.iter().all(|word| name.split(' ').any(|part| part == word)) {
            continue;
        }
        let mut workload = Workload::new(kind, shape);
        let (mut time, mut peak, mut bandwidth) = (f64::MAX, 0f64, 0f64);
        for _ in 0..ROUNDS {
            peak =
                peak.max(machine::peak_flops(kernels.name(), workload.operations().max(1 << 30)));
            bandwidth = bandwidth.max(machine::read_bandwidth(workload.caches()));
            time = time.min(workload.seconds(kernels));
        }
        workload.check();
        let (flops, bytes) = (workload.operations() as f64 / time, workload.bytes() as f64 / time);
        println!(
            "| {name} | {:.1} | {:.1} | {:.0}% | {:.1} | {:.0}% |",
            time * 1e6,
            flops / 1e9,
            100.0 * flops / peak,
            bytes / 1e9,
            100.0 * bytes / bandwidth
        );
    }
}

//! Times the operators on one thread, in the shapes that models give them.
//!
//! Arguments choose instruction sets by name, and cases by part of their names. Each figure is the
//! least of many rounds, so operands are in whichever cache holds them.

use std::hint::black_box;
use std::time::{Duration, Instant};

use ork_cpu_operators::{Operators, row_time};
use ork_driver_api::{Host, Inline, Pacer, Tensor};
use ork_graph::DataType::{self, F16, F32, I32, Q4_0, Q8_0};
use ork_graph::{
    Arithmetic, Function, Gate, Layout, Norm, Operator, Pairing, Rope, Softmax, check,
};

/// A name, an operator, and its inputs followed by its output.
type Case = (&'static str, Operator, Vec<Layout>);

fn floats(sizes: &[usize]) -> Layout {
    Layout::dense(F32, sizes)
}

fn transposed(columns: usize, rows: usize) -> Layout {
    Layout { strides: [4 * rows, 4, 0, 0], ..floats(&[columns, rows]) }
}

/// The layer of Qwen3-1.7B, a router of 128 experts, and the recurrent layers of Qwen3.5 and Mamba2.
fn cases(tokens: usize) -> Vec<Case> {
    use Operator::*;
    let (hidden, wide) = (floats(&[2048, tokens]), floats(&[6144, tokens]));
    let (heads, experts) = (floats(&[128, 16, tokens]), floats(&[128, tokens]));
    let ids = |count| Layout::dense(I32, &[count]);
    let cache =
        |ty: DataType| vec![floats(&[1024, tokens]), ids(tokens), Layout::dense(ty, &[1024, 512])];
    let rms = Norm { kind: self::Norm::Rms, epsilon: 1e-6 };
    let multiply = Arithmetic(self::Arithmetic::Multiply);
    let gate = |function| Gate(self::Gate::Plain(function));
    let softmax =
        |has_mask| Softmax(self::Softmax { scale: 0.1, alibi: 0.0, has_mask, has_sinks: false });
    let (history, scores) = (floats(&[3 + tokens, 6144]), floats(&[1024, tokens, 4]));
    let kept = floats(&[4, 6144, tokens]);
    let kept = Layout { sizes: [3, 6144, tokens, 1], ..kept };
    let (per_head, state) = (floats(&[1, 16, tokens]), floats(&[128, 128, 16]));
    let (scanned, grouped) = (floats(&[64, 32, tokens]), floats(&[128, 1, tokens]));
    vec![
        ("rms norm, 576", rms, vec![floats(&[576, tokens]); 2]),
        ("rms norm, 2048", rms, vec![hidden; 2]),
        ("rms norm, 16 x 128", rms, vec![heads; 2]),
        ("multiply, 2048", multiply, vec![hidden, floats(&[2048]), hidden]),
        ("multiply, 16 x 128", multiply, vec![heads, floats(&[128]), heads]),
        ("multiply, 16 x 128 by 1", multiply, vec![heads, per_head, heads]),
        ("add, 576", Arithmetic(self::Arithmetic::Add), vec![floats(&[576, tokens]); 3]),
        ("add, 2048", Arithmetic(self::Arithmetic::Add), vec![hidden; 3]),
        ("swiglu, 6144", gate(Function::Silu), vec![wide; 3]),
        ("geglu, 6144", gate(Function::Gelu), vec![wide; 3]),
        ("rope, halves, 16 x 128", rope(Pairing::Halves), vec![heads, ids(tokens), heads]),
        ("rope, adjacent, 16 x 128", rope(Pairing::Adjacent), vec![heads, ids(tokens), heads]),
        ("hadamard, 16 x 128", Hadamard, vec![heads; 2]),
        ("scatter to f16, 1024", Scatter, cache(F16)),
        ("scatter to q8_0, 1024", Scatter, cache(Q8_0)),
        ("scatter to q4_0, 1024", Scatter, cache(Q4_0)),
        (
            "scatter to f16, 1024 x 1",
            Scatter,
            vec![
                floats(&[1, 1024 * tokens]),
                ids(1024 * tokens),
                Layout::dense(F16, &[1, 1024 * 512]),
            ],
        ),
        ("copy, transposing, 2048", Copy, vec![transposed(2048, tokens), hidden]),
        (
            "softmax, masked, 4 x 1024",
            softmax(true),
            vec![scores, Layout::dense(F16, &[1024, tokens]), scores],
        ),
        ("softmax, 128", softmax(false), vec![experts; 2]),
        (
            "argsort, 128",
            Argsort { descending: true },
            vec![experts, Layout::dense(I32, &[128, tokens])],
        ),
        (
            "argsort, 8 of 128",
            Argsort { descending: true },
            vec![experts, Layout::dense(I32, &[8, tokens])],
        ),
        (
            "gather, 8 x 1",
            Gather,
            vec![
                floats(&[1, 128, tokens]),
                Layout::dense(I32, &[8, tokens]),
                floats(&[1, 8, tokens]),
            ],
        ),
        (
            "concat, 6144",
            Concat { axis: 0 },
            vec![floats(&[3, 6144]), transposed(tokens, 6144), history],
        ),
        ("copy, 6144 x 3", Copy, vec![kept, floats(&[3 * 6144, tokens])]),
        ("convolution, 6144", SsmConv, vec![history, floats(&[4, 6144]), wide]),
        (
            "gated delta, 16 x 128",
            GatedDelta,
            vec![heads, heads, heads, per_head, per_head, state, floats(&[2048, tokens + 128])],
        ),
        (
            "scan, 32 x 64 x 128",
            SsmScan,
            vec![
                floats(&[128, 64, 32]),
                scanned,
                floats(&[32, tokens]),
                floats(&[1, 32]),
                grouped,
                grouped,
                ids(1),
                floats(&[2048, tokens + 128]),
            ],
        ),
    ]
}

fn rope(pairing: Pairing) -> Operator {
    Operator::Rope(Rope::plain(128, pairing, 1e6))
}

/// Memory for an operand. Indices count up, and floats are small and negative, as decays must be.
fn memory(layout: &Layout) -> memmap2::MmapMut {
    let mut bytes = memmap2::MmapMut::map_anon(layout.span().next_multiple_of(4)).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    for (index, word) in (0..).zip(bytemuck::cast_slice_mut::<u8, u32>(&mut bytes)) {
        *word = match layout.ty {
            I32 => index % 128,
            F32 => (-0.1 * rng.f32()).to_bits(),
            _ => 0,
        };
    }
    bytes
}

/// The nanoseconds for one call, and what [`row_time`] estimates.
fn time(operators: Operators, (_, operator, layouts): &Case) -> (f32, Option<f32>) {
    let (output, inputs) = layouts.split_last().unwrap();
    check::layouts(operator, inputs, output, None).unwrap();
    let mut memories = Vec::from_iter(layouts.iter().map(memory));
    let tensors = memories
        .iter_mut()
        .zip(layouts)
        .map(|(bytes, &layout)| Tensor::new(bytes.as_mut_ptr(), layout));
    let (tensors, host) = (Vec::from_iter(tensors), Host::uninterrupted(&Inline));
    let (y, xs) = tensors.split_last().unwrap();
    let rows = if *operator == Operator::Scatter { inputs[0].rows() } else { output.rows() };
    let is_recurrence = matches!(operator, Operator::SsmScan | Operator::GatedDelta);
    // SAFETY: the layouts were checked, and each has memory of its own.
    let call = || unsafe {
        if is_recurrence {
            operators.run_recurrence(operator, xs, y, &mut Pacer::new(&host)).unwrap()
        } else {
            operators.run_rows(black_box(operator), xs, y, 0..rows)
        }
    };
    // Rounds are long enough for the clock, and short enough that some are not interrupted.
    let time_one = |_| {
        let start = Instant::now();
        call().unwrap();
        start.elapsed().as_nanos()
    };
    let calls = 20_000u128.div_ceil((0..3).map(time_one).min().unwrap().max(1));
    let (start, mut least) = (Instant::now(), Duration::MAX);
    while start.elapsed() < Duration::from_millis(60) {
        let round = Instant::now();
        (0..calls).for_each(|_| call().unwrap());
        least = least.min(round.elapsed());
    }
    let estimate = (!is_recurrence).then(|| rows as f32 * row_time(operator, inputs, output));
    (least.as_nanos() as f32 / calls as f32, estimate)
}

fn main() {
    let words = std::env::args().skip(1).filter(|word| !word.starts_with('-'));
    let (sets, names): (Vec<_>, Vec<_>) = words.partition(|word| Operators::named(word).is_some());
    let mut sets = Vec::from_iter(sets.iter().filter_map(|name| Operators::named(name)));
    if sets.is_empty() {
        sets.push(Operators::best());
    }
    for operators in sets {
        println!("{:28}ns a token (estimate): alone, and in 64", operators.name());
        for (alone, batch) in cases(1).iter().zip(&cases(64)) {
            if names.is_empty() || names.iter().any(|name| alone.0.contains(name)) {
                let [one, many] = [(alone, 1.0), (batch, 64.0)].map(|(case, tokens)| {
                    let (time, estimate) = time(operators, case);
                    let estimate = estimate.map(|estimate| format!("({:.0})", estimate / tokens));
                    format!("{:9.0} {:9}", time / tokens, estimate.unwrap_or_default())
                });
                println!("{:28}{one}{many}", alone.0);
            }
        }
    }
}

//! One warm call of one of the host's loops, at Qwen3-1.7B's sizes, for `benches/model_host.py` to trace.
//!
//! Usage: `one_host_loop NAME`, where the name is one in `ork_timeline::cycles`. It prints how many
//! elements the call had. Without a name, it lists them.

use std::hint::black_box;

use half::f16;
use ork_cpu::Cpu;
use ork_cpu_operators::Operators;
use ork_driver_api::{Host, Inline, Input, Op, Pacer, Rounding, Tensor};
use ork_graph::DataType::{F32, I32};
use ork_graph::{Arithmetic, Function, Gate, Layout, Norm, Operator, Pairing, Rope};
use ork_guard::{Guard, Standard, Watcher, WeightNorms};
use ork_npu::Checksum;
use ork_npu::host::{self, Logits, Rotation, RowScratch};
use ork_tensor::{Precision, WeightSpec, WeightType, synthetic};

const WIDTH: usize = 2048;
const HEAD: usize = 128;
/// The smaller tile of attention, in which the work for each row counts for more.
const TILE: usize = 256;

const LOOPS: [(&str, fn()); 17] = [
    ("ROTATE", rotate),
    ("TO_HALF", to_half),
    ("CHECK", check),
    ("SCALE", scale),
    ("ADD_SLICE", add_slice),
    ("FROM_CUBE", from_cube),
    ("SURVEY", survey),
    ("QUERY", query),
    ("SOFTMAX", softmax),
    ("MASK", mask),
    ("MERGE", merge),
    ("PACK", pack),
    ("FORECAST", forecast),
    ("ARITHMETIC", || operator(Operator::Arithmetic(Arithmetic::Add), &[&[WIDTH], &[WIDTH]])),
    ("NORM", || operator(Operator::Norm { kind: Norm::Rms, epsilon: 1e-6 }, &[&[HEAD, 16]])),
    ("ROPE", || operator(Operator::Rope(ROPE), &[&[HEAD, 8], &[1]])),
    ("GATE", || operator(Operator::Gate(Gate::Plain(Function::Silu)), &[&[WIDTH], &[WIDTH]])),
];

const ROPE: Rope = Rope::plain(HEAD, Pairing::Halves, 1e6);

fn main() {
    match std::env::args().nth(1) {
        Some(wanted) => LOOPS.iter().find(|(name, _)| *name == wanted).expect("a loop's name").1(),
        None => LOOPS.iter().for_each(|(name, _)| println!("{name}")),
    }
}

/// The trace is cut at the first and the last instruction of this function.
#[inline(never)]
fn traced(call: &mut dyn FnMut()) {
    call();
    black_box(());
}

fn measure<T>(elements: usize, mut call: impl FnMut() -> T) {
    let mut call = || drop(black_box(call()));
    call();
    traced(black_box(&mut call));
    println!("{elements}");
}

fn floats(count: usize) -> Vec<f32> {
    black_box(synthetic::floats(count, 1))
}

fn zeros<T: Clone + Default>(count: usize) -> Vec<T> {
    black_box(vec![T::default(); count])
}

/// With the copy into the NPU's buffer.
fn rotate() {
    let (x, mut scratch, mut codes, mut staged) =
        (floats(WIDTH), RowScratch::default(), zeros(WIDTH), zeros(WIDTH));
    measure(WIDTH, || {
        host::to_int8(x[..].into(), Rotation::new(black_box(WIDTH)), &mut scratch, &mut codes);
        black_box(&mut staged).copy_from_slice(&codes);
    });
}

fn to_half() {
    let (x, mut scratch, mut halves) = (floats(WIDTH), RowScratch::default(), zeros(WIDTH));
    measure(WIDTH, || host::to_half(x[..].into(), false, &mut scratch, black_box(&mut halves)));
}

fn check() {
    let (codes, sums) = (zeros(WIDTH), zeros(WIDTH));
    measure(WIDTH, || host::dot(black_box(&codes), &sums));
}

fn scale() {
    let (sums, scales, mut y) = (zeros(WIDTH / 2), floats(WIDTH / 2), zeros(WIDTH / 2));
    measure(WIDTH / 2, || host::scale_integers(&sums, &scales, black_box(0.5), black_box(&mut y)));
}

fn add_slice() {
    let (part, mut sums) = (zeros(WIDTH / 2), zeros(WIDTH / 2));
    measure(WIDTH / 2, || host::add_integers(black_box(&mut sums), &part));
}

fn from_cube() {
    let (cube, mut rows) = (zeros(128 * TILE), zeros(4 * TILE));
    measure(4 * TILE, || {
        black_box(&mut rows).fill(0);
        host::gather_integers(black_box(&mut rows), &cube, black_box(128));
    });
}

fn survey() {
    let (mask, mut copy, mut seen) = (zeros::<f16>(TILE), zeros(TILE), zeros(TILE));
    measure(TILE, || {
        black_box(&mut copy).copy_from_slice(&mask);
        host::survey_mask(&copy, black_box(&mut seen))
    });
}

/// With its copies out of the client's memory, and into the NPU's.
fn query() {
    let (query, mut padded) = (floats(HEAD), zeros(HEAD));
    let (mut halves, mut staged) = (zeros(2 * HEAD), zeros(2 * HEAD));
    measure(HEAD, || {
        black_box(&mut padded).copy_from_slice(&query);
        host::to_two_halves(&mut padded, &mut halves);
        black_box(&mut staged).copy_from_slice(&halves);
        host::dot_floats(&padded, &padded)
    });
}

/// With the row's check, and its copy into the NPU's buffer.
fn softmax() {
    let (scores, query, sums) = (floats(TILE), floats(HEAD), floats(TILE));
    let (checksum, mut weights, mut staged) =
        (Checksum::of_scaled(zeros(2 * HEAD), 1.0, TILE), zeros(TILE), zeros(TILE));
    measure(TILE, || {
        let [total, largest] = host::total_and_largest(black_box(&scores));
        let of_query = [host::dot_floats(&query, black_box(&query)), black_box(1.0)];
        let verdict =
            checksum.judge_by(of_query.map(f64::from), [total, total.abs()].map(f64::from));
        let totals = host::to_weights(&scores, largest, black_box(0.5), &sums, &mut weights);
        black_box(&mut staged).copy_from_slice(&weights);
        (verdict, totals)
    });
}

fn mask() {
    let (scores, mask, mut copy, mut logits) =
        (floats(TILE), zeros::<f16>(TILE), zeros(TILE), zeros(TILE));
    measure(TILE, || {
        black_box(&mut copy).copy_from_slice(&mask);
        let how = Logits { factor: 0.5, cap: None, mask: &copy, slope: 1.0 };
        host::to_logits(&scores, black_box(how), black_box(&mut logits))
    });
}

/// With the row's check.
fn merge() {
    let (sums, mut mean, checksum) =
        (floats(HEAD), floats(HEAD), Checksum::of_scaled(zeros(TILE), 1.0, HEAD));
    measure(HEAD, || {
        let verdict = checksum.judge_by(black_box([1.0; 2]), host::total_and_magnitude(&sums));
        host::blend(black_box(&mut mean), black_box(-0.5f32).exp2(), &sums, black_box(0.5));
        verdict
    });
}

/// One kernel group of keys, which is stored twice, and as many values, which are transposed.
fn pack() {
    const GROUP: usize = 16 * HEAD;
    let (cache, mut copy, mut sums) = (zeros::<f16>(GROUP), zeros(GROUP), zeros(HEAD));
    let (mut rows, mut columns, mut packed) = (zeros(GROUP), zeros(GROUP), zeros(2 * GROUP));
    measure(2 * GROUP, || {
        for is_key in black_box([true, false]) {
            for (copy, row) in copy.chunks_mut(black_box(HEAD)).zip(cache.chunks(HEAD)) {
                copy.copy_from_slice(row);
            }
            host::widen(&copy, &mut rows);
            let [_, gain] = host::range_of_rows(&rows, black_box(HEAD));
            if !is_key {
                host::transpose(&rows, black_box(HEAD), &mut columns);
            }
            black_box(host::pack_group(black_box(&columns), gain, &mut packed[..GROUP], &mut sums));
            if is_key {
                black_box(&mut packed).copy_within(..GROUP, GROUP);
            }
        }
    });
}

fn forecast() {
    let (cpu, spec) = (Cpu::new(Some(1)), WeightSpec::new(WeightType::Q8_0, 32, WIDTH).unwrap());
    let (weight, norms) =
        (cpu.pack(spec, &synthetic::weight(spec, 1)).unwrap(), WeightNorms::new(spec));
    let (x, host) = (floats(WIDTH), Host::uninterrupted(&Inline));
    let (x, standard) =
        (Input::dense(&x, WIDTH), Standard { norms: &norms, precision: Precision::Auto });
    let product = (Op::Matmul { x }, &weight);
    let guards =
        [Guard::new(&cpu, product, Rounding::F32, standard, &mut Pacer::new(&host)).unwrap()];
    measure(WIDTH, || Watcher::new(&guards).watch(0, &x));
}

/// An operator whose inputs have these sizes, and whose output has the first's.
fn operator(operator: Operator, sizes: &[&[usize]]) {
    let ty =
        |operand| if matches!((operator, operand), (Operator::Rope(_), 1)) { I32 } else { F32 };
    let layouts =
        sizes.iter().chain(&sizes[..1]).enumerate().map(|(at, sizes)| Layout::dense(ty(at), sizes));
    let mut memory =
        Vec::from_iter(layouts.map(|layout| (zeros::<f32>(layout.elements()), layout)));
    let tensors = Vec::from_iter(
        memory.iter_mut().map(|(it, layout)| Tensor::new(it.as_mut_ptr().cast(), *layout)),
    );
    let ((output, inputs), operators) = (tensors.split_last().unwrap(), Operators::best());
    // SAFETY: the sizes suit the operator, and each tensor has memory of its own.
    let run =
        || unsafe { operators.run_rows(&operator, inputs, output, 0..output.layout().rows()) };
    measure(output.layout().elements(), run);
}

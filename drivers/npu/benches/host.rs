//! The host's share of a float product, against a `memcpy` of the same f32 bytes. One thread, no NPU.

use std::hint::black_box;
use std::time::{Duration, Instant};

use ork_npu::host::{self, Rotation, RowScratch};
use ork_tensor::synthetic;

const ROWS: usize = 512;
const ROUNDS: usize = 15;
const TARGET: f64 = 3.0;

fn main() {
    println!("{:<24} {:>10} {:>10} {:>7}", "work", "time", "memcpy", "ratio");
    let rotations = [576, 2048, 4304, 6144, 18944].map(rotate_and_quantise);
    let worst = rotations.into_iter().chain([576, 2048, 8192].map(scale)).fold(0.0, f64::max);
    println!(
        "worst ratio {worst:.2}, target {TARGET}: {}",
        if worst <= TARGET { "met" } else { "missed" }
    );
}

fn rotate_and_quantise(k: usize) -> f64 {
    let (x, rotation) = (synthetic::floats(ROWS * k, 1), Rotation::new(k));
    let (mut codes, mut scales) = (vec![0; ROWS * rotation.depth()], [0.0; ROWS]);
    let mut scratch = RowScratch::default();
    let ratio = compare(&format!("rotate X {ROWS}x{k}"), &x, || {
        let rows = x.chunks_exact(k).zip(codes.chunks_exact_mut(rotation.depth()));
        for ((row, out), scale) in rows.zip(&mut scales) {
            *scale = host::to_int8(row.into(), rotation, &mut scratch, out);
        }
    });
    // A rotation keeps each row's length.
    for ((row, codes), scale) in x.chunks(k).zip(codes.chunks(rotation.depth())).zip(scales) {
        let before: f32 = row.iter().map(|value| value * value).sum();
        let after: f32 = codes.iter().map(|&code| (f32::from(code) * scale).powi(2)).sum();
        assert!((after * rotation.shortfall() / before - 1.0).abs() < 0.01);
    }
    ratio
}

fn scale(n: usize) -> f64 {
    let sums: Vec<i32> = synthetic::integers(ROWS * n, 1).into_iter().map(i32::from).collect();
    let (columns, mut y) = (synthetic::floats(n, 2), vec![0.0; ROWS * n]);
    let ratio = compare(&format!("scale Y {ROWS}x{n}"), bytemuck::cast_slice(&sums), || {
        for (sums, y) in sums.chunks_exact(n).zip(y.chunks_exact_mut(n)) {
            black_box(host::scale_integers(sums, &columns, 0.5, y));
        }
    });
    assert!((0..ROWS * n).all(|at| y[at] == sums[at] as f32 * columns[at % n] * 0.5));
    ratio
}

/// The best time of `work` over the best time to copy `source`, taken in turns.
fn compare(name: &str, source: &[f32], mut work: impl FnMut()) -> f64 {
    let time = |work: &mut dyn FnMut()| {
        let start = Instant::now();
        work();
        start.elapsed()
    };
    let mut copy = vec![0.0; source.len()];
    let (mut ours, mut memcpy) = (Duration::MAX, Duration::MAX);
    for _ in 0..ROUNDS {
        ours = ours.min(time(&mut work));
        memcpy = memcpy.min(time(&mut || black_box(&mut copy).copy_from_slice(source)));
    }
    let ratio = ours.div_duration_f64(memcpy);
    println!("{name:<24} {ours:>10.1?} {memcpy:>10.1?} {ratio:>7.2}");
    ratio
}

//! Measures the real daemon with several clients: latency beside a prompt, shares, and memory.
//!
//!     cargo bench --bench sharing
#![allow(dead_code, reason = "the tests use the rest of their helpers")]

#[path = "../tests/daemon/known_layer.rs"]
mod known_layer;
#[path = "../tests/daemon/process.rs"]
mod process;
#[path = "../tests/daemon/support.rs"]
mod support;
#[path = "../tests/daemon/usage.rs"]
mod usage;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use known_layer::Sizes;
use ork_client::{Client, Op, Options, Precision, Region, Weight, WeightSpec, WeightType};
use ork_tensor::{reference, synthetic};
use process::Home;
use support::Known;

const CONFIG: &str = "npu.enabled = false\nvulkan.enabled = false";
const SPELL: Duration = Duration::from_secs(3);
const PROMPT: [usize; 3] = [2048, 4096, 4096];
/// The last 1,024 tokens of a long prompt, in a layer of Qwen3-1.7B's width.
const PROMPT_LAYER: Sizes =
    Sizes { head: 64, heads: 32, kv_heads: 16, hidden: 6144, context: 8192, tokens: 1024 };
const DECODE: [usize; 3] = [1, 2048, 2048];

/// SmolLM2-135M's matrices, as count, N and K.
const MODEL: [[usize; 3]; 5] =
    [[1, 49152, 576], [60, 576, 576], [60, 192, 576], [60, 1536, 576], [30, 576, 1536]];

fn main() -> Result<()> {
    let home = Home::new(CONFIG);
    let daemon = home.start();
    drop(home.connect_when_settled());
    println!("idle: {:.1} MiB resident; target under 15", mib(daemon.usage().resident_bytes));
    latency(&home)?;
    shares(&home)?;
    drop(daemon);
    [1, 2, 5, 10].into_iter().try_for_each(|scale| load(&home, scale))
}

/// One call to the daemon.
type Call<'a> = &'a (dyn Fn() -> Result<()> + Sync);

fn latency(home: &Home) -> Result<()> {
    let (mut prompt, mut decode) = (Product::new(home, PROMPT)?, Product::new(home, DECODE)?);
    let client = home.connect();
    let mut layer = known_layer::layer(&client, PROMPT_LAYER);
    layer.seek(7168);
    let graph = client.prepare(&layer.graph(Options::default()))?;
    let (product, graph): (Call, Call) =
        (&|| prompt.run(), &|| Ok(graph.run(&layer.regions()).map(drop)?));
    // After a pause, every call finds the prompt running and has to overtake it.
    for (label, rival, pause) in [
        ("alone", None, 0),
        ("beside a product, back to back", Some(product), 0),
        ("beside a product, 2 ms apart", Some(product), 2),
        ("beside a graph, back to back", Some(graph), 0),
        ("beside a graph, 2 ms apart", Some(graph), 2),
    ] {
        let (mut times, _) = race(&|| decode.run(), rival, Duration::from_millis(pause))?;
        times.sort_unstable();
        let [median, p99, worst] = [50, 99, 100].map(|rank| times[(times.len() - 1) * rank / 100]);
        println!(
            "1x2048x2048 {label}: median {median:.2?}, 99th percentile {p99:.2?} (target 10 ms), worst {worst:.2?}, of {} calls",
            times.len()
        );
    }
    prompt.check().and(decode.check())
}

fn shares(home: &Home) -> Result<()> {
    for shape @ [m, k, n] in [[128, 2048, 2048], DECODE] {
        let (mut first, mut second) = (Product::new(home, shape)?, Product::new(home, shape)?);
        let (times, others) = race(&|| first.run(), Some(&|| second.run()), Duration::ZERO)?;
        let clients = first.client.status()?.clients;
        let [.., a, b] = &clients[..] else { bail!("the clients are not in the status") };
        let apart = |a: f64, b: f64| 100.0 * (a - b).abs() / a.min(b);
        println!(
            "two clients of {m}x{k}x{n}: {:.2} s and {:.2} s of the CPU, {:.1}% apart (target 10%); {} and {others} calls, {:.1}% apart",
            a.busy_seconds,
            b.busy_seconds,
            apart(a.busy_seconds, b.busy_seconds),
            times.len(),
            apart(times.len() as f64, others as f64),
        );
        first.check().and(second.check())?;
    }
    Ok(())
}

/// The times of one client's calls for a spell, and how many calls its rival finished meanwhile.
fn race(timed: Call, rival: Option<Call>, pause: Duration) -> Result<(Vec<Duration>, usize)> {
    let over = AtomicBool::new(false);
    thread::scope(|scope| {
        let rival = scope.spawn(|| {
            let calls = std::iter::from_fn(|| rival.map(|call| call()));
            calls
                .take_while(|_| !over.load(Relaxed))
                .try_fold(0, |count, call| call.map(|()| count + 1))
        });
        let start = Instant::now();
        let call = || {
            thread::sleep(pause);
            let began = Instant::now();
            (began - start < SPELL).then(|| timed().map(|()| began.elapsed()))
        };
        let times: Result<_> = std::iter::from_fn(call).collect();
        over.store(true, Relaxed);
        Ok((times?, rival.join().expect("it does not panic")?))
    })
}

/// Loads a model of `scale` times SmolLM2's size into a new daemon, and then again as a second client.
fn load(home: &Home, scale: usize) -> Result<()> {
    let daemon = home.start();
    let mut tensors = Vec::new();
    for [count, n, k] in MODEL {
        let spec = WeightSpec::new(WeightType::Q8_0, n, k)?;
        tensors.push((count * scale, spec, synthetic::weight(spec, 1)));
    }
    let size: usize = tensors.iter().map(|(count, spec, _)| count * spec.bytes()).sum();
    let mut models: Vec<Weight> = Vec::new();
    for label in ["first", "second"] {
        let client = home.connect_when_settled();
        let (before, start) = (daemon.usage().resident_bytes, Instant::now());
        for (count, spec, bytes) in &mut tensors {
            for index in 0..*count {
                // The first block's codes make each tensor another weight.
                bytes[2..10].copy_from_slice(&index.to_le_bytes());
                models.push(client.load(*spec, bytes)?);
            }
        }
        let (time, added) = (start.elapsed(), daemon.usage().resident_bytes.saturating_sub(before));
        println!(
            "model of {:.0} MiB, {label} client: {time:.2?}, {:.0} MiB/s; adds {:.1} MiB, {:.1}% of its size",
            mib(size),
            mib(size) / time.as_secs_f64(),
            mib(added),
            100.0 * mib(added) / mib(size),
        );
    }
    Ok(())
}

fn mib(bytes: usize) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

/// A client that repeats one q8_0 product.
struct Product {
    client: Client,
    known: Known,
    m: usize,
    x: Region,
    y: Region,
}

impl Product {
    fn new(home: &Home, [m, k, n]: [usize; 3]) -> Result<Self> {
        let client = home.connect();
        let (mut x, y) = (client.region(4 * m * k)?, client.region(4 * m * n)?);
        x.as_mut_slice().copy_from_slice(&synthetic::floats(m * k, 1));
        let product =
            Self { known: Known::load(&client, WeightType::Q8_0, n, k, 1), client, m, x, y };
        product.run().map(|()| product)
    }

    fn run(&self) -> Result<()> {
        let Self { client, known: Known { weight, .. }, m, x, y } = self;
        let (k, n) = (weight.spec().k, weight.spec().n);
        client.run(&[Op::matmul(weight, x.matrix::<f32>(0, *m, k), y.matrix::<f32>(0, *m, n))])?;
        Ok(())
    }

    /// Checks the last row of the latest result.
    fn check(&mut self) -> Result<()> {
        let (spec, row) = (self.known.weight.spec(), self.m - 1);
        let expected = reference::matmul(
            &self.x.as_mut_slice::<f32>()[row * spec.k..],
            spec,
            &self.known.bytes,
        );
        let error =
            reference::relative_error(&self.y.as_mut_slice::<f32>()[row * spec.n..], &expected);
        ensure!(error < Precision::Auto.tolerance(), "the product is wrong by {error}");
        Ok(())
    }
}

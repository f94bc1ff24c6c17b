//! Times kernels by the device's clock, and checks each result. Each line of input is one case:
//!
//! ```text
//! TYPE M K N BATCH [METHOD WORKERS_M WORKERS_N WORKERS_K EACH_M EACH_N DEPTH MATRIX_ROWS]
//! q4_k 512 5120 17408 1
//! f16 1 5120 17408 32 gemv 1 32 8 1 1 2 1
//! ```
//!
//! A call is a batch of `BATCH` independent products, which rotate over copies of the weight that
//! together exceed any cache. The device repeats the batch, since an idle GPU lowers its clock.
//! The optional argument is the highest tier to use.
//!
//! Targets on an H100, for K = 5120 and N = 17408. At M = 512: f16 175 TOP/s, q8_0 120, q4_k 115 and i8 250,
//! and 0.9 of each at M = 513. At M = 1: f16 2800 GB/s, q8_0 2200 and q4_k 1500.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Context, Result, bail, ensure};
use ork_driver_api::{
    DeviceCopy, Driver, Host, Inline, Input, Op, Output, PlainWeight, Residency, Shape, Task,
    Workers,
};
use ork_tensor::{Element, OpKind, Precision, WeightSpec, WeightType, reference, synthetic};
use ork_vulkan::{Tile, Tuning, Vulkan, VulkanConfig};

/// Weights and activations repeat after this many rows, so that a whole result is quick to check.
const PERIOD: usize = 31;
const ROTATED_BYTES: usize = 400 << 20;
const CALLS: usize = 5;
/// How long the device works in each call.
const BUSY: Duration = Duration::from_millis(30);

#[derive(Clone, Copy)]
struct Case {
    spec: WeightSpec,
    m: usize,
    batch: usize,
    tile: Option<Tile>,
}

struct Weight {
    plain: PlainWeight,
    copies: Vec<DeviceCopy>,
}

struct Threads;

impl Workers for Threads {
    fn threads(&self) -> usize {
        thread::available_parallelism().map_or(1, Into::into)
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        let next = AtomicUsize::new(0);
        let work = || {
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
                .take_while(|&index| index < jobs)
                .for_each(job)
        };
        thread::scope(|scope| (0..self.threads().min(jobs)).for_each(|_| drop(scope.spawn(work))));
    }
}

fn main() -> Result<()> {
    let lines: Vec<String> = io::stdin().lines().collect::<Result<_, _>>()?;
    let cases: Vec<Case> =
        lines.iter().map(|line| parse(line).context(line.clone())).collect::<Result<_>>()?;
    let mut config = VulkanConfig::default();
    if let Some(tier) = env::args().nth(1) {
        config.max_tier = serde_json::from_value(tier.into())?;
    }
    let (vulkan, host) = (Vulkan::open(&config, None)?, Host::uninterrupted(&Threads));
    if let Some(failure) = vulkan.self_test(false, &host).failure {
        bail!(failure);
    }
    println!("{} {:?}", vulkan.describe().device, vulkan.describe().facts);

    // Compiling takes longer than timing, so forced tiles are compiled together, on tiny weights.
    Threads.run(cases.len(), &|index| {
        let Case { spec, tile: Some(_), .. } = cases[index] else { return };
        let spec = WeightSpec::new(spec.ty, 1, spec.ty.block_weights()).expect("one block");
        let host = Host::uninterrupted(&Inline);
        let case = Case { spec, batch: 1, ..cases[index] };
        // An error comes again, and is reported, when the case is timed.
        drop(
            load(&vulkan, spec, 1, &host).and_then(|weight| time(&vulkan, case, &weight, 1, &host)),
        );
    });

    let mut lines = lines.iter();
    for cases in cases.chunk_by(|a, b| a.spec == b.spec) {
        let spec = cases[0].spec;
        let weight = load(&vulkan, spec, ROTATED_BYTES.div_ceil(spec.bytes()).clamp(2, 32), &host)?;
        for (&case, line) in cases.iter().zip(&mut lines) {
            let figures = time(&vulkan, case, &weight, CALLS, &host);
            println!("{line}: {}", figures.unwrap_or_else(|error| format!("FAILED: {error}")));
        }
    }
    Ok(())
}

fn parse(line: &str) -> Result<Case> {
    let words: Vec<&str> = line.split_whitespace().collect();
    let word = |at: usize| words.get(at).context("too few words");
    let number = |at: usize| Ok::<usize, anyhow::Error>(word(at)?.parse()?);
    let tile = match words.get(5) {
        None => None,
        Some(method) => Some(Tile {
            method: method.parse()?,
            workers: [number(6)?, number(7)?, number(8)?],
            each: [number(9)?, number(10)?],
            depth: number(11)?,
            matrix_rows: number(12)?,
        }),
    };
    let spec = WeightSpec::new(word(0)?.parse()?, number(3)?, number(2)?)?;
    Ok(Case { spec, m: number(1)?, batch: number(4)?, tile })
}

fn load(vulkan: &Vulkan, spec: WeightSpec, copies: usize, host: &Host) -> Result<Weight> {
    let period = synthetic::weight(WeightSpec::new(spec.ty, PERIOD, spec.k)?, 1);
    let plain = PlainWeight { spec, bytes: period.repeat(spec.n.div_ceil(PERIOD)) };
    let copies = (0..copies).map(|_| vulkan.prepare(&plain, 0, host)).collect::<Result<_, _>>()?;
    Ok(Weight { plain, copies })
}

fn time(vulkan: &Vulkan, case: Case, weight: &Weight, calls: usize, host: &Host) -> Result<String> {
    let count = PERIOD * case.spec.k;
    match case.spec.ty {
        WeightType::I8 => {
            time_on(&synthetic::integers(count, 2), vulkan, case, weight, calls, host)
        }
        _ => time_on(&synthetic::floats(count, 2), vulkan, case, weight, calls, host),
    }
}

fn time_on<X: Element<Product: Into<f64>> + Into<f64>>(
    period: &[X],
    vulkan: &Vulkan,
    Case { spec, m, batch, tile }: Case,
    weight: &Weight,
    calls: usize,
    host: &Host,
) -> Result<String> {
    let shape = Shape::new(OpKind::Matmul, spec, m, X::TYPE, Precision::High);
    let plan = vulkan.plan(&shape, Residency::Resident)?;
    let x = period.repeat(m.div_ceil(PERIOD));
    let mut y: Vec<X::Product> = bytemuck::zeroed_vec(batch * m * spec.n);
    let mut copies = weight.copies.iter().cycle();
    let (mut times, mut tuning) = (Vec::new(), Tuning { tile, repeats: 0 });
    for _ in 0..calls {
        let task = |y| {
            Task::new(
                (shape, plan),
                Op::Matmul { x: Input::dense(&x[..m * spec.k], spec.k) },
                &weight.plain,
                copies.next(),
                Output::dense(y, spec.n),
            )
        };
        let mut tasks: Vec<Task> = y.chunks_mut(m * spec.n).map(task).collect();
        vulkan.tuned(tuning).run(&mut tasks, host)?;
        let time: Duration =
            tasks.iter().map(|task| task.device_time).sum::<Option<_>>().context("no clock")?;
        tuning.repeats = (BUSY.as_nanos() / time.as_nanos().max(1)).try_into()?;
        times.push(time);
    }

    let rows = WeightSpec::new(spec.ty, PERIOD, spec.k)?;
    let small = reference::matmul(period, rows, &weight.plain.bytes[..rows.bytes()]);
    let expected: Vec<Vec<f64>> = small
        .chunks(PERIOD)
        .map(|row| row.iter().copied().cycle().take(spec.n).collect())
        .collect();
    let errors = y
        .chunks(spec.n)
        .enumerate()
        .map(|(row, y)| reference::relative_error(y, &expected[row % m % PERIOD]));
    let error = errors.fold(0.0, f64::max);
    let tolerance = if spec.ty == WeightType::I8 { 0.0 } else { Precision::High.tolerance() };
    ensure!(error <= tolerance, "a row is wrong by {error:.1e}");

    times.sort();
    let device = times[calls / 2].as_secs_f64() / batch as f64;
    let block = vulkan.explain(&shape, &plan).remove("block").filter(|_| tile.is_none());
    Ok(format!(
        "{:.1} us, {:.1} TOP/s, {:.0} GB/s, error {error:.0e}{}",
        device * 1e6,
        2e-12 * (m * spec.k * spec.n) as f64 / device,
        1e-9 * spec.bytes() as f64 / device,
        block.map(|block| format!(", {} {block}", plan.tactic)).unwrap_or_default(),
    ))
}

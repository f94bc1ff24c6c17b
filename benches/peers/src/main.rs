//! Times Ork's CPU kernels against their peers. See docs/performance/cpu.md.
//!
//! Targets, with VNNI: i8 at 0.95 times oneDNN. Over ggml, q8_0 prompts at 2.5 times, other common types'
//! at 1.3, and one row at 1.1.

mod crates;
mod ggml;
mod limits;
mod native;
mod onednn;
mod ork;
mod race;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use libloading::Library;
use ork_cpu::{Cpu, KernelSet};
use ork_driver_api::{Driver, Host, WeightSource};
use ork_tensor::Precision::{Auto, High};
use ork_tensor::WeightType::{self, *};

use crate::crates::{Faer, Rten};
use crate::ggml::Ggml;
use crate::limits::{Peak, Reader};
use crate::onednn::OneDnn;
use crate::ork::Ork;
use crate::race::{Problem, Rival, race};

const PROMPT: [usize; 3] = [512, 2048, 2048];
const DECODE: [usize; 3] = [1, 5120, 17408];
const GGML_TYPES: &[WeightType] = &[F16, Q8_0, Q4_0, Q4_K, Q6_K];

#[derive(Parser)]
#[command(about)]
struct Options {
    /// What to time
    #[arg(required = true)]
    suites: Vec<Suite>,
    /// The folder that holds libggml-cpu.so
    #[arg(long, env = "ORK_GGML")]
    ggml: Option<PathBuf>,
    /// The path of libdnnl.so
    #[arg(long, env = "ORK_ONEDNN")]
    onednn: Option<PathBuf>,
    /// Weight types, in place of each suite's own
    #[arg(long, value_delimiter = ',')]
    types: Vec<WeightType>,
    /// Ork's kernel set [default: the fastest]
    #[arg(long)]
    kernels: Option<KernelSet>,
    /// N in the rows suite
    #[arg(long, default_value_t = 2048)]
    columns: usize,
    /// Turns that each rival takes
    #[arg(long, default_value_t = 15)]
    rounds: usize,
}

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    /// i8 against oneDNN and rten-gemm
    I8,
    /// f32 against faer
    F32,
    /// 512 rows against ggml
    Prompt,
    /// One row against ggml and the memory's bandwidth
    Decode,
    /// One row of ptq1_0 against q8_0 and ggml's tq1_0
    Ternary,
    /// 1 to 16 rows, and 513
    Rows,
    /// Two threads against one
    Threads,
    /// The products of SmolLM2-135M's layers against ggml, on two threads
    Model,
    /// A call's overhead, packing, unpacking and the self-test
    Overheads,
}

impl Options {
    fn set(&self) -> KernelSet {
        self.kernels.unwrap_or(KernelSet::available()[0])
    }

    fn cpu(&self, threads: usize) -> Result<Cpu> {
        let cpu =
            Cpu::with_kernels(Some(threads), self.set()).context("this CPU lacks those kernels")?;
        let failure = cpu.self_test(false, &Host::uninterrupted(cpu.workers())).failure;
        ensure!(failure.is_none(), "the self-test failed: {failure:?}");
        Ok(cpu)
    }

    fn ggml(&self) -> Result<Library> {
        ggml::load(self.ggml.as_ref().context("this suite needs --ggml")?)
    }

    fn types(&self, usual: &[WeightType]) -> Vec<WeightType> {
        if self.types.is_empty() { usual.to_vec() } else { self.types.clone() }
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    // SAFETY: no other thread has started. rten-gemm takes its number of threads from here.
    unsafe { std::env::set_var("RAYON_NUM_THREADS", "1") };
    if let Some(limit) = onednn::instruction_limit(options.set()) {
        // SAFETY: as above.
        unsafe { std::env::set_var("ONEDNN_MAX_CPU_ISA", limit) };
    }
    let cpu = options.cpu(1)?;
    println!("{}", cpu.describe().device);
    for suite in &options.suites {
        let run = match suite {
            Suite::I8 => integers,
            Suite::F32 => floats,
            Suite::Prompt => prompt,
            Suite::Decode => decode,
            Suite::Ternary => ternary,
            Suite::Rows => rows,
            Suite::Threads => threads,
            Suite::Model => model,
            Suite::Overheads => overheads,
        };
        run(&options, &cpu)?;
    }
    Ok(())
}

/// Prints each rival's rate in billions a second, and how many times faster the first is.
fn report(title: &str, unit: &str, amount: f64, names: &[&str], seconds: &[f64]) {
    print!("{title:<20} {} {:.1} {unit}", names[0], amount / seconds[0] / 1e9);
    for (name, time) in names.iter().zip(seconds).skip(1) {
        print!(" | {name} {:.1} ({:.2}x)", amount / time / 1e9, time / seconds[0]);
    }
    println!();
}

fn ggml_name(ggml: &Ggml) -> &'static str {
    if ggml.repacked { "ggml repacked" } else { "ggml" }
}

fn integers(options: &Options, cpu: &Cpu) -> Result<()> {
    let library = onednn::load(options.onednn.as_ref().context("this suite needs --onednn")?)?;
    let problem = Problem::new(I8, PROMPT);
    let may_saturate = matches!(options.set(), KernelSet::Avx2 | KernelSet::Avx512Bw);
    let (mut ork, mut onednn) =
        (Ork::new(cpu, &problem, Auto), OneDnn::new(&library, &problem, may_saturate));
    let (mut rten, mut peak) = (Rten::new(&problem), Peak(problem.operations()));
    let mut rivals: Vec<&mut dyn Rival> = vec![&mut ork, &mut onednn, &mut rten];
    if options.set() == KernelSet::Avx512 {
        rivals.push(&mut peak);
    }
    let names = ["ork", "oneDNN", "rten-gemm", "VNNI peak"];
    report("i8", "GOP/s", problem.operations(), &names, &race(options.rounds, &mut rivals));
    Ok(())
}

fn floats(options: &Options, cpu: &Cpu) -> Result<()> {
    let problem = Problem::new(F32, PROMPT);
    let mut ork = Ork::new(cpu, &problem, Auto);
    let seconds = race(options.rounds, &mut [&mut ork, &mut Faer::new(&problem)]);
    report("f32", "GOP/s", problem.operations(), &["ork", "faer"], &seconds);
    Ok(())
}

fn prompt(options: &Options, cpu: &Cpu) -> Result<()> {
    let library = options.ggml()?;
    for ty in options.types(GGML_TYPES) {
        let problem = Problem::new(ty, PROMPT);
        let [mut auto, mut high] = [Auto, High].map(|precision| Ork::new(cpu, &problem, precision));
        let mut ggml = Ggml::new(&library, &[&problem], 1);
        let seconds = race(options.rounds, &mut [&mut auto, &mut ggml, &mut high]);
        let names = ["ork", ggml_name(&ggml), "ork high"];
        report(&format!("{ty} prompt"), "GOP/s", problem.operations(), &names, &seconds);
    }
    Ok(())
}

fn decode(options: &Options, cpu: &Cpu) -> Result<()> {
    let (library, mut reader) = (options.ggml()?, Reader::new()?);
    for ty in options.types(GGML_TYPES) {
        let problem = Problem::new(ty, DECODE);
        let (mut ork, mut ggml) =
            (Ork::new(cpu, &problem, Auto), Ggml::new(&library, &[&problem], 1));
        let mut seconds = race(options.rounds, &mut [&mut ork, &mut ggml, &mut reader]);
        let bytes = problem.spec.bytes() as f64;
        seconds[2] *= bytes / Reader::BYTES as f64;
        let names = ["ork", ggml_name(&ggml), "reading"];
        report(&format!("{ty} decode"), "GB/s", bytes, &names, &seconds);
    }
    Ok(())
}

fn ternary(options: &Options, cpu: &Cpu) -> Result<()> {
    let library = options.ggml()?;
    let [ptq, q8, tq] = [PTQ1_0, Q8_0, TQ1_0].map(|ty| Problem::new(ty, DECODE));
    let [mut auto, mut high, mut q8] =
        [(&ptq, Auto), (&ptq, High), (&q8, Auto)].map(|(problem, p)| Ork::new(cpu, problem, p));
    let mut ggml = Ggml::new(&library, &[&tq], 1);
    let seconds = race(options.rounds, &mut [&mut auto, &mut high, &mut q8, &mut ggml]);
    let names = ["ork", "ork float form", "ork q8_0", "ggml tq1_0"];
    report("ptq1_0 decode", "GOP/s", ptq.operations(), &names, &seconds);
    Ok(())
}

fn rows(options: &Options, cpu: &Cpu) -> Result<()> {
    let per_row = |ty: WeightType, counts: &[usize]| {
        let problems: Vec<_> =
            counts.iter().map(|&m| Problem::new(ty, [m, 2048, options.columns])).collect();
        let mut rivals: Vec<_> =
            problems.iter().map(|problem| Ork::new(cpu, problem, Auto)).collect();
        // Each is timed beside the first alone, so that all find the caches in the same state.
        let (first, others) = rivals.split_first_mut().expect("there are several counts");
        print!("{ty:<6} time per row, over that of M={}:", counts[0]);
        for (other, m) in others.iter_mut().zip(&counts[1..]) {
            let seconds = race(options.rounds, &mut [first, other]);
            print!(" {m}={:.2}", seconds[1] / *m as f64 / (seconds[0] / counts[0] as f64));
        }
        println!();
    };
    for ty in options.types(&[I8, F16, Q8_0, Q4_0, Q4_K, Q6_K, PTQ1_0]) {
        per_row(ty, &Vec::from_iter((1..=16).chain([32, 33, 63, 64, 96, 128])));
        per_row(ty, &[512, 513]);
    }
    Ok(())
}

fn threads(options: &Options, one: &Cpu) -> Result<()> {
    let two = options.cpu(2)?;
    for ty in options.types(&[I8, F32, Q8_0, Q4_K]) {
        let problem = Problem::new(ty, PROMPT);
        let [mut two, mut one] = [&two, one].map(|cpu| Ork::new(cpu, &problem, Auto));
        let seconds = race(options.rounds, &mut [&mut two, &mut one]);
        report(&format!("{ty} threads"), "GOP/s", problem.operations(), &["two", "one"], &seconds);
    }
    Ok(())
}

fn model(options: &Options, _: &Cpu) -> Result<()> {
    const LAYER: [[usize; 2]; 7] =
        [[576, 576], [576, 192], [576, 192], [576, 576], [576, 1536], [576, 1536], [1536, 576]];
    let (library, cpu) = (options.ggml()?, options.cpu(2)?);
    for ty in options.types(&[Q8_0, Q4_0]) {
        for (m, layers) in [(1, 30), (512, 3)] {
            let layer = LAYER.map(|[k, n]| Problem::new(ty, [m, k, n]));
            let problems: Vec<&Problem> = layer.iter().cycle().take(layers * LAYER.len()).collect();
            let mut ork: Vec<_> =
                problems.iter().map(|problem| Ork::new(&cpu, problem, Auto)).collect();
            let mut ggml = Ggml::new(&library, &problems, 2);
            // Each pool spins for a while after its work, so the turns are long ones.
            let mut seconds = [f64::MAX; 2];
            for _ in 0..3 {
                seconds[0] = seconds[0].min(race(options.rounds, &mut [&mut ork])[0]);
                seconds[1] = seconds[1].min(race(options.rounds, &mut [&mut ggml])[0]);
            }
            let operations = problems.iter().map(|problem| problem.operations()).sum();
            let names = ["ork", ggml_name(&ggml)];
            report(&format!("{ty} model, M={m}"), "GOP/s", operations, &names, &seconds);
        }
    }
    Ok(())
}

fn overheads(options: &Options, cpu: &Cpu) -> Result<()> {
    let best = |work: &mut dyn FnMut()| {
        let time = |_| {
            let start = Instant::now();
            work();
            start.elapsed().as_secs_f64()
        };
        (0..options.rounds).map(time).fold(f64::MAX, f64::min)
    };
    let seconds = best(&mut || drop(cpu.self_test(false, &Host::uninterrupted(cpu.workers()))));
    println!("self-test {:.1} ms", seconds * 1e3);
    for shape in [[1, 32, 16], [1, 576, 576], DECODE, PROMPT] {
        let problem = Problem::new(Q8_0, shape);
        let mut ork = Ork::new(cpu, &problem, Auto);
        let seconds = race(options.rounds, &mut [&mut ork])[0];
        println!("q8_0 {shape:?} {:.2} us, planned {:.2?}", seconds * 1e6, ork.plan.cost);
    }
    for ty in options.types(&[I8, F16, Q8_0, Q4_0, Q5_0, Q4_K]) {
        let Problem { spec, blocks, .. } = Problem::new(ty, PROMPT);
        let (weight, mut out) = (cpu.pack(spec, &blocks)?, vec![0; blocks.len()]);
        let packing = best(&mut || drop(cpu.pack(spec, &blocks)));
        let unpacking = best(&mut || weight.read_rows(0, &mut out));
        ensure!(out == blocks, "{ty} did not come back");
        let names = ["packing", "unpacking"];
        report(&format!("{ty}"), "GB/s", blocks.len() as f64, &names, &[packing, unpacking]);
    }
    Ok(())
}

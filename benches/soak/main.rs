//! Runs 64 client processes through a million checked products and graphs, while it kills them and injects
//! faults into a simulated NPU. It fails on a wrong result, a hang or a leak.
//!
//!     cargo bench --bench soak [-- --simulate rk3588-rocket]
//!
//! The daemon runs in this process, so that faults can be injected and its resources counted.

mod client;
mod crowd;
#[path = "../../tests/daemon/known_layer.rs"]
mod known_layer;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/daemon/support.rs"]
mod support;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/daemon/usage.rs"]
mod usage;

use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, process, thread};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use crowd::Crowd;
use fastrand::Rng;
use ork_client::{Backend, BackendState, Client};
use ork_daemon::Devices;
use ork_npu_sim::{Board, Injection, Profile};
use support::{backend_status, connect, daemon_on, eventually};
use usage::Usage;

const ROUNDS: usize = 8;
/// One client is killed, and one mild fault injected, this often.
const TICK: Duration = Duration::from_millis(250);
/// What the NPU driver may keep idle.
const BUFFER_CACHE: usize = 64 << 20;
/// How much more than at its start the daemon may hold once its clients have left.
const RESIDENT_GROWTH: usize = 15 << 20;
/// One for each round. A quarantine is twice as long as the last, so there is no time for more.
const SERIOUS: [Injection; 6] = [
    Injection::WrongElement { seed: 1 },
    Injection::Timeout,
    Injection::NothingWritten,
    Injection::BystanderReset,
    Injection::LateWrite(Duration::from_millis(50)),
    Injection::Stall,
];
const MILD: [Injection; 3] = [
    Injection::Interrupted,
    Injection::OutOfMemory { nth: 1 },
    Injection::OutOfAddresses { nth: 1 },
];

#[derive(Parser)]
struct Args {
    /// The simulated board
    #[arg(long, default_value = "rk3588")]
    simulate: Profile,
    /// Checked operations in all
    #[arg(long, default_value_t = 1_000_000)]
    operations: usize,
    /// Be one of the clients of the daemon at this socket
    #[arg(long, hide = true)]
    client_of: Option<PathBuf>,
    /// Chooses the clients' work, their deaths and the faults
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(socket) = &args.client_of {
        return client::work(socket, args.seed);
    }
    let board = Board::new(args.simulate);
    let devices = Devices::none().simulating(board.clone(), &Default::default());
    // With one thread the router prefers the NPU for large products, so faults strike those too.
    // The clients are all one user's, and together they hold more regions than the default allows.
    let settings = "cpu.threads = 1\nlimits.keep_idle_seconds = 1\nlimits.per_user.regions = 1024";
    let daemon = daemon_on(devices, settings);
    let (watcher, mut rng, start) = (connect(&daemon), Rng::with_seed(args.seed), Instant::now());
    let (mut checked, mut killed, mut samples) = (0, 0, Vec::new());
    let resident_at_start = resident_bytes(at_rest(&watcher))?;
    println!("resident at the start: {:.1} MiB", mebibytes(resident_at_start));

    println!(
        "seconds  checked  killed  on NPU  faults  fallbacks  buffers  descriptors  mappings  resident MiB"
    );
    for serious_fault in SERIOUS.into_iter().cycle().take(ROUNDS) {
        let faults_before = backend_status(&watcher, Backend::Npu).faults;
        let mut crowd = Crowd::start(daemon.socket(), rng.fork())?;
        let (goal, mut serious) = (args.operations.div_ceil(ROUNDS), Some(serious_fault));
        while crowd.checked() < goal {
            thread::sleep(TICK);
            crowd.inspect()?;
            killed += usize::from(crowd.replace_one()?);
            if backend_status(&watcher, Backend::Npu).state == BackendState::Ready {
                let due = serious.take_if(|_| crowd.checked() > goal / 2);
                board.inject(due.unwrap_or(MILD[rng.usize(..MILD.len())]));
            }
        }
        checked += crowd.checked();
        killed += crowd.kill_all()?;
        board.heal();

        let usage = at_rest(&watcher);
        let [descriptors, mappings] = usage.handles.context("cannot read /proc/self")?;
        // The driver keeps a bounded cache of buffers. For each, the stand-in has a descriptor and
        // two mappings.
        let buffers = simulated_buffers()?;
        let (count, cached) = (buffers.len(), buffers.iter().sum::<usize>());
        ensure!(cached <= BUFFER_CACHE, "the NPU driver keeps {cached} bytes of buffers");
        let sample @ [descriptors, mappings, resident] =
            [descriptors - count, mappings - 2 * count, resident_bytes(usage)?];
        let npu = backend_status(&watcher, Backend::Npu);
        let must_be_caught = matches!(serious_fault, Injection::WrongElement { .. });
        ensure!(npu.faults > faults_before || !must_be_caught, "the wrong element was not caught");
        println!(
            "{:7}  {checked:7}  {killed:6}  {:6}  {:6}  {:9}  {count:7}  {descriptors:11}  {mappings:8}  {:12.1}",
            start.elapsed().as_secs(),
            npu.ops,
            npu.faults,
            npu.fallbacks,
            mebibytes(resident),
        );
        ensure!(resident <= resident_at_start + RESIDENT_GROWTH, "memory was not given back");
        samples.push(sample);
    }

    board.assert_clean();
    let npu = backend_status(&watcher, Backend::Npu);
    ensure!(npu.faults > 0 && npu.fallbacks > 0, "no fault struck any work: run more operations");
    // Heaps reach their working size in the first rounds.
    let (early, late) = samples.split_at(ROUNDS / 2);
    for (column, (name, slack)) in
        [("descriptors", 0), ("mappings", 16), ("memory", 4 << 20)].into_iter().enumerate()
    {
        let most =
            |samples: &[[usize; 3]]| samples.iter().map(|sample| sample[column]).max().unwrap_or(0);
        ensure!(
            most(late) <= most(early) + slack,
            "{name} grew from {} to {}",
            most(early),
            most(late)
        );
    }
    println!("no wrong result, no hang, and flat descriptors, mappings and memory");
    Ok(())
}

fn mebibytes(bytes: usize) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

/// What is resident, without the simulated NPU's buffers.
fn resident_bytes(usage: Usage) -> Result<usize> {
    let (mut simulated, mut is_buffer) = (0, false);
    for line in fs::read_to_string("/proc/self/smaps")?.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Rss:", kibibytes, _] if is_buffer => simulated += kibibytes.parse::<usize>()? << 10,
            [field, ..] if !field.ends_with(':') => is_buffer = line.contains("/memfd:npu-"),
            _ => {}
        }
    }
    Ok(usage.resident_bytes - simulated)
}

/// The sizes of the simulated NPU's buffers.
fn simulated_buffers() -> Result<Vec<usize>> {
    let mut sizes = Vec::new();
    for entry in fs::read_dir("/proc/self/fd")? {
        let path = entry?.path();
        if fs::read_link(&path)?.to_string_lossy().contains("npu-buffer") {
            sizes.push(fs::metadata(path)?.len().try_into()?);
        }
    }
    Ok(sizes)
}

/// What this process holds once the clients' sessions and weights are gone and the NPU is back.
fn at_rest(watcher: &Client) -> Usage {
    eventually("everything is given back", || {
        let status = watcher.status().unwrap();
        status.clients.len() == 1 && status.memory.used_bytes + status.memory.region_bytes == 0
    });
    eventually("the NPU is back", || {
        backend_status(watcher, Backend::Npu).state == BackendState::Ready
    });
    // The daemon trims its heap every two seconds.
    thread::sleep(Duration::from_secs(2) + TICK);
    Usage::of(process::id())
}

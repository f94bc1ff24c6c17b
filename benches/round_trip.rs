//! Times the smallest call through a warm mailbox against a bare socket's ping-pong across two
//! cores, and checks that an idle daemon uses no CPU.
//!
//!     cargo bench --bench round_trip

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::time::ClockId;
use nix::unistd::Pid;
use ork_client::{Client, Op, WeightSpec, WeightType};
use ork_daemon::{Config, Daemon, Devices};

const ROUNDS: usize = 9;
const CALLS: usize = 2000;
const TARGET: f64 = 0.25;

fn main() -> Result<()> {
    let allowed = sched_getaffinity(Pid::this())?;
    // The last cores are the big ones on Rockchip's SoCs.
    let mut cores = (0..CpuSet::count()).rev().filter(|&core| allowed.is_set(core) == Ok(true));
    let (near, far) = cores.next().zip(cores.next()).context("this needs two cores")?;

    // The daemon's threads inherit this core.
    pin(far)?;
    let daemon = Daemon::private_on(Devices::none(), Config::default())?;
    let (mut socket, mut echo) = UnixStream::pair()?;
    thread::spawn(move || {
        let mut byte = [0];
        while echo.read_exact(&mut byte).and_then(|()| echo.write_all(&byte)).is_ok() {}
    });
    pin(near)?;

    let mut ping_pong = || Ok(socket.write_all(&[0]).and_then(|()| socket.read_exact(&mut [0]))?);
    let connect = |mailbox| Client::options().socket(daemon.socket()).mailbox(mailbox).connect();
    let (with_mailbox, without) = (connect(true)?, connect(false)?);
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        times[0].push(median_time(&mut ping_pong)?);
        times[1].push(smallest_call(&with_mailbox)?);
        times[2].push(smallest_call(&without)?);
    }
    let [bare, mailbox, socket] = times.map(median);
    let ratio = mailbox.div_duration_f64(bare);
    println!("bare socket ping-pong:  {bare:.2?}");
    println!("call over the socket:   {socket:.2?}");
    println!("call over the mailbox:  {mailbox:.2?}, {ratio:.2} of the ping-pong; target {TARGET}");

    thread::sleep(Duration::from_millis(100));
    let cpu_time = || ClockId::CLOCK_PROCESS_CPUTIME_ID.now().map(Duration::from);
    let before = cpu_time()?;
    thread::sleep(Duration::from_secs(1));
    println!("CPU in an idle second:  {:.2?}", cpu_time()? - before);
    Ok(())
}

fn pin(core: usize) -> Result<()> {
    let mut mask = CpuSet::new();
    mask.set(core)?;
    Ok(sched_setaffinity(Pid::from_raw(0), &mask)?)
}

/// The median time of a 1x32x1 product in shared memory.
fn smallest_call(client: &Client) -> Result<Duration> {
    let weight = client.load(WeightSpec::new(WeightType::I8, 1, 32)?, &[2i8; 32])?;
    let (mut x, mut y) = (client.region(32)?, client.region(4)?);
    x.as_mut_slice::<i8>().fill(3);
    let ops = [Op::matmul(&weight, x.matrix::<i8>(0, 1, 32), y.matrix::<i32>(0, 1, 1))];
    let time = median_time(|| Ok(client.run(&ops).map(drop)?))?;
    ensure!(y.as_mut_slice::<i32>() == [192], "the product is wrong");
    Ok(time)
}

fn median_time(mut call: impl FnMut() -> Result<()>) -> Result<Duration> {
    let timed = |_| {
        let start = Instant::now();
        call().map(|()| start.elapsed())
    };
    Ok(median((0..CALLS).map(timed).collect::<Result<_>>()?))
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}

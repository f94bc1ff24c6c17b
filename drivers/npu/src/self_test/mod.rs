//! The self-test: known answers, from what every public project has run up to what none has.
//!
//! It starts with one program at a time on one core, with K cut at 1024, and the NPU is used only if
//! those basic steps pass. Each later step unlocks one faster mode, and failing it just leaves that
//! mode off.

mod attention;
mod probe;
mod progress;
mod record;
mod runner;
mod step;
mod timings;

use std::thread;

use ork_driver_api::{Fault, Host, SelfTest};
use ork_linux::dma_buf::HEAP;
use probe::{Prober, SMALL};
use progress::Announcer;
pub use progress::Progress;
pub use record::Record;
use runner::{Outcome, Runner};
use step::{FORMATS, Hang, Step};
pub use timings::model_facts;

use crate::kernel::dma_buf::HeapBuffer;
use crate::kernel::{self, Failure, PAGE, Start};
use crate::plan::{Arithmetic, CORES, Depth, EXTENDED_K, Modes, Recipe};
use crate::program::Format::{self, Fp16, Int8};
use crate::run::{Engine, Stop};
use crate::{FullK, KernelDriver};

/// fp16 on several cores is reported to fail in 2 to 4% of jobs. With two products in each, this many
/// rounds find a rate of 3% 49 times in 50.
const FP16_ROUNDS: usize = 64;

/// What a run of the self-test may unlock.
pub struct Scope {
    pub full_k: FullK,
    pub cores: usize,
    /// Whether the owner asked for it, and it has the slow steps too.
    pub is_thorough: bool,
}

/// Runs the self-test. Returns the report, and the modes that passed.
pub fn run(
    engine: &Engine,
    host: &Host,
    record: &mut Record,
    scope: &Scope,
    progress: &Progress,
) -> (SelfTest, Modes) {
    let &Scope { full_k: wanted_k, cores: most_cores, is_thorough } = scope;
    record.load();
    record.fp16_cores().take_if(|_| is_thorough);
    engine.calibration.set(engine.calibration.published());
    let prober =
        Prober { engine, host, modes: Modes::cautious(engine.device.identity().location.driver) };
    let (announcer, report) = (Announcer(progress), SelfTest::default());
    let mut runner = Runner { prober, record, announcer, is_thorough, report };

    for (format, cores) in
        FORMATS.into_iter().flat_map(|format| (2..=CORES).map(move |n| (format, n)))
    {
        runner.look_ahead(Step::Cores(format, cores, Start::Together), cores <= most_cores);
    }
    basics(&mut runner);
    if is_thorough {
        after_idling(&mut runner);
    }
    FORMATS.into_iter().for_each(|format| wide(&mut runner, format));
    full_k(&mut runner, wanted_k);
    for format in FORMATS {
        chains(&mut runner, format);
        match format {
            Int8 => int8_cores(&mut runner, most_cores),
            Fp16 => fp16_cores(&mut runner),
        }
        dma_buf(&mut runner, format);
    }
    if runner.prober.modes.fp16.wide {
        runner.unlock(Step::Attention, |modes| modes.attention = true, attention::ask);
    }
    runner.run(Step::Calibration, timings::calibrate);
    if is_thorough {
        let mut facts = std::mem::take(&mut runner.report.facts);
        runner.run(Step::Benchmark, |prober| timings::benchmark(prober, &mut facts));
        runner.report.facts = facts;
    }

    let (Runner { prober, record, mut report, .. }, is_simulated) =
        (runner, engine.kernel.is_simulated());
    if report.failure.is_none() {
        if !is_simulated {
            record.note_pass();
        }
        engine.submitter.release_retired();
        // Without the reserve, products decline sooner when memory is short.
        let _ = engine.reserve();
    }
    if let Err(why) = record.save()
        && (record.has_file() || !is_simulated)
    {
        report.facts.insert("record".into(), why);
    }
    (report, prober.modes)
}

/// Puts on record what a failure in service says of the modes, for the self-test that follows it.
pub fn learn(record: &mut Record, modes: &Modes, stop: &Stop, has_fp16: bool) {
    let is_vendors = modes.driver == KernelDriver::Rknpu;
    // Repeating an fp16 job that failed on several cores has hung boards.
    let is_fp16s =
        has_fp16 && is_vendors && (matches!(stop, Stop::Wrong(_)) || stop.is_timeout(modes.driver));
    // Another program is at the NPU, and the next such job could fail while it waits for its core.
    let is_contended = modes.start == Start::EachCore
        && matches!(stop, Stop::Job(Failure::Dropped | Failure::Overdue) | Stop::Runaway);
    if is_fp16s || is_contended {
        record.load();
        if is_fp16s {
            *record.fp16_cores() = Some(1);
        }
        if is_contended {
            record.note_hang(Step::Cores(Int8, 2, Start::EachCore), Hang::Recovered);
        }
        // The driver remembers it anyway, and the self-test reports a file that cannot be written.
        let _ = record.save();
    }
}

/// If plain rows come out wrong on the vendor kernel, it gets mainline's programs, which are reported
/// to work there too.
fn basics(runner: &mut Runner) {
    let is_wrong = |outcome| matches!(outcome, Outcome::Failed(Stop::Wrong(_) | Stop::Unwritten));
    if is_wrong(basic_steps(runner)) && !runner.prober.modes.is_cube {
        (runner.report.failure, runner.prober.modes.is_cube) = (None, true);
        basic_steps(runner);
    }
}

/// The outcome of the first that does not pass.
fn basic_steps(runner: &mut Runner) -> Outcome {
    type Test = fn(Prober) -> Result<(), Stop>;
    let smallest: Test = |prober| prober.ask(Fp16, [1, 32, 16]).map(drop);
    let alternating: Test = |prober| {
        let formats = [Int8, Int8, Fp16, Fp16, Int8, Fp16, Int8];
        formats.into_iter().try_for_each(|format| prober.ask(format, SMALL).map(drop))
    };
    let full_banks: Test = |prober| {
        let depths = [(Int8, 1024), (Int8, 672), (Fp16, 1024), (Fp16, 288)];
        depths.into_iter().try_for_each(|(format, k)| tallest_tasks(prober, format, k, 1))
    };
    let steps = [
        (Step::FirstJob, smallest),
        (Step::NewData, smallest),
        (Step::Alternating, alternating),
        (Step::FullBanks, full_banks),
    ];
    let mut outcomes = steps.into_iter().map(|(step, test)| runner.run(step, test));
    outcomes.find(|outcome| *outcome != Outcome::Passed).unwrap_or(Outcome::Passed)
}

fn after_idling(runner: &mut Runner) {
    if runner.prober.engine.kernel.is_simulated() {
        runner.skip(Step::AfterIdling, "the board is simulated".into());
        return;
    }
    runner.run(Step::AfterIdling, |prober| {
        thread::sleep(kernel::power_off_time(&*prober.engine.kernel, prober.modes.driver));
        FORMATS.into_iter().try_for_each(|format| prober.ask(format, SMALL).map(drop))
    });
}

/// A tall task whose weights stream through the banks, and the widest task that is ever served.
fn wide(runner: &mut Runner, format: Format) {
    runner.unlock(
        Step::Wide(format),
        |modes| modes.of_mut(format).wide = true,
        |prober| {
            let widest = depth(prober, format, 256).task_columns(prober.modes.of(format));
            [[128, 1024, 288], [4, 256, widest]]
                .into_iter()
                .try_for_each(|size| prober.ask(format, size).map(drop))
        },
    );
}

fn full_k(runner: &mut Runner, wanted: FullK) {
    if wanted == FullK::Off {
        return;
    }
    let outcome = runner.unlock(
        Step::FullK,
        |modes| modes.gate.powers_of_two = true,
        |prober| [2048, 4096].into_iter().try_for_each(|k| tallest_tasks(prober, Int8, k, 1)),
    );
    if outcome == Outcome::Passed && wanted == FullK::Extended {
        for (bit, k) in EXTENDED_K.into_iter().enumerate() {
            let widen = |modes: &mut Modes| modes.gate.extended |= 1 << bit;
            runner.unlock(Step::ExtendedK(k), widen, |prober| {
                tallest_tasks(prober, Int8, k, 1)?;
                [1, 20].into_iter().try_for_each(|m| prober.ask(Int8, [m, k, 64]).map(drop))
            });
        }
    }
}

fn chains(runner: &mut Runner, format: Format) {
    let allow = |modes: &mut Modes| modes.of_mut(format).chains = true;
    runner.unlock(Step::Chain(format), allow, |prober| tallest_tasks(prober, format, 512, 3));
}

/// Adds one core at a time. Where one submit for all of them fails, each gets its own.
fn int8_cores(runner: &mut Runner, most: usize) {
    for cores in 2..=most {
        let Modes { driver, start, .. } = runner.prober.modes;
        let mut outcome = on_cores(runner, Int8, cores, start, 1);
        if outcome.blames_the_npu() && (driver, start) == (KernelDriver::Rknpu, Start::Together) {
            outcome = on_cores(runner, Int8, cores, Start::EachCore, 1);
        }
        if outcome != Outcome::Passed {
            break;
        }
    }
}

/// fp16 is the less reliable format, so it goes only where int8 has gone.
fn fp16_cores(runner: &mut Runner) {
    let Modes { driver, start, int8, .. } = runner.prober.modes;
    for cores in 2..=int8.cores {
        let step = Step::Cores(Fp16, cores, start);
        if runner.record.fp16_cores().is_some_and(|most| cores > most) {
            runner
                .skip(step, "fp16 has failed before; `ork-client selftest` tries it again".into());
            break;
        }
        let is_routine = !runner.is_thorough && runner.record.has_passed(step);
        let is_brief = is_routine || runner.prober.engine.kernel.is_simulated();
        match on_cores(runner, Fp16, cores, start, if is_brief { 1 } else { FP16_ROUNDS }) {
            Outcome::Passed => continue,
            Outcome::Failed(stop) if stop.is_the_npus() && driver == KernelDriver::Rknpu => {
                *runner.record.fp16_cores() = Some(cores - 1);
            }
            _ => {}
        }
        break;
    }
}

fn on_cores(
    runner: &mut Runner,
    format: Format,
    cores: usize,
    start: Start,
    rounds: usize,
) -> Outcome {
    let allow = |modes: &mut Modes| (modes.of_mut(format).cores, modes.start) = (cores, start);
    runner.unlock(Step::Cores(format, cores, start), allow, |prober| {
        // Two slices give each core a chain, but their errors could cancel out.
        [1024, 1280].into_iter().try_for_each(|k| {
            let size = [if rounds > 1 { 4 } else { 32 }, k, 12 * format.group()];
            let used = prober.ask_repeatedly(format, size, rounds)?.cores;
            expect(used == cores, "the step did not reach every core")
        })
    })
}

fn dma_buf(runner: &mut Runner, format: Format) {
    let (step, size @ [m, k, n]) = (Step::DmaBuf(format), [24, 256, 96]);
    let len = (m * (k * format.bytes() + 4 * n)).next_multiple_of(PAGE);
    let heap = match runner.prober.engine.device.identity() {
        npu if npu.location.driver == KernelDriver::Rocket => {
            Err("rocket cannot import one".into())
        }
        npu if npu.version < [0, 9, 6] => Err("the driver is older than 0.9.6".into()),
        npu if !npu.has_iommu => {
            Err("without an IOMMU, the NPU cannot follow scattered pages".into())
        }
        _ if runner.prober.modes.is_cube => Err("a client's rows are not cubes".into()),
        _ => HeapBuffer::new(&runner.prober.engine.kernel, len)
            .map_err(|error| format!("cannot allocate from {HEAP}: {error}")),
    };
    let allow = |modes: &mut Modes| modes.of_mut(format).in_place = true;
    match heap {
        Ok(mut heap) => {
            runner.unlock(step, allow, |prober| prober.ask_in_place(format, size, &mut heap, len))
        }
        Err(why) => runner.skip(step, why),
    };
}

/// Runs `count` tasks on one core, each with as many rows as the banks allow at depth `k`. They have
/// 64 columns, since tall fp16 tasks of 32 or fewer are close to one that has hung a board.
fn tallest_tasks(prober: Prober, format: Format, k: usize, count: usize) -> Result<(), Stop> {
    let depth = depth(prober, format, k);
    let rows = count * depth.tile_rows(depth.slices[0].len());
    let timing = prober.ask(format, [rows, k, 64])?;
    expect(timing.longest_chain >= count, "the step did not make a chain")
}

fn depth(prober: Prober, format: Format, k: usize) -> Depth {
    let arithmetic = if format == Int8 { Arithmetic::Exact } else { Arithmetic::Half };
    Recipe::new(arithmetic, &prober.modes).depth(k)
}

/// A step that tested less than it meant to must not unlock anything.
fn expect(condition: bool, otherwise: &str) -> Result<(), Stop> {
    if condition { Ok(()) } else { Err(Fault::Device(otherwise.into()).into()) }
}

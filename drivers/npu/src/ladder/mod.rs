//! The self-test: known answers, from what every public project has run up to what none has.
//!
//! The NPU is used only if the basic steps pass. Each later step unlocks one faster mode, and
//! failing it just leaves that mode off.

mod probe;
mod progress;
mod record;
mod timings;

use std::thread;

use ork_driver_api::{Fault, Host, SelfTest, SelfTestStep};
use probe::Prober;
use progress::Announcer;
pub use progress::Progress;
pub use record::Record;
pub use timings::model_facts;

use crate::kernel::dma_buf::{HEAP, HeapBuffer};
use crate::kernel::{self, Failure};
use crate::plan::{Arithmetic, EXTENDED_K, Modes, Recipe};
use crate::program::Format::{self, Fp16, Int8};
use crate::run::{Engine, Stop};
use crate::{FullK, KernelDriver};

const FORMATS: [(Format, &str); 2] = [(Int8, "int8"), (Fp16, "fp16")];
const SMALL: [usize; 3] = [4, 32, 32];

/// What a run of the ladder may unlock.
pub struct Ambition {
    pub full_k: FullK,
    pub int8_cores: usize,
    pub fp16_cores: usize,
    pub is_thorough: bool,
}

/// How much is known of a step from other projects' boards.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// It has run there, and nothing works without it.
    Basic,
    /// It has run there.
    Proven,
    /// It has not, or reports differ. It is never tried without a record.
    Unproven,
}

pub struct Ladder<'a> {
    prober: Prober<'a>,
    /// Absent on a simulated board with no state directory, where nothing can hang.
    record: Option<Record>,
    announcer: Announcer<'a>,
    report: SelfTest,
}

impl<'a> Ladder<'a> {
    /// Returns the report, and the modes that passed.
    pub fn climb(
        engine: &'a Engine,
        host: &'a Host,
        record: Option<Record>,
        ambition: &Ambition,
        progress: &'a Progress,
    ) -> (SelfTest, Modes) {
        let modes = Modes::cautious(engine.device.identity().location.driver);
        let (prober, announcer) = (Prober { engine, host, modes }, Announcer(progress));
        let mut ladder = Self { prober, record, announcer, report: SelfTest::default() };
        engine.calibration.set(engine.calibration.published());
        ladder.basics();
        if ambition.is_thorough {
            ladder.after_idling();
        }
        ladder.full_k(ambition.full_k);
        for ((format, name), cores) in
            FORMATS.into_iter().zip([ambition.int8_cores, ambition.fp16_cores])
        {
            ladder.chains(format, name);
            ladder.cores(format, name, cores);
            ladder.dma_buf(format, name);
        }
        ladder.timed_steps(ambition.is_thorough);

        let is_a_pass = ladder.report.failure.is_none() && !engine.kernel.is_simulated();
        if let Some(Err(why)) = ladder.record.map(|record| record.finish(is_a_pass)) {
            ladder.report.facts.insert("record".into(), why);
        }
        if ladder.report.failure.is_none() {
            engine.submitter.release_retired();
            // Without the reserve, products decline sooner when memory is short.
            let _ = engine.reserve();
        }
        (ladder.report, ladder.prober.modes)
    }

    fn basics(&mut self) {
        for name in ["first job", "new data in the same buffers"] {
            self.step(name, Standing::Basic, |prober| prober.ask(Fp16, [1, 32, 16]).map(drop));
        }
        self.step("each type twice, then alternating", Standing::Basic, |prober| {
            let formats = [Int8, Int8, Fp16, Fp16, Int8, Fp16, Int8];
            formats.into_iter().try_for_each(|format| prober.ask(format, SMALL).map(drop))
        });
        self.step("full banks", Standing::Basic, |prober| {
            let depths = [(Int8, 1024), (Int8, 672), (Fp16, 1024), (Fp16, 288)];
            depths.into_iter().try_for_each(|(format, k)| tallest_tasks(prober, format, k, 1))
        });
    }

    fn after_idling(&mut self) {
        if self.prober.engine.kernel.is_simulated() {
            return self.note("after idling", "skipped", "the board is simulated".into());
        }
        self.step("after idling", Standing::Basic, |prober| {
            thread::sleep(kernel::power_off_time(&*prober.engine.kernel, prober.modes.driver));
            FORMATS.into_iter().try_for_each(|(format, _)| prober.ask(format, SMALL).map(drop))
        });
    }

    fn full_k(&mut self, wanted: FullK) {
        if wanted == FullK::Off {
            return;
        }
        let is_open = self.unlock(
            "full-k",
            Standing::Proven,
            |modes| modes.gate.powers_of_two = true,
            |prober| [2048, 4096].into_iter().try_for_each(|k| tallest_tasks(prober, Int8, k, 1)),
        );
        if is_open && wanted == FullK::Extended {
            for (bit, k) in EXTENDED_K.into_iter().enumerate() {
                let widen = |modes: &mut Modes| modes.gate.extended |= 1 << bit;
                self.unlock(&format!("full-k at {k}"), Standing::Unproven, widen, |prober| {
                    tallest_tasks(prober, Int8, k, 1)?;
                    [1, 20].into_iter().try_for_each(|m| prober.ask(Int8, [m, k, 64]).map(drop))
                });
            }
        }
    }

    fn chains(&mut self, format: Format, name: &str) {
        let allow = |modes: &mut Modes| modes.of_mut(format).chains = true;
        self.unlock(&format!("{name} chain"), Standing::Unproven, allow, |prober| {
            tallest_tasks(prober, format, 512, 3)
        });
    }

    fn cores(&mut self, format: Format, name: &str, most: usize) {
        for cores in 2..=most {
            let allow = |modes: &mut Modes| modes.of_mut(format).cores = cores;
            let has_passed = self.unlock(
                &format!("{name} on {cores} cores"),
                Standing::Unproven,
                allow,
                |prober| {
                    // Two slices give each core a chain, but their errors could cancel out.
                    [1024, 1280].into_iter().try_for_each(|k| {
                        let used = prober.ask(format, [32, k, 12 * format.group()])?.cores;
                        expect(used == cores, "the step did not reach every core")
                    })
                },
            );
            if !has_passed {
                break;
            }
        }
    }

    fn dma_buf(&mut self, format: Format, name: &str) {
        const LEN: usize = 1 << 16;
        let step = format!("{name} in a dma-buf");
        let obstacle = match self.prober.engine.device.identity() {
            npu if npu.location.driver == KernelDriver::Rocket => Some("rocket cannot import one"),
            npu if npu.version < [0, 9, 6] => Some("the driver is older than 0.9.6"),
            npu if !npu.has_iommu => {
                Some("without an IOMMU, the NPU cannot follow scattered pages")
            }
            _ => None,
        };
        if let Some(why) = obstacle {
            return self.note(&step, "skipped", why.into());
        }
        match HeapBuffer::new(&self.prober.engine.kernel, LEN) {
            Ok(heap) => {
                let allow = |modes: &mut Modes| modes.of_mut(format).in_place = true;
                self.unlock(&step, Standing::Unproven, allow, |prober| {
                    prober.ask_in_place(format, [24, 256, 96], &heap, LEN)
                });
            }
            Err(error) => {
                self.note(&step, "skipped", format!("cannot allocate from {HEAP}: {error}"))
            }
        }
    }

    fn timed_steps(&mut self, is_thorough: bool) {
        self.step("calibration", Standing::Basic, timings::calibrate);
        if !is_thorough {
            return;
        }
        let mut facts = std::mem::take(&mut self.report.facts);
        self.step("benchmark", Standing::Proven, |prober| timings::benchmark(prober, &mut facts));
        self.report.facts = facts;
    }

    /// Runs a step with a change to the modes, which stays if the step passes.
    fn unlock(
        &mut self,
        name: &str,
        standing: Standing,
        change: impl FnOnce(&mut Modes),
        test: impl FnMut(Prober) -> Result<(), Stop>,
    ) -> bool {
        let before = self.prober.modes;
        change(&mut self.prober.modes);
        let has_passed = self.step(name, standing, test);
        if !has_passed {
            self.prober.modes = before;
        }
        has_passed
    }

    fn step(
        &mut self,
        name: &str,
        standing: Standing,
        mut test: impl FnMut(Prober) -> Result<(), Stop>,
    ) -> bool {
        if self.report.failure.is_some() {
            self.note(name, "skipped", "an earlier step failed".into());
            return false;
        }
        self.announcer.announce(name);
        let (outcome, why) = if let Err(why) = self.begin(name, standing) {
            ("skipped", why)
        } else {
            let result = self.attempt(standing, &mut test);
            self.record.iter_mut().for_each(|record| record.end(name, result.is_ok()));
            match result {
                Ok(()) => {
                    self.note(name, "passed", String::new());
                    return true;
                }
                Err(stop) => ("failed", stop.to_string()),
            }
        };
        if standing == Standing::Basic {
            self.report.failure = Some(format!("the step \"{name}\" {outcome}: {why}"));
        } else if outcome == "failed"
            && let Err(stop) = self.attempt(Standing::Basic, &mut still_works)
        {
            self.report.failure =
                Some(format!("the NPU has not worked since the step \"{name}\": {stop}"));
        }
        self.note(name, outcome, why);
        false
    }

    /// Puts a step on record, or says why it must not run.
    fn begin(&mut self, name: &str, standing: Standing) -> Result<(), String> {
        let Some(record) = &mut self.record else { return Ok(()) };
        if let Some(why) = record.hang(name) {
            return Err(why);
        }
        match record.begin(name) {
            Err(why) if standing == Standing::Unproven && !record.has_passed(name) => {
                Err(format!("a hang could not be recorded: {why}"))
            }
            _ => Ok(()),
        }
    }

    /// Tries once more after another program's reset. A basic step also gets a second try after a
    /// timeout, since a first int8 job is reported to time out and then work.
    fn attempt(
        &self,
        standing: Standing,
        test: &mut dyn FnMut(Prober) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        let mut run = || {
            self.prober.engine.submitter.restart()?;
            test(self.prober)
        };
        match run() {
            Err(Stop::Job(Failure::Dropped)) => run(),
            Err(Stop::Job(Failure::TimedOut)) if standing == Standing::Basic => run(),
            result => result,
        }
    }

    fn note(&mut self, name: &str, outcome: &str, detail: String) {
        self.report.steps.push(SelfTestStep { name: name.into(), outcome: outcome.into(), detail });
    }
}

fn still_works(prober: Prober) -> Result<(), Stop> {
    let modes = Modes::cautious(prober.modes.driver);
    FORMATS
        .into_iter()
        .try_for_each(|(format, _)| Prober { modes, ..prober }.ask(format, SMALL).map(drop))
}

/// Runs `count` tasks on one core, each with as many rows as the banks allow at depth `k`.
fn tallest_tasks(prober: Prober, format: Format, k: usize, count: usize) -> Result<(), Stop> {
    let arithmetic = if format == Int8 { Arithmetic::Exact } else { Arithmetic::Half };
    let depth = Recipe::new(arithmetic, &prober.modes).depth(k);
    let rows = count * depth.tile_rows(depth.slices[0].len());
    let timing = prober.ask(format, [rows, k, 2 * format.group()])?;
    expect(timing.longest_chain >= count, "the step did not make a chain")
}

/// A step that tested less than it meant to must not unlock anything.
fn expect(condition: bool, otherwise: &str) -> Result<(), Stop> {
    if condition { Ok(()) } else { Err(Fault::Device(otherwise.into()).into()) }
}

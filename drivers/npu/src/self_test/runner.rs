//! Running one step: on record first, with a second try where that is safe, and into the report.

use ork_driver_api::{SelfTest, SelfTestStep, StepOutcome};

use super::probe::{Prober, SMALL};
use super::progress::Announcer;
use super::record::Record;
use super::step::{FORMATS, Hang, Step};
use crate::KernelDriver;
use crate::kernel::{Failure, Start};
use crate::plan::Modes;
use crate::run::Stop;

/// How a step ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Passed,
    Failed(Stop),
    /// A hang on record rules it out.
    RuledOut,
    /// It was not run for some other reason.
    Skipped,
}

impl Outcome {
    /// Whether the NPU is known not to manage the step.
    pub fn blames_the_npu(&self) -> bool {
        matches!(self, Self::Failed(stop) if stop.is_the_npus()) || *self == Self::RuledOut
    }
}

pub struct Runner<'a> {
    /// Its modes are those that have passed so far.
    pub prober: Prober<'a>,
    pub record: &'a mut Record,
    pub announcer: Announcer<'a>,
    pub is_thorough: bool,
    pub report: SelfTest,
}

impl Runner<'_> {
    /// Runs a step with a change to the modes, which stays if the step passes.
    pub fn unlock(
        &mut self,
        step: Step,
        change: impl FnOnce(&mut Modes),
        test: impl FnMut(Prober) -> Result<(), Stop>,
    ) -> Outcome {
        let before = self.prober.modes;
        change(&mut self.prober.modes);
        let outcome = self.run(step, test);
        if outcome != Outcome::Passed {
            self.prober.modes = before;
        }
        outcome
    }

    pub fn run(&mut self, step: Step, mut test: impl FnMut(Prober) -> Result<(), Stop>) -> Outcome {
        if self.report.failure.is_some() {
            return self.skip(step, "an earlier step failed".into());
        }
        self.announcer.announce(&self.name(step));
        if let Some(why) = self.record.objection(step, self.is_thorough) {
            self.conclude(step, StepOutcome::Skipped, why);
            return Outcome::RuledOut;
        }
        let had_passed = self.record.has_passed(step);
        if let Err(why) = self.record.begin(step)
            && !(step.is_proven() || had_passed || self.prober.engine.kernel.is_simulated())
        {
            return self.skip(step, format!("a hang could not be recorded: {why}"));
        }
        let result = self.attempt(step, &mut test);
        self.record.end(step, result.is_ok());
        let Err(stop) = result else {
            self.note(step, StepOutcome::Passed, String::new());
            return Outcome::Passed;
        };
        self.conclude(step, StepOutcome::Failed, stop.to_string());
        if let Some(hang) = self.examine(step, &stop, had_passed) {
            self.record.note_hang(step, hang);
        }
        Outcome::Failed(stop)
    }

    /// Ends the self-test before its first job if a hang rules out an essential step. That job could
    /// otherwise land on a core that has frozen the board.
    pub fn look_ahead(&mut self, step: Step, is_wanted: bool) {
        let objection = self.record.objection(step, self.is_thorough || !is_wanted);
        if let Some(why) =
            objection.filter(|_| self.is_essential(step) && self.report.failure.is_none())
        {
            self.conclude(step, StepOutcome::Skipped, why);
        }
    }

    pub fn skip(&mut self, step: Step, why: String) -> Outcome {
        self.note(step, StepOutcome::Skipped, why);
        Outcome::Skipped
    }

    /// Reports a step that did not pass, and the end of the self-test if nothing works without it.
    fn conclude(&mut self, step: Step, outcome: StepOutcome, why: String) {
        if self.is_essential(step) {
            let ended = if outcome == StepOutcome::Failed { "failed" } else { "was skipped" };
            self.report.failure = Some(format!("the step \"{}\" {ended}: {why}", self.name(step)));
        }
        self.note(step, outcome, why);
    }

    /// On mainline, any file's job may land on any core, so using fewer would not avoid a bad one.
    fn is_essential(&self, step: Step) -> bool {
        step.is_basic()
            || matches!((step, self.prober.modes.driver), (Step::Cores(..), KernelDriver::Rocket))
    }

    /// Finds out what a failed step has done to the NPU. The step is still on the disk as running,
    /// so it also takes the blame if this freezes the board.
    fn examine(&mut self, step: Step, stop: &Stop, had_passed: bool) -> Option<Hang> {
        let timed_out = stop.is_timeout(self.prober.modes.driver);
        if step.is_basic() {
            // If the first job hangs, or a step that has worked, something else has stuck the NPU.
            return (timed_out && step != Step::FirstJob && !had_passed).then_some(Hang::Stuck);
        }
        if let Err(after) = self.attempt(Step::FirstJob, &mut still_works) {
            self.report.failure =
                Some(format!("the NPU has not worked since the step \"{step}\": {after}"));
            if after.is_the_npus() {
                return Some(Hang::Stuck);
            }
        }
        let was_disturbed = step.start() == Start::EachCore && *stop == Stop::Job(Failure::Dropped);
        (timed_out || was_disturbed).then_some(Hang::Recovered)
    }

    /// Tries once more after another program's reset, unless that may have harmed the kernel. A basic
    /// step also gets a second try after a timeout, since a first int8 job is reported to time out
    /// and then work.
    fn attempt(
        &self,
        step: Step,
        test: &mut dyn FnMut(Prober) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        let mut run = || {
            self.prober.engine.submitter.restart()?;
            test(self.prober)
        };
        let is_rocket = self.prober.modes.driver == KernelDriver::Rocket;
        match run() {
            Err(Stop::Job(Failure::Dropped)) if step.start() == Start::Together => run(),
            Err(Stop::Job(Failure::TimedOut)) if step.is_basic() => run(),
            Err(Stop::Unwritten) if step.is_basic() && is_rocket => run(),
            result => result,
        }
    }

    /// On the vendor kernel, the first steps may run a second time with other programs.
    fn name(&self, step: Step) -> String {
        let Modes { driver, is_cube, .. } = self.prober.modes;
        let is_repeat = is_cube && driver == KernelDriver::Rknpu && step.is_basic();
        if is_repeat { format!("{step}, in cubes") } else { step.to_string() }
    }

    fn note(&mut self, step: Step, outcome: StepOutcome, detail: String) {
        self.report.steps.push(SelfTestStep { name: self.name(step), outcome, detail });
    }
}

fn still_works(prober: Prober) -> Result<(), Stop> {
    let modes = Modes { is_cube: prober.modes.is_cube, ..Modes::cautious(prober.modes.driver) };
    FORMATS
        .into_iter()
        .try_for_each(|format| Prober { modes, ..prober }.ask(format, SMALL).map(drop))
}

//! The NPU as the daemon sees it.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ork_driver_api::{
    Attends, AttentionPlan, AttentionTask, Claim, CopyNeed, Decline, Description, DeviceCopy,
    Driver, Facts, Fault, Host, Plan, Residency, RunsBands, SelfTest, Shape, Task, WeightSource,
};
use ork_linux::Syscalls;
use ork_tensor::{Backend, OpKind};
use parking_lot::Mutex;

use crate::attention::{self, FEWEST_TOKENS};
use crate::kernel::{self, Identity, Start};
use crate::plan::{Arithmetic, Estimate, FormatModes, MOST_HEAP_BYTES, Modes, Recipe};
use crate::program::Format;
use crate::run::{Engine, Settings, Stop};
use crate::self_test::{self, Progress, Record, Scope};
use crate::weight::Resident;
use crate::{KernelDriver, NpuConfig};

/// Up to here, int8 slices add up in an i32 without overflow.
const DEEPEST_K: usize = 1 << 17;
/// A larger matrix could not fit the NPU's address space in any type.
const MOST_WEIGHTS: usize = 1 << 32;
/// The mainline kernel cancels a job after 500 ms.
const LONGEST_JOB_MS: u8 = 100;

/// Whether the NPU must stay unused until its owner starts a self-test.
///
/// The first test on a board could freeze it, so no client's request may set that off. This is true
/// on a real board with a usable NPU, unless `config` decides either way or the record in
/// `state_dir` holds a pass on any kernel. It reads sysfs and the record, and opens no device.
pub fn awaits_selftest(
    kernel: &dyn Syscalls,
    config: &NpuConfig,
    state_dir: Option<&Path>,
) -> bool {
    is_untested(kernel, config, state_dir) && kernel::may_be_usable(kernel, config)
}

/// [`awaits_selftest`] for an NPU that is known to be usable, as one that has been opened is.
pub fn is_untested(kernel: &dyn Syscalls, config: &NpuConfig, state_dir: Option<&Path>) -> bool {
    config.enabled.is_none()
        && !kernel.is_simulated()
        && !state_dir.is_some_and(Record::holds_a_pass)
}

/// An RK3588's NPU.
pub struct Npu {
    pub(crate) engine: Engine,
    config: NpuConfig,
    kernel_release: String,
    modes: Mutex<Modes>,
    progress: Progress,
    record: Mutex<Record>,
}

impl Npu {
    /// Finds the NPU and opens it, or says why it cannot be used. No job is submitted.
    ///
    /// It runs one program at a time until [`Driver::self_test`] has unlocked more. The self-test
    /// keeps its record in `state_dir`, and without one skips the steps that might hang a board.
    /// It is for the caller to heed [`awaits_selftest`].
    pub fn open(
        kernel: Arc<dyn Syscalls>,
        config: &NpuConfig,
        state_dir: Option<&Path>,
    ) -> Result<Self, Decline> {
        if config.enabled == Some(false) {
            return Err(Decline::new("disabled", "npu.enabled is false in the configuration"));
        }
        let device = kernel::open(&kernel, config)?;
        let modes = Modes::cautious(device.identity().location.driver);
        let budget = budget(config, device.identity());
        let job = Duration::from_millis(config.job_ms.get().min(LONGEST_JOB_MS).into());
        let engine = Engine::new(kernel, device, budget, job).map_err(|error| {
            Decline::new("open-failed", format!("cannot start the NPU's thread: {error}"))
        })?;
        let (identity, kernel_release) =
            (engine.device.identity(), kernel::release(&*engine.kernel));
        let system =
            format!("{}, Linux {kernel_release}, {}", identity.location.soc, driver_name(identity));
        let record = Record::new(state_dir, system, kernel::boot_id(&*engine.kernel));
        Ok(Self {
            kernel_release,
            engine,
            config: config.clone(),
            modes: Mutex::new(modes),
            progress: Progress::default(),
            record: Mutex::new(record),
        })
    }

    /// How work in service uses the NPU now.
    pub(crate) fn settings(&self) -> Settings {
        Settings { modes: *self.modes.lock(), is_probe: false }
    }

    /// Puts on record what a failure says of the modes that it came in.
    pub(crate) fn blame(&self, modes: &Modes, stop: Stop, format: Format) -> Fault {
        // Jobs stay on the NPU between turns, and those queued behind one that fails get its failure.
        // So the first to hear of it may be another client, with work of another format.
        let failed = self.engine.submitter.failed_format().filter(|_| matches!(stop, Stop::Job(_)));
        let format = failed.unwrap_or(format);
        self_test::learn(&mut self.record.lock(), modes, &stop, format == Format::Fp16);
        stop.into()
    }

    /// Why work that needs several large buffers at once is declined.
    pub(crate) fn short_of_memory() -> Decline {
        Decline::new("no-memory", "the NPU has lately been refused a large buffer")
    }

    fn estimate(&self, shape: &Shape, residency: Residency) -> Estimate {
        let (modes, model) = (*self.modes.lock(), self.engine.calibration.model());
        Estimate::new(shape, residency, &modes, &model, self.engine.limits())
    }
}

fn driver_name(
    &Identity { ref location, version: [major, minor, patch], .. }: &Identity,
) -> String {
    match location.driver {
        KernelDriver::Rknpu => format!("rknpu {major}.{minor}.{patch}"),
        KernelDriver::Rocket => "rocket".into(),
    }
}

/// The most that resident weights may take.
fn budget(config: &NpuConfig, identity: &Identity) -> usize {
    let ram = {
        let system = rustix::system::sysinfo();
        system.totalram * u64::from(system.mem_unit)
    };
    let wanted = config.memory.map_or((3 << 30).min(ram / 100 * 35), |memory| memory.as_u64());
    // Without an IOMMU, buffers come from a small pool of contiguous memory.
    let reachable: u64 = match identity.location.driver {
        _ if !identity.has_iommu => 128 << 20,
        KernelDriver::Rknpu => 3500 << 20,
        KernelDriver::Rocket => (3 << 30) * identity.location.cores as u64,
    };
    usize::try_from(wanted.min(reachable)).unwrap_or(usize::MAX)
}

impl Driver for Npu {
    fn backend(&self) -> Backend {
        Backend::Npu
    }

    fn describe(&self) -> Description {
        let (engine, modes) = (&self.engine, *self.modes.lock());
        let identity @ Identity { location, clock_hz, .. } = engine.device.identity();
        let word = |is_on| if is_on { "on" } else { "off" };
        let summary = |FormatModes { cores, chains, in_place, .. }| {
            format!("cores {cores}, chains {}, dma-buf {}", word(chains), word(in_place))
        };
        let clock = match location.driver {
            KernelDriver::Rknpu => "npu_clock_mhz",
            KernelDriver::Rocket => "assumed_npu_clock_mhz",
        };
        let submit_mode = match (location.driver, modes.start) {
            (KernelDriver::Rknpu, Start::Together) => "one for all cores",
            _ => "one for each core",
        };
        let narrow =
            [Format::Int8, Format::Fp16].into_iter().filter(|&format| !modes.of(format).wide);
        let narrow = narrow.map(|format| format.to_string()).reduce(|a, b| format!("{a}, {b}"));
        let in_place = *engine.in_place.lock();
        let facts = [
            ("soc", location.soc.into()),
            ("kernel", self.kernel_release.clone()),
            ("driver", driver_name(identity)),
            ("node", location.node.display().to_string()),
            ("cores", location.cores.to_string()),
            (clock, format!("{:.0}", clock_hz / 1e6)),
            ("int8", summary(modes.int8)),
            ("fp16", summary(modes.fp16)),
            ("attention", word(modes.attention).into()),
            ("programs", if modes.is_cube { "cubes" } else { "rows" }.into()),
            ("submit_mode", submit_mode.into()),
            ("doubtful_fp16_rows", engine.doubtful_rows.load(Relaxed).to_string()),
            ("budget_bytes", engine.weights.budget().to_string()),
            ("weight_buffer_bytes", engine.weights.held().to_string()),
            ("inputs_in_place", in_place.inputs.to_string()),
            ("outputs_in_place", in_place.outputs.to_string()),
            ("reruns_on_copies", in_place.reruns.to_string()),
        ];
        let refusal = engine.imports.refusal().map(|why| ("dma_buf_copied_because", why));
        let simulated = engine.kernel.is_simulated();
        let kind = if simulated { "simulated " } else { "" };
        Description {
            has_own_memory: false,
            device: format!(
                "{kind}{} NPU, {} cores, {}",
                location.soc,
                location.cores,
                driver_name(identity)
            ),
            simulated,
            only_by_name: None,
            // The rest is for the unused ends of slabs.
            copy_capacity: Some(engine.weights.budget() / 16 * 15),
            longest_wait: None,
            facts: facts
                .into_iter()
                .chain(refusal)
                .chain(narrow.map(|formats| ("narrow_tasks", formats)))
                .chain(self.progress.step().map(|step| ("self_test_step", step)))
                .map(|(name, value)| (name.into(), value))
                .collect(),
        }
    }

    fn claims(&self, claim: Claim) -> bool {
        matches!(claim.op, OpKind::Matmul | OpKind::MatmulId)
    }

    fn plan(&self, shape: &Shape, residency: Residency) -> Result<Plan, Decline> {
        let (k, n) = (shape.weight.k, shape.weight.n);
        if !self.claims(shape.claim()) {
            return Err(Decline::new("operation", format!("the NPU does not run {}", shape.op)));
        } else if k > DEEPEST_K {
            return Err(Decline::new(
                "k-too-deep",
                format!("K is {k}, and the NPU takes up to {DEEPEST_K}"),
            ));
        } else if k * n > MOST_WEIGHTS {
            let detail = format!("a matrix of {n}x{k} is larger than the NPU's address space");
            return Err(Decline::new("weight-too-large", detail));
        }
        let estimate = self.estimate(shape, residency);
        if residency == Residency::Resident && estimate.heap_bytes > MOST_HEAP_BYTES {
            let (needed, most) = (estimate.heap_bytes >> 20, MOST_HEAP_BYTES >> 20);
            let detail = format!(
                "a copy's scales and checksums would take {needed} MiB, over the limit of {most}"
            );
            return Err(Decline::new("copy-too-fragmented", detail));
        }
        let copy = CopyNeed { layout: estimate.recipe.number(), bytes: estimate.copy_bytes };
        Ok(Plan {
            tactic: estimate.tactic(),
            cost: Duration::from_secs_f64(estimate.seconds),
            copy: (residency == Residency::Resident).then_some(copy),
            passed_over: estimate.depth.refusal,
            rounding: Arithmetic::of(shape).rounding(),
        })
    }

    fn explain(&self, shape: &Shape, plan: &Plan) -> Facts {
        self.estimate(shape, plan.copy.map_or(Residency::PerCall, |_| Residency::Resident)).facts()
    }

    fn prepare(
        &self,
        weight: &dyn WeightSource,
        layout: u32,
        host: &Host,
    ) -> Result<DeviceCopy, Fault> {
        let recipe = Recipe::from_number(layout, self.modes.lock().driver);
        Ok(Box::new(Resident::new(weight, recipe, &self.engine.weights, host)?))
    }

    fn run(&self, tasks: &mut [Task], host: &Host) -> Result<(), Fault> {
        let has_fp16 = tasks.iter().any(|task| Arithmetic::of(&task.shape) == Arithmetic::Half);
        let (settings, format) =
            (self.settings(), if has_fp16 { Format::Fp16 } else { Format::Int8 });
        let timing = self.engine.run(tasks, settings, host);
        let timing = timing.map_err(|stop| self.blame(&settings.modes, stop, format))?;
        self.engine.calibration.observe(&timing);
        Ok(())
    }

    fn bands(&self) -> Option<&dyn RunsBands> {
        Some(self)
    }

    fn attention(&self) -> Option<&dyn Attends> {
        Some(self)
    }

    fn self_test(&self, thorough: bool, host: &Host) -> SelfTest {
        let engine = &self.engine;
        let allowed = self.config.cores.map_or(usize::MAX, |cores| cores.get().into());
        let cores = engine.device.identity().location.cores.min(allowed);
        let scope = Scope { full_k: self.config.full_k, cores, is_thorough: thorough };
        let (mut report, modes) =
            self_test::run(engine, host, &mut self.record.lock(), &scope, &self.progress);
        *self.modes.lock() = modes;

        report.facts.extend(kernel::clocks(&*engine.kernel));
        report.facts.extend(self_test::model_facts(&engine.calibration.model()));
        report
    }

    fn forget_dma_buf(&self, id: u64) {
        self.engine.imports.forget(id);
    }
}

impl Attends for Npu {
    fn plan_attention(&self, task: &AttentionTask) -> Result<AttentionPlan, Decline> {
        let (modes, tokens) = (self.settings().modes, task.tokens());
        let sizes = attention::Sizes::new(task, attention::tile_cells(task));
        if tokens < FEWEST_TOKENS {
            let detail = format!("the NPU takes attention from {FEWEST_TOKENS} tokens on");
            return Err(Decline::new("attention-few-tokens", detail));
        } else if !modes.attention {
            return Err(Decline::new("attention-off", "the self-test has not passed attention"));
        } else if task.mask_varies_by_head() {
            return Err(Decline::new("attention-mask", "each head has a mask of its own"));
        } else if self.engine.is_short_of_memory() {
            return Err(Self::short_of_memory());
        }
        sizes.check()?;
        let seconds = attention::seconds(task, &sizes, &modes, &self.engine.calibration.model());
        Ok(AttentionPlan { tactic: "npu-attention", cost: Duration::from_secs_f64(seconds) })
    }

    fn attend(&self, task: &AttentionTask, host: &Host) -> Result<Duration, Fault> {
        let settings = self.settings();
        if !settings.modes.attention {
            return Err(Fault::NotReady("a self-test has turned attention off".into()));
        }
        match attention::attend(&self.engine, settings, task, attention::tile_cells(task), host) {
            Ok(timing) => Ok(Duration::from_secs_f64(timing.device)),
            Err(stop) => {
                if let Stop::Fault(Fault::Memory(_)) = stop {
                    self.engine.note_memory_shortage();
                }
                Err(self.blame(&settings.modes, stop, Format::Fp16))
            }
        }
    }
}

//! An open device, ready for tasks.

use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ork_driver_api::{Decline, DeviceCopy, Fault, Host, Op, Task, WeightSource};
use ork_tensor::WeightSpec;
use parking_lot::Mutex;

use crate::cost::Rates;
use crate::gpu::{Caps, Gpu, Pipelines, Submissions};
use crate::kernel::Tile;
use crate::output_blocks::Cutter;
use crate::recordings::Recordings;
use crate::round::Transport;
use crate::weights::{CodeBooks, Panels, Resident};
use crate::{Transfer, VulkanConfig};

/// The host packs a whole panel at a time, in memory that no quota counts.
const LARGEST_PANEL_BYTES: usize = 16 << 20;

/// How a benchmark or a test wants tasks run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tuning {
    /// The tile for every product, whatever was planned. One that does not fit the device panics.
    pub tile: Option<Tile>,
    /// How many more times the device runs each batch, which keeps its clock up as a long graph
    /// would. Device times are those of one run.
    pub repeats: u32,
}

pub struct Engine {
    pub submissions: Submissions,
    pub recordings: Recordings,
    /// Whether it got the graph with a known answer right, once that has run.
    pub has_passed_known_graph: OnceLock<bool>,
    code_books: CodeBooks,
    transfer: Transfer,
    pub rates: Mutex<Rates>,
}

impl Engine {
    pub fn open(config: &VulkanConfig, cache_dir: Option<&Path>) -> Result<Self, Decline> {
        let gpu = Gpu::open(config)?;
        let pipelines = Pipelines::new(&gpu, cache_dir)
            .map_err(|fault| Decline::new("driver-broken", fault.to_string()))?;
        let staged = match config.transfer {
            Transfer::Auto => gpu.caps.is_discrete(),
            transfer => transfer != Transfer::Mapped,
        };
        let import_from = if config.transfer == Transfer::Imported { 0 } else { usize::MAX };
        Ok(Self {
            submissions: Submissions::new(gpu, pipelines, staged),
            recordings: Recordings::default(),
            has_passed_known_graph: OnceLock::new(),
            code_books: CodeBooks::default(),
            transfer: config.transfer,
            rates: Mutex::new(Rates { import_from, ..Rates::UNMEASURED }),
        })
    }

    pub fn caps(&self) -> &Caps {
        &self.submissions.gpu.caps
    }

    pub fn check_compiler(&self) -> Result<(), Fault> {
        self.submissions.pipelines.check_compiler()
    }

    /// Whether it is for the self-test to find out if importing pays.
    pub fn may_import(&self) -> bool {
        self.transfer == Transfer::Auto && self.submissions.staged && self.caps().imports
    }

    /// How a weight would lie on the device.
    pub fn panels(&self, spec: WeightSpec) -> Result<Panels, Decline> {
        let panels = Panels::of(spec)
            .ok_or_else(|| Decline::new("weight-type", format!("no shader decodes {}", spec.ty)))?;
        let needed = panels.bytes(1).max(crate::stage::Form::F32.pitch(spec.k));
        match self.caps().max_buffer.min(LARGEST_PANEL_BYTES) {
            limit if needed > limit => Err(Decline::new(
                "row-too-long",
                format!(
                    "K = {} needs a buffer of {needed} bytes, and the largest is {limit}",
                    spec.k
                ),
            )),
            _ => Ok(panels),
        }
    }

    /// Builds what a [`DeviceCopy`] holds.
    pub fn upload(&self, weight: &dyn WeightSource, host: &Host) -> Result<Arc<Resident>, Fault> {
        let panels = self.panels(weight.spec()).map_err(|decline| Fault::Memory(decline.detail))?;
        Resident::upload(&self.submissions, &self.code_books, weight, panels, host)
    }

    pub fn resident<'a>(&self, copy: Option<&'a DeviceCopy>) -> Result<&'a Arc<Resident>, Fault> {
        let copy = copy.and_then(|copy| copy.downcast_ref::<Arc<Resident>>());
        copy.filter(|copy| copy.is_on(&self.submissions.gpu))
            .ok_or_else(|| Fault::Memory("the weight has no copy on this device".into()))
    }

    pub fn run(&self, tasks: &mut [Task], tuning: Tuning, host: &Host) -> Result<(), Fault> {
        let rates = *self.rates.lock();
        let cutter = Cutter { caps: self.caps(), rates, forced: tuning.tile, tasks: tasks.len() };
        let mut work = Vec::with_capacity(tasks.len());
        for task in tasks.iter_mut() {
            task.device_time = None;
            work.push((task.op, task.shape.m, self.resident(task.copy)?));
            if let Op::MatmulId { routes, .. } = task.op {
                let unrouted = (0..routes.ids.len()).filter(|&row| routes.ids[row] < 0);
                unrouted.for_each(|row| task.y.zero_row(row));
            }
        }
        let blocks = (work.into_iter().enumerate())
            .flat_map(|(index, (op, m, weight))| cutter.blocks(index, op, m, weight));
        // Rounds would overlap transfers, but leave a batch that is being timed in pieces.
        let operand_bytes =
            if tuning.repeats > 0 { self.caps().max_buffer } else { cutter.operand_bytes() };
        Transport {
            submissions: &self.submissions,
            operand_bytes,
            import_from: rates.import_from,
            repeats: tuning.repeats,
        }
        .run(blocks, tasks, host)?;
        self.submissions.pipelines.save();
        Ok(())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // Some drivers crash if the process exits while they compile.
        self.submissions.pipelines.wait_until_idle(Duration::from_secs(2));
    }
}

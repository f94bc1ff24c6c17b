//! The CPU driver, which can run everything and holds the master copy of every weight.
//!
//! A call goes from `run` (convert X, cut jobs) through `product` (the blocked loop) to `kernels`,
//! which are written once over `formats` (the weight types) and `ork-simd` (the instruction sets).

#[macro_use]
mod macros;

mod activations;
mod cores;
mod cost;
mod formats;
mod kernels;
mod layout;
mod memory;
mod pieces;
mod pool;
mod product;
mod run;
mod self_test;
mod source;
mod tactic;
mod weight;

use std::time::Duration;

use ork_driver_api::{
    Claim, Decline, Description, DeviceCopy, Driver, Facts, Fault, Host, Plan, Residency, SelfTest,
    Shape, Task, WeightSource, Workers,
};
use ork_tensor::{Backend, ElementType, OpKind, WeightSpec, WeightType};

use crate::cost::Costs;
pub use crate::kernels::widen::Column;
use crate::kernels::widen::Widening;
pub use crate::kernels::{KernelSet, SPAN};
use crate::kernels::{Kernels, Method, rotated};
use crate::layout::GROUP;
pub use crate::layout::PANEL;
use crate::memory::{Arena, Memory, Scratch};
use crate::pool::Pool;
pub use crate::source::RowSource;
use crate::tactic::Form;
pub use crate::tactic::{ROTATED_ROWS, spread};
pub use crate::weight::{PackedWeight, Packer};

/// The CPU and its one pool of threads.
///
/// A thread that runs tasks needs 512 KiB of stack, where weights are decoded.
pub struct Cpu {
    pool: Pool,
    kernels: Kernels,
    costs: Costs,
    arena: Arena,
    scratch: Scratch,
}

impl Cpu {
    /// A driver with the fastest kernels. `None` means one thread for each big core.
    pub fn new(threads: Option<usize>) -> Self {
        Self::with_kernels(threads, KernelSet::available()[0]).expect("the set is available")
    }

    /// A driver with the given kernels, if this machine can run them.
    pub fn with_kernels(threads: Option<usize>, set: KernelSet) -> Option<Self> {
        Some(Self {
            kernels: Kernels::new(set)?,
            pool: Pool::new(threads),
            costs: Costs::new(),
            arena: Arena::default(),
            scratch: Scratch::default(),
        })
    }

    /// Frees the workers' cores now. They otherwise wait awake for a while, in case more work comes.
    pub fn expect_no_work(&self) {
        self.pool.expect_no_work();
    }

    /// The pool.
    pub fn workers(&self) -> &dyn Workers {
        &self.pool
    }

    /// Changes the number of threads, even while tasks run. No weight is repacked.
    pub fn set_threads(&self, threads: Option<usize>) {
        self.pool.resize(threads);
    }

    /// Keeps the calling thread on the big cores. Call it once in each thread that runs tasks.
    pub fn prefer_big_cores(&self) {
        self.pool.cores().place(0);
    }

    /// Moves the calling thread to `core`, if the pool needs that core. Says whether it did.
    pub fn take_over_core(&self, core: usize) -> bool {
        let cores = self.pool.cores();
        self.pool.threads() >= cores.big.len() && cores.big.contains(&core) && cores::visit(core)
    }

    /// Whether products of these shapes all want X in the same form.
    pub fn can_share_x(&self, mut shapes: impl Iterator<Item = Shape>) -> bool {
        let form = |shape: Shape| Form::of(&shape, self.kernels.has_dot);
        let first = shapes.next().map(form);
        shapes.all(|shape| Some(form(shape)) == first)
    }

    /// As [`Driver::run`], but the rows of X come from `source`, which is asked for each of them
    /// once. Returns the time that computing and converting them took.
    ///
    /// # Panics
    /// Unless the tasks have the same X, and [`Cpu::can_share_x`].
    pub fn run_from(
        &self,
        source: &dyn RowSource,
        tasks: &mut [Task],
        host: &Host,
    ) -> Result<Duration, Fault> {
        self.run_tasks(tasks, Some(source), host)
    }

    /// Decodes part of a weight to f32: an expert's [`PANEL`] rows from `PANEL * panel` on, and its
    /// [`SPAN`] columns from `SPAN * span` on. Returns the columns that exist. Rows that do not exist
    /// are zeros.
    pub fn widen<'o>(
        &self,
        weight: &PackedWeight,
        [expert, panel, span]: [usize; 3],
        out: &'o mut [Column; SPAN],
    ) -> &'o mut [Column] {
        let (spec, len) = (weight.spec(), weight.span(span).len());
        let decoder = (self.kernels.decoder)(spec.ty);
        let blocks = weight.panel(expert, panel)[span * decoder.span_bytes..].as_ptr();
        let part = Widening { blocks, groups: len.div_ceil(GROUP), decoder, out };
        // SAFETY: the panel is whole and of this type, and the span lies in it.
        unsafe { (self.kernels.widen)(spec.ty)(&part) };
        let (columns, rows) = (&mut out[..len], spec.n - panel * PANEL);
        if rows < PANEL {
            columns.iter_mut().for_each(|column| column.0[rows..].fill(0.0));
        }
        columns
    }

    /// Turns the columns that [`Cpu::widen`] gave for a part into the errors of its weights, once they
    /// have been rotated and rounded.
    ///
    /// # Panics
    /// If this driver's plans never have [`Rounding::of_rotated_spans`](ork_driver_api::Rounding).
    pub fn to_rotation_errors(
        &self,
        weight: &PackedWeight,
        [expert, panel, span]: [usize; 3],
        columns: &mut [Column],
    ) {
        let (spec, depth) = (weight.spec(), weight.span(span));
        let routine = (self.kernels.routine)(Method::Rotated, spec.ty);
        let depth = depth.start..depth.end.next_multiple_of(GROUP);
        // SAFETY: the panel is whole and of this type, and the span lies in it.
        unsafe { rotated::subtract_staged(routine, weight.panel(expert, panel), depth, columns) };
        let rows = PANEL.min(spec.n - panel * PANEL);
        columns.iter_mut().for_each(|column| column.0[rows..].fill(0.0));
    }

    /// The size of a packed weight.
    pub fn packed_bytes(&self, spec: WeightSpec) -> usize {
        weight::packed_bytes(spec)
    }

    /// The memory that a packed weight takes, with the unused end of its last page.
    pub fn footprint(&self, spec: WeightSpec) -> usize {
        Memory::footprint(weight::packed_bytes(spec))
    }

    /// Allocates a weight, to be filled row by row.
    pub fn packer(&self, spec: WeightSpec) -> Result<Packer, Fault> {
        // The fields are public, and kernels trust sizes that are computed from them.
        assert_eq!(WeightSpec::stacked(spec.ty, spec.experts, spec.n, spec.k), Ok(spec));
        Ok(Packer::new(spec, self.arena.zeroed(weight::packed_bytes(spec))?))
    }

    /// Packs a weight whose blocks are all at hand.
    pub fn pack(&self, spec: WeightSpec, blocks: &[u8]) -> Result<PackedWeight, Fault> {
        Ok(self.packer(spec)?.fill(blocks))
    }
}

impl Driver for Cpu {
    fn backend(&self) -> Backend {
        Backend::Cpu
    }

    fn describe(&self) -> Description {
        let (set, threads) = (self.kernels.set, self.pool.threads());
        let big: Vec<String> = self.pool.cores().big.iter().map(usize::to_string).collect();
        let facts = [
            ("kernels", set.to_string()),
            ("threads", threads.to_string()),
            ("big cores", big.join(",")),
        ];
        Description {
            device: format!(
                "{set} kernels, {threads} thread{}",
                if threads == 1 { "" } else { "s" }
            ),
            facts: facts.map(|(name, value)| (name.into(), value)).into(),
            ..Description::default()
        }
    }

    fn claims(&self, claim: Claim) -> bool {
        match claim.input {
            ElementType::F32 => true,
            ElementType::I32 => false,
            _ if claim.op == OpKind::GetRows => false,
            ElementType::I8 => claim.weight == WeightType::I8,
            _ => true,
        }
    }

    fn plan(&self, shape: &Shape, _: Residency) -> Result<Plan, Decline> {
        let form = Form::of(shape, self.kernels.has_dot);
        let tactic = match shape.op {
            OpKind::GetRows => "decode",
            _ => form.tactic(spread(shape).1),
        };
        let cost = self.costs.operation(shape, form, self.pool.threads());
        Ok(Plan {
            tactic,
            cost: Duration::from_secs_f32(cost * 1e-9),
            copy: None,
            passed_over: None,
            rounding: form.rounding(shape.weight.ty),
        })
    }

    fn explain(&self, shape: &Shape, _: &Plan) -> Facts {
        let mut facts = self.describe().facts;
        facts.insert("packed bytes".into(), self.packed_bytes(shape.weight).to_string());
        if shape.op != OpKind::GetRows {
            let (ty, form) = (shape.weight.ty, Form::of(shape, self.kernels.has_dot));
            let routine = (self.kernels.routine)(form.method(ty, spread(shape).1), ty);
            facts.insert("tile".into(), format!("{}x{}", routine.rows, routine.columns));
        }
        facts
    }

    fn prepare(&self, _: &dyn WeightSource, _: u32, _: &Host) -> Result<DeviceCopy, Fault> {
        Err(Fault::Device("the CPU runs on the master copy, and makes no other".into()))
    }

    fn run(&self, tasks: &mut [Task], host: &Host) -> Result<(), Fault> {
        self.run_tasks(tasks, None, host).map(drop)
    }

    fn self_test(&self, _thorough: bool, host: &Host) -> SelfTest {
        self.check_and_calibrate(host.workers)
    }
}

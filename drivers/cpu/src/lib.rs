//! The CPU driver, which can run everything and holds the master copy of every weight.

mod cores;
mod memory;
mod pool;
mod weight;

use std::time::Duration;

use ork_driver_api::{
    Claim, Decline, Description, DeviceCopy, Driver, Fault, Host, Op, Plan, Residency, SelfTest,
    Shape, Task, WeightSource, Workers,
};
use ork_tensor::{Backend, ElementType, OpKind, WeightSpec, WeightType};
use pool::Pool;
pub use weight::{PackedWeight, Packer};

/// The kernels for one instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum KernelSet {
    /// Plain Rust.
    Portable,
}

impl KernelSet {
    /// The sets that this machine can run, fastest first.
    pub fn available() -> Vec<Self> {
        vec![Self::Portable]
    }
}

/// The CPU and its one pool of threads.
pub struct Cpu {
    pool: Pool,
    set: KernelSet,
}

impl Cpu {
    /// A driver with the fastest kernels. `None` means one thread for each big core.
    pub fn new(threads: Option<usize>) -> Self {
        Self { pool: Pool::new(threads), set: KernelSet::Portable }
    }

    /// A driver with the given kernels, if this machine can run them.
    pub fn with_kernels(threads: Option<usize>, set: KernelSet) -> Option<Self> {
        Some(Self { pool: Pool::new(threads), set })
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

    /// The memory that a packed weight takes.
    pub fn packed_bytes(&self, spec: WeightSpec) -> usize {
        spec.bytes()
    }

    /// Allocates a weight, to be filled row by row.
    pub fn packer(&self, spec: WeightSpec) -> Result<Packer, Fault> {
        Packer::new(spec)
    }

    /// Packs a weight whose blocks are all at hand.
    pub fn pack(&self, spec: WeightSpec, blocks: &[u8]) -> Result<PackedWeight, Fault> {
        let mut packer = self.packer(spec)?;
        packer.push(blocks);
        Ok(packer.finish())
    }
}

impl Driver for Cpu {
    fn backend(&self) -> Backend {
        Backend::Cpu
    }

    fn describe(&self) -> Description {
        let device = format!("{} kernels on {} threads", self.set, self.pool.threads());
        Description { device, ..Description::default() }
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
        let cost = Duration::from_nanos((shape.m * shape.weight.n * shape.weight.k / 8) as u64);
        Ok(Plan { tactic: "gemv", cost, copy: None, passed_over: None })
    }

    fn prepare(&self, _: &dyn WeightSource, _: u32, _: &Host) -> Result<DeviceCopy, Fault> {
        Err(Fault::Device("the CPU runs on the master copy, and makes no other".into()))
    }

    fn run(&self, tasks: &mut [Task], host: &Host) -> Result<(), Fault> {
        for task in tasks {
            let spec = task.shape.weight;
            let (mut blocks, mut w) = (vec![0; spec.row_bytes()], vec![0.0; spec.k]);
            let mut wide = Vec::new();
            let mut decode = |row: usize, out: &mut [f32]| {
                task.weight.read_rows(row, &mut blocks);
                spec.ty.decode(&blocks, out);
            };
            let (x, groups, share) = match task.op {
                Op::Matmul { x } => (x, vec![(Some(0), (0..task.shape.m).collect())], 1),
                Op::MatmulId { x, routes } => (x, routes.by_expert(), routes.outputs_per_input),
                Op::GetRows { rows } => {
                    for (i, &row) in rows.iter().enumerate() {
                        decode(row.unsigned_abs() as usize, task.y.row_mut(i));
                    }
                    continue;
                }
            };
            for (expert, rows) in groups {
                for column in 0..spec.n {
                    host.checkpoint()?;
                    expert.inspect(|expert| decode(expert * spec.n + column, &mut w));
                    for &row in &rows {
                        if x.layout().element == ElementType::I8 {
                            #[allow(clippy::cast_possible_truncation, reason = "whole numbers")]
                            let terms = (x.row::<i8>(row / share).iter().zip(&w))
                                .map(|(&x, &w)| i32::from(x) * w as i32);
                            task.y.row_mut(row)[column] = expert.map_or(0, |_| terms.sum::<i32>());
                        } else {
                            let x = x.row_as_f32(row / share, &mut wide);
                            task.y.row_mut(row)[column] = expert.map_or(0.0, |_| dot(x, &w));
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn self_test(&self, _: bool, _: &Host) -> SelfTest {
        SelfTest::default()
    }
}

fn dot(x: &[f32], w: &[f32]) -> f32 {
    let mut sums = [0.0; 32];
    for (x, w) in x.chunks(32).zip(w.chunks(32)) {
        sums.iter_mut().zip(x.iter().zip(w)).for_each(|(sum, (x, w))| *sum += x * w);
    }
    sums.iter().sum()
}

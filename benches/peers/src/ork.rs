//! Ork's CPU driver, called as the daemon calls it.

use ork_cpu::{Cpu, PackedWeight};
use ork_driver_api::{Driver, Host, Input, Op, Output, Plan, Residency, Shape, Task};
use ork_tensor::{OpKind, Precision, WeightType};

use crate::race::{Problem, Rival};

pub struct Ork<'a> {
    cpu: &'a Cpu,
    problem: &'a Problem,
    x: Input<'a>,
    shape: Shape,
    pub plan: Plan,
    weight: PackedWeight,
    y: Vec<i32>,
}

impl<'a> Ork<'a> {
    pub fn new(cpu: &'a Cpu, problem: &'a Problem, precision: Precision) -> Self {
        let Problem { m, spec, .. } = *problem;
        let x = match spec.ty {
            WeightType::I8 => Input::dense(&problem.integers, spec.k),
            _ => Input::dense(&problem.floats, spec.k),
        };
        let shape = Shape::new(OpKind::Matmul, spec, m, x.layout().element, precision);
        let plan = cpu.plan(&shape, Residency::Resident).expect("the CPU declines nothing");
        let weight = cpu.pack(spec, &problem.blocks).expect("there is memory for the weight");
        Self { cpu, problem, x, shape, plan, weight, y: vec![0; m * spec.n + 16] }
    }

    /// Where Y lies in its vector: on a cache line, as in a client's shared memory.
    fn y_range(&self) -> std::ops::Range<usize> {
        let start = self.y.as_ptr().align_offset(64);
        start..start + self.problem.m * self.problem.spec.n
    }

    fn task(&mut self) -> Task<'_> {
        let (range, n) = (self.y_range(), self.problem.spec.n);
        let y = match self.problem.spec.ty {
            WeightType::I8 => Output::dense(&mut self.y[range], n),
            _ => Output::dense::<f32>(bytemuck::cast_slice_mut(&mut self.y[range]), n),
        };
        let Self { shape, plan, x, .. } = *self;
        let op = Op::Matmul { x };
        Task::new((shape, plan), op, &self.weight, None, y)
    }
}

impl Rival for Ork<'_> {
    fn run(&mut self) {
        let cpu = self.cpu;
        cpu.run(&mut [self.task()], &Host::uninterrupted(cpu.workers())).expect("the CPU runs");
    }

    fn check(&self) {
        let (problem, y) = (self.problem, &self.y[self.y_range()]);
        let tolerance = self.shape.precision.tolerance();
        match problem.spec.ty {
            WeightType::I8 => problem.check(&problem.integers, y, 0.0),
            _ => problem.check::<_, f32>(&problem.floats, bytemuck::cast_slice(y), tolerance),
        }
    }
}

/// Products that run one after another, as a model's do.
impl Rival for Vec<Ork<'_>> {
    fn run(&mut self) {
        self.iter_mut().for_each(Rival::run);
    }

    fn check(&self) {
        self.iter().for_each(Rival::check);
    }
}

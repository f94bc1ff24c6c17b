//! The driver on a simulated board.

use std::sync::Arc;

use ork_conformance::Harness;
use ork_driver_api::{
    DeviceCopy, Driver, Fault, Host, Input, Op, Output, PlainWeight, Plan, Residency, SelfTest,
    Shape, StepOutcome, Task, Workers,
};
use ork_npu::{Npu, NpuConfig};
use ork_npu_sim::{Board, Profile};
use ork_tensor::{ElementType, OpKind, Precision, WeightSpec, WeightType, reference, synthetic};

pub const KERNELS: [Profile; 2] = [Profile::Rk3588, Profile::Rk3588Rocket];

/// Runs jobs backwards on the calling thread, but has work cut as for four.
pub struct FourWorkers;

impl Workers for FourWorkers {
    fn threads(&self) -> usize {
        4
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        (0..jobs).rev().for_each(job);
    }
}

pub fn host() -> Host<'static> {
    Host::uninterrupted(&FourWorkers)
}

/// An NPU that has passed its self-test. Dropping it checks that the board saw no violation.
pub struct Rig {
    pub board: Arc<Board>,
    pub npu: Npu,
    pub report: SelfTest,
}

impl Rig {
    pub fn new(profile: Profile) -> Self {
        Self::on(Board::new(profile), &NpuConfig::default())
    }

    pub fn on(board: Arc<Board>, config: &NpuConfig) -> Self {
        let npu = Npu::open(board.clone(), config, None).unwrap();
        let report = npu.self_test(false, &host());
        assert_eq!(report.failure, None, "{report:#?}");
        Self { board, npu, report }
    }

    pub fn on_one_core(profile: Profile) -> Self {
        Self::on(
            Board::new(profile),
            &NpuConfig { cores: 1.try_into().ok(), ..NpuConfig::default() },
        )
    }

    pub fn harness(&self) -> Harness<'_> {
        Harness::new(&self.npu, &FourWorkers)
    }

    pub fn fact(&self, name: &str) -> String {
        self.npu.describe().facts[name].clone()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.board.assert_clean();
        }
    }
}

/// The outcome of one step of a self-test, and its reason.
pub fn step<'a>(report: &'a SelfTest, name: &str) -> (StepOutcome, &'a str) {
    let step = report.steps.iter().find(|step| step.name == name).expect(name);
    (step.outcome, &step.detail)
}

pub fn failed_steps(report: &SelfTest) -> Vec<&str> {
    report
        .steps
        .iter()
        .filter(|step| step.outcome == StepOutcome::Failed)
        .map(|step| &*step.name)
        .collect()
}

/// A weight, with its copy on the NPU if it is resident.
pub struct Loaded<'a> {
    npu: &'a Npu,
    pub weight: PlainWeight,
    precision: Precision,
    pub copy: Option<DeviceCopy>,
}

impl<'a> Loaded<'a> {
    /// A random resident weight: i8 for i8 inputs, f16 at precision `high`, or another at `auto`.
    pub fn random(npu: &'a Npu, ty: WeightType, k: usize, n: usize) -> Result<Self, Fault> {
        let spec = WeightSpec::new(ty, n, k).unwrap();
        let precision = if ty == WeightType::F16 { Precision::High } else { Precision::Auto };
        Self::new(npu, PlainWeight { spec, bytes: synthetic::weight(spec, 7) }, precision)
    }

    pub fn new(npu: &'a Npu, weight: PlainWeight, precision: Precision) -> Result<Self, Fault> {
        let mut loaded = Self { npu, weight, precision, copy: None };
        let layout = npu.plan(&loaded.shape(1), Residency::Resident).unwrap().copy.unwrap().layout;
        loaded.copy = Some(npu.prepare(&loaded.weight, layout, &host())?);
        Ok(loaded)
    }

    pub fn shape(&self, m: usize) -> Shape {
        let spec = self.weight.spec;
        let input = if spec.ty == WeightType::I8 { ElementType::I8 } else { ElementType::F32 };
        Shape::new(OpKind::Matmul, spec, m, input, self.precision)
    }

    pub fn plan(&self, m: usize) -> Plan {
        self.npu.plan(&self.shape(m), Residency::Resident).unwrap()
    }

    pub fn run(&self, x: Input, y: Output, host: &Host) -> Result<(), Fault> {
        self.npu.run(&mut [self.task(x, y)], host)
    }

    pub fn task<'t>(&'t self, x: Input<'t>, y: Output<'t>) -> Task<'t> {
        let m = x.layout().rows;
        let shape = Shape { input: x.layout().element, ..self.shape(m) };
        let (plan, op, weight, copy) =
            (self.plan(m), Op::Matmul { x }, &self.weight, self.copy.as_ref());
        Task::new((shape, plan), op, weight, copy, y)
    }

    /// Multiplies `m` random rows. If that succeeds they must be right, though only the first and
    /// last 16 of a large product are compared.
    #[track_caller]
    pub fn check(&self, m: usize) -> Result<(), Fault> {
        self.check_on(m, &host())
    }

    #[track_caller]
    pub fn check_on(&self, m: usize, host: &Host) -> Result<(), Fault> {
        let PlainWeight { spec: spec @ WeightSpec { ty, k, n, .. }, ref bytes } = self.weight;
        let spans =
            if m * k * n < 1 << 24 || m < 32 { vec![0..m; 1] } else { vec![0..16, m - 16..m] };
        if ty == WeightType::I8 {
            let (x, mut y) = (synthetic::integers(m * k, m as u64), vec![-1; m * n]);
            self.run(Input::dense(&x, k), Output::dense::<i32>(&mut y, n), host)?;
            for rows in spans {
                let expected = reference::matmul(&x[rows.start * k..rows.end * k], spec, bytes);
                let error = reference::relative_error(&y[rows.start * n..rows.end * n], &expected);
                assert_eq!(error, 0.0, "{m} rows of {spec}");
            }
        } else {
            let (x, mut y) = (synthetic::floats(m * k, m as u64), vec![f32::NAN; m * n]);
            self.run(Input::dense(&x, k), Output::dense(&mut y, n), host)?;
            for rows in spans {
                let expected = reference::matmul(&x[rows.start * k..rows.end * k], spec, bytes);
                let error = reference::relative_error(&y[rows.start * n..rows.end * n], &expected);
                assert!(error < self.precision.tolerance(), "{error} for {m} rows of {spec}");
            }
        }
        Ok(())
    }
}

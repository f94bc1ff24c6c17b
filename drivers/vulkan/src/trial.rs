//! Products on made-up operands, checked and timed: the probe's and the self-test's unit of work.

use std::time::Instant;

use ork_driver_api::{
    DeviceCopy, Fault, Host, Input, Op, Output, PlainWeight, Shape, Task, WeightSource,
};
use ork_tensor::{Element, OpKind, Precision, WeightSpec, WeightType, reference, synthetic};

use crate::engine::Engine;
use crate::plan::Work;

/// Weights and activations repeat after this many rows, so that a large product is cheap to make
/// and to check. It is prime, so that no tile lines up with it.
const PERIOD: usize = 13;

/// The best of a few runs, in seconds.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// The whole call.
    pub wall: f64,
    /// The kernels alone, if the device has a clock.
    pub device: Option<f64>,
}

struct Repeating {
    spec: WeightSpec,
    rows: PlainWeight,
}

impl WeightSource for Repeating {
    fn spec(&self) -> WeightSpec {
        self.spec
    }

    fn read_rows(&self, first: usize, out: &mut [u8]) {
        for (row, out) in (first..).zip(out.chunks_mut(self.spec.row_bytes())) {
            self.rows.read_rows(row % PERIOD, out);
        }
    }
}

/// A weight on the device.
pub struct Trial<'a> {
    engine: &'a Engine,
    host: &'a Host<'a>,
    weight: Repeating,
    copy: DeviceCopy,
}

impl<'a> Trial<'a> {
    pub fn new(
        engine: &'a Engine,
        host: &'a Host,
        ty: WeightType,
        n: usize,
        k: usize,
    ) -> Result<Self, Fault> {
        let [spec, period] =
            [n, PERIOD].map(|n| WeightSpec::new(ty, n, k).expect("trials have valid shapes"));
        let weight = Repeating {
            spec,
            rows: PlainWeight { spec: period, bytes: synthetic::weight(period, 1) },
        };
        Ok(Self { engine, host, copy: Box::new(engine.upload(&weight, host)?), weight })
    }

    /// Multiplies `m` rows `runs` times. A wrong answer is a fault.
    pub fn run(&self, m: usize, runs: usize) -> Result<Timing, Fault> {
        let count = PERIOD * self.weight.spec.k;
        match self.weight.spec.ty {
            WeightType::I8 => self.run_on(&synthetic::integers(count, 2), m, runs, 0.0),
            _ => self.run_on(&synthetic::floats(count, 2), m, runs, Precision::High.tolerance()),
        }
    }

    fn run_on<X>(
        &self,
        period: &[X],
        m: usize,
        runs: usize,
        tolerance: f64,
    ) -> Result<Timing, Fault>
    where
        X: Element<Product: Into<f64>> + Into<f64>,
    {
        let Repeating { spec, rows } = &self.weight;
        let x = period.repeat(m.div_ceil(PERIOD));
        let mut y: Vec<X::Product> = bytemuck::zeroed_vec(m * spec.n);
        let shape = Shape {
            op: OpKind::Matmul,
            weight: *spec,
            m,
            input: X::TYPE,
            precision: Precision::High,
        };
        let work =
            Work::of(self.engine, &shape).map_err(|decline| Fault::Memory(decline.detail))?;
        let mut task = [Task::new(
            (shape, work.plan(self.engine)),
            Op::Matmul { x: Input::dense(&x[..m * spec.k], spec.k) },
            &self.weight,
            Some(&self.copy),
            Output::dense(&mut y, spec.n),
        )];
        let mut best = Timing { wall: f64::INFINITY, device: None };
        for _ in 0..runs {
            let start = Instant::now();
            self.engine.run(&mut task, Default::default(), self.host)?;
            best.wall = best.wall.min(start.elapsed().as_secs_f64());
            let device = task[0].device_time.map(|time| time.as_secs_f64());
            best.device = device.into_iter().chain(best.device).reduce(f64::min);
        }

        let tactic = task[0].plan.tactic;
        let small = reference::matmul(period, rows.spec, &rows.bytes);
        let expected: Vec<f64> = (0..m)
            .flat_map(|row| small[row % PERIOD * PERIOD..][..PERIOD].iter().cycle().take(spec.n))
            .copied()
            .collect();
        match reference::relative_error(&y, &expected) {
            error if error <= tolerance => Ok(best),
            error => Err(Fault::Device(format!(
                "{tactic} on {m} rows and {spec} is wrong by {error:.1e}"
            ))),
        }
    }
}

//! Legal requests of extreme shapes, sent to a daemon that has 400 MiB of address space to spare.
//!
//! Each is answered or refused, and another session carries on. `ORK_EXTREMES` sets how many.

use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ork_client::{
    Backend, Client, ElementType, ErrorKind, Op, Precision, WeightSpec, WeightType, f16,
};
use ork_protocol::{MAX_BATCH_IDS, MAX_BATCH_OPS};
use ork_tensor::{MAX_I8_K, MAX_K, MAX_ROWS, OpKind};

use crate::process::{Home, Process};
use crate::support::{on, small};

const SPARE: usize = 400 << 20;

/// Every weight and every element of X is 1, so every result is known.
#[derive(Debug)]
struct Case {
    kind: OpKind,
    spec: WeightSpec,
    input: ElementType,
    precision: Precision,
    tokens: usize,
    experts_used: usize,
    ops: usize,
}

/// How much work a backend gets through in a moment here.
#[derive(Clone, Copy)]
pub struct Pace {
    /// Multiply-adds, with N and K padded as devices pad them.
    pub work: usize,
    /// Products of one expert in one operation.
    pub products: usize,
}

impl Case {
    /// One or two dimensions are near a limit, and the others are tiny.
    fn draw(rng: &mut Rng) -> Option<Self> {
        let kind = [OpKind::Matmul, OpKind::MatmulId, OpKind::GetRows][rng.usize(..3)];
        let ty =
            [WeightType::I8, WeightType::F16, WeightType::F32, WeightType::Q8_0][rng.usize(..4)];
        let limits = [MAX_ROWS, MAX_ROWS, MAX_K, MAX_ROWS, MAX_BATCH_IDS, MAX_BATCH_OPS];
        let mut sizes = limits.map(|_| [1, 1, 1, 2, 33][rng.usize(..5)]);
        for _ in 0..rng.usize(1..=2) {
            let which = rng.usize(..sizes.len());
            sizes[which] = ((limits[which] >> rng.usize(..10)) - rng.usize(..2)).max(1);
        }
        let [experts, n, k, tokens, used, ops] = sizes;
        let (experts, experts_used) =
            if kind == OpKind::MatmulId { (experts, used) } else { (1, 1) };
        let spec =
            WeightSpec::stacked(ty, experts, n, k.next_multiple_of(ty.block_weights())).ok()?;
        let is_integer = ty == WeightType::I8 && spec.k <= MAX_I8_K && kind != OpKind::GetRows;
        let input = if is_integer { ElementType::I8 } else { ElementType::F32 };
        let precision = if rng.bool() { Precision::Auto } else { Precision::High };
        let case = Self { kind, spec, input, precision, tokens, experts_used, ops };
        let ids = if kind == OpKind::Matmul { 0 } else { case.rows() * ops };
        (case.rows() <= MAX_ROWS && ids <= MAX_BATCH_IDS).then_some(case)
    }

    fn rows(&self) -> usize {
        self.tokens * self.experts_used
    }

    fn columns(&self) -> usize {
        if self.kind == OpKind::GetRows { self.spec.k } else { self.spec.n }
    }

    /// Whether it is quick to compute, or so large that it is sure to be refused.
    fn is_quick(&self, pace: Pace) -> bool {
        let WeightSpec { experts, n, k, .. } = self.spec;
        let matrix = n.next_multiple_of(32) * k.next_multiple_of(32);
        let per_row = if self.kind == OpKind::GetRows { 64 * k.max(32) } else { matrix };
        let work =
            per_row.saturating_mul(self.rows() * self.ops).saturating_add(8 * experts * matrix);
        let is_light = work <= pace.work && experts.min(self.rows()) * self.ops <= pace.products;
        is_light || self.spec.bytes() > SPARE || self.rows() * self.columns() > SPARE / 4 / self.ops
    }

    fn run(&self, client: &Client, backend: Backend) -> ork_client::Result<()> {
        let Self { kind, spec, input, precision, tokens, experts_used, ops } = *self;
        let (rows, columns) = (self.rows(), self.columns());
        let mut upload = client.reserve(spec)?;
        let mut y = client.region((4 * rows * columns).saturating_mul(ops).min(1 << 40))?;
        let x_rows = if kind == OpKind::GetRows { 1 } else { tokens };
        let mut x = client.region(x_rows * spec.k * input.bytes())?;
        let mut ids = client.region(if kind == OpKind::Matmul { 4 } else { 4 * rows })?;

        let one = f16::ONE.to_le_bytes();
        let block = match spec.ty {
            WeightType::I8 => vec![1],
            WeightType::F16 => one.to_vec(),
            WeightType::F32 => 1f32.to_le_bytes().to_vec(),
            _ => [&one[..], &[1; 32]].concat(),
        };
        let rows_at_once = ((1 << 20) / spec.row_bytes()).clamp(1, spec.rows());
        let chunk = block.repeat(rows_at_once * spec.row_bytes() / block.len());
        for sent in (0..spec.bytes()).step_by(chunk.len()) {
            upload.write(&chunk[..chunk.len().min(spec.bytes() - sent)])?;
        }
        let weight = upload.finish()?;
        match input {
            ElementType::I8 => x.as_mut_slice().fill(1i8),
            _ => x.as_mut_slice().fill(1f32),
        }
        let choices = i32::try_from(if kind == OpKind::GetRows { spec.n } else { spec.experts });
        let choices = (0..choices.unwrap()).rev().cycle();
        ids.as_mut_slice().iter_mut().zip(choices).for_each(|(id, choice)| *id = choice);

        let batch = Vec::from_iter((0..ops).map(|index| {
            let (x, ids) =
                (x.operand(input, 0, x_rows, spec.k), ids.matrix::<i32>(0, tokens, experts_used));
            let y = y.operand(input.product(), 4 * rows * columns * index, rows, columns);
            let op = match kind {
                OpKind::Matmul => Op::matmul(&weight, x, y),
                OpKind::MatmulId => Op::matmul_id(&weight, x, ids, y),
                _ => Op::get_rows(&weight, ids, y),
            };
            op.with(on(backend).precision(precision))
        }));
        assert!(client.run(&batch)?.iter().all(|report| report.backend == backend));

        let (count, expected) =
            (y.size() / 4, if kind == OpKind::GetRows { 1.0 } else { spec.k as f64 });
        for at in (0..count).step_by(count.div_ceil(1009)).chain([count - 1]) {
            let value: f64 = match input {
                ElementType::I8 => y.as_mut_slice::<i32>()[at].into(),
                _ => y.as_mut_slice::<f32>()[at].into(),
            };
            let tolerance = if input == ElementType::I8 { 0.0 } else { precision.tolerance() };
            assert!((value / expected - 1.0).abs() <= tolerance, "{value} at {at} for {self:?}");
        }
        Ok(())
    }
}

pub fn are_answered_or_refused(home: &Home, daemon: &Process, backend: Backend, pace: Pace) {
    let (client, bystander) = (home.connect_when_settled(), small(&home.connect(), 1));
    bystander.check(1, on(backend));
    daemon.cap_address_space(SPARE);

    let count = std::env::var("ORK_EXTREMES").map_or(60, |count| count.parse().unwrap());
    let (mut rng, mut answered, mut refused) = (Rng::with_seed(1), 0, 0);
    while answered + refused < count {
        let Some(case) = Case::draw(&mut rng).filter(|case| case.is_quick(pace)) else { continue };
        let start = Instant::now();
        let result = thread::scope(|scope| {
            let running = scope.spawn(|| case.run(&client, backend));
            while !running.is_finished() {
                bystander.check(2, on(Backend::Cpu));
                thread::sleep(Duration::from_millis(10));
            }
            running.join().unwrap()
        });
        println!("{backend}: {case:?}: {result:?} in {:?}", start.elapsed());
        match result.map_err(|error| error.kind()) {
            Ok(()) => answered += 1,
            Err(ErrorKind::Limit | ErrorKind::Declined) => refused += 1,
            Err(_) => panic!("{}", home.log()),
        }
        bystander.check(2, Default::default());
    }
    assert!(answered >= count / 4 && refused >= count / 10, "{answered} and {refused}");
    assert!(client.status().unwrap().backends.iter().all(|backend| backend.faults == 0));
}

#[test]
fn on_the_cpu() {
    let home = Home::new("vulkan.enabled = false");
    let pace = Pace { work: 1 << 33, products: 1 << 22 };
    are_answered_or_refused(&home, &home.start(), Backend::Cpu, pace);
}

#[test]
fn on_both_simulated_npus() {
    for profile in ["rk3588", "rk3588-rocket"] {
        let home = Home::new("vulkan.enabled = false");
        let mut command = home.command();
        command.args(["--simulate", profile]);
        let pace = Pace { work: 1 << 30, products: 1 << 14 };
        are_answered_or_refused(&home, &home.start_with(command), Backend::Npu, pace);
    }
}

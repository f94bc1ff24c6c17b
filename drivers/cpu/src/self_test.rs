//! The self-test, which checks each type's kernels against the reference and times them.

use std::hint::black_box;
use std::time::Instant;

use ork_driver_api::{
    Fault, Host, Inline, Input, Output, Pacer, SelfTest, SelfTestStep, Shape, StepOutcome,
    WeightSource, Workers,
};
use ork_tensor::{ElementType, OpKind, Precision, WeightSpec, WeightType, reference, synthetic};

use crate::activations::Conversion;
use crate::cost::equivalent_rows;
use crate::kernels::Method;
use crate::memory::Memory;
use crate::product::{Multiplication, Rows};
use crate::tactic::{Form, ROTATED_ROWS};
use crate::weight::packed_bytes;
use crate::{Cpu, PackedWeight, Packer};

/// The products are small enough for the L2 cache, and for a board to run all in a blink.
const N: usize = 64;
const K: usize = 512;
/// Enough rows for weights to be staged, and whole tiles for most kernels.
const MANY_ROWS: usize = 36;
/// Enough for them to be rotated, and whole tiles.
const PROMPT_ROWS: usize = ROTATED_ROWS.next_multiple_of(30);
/// The memory whose reading is timed: more than a board's caches hold.
const STREAM_BYTES: usize = 6 << 20;

/// The shortest of three runs, in nanoseconds.
fn best_time(work: impl Fn()) -> f32 {
    let time = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f32() * 1e9
    };
    (0..3).map(time).fold(f32::MAX, f32::min).max(1.0)
}

impl Cpu {
    pub(crate) fn check_and_calibrate(&self, workers: &dyn Workers) -> SelfTest {
        let mut report = SelfTest::default();
        let (floats, integers) =
            (synthetic::floats(PROMPT_ROWS * K, 1), synthetic::integers(PROMPT_ROWS * K, 1));
        let wrong = WeightType::ALL.iter().try_for_each(|&ty| self.check(ty, &floats, &integers));
        report.failure = wrong.err().map(|fault| fault.to_string());
        report.steps.push(SelfTestStep {
            name: format!("{} kernels of every type", self.kernels.set),
            outcome: if report.failure.is_some() {
                StepOutcome::Failed
            } else {
                StepOutcome::Passed
            },
            detail: report.failure.clone().unwrap_or_default(),
        });
        // Without the memory to spare, the guesses stand.
        if let Ok(memory) = Memory::zeroed(STREAM_BYTES) {
            self.time_reading(memory, workers);
            let gigabytes = 1.0 / self.costs.read_together.get();
            report.facts.insert("read GB/s, partly from cache".into(), format!("{gigabytes:.1}"));
        }
        let prompt = if self.kernels.has_dot { Method::Rotated } else { Method::Staged };
        let operations = 2.0 / self.costs.rate(WeightType::Q8_0, prompt).get();
        report.facts.insert("q8_0 GOP/s per thread".into(), format!("{operations:.1}"));
        report
    }

    /// Runs each method that a type has once.
    fn check(&self, ty: WeightType, floats: &[f32], integers: &[i8]) -> Result<(), Fault> {
        let spec = WeightSpec::new(ty, N, K).expect("K is whole blocks of every type");
        let blocks = synthetic::weight(spec, 1);
        let weight = Packer::new(spec, Memory::zeroed(packed_bytes(spec))?).fill(&blocks);
        let expected = reference::matmul(&floats[..K], spec, &blocks);
        let mut seen = Vec::new();
        for (m, precision) in [
            (PROMPT_ROWS, Precision::Auto),
            (MANY_ROWS, Precision::Auto),
            (MANY_ROWS, Precision::High),
            (4, Precision::Auto),
            (1, Precision::Auto),
            (1, Precision::High),
        ] {
            let shape = Shape::new(OpKind::Matmul, spec, m, ElementType::F32, precision);
            let form = Form::of(&shape, self.kernels.has_dot);
            if !seen.contains(&form.method(ty, m)) {
                seen.push(form.method(ty, m));
                let mut y = vec![0.0f32; m * N];
                self.time(
                    &weight,
                    form,
                    Input::dense(&floats[..m * K], K),
                    Output::dense(&mut y, N),
                )?;
                judge(
                    ty,
                    reference::relative_error(&y[..N], &expected),
                    shape.precision.tolerance(),
                )?;
            }
        }
        if ty == WeightType::I8 {
            let mut y = vec![0i32; PROMPT_ROWS * N];
            self.time(
                &weight,
                Form::Integers,
                Input::dense(integers, K),
                Output::dense(&mut y, N),
            )?;
            let expected = reference::matmul(&integers[..K], spec, &blocks);
            judge(ty, reference::relative_error(&y[..N], &expected), 0.0)?;
        }
        Ok(())
    }

    /// Computes a product, and records its rate.
    fn time(&self, weight: &PackedWeight, form: Form, x: Input, y: Output) -> Result<(), Fault> {
        let (ty, m) = (weight.spec().ty, x.layout().rows);
        self.scratch.with(m * form.stride(K), |scratch| {
            let conversion = Conversion { x, source: None, form, kernels: &self.kernels };
            let x =
                conversion.run(0..m, &mut Pacer::new(&Host::uninterrupted(&Inline)), scratch)?;
            let product = Multiplication::new(&x, (weight, 0), &y, Rows::All(0..m), &self.kernels);
            // SAFETY: this function owns the output.
            let time = best_time(|| unsafe { product.run(0) });
            self.costs
                .rate(ty, form.method(ty, m))
                .set(time / (equivalent_rows(form, m) * N * K) as f32);
            Ok(())
        })?
    }

    fn time_reading(&self, mut memory: Memory, workers: &dyn Workers) {
        memory.fill(1);
        let parts: Vec<&[u8]> = memory.chunks(STREAM_BYTES / 24).collect();
        let read = |part: usize| {
            black_box(parts[part].iter().step_by(64).fold(0, |all, byte| all ^ byte));
        };
        for (rate, workers) in
            [(&self.costs.read, &Inline as _), (&self.costs.read_together, workers)]
        {
            rate.set(best_time(|| Workers::run(workers, parts.len(), &read)) / STREAM_BYTES as f32);
        }
    }
}

fn judge(ty: WeightType, error: f64, tolerance: f64) -> Result<(), Fault> {
    match error <= tolerance {
        true => Ok(()),
        false => Err(Fault::Device(format!("a product with {ty} weights is off by {error:.1e}"))),
    }
}

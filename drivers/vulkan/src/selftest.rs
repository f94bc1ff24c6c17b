//! Checks the device against known answers, and measures its rates.

use ork_driver_api::{Fault, Host, SelfTest, SelfTestStep, StepOutcome};
use ork_tensor::WeightType;

use crate::cost::Rates;
use crate::engine::Engine;
use crate::trial::{Timing, Trial};

/// One type of each of the commonest ways of decoding. A thorough test takes every type.
pub const USUAL_TYPES: &[WeightType] =
    &[WeightType::I8, WeightType::F16, WeightType::Q4_K, WeightType::PTQ1_0];
/// A measurement grows until it takes this long, or until its weight has `LARGEST` rows and columns.
const LONG_ENOUGH: f64 = 1e-3;
const LARGEST: usize = 4096;
const RUNS: usize = 3;

pub fn run(engine: &Engine, thorough: bool, host: &Host) -> SelfTest {
    let mut report = SelfTest::default();
    let mut step = |name: String, check: &dyn Fn() -> Result<(), Fault>| {
        let (outcome, detail) = match (&report.failure, report.failure.is_none().then(check)) {
            (_, Some(Ok(()))) => (StepOutcome::Passed, String::new()),
            (_, Some(Err(fault))) => {
                (StepOutcome::Failed, report.failure.insert(fault.to_string()).clone())
            }
            (_, None) => (StepOutcome::Skipped, "an earlier step failed".into()),
        };
        report.steps.push(SelfTestStep { name, outcome, detail });
    };
    for &ty in if thorough { WeightType::ALL } else { USUAL_TYPES } {
        step(format!("{ty} products"), &|| check_products(engine, ty, host));
    }
    step("calibration".into(), &|| calibrate(engine, host));
    report.facts = engine.rates.lock().facts();
    report
}

/// One row and many, which use different shaders.
pub fn check_products(engine: &Engine, ty: WeightType, host: &Host) -> Result<(), Fault> {
    // The shaders may have been compiled before the compiler hung.
    engine.check_compiler()?;
    let trial = Trial::new(engine, host, ty, 33, 256)?;
    trial.run(1, 1).and_then(|_| trial.run(33, 1)).map(drop)
}

fn calibrate(engine: &Engine, host: &Host) -> Result<(), Fault> {
    let call = Trial::new(engine, host, WeightType::F16, 32, 32)?.run(1, 3 * RUNS)?.wall;
    let kernels = |timing: Timing| timing.device.unwrap_or(timing.wall - call).max(1e-7);
    // The seconds for each weight and row.
    let measure = |ty: WeightType, m: usize| {
        let mut side = 256;
        loop {
            let seconds = kernels(Trial::new(engine, host, ty, side, side)?.run(m, RUNS)?);
            let next = WeightType::F32.row_bytes(2 * side) * crate::weights::PANEL_ROWS;
            if seconds >= LONG_ENOUGH || side >= LARGEST || next >= engine.caps().max_buffer {
                return Ok::<_, Fault>(seconds / (m * side * side) as f64);
            }
            side *= 2;
        }
    };
    // Each rate is in use at once, or slow defaults would cut the next measurement into slivers.
    let rates = &engine.rates;
    let many = if engine.caps().is_discrete() { 512 } else { 64 };
    let (hopeful, before) = (1e-15, *rates.lock());
    *rates.lock() = Rates {
        weight_byte: hopeful,
        decode: hopeful,
        gemv: [hopeful; 2],
        gemm: [hopeful; 2],
        ..before
    };
    let measured = (|| {
        let (operand_byte, import_from) = transfers(engine, host, call)?;
        Ok(Rates {
            call,
            operand_byte,
            import_from,
            weight_byte: measure(WeightType::F16, 1)? / 2.0,
            decode: measure(WeightType::Q4_K, 1)?,
            gemv: [measure(WeightType::F16, 4)?, measure(WeightType::I8, 4)?],
            gemm: [measure(WeightType::Q4_K, many)?, measure(WeightType::I8, many)?],
        })
    })();
    *rates.lock() = *measured.as_ref().unwrap_or(&before);
    measured.map(drop)
}

/// The seconds for a byte of operands, and the size from which importing them is faster.
fn transfers(engine: &Engine, host: &Host, call: f64) -> Result<(f64, usize), Fault> {
    // The shortest rows and a wide result, so that nearly all of the time is the transfer's.
    let (m, n, k) = if engine.caps().is_discrete() { (512, 4096, 32) } else { (64, 2048, 32) };
    let bytes = 4 * m * (n + k);
    let trial = Trial::new(engine, host, WeightType::F16, n, k)?;
    let measure = |import_from: usize| {
        engine.rates.lock().import_from = import_from;
        let Timing { wall, device } = trial.run(m, RUNS)?;
        Ok::<_, Fault>((
            (wall - call - device.unwrap_or(0.0)).max(1e-6) / bytes as f64,
            import_from,
        ))
    };
    if !engine.may_import() {
        let configured = engine.rates.lock().import_from;
        return measure(configured);
    }
    let (imported, staged) = (measure(4 * m * n)?, measure(usize::MAX)?);
    Ok(if imported.0 < staged.0 { imported } else { staged })
}

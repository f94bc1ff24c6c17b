//! The timed steps: calibrating the cost model, and the benchmark in a board's report.

use ork_driver_api::{Facts, Shape};
use ork_tensor::{ElementType, OpKind, Precision, WeightSpec, WeightType};

use super::probe::Prober;
use crate::plan::{FormatModes, Model, Modes};
use crate::run::Stop;

fn shape(ty: WeightType, [m, k, n]: [usize; 3], precision: Precision) -> Shape {
    let input = if ty == WeightType::I8 { ElementType::I8 } else { ElementType::F32 };
    let weight = WeightSpec::new(ty, n, k).expect("the timed shapes are valid");
    Shape::new(OpKind::Matmul, weight, m, input, precision)
}

/// Times three lone tasks, which differ in their weights and then in their rows, and then the host.
pub fn calibrate(prober: Prober) -> Result<(), Stop> {
    const BYTES: f64 = 1024.0 * 1024.0;
    let calibration = &prober.engine.calibration;
    let published = calibration.published();
    let int8 = FormatModes { cores: 1, ..prober.modes.int8 };
    let one_core = Prober { modes: Modes { int8, ..prober.modes }, ..prober };
    let time = |size| {
        one_core.time(shape(WeightType::I8, size, Precision::High), true).map(|(timing, _)| timing)
    };
    let (empty, wide, tall) =
        (time([4, 32, 32])?, time([4, 1024, 1024])?, time([128, 1024, 1024])?);
    // A step that met another program's job must not make the model absurd.
    let near = |measured: f64, published: f64| measured.clamp(published / 8.0, published * 8.0);
    let product_byte = near((tall.device - wide.device) / (124.0 * BYTES), published.product_byte);
    let weight_byte =
        near((wide.device - empty.device) / BYTES - 4.0 * product_byte, published.weight_byte);
    let mut model = Model {
        submit: near(empty.round_trip, published.submit),
        weight_byte,
        product_byte,
        ..published
    };

    if !prober.engine.kernel.is_simulated() {
        let per_call = shape(WeightType::Q8_0, [128, 1024, 1024], Precision::Auto);
        let (timing, _) = prober.time(per_call, false)?;
        let [_, host, conversion] =
            timing.comparisons().map(|(measured, modelled)| near(measured / modelled, 1.0));
        model = model.slowed([1.0, host, conversion]);
    }
    calibration.set(model);
    Ok(())
}

pub fn model_facts(model: &Model) -> Facts {
    [
        ("model_submit_us", model.submit * 1e6),
        ("model_weight_gb_per_s", 1e-9 / model.weight_byte),
        ("model_int8_gop_per_s_per_core", 2e-9 / model.product_byte),
        ("model_host_gb_per_s", 1e-9 / model.host_byte),
    ]
    .map(|(name, value)| (name.into(), format!("{value:.1}")))
    .into()
}

/// Times the shapes that published figures exist for, and the same on floats.
pub fn benchmark(prober: Prober, facts: &mut Facts) -> Result<(), Stop> {
    let cases = [
        (WeightType::I8, [1, 2048, 2048], Precision::High),
        (WeightType::I8, [32, 2048, 128], Precision::High),
        (WeightType::I8, [512, 2048, 2048], Precision::High),
        (WeightType::I8, [128, 6144, 2048], Precision::High),
        (WeightType::Q8_0, [512, 2048, 2048], Precision::Auto),
        (WeightType::F16, [128, 2048, 2048], Precision::High),
    ];
    for (ty, size @ [m, k, n], precision) in cases {
        let (timing, whole) = prober.time(shape(ty, size, precision), true)?;
        let mut report = |what: &str, seconds: f64| {
            facts.insert(format!("{what} {ty} {m}x{k}x{n}"), format!("{:.0}", seconds * 1e6));
        };
        if prober.engine.kernel.is_simulated() {
            report("modelled_device_us", timing.device);
        } else {
            report("device_us", timing.device);
            report("call_us", whole.as_secs_f64());
        }
    }
    Ok(())
}

//! A shape's tactic and cost.

use std::time::Duration;

use ork_driver_api::{CopyNeed, Decline, Facts, Plan, Rounding, Shape};
use ork_tensor::OpKind;

use crate::engine::Engine;
use crate::gpu::Caps;
use crate::kernel::Kernel;
use crate::stage::Form;
use crate::tactics;
use crate::weights::{Format, Panels};

/// A shape as the device sees it, if its rows spread evenly over the experts.
pub struct Work {
    panels: Panels,
    kernel: Kernel,
    experts: usize,
    /// Rows for each of those experts.
    m: usize,
    /// Bytes of X and Y.
    operand_bytes: usize,
    passed_over: Option<&'static str>,
    rounding: Rounding,
}

impl Work {
    pub fn of(engine: &Engine, shape: &Shape) -> Result<Self, Decline> {
        let (caps, spec, panels) = (engine.caps(), shape.weight, engine.panels(shape.weight)?);
        let format = panels.format.against(shape.input);
        let experts = spec.experts.min(shape.m);
        let m = shape.m.div_ceil(experts);
        let (kernel, row_bytes, passed_over) = match shape.op {
            OpKind::GetRows => (tactics::rows(caps, panels.format), 4 * spec.k, None),
            _ => (
                tactics::product(caps, format, [m, spec.n], experts),
                shape.input.bytes() * spec.k + 4 * spec.n,
                tactics::passed_over(caps, format, m),
            ),
        };
        let (operand_bytes, rounding) = (shape.m * row_bytes, rounding(caps, format, shape));
        Ok(Self { panels, kernel, experts, m, operand_bytes, passed_over, rounding })
    }

    /// The seconds of the kernels, and those of everything around them.
    pub fn seconds(&self, engine: &Engine) -> (f64, f64) {
        let rates = engine.rates.lock();
        let count = self.experts * self.panels.per_expert();
        let kernels = rates.kernel_seconds(&self.kernel, &self.panels, self.m, count);
        (kernels, rates.call + self.operand_bytes as f64 * rates.operand_byte)
    }

    pub fn plan(&self, engine: &Engine) -> Plan {
        let (kernels, transfers) = self.seconds(engine);
        Plan {
            tactic: self.kernel.tile.method.tactic(),
            cost: Duration::from_secs_f64(kernels + transfers),
            copy: Some(copy_need(&self.panels)),
            passed_over: self.passed_over,
            rounding: self.rounding,
        }
    }

    pub fn facts(&self, engine: &Engine) -> Facts {
        let (kernels, transfers) = self.seconds(engine);
        let [rows, columns] = self.kernel.block();
        crate::facts([
            ("block", format!("{rows}x{columns}")),
            ("tile", self.kernel.tile.to_string()),
            ("operand_bytes", self.operand_bytes.to_string()),
            ("kernel_microseconds", format!("{:.1}", kernels * 1e6)),
            ("transfer_microseconds", format!("{:.1}", transfers * 1e6)),
        ])
    }
}

/// Every kernel reads the same copy.
pub fn copy_need(panels: &Panels) -> CopyNeed {
    CopyNeed { layout: 0, bytes: panels.bytes(panels.count()) }
}

/// One expert may get all the rows or just one, so this allows for the kernels of both.
fn rounding(caps: &Caps, format: Format, shape: &Shape) -> Rounding {
    let form = |m: usize| tactics::product(caps, format, [m, shape.weight.n], 1).form();
    let of_many = if form(shape.m) == Form::ScaledF16 { Rounding::F16 } else { Rounding::F32 };
    let of_weight_groups = match form(1) {
        Form::TritCoefficients => Rounding::TERNARY_COEFFICIENTS.of_weight_groups,
        _ => 0.0,
    };
    Rounding { of_weight_groups, ..of_many }
}

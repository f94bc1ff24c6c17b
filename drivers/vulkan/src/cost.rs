//! What work costs, from rates that the self-test measures on the device.

use ork_driver_api::Facts;

use crate::kernel::{Kernel, Method};
use crate::weights::{GROUP, PANEL_ROWS, Panels};

/// Seconds for one of each thing. Pairs are for floats and for i8.
#[derive(Clone, Copy, Debug)]
pub struct Rates {
    /// A submission and its fence.
    pub call: f64,
    /// A byte of X or Y, from the client's memory to the kernel or back.
    pub operand_byte: f64,
    /// A byte of weights read by a kernel.
    pub weight_byte: f64,
    /// A quantised weight decoded.
    pub decode: f64,
    /// A multiply-add in `gemv`.
    pub gemv: [f64; 2],
    /// A multiply-add in `coopmat` or `tiled`.
    pub gemm: [f64; 2],
    /// Results of at least this size arrive sooner by importing the client's memory.
    pub import_from: usize,
}

impl Rates {
    /// Slower than any CPU, so that a device which has not been measured wins nothing.
    pub const UNMEASURED: Self = Self {
        call: 1e-3,
        operand_byte: 1e-9,
        weight_byte: 1e-9,
        decode: 1e-9,
        gemv: [1e-9; 2],
        gemm: [1e-9; 2],
        import_from: usize::MAX,
    };

    /// The device time for `m` rows of Y against `count` panels.
    pub fn kernel_seconds(&self, kernel: &Kernel, panels: &Panels, m: usize, count: usize) -> f64 {
        let row = (panels.groups * GROUP) as f64;
        let kind = usize::from(kernel.format.is_integer());
        let product = match kernel.tile.method {
            Method::Rows => return m as f64 * row * (self.decode + 4.0 * self.weight_byte),
            Method::Gemv | Method::TernaryGemv => self.gemv[kind],
            Method::Coopmat | Method::Tiled => self.gemm[kind],
        };
        let weights = row * (count * PANEL_ROWS) as f64;
        let rows = m.next_multiple_of(kernel.block()[0]) as f64;
        let reading = panels.bytes(count) as f64 * self.weight_byte;
        let decoding = if panels.spec.ty.block_weights() > 1 { weights * self.decode } else { 0.0 };
        reading.max(decoding).max(weights * rows * product)
    }

    /// A barrier between dispatches. It drains the device as a submission does, without the kernel.
    pub fn barrier(&self) -> f64 {
        self.call / 8.0
    }

    pub fn facts(&self) -> Facts {
        let billions = |each: f64| format!("{:.2}", 1e-9 / each);
        crate::facts([
            ("call_microseconds", format!("{:.0}", self.call * 1e6)),
            ("transfer_gb_per_second", billions(self.operand_byte)),
            ("weight_gb_per_second", billions(self.weight_byte)),
            ("float_gop_per_second", billions(self.gemm[0] / 2.0)),
            ("i8_gop_per_second", billions(self.gemm[1] / 2.0)),
            ("imports_outputs", (self.import_from != usize::MAX).to_string()),
        ])
    }
}

//! What things cost, in seconds.
//!
//! The starting values fit timings that ork-driver published for a ROCK 5B. On a board, the
//! self-test replaces them with its own.

use ork_timeline::BUS_BYTES_PER_SECOND;

use super::CORES;
use crate::KernelDriver;
use crate::program::Matmul;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Model {
    /// A submit and its wake-up.
    pub submit: f64,
    /// Each task of a chain after the first.
    pub next_task: f64,
    /// A byte of weights, which every task streams afresh.
    pub weight_byte: f64,
    /// A byte of weights multiplied into one row.
    pub product_byte: f64,
    /// A byte of X or of results. It is 0 for products: they are deep, so those bytes are few, and
    /// the timings behind the other values include them.
    pub operand_byte: f64,
    /// A byte that the host converts or copies.
    pub host_byte: f64,
    /// A byte of partial results that the host adds up.
    pub partial_byte: f64,
    /// A weight that the host decodes, rotates and packs. This starting value is a guess.
    pub conversion: f64,
}

impl Model {
    pub fn published(driver: KernelDriver, clock_hz: f64) -> Self {
        Self {
            submit: 56e-6,
            next_task: match driver {
                KernelDriver::Rknpu => 7e-6,
                // The kernel starts each task from an interrupt. Reports give 12 to 44 µs.
                KernelDriver::Rocket => 28e-6,
            },
            weight_byte: 1.0 / 11e9,
            product_byte: 1.0 / (1024.0 * clock_hz),
            operand_byte: 0.0,
            host_byte: 0.2e-9,
            partial_byte: 0.6e-9,
            conversion: 0.6e-9,
        }
    }

    /// The same for attention's shallow tasks, whose operands are most of what crosses the bus.
    pub fn for_attention(self) -> Self {
        Self { operand_byte: CORES as f64 / BUS_BYTES_PER_SECOND, ..self }
    }

    /// The same for whichever kind of task `other` is for.
    pub fn counting_operands_as(self, other: &Self) -> Self {
        Self { operand_byte: other.operand_byte, ..self }
    }

    /// The same with the NPU, the host's work on operands and its conversions each slower by a factor.
    pub fn slowed(self, [device, host, conversion]: [f64; 3]) -> Self {
        Self {
            weight_byte: self.weight_byte * device,
            product_byte: self.product_byte * device,
            host_byte: self.host_byte * host,
            partial_byte: self.partial_byte * host,
            conversion: self.conversion * conversion,
            ..self
        }
    }

    /// `rows` rows against `bytes` of weights, in tasks of at most `tile` rows, while `cores` work.
    pub fn pass(&self, rows: usize, tile: usize, bytes: usize, cores: usize) -> f64 {
        let streamed = self.weight_byte.max(cores as f64 / BUS_BYTES_PER_SECOND);
        let tasks = rows.div_ceil(tile) as f64;
        bytes as f64 * (tasks * streamed + rows as f64 * self.product_byte) + tasks * self.next_task
    }

    pub fn task(&self, &Matmul { format, m, k, n, .. }: &Matmul, cores: usize) -> f64 {
        let operands = m * (k * format.bytes() + 4 * n);
        self.pass(m, m, k * n * format.bytes(), cores) + operands as f64 * self.operand_byte
    }

    /// Turning the results of `slices` slices into `outputs` elements of Y.
    pub fn collect(&self, outputs: usize, slices: usize) -> f64 {
        (4 * outputs * slices) as f64 * if slices == 1 { self.host_byte } else { self.partial_byte }
    }
}

//! The master copy of a weight.

use ork_driver_api::{Fault, WeightSource};
use ork_tensor::WeightSpec;

use crate::memory::Memory;

/// A weight in the CPU's layout, from which its source can be read back byte for byte.
pub struct PackedWeight {
    spec: WeightSpec,
    memory: Memory,
}

impl WeightSource for PackedWeight {
    fn spec(&self) -> WeightSpec {
        self.spec
    }

    fn read_rows(&self, first: usize, out: &mut [u8]) {
        out.copy_from_slice(&self.memory[first * self.spec.row_bytes()..][..out.len()]);
    }
}

/// Packs a weight as its rows arrive.
pub struct Packer {
    weight: PackedWeight,
    filled: usize,
}

impl Packer {
    pub(crate) fn new(spec: WeightSpec) -> Result<Self, Fault> {
        Ok(Self { weight: PackedWeight { spec, memory: Memory::zeroed(spec.bytes())? }, filled: 0 })
    }

    /// Adds the next rows.
    ///
    /// # Panics
    /// If they are not whole rows, or are more than the weight has left.
    pub fn push(&mut self, rows: &[u8]) {
        self.weight.memory[self.filled..][..rows.len()].copy_from_slice(rows);
        self.filled += rows.len();
    }

    /// The weight.
    ///
    /// # Panics
    /// If rows are missing.
    pub fn finish(self) -> PackedWeight {
        assert_eq!(self.filled, self.weight.spec.bytes());
        self.weight
    }
}

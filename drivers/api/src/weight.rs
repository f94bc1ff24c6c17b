//! How drivers see weights.

use std::any::Any;

use ork_tensor::WeightSpec;

/// A weight that yields the blocks it was loaded from, byte for byte.
pub trait WeightSource: Any + Send + Sync {
    /// Its type and shape.
    fn spec(&self) -> WeightSpec;

    /// Fills `out` with whole rows from `first` on. Rows count through all the experts.
    fn read_rows(&self, first: usize, out: &mut [u8]);
}

/// A weight in a device's own layout. Dropping it frees the memory.
pub type DeviceCopy = Box<dyn Any + Send + Sync>;

/// A weight held just as it came, for self-tests and tests.
#[derive(Clone, Debug)]
pub struct PlainWeight {
    /// Its type and shape.
    pub spec: WeightSpec,
    /// Its blocks.
    pub bytes: Vec<u8>,
}

impl WeightSource for PlainWeight {
    fn spec(&self) -> WeightSpec {
        self.spec
    }

    fn read_rows(&self, first: usize, out: &mut [u8]) {
        out.copy_from_slice(&self.bytes[first * self.spec.row_bytes()..][..out.len()]);
    }
}

//! One tensor of a file, and whether it can serve as a weight.

use std::ops::Range;
use std::sync::Arc;

use ork_tensor::{WeightSpec, WeightType};

use crate::{Error, Rotation, Unusable};

/// A mapped file, or values that had to be converted.
pub(crate) type Storage = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// A named tensor, which may or may not be one that Ork can multiply.
#[non_exhaustive]
pub struct Tensor {
    /// The name as the file gives it, which may hold control characters.
    pub name: String,
    /// The type's name in lower case, also for types that Ork cannot use.
    pub type_name: String,
    /// Slowest dimension first, as numpy and PyTorch give it.
    pub shape: Vec<usize>,
    pub(crate) blocks: Result<(WeightType, Range<usize>), Unusable>,
    pub(crate) storage: Storage,
    pub(crate) rotation: Option<Rotation>,
}

/// A tensor that is ready to be loaded into the daemon.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Weight<'a> {
    /// Its type and shape.
    pub spec: WeightSpec,
    /// Its blocks, row after row.
    pub bytes: &'a [u8],
    /// If set, products and rows are wrong unless this is applied.
    pub rotation: Option<&'a Rotation>,
}

/// The nearest f32, unless that would turn a number into infinity.
pub(crate) fn narrow(value: f64) -> Option<f32> {
    #[expect(clippy::cast_possible_truncation, reason = "rounding is the purpose")]
    let single = value as f32;
    (single.is_finite() == value.is_finite()).then_some(single)
}

impl Tensor {
    /// A tensor whose values are not used where they lie in the file.
    pub(crate) fn converted(
        name: String,
        type_name: String,
        shape: Vec<usize>,
        values: Result<(WeightType, Vec<u8>), Unusable>,
    ) -> Self {
        let (blocks, bytes) = match values {
            Ok((ty, bytes)) => (Ok((ty, 0..bytes.len())), bytes),
            Err(cause) => (Err(cause), vec![]),
        };
        Self { name, type_name, shape, blocks, storage: Arc::new(bytes), rotation: None }
    }

    /// The tensor as a weight.
    pub fn weight(&self) -> Result<Weight<'_>, Error> {
        self.usable().map_err(|cause| Error::Unusable { name: self.name.clone(), cause })
    }

    /// The same as [`Tensor::weight`], with an error that does not repeat the name.
    pub fn usable(&self) -> Result<Weight<'_>, Unusable> {
        let (ty, range) = self.blocks.clone()?;
        let spec = match self.shape[..] {
            [] | [_] => return Err(Unusable::NotAMatrix),
            [n, k] => WeightSpec::new(ty, n, k)?,
            [experts, n, k] | [1, experts, n, k] => WeightSpec::stacked(ty, experts, n, k)?,
            _ => return Err(Unusable::Rank(self.shape.len())),
        };
        let bytes = &(*self.storage).as_ref()[range];
        Ok(Weight { spec, bytes, rotation: self.rotation.as_ref() })
    }
}

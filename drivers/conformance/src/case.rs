//! What one test runs.

use ork_driver_api::{Residency, Shape};
use ork_tensor::{ElementType, OpKind, Precision, WeightSpec, WeightType};

/// One operation on seeded data.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// What is planned.
    pub shape: Shape,
    /// Whether the driver may keep a copy of the weight.
    pub residency: Residency,
    /// What X holds.
    pub activations: Activations,
    /// How many rows of Y share a row of X in `matmul_id`.
    pub outputs_per_input: usize,
    /// Seeds the weight and the inputs.
    pub seed: u64,
}

/// What X holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activations {
    /// Even random values.
    Random,
    /// Random values, with one channel this many times the rest.
    Outlier(f32),
    /// Random rows whose sizes run from 1e-6 to 1e5, and a row of zeros. Each is judged alone.
    UnevenRows,
    /// This value, a NaN or an infinity, in the second row. It must show there and nowhere else.
    Poisoned(f32),
    /// -128 throughout X and an i8 weight, which gives the largest sums.
    Extreme,
}

impl Case {
    /// `matmul` at precision `auto`, with i8 activations for an i8 weight and f32 otherwise.
    pub fn matmul(ty: WeightType, [m, k, n]: [usize; 3]) -> Self {
        let input = if ty == WeightType::I8 { ElementType::I8 } else { ElementType::F32 };
        let weight = WeightSpec::new(ty, n, k).expect("the case has a valid shape");
        Self::of(Shape::new(OpKind::Matmul, weight, m, input, Precision::Auto))
    }

    /// Any shape, resident, on random data.
    pub fn of(shape: Shape) -> Self {
        let (residency, activations) = (Residency::Resident, Activations::Random);
        Self { shape, residency, activations, outputs_per_input: 1, seed: 1 }
    }

    /// The same at another precision.
    pub fn at(self, precision: Precision) -> Self {
        let Shape { op, weight, m, input, .. } = self.shape;
        Self { shape: Shape::new(op, weight, m, input, precision), ..self }
    }

    /// The same on other data.
    pub fn on(self, activations: Activations) -> Self {
        Self { activations, ..self }
    }
}

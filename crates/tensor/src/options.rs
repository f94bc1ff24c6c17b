//! The choices that a request makes.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

use crate::WeightType;

/// A kind of device, in order of preference.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Backend {
    /// Rockchip's NPU.
    Npu,
    /// A GPU, through Vulkan.
    Vulkan,
    /// The CPU, which can run everything.
    Cpu,
}

/// How close a float product must be to the exact one.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Precision {
    /// Operands may be quantised to 8 bits. Each row's relative RMS error is within about 5%, and
    /// under 2% on random data.
    #[default]
    Auto,
    /// Each row's relative RMS error is within 0.2%.
    High,
}

impl Precision {
    /// What a product gets that asks for this. Whoever stores f32 weights wants all their bits.
    #[must_use]
    pub fn for_weights(self, ty: WeightType) -> Self {
        if ty == WeightType::F32 { Self::High } else { self }
    }

    /// The largest relative RMS error that this precision allows on random data.
    pub fn tolerance(self) -> f64 {
        match self {
            Self::Auto => 2e-2,
            Self::High => 2e-3,
        }
    }
}

/// What an operation does with its weight.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum OpKind {
    /// `Y = X * W^T`.
    Matmul,
    /// Each token's rows against the experts that it names.
    MatmulId,
    /// Rows of the weight, decoded to f32.
    GetRows,
}

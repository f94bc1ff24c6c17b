//! The types of weights and of operands.

use half::{bf16, f16};
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

/// Declares each weight type once: name, GGUF id, weights per block, bytes per block.
macro_rules! weight_types {
    ($($variant:ident $name:literal $id:literal $weights:literal $bytes:literal,)*) => {
        /// How a weight's elements are stored. The names are GGUF's, in lower case.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[derive(Display, EnumString, VariantNames)]
        #[allow(non_camel_case_types, reason = "spelled as every GGUF tool spells them")]
        #[non_exhaustive]
        pub enum WeightType {
            $(
                #[doc = concat!("`", $name, "`: ", $bytes, " bytes for every ", $weights, ".")]
                #[serde(rename = $name)]
                #[strum(serialize = $name)]
                $variant,
            )*
        }

        impl WeightType {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The number that GGUF and ggml give this type.
            pub const fn gguf_id(self) -> u32 {
                match self { $(Self::$variant => $id),* }
            }

            /// Weights in one block. A row is a whole number of blocks.
            pub const fn block_weights(self) -> usize {
                match self { $(Self::$variant => $weights),* }
            }

            /// Bytes in one block.
            pub const fn block_bytes(self) -> usize {
                match self { $(Self::$variant => $bytes),* }
            }
        }
    };
}

weight_types! {
    I8 "i8" 24 1 1,
    F32 "f32" 0 1 4,
    F16 "f16" 1 1 2,
    BF16 "bf16" 30 1 2,
    Q8_0 "q8_0" 8 32 34,
    Q4_0 "q4_0" 2 32 18,
    Q4_1 "q4_1" 3 32 20,
    Q5_0 "q5_0" 6 32 22,
    Q5_1 "q5_1" 7 32 24,
    Q2_K "q2_k" 10 256 84,
    Q3_K "q3_k" 11 256 110,
    Q4_K "q4_k" 12 256 144,
    Q5_K "q5_k" 13 256 176,
    Q6_K "q6_k" 14 256 210,
    IQ4_NL "iq4_nl" 20 32 18,
    IQ4_XS "iq4_xs" 23 256 136,
    TQ1_0 "tq1_0" 34 256 54,
    TQ2_0 "tq2_0" 35 256 66,
    MXFP4 "mxfp4" 39 32 17,
    Q1_0 "q1_0" 41 128 18,
    Q2_0 "q2_0" 42 64 18,
    PQ2_0 "pq2_0" 142 128 34,
    PTQ1_0 "ptq1_0" 143 128 28,
    IQ1_S "iq1_s" 19 256 50,
    IQ1_M "iq1_m" 29 256 56,
    IQ2_XXS "iq2_xxs" 16 256 66,
    IQ2_XS "iq2_xs" 17 256 74,
    IQ2_S "iq2_s" 22 256 82,
    IQ3_XXS "iq3_xxs" 18 256 98,
    IQ3_S "iq3_s" 21 256 110,
    NVFP4 "nvfp4" 40 64 36,
}

impl WeightType {
    /// The type with this GGUF number, if Ork knows it.
    pub fn from_gguf_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|ty| ty.gguf_id() == id)
    }

    /// Bytes in a row of `k` weights.
    pub const fn row_bytes(self, k: usize) -> usize {
        k / self.block_weights() * self.block_bytes()
    }
}

/// The type of an operand's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, Display, EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs, reason = "the names are Rust's own")]
#[non_exhaustive]
pub enum ElementType {
    I8,
    I32,
    F16,
    BF16,
    F32,
}

impl ElementType {
    /// Bytes in one element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::I8 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::F32 => 4,
        }
    }

    /// The type of a product whose activations have this type.
    pub const fn product(self) -> Self {
        match self {
            Self::I8 => Self::I32,
            _ => Self::F32,
        }
    }
}

/// A Rust type that operands can hold.
pub trait Element: bytemuck::Pod + Send + Sync {
    /// Its name at run time.
    const TYPE: ElementType;
    /// The elements of a product whose activations have this type.
    type Product: Element;
}

macro_rules! elements {
    ($($rust:ty, $variant:ident, $product:ty;)*) => {$(
        impl Element for $rust {
            const TYPE: ElementType = ElementType::$variant;
            type Product = $product;
        }
    )*};
}

elements! {
    i8, I8, i32;
    i32, I32, f32;
    f16, F16, f32;
    bf16, BF16, f32;
    f32, F32, f32;
}

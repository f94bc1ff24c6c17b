//! How a weight lies in device memory. `shaders/glsl/weights.glsl` is the reader.
//!
//! Every type becomes groups of 32 weights, each with some bits of code and some of scale, so the
//! shaders have a few short decoders and not one for each type. Nothing is rounded.
//!
//! A panel holds 32 rows as five planes: low code bits, high code bits, 16-bit *fine* scales,
//! 32-bit *coarse* scales, and each row's magnitude. A plane interleaves its rows word by word, or,
//! for a low plane of four bits or more, chunk by chunk. The types that index a code book use the
//! same planes, as `entries.rs` describes.

use ork_tensor::{ElementType, WeightSpec, WeightType};

/// Weights in a group.
pub const GROUP: usize = 32;
/// Rows in a panel.
pub const PANEL_ROWS: usize = 32;

/// What a code means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Coding {
    /// A signed byte, for exact products with others.
    Integer,
    /// A signed byte, for products with floats.
    I8,
    F32,
    F16,
    BF16,
    /// The code itself.
    Linear,
    /// An index into `IQ4_LEVELS`.
    Iq4,
    /// An index into `MXFP4_LEVELS`.
    Fp4,
    /// Five to a byte: in the low plane, in the fine one, and in the coarse one's upper half.
    Trits,
    /// An entry of a code book for each eight weights, all of which a delta moves up or down.
    Iq1,
    /// An entry of a code book for each eight weights, and a sign for each weight.
    Iq2,
    /// An entry of a code book for each four weights, and a sign for each weight.
    Iq3,
}

/// What the scale planes hold. Coarse words are two f16, unless said otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scaling {
    Unscaled,
    /// Fine: an f16.
    Half,
    /// Fine: an f16, which the code negates or keeps.
    Sign,
    /// Fine: a bf16.
    Power,
    /// Coarse: a scale.
    Block,
    /// Coarse: a scale and an offset.
    BlockAndOffset,
    /// Fine: a byte of scale and a byte of minimum. Coarse: what multiplies each.
    ByteAndMinimum,
    /// Fine: a signed byte for each half of the group. Coarse: what multiplies both.
    TwoBytes,
    /// Fine: nibbles of scale and minimum for each half. Coarse: what multiplies each.
    TwoNibblesAndMinima,
    /// Fine: for each half of the group, the exponent of an f16 and the top three bits of its mantissa.
    TwoShortHalves,
    /// Fine: a few bits that stand for an odd number. Coarse: an f32 that multiplies it.
    Odd,
    /// The same, with an odd number for each half of the group.
    TwoOdds,
}

/// The decoder's specialisation constants. Types with the same format share pipelines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    pub coding: Coding,
    pub scaling: Scaling,
    /// Bits of a weight, and so words of a group, in the low plane.
    pub low_bits: usize,
    /// The same for the high plane.
    pub high_bits: usize,
    /// The code, or the level plus 128, that stands for zero.
    pub zero: usize,
    /// Groups that share a fine scale, or 0 if there is none.
    pub fine_groups: usize,
    /// Groups that share a coarse scale, or 0 if there is none.
    pub coarse_groups: usize,
    /// Groups that share their words of the high plane.
    pub high_groups: usize,
    /// Bits of a code book's entry above its low byte.
    pub top_bits: usize,
}

impl Format {
    /// The format of a type, if the shaders know it.
    pub fn of(ty: WeightType) -> Option<Self> {
        use Coding::*;
        use Scaling::*;
        use WeightType as T;
        let plain = Self {
            coding: Linear,
            scaling: Unscaled,
            low_bits: 0,
            high_bits: 0,
            zero: 0,
            fine_groups: 0,
            coarse_groups: 0,
            high_groups: 1,
            top_bits: 0,
        };
        let q4_0 = Self { scaling: Half, low_bits: 4, zero: 8, fine_groups: 1, ..plain };
        let q4_1 = Self { scaling: BlockAndOffset, low_bits: 4, coarse_groups: 1, ..plain };
        let q4_k = Self {
            scaling: ByteAndMinimum,
            low_bits: 4,
            fine_groups: 1,
            coarse_groups: 8,
            ..plain
        };
        let q2_0 = Self { low_bits: 2, zero: 1, fine_groups: 2, ..q4_0 };
        let iq4_nl = Self { coding: Iq4, zero: 128, ..q4_0 };
        Some(match ty {
            T::I8 => Self { coding: I8, low_bits: 8, ..plain },
            T::F32 => Self { coding: F32, low_bits: 32, ..plain },
            T::F16 => Self { coding: F16, low_bits: 16, ..plain },
            T::BF16 => Self { coding: BF16, low_bits: 16, ..plain },
            T::Q8_0 => Self { low_bits: 8, zero: 128, ..q4_0 },
            T::Q4_0 => q4_0,
            T::Q4_1 => q4_1,
            T::Q5_0 => Self { high_bits: 1, zero: 16, ..q4_0 },
            T::Q5_1 => Self { high_bits: 1, ..q4_1 },
            T::Q2_K => Self { scaling: TwoNibblesAndMinima, low_bits: 2, ..q4_k },
            T::Q3_K => Self { scaling: TwoBytes, low_bits: 2, high_bits: 1, zero: 4, ..q4_k },
            T::Q4_K => q4_k,
            T::Q5_K => Self { high_bits: 1, ..q4_k },
            T::Q6_K => Self { scaling: TwoBytes, high_bits: 2, zero: 32, ..q4_k },
            T::IQ4_NL => iq4_nl,
            T::IQ4_XS => Self { scaling: TwoBytes, coarse_groups: 8, ..iq4_nl },
            T::MXFP4 => Self { coding: Fp4, scaling: Power, ..iq4_nl },
            T::NVFP4 => Self { coding: Fp4, scaling: TwoShortHalves, ..iq4_nl },
            T::Q1_0 => Self { scaling: Sign, low_bits: 1, fine_groups: 4, ..plain },
            T::Q2_0 => q2_0,
            T::PQ2_0 | T::TQ2_0 => Self { fine_groups: 4, ..q2_0 },
            T::PTQ1_0 | T::TQ1_0 => Self {
                coding: Trits,
                scaling: Block,
                low_bits: 1,
                zero: 1,
                fine_groups: 1,
                coarse_groups: 4,
                ..plain
            },
            _ => return Self::with_code_book(ty),
        })
    }

    /// A group's details take 4 to 22 bits. Giving each type just that room in the fine and high
    /// planes is what keeps it near its own size.
    fn with_code_book(ty: WeightType) -> Option<Self> {
        use Coding::*;
        use Scaling::*;
        use WeightType as T;
        let iq2_xxs = Self {
            coding: Iq2,
            scaling: Odd,
            low_bits: 2,
            high_bits: 0,
            zero: 128,
            fine_groups: 4,
            coarse_groups: 8,
            high_groups: 1,
            top_bits: 0,
        };
        let iq1_s = Self { coding: Iq1, low_bits: 1, top_bits: 3, fine_groups: 1, ..iq2_xxs };
        let iq2_s = Self { scaling: TwoOdds, top_bits: 2, fine_groups: 1, ..iq2_xxs };
        let iq3_xxs = Self { coding: Iq3, low_bits: 3, ..iq2_xxs };
        Some(match ty {
            T::IQ1_S => iq1_s,
            T::IQ1_M => Self { scaling: TwoOdds, high_bits: 1, high_groups: 4, ..iq1_s },
            T::IQ2_XXS => iq2_xxs,
            T::IQ2_XS => {
                Self { top_bits: 1, fine_groups: 2, high_bits: 1, high_groups: 8, ..iq2_s }
            }
            T::IQ2_S => iq2_s,
            T::IQ3_XXS => iq3_xxs,
            T::IQ3_S => Self { top_bits: 1, fine_groups: 1, ..iq3_xxs },
            _ => return None,
        })
    }

    /// Whether its codes are entries of a code book.
    pub fn has_code_book(&self) -> bool {
        matches!(self.coding, Coding::Iq1 | Coding::Iq2 | Coding::Iq3)
    }

    /// The same bytes, as a product with this type of X reads them.
    pub fn against(self, x: ElementType) -> Self {
        if x == ElementType::I8 { Self { coding: Coding::Integer, ..self } } else { self }
    }

    /// Whether products are exact, in i32.
    pub fn is_integer(&self) -> bool {
        self.coding == Coding::Integer
    }
}

/// The panels of one weight. Offsets count words from the start of a panel.
#[derive(Clone, Copy, Debug)]
pub struct Panels {
    pub spec: WeightSpec,
    pub format: Format,
    /// Groups in a row. The last is padded with zeros.
    pub groups: usize,
    pub high_at: usize,
    pub fine_at: usize,
    pub coarse_at: usize,
    pub magnitude_at: usize,
    /// The size of a panel: a multiple of 256 bytes, where any device can start a binding.
    pub words: usize,
}

impl Panels {
    pub fn of(spec: WeightSpec) -> Option<Self> {
        let format = Format::of(spec.ty)?;
        let groups = spec.k.div_ceil(GROUP);
        let plane = |sharing: usize| match sharing {
            0 => 0,
            _ => groups.div_ceil(sharing) * PANEL_ROWS,
        };
        let high_at = plane(1) * format.low_bits;
        let fine_at = high_at + plane(format.high_groups) * format.high_bits;
        let coarse_at = fine_at + plane(2 * format.fine_groups);
        let magnitude_at = coarse_at + plane(format.coarse_groups);
        let words = (magnitude_at + PANEL_ROWS).next_multiple_of(64);
        Some(Self { spec, format, groups, high_at, fine_at, coarse_at, magnitude_at, words })
    }

    /// Panels in each expert. The last is padded with rows of zeros.
    pub fn per_expert(&self) -> usize {
        self.spec.n.div_ceil(PANEL_ROWS)
    }

    pub fn count(&self) -> usize {
        self.per_expert() * self.spec.experts
    }

    /// The size of `count` panels.
    pub fn bytes(&self, count: usize) -> usize {
        count * self.words * 4
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_stays_within_a_tenth_of_its_size() {
        for &ty in WeightType::ALL {
            let spec = WeightSpec::new(ty, 4096, 4096).unwrap();
            let panels = Panels::of(spec).unwrap();
            assert!(panels.bytes(panels.count()) * 100 <= spec.bytes() * 110, "{ty}");
        }
    }
}

//! The tables that the IQ1, IQ2 and IQ3 types index. They are data that define those formats.
//!
//! They are ggml's, and were read from its `gguf` package. `code-books/LICENSE` has its licence.

/// Short runs of weights, each of which is one of a few levels.
#[derive(Clone, Copy)]
pub struct CodeBook {
    /// A little-endian u16 for each entry, cut evenly into the numbers of its weights' levels.
    entries: &'static [u8],
    /// The weights in an entry.
    pub width: usize,
    /// What each number stands for.
    pub levels: &'static [i8],
}

/// The levels of all the IQ2 types.
const TWO_BITS: &[i8] = &[8, 25, 43];

macro_rules! code_books {
    ($($name:ident $file:literal $width:literal $levels:expr;)*) => {$(
        #[doc = concat!("That of `", $file, "`.")]
        pub const $name: Self = Self {
            entries: include_bytes!(concat!("../code-books/", $file, ".bin")),
            width: $width,
            levels: $levels,
        };
    )*};
}

impl CodeBook {
    code_books! {
        IQ1_S "iq1_s" 8 &[-1, 0, 1];
        IQ2_XXS "iq2_xxs" 8 TWO_BITS;
        IQ2_XS "iq2_xs" 8 TWO_BITS;
        IQ2_S "iq2_s" 8 TWO_BITS;
        IQ3_XXS "iq3_xxs" 4 &[4, 12, 20, 28, 36, 44, 52, 62];
        IQ3_S "iq3_s" 4 &[1, 3, 5, 7, 9, 11, 13, 15];
    }

    /// The number of the level of one of an entry's weights.
    #[inline(always)]
    pub const fn level_number(self, entry: usize, weight: usize) -> usize {
        let (word, bits) = (
            u16::from_le_bytes([self.entries[2 * entry], self.entries[2 * entry + 1]]),
            16 / self.width,
        );
        word as usize >> (bits * weight) & ((1 << bits) - 1)
    }

    /// That level itself, for the weight with this index in its block.
    #[inline(always)]
    pub(crate) fn level(self, entry: usize, weight: usize) -> f32 {
        f32::from(self.levels[self.level_number(entry, weight % self.width)])
    }
}

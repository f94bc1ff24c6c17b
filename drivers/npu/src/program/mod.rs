//! Register programs: one matrix product on one core.
//!
//! The NPU has no matmul instruction. A program sets up a 1x1 convolution over an image one pixel
//! wide and M high, with K channels and N kernels.
//!
//! ```
//! use ork_npu::program::{Addresses, Dialect, Format, Iova, Matmul, Program};
//!
//! let dialect = Dialect::RowMajor { scheduled: true };
//! let program = Program::new(&Matmul { format: Format::Int8, dialect, m: 128, k: 2048, n: 64 })?;
//! let at = Addresses { a: Iova(0x10_0000), b: Iova(0x20_0000), c: Iova(0x30_0000), next: None };
//! assert_eq!(program.words(at).len(), 112);
//! assert_eq!(program.footprint().c_bytes, 128 * 64 * 4);
//! # Ok::<(), ork_npu::program::Violation>(())
//! ```

mod banks;
mod check;
mod encode;
mod registers;
mod violation;

use std::fmt;

pub use check::{Footprint, check};
use registers::{
    DCOMP_ADDR0, DST_BASE_ADDR, FEATURE_DATA_ADDR, PC_BASE_ADDRESS, PC_REGISTER_AMOUNTS, write,
    written,
};
pub use violation::Violation;

/// The NPU moves data in atoms of this many bytes.
pub const ATOM: usize = 16;
/// A task's K is a multiple of this.
pub const K_STEP: usize = 32;
/// The most columns in a task: more would overflow 13-bit fields.
pub const MAX_COLUMNS: usize = 8192;
/// The words that end every program: two for the link to the next, and two to start.
pub const TRAILER_WORDS: usize = 4;

/// An address as the NPU sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Iova(pub u32);

/// The types of a product's operands. Either gives four-byte results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// int8 to int32, exactly.
    Int8,
    /// fp16 to fp32.
    Fp16,
}

impl Format {
    /// Bytes in an element of A or B.
    pub const fn bytes(self) -> usize {
        match self {
            Self::Int8 => 1,
            Self::Fp16 => 2,
        }
    }

    /// Columns in a kernel group, the unit in which B is stored and streamed.
    pub const fn group(self) -> usize {
        32 / self.bytes()
    }

    /// The hardware's codes for the operands' type and the result's.
    const fn precision_codes(self) -> (usize, usize) {
        match self {
            Self::Int8 => (0, 4),
            Self::Fp16 => (2, 5),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Int8 { "int8" } else { "fp16" })
    }
}

/// A family of programs that is known to work on some kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dialect {
    /// A and C are plain rows. This is what Rockchip's runtime sends on the vendor kernel.
    RowMajor {
        /// The M-scheduler, `sched=1`: A gets a bank for each 64 rows by 512 bytes, not just one.
        scheduled: bool,
    },
    /// A and C hold one atom of every row, then the next atom. M is a multiple of 4. This is what
    /// has run on the mainline kernel.
    CubeRdma,
}

/// One task: `C[m, n] = A[m, k] * B[k, n]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    /// The operands' type.
    pub format: Format,
    /// The kind of program, and with it the layout of A and C.
    pub dialect: Dialect,
    /// Rows.
    pub m: usize,
    /// Depth, a multiple of [`K_STEP`].
    pub k: usize,
    /// Columns, a multiple of [`Format::group`].
    pub n: usize,
}

/// Where a task's operands are.
#[derive(Clone, Copy, Debug)]
pub struct Addresses {
    /// The activations.
    pub a: Iova,
    /// The tiled weights.
    pub b: Iova,
    /// The result.
    pub c: Iova,
    /// The program that follows in a chain, which is of the same dialect.
    pub next: Option<Iova>,
}

/// A program that has passed [`check`], and lacks only its addresses.
#[derive(Clone, Debug)]
pub struct Program {
    words: Vec<u64>,
    /// The words that hold the addresses of A, B and C.
    address_words: [usize; 3],
    footprint: Footprint,
}

impl Program {
    /// Encodes a task, unless it would break a rule of the hardware.
    pub fn new(matmul: &Matmul) -> Result<Self, Violation> {
        let words = encode::encode(matmul)?;
        let footprint = check(&words)?;
        let address_words = [FEATURE_DATA_ADDR, DCOMP_ADDR0, DST_BASE_ADDR].map(|register| {
            let sets_it = |&word: &u64| written(word, register).is_some();
            words.iter().position(sets_it).expect("the encoder writes every address")
        });
        Ok(Self { words, address_words, footprint })
    }

    /// The memory that it touches.
    pub fn footprint(&self) -> Footprint {
        self.footprint
    }

    /// Its length in words, with the trailer.
    pub fn word_count(&self) -> usize {
        self.words.len()
    }

    /// The finished program.
    pub fn words(&self, at: Addresses) -> Vec<u64> {
        let mut words = vec![0; self.words.len()];
        self.write(at, &mut words);
        words
    }

    /// Writes the finished program into [`Program::word_count`] words.
    pub fn write(&self, at: Addresses, words: &mut [u64]) {
        words.copy_from_slice(&self.words);
        let [a, b, c] = self.address_words;
        words[a] = write(FEATURE_DATA_ADDR, at.a.0);
        words[b] = write(DCOMP_ADDR0, at.b.0);
        words[c] = write(DST_BASE_ADDR, at.c.0);
        if let Some(next) = at.next {
            let link = words.len() - TRAILER_WORDS;
            let pairs = u32::try_from(words.len().div_ceil(2)).expect("programs are short");
            words[link] = write(PC_BASE_ADDRESS, next.0);
            words[link + 1] = write(PC_REGISTER_AMOUNTS, pairs - 1);
        }
    }
}

//! The last look at a program before the NPU sees it.
//!
//! It reads the words back and is not told the shape, so it judges what the hardware would do and
//! not what the encoder meant.

use super::banks::{Banks, entries_per_row};
use super::registers::*;
use super::{ATOM, Format, K_STEP, MAX_COLUMNS, Violation};

/// The bytes that a program touches, from each operand's address on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// Read from A.
    pub a_bytes: usize,
    /// Read from B.
    pub b_bytes: usize,
    /// Written to C.
    pub c_bytes: usize,
}

/// Checks that a program is a dense int8 or fp16 product that fits the on-chip buffer.
pub fn check(words: &[u64]) -> Result<Footprint, Violation> {
    let program = Written(words);
    let precisions = (program.get(CNA_IN_PRECISION)?, program.get(OUT_PRECISION)?);
    let format = [Format::Int8, Format::Fp16]
        .into_iter()
        .find(|format| format.precision_codes() == precisions)
        .ok_or_else(|| Violation::unsupported(format!("precision codes {precisions:?}")))?;
    let pointwise = [DATAIN_WIDTH, WEIGHT_WIDTH, WEIGHT_HEIGHT, X_STRIDE, Y_STRIDE];
    program.require("unsupported", &pointwise.map(|field| (field, 1)))?;
    program.require("unsupported", &[(REUSE_AND_FC_BANK, 0)])?;
    match words {
        [.., BEFORE_START, START] => {}
        [.., BEFORE_START, START_WITH_RDMA] => {
            program.require("unsupported", &[(MRDMA_DISABLE, 1), (ERDMA_DISABLE, 1)])?;
        }
        _ => return Err(Violation::unsupported("the program does not start a task".into())),
    }

    let m = program.get(DATAIN_HEIGHT)?;
    let (k, n) = (program.get(DATAIN_CHANNEL)?, program.get(WEIGHT_KERNELS)?);
    program.check_sizes(format, m, k, n)?;
    Banks { data: program.get(DATA_BANK)?, weight: program.get(WEIGHT_BANK)? }
        .check(format, m, k)?;
    program.check_strides(format, m, k, n)?;
    let row_bytes = k * format.bytes();
    Ok(Footprint { a_bytes: m * row_bytes, b_bytes: n * row_bytes, c_bytes: m * n * 4 })
}

/// The registers as a program leaves them.
struct Written<'a>(&'a [u64]);

impl Written<'_> {
    fn get(&self, field: Field) -> Result<usize, Violation> {
        let last = self.0.iter().rev().find_map(|&word| written(word, field.register));
        last.map(|bits| (bits >> field.low_bit & field.largest) as usize)
            .ok_or_else(|| Violation::unsupported(format!("{} is never written", field.name)))
    }

    fn require(&self, rule: &'static str, fields: &[(Field, usize)]) -> Result<(), Violation> {
        fields.iter().try_for_each(|&(field, expected)| match self.get(field)? {
            value if value == expected => Ok(()),
            value => Err(Violation {
                rule,
                detail: format!("{} is {value}, not {expected}", field.name),
            }),
        })
    }

    /// Every block has its own copy of the shape, and hangs if they differ.
    fn check_sizes(&self, format: Format, m: usize, k: usize, n: usize) -> Result<(), Violation> {
        let aligned = k.is_multiple_of(K_STEP) && n.is_multiple_of(format.group());
        if m == 0 || k == 0 || !(1..=MAX_COLUMNS).contains(&n) || !aligned {
            return Err(Violation::field_range(format!("no {format:?} task can be {m}x{k}x{n}")));
        }
        let (precision, _) = format.precision_codes();
        let all = |fields: &[Field], value| {
            fields.iter().try_for_each(|&field| self.require("field-range", &[(field, value)]))
        };
        all(&[DATAOUT_ATOMICS, DMA_HEIGHT], m)?;
        all(&[DATAOUT_HEIGHT, CUBE_HEIGHT, WDMA_HEIGHT], m - 1)?;
        all(&[DMA_CHANNEL], k)?;
        all(&[DATAIN_CHANNEL_REAL], k - 1)?;
        all(&[DATAOUT_CHANNEL, CUBE_ORIG_CHANNEL, CUBE_CHANNEL, WDMA_CHANNEL], n - 1)?;
        all(&[WEIGHT_BYTES_PER_KERNEL], k * format.bytes())?;
        all(&[WEIGHT_BYTES], n * k * format.bytes())?;
        all(&[DATA_ENTRIES], entries_per_row(format, k))?;
        all(&[SIZE_E_0, SIZE_E_1, SIZE_E_2], format.group() * 4 / ATOM - 1)?;
        all(
            &[CNA_PROC_PRECISION, CORE_PROC_PRECISION, DPU_IN_PRECISION, DPU_PROC_PRECISION],
            precision,
        )
    }

    /// With any other strides, A or C would not be the dense block that the footprint claims.
    fn check_strides(&self, format: Format, m: usize, k: usize, n: usize) -> Result<(), Violation> {
        let (line, surface, atom_step, notch) = if self.get(GROUP_LINE_OFF)? == 1 {
            (k * format.bytes() / ATOM, 0, 1, n * 4 / ATOM - 1)
        } else {
            (4, m.wrapping_sub(4) & SURF_STRIDE.largest as usize, m, 0)
        };
        self.require(
            "surface-stride",
            &[
                (LINE_STRIDE, line),
                (SURF_STRIDE, surface),
                (DST_SURF_ATOMS, atom_step),
                (SURFACE_ADD_ATOMS, atom_step * format.group() * 4 / ATOM),
                (NOTCH_0, notch),
                (NOTCH_1, notch),
            ],
        )
    }
}

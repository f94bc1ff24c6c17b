//! The product that a program's registers describe.

use std::time::Duration;

use super::cube::{ATOM, Cube};
use super::program::*;
use crate::memory::Span;
use crate::violation::{Check, Violation, require};

const BANKS: usize = 12;
const BANK_BYTES: usize = 32 << 10;
const ENTRY_BYTES: usize = 64;

/// The types of the operands and of the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Precision {
    Int4ToInt16,
    Int8ToInt32,
    Fp16ToFp16,
    Fp16ToFp32,
}

impl Precision {
    fn decode(program: &Program) -> Result<Self, Violation> {
        let (input, output) = (program.bits(CONV_CON1, 6, 4), program.bits(DATA_FORMAT, 31, 29));
        let repeats = [
            program.bits(CONV_CON1, 9, 7),
            program.bits(MISC_CFG, 10, 8),
            program.bits(DATA_FORMAT, 28, 26),
            program.bits(DATA_FORMAT, 2, 0),
        ];
        require!(repeats == [input; 4], FieldRange, "precision {input} is repeated as {repeats:?}");
        match (input, output, program.bits(OUT_CVT_SCALE, 16, 16)) {
            (6, 1, 0) => Ok(Self::Int4ToInt16),
            (0, 4, 0) => Ok(Self::Int8ToInt32),
            (2, 2, 1) => Ok(Self::Fp16ToFp16),
            (2, 5, 0) => Ok(Self::Fp16ToFp32),
            _ => Err(Check::Unsupported.broken(format!("precision {input} to {output}"))),
        }
    }

    pub fn is_float(self) -> bool {
        self.input_bits() == 16
    }

    fn input_bits(self) -> usize {
        match self {
            Self::Int4ToInt16 => 4,
            Self::Int8ToInt32 => 8,
            Self::Fp16ToFp16 | Self::Fp16ToFp32 => 16,
        }
    }

    pub(super) fn output_bytes(self) -> usize {
        if matches!(self, Self::Int4ToInt16 | Self::Fp16ToFp16) { 2 } else { 4 }
    }

    /// The columns of B in a kernel group.
    pub(super) fn group(self) -> usize {
        256 / self.input_bits()
    }
}

/// C = A * B, where A has `k` columns and C has `n`.
pub(crate) struct Task {
    pub precision: Precision,
    pub k: usize,
    pub n: usize,
    pub has_plain_rows: bool,
    pub(super) a: Cube,
    pub b: Span,
    pub(super) c: Cube,
    pub data_banks: usize,
    pub weight_banks: usize,
    /// The bank entries that one line of A takes.
    entries: usize,
}

impl Task {
    pub(super) fn decode(program: &Program) -> Result<Self, Violation> {
        let precision = Precision::decode(program)?;
        let (width, height) = (program.bits(DATA_SIZE0, 26, 16), program.bits(DATA_SIZE0, 10, 0));
        let (k, n) = (program.bits(DATA_SIZE1, 15, 0), program.get(WEIGHT_SIZE2) & 0xffff);
        require!(
            width * height * k * n > 0 && k % 32 == 0 && n % precision.group() == 0 && n <= 8192,
            FieldRange,
            "{width}x{height} rows, K = {k} and N = {n} are no shape for {precision:?}"
        );
        let row_bytes = k * precision.input_bits() / 8;
        let weights = program.get(WEIGHT_ADDR);
        let task = Self {
            precision,
            k,
            n,
            has_plain_rows: program.bits(CONV_CON1, 29, 29) == 1,
            a: input_cube(program, width, height, row_bytes),
            b: weights..weights + n * row_bytes,
            c: output_cube(program, width, height, n, precision)?,
            data_banks: program.bits(CBUF_CON0, 3, 0),
            weight_banks: program.bits(CBUF_CON0, 7, 4),
            entries: (width * row_bytes).div_ceil(ENTRY_BYTES),
        };
        task.check_repeated_sizes(program)?;
        let addresses = [task.a.address, task.b.start, task.c.address];
        require!(
            addresses.iter().all(|address| address % ATOM == 0),
            Unsupported,
            "the operands at {addresses:x?} are not aligned to atoms"
        );
        Ok(task)
    }

    /// Each block has its own copy of the sizes, and they hang if they disagree.
    fn check_repeated_sizes(&self, program: &Program) -> Result<(), Violation> {
        let (x, y, k, n) = (self.a.width, self.a.height, self.k, self.n);
        let halves = |high: usize, low: usize| high << 16 | low;
        let expected = [
            (DATA_SIZE0, halves(x, y)),
            (DATA_SIZE1, halves(k - 1, k)),
            (DATA_SIZE2, x),
            (DATA_SIZE3, x * y),
            (WEIGHT_SIZE0, self.b.len()),
            (WEIGHT_SIZE1, self.a.row_bytes()),
            (CBUF_CON1, self.entries),
            (FC_DATA_SIZE0, halves(x, y)),
            (FC_DATA_SIZE1, k),
            (DATAOUT_SIZE_0, halves(y - 1, x - 1)),
            (DATAOUT_SIZE_1, n - 1),
            (DATA_CUBE_WIDTH, x - 1),
            (DATA_CUBE_HEIGHT, y - 1),
            (DATA_CUBE_CHANNEL, halves(n - 1, n - 1)),
            (WDMA_SIZE_0, n - 1),
            (WDMA_SIZE_1, halves(y - 1, x - 1)),
        ];
        let rdma =
            [(RDMA_CUBE_WIDTH, x - 1), (RDMA_CUBE_HEIGHT, y - 1), (RDMA_CUBE_CHANNEL, n - 1)];
        for &(offset, value) in expected.iter().chain(rdma.iter().filter(|_| program.uses_rdma)) {
            let found = program.get(offset);
            require!(found == value, FieldRange, "{offset:#x} is {found:#x}, not {value:#x}");
        }
        Ok(())
    }

    /// The hardware checks none of these rules, and completes with wrong numbers.
    pub fn check_banks(&self) -> Result<(), Violation> {
        let (data, weight, group) = (self.data_banks, self.weight_banks, 32 * self.k);
        let split = || format!("{data} data and {weight} weight banks at K = {}", self.k);
        require!(data + weight == BANKS && data > 0 && weight > 0, BankSum, "{}", split());
        let rows = self.a.rows();
        require!(self.resident_rows() >= rows, DataBanks, "{rows} rows overflow {}", split());
        require!(group <= weight * BANK_BYTES, WeightBanks, "a group overflows {}", split());
        let half = BANK_BYTES / 2;
        let roomy = (weight >= 2 || group <= half)
            && (group % BANK_BYTES == 0 || group + half <= weight * BANK_BYTES);
        require!(roomy, WeightMargin, "{} leave too little spare", split());
        // Seen at K = 1120 and 1376. At 1024 and 2048 a group is a whole number of banks, and works.
        let straddles = weight == 2 && group > BANK_BYTES && group % BANK_BYTES != 0;
        require!(!straddles || self.precision.is_float(), WeightMargin, "{} hang", split());
        Ok(())
    }

    /// How many rows come out right, given the split of the banks.
    pub fn sound_rows(&self) -> usize {
        match self.check_banks() {
            Ok(()) => self.a.rows(),
            Err(violation) if violation.check == Check::DataBanks => self.resident_rows(),
            Err(_) => 0,
        }
    }

    fn resident_rows(&self) -> usize {
        self.data_banks * BANK_BYTES / ENTRY_BYTES / self.entries * self.a.width
    }

    pub fn streams_weights(&self) -> bool {
        self.b.len() > self.weight_banks * BANK_BYTES
    }

    /// Whether it goes wrong on a core that `is_upset`. An fp16 or int4 task of over 8128 columns is
    /// itself right, but upsets its core for the next int8 task.
    pub fn meets(&self, is_upset: &mut bool) -> bool {
        if self.precision == Precision::Int8ToInt32 {
            return std::mem::take(is_upset);
        }
        *is_upset |= self.n > 8128;
        false
    }

    /// The weights stream at 11 GB/s, and a core takes in 1024 bytes of products each cycle. Plain
    /// rows of results slow it once they pass 4 KiB, to half its speed at 32 KiB.
    pub fn modelled_time(&self, clock_hz: usize) -> Duration {
        let bytes = self.b.len() as f64;
        let cycles = bytes * self.a.rows() as f64 / 1024.0;
        let excess =
            if self.has_plain_rows { self.c.row_bytes().saturating_sub(4 << 10) } else { 0 };
        let slowdown = 1.0 + excess as f64 / f64::from(28 << 10);
        Duration::from_secs_f64(slowdown * (bytes / 11e9 + cycles / clock_hz as f64))
    }
}

fn input_cube(program: &Program, width: usize, height: usize, row_bytes: usize) -> Cube {
    let stride = program.get(LINE_STRIDE);
    let grouped = program.bits(CONV_CON1, 29, 29) == 0;
    let (line, base) = if grouped { (stride / 4, stride) } else { (stride, width) };
    // The surface stride is a signed 28-bit number. A negative sum leaves every buffer.
    let surface = (base + program.get(SURF_STRIDE)) % (1 << 28);
    Cube {
        address: program.get(FEATURE_DATA_ADDR),
        width,
        height,
        line_step: line * ATOM,
        atoms: row_bytes / ATOM,
        group: 1,
        enabled: 1,
        atom_step: ATOM,
        group_step: surface * ATOM,
    }
}

fn output_cube(
    program: &Program,
    width: usize,
    height: usize,
    n: usize,
    precision: Precision,
) -> Result<Cube, Violation> {
    let notch = program.bits(DATA_CUBE_NOTCH, 12, 0);
    let notches = program.get(DATA_CUBE_NOTCH);
    require!(notches == notch << 16 | notch, Unsupported, "the notches {notches:#x} differ");
    let sizes = [2, 5, 8].map(|low| program.bits(BS_OW_CFG, low + 2, low));
    require!(sizes == [sizes[0]; 3], Unsupported, "the output sizes {sizes:?} differ");
    Ok(Cube {
        address: program.get(DST_BASE_ADDR),
        width,
        height,
        line_step: (width + notch) * ATOM,
        atoms: n * precision.output_bytes() / ATOM,
        group: precision.group() * precision.output_bytes() / ATOM,
        enabled: sizes[0] + 1,
        atom_step: program.get(DST_SURF_STRIDE),
        group_step: program.get(SURFACE_ADD),
    })
}

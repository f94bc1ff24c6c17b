//! The on-chip buffer, whose twelve banks a task divides between A and B.
//!
//! All of A stays resident while B streams through, one kernel group at a time. The hardware checks
//! none of this: a task that does not fit finishes with wrong numbers, or hangs.

use super::{Dialect, Format, Matmul, Violation};

const BANKS: usize = 12;
const BANK_BYTES: usize = 32 * 1024;
const ENTRY_BYTES: usize = 64;

/// The entries that one row of A takes.
pub fn entries_per_row(format: Format, k: usize) -> usize {
    (k * format.bytes()).div_ceil(ENTRY_BYTES)
}

/// The banks that a kernel group needs if it is to stream safely, by reports from boards.
///
/// A group of whole banks fits exactly, but a lone bank may be only half full. Any other group
/// needs half a bank spare. If it is over one bank it needs a third, since K = 1120 and K = 1376
/// hang with two.
fn fewest_weight_banks(group_bytes: usize) -> usize {
    if group_bytes.is_multiple_of(BANK_BYTES) {
        return (group_bytes / BANK_BYTES).max(2);
    }
    let with_margin = (group_bytes + BANK_BYTES / 2).div_ceil(BANK_BYTES);
    if group_bytes > BANK_BYTES { with_margin.max(3) } else { with_margin }
}

impl Matmul {
    /// The most columns that would stay in this task's weight banks, so that none is streamed.
    pub(crate) fn resident_columns(&self) -> usize {
        let group = self.format.group();
        Banks::of(self).weight * BANK_BYTES / (group * self.k * self.format.bytes()) * group
    }
}

impl Format {
    /// The most rows of depth `k` that fit beside a kernel group, under a dialect's split.
    pub(crate) fn most_rows(self, dialect: Dialect, k: usize) -> usize {
        let row_bytes = k * self.bytes();
        let data = BANKS - fewest_weight_banks(self.group() * row_bytes).max(2);
        match dialect {
            Dialect::RowMajor { scheduled: false } => {
                BANK_BYTES / ENTRY_BYTES / entries_per_row(self, k)
            }
            Dialect::RowMajor { scheduled: true } => data / (row_bytes / 512) * 64,
            Dialect::CubeRdma => {
                (data - usize::from(self == Self::Int8)) * BANK_BYTES / row_bytes / 4 * 4
            }
        }
    }
}

/// How many banks each operand gets.
#[derive(Clone, Copy, Debug)]
pub struct Banks {
    pub data: usize,
    pub weight: usize,
}

impl Banks {
    /// The split that the dialect's proven generator makes.
    pub fn of(&Matmul { format, dialect, m, k, .. }: &Matmul) -> Self {
        let row_bytes = k * format.bytes();
        let data = match dialect {
            Dialect::RowMajor { scheduled: false } => 1,
            Dialect::RowMajor { scheduled: true } => row_bytes / 512 * m.div_ceil(64),
            // An int8 row can waste half an entry, which the spare bank absorbs.
            Dialect::CubeRdma => {
                (m * row_bytes).div_ceil(BANK_BYTES) + usize::from(format == Format::Int8)
            }
        };
        Self { data, weight: BANKS.saturating_sub(data) }
    }

    /// Checks that `m` rows of depth `k`, and one kernel group, fit.
    pub fn check(self, format: Format, m: usize, k: usize) -> Result<(), Violation> {
        let Self { data, weight } = self;
        let broken = |rule, what: &str| {
            let detail =
                format!("{what} ({m} rows, K = {k}, {data} data and {weight} weight banks)");
            Err(Violation { rule, detail })
        };
        let group_bytes = format.group() * k * format.bytes();
        if data + weight != BANKS || data == 0 || weight == 0 {
            broken("bank-sum", "the operands must share all twelve banks")
        } else if m * entries_per_row(format, k) * ENTRY_BYTES > data * BANK_BYTES {
            broken("data-banks", "the rows overflow their banks")
        } else if group_bytes > weight * BANK_BYTES {
            broken("weight-banks", "a kernel group overflows its banks")
        } else if weight < fewest_weight_banks(group_bytes) {
            broken("weight-margin", "a kernel group leaves too little of its banks spare")
        } else {
            Ok(())
        }
    }
}

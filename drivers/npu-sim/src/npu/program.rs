//! Command words, and the registers that they fill.

use crate::violation::{Violation, require};

pub(super) const CONV_CON1: usize = 0x100c;
pub(super) const CONV_CON2: usize = 0x1010;
pub(super) const DATA_SIZE0: usize = 0x1020;
pub(super) const DATA_SIZE1: usize = 0x1024;
pub(super) const DATA_SIZE2: usize = 0x1028;
pub(super) const DATA_SIZE3: usize = 0x102c;
pub(super) const WEIGHT_SIZE0: usize = 0x1030;
pub(super) const WEIGHT_SIZE1: usize = 0x1034;
pub(super) const WEIGHT_SIZE2: usize = 0x1038;
pub(super) const CBUF_CON0: usize = 0x1040;
pub(super) const CBUF_CON1: usize = 0x1044;
pub(super) const FEATURE_DATA_ADDR: usize = 0x1070;
pub(super) const LINE_STRIDE: usize = 0x107c;
pub(super) const SURF_STRIDE: usize = 0x1080;
pub(super) const FC_DATA_SIZE0: usize = 0x1084;
pub(super) const FC_DATA_SIZE1: usize = 0x1088;
pub(super) const WEIGHT_ADDR: usize = 0x1110;
pub(super) const MISC_CFG: usize = 0x3010;
pub(super) const DATAOUT_SIZE_0: usize = 0x3014;
pub(super) const DATAOUT_SIZE_1: usize = 0x3018;
pub(super) const DATA_FORMAT: usize = 0x4010;
pub(super) const DST_BASE_ADDR: usize = 0x4020;
pub(super) const DST_SURF_STRIDE: usize = 0x4024;
pub(super) const DATA_CUBE_WIDTH: usize = 0x4030;
pub(super) const DATA_CUBE_HEIGHT: usize = 0x4034;
pub(super) const DATA_CUBE_NOTCH: usize = 0x4038;
pub(super) const DATA_CUBE_CHANNEL: usize = 0x403c;
pub(super) const BS_OW_CFG: usize = 0x4050;
pub(super) const WDMA_SIZE_0: usize = 0x4058;
pub(super) const WDMA_SIZE_1: usize = 0x405c;
pub(super) const OUT_CVT_SCALE: usize = 0x4084;
pub(super) const SURFACE_ADD: usize = 0x40c0;
pub(super) const RDMA_CUBE_WIDTH: usize = 0x500c;
pub(super) const RDMA_CUBE_HEIGHT: usize = 0x5010;
pub(super) const RDMA_CUBE_CHANNEL: usize = 0x5014;
const RDMA_ERDMA_CFG: usize = 0x5034;
const RDMA_FEATURE_MODE: usize = 0x5044;

const ANY: usize = 0xffff_ffff;

/// The registers that a task must write: the first one's offset, how many follow each other, the
/// bits that may vary, and the value of the other bits in a plain matrix product.
const REGISTERS: &[(usize, usize, usize, usize)] = &[
    (CONV_CON1, 1, 0x2000_03f0, 0),
    (CONV_CON2, 1, 0x3ff0, 0),
    (0x1014, 1, 0, 9), // strides of one
    (DATA_SIZE0, 6, ANY, 0),
    (WEIGHT_SIZE2, 1, 0xffff, 0x0101_0000), // a 1x1 kernel
    (CBUF_CON0, 1, 0xff, 0),
    (CBUF_CON1, 1, ANY, 0),
    (0x104c, 1, 0, 0xb),      // signed input, conversion bypassed
    (0x1050, 4, 0, 0x1_0000), // conversion scales
    (0x1060, 3, 0, 0),        // no fully connected mode, no padding
    (FEATURE_DATA_ADDR, 1, ANY, 0),
    (0x1074, 1, 0, 0),
    (0x1078, 1, 0, 0xf_000f), // burst lengths
    (LINE_STRIDE, 2, 0xfff_ffff, 0),
    (FC_DATA_SIZE0, 2, ANY, 0),
    (0x1100, 2, 0, 0), // no weight decompression
    (WEIGHT_ADDR, 1, ANY, 0),
    (0x1140, 18, 0, 0),
    (MISC_CFG, 1, 0x701, 0),
    (DATAOUT_SIZE_0, 2, ANY, 0),
    (0x301c, 1, 0, 0), // no truncation
    (0x3030, 1, 0, 0),
    (0x4004, 1, 0, 0xe),   // ping-pong register sets
    (0x400c, 1, 0, 0x1e4), // output to memory
    (DATA_FORMAT, 1, 0xfc00_0007, 0),
    (0x4014, 1, 0, 0),
    (DST_BASE_ADDR, 1, ANY, 0),
    (DST_SURF_STRIDE, 1, ANY - 15, 0),
    (DATA_CUBE_WIDTH, 4, ANY, 0),
    (0x4040, 1, 0, 0x53), // bias stage bypassed
    (0x4044, 3, 0, 0),
    (BS_OW_CFG, 1, 0x7fe, 0),
    (0x4054, 1, 0, 0),
    (WDMA_SIZE_0, 2, ANY, 0),
    (0x4060, 1, 0, 0x53), // normalisation stage bypassed
    (0x4064, 3, 0, 0),
    (0x4070, 1, 0, 0x383), // element-wise stage bypassed
    (0x4074, 1, 0, 0),
    (0x4078, 1, 0, 1),
    (0x407c, 2, 0, 0),
    (OUT_CVT_SCALE, 1, 0x1_0000, 1),
    (0x4088, 1, 0, 0),
    (0x4090, 8, 0, 0),
    (SURFACE_ADD, 1, ANY - 15, 0),
    (0x40c4, 1, 0, 0),
    (0x4100, 12, 0, 0), // no lookup table
    // The DPU's reader, which matters only if the start word names it.
    (0x5004, 1, 0, 0xe),
    (RDMA_CUBE_WIDTH, 3, ANY, 0),
    (0x5018, 3, 0, 0),
    (0x5028, 2, 0, 0),
    (RDMA_ERDMA_CFG, 1, 1, 0),
    (0x5038, 1, 0, 0),
    (0x5040, 1, 0, 0),
    (RDMA_FEATURE_MODE, 1, 0x18, 0x7800),
    (0x5048, 2, 0, 0),
    (0x5064, 1, 0, 0),
    (0x5068, 1, 0, 0x0101_0101),
    (0x506c, 1, 0, 0),
];

const START: usize = 0x0d;
const START_WITH_RDMA: usize = 0x1d;

/// The words that the NPU fetches for a value of its amount register.
pub(super) fn fetched_words(amount: usize) -> usize {
    2 * ((amount & 0xffff) + 1)
}

/// A command word's target, offset and value.
fn split(word: &[u8; 8]) -> (usize, usize, usize) {
    let word = usize::from_le_bytes(*word);
    (word >> 48, word & 0xffff, word >> 16 & ANY)
}

/// Where a program says that the next one is.
pub(super) struct Link {
    pub address: usize,
    pub amount: usize,
}

/// The registers as one program leaves them. Nothing carries over from an earlier one.
pub(super) struct Program {
    /// By block, then by offset within it.
    values: [[Option<u32>; 0x80]; 6],
    pub link: Option<Link>,
    pub uses_rdma: bool,
}

impl Program {
    pub fn parse(bytes: &[u8]) -> Result<Self, Violation> {
        let words = bytes.as_chunks::<8>().0;
        require!(words.len() > 4, Program, "only {} words were fetched", words.len());
        let (writes, trailer) = words.split_at(words.len() - 4);
        let trailer: [_; 4] = std::array::from_fn(|index| split(&trailer[index]));
        let [
            link @ ((0, 0, 0) | (0x101, 0x10, _)),
            (0x101, 0x14, amount),
            (0x41, 0, 0),
            (0x81, 8, start),
        ] = trailer
        else {
            let detail = format!("the {} words fetched do not end in a trailer", words.len());
            return Err(crate::Check::Program.broken(detail));
        };
        let mut program = Self {
            values: [[None; 0x80]; 6],
            link: (link.0 != 0).then_some(Link { address: link.2, amount }),
            uses_rdma: start == START_WITH_RDMA,
        };
        for word in writes {
            program.apply(split(word))?;
        }
        require!(start == START || program.uses_rdma, Program, "the start word is {start:#x}");
        program.check_constants()?;
        Ok(program)
    }

    fn apply(&mut self, (target, offset, value): (usize, usize, usize)) -> Result<(), Violation> {
        let block = match target {
            0 if offset == 0 => return Ok(()),
            0x0201 => Some(1),
            0x0801 => Some(3),
            0x1001 => Some(4),
            0x2001 => Some(5),
            _ => None,
        };
        require!(
            block == Some(offset >> 12),
            Program,
            "register {offset:#x} is written through target {target:#x}"
        );
        let known = REGISTERS.iter().any(|&(first, count, ..)| {
            (first..first + 4 * count).contains(&offset) && offset % 4 == 0
        });
        require!(known, Unsupported, "register {offset:#x} has no part in a matrix product");
        self.values[offset >> 12][(offset & 0xfff) / 4] = u32::try_from(value).ok();
        Ok(())
    }

    fn check_constants(&self) -> Result<(), Violation> {
        require!(
            self.bits(CBUF_CON0, 13, 12) == 0,
            OnChipState,
            "the task reuses operands that an earlier one left in the banks"
        );
        let needed = REGISTERS.iter().filter(|(first, ..)| *first < 0x5000 || self.uses_rdma);
        for &(first, count, variable, constant) in needed {
            for offset in (first..).step_by(4).take(count) {
                let value = self.get(offset);
                require!(self.written(offset).is_some(), OnChipState, "{offset:#x} is not written");
                require!(value & !variable == constant, Unsupported, "{offset:#x} is {value:#x}");
            }
        }
        let idle = self.bits(RDMA_FEATURE_MODE, 4, 4) == 1 && self.get(RDMA_ERDMA_CFG) == 1;
        require!(!self.uses_rdma || idle, Program, "the DPU's reader would wait for ever");
        Ok(())
    }

    fn written(&self, offset: usize) -> Option<u32> {
        self.values[offset >> 12][(offset & 0xfff) / 4]
    }

    pub fn get(&self, offset: usize) -> usize {
        self.written(offset).unwrap_or(0) as usize
    }

    /// The field from bit `high` down to bit `low`.
    pub fn bits(&self, offset: usize, high: u32, low: u32) -> usize {
        self.get(offset) >> low & ((2 << (high - low)) - 1)
    }
}

//! The RK3588 NPU's registers, under the names that Mesa gives them.
//!
//! Only the fields that a matrix product sets or checks are listed.

/// A register, by its offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Register(pub u16);

impl Register {
    /// The target that routes a command word to this register's block.
    pub fn target(self) -> u16 {
        match self.0 >> 12 {
            0 => 0x0101, // PC, which fetches commands
            1 => 0x0201, // CNA, which loads both operands into the on-chip buffer
            3 => 0x0801, // CORE, which multiplies
            4 => 0x1001, // DPU, which writes the result
            _ => 0x2001, // DPU_RDMA, which would read a bias
        }
    }
}

/// Some bits of a register.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub name: &'static str,
    pub register: Register,
    pub low_bit: u32,
    /// The largest value that fits.
    pub largest: u32,
}

/// `REGISTER = offset { FIELD high:low, ... }`
macro_rules! registers {
    ($($register:ident = $offset:literal { $($field:ident $high:literal : $low:literal),* })*) => {$(
        pub const $register: Register = Register($offset);
        $(pub const $field: Field = Field {
            name: stringify!($field),
            register: $register,
            low_bit: $low,
            largest: u32::MAX >> (31 - ($high - $low)),
        };)*
    )*};
}

registers! {
    PC_BASE_ADDRESS = 0x0010 {}
    PC_REGISTER_AMOUNTS = 0x0014 {}

    CONV_CON1 = 0x100C { GROUP_LINE_OFF 29:29, CNA_PROC_PRECISION 9:7, CNA_IN_PRECISION 6:4 }
    CONV_CON2 = 0x1010 { FEATURE_GRAINS 13:4 }
    CONV_CON3 = 0x1014 { Y_STRIDE 5:3, X_STRIDE 2:0 }
    DATA_SIZE0 = 0x1020 { DATAIN_WIDTH 26:16, DATAIN_HEIGHT 10:0 }
    DATA_SIZE1 = 0x1024 { DATAIN_CHANNEL_REAL 29:16, DATAIN_CHANNEL 15:0 }
    DATA_SIZE2 = 0x1028 { DATAOUT_WIDTH 10:0 }
    DATA_SIZE3 = 0x102C { DATAOUT_ATOMICS 21:0 }
    WEIGHT_SIZE0 = 0x1030 { WEIGHT_BYTES 31:0 }
    WEIGHT_SIZE1 = 0x1034 { WEIGHT_BYTES_PER_KERNEL 18:0 }
    WEIGHT_SIZE2 = 0x1038 { WEIGHT_WIDTH 28:24, WEIGHT_HEIGHT 20:16, WEIGHT_KERNELS 13:0 }
    CBUF_CON0 = 0x1040 { REUSE_AND_FC_BANK 13:8, WEIGHT_BANK 7:4, DATA_BANK 3:0 }
    CBUF_CON1 = 0x1044 { DATA_ENTRIES 13:0 }
    CVT_CON0 = 0x104C { DATA_SIGN 3:3, CVT_TYPE 1:1, CVT_BYPASS 0:0 }
    CVT_CON1 = 0x1050 { CVT_SCALE0 31:16 }
    CVT_CON2 = 0x1054 { CVT_SCALE1 31:16 }
    CVT_CON3 = 0x1058 { CVT_SCALE2 31:16 }
    CVT_CON4 = 0x105C { CVT_SCALE3 31:16 }
    FC_CON0 = 0x1060 {}
    PAD_CON0 = 0x1068 {}
    FEATURE_DATA_ADDR = 0x1070 {}
    FC_CON2 = 0x1074 {}
    DMA_CON0 = 0x1078 { WEIGHT_BURST_LEN 19:16, DATA_BURST_LEN 3:0 }
    DMA_CON1 = 0x107C { LINE_STRIDE 27:0 }
    DMA_CON2 = 0x1080 { SURF_STRIDE 27:0 }
    FC_DATA_SIZE0 = 0x1084 { DMA_WIDTH 29:16, DMA_HEIGHT 10:0 }
    FC_DATA_SIZE1 = 0x1088 { DMA_CHANNEL 15:0 }
    DCOMP_CTRL = 0x1100 {}
    DCOMP_REGNUM = 0x1104 {}
    DCOMP_ADDR0 = 0x1110 {}
    DCOMP_AMOUNT0 = 0x1140 {}
    PAD_CON1 = 0x1184 {}

    MISC_CFG = 0x3010 { CORE_PROC_PRECISION 10:8, QD_EN 0:0 }
    DATAOUT_SIZE_0 = 0x3014 { DATAOUT_HEIGHT 31:16 }
    DATAOUT_SIZE_1 = 0x3018 { DATAOUT_CHANNEL 15:0 }
    CLIP_TRUNCATE = 0x301C {}
    CORE_UNDOCUMENTED = 0x3030 {}

    DPU_S_POINTER = 0x4004 { POINTER_PP_MODE 3:3, EXECUTER_PP_EN 2:2, POINTER_PP_EN 1:1 }
    FEATURE_MODE_CFG = 0x400C { BURST_LEN 8:5, OUTPUT_MODE 2:1 }
    DATA_FORMAT = 0x4010 { OUT_PRECISION 31:29, DPU_IN_PRECISION 28:26, DPU_PROC_PRECISION 2:0 }
    OFFSET_PEND = 0x4014 {}
    DST_BASE_ADDR = 0x4020 {}
    DST_SURF_STRIDE = 0x4024 { DST_SURF_ATOMS 31:4 }
    DATA_CUBE_WIDTH = 0x4030 {}
    DATA_CUBE_HEIGHT = 0x4034 { CUBE_HEIGHT 12:0 }
    DATA_CUBE_NOTCH_ADDR = 0x4038 { NOTCH_1 28:16, NOTCH_0 12:0 }
    DATA_CUBE_CHANNEL = 0x403C { CUBE_ORIG_CHANNEL 28:16, CUBE_CHANNEL 12:0 }
    BS_CFG = 0x4040 { BS_RELU_BYPASS 6:6, BS_MUL_BYPASS 4:4, BS_ALU_BYPASS 1:1, BS_BYPASS 0:0 }
    BS_ALU_CFG = 0x4044 {}
    BS_RELUX_CMP = 0x404C {}
    BS_OW_CFG = 0x4050 { SIZE_E_2 10:8, SIZE_E_1 7:5, SIZE_E_0 4:2, OD_BYPASS 1:1 }
    BS_OW_OP = 0x4054 {}
    WDMA_SIZE_0 = 0x4058 { WDMA_CHANNEL 12:0 }
    WDMA_SIZE_1 = 0x405C { WDMA_HEIGHT 28:16 }
    BN_CFG = 0x4060 { BN_RELU_BYPASS 6:6, BN_MUL_BYPASS 4:4, BN_ALU_BYPASS 1:1, BN_BYPASS 0:0 }
    BN_ALU_CFG = 0x4064 {}
    BN_RELUX_CMP = 0x406C {}
    EW_CFG = 0x4070 {
        EW_RELU_BYPASS 9:9, EW_OP_CVT_BYPASS 8:8, EW_LUT_BYPASS 7:7, EW_OP_BYPASS 1:1, EW_BYPASS 0:0
    }
    EW_CVT_OFFSET = 0x4074 {}
    EW_CVT_SCALE = 0x4078 { EW_SCALE 15:0 }
    EW_RELUX_CMP = 0x407C {}
    OUT_CVT_OFFSET = 0x4080 {}
    OUT_CVT_SCALE = 0x4084 { OUT_SCALE 15:0 }
    OUT_CVT_SHIFT = 0x4088 {}
    EW_OP_VALUE_0 = 0x4090 {}
    EW_OP_VALUE_7 = 0x40AC {}
    SURFACE_ADD = 0x40C0 { SURFACE_ADD_ATOMS 31:4 }
    DPU_UNDOCUMENTED = 0x40C4 {}
    LUT_FIRST = 0x4100 {}
    LUT_LAST = 0x412C {}

    RDMA_S_POINTER = 0x5004 { RDMA_POINTER_PP_MODE 3:3, RDMA_EXECUTER_PP_EN 2:2, RDMA_POINTER_PP_EN 1:1 }
    RDMA_DATA_CUBE_WIDTH = 0x500C {}
    RDMA_DATA_CUBE_HEIGHT = 0x5010 { RDMA_HEIGHT 12:0 }
    RDMA_DATA_CUBE_CHANNEL = 0x5014 { RDMA_CHANNEL 12:0 }
    RDMA_SRC_BASE_ADDR = 0x5018 {}
    RDMA_BS_BASE_ADDR = 0x5020 {}
    RDMA_NRDMA_CFG = 0x5028 {}
    RDMA_BN_BASE_ADDR = 0x502C {}
    RDMA_ERDMA_CFG = 0x5034 { ERDMA_DISABLE 0:0 }
    RDMA_EW_BASE_ADDR = 0x5038 {}
    RDMA_EW_SURF_STRIDE = 0x5040 {}
    RDMA_FEATURE_MODE_CFG = 0x5044 { RDMA_BURST_LEN 14:11, MRDMA_DISABLE 4:4 }
    RDMA_SRC_DMA_CFG = 0x5048 {}
    RDMA_SURF_NOTCH = 0x504C {}
    RDMA_PAD_CFG = 0x5064 {}
    RDMA_WEIGHT = 0x5068 { E_WEIGHT 31:24, N_WEIGHT 23:16, B_WEIGHT 15:8, M_WEIGHT 7:0 }
    RDMA_EW_SURF_NOTCH = 0x506C {}
}

/// A command word.
pub const fn command(target: u16, offset: u16, value: u32) -> u64 {
    (target as u64) << 48 | (value as u64) << 16 | offset as u64
}

/// The command that sets a register.
pub fn write(register: Register, value: u32) -> u64 {
    command(register.target(), register.0, value)
}

/// The value in a command, if the command sets `register`.
pub fn written(word: u64, register: Register) -> Option<u32> {
    let value = (word >> 16 & 0xFFFF_FFFF) as u32;
    (word == write(register, value)).then_some(value)
}

/// Does nothing.
pub const NO_OPERATION: u64 = 0;
/// Precedes the start command in every known program.
pub const BEFORE_START: u64 = command(0x0041, 0, 0);
/// Starts CNA, CORE and DPU.
pub const START: u64 = command(0x0081, 0x0008, 0b0_1101);
/// Starts DPU_RDMA as well.
pub const START_WITH_RDMA: u64 = command(0x0081, 0x0008, 0b1_1101);

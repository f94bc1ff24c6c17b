//! From a task to its command words.
//!
//! The order and the values are those of programs that have run on boards. Every register is
//! written every time, since old values survive from other jobs and other processes.

use super::banks::{Banks, entries_per_row};
use super::registers::*;
use super::{ATOM, Dialect, Format, Matmul, Violation};

/// The longest burst on the memory bus.
const FULL_BURST: usize = 15;
const OUTPUT_TO_MEMORY: usize = 2;

/// The program of a task, with all addresses zero.
pub fn encode(task: &Matmul) -> Result<Vec<u64>, Violation> {
    let Matmul { m, k, n, dialect, .. } = *task;
    let is_ragged_cube = dialect == Dialect::CubeRdma && !m.is_multiple_of(4);
    if is_ragged_cube || [m, k, n].iter().any(|size| !(1..1 << 16).contains(size)) {
        return Err(Violation::field_range(format!("no task can be {m}x{k}x{n}")));
    }
    let mut program = Encoder { task: *task, words: Vec::with_capacity(128), overflow: None };
    program.preamble();
    program.load_operands();
    program.multiply();
    program.write_result();
    let start = if dialect == Dialect::CubeRdma {
        program.disable_side_inputs();
        START_WITH_RDMA
    } else {
        START
    };
    program.words.extend([NO_OPERATION, write(PC_REGISTER_AMOUNTS, 0), BEFORE_START, start]);
    program.overflow.map_or(Ok(program.words), Err)
}

struct Encoder {
    task: Matmul,
    words: Vec<u64>,
    /// The first value that did not fit its field.
    overflow: Option<Violation>,
}

impl Encoder {
    fn preamble(&mut self) {
        if self.is_row_major() {
            self.set_banks();
            self.clear(&[DCOMP_REGNUM, DCOMP_CTRL]);
            self.set_input_format();
        }
        self.enable(&[POINTER_PP_MODE, EXECUTER_PP_EN, POINTER_PP_EN]);
        if !self.is_row_major() {
            self.enable(&[RDMA_POINTER_PP_MODE, RDMA_EXECUTER_PP_EN, RDMA_POINTER_PP_EN]);
        }
    }

    /// The CNA block.
    fn load_operands(&mut self) {
        let Matmul { format, m, k, n, .. } = self.task;
        let row_bytes = k * format.bytes();
        let (line_stride, surface_stride) =
            if self.is_row_major() { (row_bytes / ATOM, 0) } else { (4, m.saturating_sub(4)) };

        self.set_input_format();
        self.set(&[(FEATURE_GRAINS, self.rows_to_prefetch())]);
        self.set(&[(Y_STRIDE, 1), (X_STRIDE, 1)]);
        self.set(&[(DATAIN_WIDTH, 1), (DATAIN_HEIGHT, m)]);
        self.set(&[(DATAIN_CHANNEL_REAL, k - 1), (DATAIN_CHANNEL, k)]);
        self.set(&[(DATAOUT_WIDTH, 1)]);
        self.set(&[(DATAOUT_ATOMICS, m)]);
        self.set(&[(WEIGHT_BYTES, n * row_bytes)]);
        self.set(&[(WEIGHT_BYTES_PER_KERNEL, row_bytes)]);
        self.set(&[(WEIGHT_WIDTH, 1), (WEIGHT_HEIGHT, 1), (WEIGHT_KERNELS, n)]);
        self.set_banks();
        self.set(&[(DATA_ENTRIES, entries_per_row(format, k))]);
        self.enable(&[DATA_SIGN, CVT_TYPE, CVT_BYPASS]);
        for scale in [CVT_SCALE0, CVT_SCALE1, CVT_SCALE2, CVT_SCALE3] {
            self.set(&[(scale, 1)]);
        }
        self.clear_range(FC_CON0, PAD_CON0);
        self.clear(&[FEATURE_DATA_ADDR, FC_CON2]);
        self.set(&[(WEIGHT_BURST_LEN, FULL_BURST), (DATA_BURST_LEN, FULL_BURST)]);
        self.set(&[(LINE_STRIDE, line_stride)]);
        self.set(&[(SURF_STRIDE, surface_stride)]);
        self.set(&[(DMA_WIDTH, 1), (DMA_HEIGHT, m)]);
        self.set(&[(DMA_CHANNEL, k)]);
        self.clear(&[DCOMP_CTRL, DCOMP_REGNUM, DCOMP_ADDR0]);
        self.clear_range(DCOMP_AMOUNT0, PAD_CON1);
    }

    /// The CORE block.
    fn multiply(&mut self) {
        let Matmul { format, m, n, .. } = self.task;
        let (precision, _) = format.precision_codes();
        let qd = self.is_row_major() || format == Format::Fp16;
        self.set(&[(CORE_PROC_PRECISION, precision), (QD_EN, qd.into())]);
        self.set(&[(DATAOUT_HEIGHT, m - 1)]);
        self.set(&[(DATAOUT_CHANNEL, n - 1)]);
        self.clear(&[CLIP_TRUNCATE, CORE_UNDOCUMENTED]);
    }

    /// The DPU block, with each of its post-processing stages bypassed.
    fn write_result(&mut self) {
        let Matmul { format, m, n, .. } = self.task;
        let (input, output) = format.precision_codes();
        let group_atoms = format.group() * 4 / ATOM;
        let (atom_step, notch) =
            if self.is_row_major() { (1, (n * 4 / ATOM).saturating_sub(1)) } else { (m, 0) };
        let od_bypass = !self.is_row_major() || format == Format::Fp16;

        self.set(&[(BURST_LEN, FULL_BURST), (OUTPUT_MODE, OUTPUT_TO_MEMORY)]);
        self.set(&[
            (OUT_PRECISION, output),
            (DPU_IN_PRECISION, input),
            (DPU_PROC_PRECISION, input),
        ]);
        self.clear(&[OFFSET_PEND, DST_BASE_ADDR]);
        self.set(&[(DST_SURF_ATOMS, atom_step)]);
        self.clear(&[DATA_CUBE_WIDTH]);
        self.set(&[(CUBE_HEIGHT, m - 1)]);
        self.set(&[(NOTCH_1, notch), (NOTCH_0, notch)]);
        self.set(&[(CUBE_ORIG_CHANNEL, n - 1), (CUBE_CHANNEL, n - 1)]);
        self.enable(&[BS_RELU_BYPASS, BS_MUL_BYPASS, BS_ALU_BYPASS, BS_BYPASS]);
        self.clear_range(BS_ALU_CFG, BS_RELUX_CMP);
        self.set(&[
            (SIZE_E_2, group_atoms - 1),
            (SIZE_E_1, group_atoms - 1),
            (SIZE_E_0, group_atoms - 1),
            (OD_BYPASS, od_bypass.into()),
        ]);
        self.clear(&[BS_OW_OP]);
        self.set(&[(WDMA_CHANNEL, n - 1)]);
        self.set(&[(WDMA_HEIGHT, m - 1)]);
        self.enable(&[BN_RELU_BYPASS, BN_MUL_BYPASS, BN_ALU_BYPASS, BN_BYPASS]);
        self.clear_range(BN_ALU_CFG, BN_RELUX_CMP);
        self.enable(&[EW_RELU_BYPASS, EW_OP_CVT_BYPASS, EW_LUT_BYPASS, EW_OP_BYPASS, EW_BYPASS]);
        self.clear(&[EW_CVT_OFFSET]);
        self.set(&[(EW_SCALE, 1)]);
        self.clear(&[EW_RELUX_CMP, OUT_CVT_OFFSET]);
        self.set(&[(OUT_SCALE, 1)]);
        self.clear(&[OUT_CVT_SHIFT]);
        self.clear_range(EW_OP_VALUE_0, EW_OP_VALUE_7);
        self.set(&[(SURFACE_ADD_ATOMS, atom_step * group_atoms)]);
        self.clear(&[DPU_UNDOCUMENTED]);
        self.clear_range(LUT_FIRST, LUT_LAST);
    }

    /// The DPU_RDMA block, which is started but told to wait for nothing.
    fn disable_side_inputs(&mut self) {
        self.clear(&[RDMA_DATA_CUBE_WIDTH]);
        self.set(&[(RDMA_HEIGHT, self.task.m - 1)]);
        self.set(&[(RDMA_CHANNEL, self.task.n - 1)]);
        self.clear_range(RDMA_SRC_BASE_ADDR, RDMA_BS_BASE_ADDR);
        self.clear(&[RDMA_NRDMA_CFG, RDMA_BN_BASE_ADDR]);
        self.enable(&[ERDMA_DISABLE]);
        self.clear(&[RDMA_EW_BASE_ADDR, RDMA_EW_SURF_STRIDE]);
        self.set(&[(RDMA_BURST_LEN, FULL_BURST), (MRDMA_DISABLE, 1)]);
        self.clear(&[RDMA_SRC_DMA_CFG, RDMA_SURF_NOTCH, RDMA_PAD_CFG]);
        self.set(&[(E_WEIGHT, 1), (N_WEIGHT, 1), (B_WEIGHT, 1), (M_WEIGHT, 1)]);
        self.clear(&[RDMA_EW_SURF_NOTCH]);
    }

    fn set_banks(&mut self) {
        let Banks { data, weight } = Banks::of(&self.task);
        self.set(&[(WEIGHT_BANK, weight), (DATA_BANK, data)]);
    }

    fn set_input_format(&mut self) {
        let (precision, _) = self.task.format.precision_codes();
        self.set(&[
            (GROUP_LINE_OFF, self.is_row_major().into()),
            (CNA_PROC_PRECISION, precision),
            (CNA_IN_PRECISION, precision),
        ]);
    }

    /// Reports disagree on whether fewer than `m + 1` work while weights stream. So each dialect
    /// follows its proven programs exactly, and the self-test tries such a task before any is served.
    fn rows_to_prefetch(&self) -> usize {
        let Matmul { format, dialect, m, k, .. } = self.task;
        if dialect != (Dialect::RowMajor { scheduled: true }) {
            return m + 1;
        }
        let elements = match format {
            Format::Int8 => 114_688,
            Format::Fp16 => 32_768,
        };
        (m + 1).min(1 << (elements / k).max(1).ilog2())
    }

    fn is_row_major(&self) -> bool {
        self.task.dialect != Dialect::CubeRdma
    }

    /// Writes one register. Its other fields become zero.
    fn set(&mut self, fields: &[(Field, usize)]) {
        let register = fields[0].0.register;
        let mut bits = 0;
        for &(field, value) in fields {
            debug_assert_eq!(field.register, register);
            match u32::try_from(value) {
                Ok(value) if value <= field.largest => bits |= value << field.low_bit,
                _ => {
                    let detail = format!("{value} does not fit {}", field.name);
                    self.overflow.get_or_insert(Violation::field_range(detail));
                }
            }
        }
        self.words.push(write(register, bits));
    }

    fn enable(&mut self, flags: &[Field]) {
        self.set(&flags.iter().map(|&flag| (flag, 1)).collect::<Vec<_>>());
    }

    fn clear(&mut self, registers: &[Register]) {
        self.words.extend(registers.iter().map(|&register| write(register, 0)));
    }

    fn clear_range(&mut self, first: Register, last: Register) {
        self.words.extend((first.0..=last.0).step_by(4).map(|offset| write(Register(offset), 0)));
    }
}

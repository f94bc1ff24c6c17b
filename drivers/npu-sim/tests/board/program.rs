//! A row-major int8 program, written apart from the real encoder.

pub const WORDS: usize = 108;

#[derive(Clone)]
pub struct Program {
    registers: Vec<(usize, usize)>,
    pub next: Option<usize>,
    pub start: usize,
}

impl Program {
    pub fn new([m, k, n]: [usize; 3], [a, b, c]: [usize; 3]) -> Self {
        let banks = (m * k.div_ceil(64)).div_ceil(512);
        #[rustfmt::skip]
        let mut registers = vec![
            (0x4004, 0xe), (0x100c, 1 << 29), (0x1010, 16 * (m + 1)), (0x1014, 9),
            (0x1020, 1 << 16 | m), (0x1024, (k - 1) << 16 | k), (0x1028, 1), (0x102c, m),
            (0x1030, k * n), (0x1034, k), (0x1038, 0x0101_0000 | n), (0x1040, 16 * (12 - banks) + banks),
            (0x1044, k.div_ceil(64)), (0x104c, 0xb), (0x1070, a), (0x1078, 0xf_000f), (0x107c, k / 16),
            (0x1084, 1 << 16 | m), (0x1088, k), (0x1110, b),
            (0x3010, 1), (0x3014, (m - 1) << 16), (0x3018, n - 1),
            (0x400c, 0x1e4), (0x4010, 1 << 31), (0x4020, c), (0x4024, 16), (0x4034, m - 1),
            (0x4038, (n / 4 - 1) * 0x1_0001), (0x403c, (n - 1) * 0x1_0001), (0x4040, 0x53),
            (0x4050, 0x7fc), (0x4058, n - 1), (0x405c, (m - 1) << 16), (0x4060, 0x53), (0x4070, 0x383),
            (0x4078, 1), (0x4084, 1), (0x40c0, 128),
        ];
        #[rustfmt::skip]
        let runs = [
            (0x1050, 4, 1 << 16), (0x1060, 3, 0), (0x1074, 1, 0), (0x1080, 1, 0), (0x1100, 2, 0),
            (0x1140, 18, 0), (0x301c, 1, 0), (0x3030, 1, 0), (0x4014, 1, 0), (0x4030, 1, 0),
            (0x4044, 3, 0), (0x4054, 1, 0), (0x4064, 3, 0), (0x4074, 1, 0), (0x407c, 2, 0),
            (0x4088, 1, 0), (0x4090, 8, 0), (0x40c4, 1, 0), (0x4100, 12, 0),
        ];
        for (first, count, value) in runs {
            registers.extend((0..count).map(|index| (first + 4 * index, value)));
        }
        Self { registers, next: None, start: 0xd }
    }

    /// Changes a register's value.
    pub fn with(mut self, offset: usize, value: usize) -> Self {
        self.registers.iter_mut().find(|(at, _)| *at == offset).unwrap().1 = value;
        self
    }

    /// Puts a no-op in place of a register's write.
    pub fn without(mut self, offset: usize) -> Self {
        *self.registers.iter_mut().find(|(at, _)| *at == offset).unwrap() = (0, 0);
        self
    }

    /// Turns an int8 program with K = 64 and N = 32 into an fp16 one with K = 32, on the same bytes.
    pub fn into_fp16(self) -> Self {
        #[rustfmt::skip]
        let changes = [
            (0x100c, 0x2000_0120), (0x1024, 31 << 16 | 32), (0x1088, 32), (0x3010, 0x201),
            (0x4010, 0xa800_0002), (0x4050, 0x36e), (0x40c0, 64),
        ];
        changes.into_iter().fold(self, |program, (offset, value)| program.with(offset, value))
    }

    pub fn bytes(&self) -> Vec<u8> {
        let word = |target: usize, offset: usize, value: usize| target << 48 | value << 16 | offset;
        let target = |offset: usize| [0, 0x201, 0, 0x801, 0x1001][offset >> 12];
        let mut words: Vec<_> =
            self.registers.iter().map(|&(at, v)| word(target(at), at, v)).collect();
        words.push(self.next.map_or(0, |next| word(0x101, 0x10, next)));
        words.push(word(0x101, 0x14, self.next.map_or(0, |_| WORDS / 2 - 1)));
        words.extend([word(0x41, 0, 0), word(0x81, 8, self.start)]);
        assert_eq!(words.len(), WORDS);
        bytemuck::cast_slice(&words).to_vec()
    }
}

//! What the machine itself can do.

use std::hint::black_box;

use crate::race::Rival;

/// This many operations of `vpdpbusd` on registers alone.
pub struct Peak(pub f64);

impl Rival for Peak {
    fn run(&mut self) {
        #[cfg(target_arch = "x86_64")]
        for _ in 0..self.0 as usize / (16 * 128) {
            // SAFETY: the caller found AVX-512 VNNI, and the registers are declared as clobbered.
            unsafe {
                std::arch::asm!(
                    ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
                    r"vpdpbusd zmm\n, zmm30, zmm31",
                    ".endr",
                    clobber_abi("C"),
                    options(nomem, nostack),
                );
            }
        }
    }

    /// It has no result.
    fn check(&self) {}
}

/// Reads one byte from every cache line of huge pages, in four streams.
pub struct Reader {
    memory: memmap2::MmapMut,
    sum: usize,
}

impl Reader {
    pub const BYTES: usize = 256 << 20;

    pub fn new() -> anyhow::Result<Self> {
        let mut memory = memmap2::MmapMut::map_anon(Self::BYTES)?;
        memory.advise(memmap2::Advice::HugePage)?;
        memory.fill(1);
        Ok(Self { memory, sum: 0 })
    }
}

impl Rival for Reader {
    fn run(&mut self) {
        let lines = black_box(self.memory.as_chunks::<64>().0);
        let quarter = lines.len() / 4;
        let across =
            |i: usize| (0..4).map(move |stream| usize::from(lines[stream * quarter + i][0]));
        self.sum = (0..quarter).flat_map(across).sum();
    }

    fn check(&self) {
        assert_eq!(self.sum, Self::BYTES / 64);
    }
}

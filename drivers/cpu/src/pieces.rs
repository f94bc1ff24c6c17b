//! Moving the codes of each group into words of their own.
//!
//! The K-quants spread a code over two places, and share each word among several groups. A kernel
//! would have to load such words again for every group, with other shifts each time. So packing
//! *compacts* them: a group of 32 codes of `bits` bits gets `bits` words, laid out alike in every group.

/// Part of a quad of codes: `width` bits of each byte of the word at `at`, from bit `from` on.
#[derive(Clone, Copy)]
pub struct Piece {
    pub at: usize,
    pub from: usize,
    pub width: usize,
}

/// The parts of a quad, from its lowest bits up.
pub type Pieces = [Piece; 3];

/// Fills the list of a quad that has fewer.
pub const NONE: Piece = Piece::new(0, 0, 0);

impl Piece {
    #[inline(always)]
    pub const fn new(at: usize, from: usize, width: usize) -> Self {
        Self { at, from, width }
    }

    /// Element `e`'s, where 32 neighbouring elements share a position in 32 bytes from `at` on.
    #[inline(always)]
    pub const fn striped(at: usize, width: usize, e: usize) -> Self {
        let fields = 8 / width;
        Self::new(at + 32 * (e / (32 * fields)) + e % 32, width * (e / 32 % fields), width)
    }

    #[inline(always)]
    const fn mask(self) -> u32 {
        ((1 << self.width) - 1) * 0x0101_0101
    }
}

/// Where a quad is in the words of its group. Most lie whole at the bottom of one, where a mask
/// alone extracts them. The others are made of the bits that are left at the top.
#[inline(always)]
pub const fn compacted(bits: usize, quad: usize) -> Pieces {
    const fn of(word: usize, from: usize, width: usize) -> Piece {
        Piece::new(4 * word, from, width)
    }
    match (bits, quad) {
        (3, 6..) => [of(quad - 6, 6, 2), of(2, quad, 1), NONE],
        (5, 5 | 6) => [of(quad - 5, 5, 3), of(quad - 2, 6, 2), NONE],
        (5, 7) => [of(2, 5, 3), of(3, 5, 1), of(4, 5, 1)],
        (6, 3 | 7) => {
            [of(quad / 4 * 3, 6, 2), of(quad / 4 * 3 + 1, 6, 2), of(quad / 4 * 3 + 2, 6, 2)]
        }
        (6, _) => [of(quad - quad / 4, 0, 6), NONE, NONE],
        _ => [of(quad / (8 / bits), bits * (quad % (8 / bits)), bits), NONE, NONE],
    }
}

/// How a type's block of 256 is compacted.
pub struct Compact<F> {
    /// The first byte of its codes.
    start: usize,
    bits: usize,
    /// Where the source has the quad from an element on.
    source: F,
}

impl<F: Fn(usize) -> Pieces> Compact<F> {
    #[inline(always)]
    pub fn new(start: usize, bits: usize, source: F) -> Self {
        Self { start, bits, source }
    }

    /// Compacts one row's block or, without `pack`, puts its codes back.
    #[inline(always)]
    #[allow(unused_assignments, reason = "the last piece moves `bit` on too")]
    pub fn apply(self, block: &mut [u8], pack: bool) {
        let Self { start, bits, source } = self;
        let mut moved = [0u32; 48];
        for g in 0..8 {
            unroll!(quad in 8 => {
                let source = (0, source(32 * g + 4 * quad));
                let packed = (start + 4 * bits * g, compacted(bits, quad));
                let ((first, from), (target, to)) = if pack { (source, packed) } else { (packed, source) };
                let (mut codes, mut bit) = (0, 0);
                unroll!(i in [0 1 2] => if from[i].width > 0 {
                    let word: u32 = bytemuck::pod_read_unaligned(&block[first + from[i].at..][..4]);
                    codes |= (word >> from[i].from & from[i].mask()) << bit;
                    bit += from[i].width;
                });
                let mut bit = 0;
                unroll!(i in [0 1 2] => if to[i].width > 0 {
                    moved[(target + to[i].at - start) / 4] |= (codes >> bit & to[i].mask()) << to[i].from;
                    bit += to[i].width;
                });
            });
        }
        let moved: &[u8] = bytemuck::cast_slice(&moved[..8 * bits]);
        block[start..][..moved.len()].copy_from_slice(moved);
    }
}

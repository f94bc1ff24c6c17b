//! What a kernel is given, and how it writes its results.

use std::ops::Range;

use ork_simd::Simd;

use super::decode::Decoder;
use crate::layout::{GROUP, Layout, PANEL, SPAN};

pub const MAX_TILE_ROWS: usize = 8;
pub const MAX_TILE_VECTORS: usize = 4;

/// The tiles that suit an instruction set, as rows and vectors. They fill its registers.
pub trait TileSizes: Simd {
    /// A tile that keeps one sum for each output.
    const TILE: (usize, usize) = match Self::LANES {
        // AVX-512: 24 sums, four vectors of weights and one of X, in 32 registers.
        16 => (6, 4),
        // AVX2: twelve sums, two vectors of weights and one of X, in 16 registers.
        8 => (6, 2),
        // NEON: 20 sums, a register of X for each row and four of weights, in 32 registers.
        4 => (5, 4),
        _ => (2, 4),
    };
    /// A tile that keeps two: a block's integer sum and the float total.
    const SCALED_TILE: (usize, usize) = match Self::LANES {
        // AVX-512: twelve chains hide the four cycles that each of two multipliers takes.
        16 => (6, 2),
        4 | 8 => (4, 2),
        _ => (2, 2),
    };
    /// Whether it has only 16, as AVX2 does.
    const HAS_FEW_REGISTERS: bool = Self::LANES == 8;
    /// The vectors of a matrix-vector product's tile. They stay within one panel, since the panels
    /// then make one unbroken stream, which memory serves fastest.
    const ROW_VECTORS: usize = if PANEL / Self::LANES < 4 { PANEL / Self::LANES } else { 4 };
}

impl<S: Simd> TileSizes for S {}

/// One register for each vector of a tile's row.
pub type Vectors<S> = [<S as Simd>::Vector; MAX_TILE_VECTORS];

/// A few rows of X against some columns' weights, over part of K.
pub struct Tile {
    /// The start of the first column's panel, which that column begins.
    pub panels: *const u8,
    pub panel_bytes: usize,
    /// The weights of these columns and this depth, if they are staged.
    pub staged: *mut u8,
    pub columns: usize,
    /// Whole blocks of the weight's type.
    pub depth: Range<usize>,
    pub rows: usize,
    /// The start of each row of X, in the kernel's form. Those past `rows` can be read too.
    pub x: [*const u8; MAX_TILE_ROWS],
    /// The first column of each row of Y.
    pub y: [*mut u8; MAX_TILE_ROWS],
    /// Whether each row adds to what Y holds. Rows are written in order, and may share a row of Y.
    pub accumulate: [bool; MAX_TILE_ROWS],
}

/// Some columns' weights over part of K, which are to be staged.
pub struct Filling {
    /// The start of the first column's panel, which that column begins.
    pub panels: *const u8,
    pub panel_bytes: usize,
    pub columns: usize,
    /// Whole blocks of the weight's type, from the start of a span on.
    pub depth: Range<usize>,
    pub decoder: Decoder,
    pub out: *mut u8,
}

impl Filling {
    /// The first block of each span of a panel, and the span's number of groups.
    #[inline(always)]
    pub fn spans(&self, panel: usize) -> impl Iterator<Item = (*const u8, usize)> {
        self.depth.clone().step_by(SPAN).map(move |first| {
            let offset = panel * self.panel_bytes + first / SPAN * self.decoder.span_bytes;
            (self.panels.wrapping_add(offset), SPAN.min(self.depth.end - first) / GROUP)
        })
    }
}

/// Calls a function whose first constant parameter is the tile's number of rows, up to `$most`.
macro_rules! with_rows {
    ($tile:expr, $most:expr, $rows:ident => $body:expr) => {
        with_rows!($tile, $most, $rows in [1 2 3 4 5 6] => $body)
    };
    ($tile:expr, $most:expr, $rows:ident in [$($count:literal)*] => $body:expr) => {
        $(if const { $count <= $most } {
            const $rows: usize = $count;
            if $tile.rows == $rows {
                $body
            }
        })*
    };
}
pub(super) use with_rows;

/// The same with only two copies of the function: the constant is 2 or `$most`, and may be more than
/// the tile's rows. It suits kernels for which all but one of many tiles are full.
macro_rules! with_padded_rows {
    ($tile:expr, $most:expr, $rows:ident => $body:expr) => {
        with_padded_rows!($tile, $most, $rows in [2 3 4 5 6] => $body)
    };
    ($tile:expr, $most:expr, $rows:ident in [$($count:literal)*] => $body:expr) => {
        $(if const { $count == 2 || $count == $most } {
            const $rows: usize = $count;
            if ($tile.rows <= 2) == ($rows == 2) {
                $body
            }
        })*
    };
}
pub(super) use with_padded_rows;

impl Tile {
    /// The first block in the tile's depth for vector `v` of a group of `vectors` that starts at
    /// `column`, and the vector's first lane. Past the last panel, that panel is used again.
    #[inline(always)]
    pub fn locate<S: Simd, L: Layout>(
        &self,
        column: usize,
        v: usize,
        vectors: usize,
    ) -> (*const u8, usize) {
        let first_lane = if vectors * S::LANES < PANEL { column % PANEL } else { 0 };
        let panel = match v * S::LANES / PANEL {
            0 => column / PANEL,
            later => (column / PANEL + later).min((self.columns - 1) / PANEL),
        };
        let offset = panel * self.panel_bytes + self.depth.start / L::WEIGHTS * L::BYTES * PANEL;
        (self.panels.wrapping_add(offset), first_lane + v * S::LANES % PANEL)
    }

    /// Writes the first `vectors` of each of the tile's rows in `sums` to Y, from `column` on.
    ///
    /// # Safety
    /// The tile is valid.
    #[inline(always)]
    pub unsafe fn write<S: Simd, const ROWS: usize>(
        &self,
        s: S,
        column: usize,
        vectors: usize,
        sums: &[Vectors<S>; ROWS],
        float: bool,
    ) {
        let width = vectors * S::LANES;
        if column + width > self.columns {
            let mut spilled = [[0u32; MAX_TILE_VECTORS * PANEL]; ROWS];
            for r in 0..ROWS {
                for v in 0..vectors {
                    // SAFETY: a vector has at most `PANEL` lanes.
                    unsafe { s.store(spilled[r][v * S::LANES..].as_mut_ptr().cast(), sums[r][v]) };
                }
            }
            // SAFETY: the caller vouches for the tile.
            return unsafe { self.write_ragged(column, &spilled[..self.rows], float) };
        }
        let Self { y, accumulate, .. } = self;
        for r in 0..ROWS {
            if r == self.rows {
                break;
            }
            for v in 0..vectors {
                // SAFETY: these columns were just found to be within the tile.
                unsafe {
                    let at = y[r].add(4 * (column + v * S::LANES));
                    let sum = match accumulate[r] {
                        false => sums[r][v],
                        true if float => s.fadd(s.load(at), sums[r][v]),
                        true => s.add(s.load(at), sums[r][v]),
                    };
                    s.store(at, sum);
                }
            }
        }
    }

    #[cold]
    #[inline(never)]
    unsafe fn write_ragged(
        &self,
        column: usize,
        sums: &[[u32; MAX_TILE_VECTORS * PANEL]],
        float: bool,
    ) {
        for ((y, accumulate), sums) in self.y.iter().zip(self.accumulate).zip(sums) {
            for (at, &sum) in (column..self.columns).zip(sums) {
                // SAFETY: the row and the column are within the tile.
                let y = unsafe { &mut *y.cast::<u32>().add(at) };
                *y = match accumulate {
                    false => sum,
                    true if float => (f32::from_bits(*y) + f32::from_bits(sum)).to_bits(),
                    true => y.wrapping_add(sum),
                };
            }
        }
    }
}

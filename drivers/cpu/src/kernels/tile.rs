//! What a kernel is given, and how it writes its results.

use std::ops::Range;

use ork_simd::Simd;

use crate::layout::{Layout, PANEL};

pub const MAX_TILE_ROWS: usize = 12;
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
        8 => (3, 2),
        4 => (4, 2),
        _ => (2, 2),
    };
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
    /// Room for the decoded weights of these columns and this depth.
    pub staged: *mut u8,
    pub columns: usize,
    /// Whole blocks of the weight's type.
    pub depth: Range<usize>,
    pub rows: usize,
    /// The start of each row of X, in the kernel's form.
    pub x: [*const u8; MAX_TILE_ROWS],
    /// The first column of each row of Y.
    pub y: [*mut u8; MAX_TILE_ROWS],
    /// Whether each row adds to what Y holds. Rows are written in order, and may share a row of Y.
    pub accumulate: [bool; MAX_TILE_ROWS],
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

    /// Writes the first `vectors` of each row of `sums` to Y, from `row` and `column` on.
    ///
    /// # Safety
    /// The tile is valid and has those rows.
    #[inline(always)]
    pub unsafe fn write<S: Simd, const ROWS: usize>(
        &self,
        s: S,
        row: usize,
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
            return unsafe { self.write_ragged(row, column, &spilled, float) };
        }
        let (y, accumulate) = (&self.y[row..], &self.accumulate[row..]);
        for r in 0..ROWS {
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
        row: usize,
        column: usize,
        sums: &[[u32; MAX_TILE_VECTORS * PANEL]],
        float: bool,
    ) {
        for ((y, accumulate), sums) in self.y.iter().zip(self.accumulate).skip(row).zip(sums) {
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

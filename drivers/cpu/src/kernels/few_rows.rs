//! Products of two to eight rows with quantised weights, as in speculative decoding.
//!
//! Each group is decoded in registers once, and then meets the rows in turn. Their sums stay in
//! registers too. One loop serves every number of rows, by leaving out those that are not there.

use std::hint::black_box;
use std::marker::PhantomData;

use ork_simd::{Kernel, Simd};

use super::dots::add_group;
use super::quantise::Reader;
use super::stream::Ahead;
use super::tile::{MAX_TILE_ROWS, MAX_TILE_VECTORS, Tile, TileSizes};
use crate::formats::{Block, Codes, GroupDecoder};
use crate::layout::{PANEL, SPAN};

pub struct Multiply<F>(PhantomData<F>);

impl<F: Codes> Kernel for Multiply<F> {
    type Args = Tile;

    #[inline(always)]
    unsafe fn run<S: Simd>(s: S, tile: &Tile) {
        let (vectors, per_span) = (S::ROW_VECTORS, SPAN / F::WEIGHTS);
        // Testing a bit takes one instruction on Arm, and comparing takes two.
        let past = black_box(u32::MAX << tile.rows);
        let (bytes, end) = (PANEL * F::BYTES, tile.depth.end / F::WEIGHTS);
        for column in (0..tile.columns).step_by(vectors * S::LANES) {
            let (mut weights, first_lane) = tile.locate::<S, F>(column, 0, vectors);
            let mut sums = [[s.splat(0); MAX_TILE_VECTORS]; MAX_TILE_ROWS];
            for first in (tile.depth.start / F::WEIGHTS..end).step_by(per_span) {
                let mut ahead = Ahead::new::<F>(weights);
                for v in 0..vectors {
                    let mut held = [s.splat(0); MAX_TILE_ROWS];
                    unroll!(r in 8 => if r < 4 || tile.rows > 4 { held[r] = sums[r][v] });
                    for index in 0..per_span.min(end - first) {
                        // SAFETY: the block is within the tile's depth, for which the caller vouches.
                        unsafe {
                            let lane = first_lane + v * S::LANES;
                            let b = Block::new(s, weights.add(index * bytes), bytes, lane);
                            Self::add_block(
                                b,
                                (&tile.x, past),
                                first + index,
                                &mut ahead,
                                &mut held,
                            );
                        }
                    }
                    unroll!(r in 8 => if r < 4 || tile.rows > 4 { sums[r][v] = held[r] });
                }
                weights = weights.wrapping_add(per_span * bytes);
            }
            // SAFETY: the caller vouches for the tile.
            unsafe { tile.write(s, column, vectors, &sums, true) };
        }
    }
}

impl<F: Codes> Multiply<F> {
    /// Adds to each row's sum its product with `b`, which is this block of the weight's rows.
    /// `past` has a bit for each row that is not there.
    #[inline(always)]
    unsafe fn add_block<S: Simd>(
        b: Block<S>,
        (x, past): (&[*const u8; MAX_TILE_ROWS], u32),
        block: usize,
        ahead: &mut Ahead,
        sums: &mut [S::Vector; MAX_TILE_ROWS],
    ) {
        let mut groups = GroupDecoder::empty();
        groups.begin::<F>(b);
        for g in 0..F::GROUPS {
            ahead.prefetch::<S, F>();
            // SAFETY: the block was begun above.
            let w = unsafe { groups.decode::<F>(b, g) };
            unroll!(r in 8 => {
                if r >= 2 && past >> r & 1 != 0 {
                    continue;
                }
                // SAFETY: the tile has this row, and the caller vouches for its depth.
                let x = unsafe { Reader::new(b.s, x[r], block * F::GROUPS + g) };
                add_group::<S, F>(&mut sums[r..=r], &w, x.at_once());
            });
        }
    }
}

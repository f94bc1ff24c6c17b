//! Products whose weights need no decoding: floats by f32, and i8 by i8 exactly.

use std::marker::PhantomData;

use ork_simd::{Kernel, Simd};

use super::INTEGER_HEADER;
use super::stream::{AHEAD, prefetch_lines};
use super::tile::{MAX_TILE_VECTORS, Tile, TileSizes, with_rows};
use crate::formats::{Block, Floats, I8};
use crate::layout::{Layout, PANEL};

/// How a word of X meets a vector of weights.
pub trait Arithmetic {
    type Layout: Layout;
    const FLOAT: bool;
    /// The elements in a step, which is four words of each row of X.
    const STEP: usize = if Self::FLOAT { 4 } else { 16 };
    /// A panel's bytes in a step.
    const STEP_BYTES: usize = PANEL * Self::STEP * Self::Layout::BYTES / Self::Layout::WEIGHTS;

    /// The weights that meet word `i` of X.
    fn weights<S: Simd>(b: Block<S>, i: usize) -> S::Vector;
    fn add<S: Simd>(s: S, sum: S::Vector, w: S::Vector, x: S::Words<'_>, i: usize) -> S::Vector;
}

pub struct Integers;

impl Arithmetic for Integers {
    type Layout = I8;
    const FLOAT: bool = false;

    #[inline(always)]
    fn weights<S: Simd>(b: Block<S>, i: usize) -> S::Vector {
        b.word(4 * i)
    }

    #[inline(always)]
    fn add<S: Simd>(s: S, sum: S::Vector, w: S::Vector, x: S::Words<'_>, i: usize) -> S::Vector {
        s.dot(sum, w, x, i)
    }
}

impl<F: Floats> Arithmetic for F {
    type Layout = F;
    const FLOAT: bool = true;

    #[inline(always)]
    fn weights<S: Simd>(b: Block<S>, i: usize) -> S::Vector {
        F::value(b, i)
    }

    #[inline(always)]
    fn add<S: Simd>(s: S, sum: S::Vector, w: S::Vector, x: S::Words<'_>, i: usize) -> S::Vector {
        s.fma(sum, w, s.pick(x, i))
    }
}

pub struct Multiply<A>(PhantomData<A>);

impl<A: Arithmetic> Kernel for Multiply<A> {
    type Args = Tile;

    #[inline(always)]
    unsafe fn run<S: Simd>(s: S, tile: &Tile) {
        // SAFETY: the caller vouches for the tile.
        with_rows!(tile, S::TILE.0, ROWS => unsafe { multiply::<S, A, ROWS>(s, tile) });
    }
}

#[inline(always)]
unsafe fn multiply<S: Simd, A: Arithmetic, const ROWS: usize>(s: S, tile: &Tile) {
    // A single row has few sums, so each is split into chains that do not wait for each other.
    let vectors = if ROWS == 1 { S::ROW_VECTORS } else { S::TILE.1 };
    let chains = if ROWS == 1 { MAX_TILE_VECTORS / vectors } else { 1 };
    let (header, step, bytes) = (if A::FLOAT { 0 } else { INTEGER_HEADER }, A::STEP, A::STEP_BYTES);
    let ahead = AHEAD / (vectors * S::LANES).div_ceil(PANEL);
    for column in (0..tile.columns).step_by(vectors * S::LANES) {
        let mut weights = [(tile.panels, 0); MAX_TILE_VECTORS];
        for v in 0..vectors {
            weights[v] = tile.locate::<S, A::Layout>(column, v, vectors);
        }
        let mut sums = [[s.splat(0); MAX_TILE_VECTORS]; ROWS];
        // SAFETY: all offsets are within the tile's depth, for which the caller vouches.
        unsafe {
            if !A::FLOAT && tile.depth.start == 0 {
                for r in 0..ROWS {
                    for v in 0..vectors {
                        sums[r][v] = s.splat(tile.x[r].cast::<i32>().read());
                    }
                }
            }
            for at in tile.depth.start / step..tile.depth.end / step {
                let mut x = [s.load_words(tile.x[0]); ROWS];
                for r in 0..ROWS {
                    x[r] = s.load_words(tile.x[r].add(header + 16 * at));
                }
                unroll!(i in 4 => {
                    let mut w = [s.splat(0); MAX_TILE_VECTORS];
                    for v in 0..vectors {
                        w[v] = A::weights(Block::new(s, weights[v].0, bytes, weights[v].1), i);
                    }
                    for r in 0..ROWS {
                        for v in 0..vectors {
                            let sum = &mut sums[r][i % chains * vectors + v];
                            *sum = A::add(s, *sum, w[v], x[r], i);
                            if const { S::HAS_FEW_REGISTERS && A::FLOAT && ROWS > 1 } {
                                *sum = s.settle(*sum);
                            }
                        }
                    }
                });
                for v in 0..vectors {
                    // Full tiles mostly find their weights in the cache, and have no loads to spare.
                    if ROWS < S::TILE.0 && weights[v].1 == 0 {
                        prefetch_lines!(
                            weights[v].0.wrapping_add(ahead),
                            A::STEP_BYTES.div_ceil(64)
                        );
                    }
                    weights[v].0 = weights[v].0.add(bytes);
                }
            }
            for v in vectors..vectors * chains {
                let (a, b) = (sums[0][v % vectors], sums[0][v]);
                sums[0][v % vectors] = if A::FLOAT { s.fadd(a, b) } else { s.add(a, b) };
            }
            tile.write(s, column, vectors, &sums, A::FLOAT);
        }
    }
}

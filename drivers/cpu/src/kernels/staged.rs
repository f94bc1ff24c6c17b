//! The matrix product for quantised weights.
//!
//! A block of weights that fits the cache is first *staged*: decoded to one byte a weight and f32
//! scales. Many rows of X share that work, and all types share the loop that follows.
//!
//! For each tile of columns and each group of 32 along K, the stage holds 8 quads of codes, the
//! scales, and the offsets if there are any, each as the tile's vectors side by side.

use std::marker::PhantomData;

use ork_simd::{BIAS, Kernel, ROUNDER, Simd};

use super::quantise::{GROUP, Group};
use super::stream::Stream;
use super::tile::{MAX_TILE_VECTORS, Tile, TileSizes, Vectors, with_rows};
use crate::formats::{Block, Codes, Decoded, Floats};
use crate::layout::{Layout, PANEL};

/// The most that one column's group takes: its codes, two scales and two offsets.
pub const STAGED_BYTES_PER_GROUP: usize = GROUP + 4 * 4;

/// A place in the stage: one group of one tile.
#[derive(Clone, Copy)]
pub struct Slot<S> {
    s: S,
    start: *mut u8,
    /// Scales in the group: one, or one for each half.
    parts: usize,
    offsets: bool,
}

impl<S: Simd> Slot<S> {
    #[inline(always)]
    fn first(s: S, tile: &Tile, halves: bool, offsets: bool) -> Self {
        Self { s, start: tile.staged, parts: 1 + usize::from(halves), offsets }
    }

    #[inline(always)]
    fn quad(self, i: usize, v: usize) -> *mut u8 {
        self.start.wrapping_add((i * S::SCALED_TILE.1 + v) * 4 * S::LANES)
    }

    #[inline(always)]
    fn scale(self, half: usize, v: usize) -> *mut u8 {
        self.quad(8 + half % self.parts, v)
    }

    #[inline(always)]
    fn offset(self, half: usize, v: usize) -> *mut u8 {
        self.quad(8 + self.parts + half % self.parts, v)
    }

    #[inline(always)]
    fn after(self, groups: usize) -> Self {
        let words = 8 + self.parts * (1 + usize::from(self.offsets));
        Self { start: self.quad(words * groups, 0), ..self }
    }
}

/// A way to fill the stage.
pub trait Source {
    type Layout: Layout;
    const HALVES: bool = false;
    const OFFSETS: bool = false;
    const UNROLLED: bool = true;

    /// Stages the 32 weights from `e` on as vector `v` of a slot, which must be writable.
    unsafe fn stage<S: Simd>(b: Block<S>, e: usize, slot: Slot<S>, v: usize);
}

/// Fills the stage with a tile's weights.
pub struct Fill<T>(PhantomData<T>);

impl<T: Source> Kernel for Fill<T> {
    type Args = Tile;

    #[inline(always)]
    unsafe fn run<S: Simd>(s: S, tile: &Tile) {
        let (vectors, bytes) = (S::SCALED_TILE.1, PANEL * T::Layout::BYTES);
        let stream = Stream { vectors, bytes, groups: T::Layout::WEIGHTS / GROUP };
        let mut slot = Slot::first(s, tile, T::HALVES, T::OFFSETS);
        for column in (0..tile.columns).step_by(vectors * S::LANES) {
            for block in 0..tile.depth.len() / T::Layout::WEIGHTS {
                for v in 0..vectors {
                    let (first, lane) = tile.locate::<S, T::Layout>(column, v, vectors);
                    // SAFETY: the caller vouches for the tile's depth, and for room to stage it.
                    unsafe {
                        let b = Block::new(s, first.add(block * bytes), bytes, lane);
                        each_group!(g in ..T::Layout::WEIGHTS / GROUP, T::UNROLLED => {
                            stream.prefetch::<S>(first.add(block * bytes), lane, g);
                            T::stage(b, GROUP * g, slot.after(g), v);
                        });
                    }
                }
                slot = slot.after(stream.groups);
            }
        }
    }
}

/// Stages quantised weights, with no loss.
pub struct Decode<F>(PhantomData<F>);

impl<F: Codes> Source for Decode<F> {
    type Layout = F;
    const HALVES: bool = F::HALVES;
    const OFFSETS: bool = F::OFFSETS;
    const UNROLLED: bool = F::UNROLLED;

    #[inline(always)]
    unsafe fn stage<S: Simd>(b: Block<S>, e: usize, slot: Slot<S>, v: usize) {
        let (s, recentre) = (b.s, b.s.splat_byte(BIAS.wrapping_sub(F::ZERO)));
        let w = Decoded::new::<F>(b, e);
        // SAFETY: the caller vouches for the slot.
        unsafe {
            for i in 0..8 {
                s.store(slot.quad(i, v), s.add_bytes(w.codes[i / 4][i % 4], recentre));
            }
            for half in 0..slot.parts {
                s.store(slot.scale(half, v), w.scales[half]);
                if F::OFFSETS {
                    s.store(slot.offset(half, v), w.offsets[half]);
                }
            }
        }
    }
}

/// Stages float weights by quantising them as `q8_0` would, but with f32 scales.
pub struct Quantise<F>(PhantomData<F>);

impl<F: Floats> Source for Quantise<F> {
    type Layout = F;

    #[inline(always)]
    unsafe fn stage<S: Simd>(b: Block<S>, _: usize, slot: Slot<S>, v: usize) {
        let s = b.s;
        let mut largest = [s.splat_float(127.0 * f32::MIN_POSITIVE); 2];
        for e in 0..GROUP {
            largest[e % 2] = s.max(largest[e % 2], s.magnitude(F::value(b, e)));
        }
        let scale = s.fmul(s.max(largest[0], largest[1]), s.splat_float(1.0 / 127.0));
        let inverse = s.fdiv(s.splat_float(1.0), scale);
        // Each rounded float's low byte is its code plus 128. Its other bits are the rounder's, so
        // four of them can be shifted and added, and the known excess taken off.
        let (rounder, excess) = (s.splat_float(ROUNDER + 128.0), ROUNDER.to_bits().cast_signed());
        for i in 0..8 {
            let mut quad = s.splat(excess.wrapping_mul(-0x0101));
            for byte in 0..4 {
                let rounded = s.fma(rounder, F::value(b, 4 * i + byte), inverse);
                quad = s.add(quad, s.shl(rounded, 8 * byte));
            }
            // SAFETY: the caller vouches for the slot.
            unsafe { s.store(slot.quad(i, v), s.add_bytes(quad, s.splat_byte(128 - BIAS))) };
        }
        // SAFETY: as above.
        unsafe { s.store(slot.scale(0, v), scale) };
    }
}

/// Multiplies by staged weights.
pub struct Multiply<const HALVES: bool, const OFFSETS: bool>;

impl<const HALVES: bool, const OFFSETS: bool> Kernel for Multiply<HALVES, OFFSETS> {
    type Args = Tile;

    #[inline(always)]
    unsafe fn run<S: Simd>(s: S, tile: &Tile) {
        // SAFETY: the caller vouches for the tile.
        with_rows!(tile, S::SCALED_TILE.0, ROWS => unsafe { Self::multiply::<S, ROWS>(s, tile) });
    }
}

impl<const HALVES: bool, const OFFSETS: bool> Multiply<HALVES, OFFSETS> {
    #[inline(always)]
    unsafe fn multiply<S: Simd, const ROWS: usize>(s: S, tile: &Tile) {
        let vectors = S::SCALED_TILE.1;
        let mut slot = Slot::first(s, tile, HALVES, OFFSETS);
        for column in (0..tile.columns).step_by(vectors * S::LANES) {
            let mut sums = [[s.splat(0); MAX_TILE_VECTORS]; ROWS];
            // SAFETY: the caller vouches for the tile, and has staged it.
            unsafe {
                let mut x = [tile.x[0].cast::<Group>(); ROWS];
                for r in 0..ROWS {
                    x[r] = tile.x[r].cast::<Group>().add(tile.depth.start / GROUP);
                }
                for _ in 0..tile.depth.len() / GROUP {
                    let mut dots = sums;
                    unroll!(half in 2 => Self::add_half(slot, x, half, &mut dots, &mut sums));
                    slot = slot.after(1);
                    for r in 0..ROWS {
                        x[r] = x[r].add(1);
                    }
                }
                tile.write(s, 0, column, vectors, &sums, true);
            }
        }
    }

    /// Adds 16 weights' products to `dots`, and where their scale ends, adds those to `sums`.
    #[inline(always)]
    unsafe fn add_half<S: Simd, const ROWS: usize>(
        slot: Slot<S>,
        x: [*const Group; ROWS],
        half: usize,
        dots: &mut [Vectors<S>; ROWS],
        sums: &mut [Vectors<S>; ROWS],
    ) {
        let (s, vectors, part) = (slot.s, S::SCALED_TILE.1, HALVES.then_some(half));
        // SAFETY: the caller vouches for the groups.
        let x = x.map(|group| unsafe { &*group });
        if HALVES || half == 0 {
            for r in 0..ROWS {
                for v in 0..vectors {
                    dots[r][v] = s.add(s.open_sum(), x[r].correction(s, BIAS, part));
                }
            }
        }
        // SAFETY: the caller vouches for the slot.
        unsafe {
            unroll!(i in 4 => for r in 0..ROWS {
                for v in 0..vectors {
                    // With a second scale to hold, there are no registers to load four at once.
                    let w = match HALVES {
                        true => s.load(slot.quad(4 * half + i, v)),
                        false => s.load_nth(slot.start, (4 * half + i) * vectors + v),
                    };
                    dots[r][v] = s.dot(dots[r][v], w, x[r].words(s, half), i);
                }
            });
            if !HALVES && half == 0 {
                return;
            }
            for r in 0..ROWS {
                for v in 0..vectors {
                    let product = s.fmul(s.close_sum(dots[r][v]), s.load(slot.scale(half, v)));
                    sums[r][v] = s.fma(sums[r][v], product, s.splat_float(x[r].scale));
                    if OFFSETS {
                        let offset = s.load(slot.offset(half, v));
                        sums[r][v] = s.fma(sums[r][v], offset, x[r].total(s, part));
                    }
                }
            }
        }
    }
}

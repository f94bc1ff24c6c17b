//! The product of many rows with quantised weights, which loses nothing of the weights.
//!
//! A block of weights that fits the cache is first *staged*: decoded, one vector of columns after
//! another. Many rows of X share that work, and all types share the loops that follow.

use std::marker::PhantomData;

use ork_simd::{Kernel, Simd};

use super::decode::{DECODED_BYTES_PER_GROUP, Decoder, Part, Slot};
use super::dots::{Coding, Dots};
use super::quantise::Reader;
use super::tile::{Filling, MAX_TILE_VECTORS, Tile, TileSizes, Vectors, with_padded_rows};
use super::{Routine, Stage};
use crate::formats::signed_zero;
use crate::layout::{GROUP, PANEL, SPAN};

/// Codes as they are staged: at most `BITS` wide, and centred unless there are offsets.
struct Staged<const HALVES: bool, const OFFSETS: bool, const BITS: usize>;

impl<const HALVES: bool, const OFFSETS: bool, const BITS: usize> Coding
    for Staged<HALVES, OFFSETS, BITS>
{
    const BITS: usize = BITS;
    const ZERO: u8 = if OFFSETS { 0 } else { signed_zero(BITS) };
    const HALVES: bool = HALVES;
    const OFFSETS: bool = OFFSETS;
}

/// The routine for what this decoder makes.
pub fn routine<S: Simd>(decoder: Decoder) -> Routine {
    fn with<S: Simd, C: Coding>(decoder: Decoder) -> Routine {
        let stage = Stage { fill: fill::<S, C>, decoder, bytes_per_group: DECODED_BYTES_PER_GROUP };
        Routine { stage: Some(stage), ..Routine::new::<S, Multiply<C>>(S::SCALED_TILE) }
    }
    // The codes' width matters only where products are added in 16 bits.
    let choose = if const { S::HAS_DOT || S::LANES == 1 } {
        match (decoder.halves, decoder.offsets) {
            (false, false) => with::<S, Staged<false, false, 8>>,
            (true, false) => with::<S, Staged<true, false, 8>>,
            (false, true) => with::<S, Staged<false, true, 5>>,
            (true, true) => with::<S, Staged<true, true, 5>>,
        }
    } else {
        match (decoder.halves, decoder.offsets, decoder.bits) {
            (false, false, ..=4) => with::<S, Staged<false, false, 4>>,
            (false, false, 5) => with::<S, Staged<false, false, 5>>,
            (false, false, 6 | 7) => with::<S, Staged<false, false, 7>>,
            (false, false, _) => with::<S, Staged<false, false, 8>>,
            (true, false, ..=5) => with::<S, Staged<true, false, 5>>,
            (true, false, 6) => with::<S, Staged<true, false, 6>>,
            (true, false, _) => with::<S, Staged<true, false, 7>>,
            (false, true, ..=4) => with::<S, Staged<false, true, 4>>,
            (false, true, _) => with::<S, Staged<false, true, 5>>,
            (true, true, _) => with::<S, Staged<true, true, 5>>,
        }
    };
    choose(decoder)
}

/// # Safety
/// The weights are readable, and there is room to stage their whole panels.
unsafe fn fill<S: Simd, C: Coding>(block: &Filling) {
    assert!(block.decoder.bits <= C::BITS);
    let (stride, first) =
        (block.depth.len() / GROUP, Slot::new::<S>(block.out, C::HALVES, C::OFFSETS));
    for panel in 0..block.columns.div_ceil(PANEL) {
        for (index, (blocks, groups)) in block.spans(panel).enumerate() {
            let out = first.after(panel * PANEL / S::LANES * stride + index * SPAN / GROUP).quad(0);
            // SAFETY: passed on to the caller.
            unsafe { (block.decoder.run)(&Part { blocks, groups, zero: C::ZERO, out, stride }) };
        }
    }
}

/// Multiplies by staged weights.
struct Multiply<C>(PhantomData<C>);

impl<C: Coding> Kernel for Multiply<C> {
    type Args = Tile;

    #[inline(always)]
    unsafe fn run<S: Simd>(s: S, tile: &Tile) {
        // SAFETY: the caller vouches for the tile.
        with_padded_rows!(tile, S::SCALED_TILE.0, ROWS => unsafe { Self::multiply::<S, ROWS>(s, tile) });
    }
}

impl<C: Coding> Multiply<C> {
    #[inline(always)]
    unsafe fn multiply<S: Simd, const ROWS: usize>(s: S, tile: &Tile) {
        let (vectors, groups) = (S::SCALED_TILE.1, tile.depth.len() / GROUP);
        let first = Slot::new::<S>(tile.staged, C::HALVES, C::OFFSETS);
        for column in (0..tile.columns).step_by(vectors * S::LANES) {
            let mut slots = [first; MAX_TILE_VECTORS];
            for v in 0..vectors {
                // Past the last column's vector, that one is used again.
                let vector = (column + v * S::LANES).min(tile.columns - 1) / S::LANES;
                slots[v] = first.after(vector * groups);
            }
            let mut sums = [[s.splat(0); MAX_TILE_VECTORS]; ROWS];
            // SAFETY: the caller vouches for the tile, and has staged it.
            unsafe {
                for g in tile.depth.start / GROUP..tile.depth.end / GROUP {
                    let mut x = [Reader::new(s, tile.x[0], g); ROWS];
                    for r in 1..ROWS {
                        x[r] = Reader::new(s, tile.x[r], g);
                    }
                    let mut dots = [[Dots::new(x[0], 0); MAX_TILE_VECTORS]; ROWS];
                    unroll!(half in 2 => Self::add_half(&slots, x, half, &mut dots, &mut sums));
                    for v in 0..vectors {
                        slots[v] = slots[v].after(1);
                    }
                }
                tile.write(s, column, vectors, &sums, true);
            }
        }
    }

    /// Adds 16 weights' products to `dots`, and where their scale ends, adds those to `sums`.
    #[inline(always)]
    unsafe fn add_half<S: Simd, const ROWS: usize>(
        slots: &[Slot; MAX_TILE_VECTORS],
        x: [Reader<S>; ROWS],
        half: usize,
        dots: &mut [[Dots<S, C>; MAX_TILE_VECTORS]; ROWS],
        sums: &mut [Vectors<S>; ROWS],
    ) {
        let s = x[0].s;
        if C::HALVES || half == 0 {
            for r in 0..ROWS {
                dots[r] = [Dots::new(x[r], half); MAX_TILE_VECTORS];
            }
        }
        // SAFETY: the caller vouches for the slots.
        unsafe {
            if const { S::LANES == 4 && S::HAS_DOT } {
                Self::dot_by_vector(slots, x, half, dots);
            } else {
                Self::dot_by_quad(slots, x, half, dots);
            }
            if !C::HALVES && half == 0 {
                return;
            }
            for r in 0..ROWS {
                for v in 0..S::SCALED_TILE.1 {
                    let product = s.fmul(dots[r][v].finish(s), s.load(slots[v].scale(half)));
                    sums[r][v] = s.fma(sums[r][v], product, x[r].scale());
                    if const { C::OFFSETS } {
                        let total = x[r].total(C::HALVES.then_some(half));
                        sums[r][v] = s.fma(sums[r][v], s.load(slots[v].offset(half)), total);
                    }
                    if const { S::HAS_FEW_REGISTERS } {
                        sums[r][v] = s.settle(sums[r][v]);
                    }
                }
            }
        }
    }

    /// The order that suits `sdot`, which picks its quad of X for nothing, and leaves few slots for
    /// loading weights.
    #[inline(always)]
    unsafe fn dot_by_vector<S: Simd, const ROWS: usize>(
        slots: &[Slot; MAX_TILE_VECTORS],
        x: [Reader<S>; ROWS],
        half: usize,
        dots: &mut [[Dots<S, C>; MAX_TILE_VECTORS]; ROWS],
    ) {
        let s = x[0].s;
        for v in 0..S::SCALED_TILE.1 {
            // SAFETY: the caller vouches for the slots.
            let w = unsafe { s.load_four(slots[v].quad(4 * half)) };
            unroll!(i in 4 => for r in 0..ROWS {
                dots[r][v].add(s, w[i], x[r].codes(half), 4 * half + i);
                dots[r][v].settle(s);
            });
        }
    }

    /// The order for the other sets, in which all vectors share each quad of X that is picked.
    #[inline(always)]
    unsafe fn dot_by_quad<S: Simd, const ROWS: usize>(
        slots: &[Slot; MAX_TILE_VECTORS],
        x: [Reader<S>; ROWS],
        half: usize,
        dots: &mut [[Dots<S, C>; MAX_TILE_VECTORS]; ROWS],
    ) {
        let s = x[0].s;
        // Where only two quads' products fit 16 bits, finishing them at once frees registers.
        let step = if const { !S::HAS_DOT && Dots::<S, C>::RUN == 2 } { 2 } else { 1 };
        unroll!(i in 4 => if i.is_multiple_of(step) {
            let (first, last) = (4 * half + i, 4 * half + i + step - 1);
            let mut w = [[s.splat(0); 2]; MAX_TILE_VECTORS];
            for v in 0..S::SCALED_TILE.1 {
                // SAFETY: the caller vouches for the slots.
                w[v] = unsafe { [s.load(slots[v].quad(first)), s.load(slots[v].quad(last))] };
            }
            // The compiler would not always unroll this, and the sums would then be in memory.
            unroll!(const R in ..ROWS => for v in 0..S::SCALED_TILE.1 {
                dots[R][v].add(s, w[v][0], x[R].codes(half), first);
                if step == 2 {
                    dots[R][v].add(s, w[v][1], x[R].codes(half), last);
                }
                dots[R][v].settle(s);
            });
        });
    }
}

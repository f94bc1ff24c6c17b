//! The two passes that a token can make over a band of a state.

use ork_simd::Simd;

use crate::memory::{FloatRows, Floats, Grid, Lanes, for_each_vector};

/// The most rows in a band. With the usual 128 columns it is 16 KiB, which stays in the cache.
pub const BAND_ROWS: usize = 32;

/// The rows that go through a pass together. They share the loads of the token's vectors, and give
/// the processor that many independent sums.
const GROUP: usize = 4;

/// A band of a state.
pub struct States<'a> {
    width: usize,
    /// Where it is read from: an input at first, and `next` after any update.
    current: FloatRows<'a>,
    next: FloatRows<'a>,
}

/// What a token does to every row: `row = row * decay + key * amount`, with an amount for each.
#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub decay: Floats<'a>,
    pub key: Floats<'a>,
    /// What the new row is multiplied by, to give its result.
    pub query: Floats<'a>,
}

impl<'a> States<'a> {
    /// The band is kept in `place`. It starts as `initial`, or else as what is there.
    pub fn new(width: usize, initial: Option<Grid<'a>>, place: Floats<'a>) -> Self {
        let next = Grid::cut_from(place.row(), width, place.len() / width);
        if let Some(initial) = initial {
            // In decoding, a state comes from memory and is used once, so fetching it is the cost.
            (0..initial.row_count()).for_each(|row| initial.row(row).floats().prefetch());
            place.prefetch();
        }
        Self { width, current: initial.unwrap_or(next).float_rows(), next: next.float_rows() }
    }

    /// Sets each of `recalled` to `(row * decay) . key`.
    #[inline(always)]
    pub fn recall<S: Simd>(&self, s: S, token: Token, recalled: Floats) {
        let grouped = recalled.len() / GROUP * GROUP;
        for first in (0..grouped).step_by(GROUP) {
            self.recall_rows::<S, GROUP>(s, token, first, recalled);
        }
        for row in grouped..recalled.len() {
            self.recall_rows::<S, 1>(s, token, row, recalled);
        }
    }

    /// Updates each row with its amount, and sets each of `results` to `row . query`.
    #[inline(always)]
    pub fn update<S: Simd>(&mut self, s: S, token: Token, amounts: Floats, results: Floats) {
        let grouped = results.len() / GROUP * GROUP;
        for first in (0..grouped).step_by(GROUP) {
            self.update_rows::<S, GROUP>(s, token, first, amounts, results);
        }
        for row in grouped..results.len() {
            self.update_rows::<S, 1>(s, token, row, amounts, results);
        }
        self.current = self.next;
    }

    #[inline(always)]
    fn recall_rows<S: Simd, const N: usize>(&self, s: S, token: Token, first: usize, to: Floats) {
        let [decay, key, _] = token.vectors(self.width);
        let (rows, mut sums) = (self.current.group::<N>(first, self.width), [s.splat(0); N]);
        for_each_vector::<S>(
            self.width,
            inlined!(|at| {
                let weights = s.fmul(decay.load(s, at), key.load(s, at));
                for row in 0..N {
                    sums[row] = s.fma(sums[row], rows[row].load(s, at), weights);
                }
            }),
        );
        store_totals(s, sums, to.part(first..first + N));
    }

    #[inline(always)]
    fn update_rows<S: Simd, const N: usize>(
        &self,
        s: S,
        token: Token,
        first: usize,
        amounts: Floats,
        to: Floats,
    ) {
        let [decay, key, query] = token.vectors(self.width);
        let (old, new) =
            (self.current.group::<N>(first, self.width), self.next.group::<N>(first, self.width));
        let amounts = amounts.part(first..first + N);
        let amounts: [f32; N] = std::array::from_fn(|row| amounts.get(row));
        let mut sums = [s.splat(0); N];
        for_each_vector::<S>(
            self.width,
            inlined!(|at| {
                let (decay, key, query) = (decay.load(s, at), key.load(s, at), query.load(s, at));
                let mut values = [s.splat(0); N];
                for row in 0..N {
                    let decayed = s.fmul(old[row].load(s, at), decay);
                    values[row] = s.fma(decayed, key, s.splat_float(amounts[row]));
                }
                for row in 0..N {
                    new[row].store(s, at, values[row]);
                    sums[row] = s.fma(sums[row], values[row], query);
                }
            }),
        );
        store_totals(s, sums, to.part(first..first + N));
    }
}

impl<'a> Token<'a> {
    /// With their lengths known to be one number, loads from them need no checks.
    #[inline(always)]
    fn vectors(self, width: usize) -> [Floats<'a>; 3] {
        [self.decay.nth_part(0, width), self.key.nth_part(0, width), self.query.nth_part(0, width)]
    }
}

/// Sets each of `to` to the sum of one vector's lanes.
#[inline(always)]
fn store_totals<S: Simd, const N: usize>(s: S, sums: [S::Vector; N], to: Floats) {
    if let (&[a, b, c, d], 4..) = (&sums[..], S::LANES) {
        // Each round halves the lanes that a row's sum is spread over, for all four at once.
        let mut totals = add_neighbours(s, add_neighbours(s, a, b), add_neighbours(s, c, d));
        for _ in 2..S::LANES.ilog2() {
            totals = add_neighbours(s, totals, totals);
        }
        return to.store(s, Lanes::some::<S>(0, 4), totals);
    }
    for (row, sums) in sums.into_iter().enumerate() {
        to.set(row, s.sum_of_floats(sums));
    }
}

/// The sums of the pairs of lanes of `a`, and then of `b`. On Arm it is one instruction.
#[inline(always)]
fn add_neighbours<S: Simd>(s: S, a: S::Vector, b: S::Vector) -> S::Vector {
    let [even, odd] = s.deinterleave(a, b);
    s.fadd(even, odd)
}

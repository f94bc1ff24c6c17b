//! Random signs and a block Walsh-Hadamard transform along K.
//!
//! The NPU has one scale for a whole row, which one outlying channel would use up. Rotating X and W
//! alike spreads the outlier over its block and leaves their product as it was.

use std::array;
use std::sync::LazyLock;

use bytemuck::{cast_slice, cast_slice_mut};
use ork_driver_api::{SharedSlice, Variance};
use ork_simd::{Simd, butterflies, prefetch_to_second_level, vectorised};

/// What the first pass transforms in registers.
const SMALLEST_BLOCK: usize = 64;
/// Larger blocks gain nothing, and would leave the first-level cache.
const LARGEST_BLOCK: usize = 4096;

/// Values between the one being read and the one being fetched.
const PREFETCH_AHEAD: usize = 2048;
/// The signs are this small, so that no block's sum can overflow.
const SHRINK: f32 = 1.0 / LARGEST_BLOCK as f32;

#[repr(align(64))]
struct Signs([f32; LARGEST_BLOCK]);

static SIGNS: LazyLock<Signs> = LazyLock::new(|| {
    let mut rng = fastrand::Rng::with_seed(3588);
    Signs(array::from_fn(|_| if rng.bool() { SHRINK } else { -SHRINK }))
});

/// How a row has been converted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scaled {
    /// What its values must be multiplied by.
    pub scale: f32,
    /// Its rounding errors may all be in one column out of this many.
    pub gathering: f32,
}

impl Scaled {
    /// A row that has not been rotated.
    pub const fn by(scale: f32) -> Self {
        Self { scale, gathering: 1.0 }
    }
}

impl Default for Scaled {
    fn default() -> Self {
        Self::by(0.0)
    }
}

/// The rotation for one K.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rotation {
    depth: usize,
}

impl Rotation {
    /// Pads K until a large enough block divides it. Wide rows need larger blocks.
    pub fn new(k: usize) -> Self {
        Self { depth: k.next_multiple_of(if k > 2048 { 256 } else { SMALLEST_BLOCK }) }
    }

    /// The length of a rotated row.
    pub fn depth(self) -> usize {
        self.depth
    }

    /// How many channels are mixed together.
    pub fn block(self) -> usize {
        LARGEST_BLOCK.min(1 << self.depth.trailing_zeros())
    }

    /// The sign that a channel gets before the transform.
    pub fn sign(channel: usize) -> f32 {
        SIGNS.0[channel % LARGEST_BLOCK].signum()
    }

    /// What the product of two rotated rows must be multiplied by, as neither is normalised.
    pub fn shortfall(self) -> f32 {
        1.0 / (SHRINK * SHRINK * self.block() as f32)
    }

    /// The variance, in each of a row's own values, of rounding the rotated row as `scaled` says.
    pub fn variance(self, Scaled { scale, gathering }: Scaled) -> Variance {
        let mean = f64::from(scale).powi(2) * f64::from(self.shortfall()) / 12.0;
        Variance { mean, excess: mean * f64::from(gathering - 1.0) }
    }

    /// [`Scaled::gathering`] for a row that is rounded to steps of `scale`.
    pub fn gathering(self, row: SharedSlice<f32>, scale: f32) -> f32 {
        // Values under this could not move the transform by a step, even if all were as large.
        let (block, least) = (self.block(), scale / SHRINK / (self.block() as f32).sqrt());
        let of_block = |start: usize| {
            let part = row.part(start..row.len().min(start + block));
            let counts = |at: usize| {
                at < part.len() && part.part(at..at + 1).values().any(|it| it.abs() > least)
            };
            block / reached_columns(block, counts)
        };
        (0..row.len()).step_by(block).map(of_block).max().unwrap_or(1) as f32
    }

    /// Rotates a row, reading each value once.
    pub fn apply(self, row: SharedSlice<f32>, rotated: &mut [f32]) {
        assert!(row.len() <= self.depth && rotated.len() == self.depth);
        rotate(row, self.block(), &SIGNS.0, rotated);
    }
}

/// How many columns of a block its rounding errors can reach, given the columns whose values count.
///
/// A sparse row's transform repeats its magnitudes, and so do its rounding errors. Once the transform
/// is undone, they lie only in columns whose numbers are an exclusive or of an odd count of those
/// columns' numbers. Elimination over the numbers' bits counts such columns.
fn reached_columns(block: usize, counts: impl Fn(usize) -> bool) -> usize {
    if counts(0) && (0..block.ilog2()).all(|bit| counts(1 << bit)) {
        return block;
    }
    // In this order a dense row reaches every column within a few steps.
    let mut columns = (0..block).map(|step| step * 2533 % block).filter(|&at| counts(at));
    let Some(first) = columns.next() else { return block };
    let (mut basis, mut reached) = ([0; LARGEST_BLOCK.ilog2() as usize], 1);
    while reached < block
        && let Some(column) = columns.next()
    {
        let mut rest = column ^ first;
        while let Some(top) = rest.checked_ilog2().map(|top| &mut basis[top as usize]) {
            if *top == 0 {
                (*top, reached) = (rest, 2 * reached);
            }
            rest ^= *top;
        }
    }
    reached
}

vectorised! {
    fn rotate<S>(s, row: SharedSlice<f32>, block: usize, signs: &[f32], rotated: &mut [f32]) -> () {
        rotate_with(s, row, block, signs, rotated);
    }
}

#[inline(always)]
fn rotate_with<S: Simd>(
    s: S,
    row: SharedSlice<f32>,
    block: usize,
    signs: &[f32],
    rotated: &mut [f32],
) {
    for (start, values) in (0..).step_by(LARGEST_BLOCK).zip(rotated.chunks_mut(LARGEST_BLOCK)) {
        let source = row.part(start.min(row.len())..row.len().min(start + LARGEST_BLOCK));
        match SMALLEST_BLOCK / S::LANES {
            4 => begin::<S, 4>(s, source, signs, values),
            8 => begin::<S, 8>(s, source, signs, values),
            16 => begin::<S, 16>(s, source, signs, values),
            _ => begin::<S, SMALLEST_BLOCK>(s, source, signs, values),
        }
        // Three levels to a pass over memory, while that many remain.
        let (vectors, mut span) = (cast_slice_mut(values), SMALLEST_BLOCK / S::LANES);
        while span < block / S::LANES {
            match block / S::LANES / span {
                2 => merge::<S, 2>(s, vectors, span),
                4 => merge::<S, 4>(s, vectors, span),
                _ => merge::<S, 8>(s, vectors, span),
            }
            span *= 8;
        }
    }
}

/// The values that the first pass transforms together.
type Run = [f32; SMALLEST_BLOCK];

/// Applies the signs and transforms each run, of `WAYS` vectors. Past its end, `source` is zeros.
#[inline(always)]
fn begin<S: Simd, const WAYS: usize>(
    s: S,
    source: SharedSlice<f32>,
    signs: &[f32],
    values: &mut [f32],
) {
    let (signs, whole) = (signs.as_chunks().0, source.len() / SMALLEST_BLOCK);
    let outs: &mut [Run] = values.as_chunks_mut().0;
    let mut ahead = source.as_ptr().wrapping_add(PREFETCH_AHEAD);
    for ((signs, out), run) in signs.iter().zip(&mut *outs).zip(source.runs()) {
        // Memory would otherwise stand idle during the later passes, and then hold up this one.
        for line in (0..SMALLEST_BLOCK).step_by(16) {
            prefetch_to_second_level(ahead.wrapping_add(line).cast());
        }
        ahead = ahead.wrapping_add(SMALLEST_BLOCK);
        transform_run::<S, WAYS>(s, &run, signs, out);
    }
    if let [out, padding @ ..] = &mut outs[whole..] {
        let (mut ragged, rest) = ([0.0; SMALLEST_BLOCK], source.remainder(SMALLEST_BLOCK));
        rest.copy_to(&mut ragged[..rest.len()]);
        transform_run::<S, WAYS>(s, &ragged, &signs[whole], out);
        padding.fill([0.0; SMALLEST_BLOCK]);
    }
}

#[inline(always)]
fn transform_run<S: Simd, const WAYS: usize>(s: S, run: &Run, signs: &Run, out: &mut Run) {
    let mut held = [s.splat(0); WAYS];
    for ((held, values), signs) in held.iter_mut().zip(cast_slice(run)).zip(cast_slice(signs)) {
        *held = s.hadamard(s.fmul(s.load_floats(values), s.load_floats(signs)));
    }
    butterflies(s, &mut held);
    for (out, held) in cast_slice_mut(out).iter_mut().zip(held) {
        *out = s.to_floats(held);
    }
}

/// Makes one transform of every `WAYS` that are `span` vectors long.
#[inline(always)]
fn merge<S: Simd, const WAYS: usize>(s: S, vectors: &mut [S::Floats], span: usize) {
    for merged in vectors.chunks_exact_mut(WAYS * span) {
        let mut parts = merged.chunks_exact_mut(span);
        let mut parts: [_; WAYS] =
            array::from_fn(|_| &mut parts.next().unwrap_or_default()[..span]);
        for index in 0..span {
            let mut held = [s.splat(0); WAYS];
            for (held, part) in held.iter_mut().zip(&parts) {
                *held = s.load_floats(&part[index]);
            }
            butterflies(s, &mut held);
            for (part, held) in parts.iter_mut().zip(held) {
                part[index] = s.to_floats(held);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use ork_simd::Portable;
    use ork_tensor::{hadamard, synthetic};

    use super::*;

    #[test]
    fn errors_gather_in_the_columns_that_a_sparse_row_spans() {
        let reached = |columns: &[usize]| reached_columns(1024, |at| columns.contains(&at));
        assert_eq!(
            [reached(&[]), reached(&[7]), reached(&[7, 900]), reached(&[1, 2, 4])],
            [1024, 1, 2, 4]
        );
        assert_eq!(reached_columns(1024, |at| at % 32 == 5), 32);
        assert_eq!(reached_columns(1024, |at| at % 7 == 3), 1024);
    }

    #[test]
    fn every_block_size_matches_the_plain_transform() {
        let sizes = [(1, 64), (576, 64), (896, 128), (4304, 256), (18944, 512), (1000, 1024)];
        for (k, block) in sizes.into_iter().chain([(6144, 2048), (8192, 4096)]) {
            let (row, rotation) = (synthetic::floats(k, 1), Rotation::new(k));
            assert_eq!(rotation.block(), block);
            let signed = |(channel, value): (_, &f32)| value * Rotation::sign(channel);
            let mut expected: Vec<f32> = row.iter().enumerate().map(signed).collect();
            expected.resize(rotation.depth(), 0.0);
            hadamard::transform(&mut expected, block);

            let mut native = vec![f32::NAN; rotation.depth()];
            let mut portable = native.clone();
            rotation.apply(row[..].into(), &mut native);
            rotate_with(Portable, row[..].into(), block, &SIGNS.0, &mut portable);
            assert_eq!(native, portable);
            #[cfg(target_arch = "x86_64")]
            if let Some(avx2) = ork_simd::Avx2::<false>::detect() {
                rotate_with(avx2, row[..].into(), block, &SIGNS.0, &mut portable);
                assert_eq!(native, portable);
            }
            for (value, expected) in native.iter().zip(expected) {
                assert!((value * rotation.shortfall().sqrt() - expected).abs() < 1e-5, "K = {k}");
            }
        }
    }
}

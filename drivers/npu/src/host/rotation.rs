//! Random signs and a block Walsh-Hadamard transform along K.
//!
//! The NPU has one scale for a whole row, which one outlying channel would use up. Rotating X and W
//! alike spreads the outlier over its block and leaves their product as it was.

use std::array;
use std::sync::LazyLock;

use super::simd::{Isa, vectorised};

/// Eight vectors of eight lanes, which the first pass transforms in registers.
const SMALLEST_BLOCK: usize = 64;
/// Larger blocks gain nothing, and would leave the first-level cache.
const LARGEST_BLOCK: usize = 4096;

static SIGNS: LazyLock<[f32; LARGEST_BLOCK]> = LazyLock::new(|| {
    let mut rng = fastrand::Rng::with_seed(3588);
    array::from_fn(|_| if rng.bool() { 1.0 } else { -1.0 })
});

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
        SIGNS[channel % LARGEST_BLOCK]
    }

    /// Rotates a row, reading each value once.
    ///
    /// Each output is a mean and not a sum, so that nothing overflows. The product of two rotated
    /// rows is therefore [`Rotation::block`] times too small.
    pub fn apply(self, row: &[f32], rotated: &mut [f32]) {
        assert!(row.len() <= self.depth && rotated.len() == self.depth);
        rotate(row, self.block(), &*SIGNS, rotated);
    }
}

vectorised! {
    fn rotate(isa, row: &[f32], block: usize, signs: &[f32], rotated: &mut [f32]) -> () {
        rotate_with(isa, row, block, signs, rotated);
    }
}

#[inline(always)]
fn rotate_with<I: Isa>(isa: I, row: &[f32], block: usize, signs: &[f32], rotated: &mut [f32]) {
    let (whole, rest) = row.as_chunks::<SMALLEST_BLOCK>();
    let mut ragged = [0.0; SMALLEST_BLOCK];
    ragged[..rest.len()].copy_from_slice(rest);
    let mut runs = whole.iter().chain([&ragged]);
    let mut signs = signs.as_chunks::<SMALLEST_BLOCK>().0.iter().cycle();
    let mean = isa.load(&[(block as f32).recip(); 8]);

    for values in rotated.chunks_exact_mut(block) {
        let vectors = values.as_chunks_mut::<8>().0;
        for (out, signs) in vectors.as_chunks_mut::<8>().0.iter_mut().zip(&mut signs) {
            let run = runs.next().unwrap_or(&[0.0; SMALLEST_BLOCK]).as_chunks::<8>().0;
            let mut held = [mean; 8];
            for ((held, values), signs) in held.iter_mut().zip(run).zip(signs.as_chunks().0) {
                *held = isa.hadamard(isa.mul(isa.load(values), isa.mul(isa.load(signs), mean)));
            }
            butterflies(isa, &mut held);
            for (out, held) in out.iter_mut().zip(held) {
                *out = isa.store(held);
            }
        }
        // Three levels to a pass over memory, while that many remain.
        let mut span = 8;
        while span < vectors.len() {
            match vectors.len() / span {
                2 => merge::<I, 2>(isa, vectors, span),
                4 => merge::<I, 4>(isa, vectors, span),
                _ => merge::<I, 8>(isa, vectors, span),
            }
            span *= 8;
        }
    }
}

/// Makes one transform of every `WAYS` that are `span` vectors long.
#[inline(always)]
fn merge<I: Isa, const WAYS: usize>(isa: I, vectors: &mut [[f32; 8]], span: usize) {
    for merged in vectors.chunks_exact_mut(WAYS * span) {
        let mut parts = merged.chunks_exact_mut(span);
        let mut parts: [_; WAYS] =
            array::from_fn(|_| &mut parts.next().unwrap_or_default()[..span]);
        for index in 0..span {
            let mut held = [isa.load(&[0.0; 8]); WAYS];
            for (held, part) in held.iter_mut().zip(&parts) {
                *held = isa.load(&part[index]);
            }
            butterflies(isa, &mut held);
            for (part, held) in parts.iter_mut().zip(held) {
                part[index] = isa.store(held);
            }
        }
    }
}

#[inline(always)]
fn butterflies<I: Isa, const WAYS: usize>(isa: I, held: &mut [I::Vector; WAYS]) {
    for level in 0..WAYS.ilog2() {
        for low in 0..WAYS {
            let high = low | 1 << level;
            if high != low {
                let (a, b) = (held[low], held[high]);
                (held[low], held[high]) = (isa.add(a, b), isa.sub(a, b));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use ork_tensor::{hadamard, synthetic};

    use super::*;
    use crate::host::simd::portable::Portable;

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
            rotation.apply(&row, &mut native);
            rotate_with(Portable, &row, block, &*SIGNS, &mut portable);
            assert_eq!(native, portable);
            for (value, expected) in native.iter().zip(expected) {
                assert!((value * (block as f32).sqrt() - expected).abs() < 1e-5, "K = {k}");
            }
        }
    }
}

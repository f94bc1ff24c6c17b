//! The Walsh-Hadamard transform across vectors. [`Simd::hadamard`] is the one within a vector.

use crate::Simd;

/// Transforms each lane of the floats in `held`, whose length is a constant power of two. The
/// result is not normalised.
#[inline(always)]
pub fn butterflies<S: Simd>(s: S, held: &mut [S::Vector]) {
    each_pair(
        held,
        #[inline(always)]
        |a, b| (s.fadd(a, b), s.fsub(a, b)),
    );
}

/// The same for shorts.
#[inline(always)]
pub fn butterflies_of_shorts<S: Simd>(s: S, held: &mut [S::Vector]) {
    each_pair(
        held,
        #[inline(always)]
        |a, b| (s.add_shorts(a, b), s.sub_shorts(a, b)),
    );
}

#[inline(always)]
fn each_pair<V: Copy>(held: &mut [V], mix: impl Fn(V, V) -> (V, V)) {
    for level in 0..held.len().ilog2() {
        for low in 0..held.len() {
            let high = low | 1 << level;
            if high != low {
                (held[low], held[high]) = mix(held[low], held[high]);
            }
        }
    }
}

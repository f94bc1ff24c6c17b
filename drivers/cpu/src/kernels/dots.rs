//! Multiplying a group of codes by a group of X, as cheaply as the codes' width allows.
//!
//! Without a dot product instruction, bytes are multiplied into 16 bits, and widening those costs
//! as much again. Narrow codes leave room to add several products first.

use std::marker::PhantomData;

use ork_simd::Simd;

use super::quantise::Reader;
use crate::formats::{Codes, Decoded};

/// What a multiplication has to know about some codes. The constants are those of [`Codes`].
pub trait Coding {
    const BITS: usize;
    const ZERO: u8;
    const HALVES: bool;
    const OFFSETS: bool;
}

impl<F: Codes> Coding for F {
    const BITS: usize = F::BITS;
    const ZERO: u8 = F::ZERO;
    const HALVES: bool = F::HALVES;
    const OFFSETS: bool = F::OFFSETS;
}

/// The integer sum of the products that share a scale: those of a group, or of half of one.
pub struct Dots<S: Simd, C> {
    sum: S::Vector,
    /// What has yet to be widened.
    products: Option<S::Products>,
    coding: PhantomData<C>,
}

impl<S: Simd, C> Copy for Dots<S, C> {}

impl<S: Simd, C> Clone for Dots<S, C> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S: Simd, C: Coding> Dots<S, C> {
    /// Unsigned codes of eight bits, as on x86, could overflow 16 bits in one pair of products. So
    /// those are multiplied as signed ones.
    const IS_SIGNED: bool = !S::HAS_DOT && C::BITS == 8;
    /// The bits in a code's magnitude. With no zero to take off and no offset, codes have a sign.
    const MAGNITUDE: usize = C::BITS - (C::ZERO == 0 && !C::OFFSETS) as usize;
    /// The quads whose products fit 16 bits together, and share a scale.
    pub const RUN: usize = match (128 >> Self::MAGNITUDE, if C::HALVES { 4 } else { 8 }) {
        (0, _) => 1,
        (fit, share) if fit < share => fit,
        (_, share) => share,
    };

    /// Starts the sum that begins with this half of `x`.
    #[inline(always)]
    pub fn new(x: Reader<S>, half: usize) -> Self {
        let mut sum = x.s.open_sum();
        if const { C::ZERO != 0 && !Self::IS_SIGNED } {
            sum = x.s.add(sum, x.correction(C::ZERO, C::HALVES.then_some(half)));
        }
        Self { sum, products: None, coding: PhantomData }
    }

    /// Adds a quad of the group. `x` holds that quad's half.
    #[inline(always)]
    pub fn add(&mut self, s: S, w: S::Vector, x: S::Words<'_>, quad: usize) {
        if const { S::HAS_DOT } {
            self.sum = s.dot(self.sum, w, x, quad % 4);
        } else if const { Self::IS_SIGNED } {
            self.sum = s.sum_products(self.sum, s.signed_products(w, x, quad % 4));
        } else {
            let mut products = s.products(w, x, quad % 4);
            if let Some(earlier) = self.products.take() {
                products = s.add_products(earlier, products);
            }
            match (quad + 1) % Self::RUN {
                0 => self.sum = s.sum_products(self.sum, products),
                _ => self.products = Some(products),
            }
        }
    }

    /// See [`Simd::settle`].
    #[inline(always)]
    pub fn settle(&mut self, s: S) {
        if const { S::HAS_DOT } || self.products.is_none() {
            self.sum = s.settle(self.sum);
        } else if let Some(products) = &mut self.products {
            *products = s.settle_products(*products);
        }
    }

    /// The sum, as floats.
    #[inline(always)]
    pub fn finish(self, s: S) -> S::Vector {
        s.close_sum(self.sum)
    }
}

/// Adds a group's product with one row to `sums`: the codes' to the first, and the offsets' to the
/// last.
#[inline(always)]
pub fn add_group<S: Simd, C: Coding>(sums: &mut [S::Vector], w: &Decoded<S>, x: Reader<S>) {
    let (s, last) = (x.s, sums.len() - 1);
    let mut dots = Dots::<S, C>::new(x, 0);
    let codes = x.codes(0);
    unroll!(quad in 4 => dots.add(s, w.codes[quad], codes, quad));
    let mut first_half = s.splat(0);
    if const { C::HALVES } {
        first_half = s.fmul(dots.finish(s), w.scales[0]);
        dots = Dots::new(x, 1);
    }
    let codes = x.codes(1);
    unroll!(quad in [4 5 6 7] => dots.add(s, w.codes[quad], codes, quad));
    let product = match const { C::HALVES } {
        true => s.fma(first_half, dots.finish(s), w.scales[1]),
        false => s.fmul(dots.finish(s), w.scales[0]),
    };
    sums[0] = s.fma(sums[0], product, x.scale());
    if const { C::OFFSETS } {
        unroll!(half in halves C::HALVES => {
            sums[last] = s.fma(sums[last], w.offsets[half], x.total(C::HALVES.then_some(half)));
        });
    }
}

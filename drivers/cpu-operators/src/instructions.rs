//! Choosing an instruction set, and compiling code for it.

use std::cell::Cell;
use std::marker::PhantomData;

#[cfg(target_arch = "aarch64")]
use ork_simd::Neon;
#[cfg(target_arch = "x86_64")]
use ork_simd::{Avx2, Avx512};
use ork_simd::{Kernel, Portable, Simd};

/// A set that this machine has.
#[derive(Clone, Copy)]
pub enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2<false>),
    /// No operator has a use for the dot product, so both kinds of NEON share one copy of the code.
    #[cfg(target_arch = "aarch64")]
    Neon {
        has_dot: bool,
    },
    Portable,
}

/// Evaluates an expression with `$s` bound to the set's [`Simd`] value.
macro_rules! on_set {
    ($set:expr, |$s:ident| $body:expr) => {
        match $set {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512($s) => $body,
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2($s) => $body,
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon { .. } => {
                let $s = ork_simd::Neon::BASELINE;
                $body
            }
            InstructionSet::Portable => {
                let $s = ork_simd::Portable;
                $body
            }
        }
    };
}

impl InstructionSet {
    /// Fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let sets = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::<true>::detect().map(|_| Self::Neon { has_dot: true }),
            #[cfg(target_arch = "aarch64")]
            Some(Self::Neon { has_dot: false }),
            Some(Self::Portable),
        ];
        sets.into_iter().flatten()
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => Avx512::<false>::NAME,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => Avx2::<false>::NAME,
            #[cfg(target_arch = "aarch64")]
            Self::Neon { has_dot: true } => Neon::<true>::NAME,
            #[cfg(target_arch = "aarch64")]
            Self::Neon { has_dot: false } => Neon::<false>::NAME,
            Self::Portable => Portable::NAME,
        }
    }
}

/// Runs a block in a function of its own, which is compiled for the instructions of `$s`.
///
/// A vector operation is one instruction only in such a function, and elsewhere is a call. So every
/// function and closure between this and a vector operation is `#[inline(always)]`.
macro_rules! with_instructions {
    ($s:expr, $body:expr) => {
        $crate::instructions::enter($s, inlined!(|| $body))
    };
}

/// Marks a closure `#[inline(always)]`, which Rust allows only where it is an argument or a block's
/// last expression.
macro_rules! inlined {
    ($closure:expr) => {{
        #[inline(always)]
        $closure
    }};
}

/// What [`with_instructions`] expands to.
#[inline(always)]
pub fn enter<S: Simd, F: FnOnce()>(_: S, body: F) {
    struct Call<F>(PhantomData<F>);

    impl<F: FnOnce()> Kernel for Call<F> {
        type Args = Cell<Option<F>>;

        #[inline(always)]
        unsafe fn run<S: Simd>(_: S, body: &Self::Args) {
            if let Some(body) = body.take() {
                body();
            }
        }
    }

    // SAFETY: a value of `S` shows that the machine has the instructions, and `body` is safe.
    unsafe { S::enter::<Call<F>>(&Cell::new(Some(body))) }
}

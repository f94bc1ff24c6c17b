//! The vector operations in which all of Ork's CPU code is written. An instruction set is one file.
//!
//! A vector is some 32-bit lanes. A lane holds an integer, a float, two signed *shorts*, or a *quad*
//! of four bytes. Code is written once over [`Simd`], and compiled for each set in one of two ways:
//!
//! - [`vectorised!`] makes a safe function that picks the widest set whenever it is called. That
//!   suits passes over a row.
//! - A [`Kernel`] becomes a function pointer for one set, which its user picks once. That suits the
//!   inner loops of products.

/// Implements operations as safe methods, each of which is one expression of intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operations {
    ($(fn $name:ident($($arg:ident: $ty:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $ty),*) -> $result {
            // SAFETY: `self` exists only where its instructions do.
            unsafe { $body }
        }
    )*};
}

/// As `operations`, for those that go through a pointer.
macro_rules! accesses {
    ($(fn $name:ident$(<$life:lifetime>)?($($arg:ident: $ty:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $name$(<$life>)?(self, $($arg: $ty),*) -> $result {
            // SAFETY: `self` exists only where its instructions do; the caller vouches for memory.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod butterflies;
mod exponential;
#[cfg(target_arch = "aarch64")]
mod neon;
mod operations;
mod portable;
mod prefetch;
pub mod scaling;
mod transpose;
mod vectorised;

#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub use avx512::Avx512;
pub use butterflies::{butterflies, butterflies_of_shorts};
pub use exponential::Exponential;
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use operations::{BIAS, Kernel, ROUNDER, Simd};
pub use portable::Portable;
pub use prefetch::{prefetch, prefetch_to_second_level};
pub use transpose::{transpose, transpose_square};

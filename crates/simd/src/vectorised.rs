//! Safe functions that run on the machine's widest vectors.

/// Compiles each function for every instruction set, and runs it on the best.
///
/// The first parameter receives that set, whose type is named in the angle brackets. Plain loops in
/// the body are vectorised for it too. Whatever the body calls must be `#[inline(always)]` to get
/// the instructions, and no set has a dot product here.
///
/// ```
/// use ork_simd::{Simd, vectorised};
///
/// vectorised! {
///     /// `values` holds whole vectors.
///     fn square<S>(s, values: &mut [f32]) -> () {
///         for floats in bytemuck::cast_slice_mut::<f32, S::Floats>(values) {
///             let vector = s.load_floats(floats);
///             *floats = s.to_floats(s.fmul(vector, vector));
///         }
///     }
/// }
///
/// let mut values = [3.0; 16];
/// square(&mut values);
/// assert_eq!(values, [9.0; 16]);
/// ```
#[macro_export]
macro_rules! vectorised {
    ($(
        $(#[$doc:meta])*
        $visibility:vis fn $name:ident<$set:ident>($s:ident, $($argument:ident: $ty:ty),*)
            -> $result:ty $body:block
    )*) => {$(
        $(#[$doc])*
        $visibility fn $name($($argument: $ty),*) -> $result {
            #[inline(always)]
            fn generic<$set: $crate::Simd>($s: $set, $($argument: $ty),*) -> $result $body

            #[cfg(target_arch = "x86_64")]
            {
                #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
                fn on_avx512(s: $crate::Avx512<false>, $($argument: $ty),*) -> $result {
                    generic(s, $($argument),*)
                }
                #[target_feature(enable = "avx2,fma,f16c")]
                fn on_avx2(s: $crate::Avx2<false>, $($argument: $ty),*) -> $result {
                    generic(s, $($argument),*)
                }
                if let Some(s) = $crate::Simd::detect() {
                    // SAFETY: the instructions were just detected.
                    return unsafe { on_avx512(s, $($argument),*) };
                } else if let Some(s) = $crate::Simd::detect() {
                    // SAFETY: as above.
                    return unsafe { on_avx2(s, $($argument),*) };
                }
            }
            #[cfg(target_arch = "aarch64")]
            let s = $crate::Neon::BASELINE;
            #[cfg(not(target_arch = "aarch64"))]
            let s = $crate::Portable;
            generic(s, $($argument),*)
        }
    )*};
}

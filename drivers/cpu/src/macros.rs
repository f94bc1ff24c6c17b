//! Macros that turn run-time values into constants.

/// A loop that is certain to be unrolled, so that whatever depends on its index folds away.
macro_rules! unroll {
    ($index:ident in 2 => $body:expr) => { unroll!($index in [0 1] => $body) };
    ($index:ident in 4 => $body:expr) => { unroll!($index in [0 1 2 3] => $body) };
    ($index:ident in 8 => $body:expr) => { unroll!($index in [0 1 2 3 4 5 6 7] => $body) };
    ($index:ident in [$($value:literal)*] => $body:expr) => {{
        $({
            let $index: usize = $value;
            $body;
        })*
    }};
    // Once, or for each half of a group.
    ($index:ident in halves $halves:expr => $body:expr) => {
        unroll!(@below 1 + $halves as usize, $index in [0 1] => $body)
    };
    // Up to 8 times, with a constant. The unused copies are dropped before the optimiser has to read them.
    (const $index:ident in ..$count:expr => $body:expr) => {
        unroll!(@constants $count, $index in [0 1 2 3 4 5 6 7] => $body)
    };
    (@constants $count:expr, $index:ident in [$($value:literal)*] => $body:expr) => {{
        $(if const { $value < $count } {
            const $index: usize = $value;
            $body;
        })*
    }};
    (@below $count:expr, $index:ident in [$($value:literal)*] => $body:expr) => {{
        $(if const { $value < $count } {
            let $index: usize = $value;
            $body;
        })*
    }};
}

/// Evaluates an expression with `$format` naming the description of a weight type.
macro_rules! with_format {
    ($ty:expr, $format:ident => $body:expr) => {
        with_format!($ty, $format, floats => $body, codes => $body)
    };
    ($ty:expr, $format:ident, floats => $floats:expr, codes => $codes:expr) => {
        with_format!(@match $ty, $format, [F32 F16 BF16] => $floats, [
            I8 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS
            TQ1_0 TQ2_0 MXFP4 Q1_0 Q2_0 PQ2_0 PTQ1_0 NVFP4
            IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S
        ] => $codes)
    };
    (@match $ty:expr, $format:ident, $([$($name:ident)*] => $body:expr),*) => {
        match $ty {
            $($(ork_tensor::WeightType::$name => {
                type $format = crate::formats::$name;
                $body
            })*)*
            other => unreachable!("{other} has no description"),
        }
    };
}

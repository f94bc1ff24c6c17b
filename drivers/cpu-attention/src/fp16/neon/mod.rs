//! fp16 arithmetic with NEON.

mod convert;
mod panel;
mod stream;
mod vector;

use half::f16;

use super::{Fp16, QUERY_GAIN};
use crate::ahead::Ahead;
use crate::routines::PanelOperands;
use crate::rows::Rows;

/// The largest accurate sum of one run of a logit. Up to 16, each addition is within 1/256, and a
/// weight ends up within about 1%, which is less than 8-bit activations cost it.
const LARGEST_RUN: f32 = 16.0 * QUERY_GAIN;

/// Proof that the CPU has fp16 arithmetic.
pub struct NeonFp16(());

impl NeonFp16 {
    pub fn detect() -> Option<&'static dyn Fp16> {
        std::arch::is_aarch64_feature_detected!("fp16").then_some(&Self(()))
    }
}

/// Implements each method by the function of the same name.
macro_rules! forward {
    ($(fn $module:ident::$name:ident($($argument:ident: $ty:ty),*) $(-> $result:ty)?;)*) => {$(
        fn $name(&self, $($argument: $ty),*) $(-> $result)? {
            // SAFETY: `self` exists only where its instructions do.
            unsafe { $module::$name($($argument),*) }
        }
    )*};
}

impl Fp16 for NeonFp16 {
    forward! {
        fn convert::round(floats: &[f32], factor: f32, to: &mut [f16]);
        fn convert::to_halves(rows: Rows, to: &mut [f16], ahead: Ahead);
        fn convert::largest(halves: &[f16]) -> f32;
        fn panel::rows_times_panel(product: PanelOperands<f16>, spare: &mut [f16], logits: &mut [f32]) -> bool;
        fn panel::add_columns_times_panel(
            product: PanelOperands<f16>, factor: f32, kept: &[f32], sums: &mut [f32]);
        fn stream::dots(
            rows: Rows, queries: &[f16], scores: &mut [f32], ahead: Ahead) -> bool;
        fn stream::add_weighted(
            rows: Rows, weights: &[f32], spare: &mut [f16], sums: &mut [f32], ahead: Ahead) -> bool;
    }
}

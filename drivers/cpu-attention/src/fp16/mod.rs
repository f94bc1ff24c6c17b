//! Attention's two products in fp16 arithmetic, which Armv8.2 does at twice the rate of f32.
//!
//! fp16 has 11 bits, and ends at 65,504. So no sum spans more than a head or a tile, and the
//! softmax stays in f32. That is not enough for every model: Qwen2's keys have biases that make
//! logits of hundreds, where fp16 is off by a whole unit. A routine whose numbers grow too large
//! says so, and its caller does that work again in f32.

#[cfg(target_arch = "aarch64")]
mod neon;

use std::ops::RangeInclusive;

use half::f16;
#[cfg(target_arch = "aarch64")]
pub use neon::NeonFp16;
use ork_graph::DataType;

use crate::ahead::Ahead;
use crate::routines::PanelOperands;
use crate::rows::{RowList, Rows};

/// A logit is summed in runs of about this many products, whose sizes show whether it is accurate.
pub const RUN: usize = 32;

/// A row of one run would have its whole logit rounded again and again at full size. And the error
/// of a sum grows with its length.
const ROW_LENGTHS: RangeInclusive<usize> = 2 * RUN..=256;

/// Queries are multiplied by this, so that small ones are not subnormal.
pub const QUERY_GAIN: f32 = 64.0;

/// Whether a cache with rows of this type and length can use fp16. One of f32 or bf16 was chosen
/// for its precision or its range.
pub fn suits(ty: DataType, len: usize) -> bool {
    !matches!(ty, DataType::F32 | DataType::BF16)
        && len.is_multiple_of(RUN)
        && ROW_LENGTHS.contains(&len)
}

/// The counterparts of some [`Routines`](crate::routines::Routines), for rows that [suit](suits).
pub trait Fp16: Sync {
    /// Rounds `factor` times each float.
    fn round(&self, floats: &[f32], factor: f32, to: &mut [f16]);

    /// Writes the rows to `to`, end to end.
    fn to_halves(&self, rows: Rows, to: &mut [f16], ahead: Ahead);

    /// The largest magnitude, or NaN if there is one.
    fn largest(&self, halves: &[f16]) -> f32;

    /// Multiplies keys by a panel of queries that have the [`QUERY_GAIN`]. `logits` has room for a
    /// whole tile, and gets the products without the gain. Returns whether they are accurate.
    /// `spare` is half as long as the panel.
    #[must_use]
    fn rows_times_panel(
        &self,
        product: PanelOperands<f16>,
        spare: &mut [f16],
        logits: &mut [f32],
    ) -> bool;

    /// Multiplies values by a panel of weights. The sums are multiplied by `kept`, and gain `factor`
    /// times the products, which the caller keeps from overflowing.
    fn add_columns_times_panel(
        &self,
        product: PanelOperands<f16>,
        factor: f32,
        kept: &[f32],
        sums: &mut [f32],
    );

    /// As [`Fp16::rows_times_panel`], for keys of f16 and queries that lie end to end.
    #[must_use]
    fn dots(&self, rows: Rows, queries: &[f16], scores: &mut [f32], ahead: Ahead) -> bool;

    /// Adds weighted values of f16 to the sums, by way of `spare`, which is as long. After an
    /// overflow it returns false, and has not changed them.
    #[must_use]
    fn add_weighted(
        &self,
        rows: Rows,
        weights: &[f32],
        spare: &mut [f16],
        sums: &mut [f32],
        ahead: Ahead,
    ) -> bool;
}

impl dyn Fp16 {
    /// Gives `reader` the rows as f16: as they are, or else in `spare`.
    pub fn stream<R>(
        &self,
        rows: Rows,
        spare: &mut [f32],
        ahead: Ahead,
        reader: impl FnOnce(Rows, Ahead) -> R,
    ) -> R {
        if rows.ty() == DataType::F16 {
            return reader(rows, ahead);
        }
        let halves = &mut bytemuck::cast_slice_mut(spare)[..rows.count() * rows.len()];
        self.to_halves(rows, halves, ahead);
        reader(RowList::new().of(DataType::F16, rows.len(), halves), Ahead::NOTHING)
    }
}

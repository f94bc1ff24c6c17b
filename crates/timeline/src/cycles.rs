//! A Cortex-A76's cycles for each element of the host's loops, with every load in the L1 cache.
//!
//! The last four are from `benches/model_neon.py` and `benches/model_attention.py`. The others are
//! what `benches/model_host.py` prints under their names, and must be updated when those loops change.

/// An element of X, rotated and rounded to int8.
pub const ROTATE: f64 = 4.95;
/// An element of X, scaled and rounded to fp16.
pub const TO_HALF: f64 = 3.04;
/// An element of X, multiplied by a checksum.
pub const CHECK: f64 = 0.65;
/// A result, scaled to f32 and added to its row's total.
pub const SCALE: f64 = 1.41;
/// A result, added to those of the slices before it.
pub const ADD_SLICE: f64 = 0.9;
/// A result, moved from its cube to its row.
pub const FROM_CUBE: f64 = 1.45;
/// An element of a mask, surveyed for what it hides.
pub const SURVEY: f64 = 1.05;
/// An element of a query, split into two fp16 values.
pub const QUERY: f64 = 7.77;
/// A score, checked and turned into an fp16 weight.
pub const SOFTMAX: f64 = 3.86;
/// A score, with the mask added.
pub const MASK: f64 = 1.68;
/// An element of a tile's weighted values, checked and merged into the result.
pub const MERGE: f64 = 2.45;
/// An element of a key or a value, packed as a weight.
pub const PACK: f64 = 3.67;
/// An element of X, as the guard forecasts one product's error.
pub const FORECAST: f64 = 1.1;
/// An element of a sum, a product or a copy.
pub const ARITHMETIC: f64 = 0.87;
/// An element of a norm.
pub const NORM: f64 = 1.2;
/// An element of RoPE.
pub const ROPE: f64 = 1.58;
/// An element of SwiGLU. It stands for every operator that has no figure of its own.
pub const GATE: f64 = 3.88;
/// A multiply-add of a product on the CPU: q8_0 reaches 53% of two `sdot` a cycle at 60 rows.
pub const PRODUCT: f64 = 1.0 / (0.53 * 32.0);
/// The same where the operands are rotated. With [`WEIGHT_ROTATION`] it comes to 80% at 512 rows.
pub const ROTATED_PRODUCT: f64 = 1.0 / (0.89 * 32.0);
/// A weight, decoded and rotated for such a product.
pub const WEIGHT_ROTATION: f64 = 1.35;
/// A multiply-add of attention on the CPU: in fp16 it reaches over 99% of two f32 `fmla` a cycle.
pub const ATTENTION: f64 = 1.0 / (0.99 * 8.0);

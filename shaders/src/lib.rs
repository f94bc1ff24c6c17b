//! Ork's compute shaders, as SPIR-V. After editing `glsl/`, run `shaders/compile`.
//!
//! Weight formats and tile sizes are specialisation constants, so a kernel has a second module only
//! where it needs another device feature.

/// Cooperative matrices of f16, accumulated in f32.
pub static COOPMAT_F16: &[u8] = include_bytes!("../spv/coopmat_f16.spv");
/// Cooperative matrices of i8, accumulated in i32.
pub static COOPMAT_I8: &[u8] = include_bytes!("../spv/coopmat_i8.spv");
/// Tiles in shared memory, for plain Vulkan 1.1.
pub static TILED: &[u8] = include_bytes!("../spv/tiled.spv");
/// [`TILED`] with integer dot products.
pub static TILED_DOT: &[u8] = include_bytes!("../spv/tiled_dot.spv");
/// A few rows of X against streamed weights, for plain Vulkan 1.1.
pub static GEMV: &[u8] = include_bytes!("../spv/gemv.spv");
/// [`GEMV`] with integer dot products.
pub static GEMV_DOT: &[u8] = include_bytes!("../spv/gemv_dot.spv");
/// Rows of a weight decoded to f32, for plain Vulkan 1.1.
pub static ROWS: &[u8] = include_bytes!("../spv/rows.spv");
/// [`COOPMAT_F16`] for rows that [`ROUTES`] has sorted by expert.
pub static COOPMAT_ROUTED: &[u8] = include_bytes!("../spv/coopmat_routed.spv");
/// [`TILED`] likewise.
pub static TILED_ROUTED: &[u8] = include_bytes!("../spv/tiled_routed.spv");
/// [`GEMV`] likewise.
pub static GEMV_ROUTED: &[u8] = include_bytes!("../spv/gemv_routed.spv");
/// [`GEMV`] for one row, which it computes as [`CHAIN`] would.
pub static GEMV_SOURCE: &[u8] = include_bytes!("../spv/gemv_source.spv");
/// Sorts rows by expert.
pub static ROUTES: &[u8] = include_bytes!("../spv/routes.spv");
/// Flags rows that rounding may have spoiled.
pub static CHECK: &[u8] = include_bytes!("../spv/check.spv");
/// Several row operators, on rows that stay in registers.
pub static CHAIN: &[u8] = include_bytes!("../spv/chain.spv");
/// Copies, gathers and scatters elements of any type.
pub static MOVE: &[u8] = include_bytes!("../spv/move.spv");
/// Copies plain memory.
pub static COPY_CHUNKS: &[u8] = include_bytes!("../spv/copy_chunks.spv");
/// The windows of a convolution or a pool.
pub static WINDOWS: &[u8] = include_bytes!("../spv/windows.spv");
/// Softmax, sums and sorts.
pub static WHOLE_ROWS: &[u8] = include_bytes!("../spv/whole_rows.spv");
/// Products of two views.
pub static VIEWS: &[u8] = include_bytes!("../spv/views.spv");
/// Attention for many tokens, on cooperative matrices.
pub static ATTENTION_COOPMAT: &[u8] = include_bytes!("../spv/attention_coopmat.spv");
/// Attention over one split of the cache, for plain Vulkan 1.1.
pub static ATTENTION_SPLIT: &[u8] = include_bytes!("../spv/attention_split.spv");
/// Adds up the splits of either kernel of attention.
pub static ATTENTION_MERGE: &[u8] = include_bytes!("../spv/attention_merge.spv");

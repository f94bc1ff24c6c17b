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

//! Which kernel serves a shape. Nothing here touches the device.

use crate::gpu::Caps;
use crate::kernel::{Kernel, Method, Tile, matrix_for};
use crate::weights::{Coding, Format};

/// Without cooperative matrices, decoding into shared memory pays from this many rows on.
const TILED_ROWS: usize = 16;

/// Why `m` rows do not run on cooperative matrices, if they do not.
pub fn passed_over(caps: &Caps, format: Format, m: usize) -> Option<&'static str> {
    match matrix_for(caps, format) {
        Some(matrix) if m < matrix.m => Some("m-below-one-tile"),
        None if m >= TILED_ROWS => Some("no-cooperative-matrix"),
        _ => None,
    }
}

/// The kernel for a product of `m` rows and `n` columns.
pub fn product(caps: &Caps, format: Format, m: usize, _n: usize) -> Kernel {
    let tile = |method, workers, each, depth| Tile { method, workers, each, depth, stages: 1 };
    let gemv = if format.coding == Coding::Trits { Method::TernaryGemv } else { Method::Gemv };
    let tiles = [
        tile(Method::Coopmat, [2, 2, 1], [2, 2], 1),
        if m >= TILED_ROWS {
            tile(Method::Tiled, [8, 8, 1], [4, 4], 1)
        } else {
            tile(gemv, [1, 16, 4], [if m == 1 { 1 } else { 4 }, 1], 1)
        },
    ];
    tiles.into_iter().find_map(|tile| Kernel::new(caps, tile, format, m)).expect("baseline")
}

/// The kernel of `get_rows`, whose columns are groups.
pub fn rows(caps: &Caps, format: Format) -> Kernel {
    let tile =
        Tile { method: Method::Rows, workers: [1, 64, 1], each: [1, 1], depth: 1, stages: 1 };
    Kernel::new(caps, tile, format, 1).expect("every device has 64 invocations")
}

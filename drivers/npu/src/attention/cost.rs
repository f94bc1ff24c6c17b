//! What attention costs. The host's part is a Cortex-A76's, the only large core beside this NPU.

use ork_driver_api::AttentionTask;
use ork_timeline::{Load, SYNC_SECONDS_PER_BYTE, Timeline, cycles};

use super::sizes::{BLOCK_ROWS, Sizes};
use super::survey::Survey;
use super::tiles;
use crate::KernelDriver;
use crate::plan::{Depth, Model, Modes};
use crate::program::{Format, Matmul};

/// Staging some rows of queries.
pub fn queries(sizes: &Sizes, rows: usize) -> Load {
    Load::of(rows * sizes.key_width, cycles::QUERY) + Load::traffic(4 * rows * sizes.key_width)
}

/// The softmax of some `parts`, each of which is one row against one tile.
pub fn softmax(sizes: &Sizes, parts: usize, masked_parts: usize) -> Load {
    Load::of(parts * sizes.tile_cells, cycles::SOFTMAX)
        + Load::of(masked_parts * sizes.tile_cells, cycles::MASK)
}

/// Merging some parts into some rows of the result.
pub fn merging(sizes: &Sizes, parts: usize, rows: usize) -> Load {
    Load::of(parts * sizes.value_width, cycles::MERGE) + Load::traffic(4 * rows * sizes.value_width)
}

/// The time of a whole call.
#[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "an estimate")]
pub fn seconds(task: &AttentionTask, sizes: &Sizes, modes: &Modes, model: &Model) -> f64 {
    let (rows, tiles) = (sizes.stacks() * sizes.stack_rows(), sizes.stacks() * sizes.tiles());
    // On average, half of the last tile that a row sees is hidden.
    let seen_tiles = (task.visible_share() * sizes.tiles() as f64 + 0.5).min(sizes.tiles() as f64);
    let (parts, m) = ((rows as f64 * seen_tiles) as usize, sizes.stack_rows().min(BLOCK_ROWS));
    let pieces = parts.div_ceil(m);

    let (host, bytes) = (Timeline::default(), parts * sizes.bytes_per_row());
    host.compute(Survey::load(sizes) + tiles::load(sizes, tiles) + queries(sizes, rows));
    host.compute(softmax(sizes, parts, rows) + merging(sizes, parts, rows) + Load::traffic(bytes));
    let results = 4 * parts * (sizes.tile_cells + sizes.value_width);
    if modes.is_cube {
        host.compute(Load::of(results / 4, cycles::FROM_CUBE));
    }
    let inputs = bytes - results + tiles * sizes.tile_bytes().iter().sum::<usize>();
    // Mainline syncs whole buffers, one on each core. Its results are marked and flushed first, and
    // then synced while the NPU waits.
    let is_mainline = modes.driver == KernelDriver::Rocket;
    host.sync((inputs + results) / if is_mainline { 2 } else { 4 });
    let waiting = if is_mainline { 1.25 * results as f64 * SYNC_SECONDS_PER_BYTE } else { 0.0 };

    let (model, cores) = (model.for_attention(), modes.fp16.cores);
    let time = |(depth, n): (&Depth, usize)| {
        let k = depth.slices[0].len();
        let matmul = Matmul { format: Format::Fp16, dialect: depth.dialect(k, m), m, k, n };
        depth.slices.len() as f64 * model.task(&matmul, cores)
    };
    let piece: f64 =
        sizes.depths(modes).iter().zip([sizes.tile_cells, sizes.value_width]).map(time).sum();
    let per_submit = if modes.fp16.chains { sizes.pieces_per_round(pieces) } else { cores };
    let device = pieces.div_ceil(cores) as f64 * piece
        + 2.0 * pieces.div_ceil(per_submit) as f64 * model.submit
        + waiting;

    // Only the rounds between the first and the last overlap.
    let (host, rounds) =
        (host.totals().host, pieces.div_ceil(sizes.pieces_per_round(pieces)).max(1));
    host.max(device) + host.min(device) / rounds as f64
}

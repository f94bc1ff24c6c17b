//! How one call is cut into stacks, blocks, tiles and rounds.

use std::ops::Range;

use ork_driver_api::{AttentionTask, Decline};

use crate::plan::{Depth, Modes};
use crate::program::{Format, K_STEP};

/// The sizes that a tile can have. Small ones waste less along a causal mask's diagonal, and large
/// ones leave fewer sums to merge. The M-scheduler has run at both depths on a board.
pub const TILE_CELLS: [usize; 2] = [256, 512];
/// What one task holds for heads of 128.
pub const BLOCK_ROWS: usize = 128;
/// From this many cells on, the tiles are large.
const MANY_CELLS: usize = 2048;
/// Tall fp16 tasks of 32 columns or fewer are close to one that has hung a board.
const FEWEST_COLUMNS: usize = 64;
/// The packed tiles that are kept at once.
const SET_BYTES: usize = 8 << 20;
/// What a round's buffers may take. Smaller rounds would spend too much on their submits.
const ROUND_BYTES: Range<usize> = 2 << 20..6 << 20;
/// With this many, the first and the last, in which host and NPU do not overlap, matter little.
const WANTED_ROUNDS: usize = 8;
/// No quota counts the records of each row, and of each token against each tile.
const MOST_ROWS: usize = 1 << 18;
const MOST_SURVEYED: usize = 1 << 23;

pub struct Sizes {
    pub tokens: usize,
    pub streams: usize,
    pub cache_heads: usize,
    /// The queries' heads to one of the cache's.
    pub sharing: usize,
    pub cells: usize,
    pub tile_cells: usize,
    /// The size of a key, padded.
    pub key_width: usize,
    /// The size of a value, padded.
    pub value_width: usize,
}

/// Which query a row is.
#[derive(Clone, Copy)]
pub struct Query {
    pub token: usize,
    pub head: usize,
    pub stream: usize,
}

pub fn tile_cells(task: &AttentionTask) -> usize {
    TILE_CELLS[usize::from(task.cells() >= MANY_CELLS)]
}

impl Sizes {
    pub fn new(task: &AttentionTask, tile_cells: usize) -> Self {
        Self {
            tokens: task.tokens(),
            streams: task.streams(),
            cache_heads: task.cache_heads(),
            sharing: task.heads() / task.cache_heads(),
            cells: task.cells(),
            tile_cells,
            key_width: task.keys.size().next_multiple_of(K_STEP),
            value_width: task
                .values
                .size()
                .next_multiple_of(Format::Fp16.group())
                .max(FEWEST_COLUMNS),
        }
    }

    pub fn check(&self) -> Result<(), Decline> {
        let surveyed = (self.tokens + self.tile_cells) * self.streams * self.tiles();
        let detail = if self.key_width.max(self.value_width) > Depth::WIDEST_PART {
            format!("the NPU takes heads of up to {} values", Depth::WIDEST_PART)
        } else if self.stacks() * self.stack_rows().max(BLOCK_ROWS) > MOST_ROWS {
            format!("the NPU takes up to {MOST_ROWS} queries at once")
        } else if surveyed.max(8 * self.stacks() * self.tiles()) > MOST_SURVEYED {
            format!("{} cells are too many for so many queries", self.cells)
        } else {
            return Ok(());
        };
        Err(Decline::new("attention-too-large", detail))
    }

    /// The depths of the two products.
    ///
    /// Rounding a query to fp16 would move a large logit by enough to change its weight. So a row of
    /// the first has the rounded query and then what the rounding lost, and each key is there twice.
    pub fn depths(&self, modes: &Modes) -> [Depth; 2] {
        [Depth::of_parts(modes, 2, self.key_width), Depth::of_parts(modes, 1, self.tile_cells)]
    }

    pub fn stacks(&self) -> usize {
        self.streams * self.cache_heads
    }

    pub fn stack_rows(&self) -> usize {
        self.tokens * self.sharing
    }

    /// A stack's head of the cache, and its stream.
    pub fn head_and_stream(&self, stack: usize) -> (usize, usize) {
        (stack % self.cache_heads, stack / self.cache_heads)
    }

    /// A token's rows are together, so that a block has few tokens and the mask hides more from it.
    #[inline]
    pub fn query(&self, stack: usize, row: usize) -> Query {
        let (head, stream) = self.head_and_stream(stack);
        Query { token: row / self.sharing, head: head * self.sharing + row % self.sharing, stream }
    }

    /// The rows of each block of a stack.
    pub fn blocks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let rows = self.stack_rows();
        (0..rows).step_by(BLOCK_ROWS).map(move |first| first..rows.min(first + BLOCK_ROWS))
    }

    /// The tokens that some rows of a stack belong to.
    pub fn tokens_of(&self, rows: &Range<usize>) -> Range<usize> {
        rows.start / self.sharing..rows.end.div_ceil(self.sharing)
    }

    pub fn tiles(&self) -> usize {
        self.cells.div_ceil(self.tile_cells)
    }

    /// The cells of a tile that exist. The last tile is padded with hidden ones.
    pub fn cells_of(&self, tile: usize) -> Range<usize> {
        tile * self.tile_cells..self.cells.min((tile + 1) * self.tile_cells)
    }

    /// The elements of a tile's keys and values.
    pub fn tile_elements(&self) -> usize {
        self.tile_cells * (self.key_width + self.value_width)
    }

    /// The bytes of its keys, and of its values, once they are packed.
    pub fn tile_bytes(&self) -> [usize; 2] {
        [2 * self.key_width, self.value_width].map(|width| 2 * self.tile_cells * width)
    }

    pub fn tiles_per_set(&self) -> usize {
        SET_BYTES / self.tile_bytes().iter().sum::<usize>()
    }

    /// A row's queries, scores, weights and sums for one tile.
    pub fn bytes_per_row(&self) -> usize {
        4 * self.key_width + (4 + 2) * self.tile_cells + 4 * self.value_width
    }

    pub fn pieces_per_round(&self, pieces: usize) -> usize {
        let piece = BLOCK_ROWS * self.bytes_per_row();
        (pieces * piece / WANTED_ROUNDS).clamp(ROUND_BYTES.start, ROUND_BYTES.end).div_ceil(piece)
    }
}

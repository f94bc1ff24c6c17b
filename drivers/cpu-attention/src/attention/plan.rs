//! How attention is cut into jobs.
//!
//! The queries are cut into *blocks*. One token makes too few blocks to occupy the threads, so the
//! cells are cut into *chunks* too, whose results are merged. A chunk may be too long for one job, so
//! it is done in *rounds*, each of which carries on from the last.
//!
//! Merging rounds differently from carrying on. So chunks never depend on the threads, and results
//! are the same on any number of them.

use std::ops::Range;

use ork_driver_api::Pacer;

use super::node::{Block, Node};
use crate::Kernels;
use crate::routines::MASKED;
use crate::rows::RowList;
use crate::tiling::{BYTE_RATE, JOB_OVERHEAD, TILE, padded, part};

/// Up to this many tokens are taken one by one: they are often sequences that share no cells.
const FEW_TOKENS: usize = 8;
/// Up to this many are too, if a sample of this many cells of the mask shows that.
const MAX_SEQUENCES: usize = TILE;
const SAMPLED_CELLS: usize = 8;
/// The most heads that go through a tile together.
const MAX_GROUP: usize = 16;
/// The most panels in a block. They share the work of converting each tile.
pub const MAX_PANELS: usize = 8;
/// The most queries in a block.
const MAX_QUERIES: usize = 256;
/// The most floats in a block's queries and sums, which stay in the second-level cache.
const BLOCK_FLOATS: usize = 1 << 16;
/// Chunks are made until there are this many jobs.
const ENOUGH_JOBS: usize = 32;
/// The most chunks of a block.
pub const MAX_CHUNKS: usize = ENOUGH_JOBS;
/// The fewest cells in a chunk, for each of which there are sums to clear and to merge.
const MIN_CHUNK: usize = 256;
/// The most floats that one job merges.
const MERGED_FLOATS: usize = 1 << 18;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Method {
    /// Each token reads the cells that it sees.
    ByToken,
    /// Panels of queries share converted tiles.
    ByPanel,
}

#[derive(Debug)]
pub struct Plan {
    pub method: Method,
    /// The neighbouring heads that go through a tile together.
    pub group: usize,
    block_tokens: usize,
    block_heads: usize,
    pub blocks: usize,
    /// The most queries in a block, with the lanes that fill its last panel.
    pub queries: usize,
    pub chunks: usize,
    chunk_cells: usize,
    pub rounds: usize,
    round_cells: usize,
    /// A job's nanoseconds if nothing is masked.
    pub job_time: f32,
}

impl Plan {
    pub fn new(kernels: &Kernels, node: &Node, pacer: &Pacer) -> Self {
        let alike = node.heads_alike();
        let group =
            (1..=MAX_GROUP.min(alike)).rfind(|&size| alike.is_multiple_of(size)).unwrap_or(1);
        let fills_panel = 4 * node.tokens * group >= 3 * kernels.panel;
        let shares_tiles = node.tokens > FEW_TOKENS && fills_panel && !are_sequences(node);
        let (method, lanes, rate) = match shares_tiles {
            true => (Method::ByPanel, kernels.panel, kernels.rate),
            false => (Method::ByToken, 1, kernels.rate / 2.0),
        };
        let floats = padded(node.keys.len()) + padded(node.values.len());
        let query_time = floats as f32 / rate;
        let cell_time = |tokens: usize, heads: usize| {
            let bytes = heads / group * (node.keys.bytes() + node.values.bytes());
            (tokens * heads).next_multiple_of(lanes) as f32 * query_time + bytes as f32 / BYTE_RATE
        };

        let most_queries = Pacer::count(Pacer::LONG_JOB / 2.0 / (TILE as f32 * query_time))
            .min(BLOCK_FLOATS / floats)
            .min(if method == Method::ByPanel { MAX_PANELS * lanes } else { MAX_QUERIES })
            .min(MAX_QUERIES);
        let most_queries = (most_queries / lanes).max(1) * lanes;
        // A cell's heads lie side by side, so a job that takes them all reads memory in order.
        let mut groups = match method == Method::ByPanel || node.mask_varies_by_head() {
            true => 1,
            false => {
                (most_queries / group / node.tokens.min(FEW_TOKENS)).clamp(1, node.heads / group)
            }
        };
        let block_tokens = (most_queries / (groups * group)).clamp(1, node.tokens);
        let blocks = |groups: usize| {
            node.streams * node.tokens.div_ceil(block_tokens) * node.heads.div_ceil(groups * group)
        };

        let sums = (block_tokens * groups * group).next_multiple_of(lanes) * node.values.len();
        let chunks = (ENOUGH_JOBS / blocks(groups)).min(MERGED_FLOATS / sums).max(1);
        let chunk_cells = node.cells.div_ceil(chunks).max(MIN_CHUNK).next_multiple_of(TILE);
        let (chunks, chunk_cells) = (node.cells.div_ceil(chunk_cells), chunk_cells.min(node.cells));

        // Which job has a group changes no result, so this may depend on the threads.
        if pacer.threads() > 1 {
            let cuts = (2 * pacer.threads()).div_ceil(blocks(groups) * chunks);
            groups = groups.div_ceil(cuts);
        }
        let block_heads = groups * group;
        let cell_time = cell_time(block_tokens, block_heads);
        let tiles = chunk_cells.div_ceil(TILE);
        let rounds = tiles.div_ceil(Pacer::count(Pacer::LONG_JOB / (TILE as f32 * cell_time)));
        let round_cells = tiles.div_ceil(rounds) * TILE;
        Self {
            method,
            group,
            block_tokens,
            block_heads,
            blocks: blocks(groups),
            queries: (block_tokens * block_heads).next_multiple_of(lanes),
            chunks,
            chunk_cells,
            rounds,
            round_cells,
            job_time: JOB_OVERHEAD + round_cells.min(chunk_cells) as f32 * cell_time,
        }
    }

    /// Neighbouring blocks differ in their heads, and so take equally long under a causal mask. The
    /// last tokens see the most cells, and so come first.
    pub fn block(&self, node: &Node, index: usize) -> Block {
        let across = node.heads.div_ceil(self.block_heads);
        let along = node.tokens.div_ceil(self.block_tokens);
        Block {
            stream: index / across / along,
            tokens: part(0..node.tokens, self.block_tokens, along - 1 - index / across % along),
            heads: part(0..node.heads, self.block_heads, index % across),
        }
    }

    pub fn cells(&self, node: &Node, chunk: usize, round: usize) -> Range<usize> {
        part(part(0..node.cells, self.chunk_cells, chunk), self.round_cells, round)
    }
}

/// Whether the tokens seem to be of separate sequences, so that most of a panel's lanes would be
/// masked: a cell that any of them sees is seen by under a quarter. Either answer gives right results.
fn are_sequences(node: &Node) -> bool {
    let (block, mut list) =
        (Block { stream: 0, tokens: 0..node.tokens, heads: 0..1 }, RowList::new());
    let mask = node.mask(&mut list, &block, block.tokens.clone(), 0..node.cells);
    let Some(mask) = mask.filter(|_| node.tokens <= MAX_SEQUENCES) else {
        return false;
    };
    let (mut cells_seen, mut sightings) = (0, 0);
    for cell in (0..SAMPLED_CELLS).map(|sample| sample * node.cells / SAMPLED_CELLS) {
        let tokens = (0..node.tokens).filter(|&token| mask.bits(token, cell) != MASKED).count();
        cells_seen += usize::from(tokens > 0);
        sightings += tokens;
    }
    4 * sightings < cells_seen * node.tokens
}

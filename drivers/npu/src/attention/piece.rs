//! A block of a stack's rows against one tile of the cache.

use std::ops::Range;
use std::sync::Arc;

use super::Call;
use super::tiles::CacheTile;

/// Some rows of a stack against one tile.
#[derive(Clone)]
pub struct Piece {
    pub rows: Range<usize>,
    pub tile: Arc<CacheTile>,
}

/// A round's pieces that have the same rows.
#[derive(Clone)]
pub struct Block {
    /// In the first job they are this one product, so that the queries are staged once.
    pub product: usize,
    pub stack: usize,
    pub rows: Range<usize>,
    /// In the second job each is a product.
    pub pieces: Range<usize>,
}

impl Piece {
    /// The pieces of some tiles, in the order of their stacks and blocks.
    pub fn all(Call { sizes, survey, .. }: &Call, tiles: &[Arc<CacheTile>]) -> Vec<Self> {
        let mut pieces = Vec::new();
        for of_stack in tiles.chunk_by(|a, b| a.id.stack == b.id.stack) {
            for rows in sizes.blocks() {
                let seen = of_stack
                    .iter()
                    .filter(|tile| survey.tile(sizes, tile.id).is_seen_by(sizes.tokens_of(&rows)));
                pieces.extend(seen.map(|tile| Self { rows: rows.clone(), tile: tile.clone() }));
            }
        }
        pieces
    }

    pub fn has_same_rows(&self, other: &Self) -> bool {
        (self.tile.id.stack, &self.rows) == (other.tile.id.stack, &other.rows)
    }
}

//! One pass over the mask, which finds the work that it saves.

use std::ops::Range;

use half::f16;
use ork_driver_api::{AttentionTask, Host};
use ork_timeline::{Load, cycles};

use super::for_each;
use super::sizes::Sizes;
use crate::host;
use crate::run::Stop;

/// Tokens between the one whose mask is read and the one whose mask is being fetched.
const TOKENS_AHEAD: usize = 4;

/// What a token sees of a tile.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Visibility {
    Hidden,
    /// Every cell, with nothing added to its logit.
    Clear,
    Masked,
}

pub struct Survey {
    tiles: usize,
    /// Each stream's tiles in turn.
    all: Vec<TileSurvey>,
}

/// One tile of one stream.
pub struct TileSurvey {
    /// For each token.
    pub visibilities: Vec<Visibility>,
    /// Zero for each cell that no token sees. Such a cell may hold anything.
    pub seen: Vec<u16>,
}

/// One stack's part of a tile.
#[derive(Clone, Copy)]
pub struct TileId {
    pub stack: usize,
    pub tile: usize,
}

/// Copies what a token's mask adds to a tile's cells.
#[inline]
pub fn read_mask(
    task: &AttentionTask,
    token: usize,
    stream: usize,
    cells: Range<usize>,
    out: &mut [f16],
) {
    let (real, padding) = out.split_at_mut(cells.len());
    match task.mask(token, stream) {
        Some(mask) => mask.part(cells).copy_to(real),
        None => real.fill(f16::ZERO),
    }
    padding.fill(f16::NEG_INFINITY);
}

impl Survey {
    pub fn of(task: &AttentionTask, sizes: &Sizes, host: &Host) -> Result<Self, Stop> {
        let (tiles, elements) = (sizes.tiles(), sizes.tokens * sizes.tile_cells);
        let empty = |index| {
            (index, TileSurvey { visibilities: Vec::new(), seen: vec![0; sizes.tile_cells] })
        };
        let mut all = Vec::from_iter((0..sizes.streams * tiles).map(empty));
        for_each(host, &mut all, elements / 8, |(index, TileSurvey { visibilities, seen })| {
            let (stream, cells) = (*index / tiles, sizes.cells_of(*index % tiles));
            let mut mask = vec![f16::ZERO; sizes.tile_cells];
            visibilities.extend((0..sizes.tokens).map(|token| {
                let ahead = task.mask(sizes.tokens.min(token + TOKENS_AHEAD) - 1, stream);
                ahead.inspect(|mask| host::prefetch_row(mask.part(cells.clone())));
                read_mask(task, token, stream, cells.clone(), &mut mask);
                match host::survey_mask(&mask, seen) {
                    [false, _] => Visibility::Hidden,
                    [true, false] => Visibility::Clear,
                    [true, true] => Visibility::Masked,
                }
            }));
            Ok(())
        })?;
        host.note(Self::load(sizes));
        Ok(Self { tiles, all: all.into_iter().map(|(_, tile)| tile).collect() })
    }

    pub fn load(sizes: &Sizes) -> Load {
        let elements = sizes.streams * sizes.tokens * sizes.cells;
        Load::of(elements, cycles::SURVEY) + Load::traffic(2 * elements)
    }

    pub fn tile(&self, sizes: &Sizes, TileId { stack, tile }: TileId) -> &TileSurvey {
        &self.all[sizes.head_and_stream(stack).1 * self.tiles + tile]
    }

    /// The tiles that any token sees, by stack.
    pub fn seen_tiles(&self, sizes: &Sizes) -> Vec<TileId> {
        let ids = |stack| (0..self.tiles).map(move |tile| TileId { stack, tile });
        let is_seen = |&id: &TileId| self.tile(sizes, id).is_seen_by(0..sizes.tokens);
        (0..sizes.stacks()).flat_map(ids).filter(is_seen).collect()
    }

    /// How many pieces there are.
    pub fn pieces(&self, sizes: &Sizes) -> usize {
        let blocks = |tile: &TileSurvey| {
            sizes.blocks().filter(|rows| tile.is_seen_by(sizes.tokens_of(rows))).count()
        };
        sizes.cache_heads * self.all.iter().map(blocks).sum::<usize>()
    }
}

impl TileSurvey {
    pub fn is_seen_by(&self, tokens: Range<usize>) -> bool {
        self.visibilities[tokens].iter().any(|&visibility| visibility != Visibility::Hidden)
    }
}

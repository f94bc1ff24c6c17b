//! What the mask does to panels.
//!
//! Most tiles are all visible or all masked, which a [`Survey`] finds by reading each entry once.
//! Only for the others is the mask packed like the logits, and added to them.

use std::ops::Range;

use super::{panels, tokens};
use crate::attention::ChunkWork;
use crate::attention::plan::MAX_PANELS;
use crate::routines::Visible;
use crate::rows::RowList;
use crate::tiling::{TILE, padded, tile_stride};

/// What a block sees of a tile. Cells are numbered as in the cache.
pub struct Survey {
    pub tile: Range<usize>,
    /// The least range that includes every panel's cells.
    pub cells: Range<usize>,
    pub panels: [Visible; MAX_PANELS],
}

impl Survey {
    /// There is none if the whole tile is masked.
    pub fn of(job: &ChunkWork, tile: Range<usize>) -> Option<Self> {
        let (mut all, mut list) = (<[Visible; MAX_PANELS]>::default(), RowList::new());
        for (lanes, visible) in panels(job).zip(&mut all) {
            *visible = match job.node.mask(&mut list, &job.block, tokens(job, &lanes), tile.clone())
            {
                Some(mask) => job.kernels.routines.survey(mask),
                None => Visible { cells: 0..tile.len(), needs_mask: false },
            };
            visible.cells = tile.start + visible.cells.start..tile.start + visible.cells.end;
        }
        let seen =
            all.iter().map(|visible| visible.cells.clone()).filter(|cells| !cells.is_empty());
        let cells = seen.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))?;
        Some(Self { tile, cells, panels: all })
    }
}

/// What adding the mask to a panel needs.
pub struct Mask<'a> {
    job: &'a ChunkWork<'a>,
    /// ALiBi's slope for each lane of each panel.
    slopes: &'a [f32],
    /// The mask as a panel, and its rows on their way there.
    panel: &'a mut [f32],
    rows: &'a mut [f32],
}

impl<'a> Mask<'a> {
    /// The scratch memory that [`Mask::new`] needs.
    pub fn floats(job: &ChunkWork) -> usize {
        job.kernels.panel * (TILE + tile_stride(TILE)) + job.plan.queries
    }

    pub fn new(job: &'a ChunkWork, scratch: &'a mut [f32]) -> Self {
        let (panel, rest) = scratch.split_at_mut(job.kernels.panel * TILE);
        let (rows, slopes) = rest.split_at_mut(job.kernels.panel * tile_stride(TILE));
        for (slope, head) in slopes.iter_mut().zip(job.block.heads.clone().cycle()) {
            *slope = job.node.slope(head);
        }
        Self { job, slopes, panel, rows }
    }

    /// Adds the mask to a panel's logits, which are for the cells of a tile from `first` on.
    pub fn apply(
        &mut self,
        lanes: &Range<usize>,
        tile: &Range<usize>,
        first: usize,
        logits: &mut [f32],
    ) {
        let ChunkWork { kernels, node, block, .. } = self.job;
        let (tokens, mut list) = (lanes.clone().map(|query| block.locate(query).0), RowList::new());
        // Whole vectors are quicker to convert than just the visible cells.
        if let Some(rows) = node.mask(&mut list, block, tokens, tile.clone()) {
            let panel = &mut self.panel[..padded(tile.len()) * lanes.len()];
            kernels.routines.pack(rows, 1.0, self.rows, panel);
            let visible = &panel[(first - tile.start) * lanes.len()..];
            kernels.routines.add_mask(logits, visible, &self.slopes[lanes.clone()]);
        }
    }
}

//! One round's two jobs, and the sharing of its rows among the threads.

use std::slice;
use std::sync::Arc;

use ork_driver_api::Host;

use super::piece::{Block, Piece};
use super::share::{SHARE_ROWS, Share};
use super::{Call, cost, for_each};
use crate::run::verify::DoubtfulRows;
use crate::run::{Launcher, Results, RunningJob, StagedJob, Stop, Timing};
use crate::weight::Panel;

/// A round whose scores the NPU is working on.
pub struct Round<'a> {
    call: &'a Call<'a>,
    pieces: Vec<Piece>,
    shares: Vec<Share>,
    running: RunningJob<'a>,
}

/// A round whose sums the NPU is working on, and the time of its first job.
pub struct Weighed<'a>(Round<'a>, Timing);

impl<'a> Round<'a> {
    /// Stages the queries, and starts the first job.
    pub fn score(call: &'a Call<'a>, pieces: &[Piece], host: &Host) -> Result<Self, Stop> {
        let (mut shares, mut keys, mut first_piece) = (Vec::new(), Vec::new(), 0);
        for (product, alike) in pieces.chunk_by(Piece::has_same_rows).enumerate() {
            let (stack, rows) = (alike[0].tile.id.stack, &alike[0].rows);
            let block = Block {
                product,
                stack,
                rows: rows.clone(),
                pieces: first_piece..first_piece + alike.len(),
            };
            shares
                .extend((0..rows.len()).step_by(SHARE_ROWS).map(|first| Share::new(&block, first)));
            keys.push((
                rows.len(),
                Vec::from_iter(alike.iter().map(|it| it.tile.keys.panel.clone())),
            ));
            first_piece = block.pieces.end;
        }
        let staged = stage(call.scoring, keys.iter().map(|(rows, panels)| (*rows, &panels[..])))?;
        let elements = SHARE_ROWS * call.sizes.key_width;
        for_each(host, &mut shares, elements, |share| share.put_queries(call, &staged))?;
        host.note(cost::queries(&call.sizes, keys.iter().map(|(rows, _)| rows).sum()));
        let keys = Vec::from_iter(keys.into_iter().map(|(_, panels)| panels));
        Ok(Self { call, pieces: pieces.into(), shares, running: staged.start(&keys, host)? })
    }

    /// Turns the scores into weights, and starts the second job.
    pub fn weigh(self, host: &Host) -> Result<Weighed<'a>, Stop> {
        let Self { call, pieces, mut shares, running } = self;
        let values = Vec::from_iter(pieces.iter().map(|it| slice::from_ref(&it.tile.values.panel)));
        let staged =
            stage(call.summing, pieces.iter().map(|it| it.rows.len()).zip(values.iter().copied()))?;
        let (scores, doubtful) =
            (Results::wait_for(running, host)?, DoubtfulRows::new(call.scoring.engine));
        let parts: usize = pieces.iter().map(|piece| piece.rows.len()).sum();
        let elements = parts * call.sizes.tile_cells / shares.len();
        for_each(host, &mut shares, elements, |share| {
            share.weigh(call, &pieces, (&scores, &doubtful), &staged)
        })?;
        let count = |of: fn(&Share) -> usize| shares.iter().map(of).sum();
        host.note(cost::softmax(
            &call.sizes,
            count(Share::visible_parts),
            count(|it| it.masked_parts),
        ));
        let running = staged.start(&values, host)?;
        Ok(Weighed(Self { call, pieces, shares, running }, scores.timing))
    }
}

impl Weighed<'_> {
    /// Merges the sums into the result, and returns the time of both jobs.
    pub fn merge(self, host: &Host) -> Result<Timing, Stop> {
        let Self(Round { call, pieces, mut shares, running }, mut timing) = self;
        let (sums, doubtful) =
            (Results::wait_for(running, host)?, DoubtfulRows::new(call.summing.engine));
        let parts: usize = shares.iter().map(Share::visible_parts).sum();
        let elements = parts * call.sizes.value_width / shares.len();
        for_each(host, &mut shares, elements, |share| {
            share.merge(call, &pieces, (&sums, &doubtful))
        })?;
        let rows = shares.iter().map(|share| share.rows.len()).sum();
        host.note(cost::merging(&call.sizes, parts, rows));
        timing.add(&sums.timing);
        Ok(timing)
    }
}

/// One job for some products, each of which has some rows of its own and some panels.
fn stage<'a, 'p>(
    launcher: Launcher<'a>,
    products: impl Iterator<Item = (usize, &'p [Arc<Panel>])>,
) -> Result<StagedJob<'a>, Stop> {
    let outline = |(index, (rows, panels))| Panel::outline(panels, rows, index);
    let outlines = Vec::from_iter(products.enumerate().map(outline));
    Ok(launcher.stage(launcher.work(&outlines).one_job_unsplit())?)
}

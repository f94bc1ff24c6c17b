//! A prompt's attention, as two fp16 products around a softmax on the host.
//! See docs/architecture/npu.md.
//!
//! The queries that share a head of the cache, in one stream, are a *stack* of rows. The cells are cut
//! into *tiles*, whose keys and values are packed as panels. A *piece* is a block of a stack's rows
//! against one tile that the mask lets it see. It takes four steps:
//!
//! 1. The NPU multiplies the queries by the keys, which gives *scores*.
//! 2. The host turns each row of those into *weights*, relative to the row's largest.
//! 3. The NPU multiplies the weights by the values.
//! 4. The host merges those sums into the result, which is the mean over the tiles so far.
//!
//! Pieces go through them in *rounds*, with one job for each product. The NPU has the next round's
//! first job and the last round's second while the host is in between.

mod cost;
mod means;
mod piece;
mod round;
mod share;
mod sizes;
mod survey;
mod tiles;
mod weights;

use std::sync::OnceLock;

pub use cost::seconds;
use means::Means;
use ork_driver_api::{AttentionTask, Fault, Host, Pacer};
use parking_lot::Mutex;
use piece::Piece;
use round::{Round, Weighed};
pub use sizes::{Sizes, TILE_CELLS, tile_cells};
use survey::Survey;

use crate::run::{Engine, Launcher, Settings, Stop, Timing};

/// With fewer, packing the cache costs more than the CPU's own attention.
pub const FEWEST_TOKENS: usize = 32;

/// What every step of one call shares.
struct Call<'a> {
    task: &'a AttentionTask<'a>,
    sizes: Sizes,
    survey: Survey,
    means: Means,
    /// Shares' buffers for their queries, which pass from round to round.
    spare_queries: Mutex<Vec<Vec<f32>>>,
    /// For queries times keys.
    scoring: Launcher<'a>,
    /// For weights times values.
    summing: Launcher<'a>,
}

/// Runs a task in tiles of one of [`TILE_CELLS`].
pub fn attend(
    engine: &Engine,
    settings: Settings,
    task: &AttentionTask,
    tile_cells: usize,
    host: &Host,
) -> Result<Timing, Stop> {
    let sizes = Sizes::new(task, tile_cells);
    let depths = sizes.depths(&settings.modes);
    let model = engine.calibration.model().for_attention();
    let [scoring, summing] =
        depths.each_ref().map(|depth| Launcher { engine, settings, model, depth });
    let (survey, means) = (Survey::of(task, &sizes, host)?, Means::new(task, &sizes)?);
    let call =
        Call { task, sizes, survey, means, spare_queries: Mutex::default(), scoring, summing };
    let timing = call.all_rounds(host)?;
    call.zero_rows_that_saw_nothing();
    Ok(timing)
}

impl Call<'_> {
    fn all_rounds(&self, host: &Host) -> Result<Timing, Stop> {
        let (mut timing, mut scoring, mut summing) = (Timing::default(), None, None);
        // Takes a round that has just been started, and moves each earlier one on by a step.
        let mut advance = |started| {
            let scored: Option<Round> = std::mem::replace(&mut scoring, started);
            let weighed = scored.map(|round| round.weigh(host)).transpose()?;
            let summed: Option<Weighed> = std::mem::replace(&mut summing, weighed);
            summed.map(|round| round.merge(host)).transpose()?.inspect(|more| timing.add(more));
            Ok::<(), Stop>(host.checkpoint()?)
        };
        let seen = self.survey.seen_tiles(&self.sizes);
        let per_round = self.sizes.pieces_per_round(self.survey.pieces(&self.sizes));
        for set in seen.chunks(self.sizes.tiles_per_set()) {
            let tiles = self.pack(set, host)?;
            for pieces in Piece::all(self, &tiles).chunks(per_round) {
                advance(Some(Round::score(self, pieces, host)?))?;
            }
        }
        advance(None)?;
        advance(None)?;
        Ok(timing)
    }
}

/// Works on each item on the pool, and returns the first failure. An item has about this many
/// `elements`.
fn for_each<T: Send>(
    host: &Host,
    items: &mut [T],
    elements: usize,
    work: impl Fn(&mut T) -> Result<(), Stop> + Sync,
) -> Result<(), Stop> {
    let (items, failure) = (Vec::from_iter(items.iter_mut().map(Mutex::new)), OnceLock::new());
    // An element takes about a nanosecond.
    Pacer::new(host).run(items.len(), elements as f32, &|index| {
        if let Err(stop) = work(&mut items[index].lock()) {
            failure.get_or_init(|| stop);
        }
    })?;
    failure.into_inner().map_or(Ok(()), Err)
}

fn unsuited(what: &str) -> Stop {
    Fault::Unsuited(format!("attention on the NPU cannot take {what}")).into()
}

//! One thread's work on a few rows of a round, before, between and after its two jobs.

use std::cell::RefCell;
use std::mem;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;

use super::piece::{Block, Piece};
use super::sizes::{Query, Sizes};
use super::survey::Visibility;
use super::tiles::{CacheTile, Packed};
use super::weights::{Part, RowBuffers, ScoredRow};
use super::{Call, unsuited};
use crate::host::{self, LARGEST_WEIGHT};
use crate::plan::{Depth, InputBlock, OutputBlock};
use crate::run::verify::{DoubtfulRows, check_each};
use crate::run::{Results, StagedJob, Stop};
use crate::weight::Panel;

/// The rows that a thread takes at once.
pub const SHARE_ROWS: usize = 16;

thread_local! {
    /// The daemon's threads share one heap, so they would queue to allocate these for each share.
    static ROW: RefCell<RowBuffers> = RefCell::default();
    static GATHERED: RefCell<Vec<i32>> = RefCell::default();
}

/// A few rows of a block, against each of its tiles.
pub struct Share {
    block: Block,
    /// Counted from the block's first.
    pub rows: Range<usize>,
    /// The queries as the NPU has them, end to end.
    queries: Vec<f32>,
    /// The scale of each, and its product with itself.
    query_sizes: [[f32; 2]; SHARE_ROWS],
    /// For each piece and row, unless the row sees none of the tile.
    parts: Vec<[Option<Part>; SHARE_ROWS]>,
    /// How many of those needed the mask or a cap.
    pub masked_parts: usize,
}

impl Share {
    pub fn new(block: &Block, first: usize) -> Self {
        Self {
            block: block.clone(),
            rows: first..block.rows.len().min(first + SHARE_ROWS),
            queries: Vec::new(),
            query_sizes: [[0.0; 2]; SHARE_ROWS],
            parts: Vec::new(),
            masked_parts: 0,
        }
    }

    pub fn visible_parts(&self) -> usize {
        self.parts.as_flattened().iter().flatten().count()
    }

    fn query(&self, sizes: &Sizes, row: usize) -> Query {
        sizes.query(self.block.stack, self.block.rows.start + row)
    }

    pub fn put_queries(&mut self, call: &Call, job: &StagedJob) -> Result<(), Stop> {
        let (width, copies) =
            (call.sizes.key_width, Vec::from_iter(job.job.inputs_of(self.block.product)));
        let query_of = |row| {
            let Query { token, head, stream } =
                call.sizes.query(self.block.stack, self.block.rows.start + row);
            call.task.query(token, head, stream)
        };
        self.rows.clone().map(query_of).for_each(host::prefetch_row);
        let (mut queries, mut halves) =
            (call.spare_queries.lock().pop().unwrap_or_default(), vec![f16::ZERO; 2 * width]);
        queries.resize(SHARE_ROWS * width, 0.0);
        for (row, padded) in self.rows.clone().zip(queries.chunks_exact_mut(width)) {
            let query = query_of(row);
            query.copy_to(&mut padded[..query.len()]);
            let scale = host::to_two_halves(padded, &mut halves);
            if scale.is_nan() {
                return Err(unsuited("a query that is not finite"));
            }
            self.query_sizes[row % SHARE_ROWS] = [scale, host::dot_floats(padded, padded)];
            // SAFETY: each row belongs to one share.
            copies.iter().for_each(|copy| unsafe { job.put_row(copy, row, cast_slice(&halves)) });
        }
        self.queries = queries;
        Ok(())
    }

    /// Checks the scores, and puts their weights in the second job.
    pub fn weigh(
        &mut self,
        call: &Call,
        pieces: &[Piece],
        scores: (&Results, &DoubtfulRows),
        summing: &StagedJob,
    ) -> Result<(), Stop> {
        let outputs = &scores.0.job().tiles[self.block.product].outputs;
        for (piece, output) in self.block.pieces.clone().zip(outputs) {
            let (tile, mut parts) = (&*pieces[piece].tile, [None; SHARE_ROWS]);
            self.prefetch_masks(call, tile);
            each_row(scores.0, output, self.rows.clone(), |row, found| {
                ROW.with_borrow_mut(|buffers| {
                    buffers.resize(call.sizes.tile_cells);
                    parts[row % SHARE_ROWS] =
                        self.weigh_row(call, tile, (row, found), scores, buffers)?;
                    // SAFETY: each row belongs to one share.
                    unsafe {
                        summing.put_row(
                            &summing.job.inputs[piece],
                            row,
                            cast_slice(&buffers.weights),
                        )
                    };
                    Ok(())
                })
            })?;
            self.parts.push(parts);
        }
        call.spare_queries.lock().push(mem::take(&mut self.queries));
        Ok(())
    }

    fn prefetch_masks(&self, Call { task, sizes, survey, .. }: &Call, tile: &CacheTile) {
        let [first, last] = [self.rows.start, self.rows.end - 1].map(|row| self.query(sizes, row));
        let visibilities = &survey.tile(sizes, tile.id).visibilities;
        let masked =
            (first.token..=last.token).filter(|&token| visibilities[token] == Visibility::Masked);
        for mask in masked.filter_map(|token| task.mask(token, first.stream)) {
            host::prefetch_row(mask.part(sizes.cells_of(tile.id.tile)));
        }
    }

    /// Leaves one row's weights in the buffers.
    fn weigh_row(
        &mut self,
        call: &Call,
        tile: &CacheTile,
        (row, scores): (usize, &[f32]),
        job: (&Results, &DoubtfulRows),
        buffers: &mut RowBuffers,
    ) -> Result<Option<Part>, Stop> {
        let query = self.query(&call.sizes, row);
        let visibility = call.survey.tile(&call.sizes, tile.id).visibilities[query.token];
        if visibility == Visibility::Hidden {
            buffers.weights.fill(f16::ZERO);
            return Ok(None);
        }
        let largest = self.check_scores(call, &tile.keys.panel, row, scores, job)?;
        let scale = f64::from(self.query_sizes[row % SHARE_ROWS][0]) * f64::from(tile.keys.scale);
        let scored = ScoredRow { scores, largest, scale, query, tile };
        let plain = scored.weigh_plainly(call, visibility, buffers);
        self.masked_parts += usize::from(plain.is_none());
        let part = plain.unwrap_or_else(|| scored.weigh_by_logits(call, buffers));
        if part.total.is_finite() {
            Ok(Some(part))
        } else {
            Err(unsuited("a logit that is not finite"))
        }
    }

    /// Returns the largest of a row's scores, if they add up.
    fn check_scores(
        &self,
        call: &Call,
        keys: &Panel,
        row: usize,
        scores: &[f32],
        (results, doubtful): (&Results, &DoubtfulRows),
    ) -> Result<f32, Stop> {
        let (width, [total, largest]) = (call.sizes.key_width, host::total_and_largest(scores));
        // Both halves of the query meet the same keys, so their sum meets half of the checksum.
        let query = &self.queries[row % SHARE_ROWS * width..][..width];
        let of_query = [
            host::dot_floats(query, &keys.checksum.floats[..width]),
            self.query_sizes[row % SHARE_ROWS][1],
        ];
        let verdict =
            keys.checksum.judge_by(of_query.map(f64::from), [total, total.abs()].map(f64::from));
        doubtful.settle(verdict, || {
            let staged = results.job().inputs_of(self.block.product).next().expect("it has an X");
            recompute(scores, (results, staged, row), call.scoring.depth, keys)
        })?;
        Ok(largest)
    }

    /// Checks the second job's sums, and merges them into the result.
    pub fn merge(
        &self,
        call: &Call,
        pieces: &[Piece],
        (sums, doubtful): (&Results, &DoubtfulRows),
    ) -> Result<(), Stop> {
        let (sizes, job, first) =
            (&call.sizes, sums.job(), self.block.rows.start + self.rows.start);
        let mut means = call.means.of(sizes, self.block.stack, first).lock();
        for (piece, parts) in self.block.pieces.clone().zip(&self.parts) {
            let Packed { panel, scale } = &pieces[piece].tile.values;
            each_row(sums, &job.tiles[piece].outputs[0], self.rows.clone(), |row, found| {
                let Some(part) = parts[row % SHARE_ROWS] else { return Ok(()) };
                let of_weights = [part.expected, LARGEST_WEIGHT * part.total].map(f64::from);
                let verdict = panel.checksum.judge_by(of_weights, host::total_and_magnitude(found));
                let x = (sums, &job.inputs[piece], row);
                doubtful.settle(verdict, || recompute(found, x, call.summing.depth, panel))?;
                let Query { token, head, stream } = self.query(sizes, row);
                // SAFETY: the row's mean is locked.
                let result = unsafe { call.task.result(token, head, stream) };
                means[row % SHARE_ROWS].add(part, found, *scale, result);
                Ok(())
            })?;
        }
        Ok(())
    }
}

fn each_row(
    results: &Results,
    block: &OutputBlock,
    rows: Range<usize>,
    visit: impl FnMut(usize, &[f32]) -> Result<(), Stop>,
) -> Result<(), Stop> {
    GATHERED.with_borrow_mut(|gathered| results.try_each_row(block, rows, gathered, visit))
}

/// Checks each of one row's results, from that row of the job's X as the NPU had it.
fn recompute(
    found: &[f32],
    (results, x, row): (&Results, &InputBlock, usize),
    depth: &Depth,
    panel: &Panel,
) -> Result<(), Stop> {
    let (mut halves, mut floats) = (vec![f16::ZERO; depth.k], vec![0.0; depth.k]);
    results.read_x(x, row, cast_slice_mut(&mut halves));
    host::widen(&halves, &mut floats);
    check_each(found, &floats, depth, panel, 0)
}

//! The recurrences of Mamba and of the gated delta rule.
//!
//! In both, a head's state is a matrix that each token changes, and each of its rows gives one result
//! and depends on no other row. So threads share out *bands* of rows, and a band goes through the
//! tokens while it stays in the cache. A long prompt is cut into spans of tokens, to keep jobs
//! short. Between spans a state waits in the place of the output where it is due at the end.

mod gated_delta;
mod ssm_scan;
mod state;

use std::ops::Range;

use ork_driver_api::{BadIndex, Cancelled, Pacer};
use ork_graph::Operator;
use ork_simd::Simd;

use self::state::{BAND_ROWS, States};
use crate::memory::{Floats, Operand, Operands};
use crate::time;

pub fn run<S: Simd + Sync>(
    s: S,
    operator: &Operator,
    operands: Operands,
    pacer: &mut Pacer,
) -> Result<Result<(), BadIndex>, Cancelled> {
    match operator {
        Operator::SsmScan => ssm_scan::run(s, operands, pacer),
        Operator::GatedDelta => gated_delta::run(s, operands, pacer).map(Ok),
        _ => panic!("{} is not a recurrence", operator.name()),
    }
}

/// The sizes of a recurrence, and its output.
struct Recurrence<'a> {
    /// The length of a row of a state.
    width: usize,
    /// The rows of a head's state, which is also its results for each token.
    rows: usize,
    heads: usize,
    tokens: usize,
    sequences: usize,
    output: Operand<'a>,
}

/// Some rows of one head's state, and the tokens to take them through.
struct Band {
    rows: Range<usize>,
    head: usize,
    sequence: usize,
    tokens: Range<usize>,
}

impl<'a> Recurrence<'a> {
    /// `values` is the input that has the sizes of the results.
    fn new(width: usize, values: Operand, output: Operand<'a>) -> Self {
        let [rows, heads, tokens, sequences] = values.sizes();
        Self { width, rows, heads, tokens, sequences, output }
    }

    /// Calls `advance` for every band of these sequences, and every span of tokens in order.
    /// `passes` is how often it goes over a state for each token.
    fn for_each_band(
        &self,
        sequences: Range<usize>,
        passes: usize,
        pacer: &mut Pacer,
        advance: &(dyn Fn(&Band) + Sync),
    ) -> Result<(), Cancelled> {
        let per_head = self.rows.div_ceil(BAND_ROWS);
        let bands = per_head * self.heads * sequences.len();
        let token_time = time::band_time(self.rows.min(BAND_ROWS), self.width, passes);
        let spans = Pacer::count((self.tokens as f32 * token_time / Pacer::LONG_JOB).ceil());
        let span = self.tokens.div_ceil(spans);
        for first in (0..self.tokens).step_by(span) {
            let tokens = first..self.tokens.min(first + span);
            let band_time = tokens.len() as f32 * token_time;
            let per_job =
                Pacer::count((pacer.job_time(bands as f32 * band_time) / band_time).floor());
            pacer.run(bands.div_ceil(per_job), per_job as f32 * band_time, &|job| {
                for band in job * per_job..bands.min((job + 1) * per_job) {
                    let (row, head) = (band % per_head * BAND_ROWS, band / per_head);
                    advance(&Band {
                        rows: row..self.rows.min(row + BAND_ROWS),
                        head: head % self.heads,
                        sequence: sequences.start + head / self.heads,
                        tokens: tokens.clone(),
                    });
                }
            })?;
        }
        Ok(())
    }

    /// Where a band's results for a token go.
    #[inline(always)]
    fn results(&self, output: Floats<'a>, band: &Band, token: usize) -> Floats<'a> {
        let head = (band.sequence * self.tokens + token) * self.heads + band.head;
        output.nth_part(head, self.rows).part(band.rows.clone())
    }

    /// A band's state. `initial` has it before the first token, in this slot.
    fn states(&self, band: &Band, initial: Operand<'a>, slot: usize) -> States<'a> {
        let results = self.rows * self.heads * self.tokens * self.sequences;
        let row = (band.sequence * self.heads + band.head) * self.rows + band.rows.start;
        let first = results + row * self.width;
        let place = self.output.all_floats().part(first..first + band.rows.len() * self.width);
        let initial = initial.grid([band.rows.start, band.head, slot], band.rows.len());
        States::new(self.width, (band.tokens.start == 0).then_some(initial), place)
    }
}

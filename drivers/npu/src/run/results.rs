//! Reading a job's results as plain rows, whatever their layout and however K was cut.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use ork_driver_api::Host;
use ork_timeline::{Load, cycles};

use super::launch::{RunningJob, StagedJob};
use super::{Stop, Timing};
use crate::host;
use crate::plan::{Arithmetic, InputBlock, Job, OutputBlock};
use crate::program::ATOM;

/// Rows that are best read together. In a cube, their atoms share a cache line.
pub const QUAD: usize = 4;

/// A job that is over, with its buffers.
pub struct Results<'a> {
    staged: StagedJob<'a>,
    pub timing: Timing,
}

/// Cuts some rows at each multiple of [`QUAD`].
pub fn quads(rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let starts = (rows.start / QUAD * QUAD..rows.end).step_by(QUAD);
    starts.map(move |start| start.max(rows.start)..rows.end.min(start + QUAD))
}

impl<'a> Results<'a> {
    /// A Y in place is left unsynced, and must not be read through these. This notes the work of reading
    /// every row once.
    pub fn wait_for(running: RunningJob<'a>, host: &Host) -> Result<Self, Stop> {
        let (staged, timing) = running.wait(host)?;
        let (bytes, depth) = (staged.job.output_bytes.iter().sum::<usize>(), staged.launcher.depth);
        let each = match depth.slices.len() {
            _ if depth.is_cube => cycles::FROM_CUBE,
            1 => 0.0,
            _ => cycles::ADD_SLICE,
        };
        host.note(Load::traffic(bytes) + Load::of(bytes / 4, each));
        Ok(Self { staged, timing })
    }

    pub fn job(&self) -> &Job {
        &self.staged.job
    }

    /// Shows `visit` a block's results in each row of one of [`quads`]. `sums` is working space.
    #[inline]
    pub fn each_row(
        &self,
        block: &OutputBlock,
        quad: &Range<usize>,
        sums: &mut Vec<i32>,
        mut visit: impl FnMut(usize, &[i32]),
    ) {
        if self.staged.launcher.depth.is_cube {
            self.gather_cubes(block, quad.start / QUAD * QUAD, sums);
            let rows = sums.chunks(block.columns.len()).skip(quad.start % QUAD);
            quad.clone().zip(rows).for_each(|(row, results)| visit(row, results));
        } else {
            quad.clone().for_each(|row| visit(row, self.add_rows(block, row, sums)));
        }
    }

    /// The same for any rows of fp16 results, until `visit` fails.
    #[inline]
    pub fn try_each_row(
        &self,
        block: &OutputBlock,
        rows: Range<usize>,
        sums: &mut Vec<i32>,
        mut visit: impl FnMut(usize, &[f32]) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        let mut outcome = Ok(());
        for quad in quads(rows) {
            self.each_row(block, &quad, sums, |row, results| {
                if outcome.is_ok() {
                    outcome = visit(row, cast_slice(results));
                }
            });
        }
        outcome
    }

    /// Reads back a row of X.
    pub fn read_x(&self, block: &InputBlock, row: usize, mut out: &mut [u8]) {
        let memory = self.staged.inputs.of(block.window).memory();
        for strip in &block.strips {
            let part = out.split_off_mut(..strip.row_bytes).expect("the strips make up a row");
            let (start, step) = strip.locate(row);
            // SAFETY: rows are put only before the job starts.
            let atoms =
                unsafe { memory.bytes(start..start + (part.len() / ATOM - 1) * step + ATOM) };
            for (out, atom) in part.as_chunks_mut::<ATOM>().0.iter_mut().zip(atoms.chunks(step)) {
                out.copy_from_slice(&atom[..ATOM]);
            }
        }
    }

    fn is_float(&self) -> bool {
        self.staged.launcher.depth.arithmetic == Arithmetic::Half
    }

    /// One row of a block, summed over its slices.
    fn add_rows<'s>(
        &'s self,
        block: &OutputBlock,
        row: usize,
        sums: &'s mut Vec<i32>,
    ) -> &'s [i32] {
        let mut parts = block
            .strips
            .iter()
            .map(|strip| self.words(block, strip.locate(row).0, strip.row_bytes));
        let first = parts.next().expect("K has a slice");
        if block.strips.len() == 1 {
            return first;
        }
        first.clone_into(sums);
        if self.is_float() {
            parts.for_each(|part| host::add_floats(cast_slice_mut(sums), cast_slice(part)));
        } else {
            parts.for_each(|part| host::add_integers(sums, part));
        }
        sums
    }

    /// Four rows of a block, summed over its slices.
    fn gather_cubes(&self, block: &OutputBlock, first_row: usize, sums: &mut Vec<i32>) {
        let atoms = block.columns.len() * 4 / ATOM;
        sums.clear();
        sums.resize(QUAD * block.columns.len(), 0);
        for strip in &block.strips {
            let (start, step) = strip.locate(first_row);
            let cube = self.words(block, start, (atoms - 1) * step + QUAD * ATOM);
            if self.is_float() {
                host::gather_floats(cast_slice_mut(sums), cast_slice(cube), step / ATOM);
            } else {
                host::gather_integers(sums, cube, step / ATOM);
            }
        }
    }

    fn words(&self, block: &OutputBlock, start: usize, bytes: usize) -> &[i32] {
        let memory = self.staged.outputs.of(block.window).memory();
        // SAFETY: the job is over, and the buffer is still its own.
        cast_slice(unsafe { memory.bytes(start..start + bytes) })
    }
}

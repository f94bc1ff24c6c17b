//! Runs blocks. A round is as many as fit in one command buffer, which is usually the whole batch.

use std::iter::Peekable;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ash::vk;
use ork_driver_api::{Fault, Host, Output, Task};

use crate::copying::{SHARE_BYTES, share_out};
use crate::gpu::{BINDING_ALIGNMENT, Buffer, Dispatch, Export, Submission, Submissions, word};
use crate::kernel::DispatchSizes;
use crate::output_blocks::{OutputBlock, SLICE_SECONDS, Source};
use crate::weights::PANEL_ROWS;

/// A call that is overtaken keeps its last round in flight, and with it a submission's buffers. Every
/// session may have such a call, so beyond this many they collect that round first.
const MOST_PAUSED_CALLS_IN_FLIGHT: usize = 4;

/// How a batch's operands travel.
pub struct Transport<'a> {
    pub submissions: &'a Submissions,
    /// The most bytes of X, and of Y, in a round.
    pub operand_bytes: usize,
    /// Results of at least this size go straight into the client's memory.
    pub import_from: usize,
    /// See [`Tuning::repeats`](crate::Tuning::repeats).
    pub repeats: u32,
}

/// A block with its place in a submission's buffers.
struct Placed<'a> {
    block: OutputBlock<'a>,
    x: Range<usize>,
    y: Range<usize>,
    /// Whether it is the first in the round to use this X.
    stages: bool,
    /// Whether the device itself delivers its Y.
    exported: bool,
}

/// A round that the device is working on.
struct RunningRound<'a> {
    submission: Submission,
    round: Vec<Placed<'a>>,
}

impl Transport<'_> {
    /// While the device works on one round, the host stages the next and collects the last.
    pub fn run<'a>(
        &self,
        blocks: impl Iterator<Item = OutputBlock<'a>>,
        tasks: &mut [Task],
        host: &Host,
    ) -> Result<(), Fault> {
        let (mut blocks, mut running) = (blocks.peekable(), None);
        while blocks.peek().is_some() {
            let round = self.next_round(&mut blocks);
            let launched = (self.prepare(&round, &mut running, tasks, host))
                .and_then(|pipelines| self.launch(round, pipelines, tasks, host));
            // Whatever fails, nothing returns while the device may write to an output unannounced.
            let finished =
                running.take().map_or(Ok(()), |started| self.finish(started, tasks, host));
            match (launched, finished) {
                (Ok(started), Ok(())) => running = Some(started),
                (Ok(started), Err(fault)) => return Err(abandon(started, fault)),
                (Err(_), Err(fault)) | (Err(fault), Ok(())) => return Err(fault),
            }
        }
        running.map_or(Ok(()), |started| self.finish(started, tasks, host))
    }

    /// Takes the next block, and as many more as fit beside it.
    fn next_round<'a>(
        &self,
        blocks: &mut Peekable<impl Iterator<Item = OutputBlock<'a>>>,
    ) -> Vec<Placed<'a>> {
        let mut round: Vec<Placed> = Vec::new();
        let (mut x_end, mut y_end, mut seconds) = (0, 0, 0.0);
        while let Some(block) = blocks.peek() {
            let shared = round
                .iter()
                .find(|other| other.block.source.is_same(&block.source))
                .map(|other| other.x.clone());
            let x_bytes = if shared.is_some() { 0 } else { block.x_bytes() };
            let fits = round.len() < Submission::DISPATCHES
                && (x_end + x_bytes).max(y_end + block.y_bytes()) <= self.operand_bytes
                && seconds + block.seconds <= 2.0 * SLICE_SECONDS;
            let Some(block) = blocks.next_if(|_| fits || round.is_empty()) else { break };
            let claim = |end: &mut usize, len: usize| {
                let start = *end;
                *end = (start + len).next_multiple_of(BINDING_ALIGNMENT);
                start..start + len
            };
            let stages = shared.is_none();
            let x = shared.unwrap_or_else(|| claim(&mut x_end, block.x_bytes()));
            let y = claim(&mut y_end, block.y_bytes());
            seconds += block.seconds;
            round.push(Placed { block, x, y, stages, exported: false });
        }
        round
    }

    /// Does all that may wait before a round: the checkpoint, and getting each block's pipeline.
    fn prepare(
        &self,
        round: &[Placed],
        running: &mut Option<RunningRound>,
        tasks: &mut [Task],
        host: &Host,
    ) -> Result<Vec<vk::Pipeline>, Fault> {
        let Submissions { paused_calls, pipelines, gpu, .. } = self.submissions;
        let (is_first, others) = (running.is_none(), paused_calls.fetch_add(1, Relaxed));
        let mut prepare = || {
            if let Some(started) = running.take_if(|_| others >= MOST_PAUSED_CALLS_IN_FLIGHT) {
                self.finish(started, tasks, host)?;
            }
            if !is_first {
                host.checkpoint()?;
            }
            let programs =
                Vec::from_iter(round.iter().map(|it| it.block.kernel.program(&gpu.caps)));
            pipelines.get(&Vec::from_iter(&programs), host)
        };
        let found = prepare();
        paused_calls.fetch_sub(1, Relaxed);
        found
    }

    fn launch<'a>(
        &self,
        mut round: Vec<Placed<'a>>,
        pipelines: Vec<vk::Pipeline>,
        tasks: &[Task],
        host: &Host,
    ) -> Result<RunningRound<'a>, Fault> {
        let mut submission = self.submissions.take()?;
        let x_len = round.iter().map(|placed| placed.x.end).max().unwrap_or(0);
        stage(&round, submission.upload(x_len)?, host);

        let mut dispatches: Vec<Dispatch> = Vec::with_capacity(round.len());
        for stretch in round.chunk_by_mut(same_tactic) {
            let last = stretch.len() - 1;
            for (index, Placed { block, x, y, exported, .. }) in stretch.iter_mut().enumerate() {
                let export = self.export(block, y.start, &tasks[block.task].y);
                *exported = export.is_some();
                submission.keep(block.weight.clone());
                dispatches.push(Dispatch {
                    pipeline: pipelines[dispatches.len()],
                    weights: block.weight.binding(&block.panels),
                    code_book: block.weight.code_book(),
                    x: x.clone(),
                    y: y.clone(),
                    push: push_constants(block),
                    workgroups: block.workgroups().map(word),
                    timed: index == last,
                    export,
                });
            }
        }
        submission.submit_dispatches(dispatches, self.repeats)?;
        Ok(RunningRound { submission, round })
    }

    /// The copies from the submission's Y, at `start`, into the client's. If the device will not take
    /// that memory, the host copies as usual.
    fn export(&self, block: &OutputBlock, start: usize, y: &Output) -> Option<Export> {
        let gpu = &self.submissions.gpu;
        if !(self.submissions.staged && gpu.caps.imports) || block.y_bytes() < self.import_from {
            return None;
        }
        let (layout, size) = (y.layout(), 4 * block.columns.len());
        let offset_of = |row: usize| row * layout.stride + 4 * block.columns.start;
        let (first, last) = (offset_of(block.rows[0]), offset_of(*block.rows.last()?));
        assert!(*block.rows.last()? < layout.rows && block.columns.end <= layout.columns);
        assert_eq!(layout.element.bytes(), 4);
        // SAFETY: a block's rows ascend, so the range is part of Y. `run` outlasts the device's use of
        // it, or reports a runaway.
        let (target, lead) =
            unsafe { Buffer::import(gpu, y.as_mut_ptr().add(first), last + size - first) }.ok()?;
        let mut regions: Vec<vk::BufferCopy> = Vec::new();
        for (index, &row) in block.rows.iter().enumerate() {
            let [src_offset, dst_offset, size] =
                [start + index * block.y_pitch(), lead + offset_of(row) - first, size]
                    .map(|n| n as u64);
            match regions.last_mut() {
                Some(run)
                    if [run.src_offset, run.dst_offset].map(|at| at + run.size)
                        == [src_offset, dst_offset] =>
                {
                    run.size += size;
                }
                _ => regions.push(vk::BufferCopy { src_offset, dst_offset, size }),
            }
        }
        Some(Export { target, regions })
    }

    fn finish(&self, started: RunningRound, tasks: &mut [Task], host: &Host) -> Result<(), Fault> {
        let RunningRound { mut submission, round } = started;
        let estimate =
            |blocks: &[Placed]| blocks.iter().map(|placed| placed.block.seconds).sum::<f64>();
        let times = submission.wait(Duration::from_secs_f64(estimate(&round)))?;
        // Jobs of one tactic overlap on the device, so they share its time by their estimates.
        for (stretch, time) in round.chunk_by(same_tactic).zip(times) {
            let whole = estimate(stretch) * f64::from(1 + self.repeats);
            for Placed { block, .. } in stretch {
                *tasks[block.task].device_time.get_or_insert_default() +=
                    time.mul_f64(block.seconds / whole);
            }
        }
        collect(&round, submission.download()?, tasks, host);
        self.submissions.put_back(submission);
        Ok(())
    }
}

/// Waits for a round whose results are no longer wanted, and returns the graver fault.
fn abandon(mut started: RunningRound, fault: Fault) -> Fault {
    match started.submission.wait(Duration::MAX) {
        Err(runaway @ Fault::Runaway(_)) => runaway,
        _ => fault,
    }
}

fn same_tactic(a: &Placed, b: &Placed) -> bool {
    a.block.kernel.tile.method.tactic() == b.block.kernel.tile.method.tactic()
}

fn push_constants(block: &OutputBlock) -> Vec<u32> {
    let (rows, x_pitch, columns) =
        (block.rows.len(), block.source.pitch(), block.panels.len() * PANEL_ROWS);
    let sizes = DispatchSizes {
        rows,
        panels: block.panels.len(),
        x_pitch,
        y_start: 0,
        y_pitch: columns,
        columns,
    };
    sizes.push_constants(&block.weight.panels).into_iter().map(word).collect()
}

fn stage(round: &[Placed], mut buffer: &mut [u8], host: &Host) {
    let len = buffer.len();
    let mut shares = Vec::new();
    for Placed { block, x, .. } in round.iter().filter(|placed| placed.stages) {
        let (out, rest) =
            buffer.split_at_mut(x.len().next_multiple_of(BINDING_ALIGNMENT).min(buffer.len()));
        buffer = rest;
        match &block.source {
            Source::WeightRows(ids) => out[..x.len()].copy_from_slice(bytemuck::cast_slice(ids)),
            Source::Activations { x, rows, form } => {
                let pitch = block.source.pitch();
                let count = SHARE_BYTES.div_ceil(pitch);
                let pieces = rows.chunks(count).zip(out.chunks_mut(count * pitch));
                shares.extend(pieces.map(|(rows, out)| (x, *form, pitch, rows, out)));
            }
        }
    }
    share_out(host, len, shares, |(x, form, pitch, rows, out)| {
        let mut scratch = Vec::new();
        for (&row, out) in rows.iter().zip(out.chunks_mut(pitch)) {
            form.write(x, row, out, &mut scratch);
        }
    });
}

fn collect(round: &[Placed], buffer: &[u8], tasks: &[Task], host: &Host) {
    let (mut shares, mut len) = (Vec::new(), 0);
    for Placed { block, y, .. } in round.iter().filter(|placed| !placed.exported) {
        let count = SHARE_BYTES.div_ceil(block.y_pitch());
        let pieces =
            block.rows.chunks(count).zip(buffer[y.clone()].chunks(count * block.y_pitch()));
        shares.extend(pieces.map(|(rows, results)| (block, &tasks[block.task].y, rows, results)));
        len += y.len();
    }
    share_out(host, len, shares, |(block, y, rows, results)| {
        for (&row, result) in rows.iter().zip(results.chunks(block.y_pitch())) {
            // SAFETY: blocks cover disjoint parts of Y, and each row of a block is in one share.
            let out = unsafe { bytes_of(y, row, block.columns.clone()) };
            out.copy_from_slice(&result[..out.len()]);
        }
    });
}

/// Part of a row of Y, which is i32 or f32.
///
/// # Safety
/// As [`Output::segment_mut`].
#[allow(clippy::mut_from_ref, reason = "the caller vouches for exclusive use")]
unsafe fn bytes_of<'a>(y: &'a Output, row: usize, columns: Range<usize>) -> &'a mut [u8] {
    // SAFETY: passed on to the caller.
    unsafe {
        match y.layout().element {
            ork_tensor::ElementType::I32 => {
                bytemuck::cast_slice_mut(y.segment_mut::<i32>(row, columns))
            }
            _ => bytemuck::cast_slice_mut(y.segment_mut::<f32>(row, columns)),
        }
    }
}

//! One run of a recording: up goes what the mirrors lack, and back comes what the nodes wrote.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ork_driver_api::Fault;

use super::exchange::{Exchange, Run};
use super::launch::bytes_view;
use super::mirrors::{Allocation, Piece, SessionMemory};
use super::write_back::{fault_in_new_rows, write_back};
use crate::copying::{SHARE_BYTES, share_out};
use crate::gpu::{Binding, Recorded, Submission};
use crate::weights::{Resident, cut};

/// The most that one submission uploads, since its buffer for that is kept.
const UPLOAD_BYTES: usize = 16 << 20;
const BATCHES_BETWEEN_CHECKPOINTS: usize = 8;
/// As in `shaders/glsl/operands.glsl`. The only other flag there is for rounding.
const FLAG_INDEX: u32 = 1;

/// Ranges of the host's memory, each with the piece that it goes to.
type Uploads<'a> = Vec<(&'a Piece, Range<usize>)>;

pub struct Replay {
    pub slices: Vec<Slice>,
    pub header: Vec<u32>,
    pub header_place: Binding,
    /// Where the header has each range of a run's indices, in bytes.
    pub ids: Vec<(Range<usize>, usize)>,
    /// In the order of the nodes.
    pub exchanges: Vec<(Arc<Piece>, Exchange)>,
    pub pieces: Vec<Arc<Piece>>,
    pub download: Arc<Allocation>,
    pub weights: Vec<Weak<Resident>>,
    pub _arena: Arc<Allocation>,
}

/// The commands of one submission.
pub struct Slice {
    pub commands: Recorded,
    pub seconds: f64,
}

impl Replay {
    /// # Safety
    /// As [`ork_driver_api::RunsGraphs::replay`].
    pub unsafe fn run(
        self: &Arc<Self>,
        run: &Run,
        memory: &mut SessionMemory,
    ) -> Result<Option<Duration>, Fault> {
        let weights: Option<Vec<_>> = self.weights.iter().map(Weak::upgrade).collect();
        let weights =
            weights.ok_or_else(|| Fault::NotReady("a weight's copy has been dropped".into()))?;
        let mirrors: Option<Vec<_>> = self.pieces.iter().map(|piece| piece.allocation()).collect();
        let mirrors =
            mirrors.ok_or_else(|| Fault::NotReady("a larger mirror has replaced one".into()))?;
        let missing = self.update_mirrors(run.ids, memory);
        let owner = Arc::new((self.clone(), weights, mirrors));
        // SAFETY: passed on to the caller.
        let result = unsafe { self.submit(run, missing, owner) }.and_then(|time| {
            self.check_flags()?;
            // SAFETY: as above.
            unsafe { write_back(&self.exchanges, &self.download, run) }.map(|()| time)
        });
        if result.is_err() {
            self.exchanges.iter().for_each(|(piece, _)| *piece.current.lock() = Default::default());
        }
        result
    }

    fn check_flags(&self) -> Result<(), Fault> {
        match bytemuck::pod_read_unaligned(&self.download.buffer.lock().downloaded()?[..4]) {
            0 => Ok(()),
            FLAG_INDEX => Err(Fault::Unsuited("an index is -1 or out of range".into())),
            _ => Err(Fault::Unsuited("rounding may have spoiled a row".into())),
        }
    }

    /// Notes what the mirrors will hold after the run, and returns what they must be given first.
    fn update_mirrors(&self, ids: &[i32], memory: &mut SessionMemory) -> Uploads<'_> {
        let mut missing = Vec::new();
        for (piece, exchange) in &self.exchanges {
            let (output, exact_bytes, stored_end) = match exchange {
                Exchange::Read(view) => {
                    let mut current = piece.current.lock();
                    let gaps =
                        Vec::from_iter(ork_planner::ranges(*view).flat_map(|it| current.gaps(&it)));
                    for gap in gaps {
                        current.insert(gap.clone());
                        missing.push((&**piece, gap));
                    }
                    continue;
                }
                Exchange::Write { view, .. } => {
                    (view, view.layout.is_dense().then(|| vec![view.bytes()]), usize::MAX)
                }
                Exchange::Scatter(it) => (&it.y, it.written(ids), it.stored_end),
            };
            let Some(exact_bytes) = exact_bytes else {
                memory.forget_elsewhere(output.memory, &output.bytes(), Some(piece));
                continue;
            };
            for bytes in exact_bytes {
                let holder = Some(&**piece).filter(|_| bytes.end <= stored_end);
                memory.forget_elsewhere(output.memory, &bytes, holder);
                holder.inspect(|piece| piece.current.lock().insert(bytes));
            }
        }
        missing
    }

    /// `owner` keeps all that the commands use alive.
    ///
    /// # Safety
    /// As [`Replay::run`].
    unsafe fn submit(
        &self,
        run: &Run,
        missing: Uploads,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Result<Option<Duration>, Fault> {
        let start = |uploads: Option<&Uploads>, slice: Option<&Slice>| {
            let mut submission = run.submissions.take()?;
            // SAFETY: passed on to the caller.
            let targets =
                uploads.map(|it| unsafe { self.fill(&mut submission, it, run) }).transpose()?;
            submission.keep(owner.clone());
            submission.submit_recorded(
                &targets.unwrap_or_default(),
                slice.map(|slice| &slice.commands),
            )?;
            Ok::<_, Fault>(submission)
        };
        let finish = |submission: Submission, seconds: f64| {
            let times = run.submissions.finish(submission, Duration::from_secs_f64(seconds))?;
            Ok::<_, Fault>(times.first().copied())
        };
        // The last of the uploads go with the first slice, so that a token is one submission.
        let mut batches = batches(missing);
        let mut last = batches.pop();
        for group in batches.chunks(BATCHES_BETWEEN_CHECKPOINTS) {
            // The host fills one buffer while the device empties the other.
            let mut running = None;
            for batch in group.iter().map(Some).chain([None]) {
                let next = batch.map(|batch| start(Some(batch), None)).transpose();
                running.map(|submission| finish(submission, 0.0)).transpose()?;
                running = next?;
            }
            run.host.checkpoint()?;
        }
        let mut total = Some(Duration::ZERO);
        for slice in &self.slices {
            let uploads = last.take();
            if uploads.is_none() {
                run.host.checkpoint()?;
            }
            let submission = start(uploads.as_ref(), Some(slice))?;
            if uploads.is_some() {
                // SAFETY: passed on to the caller.
                unsafe { fault_in_new_rows(&self.exchanges, run) };
            }
            let time = finish(submission, slice.seconds)?;
            total = total.zip(time).map(|(total, time)| total + time);
        }
        Ok(total)
    }

    /// Puts the header and some of the host's bytes in a submission's upload buffer, and says where they go.
    ///
    /// # Safety
    /// As [`Replay::run`].
    unsafe fn fill(
        &self,
        submission: &mut Submission,
        batch: &Uploads,
        run: &Run,
    ) -> Result<Vec<Binding>, Fault> {
        let header: &[u8] = bytemuck::cast_slice(&self.header);
        let len = header.len() + batch.iter().map(|(_, bytes)| bytes.len()).sum::<usize>();
        let (own, mut rest) = submission.upload(len)?.split_at_mut(header.len());
        own.copy_from_slice(header);
        for (range, offset) in &self.ids {
            own[*offset..][..4 * range.len()]
                .copy_from_slice(bytemuck::cast_slice(&run.ids[range.clone()]));
        }
        let (mut targets, mut shares) = (vec![self.header_place], Vec::new());
        for (piece, bytes) in batch {
            targets.push(piece.binding(bytes));
            for bytes in cut(bytes.clone(), SHARE_BYTES) {
                let to = rest.split_off_mut(..bytes.len()).expect("there is room for all");
                shares.push(((run.bind)(&bytes_view(piece.memory, bytes)), to));
            }
        }
        // SAFETY: the bytes are part of a view, for which the caller vouches.
        share_out(run.host, len, shares, |(from, to)| unsafe {
            to.as_mut_ptr().copy_from_nonoverlapping(from.row_at([0; 3]), to.len());
        });
        Ok(targets)
    }
}

/// Cuts uploads into at least one batch, none of which passes [`UPLOAD_BYTES`].
fn batches(uploads: Uploads) -> Vec<Uploads> {
    let (mut batches, mut len) = (vec![Vec::new()], 0);
    for (piece, whole) in uploads {
        for bytes in cut(whole, UPLOAD_BYTES) {
            if len + bytes.len() > UPLOAD_BYTES {
                batches.push(Vec::new());
                len = 0;
            }
            len += bytes.len();
            batches.last_mut().expect("there is one").push((piece, bytes));
        }
    }
    batches
}

//! The device's copies of the host's memory, and the other buffers that a session's graphs share.
//!
//! Recordings own these buffers, so each is freed with the last that uses it. A piece of a mirror is
//! also freed as soon as a larger one replaces it, or a growing cache would be held many times over.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use ork_driver_api::{Fault, Mirrors, Supplies};
use ork_graph::Memory;
use ork_planner::ByteSet;
use parking_lot::Mutex;

use crate::gpu::{BINDING_ALIGNMENT, Binding, Buffer, Place, Submissions};

/// Devices allow few buffers, so ranges share one as long as it stays this small.
const SHARED_PIECE_BYTES: usize = 16 << 20;
/// The most unused bytes between two ranges that share a buffer.
const LONGEST_GAP: usize = 256 << 10;

/// A buffer that counts against the daemon's limits.
pub struct Allocation {
    pub buffer: Mutex<Buffer>,
    whole: Binding,
    _charge: Box<dyn Any + Send + Sync>,
}

/// The mirror of one range of the host's memory. Pieces may overlap.
pub struct Piece {
    pub memory: Memory,
    extent: Extent,
    whole: Binding,
    /// Empty once a larger piece has replaced it.
    allocation: Mutex<Option<Arc<Allocation>>>,
    /// The bytes that are the same here as on the host.
    pub current: Mutex<ByteSet>,
}

/// What a piece offers, or must offer.
#[derive(Clone)]
pub struct Extent {
    pub bytes: Range<usize>,
    /// The host can read the piece in place.
    pub is_mapped: bool,
}

/// A piece with its extent, so that a search upgrades only the pieces that it needs.
type KnownPiece = (Extent, Weak<Piece>);

#[derive(Default)]
pub struct SessionMemory {
    pieces: BTreeMap<Memory, Vec<KnownPiece>>,
    arena: Weak<Allocation>,
    download: Weak<Allocation>,
}

impl Allocation {
    fn new(
        submissions: &Submissions,
        supplies: &dyn Supplies,
        len: usize,
        place: Place,
    ) -> Result<Self, Fault> {
        let _charge = supplies.charge(len, place == Place::Download)?;
        let buffer = Buffer::new(&submissions.gpu, len, place)?;
        Ok(Self { whole: buffer.binding(0..len), buffer: Mutex::new(buffer), _charge })
    }

    pub fn binding(&self, bytes: Range<usize>) -> Binding {
        part_of(self.whole, bytes)
    }
}

impl Extent {
    fn covers(&self, other: &Self) -> bool {
        self.bytes.start <= other.bytes.start
            && other.bytes.end <= self.bytes.end
            && (self.is_mapped || !other.is_mapped)
    }

    /// Takes in a range that starts no earlier, if they overlap or are small and close.
    fn try_to_join(&mut self, next: &Self) -> bool {
        let (own, other) = (&self.bytes, &next.bytes);
        let joins = other.start < own.end
            || other.start - own.end <= LONGEST_GAP && other.end - own.start <= SHARED_PIECE_BYTES;
        if joins {
            self.bytes.end = self.bytes.end.max(other.end);
            self.is_mapped |= next.is_mapped;
        }
        joins
    }
}

impl Piece {
    /// Where one of the host's bytes is in its buffer.
    pub fn offset_of(&self, byte: usize) -> usize {
        byte - self.extent.bytes.start
    }

    /// Where some of the host's bytes are. The result is valid while [`Piece::allocation`] is held.
    pub fn binding(&self, bytes: &Range<usize>) -> Binding {
        part_of(self.whole, self.offset_of(bytes.start)..self.offset_of(bytes.end))
    }

    pub fn allocation(&self) -> Option<Arc<Allocation>> {
        self.allocation.lock().clone()
    }
}

impl SessionMemory {
    /// The pieces for these parts of a memory, each by the first byte that it serves.
    pub fn pieces(
        &mut self,
        (memory, mut needs): (Memory, Vec<Extent>),
        submissions: &Submissions,
        supplies: &dyn Supplies,
    ) -> Result<BTreeMap<usize, Arc<Piece>>, Fault> {
        for need in &mut needs {
            need.bytes.start -= need.bytes.start % BINDING_ALIGNMENT;
        }
        needs.sort_unstable_by_key(|need| need.bytes.start);
        needs.dedup_by(|next, last| last.try_to_join(next));
        let known = self.pieces.entry(memory).or_default();
        let piece = |mut need: Extent| {
            let start = need.bytes.start;
            let mut suitable = known.iter().filter(|(extent, _)| extent.covers(&need));
            if let Some(piece) = suitable.find_map(|(_, piece)| piece.upgrade()) {
                return Ok((start, piece));
            }
            need.bytes.end = need.bytes.end.next_multiple_of(BINDING_ALIGNMENT);
            let replaced = known.extract_if(.., |(extent, _)| need.covers(extent));
            for piece in replaced.filter_map(|(_, piece)| piece.upgrade()) {
                *piece.allocation.lock() = None;
            }
            let place = if need.is_mapped { Place::Download } else { Place::Device };
            let allocation = Allocation::new(submissions, supplies, need.bytes.len(), place)?;
            let piece = Arc::new(Piece {
                memory,
                extent: need.clone(),
                whole: allocation.whole,
                allocation: Mutex::new(Some(Arc::new(allocation))),
                current: Mutex::default(),
            });
            known.push((need, Arc::downgrade(&piece)));
            Ok((start, piece))
        };
        needs.into_iter().map(piece).collect()
    }

    /// Notes that the host's bytes are about to change, and only `writer` will have the new ones.
    pub fn forget_elsewhere(
        &mut self,
        memory: Memory,
        bytes: &Range<usize>,
        writer: Option<&Piece>,
    ) {
        let all = self.pieces.get(&memory).into_iter().flatten();
        let touched =
            all.filter(|(own, _)| own.bytes.start < bytes.end && bytes.start < own.bytes.end);
        for piece in touched.filter_map(|(_, piece)| piece.upgrade()) {
            if writer.is_none_or(|writer| !std::ptr::eq(writer, &*piece)) {
                piece.current.lock().remove(bytes);
            }
        }
    }

    /// Every run looks through the list of pieces, so those that were freed must leave it.
    pub fn unlist_freed_pieces(&mut self) {
        self.pieces.retain(|_, pieces| {
            pieces.retain(|(_, piece)| piece.strong_count() > 0);
            !pieces.is_empty()
        });
    }

    /// Memory for temporaries. It starts as zeros, so that a graph which reads what it never wrote
    /// sees only its own client's numbers.
    pub fn arena(
        &mut self,
        len: usize,
        submissions: &Submissions,
        supplies: &dyn Supplies,
    ) -> Result<Arc<Allocation>, Fault> {
        at_least(&mut self.arena, len, |len| {
            let arena = Arc::new(Allocation::new(submissions, supplies, len, Place::Device)?);
            submissions
                .run_job(arena.clone(), |submission| submission.submit_clear(arena.whole))?;
            Ok(arena)
        })
    }

    /// Memory through which results come back.
    pub fn download(
        &mut self,
        len: usize,
        submissions: &Submissions,
        supplies: &dyn Supplies,
    ) -> Result<Arc<Allocation>, Fault> {
        at_least(&mut self.download, len, |len| {
            Allocation::new(submissions, supplies, len, Place::Download).map(Arc::new)
        })
    }
}

impl Mirrors for SessionMemory {
    fn forget(&mut self, memory: Memory, bytes: Range<usize>) {
        self.forget_elsewhere(memory, &bytes, None);
    }
}

fn part_of(whole: Binding, bytes: Range<usize>) -> Binding {
    assert!(!bytes.is_empty() && bytes.end as u64 <= whole.range);
    whole.offset(bytes.start as u64).range(bytes.len() as u64)
}

/// The latest buffer if that is large enough. A new one has a quarter to spare, so that graphs which
/// grow little by little do not each get their own.
fn at_least(
    latest: &mut Weak<Allocation>,
    len: usize,
    allocate: impl FnOnce(usize) -> Result<Arc<Allocation>, Fault>,
) -> Result<Arc<Allocation>, Fault> {
    let enough = latest.upgrade().filter(|latest| latest.whole.range >= len as u64);
    let found =
        enough.map_or_else(|| allocate((len + len / 4).next_multiple_of(BINDING_ALIGNMENT)), Ok)?;
    *latest = Arc::downgrade(&found);
    Ok(found)
}

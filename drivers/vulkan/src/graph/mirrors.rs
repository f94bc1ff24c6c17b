//! The device's copies of the host's memory, and the other buffers that a session's graphs share.
//!
//! Recordings own these buffers, so each is freed with the last that uses it.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ork_driver_api::{Fault, Mirrors, Supplies};
use ork_graph::Memory;
use ork_planner::ByteSet;
use parking_lot::Mutex;

use crate::gpu::{BINDING_ALIGNMENT, Binding, Buffer, Lanes, Place};

/// Devices allow few buffers, so ranges share one as long as it stays this small.
const SHARED_PIECE_BYTES: usize = 16 << 20;

/// A buffer that counts against the daemon's limits.
pub struct Allocation {
    pub buffer: Mutex<Buffer>,
    whole: Binding,
    _charge: Box<dyn Any + Send + Sync>,
}

/// The mirror of one range of the host's memory. Pieces may overlap.
pub struct Piece {
    pub memory: Memory,
    bytes: Range<usize>,
    allocation: Allocation,
    /// The bytes that are the same here as on the host.
    pub current: Mutex<ByteSet>,
}

/// A piece with its range, so that a search upgrades only the pieces that it needs.
type KnownPiece = (Range<usize>, Weak<Piece>);

#[derive(Default)]
pub struct SessionMemory {
    pieces: BTreeMap<Memory, Vec<KnownPiece>>,
    arena: Weak<Allocation>,
    download: Weak<Allocation>,
}

impl Allocation {
    fn new(
        lanes: &Lanes,
        supplies: &dyn Supplies,
        len: usize,
        place: Place,
    ) -> Result<Self, Fault> {
        let _charge = supplies.charge(len, place == Place::Download)?;
        let buffer = Buffer::new(&lanes.gpu, len, place)?;
        Ok(Self { whole: buffer.binding(0..len), buffer: Mutex::new(buffer), _charge })
    }

    pub fn binding(&self, bytes: Range<usize>) -> Binding {
        assert!(!bytes.is_empty() && bytes.end as u64 <= self.whole.range);
        self.whole.offset(bytes.start as u64).range(bytes.len() as u64)
    }
}

impl Piece {
    /// Where some of the host's bytes are.
    pub fn binding(&self, bytes: &Range<usize>) -> Binding {
        self.allocation.binding(bytes.start - self.bytes.start..bytes.end - self.bytes.start)
    }
}

impl SessionMemory {
    /// The pieces for these ranges of a memory, each by the first byte that it serves.
    pub fn pieces(
        &mut self,
        (memory, mut ranges): (Memory, Vec<Range<usize>>),
        lanes: &Lanes,
        supplies: &dyn Supplies,
    ) -> Result<BTreeMap<usize, Arc<Piece>>, Fault> {
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, last| {
            let joins = next.start < last.end || next.end - last.start <= SHARED_PIECE_BYTES;
            last.end = last.end.max(if joins { next.end } else { 0 });
            joins
        });
        let known = self.pieces.entry(memory).or_default();
        let piece = |range: Range<usize>| {
            let covers =
                |bytes: &Range<usize>| bytes.start <= range.start && range.end <= bytes.end;
            if let Some(piece) =
                known.iter().filter(|it| covers(&it.0)).find_map(|it| it.1.upgrade())
            {
                return Ok((range.start, piece));
            }
            let bytes = range.start - range.start % BINDING_ALIGNMENT
                ..range.end.next_multiple_of(BINDING_ALIGNMENT);
            let allocation = Allocation::new(lanes, supplies, bytes.len(), Place::Device)?;
            let piece = Arc::new(Piece {
                memory,
                bytes: bytes.clone(),
                allocation,
                current: Mutex::default(),
            });
            known.push((bytes, Arc::downgrade(&piece)));
            Ok((range.start, piece))
        };
        ranges.into_iter().map(piece).collect()
    }

    /// Notes that the host's bytes are about to change, and only `writer` will have the new ones.
    pub fn forget_elsewhere(
        &mut self,
        memory: Memory,
        bytes: &Range<usize>,
        writer: Option<&Piece>,
    ) {
        let all = self.pieces.get(&memory).into_iter().flatten();
        let touched = all.filter(|(own, _)| own.start < bytes.end && bytes.start < own.end);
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
        lanes: &Lanes,
        supplies: &dyn Supplies,
    ) -> Result<Arc<Allocation>, Fault> {
        at_least(&mut self.arena, len, |len| {
            let arena = Arc::new(Allocation::new(lanes, supplies, len, Place::Device)?);
            let mut lane = lanes.take()?;
            lane.keep(arena.clone());
            lane.submit_clear(arena.whole)?;
            lane.wait(Duration::MAX)?;
            lanes.put_back(lane);
            Ok(arena)
        })
    }

    /// Memory through which results come back.
    pub fn download(
        &mut self,
        len: usize,
        lanes: &Lanes,
        supplies: &dyn Supplies,
    ) -> Result<Arc<Allocation>, Fault> {
        at_least(&mut self.download, len, |len| {
            Allocation::new(lanes, supplies, len, Place::Download).map(Arc::new)
        })
    }
}

impl Mirrors for SessionMemory {
    fn forget(&mut self, memory: Memory, bytes: Range<usize>) {
        self.forget_elsewhere(memory, &bytes, None);
    }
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

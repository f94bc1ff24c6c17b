//! Messages through shared memory, for as long as the receiver is awake.
//!
//! Each direction has a slot with one state word. A receiver listens for a bounded time and then
//! sleeps on the socket. A sender that finds it asleep sends the message there instead, so nothing
//! is ever woken but by a message, and a dead peer is noticed as the socket's end.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};
use std::{hint, thread};

use crate::{ChannelError, MemoryError, SharedMemory};

/// The size of a mailbox: the requests' slot, then the replies'.
pub const BYTES: usize = 2 * size_of::<Slot>();

const SLOT_WORDS: usize = (32 << 10) / 8 - 1;

const ASLEEP: u32 = 0;
const LISTENING: u32 = 1;
const FULL: u32 = 2;

/// Spinning for longer than this would starve a peer that shares the core.
const SPIN: Duration = Duration::from_micros(4);
/// Long enough to span the gap between two products of one token.
const LISTEN: Duration = Duration::from_micros(500);

/// All atomics, since the peer may write to any of it at any time.
#[repr(C)]
struct Slot {
    state: AtomicU32,
    len: AtomicU32,
    words: [AtomicU64; SLOT_WORDS],
}

/// Which end of the session this is.
#[derive(Clone, Copy, Debug)]
pub enum End {
    /// It sends requests.
    Client,
    /// It sends replies.
    Daemon,
}

/// One end's view of the two slots.
#[derive(Debug)]
pub struct Mailbox {
    memory: SharedMemory,
    end: End,
}

impl Mailbox {
    /// A mailbox in memory of exactly [`BYTES`].
    pub fn new(memory: SharedMemory, end: End) -> Result<Self, MemoryError> {
        match memory.size() {
            BYTES if !memory.is_dma_buf() => Ok(Self { memory, end }),
            size => Err(MemoryError::NotAMailbox(size)),
        }
    }

    /// Tells the peer that its next message may come here.
    pub fn listen(&self) {
        self.incoming().state.store(LISTENING, Release);
    }

    /// Delivers a message, unless the peer is asleep or the message is too long.
    pub fn post(&self, message: &[u8]) -> bool {
        let slot = self.outgoing();
        let Some(len) =
            u32::try_from(message.len()).ok().filter(|_| message.len() <= 8 * SLOT_WORDS)
        else {
            return false;
        };
        let (whole, rest) = message.as_chunks();
        let last = std::array::from_fn(|i| rest.get(i).copied().unwrap_or(0));
        for (word, bytes) in slot.words.iter().zip(whole.iter().chain([&last])) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        slot.len.store(len, Relaxed);
        slot.state.compare_exchange(LISTENING, FULL, Release, Relaxed).is_ok()
    }

    /// Sends a listening peer to the socket.
    pub fn divert(&self) {
        self.outgoing().state.store(ASLEEP, Release);
    }

    /// Waits a short while, and copies out the message if one comes. If none does, the next one
    /// comes over the socket.
    pub fn collect(&self, message: &mut Vec<u8>) -> Result<bool, ChannelError> {
        let slot = self.incoming();
        wait_while(|| slot.state.load(Relaxed) == LISTENING);
        if slot.state.swap(ASLEEP, Acquire) != FULL {
            return Ok(false);
        }
        let len = slot.len.load(Relaxed) as usize;
        let words = slot.words.get(..len.div_ceil(8)).ok_or(ChannelError::Mailbox(len))?;
        message.clear();
        message.extend(words.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes()));
        message.truncate(len);
        Ok(true)
    }

    fn outgoing(&self) -> &Slot {
        &self.slots()[self.end as usize]
    }

    fn incoming(&self) -> &Slot {
        &self.slots()[1 - self.end as usize]
    }

    fn slots(&self) -> &[Slot; 2] {
        // SAFETY: the mapping is page-aligned, `new` checked its size, and any bytes are atomics.
        unsafe { self.memory.start().cast().as_ref() }
    }
}

/// Spins, then offers the core to others, then gives up.
fn wait_while(is_empty: impl Fn() -> bool) {
    let start = Instant::now();
    while is_empty() {
        match start.elapsed() {
            waited if waited < SPIN => hint::spin_loop(),
            waited if waited < LISTEN => thread::yield_now(),
            _ => return,
        }
    }
}

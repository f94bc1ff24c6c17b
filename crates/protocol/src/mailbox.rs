//! Messages through shared memory, for as long as the receiver is awake.
//!
//! Each direction has a slot with one state word. A receiver spins briefly, then dozes on that word
//! as a futex, and at last sleeps on the socket. A sender that finds it asleep sends the message
//! there instead, so an idle session uses no CPU, and a dead peer is noticed as the socket's end.
//!
//! Nobody calls `sched_yield`. Beside a busy process, each call would give a whole time slice away.

use std::hint::spin_loop;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use rustix::thread::{futex, sched_getcpu};

use crate::{ChannelError, MemoryError, Shareable, SharedMemory};

/// The size of a mailbox: the requests' slot, then the replies'.
pub const BYTES: usize = 2 * size_of::<Slot>();

const SLOT_WORDS: usize = (32 << 10) / 8 - 2;

const ASLEEP: u32 = 0;
const LISTENING: u32 = 1;
const FULL: u32 = 2;
const DOZING: u32 = 3;

/// A few times what it costs to wake a thread on another core.
const SPIN: Duration = Duration::from_micros(100);
/// Longer than a scheduler tick, so that the kernel need not program a timer for it.
const DOZE: futex::Timespec = futex::Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// All atomics, since the peer may write to any of it at any time.
#[repr(C)]
struct Slot {
    state: AtomicU32,
    len: AtomicU32,
    /// One more than the core on which the receiver began to listen. Zero if it does not say.
    core: AtomicU32,
    reserved: AtomicU32,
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
    /// A mailbox in a sealed memfd of exactly [`BYTES`].
    pub fn map(fd: BorrowedFd, end: End) -> Result<Self, MemoryError> {
        let memfd = Shareable::inspect(fd)?;
        let memory = (memfd.size() == BYTES).then(|| memfd.map()).transpose()?;
        let memory = memory.filter(|memory| !memory.is_dma_buf());
        Ok(Self { memory: memory.ok_or(MemoryError::NotAMailbox(memfd.size()))?, end })
    }

    /// The memory that it lies in.
    pub fn memory(&self) -> &SharedMemory {
        &self.memory
    }

    /// Tells the peer that its next message may come here.
    pub fn listen(&self) {
        let slot = self.incoming();
        slot.core.store(u32::try_from(sched_getcpu() + 1).unwrap_or(0), Relaxed);
        slot.state.store(LISTENING, Release);
    }

    /// The core from which the peer says that it sent its last message.
    pub fn peer_core(&self) -> Option<usize> {
        (self.outgoing().core.load(Relaxed) as usize).checked_sub(1)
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
        let fill = |state| matches!(state, LISTENING | DOZING).then_some(FULL);
        slot.state.fetch_update(Release, Relaxed, fill).map(|was| slot.rouse(was)).is_ok()
    }

    /// Sends a listening peer to the socket.
    pub fn divert(&self) {
        let slot = self.outgoing();
        slot.rouse(slot.state.swap(ASLEEP, Release));
    }

    /// Waits a short while, and copies out the message if one comes. If none does, the next one
    /// comes over the socket.
    pub fn collect(&self, message: &mut Vec<u8>) -> Result<bool, ChannelError> {
        let slot = self.incoming();
        // A peer on this core cannot answer until this thread gives it up.
        if self.peer_core() != Some(sched_getcpu()) {
            slot.spin();
        }
        slot.doze();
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
        // SAFETY: the mapping is page-aligned, `map` checked its size, and any bytes are atomics.
        unsafe { self.memory.start().cast().as_ref() }
    }
}

impl Slot {
    fn spin(&self) {
        let start = Instant::now();
        while self.state.load(Relaxed) == LISTENING && start.elapsed() < SPIN {
            spin_loop();
        }
    }

    fn doze(&self) {
        if self.state.compare_exchange(LISTENING, DOZING, Relaxed, Relaxed).is_ok() {
            // However the wait ends, the state says what to do next.
            let _ = futex::wait(&self.state, futex::Flags::empty(), DOZING, Some(&DOZE));
        }
    }

    /// Wakes the receiver if the state that was just replaced calls for it.
    fn rouse(&self, was: u32) {
        if was == DOZING {
            // If this fails, the doze ends by itself.
            let _ = futex::wake(&self.state, futex::Flags::empty(), 1);
        }
    }
}

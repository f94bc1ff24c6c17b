//! A run's turns on the processors.
//!
//! All work goes through [`Turns::on`], since every caller must do the same four things: wait in the
//! processor's queue, give the driver a checkpoint at which to be overtaken or stopped, turn a panic into
//! a fault, and report a fault before the next session's work can start.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use ork_driver_api::{Cancelled, Decline, Fault, Host};
use ork_protocol::{ControlWords, ErrorKind, Refusal};
use ork_tensor::Backend;
use ork_timeline::Timeline;
use parking_lot::RwLockReadGuard;

use super::Halt;
use crate::peer::Peer;
use crate::processor::{Processor, contain};
use crate::scheduler::{SessionAccount, Turn};
use crate::service::Service;
use crate::session::Failure;
use crate::session::handles::Handles;

pub const NO_MEMORY: &str = "no-memory";
pub const NOT_READY: &str = "not-ready";

/// A token is some 170 steps, many of a few microseconds. So the CPU's turn is kept from one to the
/// next, and offered to others this often.
const KEPT_TURN: Duration = Duration::from_millis(1);
/// How long steps that are too short for checkpoints run on for a client that has left.
const UNWATCHED: Duration = Duration::from_millis(2);

/// The words in a client's memory through which it stops a run, and learns how far that came.
pub struct Control<'r> {
    stop: &'r AtomicU32,
    committed: &'r AtomicU32,
}

impl<'r> Control<'r> {
    pub fn new(
        ControlWords { region: id, offset }: ControlWords,
        handles: &'r Handles,
    ) -> Result<Self, Refusal> {
        let region = handles.region(id)?;
        let bytes = region.range(offset, size_of::<[u32; 2]>())?;
        let words = region.start_of(&bytes).cast::<[AtomicU32; 2]>();
        if !words.is_aligned() {
            return Err(ErrorKind::Invalid
                .because("the offset of the control words must be a multiple of 4"));
        }
        handles.touch(id, bytes)?;
        // SAFETY: the words are aligned and lie in the region, which is borrowed.
        let [stop, committed] = unsafe { words.as_ref() };
        Ok(Self { stop, committed })
    }
}

/// Why work on a device was not finished.
#[derive(Clone)]
pub enum Unfinished {
    /// The device went out of service after the work was routed, through no fault of the work's.
    DeviceLeft,
    Stopped,
    Fault(Fault),
}

impl Unfinished {
    /// What to say of the device when other means do its work, unless the run must end. One that
    /// has left service already has its reason.
    pub fn into_decline(self) -> Result<Option<Arc<Decline>>, Halt> {
        let (clause, fault) = match self {
            Self::DeviceLeft => return Ok(None),
            Self::Fault(fault @ Fault::Memory(_)) => (NO_MEMORY, fault),
            Self::Fault(fault @ Fault::NotReady(_)) => (NOT_READY, fault),
            Self::Fault(fault @ Fault::Unsuited(_)) => ("unsuited", fault),
            Self::Fault(fault @ Fault::Device(_)) => ("fault", fault),
            Self::Stopped | Self::Fault(Fault::Cancelled | Fault::Runaway(_)) => {
                return Err(self.into_halt());
            }
        };
        Ok(Some(Decline::new(clause, fault.to_string()).into()))
    }

    /// Ends the run, where there is nothing to fall back to.
    pub fn into_halt(self) -> Halt {
        match self {
            Self::Stopped => Halt::Stopped,
            Self::Fault(Fault::Cancelled | Fault::Runaway(_)) => Halt::Failed(Failure::Hangup),
            Self::Fault(fault @ Fault::Memory(_)) => ErrorKind::Limit.because(fault).into(),
            Self::Fault(fault) => ErrorKind::Fault.because(fault).into(),
            Self::DeviceLeft => ErrorKind::Fault.because("the CPU is not in service").into(),
        }
    }
}

pub struct Turns<'r> {
    service: &'r Service,
    peer: &'r Peer,
    account: &'r Arc<SessionAccount>,
    /// Dropped at the commit point, after which the run cannot be stopped.
    control: Option<Control<'r>>,
    cpu: Option<HeldTurn<'r>>,
    /// Time on devices since the run began, or the client was last seen to be there.
    unwatched: Duration,
    /// Kept where there is an NPU, since it models the boards that have one.
    pub timeline: Option<Timeline>,
}

struct HeldTurn<'r> {
    turn: Turn<'r>,
    _in_use: RwLockReadGuard<'r, ()>,
    used: Duration,
}

impl<'r> Turns<'r> {
    pub fn new(
        service: &'r Service,
        peer: &'r Peer,
        account: &'r Arc<SessionAccount>,
        control: Option<Control<'r>>,
    ) -> Self {
        let timeline = service.processor(Backend::Npu).health().device.map(|_| Timeline::default());
        Self { service, peer, account, control, cpu: None, unwatched: Duration::ZERO, timeline }
    }

    /// Ends the run if the client asks for that. Otherwise tells it of a step that commits.
    pub fn begin_step(&mut self, commits: bool) -> Result<(), Halt> {
        if self.is_asked_to_stop() {
            return Err(Halt::Stopped);
        }
        if let Some(control) = self.control.take_if(|_| commits) {
            control.committed.store(1, SeqCst);
        }
        Ok(())
    }

    fn is_asked_to_stop(&self) -> bool {
        self.control.as_ref().is_some_and(|control| control.stop.load(Relaxed) != 0)
    }

    /// Gives up the CPU's turn, before anything that may wait for another device.
    pub fn leave_cpu(&mut self) {
        self.cpu = None;
    }

    /// As [`Turns::on`], for work that only the CPU can do.
    pub fn on_cpu(
        &mut self,
        work: impl FnOnce(Host) -> Result<(), Fault>,
    ) -> Result<Duration, Halt> {
        let work = |host: Host| work(host).map_err(Unfinished::Fault);
        self.on(self.service.processor(Backend::Cpu), work).map_err(Unfinished::into_halt)
    }

    /// Does some work in a turn on a device. Returns its time, less what others had at checkpoints.
    pub fn on(
        &mut self,
        processor: &'r Processor,
        work: impl FnOnce(Host) -> Result<(), Unfinished>,
    ) -> Result<Duration, Unfinished> {
        let is_cpu = processor.backend == Backend::Cpu;
        let mut held = match self.cpu.take().filter(|held| is_cpu && held.used < KEPT_TURN) {
            Some(held) => held,
            None => self.enter(processor)?,
        };
        let (paused, was_stopped) = (Cell::new(Duration::ZERO), Cell::new(false));
        // Whoever overtakes at a checkpoint may leave the device broken.
        let checkpoint = || {
            paused.set(paused.get() + held.turn.checkpoint());
            was_stopped.set(self.is_asked_to_stop());
            let must_end = was_stopped.get() || self.peer.has_left() || processor.is_quarantined();
            if must_end { Err(Cancelled) } else { Ok(()) }
        };
        let start = Instant::now();
        let mut host = Host::new(self.service.cpu.workers(), &checkpoint);
        host.timeline = self.timeline.as_ref();
        let result = contain(|| Ok(work(host)));
        let busy = start.elapsed().saturating_sub(paused.get());
        result.map_err(Unfinished::Fault).flatten().map_err(|unfinished| match unfinished {
            Unfinished::Fault(Fault::Cancelled) if was_stopped.get() => Unfinished::Stopped,
            Unfinished::Fault(Fault::Cancelled) if processor.is_quarantined() => {
                Unfinished::DeviceLeft
            }
            Unfinished::Fault(fault) => {
                // Reported within the turn, so that nobody else's work starts on a failed device.
                processor.report(&fault);
                Unfinished::Fault(fault)
            }
            unfinished => unfinished,
        })?;
        held.used += busy;
        self.unwatched += busy;
        self.cpu = is_cpu.then_some(held);
        self.peer.count_time(busy);
        Ok(busy)
    }

    fn enter(&mut self, processor: &'r Processor) -> Result<HeldTurn<'r>, Unfinished> {
        let _in_use = processor.start_using().map_err(|_| Unfinished::DeviceLeft)?;
        let (turn, waited) = processor.queue.enter(self.account);
        if waited || self.unwatched > UNWATCHED {
            self.unwatched = Duration::ZERO;
            if self.peer.has_left() {
                return Err(Unfinished::Fault(Fault::Cancelled));
            }
        }
        Ok(HeldTurn { turn, _in_use, used: Duration::ZERO })
    }
}

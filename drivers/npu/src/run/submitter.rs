//! The thread that blocks in the kernel, so that callers can work meanwhile and give up in time.
//!
//! After any failure it halts, since resubmitting to a troubled NPU has hung boards. The failed
//! job's buffers are kept from reuse, and only a self-test starts it again.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem};

use parking_lot::{Mutex, MutexGuard};

use super::Stop;
use crate::kernel::{Chain, Device, Failure, Start};
use crate::program::Format;

/// What the vendor kernel can add to its three timeouts: a domain switch and a reset.
const LONGEST_DELAY: Duration = Duration::from_secs(7);
/// A reset, ours or another program's, is over by then.
const COOL_DOWN: Duration = Duration::from_millis(200);
const POLL: Duration = Duration::from_millis(50);
const MOST_RETIRED: usize = 4;

/// A job, ready for the kernel.
pub struct Submission {
    /// The chains of each submit.
    pub submits: Vec<Vec<Chain>>,
    pub start: Start,
    pub format: Format,
    /// After this long on the NPU, its caller gives up.
    pub timeout: Duration,
    /// Whether it writes to a client's memory, so that giving up is not enough.
    pub writes_in_place: bool,
    /// The weights, whose memory must not be given to others.
    pub _weights: Box<dyn Any + Send>,
}

/// How long a job took.
#[derive(Clone, Copy, Debug)]
pub struct Elapsed {
    /// In the kernel.
    pub wall: Duration,
    /// From handing it over to hearing of its end.
    pub round_trip: Duration,
    /// On the NPU alone, if the kernel tells.
    pub hardware: Option<Duration>,
}

/// A job in the queue or on the NPU.
pub struct Ticket {
    number: u64,
    issued: Instant,
    /// If it writes to a client's memory, the longest that the kernel can keep it.
    must_wait: Option<Duration>,
    reply: Receiver<Result<Elapsed, Failure>>,
}

struct Order {
    number: u64,
    submission: Submission,
    reply: Sender<Result<Elapsed, Failure>>,
}

#[derive(Default)]
struct State {
    issued: u64,
    /// Jobs up to this number were queued before the last restart, and never run.
    void: u64,
    /// The number of the job on the NPU, and its timeout.
    running: Option<(u64, Duration)>,
    /// That of the latest job to reach the NPU. While halted, it is the one that failed.
    format: Option<Format>,
    halted: Option<(Failure, Instant)>,
    retired: VecDeque<Submission>,
}

pub struct Submitter {
    device: Arc<dyn Device>,
    state: Arc<Mutex<State>>,
    thread: Option<(Sender<Order>, JoinHandle<()>)>,
}

impl Submitter {
    pub fn new(device: &Arc<dyn Device>) -> io::Result<Self> {
        let (state, (queue, orders)) = (Arc::<Mutex<State>>::default(), mpsc::channel());
        let (its_device, its_state) = (device.clone(), state.clone());
        let serve = move || serve(its_device.as_ref(), &its_state, &orders);
        let thread = thread::Builder::new().name("ork-npu".into()).spawn(serve)?;
        Ok(Self { device: device.clone(), state, thread: Some((queue, thread)) })
    }

    /// # Safety
    /// Each program has passed its checks, has been flushed, and touches only its chain's buffers.
    pub unsafe fn start(&self, submission: Submission) -> Ticket {
        let (sender, reply) = mpsc::channel();
        let mut state = self.state.lock();
        state.issued += 1;
        let must_wait =
            submission.writes_in_place.then(|| 3 * submission.start.timeout() + LONGEST_DELAY);
        let ticket = Ticket { number: state.issued, issued: Instant::now(), must_wait, reply };
        if let Some((queue, _)) = &self.thread {
            // If the thread has died, waiting for the ticket says so.
            let _ = queue.send(Order { number: ticket.number, submission, reply: sender });
        }
        ticket
    }

    /// A clock would run on while the process is stopped or the machine asleep, and this thread could
    /// then wake before the one with the answer. So time is counted in polls, and a stop is just one.
    pub fn wait(&self, ticket: Ticket) -> Result<Elapsed, Stop> {
        let (mut watched, mut waited) = (0, Duration::ZERO);
        loop {
            match ticket.reply.recv_timeout(POLL) {
                Ok(reply) => return Ok(Elapsed { round_trip: ticket.issued.elapsed(), ..reply? }),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Failure::Refused("the submitting thread has died".into()).into());
                }
            }
            let mut state = self.state.lock();
            let Some((running, timeout)) = state.running else { continue };
            waited = POLL + if running == watched { waited } else { Duration::ZERO };
            watched = running;
            if waited <= timeout && state.halted.is_none() {
                continue;
            }
            state.halt(&Failure::Overdue);
            match ticket.must_wait.filter(|_| running == ticket.number) {
                None => return Err(Failure::Overdue.into()),
                Some(longest) if waited > timeout + longest => return Err(Stop::Runaway),
                Some(_) => {}
            }
        }
    }

    /// The format of the job that halted it, if one has.
    pub fn failed_format(&self) -> Option<Format> {
        let state = self.state.lock();
        state.halted.as_ref().and(state.format)
    }

    /// Accepts jobs again, unless the NPU still has one that failed.
    pub fn restart(&self) -> Result<(), Failure> {
        let Some((_, since)) = self.state.lock().halted else { return self.device.settle() };
        thread::sleep(COOL_DOWN.saturating_sub(since.elapsed()));
        let mut state = self.state.lock();
        if state.running.is_some() || !state.retired.iter().all(|job| job.is_over(&*self.device)) {
            return Err(Failure::Overdue);
        }
        MutexGuard::unlocked(&mut state, || self.device.settle())?;
        let surplus = state.retired.len().saturating_sub(MOST_RETIRED);
        state.retired.drain(..surplus);
        (state.halted, state.void) = (None, state.issued);
        Ok(())
    }

    /// Lets go of failed jobs' buffers, once later jobs have shown that the NPU has moved on.
    pub fn release_retired(&self) {
        let mut state = self.state.lock();
        if state.halted.is_none() {
            state.retired.clear();
        }
    }
}

impl Drop for Submitter {
    /// A halted thread may be stuck in the kernel, and is left to finish alone.
    fn drop(&mut self) {
        let is_halted = self.state.lock().halted.is_some();
        if let Some((queue, thread)) = self.thread.take().filter(|_| !is_halted) {
            drop(queue);
            let _ = thread.join();
        }
    }
}

impl State {
    fn halt(&mut self, why: &Failure) {
        self.halted.get_or_insert_with(|| (why.clone(), Instant::now()));
    }
}

impl Submission {
    fn is_over(&self, device: &dyn Device) -> bool {
        self.submits.first().is_none_or(|chains| device.is_done_with(chains))
    }
}

fn serve(device: &dyn Device, state: &Mutex<State>, orders: &Receiver<Order>) {
    // On old vendor drivers, a signal makes the kernel free a job that is still running.
    // SAFETY: `sigfillset` initialises the set.
    unsafe {
        let mut all = mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, std::ptr::null_mut());
    }
    for Order { number, submission, reply } in orders {
        let _ = reply.send(run(device, state, number, submission));
    }
    let retired = mem::take(&mut state.lock().retired);
    for submission in retired {
        while !submission.is_over(device) {
            thread::sleep(POLL);
        }
    }
}

fn run(
    device: &dyn Device,
    state: &Mutex<State>,
    number: u64,
    job: Submission,
) -> Result<Elapsed, Failure> {
    let start = Instant::now();
    match &mut *state.lock() {
        State { halted: Some((why, _)), .. } => return Err(why.clone()),
        State { void, .. } if number <= *void => return Err(Failure::Overdue),
        state => (state.running, state.format) = (Some((number, job.timeout)), Some(job.format)),
    }
    let hardware = job.submits.iter().try_fold(Some(Duration::ZERO), |total, chains| {
        // SAFETY: the caller of `start` vouches for the programs, and a failed job is retired.
        let time = unsafe { device.execute(chains, job.start) }?;
        Ok(total.zip(time).map(|(total, time)| total + time))
    });
    let mut state = state.lock();
    state.running = None;
    if let Some(failure) = hardware.as_ref().err().filter(|&why| *why != Failure::NoMemory) {
        state.halt(failure);
        state.retired.push_back(job);
    }
    let wall = start.elapsed();
    Ok(Elapsed { hardware: hardware?, wall, round_trip: wall })
}

#[cfg(test)]
mod tests {
    use ork_npu_sim::{Board, Profile};

    use super::*;

    #[test]
    fn a_round_trip_lasts_until_the_caller_hears_of_the_end() {
        let board: Arc<dyn ork_linux::Syscalls> = Board::new(Profile::Rk3588);
        let device = crate::kernel::open(&board, &crate::NpuConfig::default()).unwrap();
        let submitter = Submitter::new(&device).unwrap();
        let empty = Submission {
            submits: Vec::new(),
            start: Start::Together,
            format: Format::Int8,
            timeout: Duration::MAX / 2,
            writes_in_place: false,
            _weights: Box::new(()),
        };
        // SAFETY: it has no program.
        let ticket = unsafe { submitter.start(empty) };
        // A slow wake-up of the caller.
        thread::sleep(POLL);
        let elapsed = submitter.wait(ticket).unwrap();
        assert!(elapsed.round_trip >= POLL.max(elapsed.wall));
    }
}

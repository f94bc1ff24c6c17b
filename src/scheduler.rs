//! Whose turn it is on each device: fair between users, and then between a user's sessions.
//!
//! Users and sessions have clocks that run while they hold a turn, and the slowest clock goes next.
//! There is no scheduler thread: the holder hands over at a checkpoint or when it is done.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ork_protocol::Priority;
use parking_lot::{Condvar, Mutex, MutexGuard};

/// One clock for each backend.
const LANES: usize = 3;
/// How far ahead a holder may get before it gives way, so that equals do not swap at every slice.
const QUANTUM: Duration = Duration::from_millis(2);
/// How far behind a newcomer starts: enough to overtake at once, too little to save up.
const CREDIT: Duration = Duration::from_millis(6);
/// How long a turn is kept for a holder that may be back. A token is some 150 short calls, and
/// without this each of them would wait for a slice of someone else's prompt.
const GRACE: Duration = Duration::from_micros(300);

/// Nanoseconds, changed only under the lane's lock.
#[derive(Debug, Default)]
struct Clock(AtomicU64);

impl Clock {
    fn get(&self) -> Duration {
        Duration::from_nanos(self.0.load(Relaxed))
    }

    fn set(&self, time: Duration) {
        self.0.store(time.as_nanos().try_into().unwrap_or(u64::MAX), Relaxed);
    }

    fn advance_to(&self, time: Duration) {
        self.set(self.get().max(time));
    }
}

/// A user's place in the queues.
#[derive(Debug, Default)]
pub struct UserShare {
    clocks: [Clock; LANES],
    /// Where the clocks of its busy sessions stand.
    session_floors: [Clock; LANES],
}

/// A session's place in the queues.
#[derive(Debug)]
pub struct Share {
    user: Arc<UserShare>,
    priority: Priority,
    clocks: [Clock; LANES],
    last_slices: [Clock; LANES],
    granted: Condvar,
}

impl Share {
    pub fn new(user: Arc<UserShare>, priority: Priority) -> Arc<Self> {
        let (clocks, last_slices, granted) = Default::default();
        Arc::new(Self { user, priority, clocks, last_slices, granted })
    }

    /// How fast the user's clock and the session's run. No priority takes time from other users.
    fn rates(&self) -> (u32, u32) {
        match self.priority {
            Priority::Interactive => (1, 1),
            Priority::Batch => (4, 16),
            _ => (1, 4),
        }
    }

    fn is_ahead_of(&self, other: &Self, lane: usize) -> bool {
        if Arc::ptr_eq(&self.user, &other.user) {
            self.clocks[lane].get() > other.clocks[lane].get() + QUANTUM
        } else {
            self.user.clocks[lane].get() > other.user.clocks[lane].get() + QUANTUM
        }
    }
}

/// Lets one session at a time use a device.
#[derive(Debug)]
pub struct Turnstile(Mutex<Queue>);

#[derive(Debug)]
struct Queue {
    lane: usize,
    holder: Option<Arc<Share>>,
    /// When the holder was last charged.
    since: Instant,
    /// The holder has finished, and the turn is being kept for it.
    in_grace: bool,
    /// In order of arrival. Empty whenever there is no holder.
    waiting: Vec<Arc<Share>>,
    /// Where the clocks of busy users stand.
    floor: Duration,
}

/// The right to use a device, until dropped.
pub struct Turn<'a> {
    turnstile: &'a Turnstile,
    share: &'a Arc<Share>,
}

impl Turnstile {
    pub fn new(lane: usize) -> Self {
        let (since, floor) = (Instant::now(), CREDIT);
        Self(Mutex::new(Queue {
            lane,
            holder: None,
            since,
            in_grace: false,
            waiting: Vec::new(),
            floor,
        }))
    }

    /// Waits for a turn, and says whether there was any wait.
    pub fn enter<'a>(&'a self, share: &'a Arc<Share>) -> (Turn<'a>, bool) {
        let mut queue = self.0.lock();
        if queue.is_held_by(share) {
            queue.in_grace = false;
            return (Turn { turnstile: self, share }, false);
        }
        let (lane, user) = (queue.lane, &share.user);
        user.clocks[lane].advance_to(queue.floor.saturating_sub(CREDIT));
        share.clocks[lane].advance_to(user.session_floors[lane].get().saturating_sub(CREDIT));
        let must_wait = queue.holder.is_some();
        queue.waiting.push(Arc::clone(share));
        if !must_wait {
            queue.since = Instant::now();
            queue.hand_over();
        }
        wait_for_turn(&mut queue, share);
        (Turn { turnstile: self, share }, must_wait)
    }

    /// Sessions that are waiting.
    pub fn queued(&self) -> usize {
        self.0.lock().waiting.len()
    }

    /// How long the holder has gone without reaching a checkpoint.
    pub fn stalled_for(&self) -> Duration {
        let queue = self.0.lock();
        if queue.holder.is_some() { queue.since.elapsed() } else { Duration::ZERO }
    }
}

impl Turn<'_> {
    /// Gives way to whoever is owed more time, and returns how long that took.
    pub fn checkpoint(&self) -> Duration {
        let mut queue = self.turnstile.0.lock();
        queue.charge_holder();
        if !queue
            .next()
            .is_some_and(|next| self.share.is_ahead_of(&queue.waiting[next], queue.lane))
        {
            return Duration::ZERO;
        }
        let paused = queue.since;
        queue.hand_over();
        queue.waiting.push(Arc::clone(self.share));
        wait_for_turn(&mut queue, self.share);
        paused.elapsed()
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut queue = self.turnstile.0.lock();
        queue.charge_holder();
        let lane = queue.lane;
        let is_quick = |share: &Share| share.last_slices[lane].get() < GRACE;
        let next = queue.next().map(|next| &queue.waiting[next]);
        if next.is_some_and(|next| !is_quick(next) && !self.share.is_ahead_of(next, lane)) {
            queue.in_grace = true;
        } else {
            queue.hand_over();
        }
    }
}

impl Queue {
    fn is_held_by(&self, share: &Arc<Share>) -> bool {
        self.holder.as_ref().is_some_and(|holder| Arc::ptr_eq(holder, share))
    }

    /// The waiter with the slowest clocks.
    fn next(&self) -> Option<usize> {
        let clocks =
            |share: &Share| (share.user.clocks[self.lane].get(), share.clocks[self.lane].get());
        (0..self.waiting.len()).min_by_key(|&index| clocks(&self.waiting[index]))
    }

    fn charge_holder(&mut self) {
        let (lane, now) = (self.lane, Instant::now());
        let slice = now - std::mem::replace(&mut self.since, now);
        let Some(holder) = &self.holder else { return };
        let (user_clock, session_clock) = (&holder.user.clocks[lane], &holder.clocks[lane]);
        let (user_rate, session_rate) = holder.rates();
        self.floor = self.floor.max(user_clock.get());
        holder.user.session_floors[lane].advance_to(session_clock.get());
        user_clock.set(user_clock.get() + slice * user_rate);
        session_clock.set(session_clock.get() + slice * session_rate);
        if !self.in_grace {
            // A product's last slice may be short, so one short slice does not make it quick.
            holder.last_slices[lane].set(slice.max(holder.last_slices[lane].get() / 2));
        }
    }

    fn hand_over(&mut self) {
        self.in_grace = false;
        self.holder = self.next().map(|next| self.waiting.remove(next));
        for share in self.holder.iter().chain(self.waiting.first()) {
            share.granted.notify_one();
        }
    }
}

/// The longest waiter also watches for the end of a grace, so that a holder need wake nobody.
fn wait_for_turn(queue: &mut MutexGuard<Queue>, share: &Arc<Share>) {
    while !queue.is_held_by(share) {
        if queue.in_grace && queue.since.elapsed() > GRACE {
            queue.charge_holder();
            queue.hand_over();
        } else if Arc::ptr_eq(&queue.waiting[0], share) {
            share.granted.wait_for(queue, 2 * GRACE);
        } else {
            share.granted.wait(queue);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1200 equal slices each session gets, when all always have work.
    fn slices<const N: usize>(sessions: [(usize, Priority); N]) -> [usize; N] {
        let users: [Arc<UserShare>; 2] = Default::default();
        let shares =
            sessions.map(|(user, priority)| Share::new(Arc::clone(&users[user]), priority));
        let mut queue = Turnstile::new(0).0.into_inner();
        queue.waiting = shares.to_vec();
        let mut counts = [0; N];
        for _ in 0..1200 {
            queue.hand_over();
            counts[shares.iter().position(|share| queue.is_held_by(share)).unwrap()] += 1;
            queue.since = Instant::now() - Duration::from_secs(10);
            queue.charge_holder();
            queue.waiting.extend(queue.holder.take());
        }
        counts.map(|count| (count + 5) / 10 * 10)
    }

    #[test]
    fn users_share_equally_however_many_sessions_they_open() {
        let normal = Priority::Normal;
        assert_eq!(
            slices([(0, normal), (1, normal), (1, normal), (1, normal)]),
            [600, 200, 200, 200]
        );
    }

    #[test]
    fn priority_divides_a_users_own_share() {
        use Priority::{Batch, Interactive, Normal};
        assert_eq!(slices([(0, Normal), (1, Interactive), (1, Normal)]), [600, 480, 120]);
        assert_eq!(slices([(0, Normal), (1, Batch)]), [960, 240]);
    }
}

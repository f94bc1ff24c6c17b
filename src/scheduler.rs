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
/// How long a session waits before its debt to its user's other sessions is forgiven. In a long
/// queue, one slice that the kernel interrupted would otherwise cost a batch session minutes.
const OVERDUE: Duration = Duration::from_secs(1);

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
    session: u64,
    user: Arc<UserShare>,
    priority: Priority,
    clocks: [Clock; LANES],
    last_slices: [Clock; LANES],
    granted: Condvar,
}

impl Share {
    pub fn new(session: u64, user: Arc<UserShare>, priority: Priority) -> Arc<Self> {
        let (clocks, last_slices, granted) = Default::default();
        Arc::new(Self { session, user, priority, clocks, last_slices, granted })
    }

    /// How fast the user's clock and the session's run. No priority takes time from other users.
    fn rates(&self) -> (u32, u32) {
        match self.priority {
            Priority::Interactive => (1, 1),
            Priority::Batch => (4, 16),
            _ => (1, 4),
        }
    }

    /// Sets its clock back to a newcomer's. Its user's clock stays, so no other user pays.
    fn forgive(&self, lane: usize) {
        let newcomer = self.user.session_floors[lane].get().saturating_sub(CREDIT);
        self.clocks[lane].set(self.clocks[lane].get().min(newcomer));
    }

    fn is_quick(&self, lane: usize) -> bool {
        self.last_slices[lane].get() < GRACE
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
    /// The holder has been given the turn, and its thread has not woken yet.
    is_waking: bool,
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
            is_waking: false,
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
        queue.join(share);
        let must_wait = !queue.is_held_by(share);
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

    /// Takes the turn from a holder that is stuck in its driver, so that those who wait can go
    /// elsewhere. Returns the holder's session.
    pub fn revoke(&self) -> Option<u64> {
        let mut queue = self.0.lock();
        let session = queue.holder.as_ref()?.session;
        queue.charge_holder();
        queue.hand_over();
        Some(session)
    }
}

impl Turn<'_> {
    /// Gives way to whoever is owed more time, and returns how long that took.
    pub fn checkpoint(&self) -> Duration {
        let Some(mut queue) = self.queue() else { return Duration::ZERO };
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

    /// The queue, unless this turn has been revoked.
    fn queue(&self) -> Option<MutexGuard<'_, Queue>> {
        Some(self.turnstile.0.lock()).filter(|queue| queue.is_held_by(self.share))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let Some(mut queue) = self.queue() else { return };
        queue.charge_holder();
        if queue.deserves_grace(self.share) {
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

    /// A quick session may slip in, within its share, before a holder that is still waking.
    /// Otherwise the device would idle through a wake-up for every short call of a busy queue.
    fn join(&mut self, share: &Arc<Share>) {
        let may_slip_in = self.is_waking && share.is_quick(self.lane);
        let sleeper =
            self.holder.take_if(|holder| may_slip_in && !share.is_ahead_of(holder, self.lane));
        // It has been woken, so it can be the one to watch for the end of a grace.
        self.waiting.splice(..0, sleeper);
        match self.holder {
            None => self.holder = Some(Arc::clone(share)),
            Some(_) => self.waiting.push(Arc::clone(share)),
        }
    }

    /// The waiter with the slowest clocks.
    fn next(&self) -> Option<usize> {
        let clocks =
            |share: &Share| (share.user.clocks[self.lane].get(), share.clocks[self.lane].get());
        (0..self.waiting.len()).min_by_key(|&index| clocks(&self.waiting[index]))
    }

    /// Whether a holder that has finished keeps its turn. It makes way for a quick waiter, which
    /// costs it little, unless that one has already had more than its share.
    fn deserves_grace(&self, holder: &Share) -> bool {
        self.next().map(|next| &self.waiting[next]).is_some_and(|next| {
            let is_quick = next.is_quick(self.lane);
            next.is_ahead_of(holder, self.lane)
                || !(is_quick || holder.is_ahead_of(next, self.lane))
        })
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
        (self.in_grace, self.is_waking) = (false, true);
        self.holder = self.next().map(|next| self.waiting.remove(next));
        for share in self.holder.iter().chain(self.waiting.first()) {
            share.granted.notify_one();
        }
    }
}

/// The longest waiter also watches for the end of a grace, so that a holder need wake nobody.
fn wait_for_turn(queue: &mut MutexGuard<Queue>, share: &Arc<Share>) {
    let mut overdue_at = None;
    while !queue.is_held_by(share) {
        let now = Instant::now();
        if now >= *overdue_at.get_or_insert(now + OVERDUE) {
            share.forgive(queue.lane);
        }
        if queue.in_grace && queue.since.elapsed() > GRACE {
            queue.charge_holder();
            queue.hand_over();
        } else if Arc::ptr_eq(&queue.waiting[0], share) {
            share.granted.wait_for(queue, 2 * GRACE);
        } else {
            share.granted.wait_for(queue, OVERDUE);
        }
    }
    // The time that it took to wake is not its own, and would make a quick session look slow.
    (queue.since, queue.is_waking) = (Instant::now(), false);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1200 equal slices each session gets, when all always have work.
    fn slices<const N: usize>(sessions: [(usize, Priority); N]) -> [usize; N] {
        let users: [Arc<UserShare>; 2] = Default::default();
        let shares =
            sessions.map(|(user, priority)| Share::new(0, Arc::clone(&users[user]), priority));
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
    fn a_quick_waiter_goes_next_unless_it_has_had_more_than_its_share() {
        let user = Arc::default();
        let [holder, waiter] = [(); 2].map(|()| Share::new(0, Arc::clone(&user), Priority::Normal));
        let mut queue = Turnstile::new(0).0.into_inner();
        queue.waiting.push(Arc::clone(&waiter));
        assert!(!queue.deserves_grace(&holder));
        waiter.clocks[0].set(2 * QUANTUM);
        assert!(queue.deserves_grace(&holder));

        waiter.last_slices[0].set(QUANTUM);
        holder.clocks[0].set(2 * QUANTUM);
        assert!(queue.deserves_grace(&holder));
        holder.clocks[0].set(4 * QUANTUM);
        assert!(!queue.deserves_grace(&holder));
    }

    #[test]
    fn a_quick_session_slips_in_before_a_waking_one_only_within_its_share() {
        for (lead, is_waking, slips_in) in [(0, true, true), (2, true, false), (0, false, false)] {
            let user = Arc::default();
            let [first, second] =
                [(); 2].map(|()| Share::new(0, Arc::clone(&user), Priority::Normal));
            second.clocks[0].set(lead * QUANTUM);
            let mut queue = Turnstile::new(0).0.into_inner();
            queue.join(&first);
            queue.is_waking = is_waking;
            queue.join(&second);
            assert_eq!((queue.is_held_by(&second), queue.waiting.len()), (slips_in, 1));
        }
    }

    #[test]
    fn a_session_deep_in_debt_still_gets_a_turn() {
        let (turnstile, user) = (Turnstile::new(0), Arc::default());
        let [busy, debtor] = [(); 2].map(|()| Share::new(0, Arc::clone(&user), Priority::Normal));
        debtor.clocks[0].set(Duration::from_secs(1 << 20));
        std::thread::scope(|scope| {
            let ((turn, _), start) = (turnstile.enter(&busy), Instant::now());
            let debtor = scope.spawn(|| drop(turnstile.enter(&debtor)));
            while !debtor.is_finished() {
                assert!(start.elapsed() < 60 * OVERDUE);
                std::thread::sleep(QUANTUM);
                turn.checkpoint();
            }
        });
    }

    #[test]
    fn priority_divides_a_users_own_share() {
        use Priority::{Batch, Interactive, Normal};
        assert_eq!(slices([(0, Normal), (1, Interactive), (1, Normal)]), [600, 480, 120]);
        assert_eq!(slices([(0, Normal), (1, Batch)]), [960, 240]);
    }
}

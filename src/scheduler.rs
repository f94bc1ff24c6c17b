//! Whose turn it is on each processor. This is fair queuing by virtual time, on two levels.
//!
//! A prompt can hold a processor for seconds, while another client's token needs it for a millisecond.
//! First come, first served would stall the token, and a user could get more than others just by opening
//! more sessions. So each user and each session has a *virtual time*, which advances while it holds the
//! processor. The next turn goes to the user whose time is least, and within that user to the session
//! whose time is least. A low priority makes a session's time advance faster.
//!
//! For example, one user has a single busy session and another has three. The single one gets half of the
//! processor, and each of the three a sixth.
//!
//! There is no scheduler thread, since waking one would cost more than a short call. The holder gives way
//! by itself: at a *checkpoint* between two slices of its work, or when it is done.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ork_protocol::Priority;
use parking_lot::{Condvar, Mutex, MutexGuard};

/// The NPU, the GPU and the CPU each have their own queue, and their own virtual times.
const PROCESSORS: usize = 3;
/// Two equal sessions would swap at every checkpoint, and each swap wakes a thread. So the holder gives
/// way only once its time is this far ahead.
const QUANTUM: Duration = Duration::from_millis(2);
/// An idle session's time stands still, so after an hour it could shut all others out for an hour. On
/// its return it is therefore moved up to this far behind the busy ones: enough to overtake at once.
const CREDIT: Duration = Duration::from_millis(6);
/// A client that sends single products makes some 150 short calls for a token. If it lost its turn after
/// each, it would wait 150 times for a slice of someone else's prompt. So a holder that has finished may
/// keep the processor *reserved* for this long.
const RESERVATION: Duration = Duration::from_micros(300);
/// If Linux interrupts one slice for long, that session's time leaps ahead, and in a long queue it could
/// then wait for minutes. So after this wait its time is set back to a newcomer's.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// Nanoseconds. They change only under the queue's lock.
#[derive(Debug, Default)]
struct AtomicDuration(AtomicU64);

impl AtomicDuration {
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

/// What a user has had of each processor.
#[derive(Debug, Default)]
pub struct UserAccount {
    times: [AtomicDuration; PROCESSORS],
    /// Where the times of its busy sessions stand.
    busy_session_times: [AtomicDuration; PROCESSORS],
}

/// What a session has had of each processor.
#[derive(Debug)]
pub struct SessionAccount {
    session: u64,
    user: Arc<UserAccount>,
    priority: Priority,
    times: [AtomicDuration; PROCESSORS],
    /// How long its recent slices have been, in real time.
    slice_lengths: [AtomicDuration; PROCESSORS],
    granted: Condvar,
}

impl SessionAccount {
    pub fn new(session: u64, user: Arc<UserAccount>, priority: Priority) -> Arc<Self> {
        let (times, slice_lengths, granted) = Default::default();
        Arc::new(Self { session, user, priority, times, slice_lengths, granted })
    }

    /// How fast the user's time advances, and the session's. Anyone may ask for any priority, so none
    /// slows the user's time, which would take from other users.
    fn rates(&self) -> (u32, u32) {
        match self.priority {
            Priority::Interactive => (1, 1),
            Priority::Batch => (4, 16),
            _ => (1, 4),
        }
    }

    /// The time with which one of this user's sessions starts, or returns from idling.
    fn newcomers_time(&self, processor: usize) -> Duration {
        self.user.busy_session_times[processor].get().saturating_sub(CREDIT)
    }

    /// Whether its calls are so short that letting one through costs others little.
    fn is_quick(&self, processor: usize) -> bool {
        self.slice_lengths[processor].get() < RESERVATION
    }

    /// Whether it has had more than its share, compared with another.
    fn is_ahead_of(&self, other: &Self, processor: usize) -> bool {
        if Arc::ptr_eq(&self.user, &other.user) {
            self.times[processor].get() > other.times[processor].get() + QUANTUM
        } else {
            self.user.times[processor].get() > other.user.times[processor].get() + QUANTUM
        }
    }
}

/// Lets one session at a time use a processor.
#[derive(Debug)]
pub struct FairQueue(Mutex<QueueState>);

#[derive(Debug)]
struct QueueState {
    processor: usize,
    holder: Option<Arc<SessionAccount>>,
    activity: Activity,
    /// When the holder was last charged.
    since: Instant,
    /// In order of arrival. Empty whenever there is no holder.
    waiting: Vec<Arc<SessionAccount>>,
    /// Where the times of busy users stand.
    busy_user_time: Duration,
}

/// What the holder is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Activity {
    /// It has been given the turn, and its thread has not woken yet.
    Waking,
    Working,
    /// It has finished, and has a [`RESERVATION`].
    Away,
}

/// The right to use a processor, until dropped.
pub struct Turn<'a> {
    queue: &'a FairQueue,
    account: &'a Arc<SessionAccount>,
}

impl FairQueue {
    pub fn new(processor: usize) -> Self {
        Self(Mutex::new(QueueState {
            processor,
            holder: None,
            activity: Activity::Working,
            since: Instant::now(),
            waiting: Vec::new(),
            busy_user_time: CREDIT,
        }))
    }

    /// Waits for a turn, and says whether there was any wait.
    pub fn enter<'a>(&'a self, account: &'a Arc<SessionAccount>) -> (Turn<'a>, bool) {
        let mut state = self.0.lock();
        if state.is_held_by(account) {
            state.activity = Activity::Working;
            return (Turn { queue: self, account }, false);
        }
        let processor = state.processor;
        account.user.times[processor].advance_to(state.busy_user_time.saturating_sub(CREDIT));
        account.times[processor].advance_to(account.newcomers_time(processor));
        state.join(account);
        let must_wait = !state.is_held_by(account);
        wait_for_turn(&mut state, account);
        (Turn { queue: self, account }, must_wait)
    }

    /// Sessions that are waiting.
    pub fn queued(&self) -> usize {
        self.0.lock().waiting.len()
    }

    /// How long the holder has gone without reaching a checkpoint.
    pub fn stalled_for(&self) -> Duration {
        let state = self.0.lock();
        if state.holder.is_some() { state.since.elapsed() } else { Duration::ZERO }
    }

    /// Takes the turn from a holder that is stuck in its driver, so that those who wait can go
    /// elsewhere. Returns the holder's session.
    pub fn revoke(&self) -> Option<u64> {
        let mut state = self.0.lock();
        let session = state.holder.as_ref()?.session;
        state.charge_holder();
        state.hand_over();
        Some(session)
    }
}

impl Turn<'_> {
    /// Gives way to whoever is owed more time, and returns how long that took.
    pub fn checkpoint(&self) -> Duration {
        let Some(mut state) = self.state() else { return Duration::ZERO };
        state.charge_holder();
        let is_owed = |next: usize| self.account.is_ahead_of(&state.waiting[next], state.processor);
        if !state.next().is_some_and(is_owed) {
            return Duration::ZERO;
        }
        let paused = state.since;
        state.hand_over();
        state.waiting.push(Arc::clone(self.account));
        wait_for_turn(&mut state, self.account);
        paused.elapsed()
    }

    /// The queue's state, unless this turn has been revoked.
    fn state(&self) -> Option<MutexGuard<'_, QueueState>> {
        Some(self.queue.0.lock()).filter(|state| state.is_held_by(self.account))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let Some(mut state) = self.state() else { return };
        state.charge_holder();
        if state.may_reserve(self.account) {
            state.activity = Activity::Away;
        } else {
            state.hand_over();
        }
    }
}

impl QueueState {
    fn is_held_by(&self, account: &Arc<SessionAccount>) -> bool {
        self.holder.as_ref().is_some_and(|holder| Arc::ptr_eq(holder, account))
    }

    /// Waking a thread takes longer than a short call, and the processor would idle meanwhile. So a quick
    /// session may go before a holder that is still waking, unless it has had more than its share.
    fn join(&mut self, account: &Arc<SessionAccount>) {
        let may_go_first = self.activity == Activity::Waking && account.is_quick(self.processor);
        let displaced = self
            .holder
            .take_if(|holder| may_go_first && !account.is_ahead_of(holder, self.processor));
        // The first waiter must be awake to time reservations, and this one has just been woken.
        self.waiting.splice(..0, displaced);
        match self.holder {
            None => self.holder = Some(Arc::clone(account)),
            Some(_) => self.waiting.push(Arc::clone(account)),
        }
    }

    /// The waiter whose user's time is least, and then whose own is.
    fn next(&self) -> Option<usize> {
        let times = |it: &SessionAccount| {
            (it.user.times[self.processor].get(), it.times[self.processor].get())
        };
        (0..self.waiting.len()).min_by_key(|&index| times(&self.waiting[index]))
    }

    /// Whether a holder that has finished keeps the processor reserved. It makes way for a quick waiter,
    /// which costs it little, unless that one has had more than its share.
    fn may_reserve(&self, holder: &SessionAccount) -> bool {
        self.next().map(|next| &self.waiting[next]).is_some_and(|next| {
            let is_quick = next.is_quick(self.processor);
            next.is_ahead_of(holder, self.processor)
                || !(is_quick || holder.is_ahead_of(next, self.processor))
        })
    }

    /// Advances the holder's times for what it has had since it was last charged.
    fn charge_holder(&mut self) {
        let (processor, now) = (self.processor, Instant::now());
        let slice = now - std::mem::replace(&mut self.since, now);
        let Some(holder) = &self.holder else { return };
        let (user_time, session_time) = (&holder.user.times[processor], &holder.times[processor]);
        let (user_rate, session_rate) = holder.rates();
        self.busy_user_time = self.busy_user_time.max(user_time.get());
        holder.user.busy_session_times[processor].advance_to(session_time.get());
        user_time.set(user_time.get() + slice * user_rate);
        session_time.set(session_time.get() + slice * session_rate);
        if self.activity != Activity::Away {
            // A long product's last slice may be short, so one short slice does not make it quick.
            let length = &holder.slice_lengths[processor];
            length.set(slice.max(length.get() / 2));
        }
    }

    fn hand_over(&mut self) {
        self.activity = Activity::Waking;
        self.holder = self.next().map(|next| self.waiting.remove(next));
        for account in self.holder.iter().chain(self.waiting.first()) {
            account.granted.notify_one();
        }
    }
}

/// A holder that does not come back cannot end its own reservation, and no timer thread exists to do so.
/// So the first waiter sleeps only briefly, and ends it.
fn wait_for_turn(state: &mut MutexGuard<QueueState>, account: &Arc<SessionAccount>) {
    let mut overdue_at = None;
    while !state.is_held_by(account) {
        let (now, time) = (Instant::now(), &account.times[state.processor]);
        if now >= *overdue_at.get_or_insert(now + LONGEST_WAIT) {
            // Its user's time stays, so no other user pays for this.
            time.set(time.get().min(account.newcomers_time(state.processor)));
        }
        if state.activity == Activity::Away && state.since.elapsed() > RESERVATION {
            state.charge_holder();
            state.hand_over();
        } else if Arc::ptr_eq(&state.waiting[0], account) {
            account.granted.wait_for(state, 2 * RESERVATION);
        } else {
            account.granted.wait_for(state, LONGEST_WAIT);
        }
    }
    // The time that it took to wake is not its own, and would make a quick session look slow.
    (state.since, state.activity) = (Instant::now(), Activity::Working);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1200 equal slices each session gets, when all always have work.
    fn slices<const N: usize>(sessions: [(usize, Priority); N]) -> [usize; N] {
        let (queue, users, total) =
            (FairQueue::new(0), <[Arc<UserAccount>; 2]>::default(), AtomicU64::new(0));
        let work = |(user, priority): (usize, Priority)| {
            let (account, mut count) =
                (SessionAccount::new(0, Arc::clone(&users[user]), priority), 0);
            let (turn, _) = queue.enter(&account);
            while total.fetch_add(1, Relaxed) < 1200 {
                // The slice is made to look so long that this machine's own delays do not count.
                queue.0.lock().since -= Duration::from_secs(5);
                count += 1;
                turn.checkpoint();
            }
            count
        };
        let starter = SessionAccount::new(0, Arc::default(), Priority::Normal);
        std::thread::scope(|scope| {
            let (turn, _) = queue.enter(&starter);
            let threads = sessions.map(|session| scope.spawn(move || work(session)));
            while queue.queued() < N {
                std::thread::yield_now();
            }
            drop(turn);
            threads.map(|thread| (thread.join().unwrap() + 5) / 10 * 10)
        })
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
        let [holder, waiter] =
            [(); 2].map(|()| SessionAccount::new(0, Arc::clone(&user), Priority::Normal));
        let mut queue = FairQueue::new(0).0.into_inner();
        queue.waiting.push(Arc::clone(&waiter));
        assert!(!queue.may_reserve(&holder));
        waiter.times[0].set(2 * QUANTUM);
        assert!(queue.may_reserve(&holder));

        waiter.slice_lengths[0].set(QUANTUM);
        holder.times[0].set(2 * QUANTUM);
        assert!(queue.may_reserve(&holder));
        holder.times[0].set(4 * QUANTUM);
        assert!(!queue.may_reserve(&holder));
    }

    #[test]
    fn a_quick_session_slips_in_before_a_waking_one_only_within_its_share() {
        for (lead, is_waking, slips_in) in [(0, true, true), (2, true, false), (0, false, false)] {
            let user = Arc::default();
            let [first, second] =
                [(); 2].map(|()| SessionAccount::new(0, Arc::clone(&user), Priority::Normal));
            second.times[0].set(lead * QUANTUM);
            let mut queue = FairQueue::new(0).0.into_inner();
            queue.join(&first);
            queue.activity = if is_waking { Activity::Waking } else { Activity::Working };
            queue.join(&second);
            assert_eq!((queue.is_held_by(&second), queue.waiting.len()), (slips_in, 1));
        }
    }

    #[test]
    fn a_session_whose_time_has_leapt_ahead_still_gets_a_turn() {
        let (queue, user) = (FairQueue::new(0), Arc::default());
        let [busy, debtor] =
            [(); 2].map(|()| SessionAccount::new(0, Arc::clone(&user), Priority::Normal));
        debtor.times[0].set(Duration::from_secs(1 << 20));
        std::thread::scope(|scope| {
            let ((turn, _), start) = (queue.enter(&busy), Instant::now());
            let debtor = scope.spawn(|| drop(queue.enter(&debtor)));
            while !debtor.is_finished() {
                assert!(start.elapsed() < 60 * LONGEST_WAIT);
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

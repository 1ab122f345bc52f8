//! A limited amount of memory that connections share. A connection asks before it takes any, and waits if
//! there is no room.
//!
//! Waiters stand in three lanes. The *express* lane is for connections that have lately given memory back promptly.
//! The *light* lane is for others that hold little, and the *slow* lane for the rest and for the largest requests.
//! Each lane is in the order of weighted fair queueing, by bytes.
//!
//! These invariants hold:
//!
//! 1. No grant takes the pool past its limit, unless nothing else that could be freed is held.
//! 2. Apart from trials, connections that are not fast are granted at most four fifths of the limit, and a
//!    tenth more that only light ones can have. So slow peers cannot make a fast one wait for them.
//! 3. A connection that holds memory gets more only while it would hold no more than is free. So no one
//!    connection can fill the pool, and one that is over its share stands in no lane.
//! 4. The first waiter of a lane is granted as soon as it fits, and only a limited number of bytes can overtake
//!    it. So nobody starves while the holders make progress.
//! 5. While they make none, as when the embedder holds a tenant's requests, the waiters get trials out of what is free.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use super::pace::{Lap, Pace, Speed};
use super::trial::{self, Trials};

/// The slow lane cannot have this fraction of the limit. The light lane can have half of it.
const EXPRESS_FRACTION: usize = 5;

/// A connection that would hold at most this fraction of the limit is light. With the default budget that is
/// 320 KiB, which is a little more than a socket takes at once.
const LIGHT_FRACTION: usize = 1024;

/// A trial that passes holders who give nothing back must leave this fraction of the limit free.
const LAST_FRACTION: usize = 16;

/// How a connection comes to give its memory back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holding {
    /// It holds whole messages, which leave whether or not it gets more.
    Messages,
    /// It holds a part of a frame, which leaves only once it has room for the rest. So it has no share that it
    /// could be over, and the others must not wait for what it holds while it waits itself.
    Frames,
}

/// What a connection tells the pool about itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// The bytes that it holds now. They are counted even if they were never granted.
    pub held: usize,
    /// The bytes that it has finished with, in all. Room that it has reserved and not used is not among them.
    pub finished: usize,
}

/// The books of one pool. Connections are known by their ids.
pub struct Pool {
    limit: usize,
    holding: Holding,
    accounts: HashMap<u64, Account>,
    totals: Totals,
    /// Each lane's waiters, by their virtual finish times and their ids.
    lanes: [BTreeSet<(u128, u64)>; 3],
    /// The virtual time: the bytes that a connection would have got if it had always been waiting.
    clock: u128,
    trials: Trials,
    granted: Vec<u64>,
    served_at: Option<Instant>,
    /// When a slow connection that is not light last gave memory back.
    slow_return_at: Option<Instant>,
}

#[derive(Default)]
struct Account {
    held: usize,
    wish: Wish,
    pace: Pace,
    /// The virtual finish time of the latest wish that had to wait.
    finish: u128,
}

#[derive(Clone, Copy, Default)]
enum Wish {
    #[default]
    None,
    Waiting(Waiter),
    /// The bytes count as held already, and the next [`Pool::ask`] collects them.
    Granted(usize),
}

#[derive(Clone, Copy)]
struct Waiter {
    size: usize,
    lane: Lane,
    since: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Lane {
    Express,
    Light,
    Slow,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Totals {
    held: usize,
    /// The part of `held` that belongs to unfinished frames which wait for more.
    stuck: usize,
    /// The part of the rest that belongs to connections which are not known to be fast.
    slow: usize,
    /// The part of `slow` that belongs to light connections.
    light: usize,
    holders: usize,
}

impl Account {
    fn is_stuck(&self, holding: Holding) -> bool {
        holding == Holding::Frames && matches!(self.wish, Wish::Waiting(_))
    }

    /// Returns this account's part of the pool's totals.
    fn totals(&self, holding: Holding, limit: usize) -> Totals {
        let held = self.held + if let Wish::Granted(size) = self.wish { size } else { 0 };
        let stuck = if self.is_stuck(holding) { held } else { 0 };
        let slow = if self.pace.speed == Speed::Fast { 0 } else { held - stuck };
        let light = if held <= limit / LIGHT_FRACTION { slow } else { 0 };
        Totals { held, stuck, slow, light, holders: usize::from(held > 0) }
    }
}

impl Totals {
    fn replace(&mut self, old: Self, new: Self) {
        self.held = self.held - old.held + new.held;
        self.stuck = self.stuck - old.stuck + new.stuck;
        self.slow = self.slow - old.slow + new.slow;
        self.light = self.light - old.light + new.light;
        self.holders = self.holders - old.holders + new.holders;
        debug_assert!(self.stuck + self.slow <= self.held && self.light <= self.slow);
    }
}

impl Pool {
    /// Makes an empty pool of `limit` bytes.
    pub fn new(limit: usize, holding: Holding) -> Self {
        Self {
            limit,
            holding,
            accounts: HashMap::new(),
            totals: Totals::default(),
            lanes: Default::default(),
            clock: 0,
            trials: Trials::new(limit / EXPRESS_FRACTION / 2),
            granted: Vec::new(),
            served_at: None,
            slow_return_at: None,
        }
    }

    /// Returns the bytes that are held or granted.
    pub fn held(&self) -> usize {
        self.totals.held
    }

    /// Returns the free bytes while memory is plentiful, and otherwise 0. While it is plentiful, a connection may
    /// take a little without asking, and report it later.
    pub fn plenty(&self) -> usize {
        let is_plentiful = self.waiters() == 0 && self.totals.held <= self.limit / 2;
        if is_plentiful { self.free() } else { 0 }
    }

    /// Returns when a waiter was last granted.
    pub fn served_at(&self) -> Option<Instant> {
        self.served_at
    }

    /// Returns whether another connection waits while this one holds memory, or a place in a lane.
    pub fn holds_up_others(&self, id: u64) -> bool {
        self.accounts.get(&id).is_some_and(|account| match account.wish {
            Wish::Waiting(_) => self.waiters() > 1,
            _ => self.waiters() > 0 && account.totals(self.holding, self.limit).held > 0,
        })
    }

    /// Returns whether a connection holds at least as much as the average holder.
    pub fn holds_much(&self, id: u64) -> bool {
        let Totals { held, holders, .. } = self.totals;
        self.accounts.get(&id).is_some_and(|it| it.held.saturating_mul(holders) >= held)
    }

    /// Returns the waiters that have been granted since the last call. Each must [`ask`](Self::ask) again.
    pub fn take_granted(&mut self) -> impl Iterator<Item = u64> {
        self.granted.drain(..)
    }

    /// Asks for `size` more bytes. Returns whether the connection now holds them. If not, it must ask again for
    /// the same size when it is granted, when it has given some memory back, and at each periodic check.
    pub fn ask(&mut self, id: u64, size: usize, now: Instant) -> bool {
        let account = self.accounts.entry(id).or_default();
        let (held, speed) = (account.held, account.pace.speed);
        if let Wish::None = account.wish {
            let is_light = held + size <= self.limit / LIGHT_FRACTION;
            let is_over_share = self.holding == Holding::Messages && held + size > self.free();
            if held > 0 && is_over_share && !is_light {
                return false;
            }
            let lane = match speed {
                Speed::Fast if size <= self.express_bytes() => Lane::Express,
                Speed::Prompt if is_light => Lane::Express,
                _ if is_light => Lane::Light,
                _ => Lane::Slow,
            };
            self.enqueue(id, Waiter { size, lane, since: now });
            self.serve(now);
        }
        self.try_trial(id, now);
        let Wish::Granted(granted) = self.accounts[&id].wish else { return false };
        debug_assert_eq!(granted, size, "a wish is withdrawn before another is made");
        self.granted.retain(|other| *other != id);
        self.change(id, |it| (it.held, it.wish) = (it.held + granted, Wish::None));
        true
    }

    /// Gives up a connection's wish, and the memory if that has been granted.
    pub fn withdraw(&mut self, id: u64, now: Instant) {
        self.leave_lane(id);
        if let Wish::Granted(_) = self.change(id, |account| std::mem::take(&mut account.wish)) {
            self.trials.end(id, Lap::Prompt);
        }
        self.serve(now);
    }

    /// Records a connection's progress. Call this also at each periodic check while it holds memory, since that
    /// is how it is found to be slow.
    pub fn report(&mut self, id: u64, Progress { held, finished }: Progress, now: Instant) {
        let (holding, limit, proof) = (self.holding, self.limit, self.limit / LIGHT_FRACTION);
        let is_slow_return =
            |it: &Account| it.pace.speed == Speed::Slow && it.held > held.max(proof);
        if self.accounts.get(&id).is_some_and(is_slow_return) && !self.trials.is_of(id) {
            self.slow_return_at = Some(now);
        }
        let lap = self.change(id, |account| {
            account.held = held;
            let held = account.totals(holding, limit).held;
            let is_to_blame = !account.is_stuck(holding);
            is_to_blame.then(|| account.pace.update((held, finished), proof, now)).flatten()
        });
        self.serve(now);
        lap.into_iter().for_each(|lap| self.end_trial(id, lap, now));
    }

    /// Records that a connection has ended. What it still holds counts as slow, since nobody watches it any more.
    pub fn abandon(&mut self, id: u64, now: Instant) {
        self.change(id, |account| account.pace.speed = Speed::Slow);
        self.withdraw(id, now);
        let lap = if self.accounts[&id].held == 0 { Lap::Prompt } else { Lap::Late };
        self.end_trial(id, lap, now);
    }

    /// Forgets a connection, and frees all that it holds.
    pub fn remove(&mut self, id: u64, now: Instant) {
        self.change(id, |account| account.held = 0);
        self.abandon(id, now);
        self.accounts.remove(&id);
    }

    /// Checks the books against each account, which takes as long as there are connections.
    ///
    /// # Panics
    /// Panics if they disagree, or if a waiter has been passed over.
    pub fn audit(&self) {
        let mut sum = Totals::default();
        self.accounts
            .values()
            .for_each(|it| sum.replace(Totals::default(), it.totals(self.holding, self.limit)));
        assert_eq!(sum, self.totals);
        let waiting = self.accounts.values().filter(|it| matches!(it.wish, Wish::Waiting(_)));
        assert_eq!(waiting.count(), self.waiters());
        assert_eq!(self.next_to_grant(), None, "a waiter fits, and has not been granted");
    }

    fn free(&self) -> usize {
        self.limit.saturating_sub(self.totals.held)
    }

    fn express_bytes(&self) -> usize {
        self.limit / EXPRESS_FRACTION
    }

    fn light_bytes(&self) -> usize {
        self.express_bytes() / 2
    }

    fn waiters(&self) -> usize {
        self.lanes.iter().map(BTreeSet::len).sum()
    }

    fn waiter(&self, id: u64) -> Option<Waiter> {
        if let Wish::Waiting(waiter) = self.accounts.get(&id)?.wish { Some(waiter) } else { None }
    }

    /// Changes an account, and keeps the totals in step with it.
    fn change<T>(&mut self, id: u64, change: impl FnOnce(&mut Account) -> T) -> T {
        let account = self.accounts.entry(id).or_default();
        let old = account.totals(self.holding, self.limit);
        let result = change(account);
        self.totals.replace(old, account.totals(self.holding, self.limit));
        result
    }

    fn enqueue(&mut self, id: u64, waiter: Waiter) {
        // What a connection has taken while nobody waited is not held against it.
        let (clock, is_alone) = (self.clock, self.waiters() == 0);
        let finish = self.change(id, |account| {
            let start = if is_alone { clock } else { account.finish.max(clock) };
            (account.finish, account.wish) = (start + waiter.size as u128, Wish::Waiting(waiter));
            account.finish
        });
        self.lanes[waiter.lane as usize].insert((finish, id));
    }

    fn leave_lane(&mut self, id: u64) -> Option<Waiter> {
        let waiter = self.waiter(id)?;
        self.lanes[waiter.lane as usize].remove(&(self.accounts[&id].finish, id));
        Some(waiter)
    }

    fn fits(&self, size: usize) -> bool {
        size <= self.free() || self.totals.held == self.totals.stuck
    }

    /// Returns the first waiter of the lane whose turn it is, if that fits. A lane has no turn while its
    /// part is full, so the express lane waits behind the others only for memory that fast connections hold.
    fn next_to_grant(&self) -> Option<u64> {
        let first = |lane: Lane| {
            let (finish, id) = *self.lanes[lane as usize].first()?;
            Some((finish, id, self.waiter(id)?.size))
        };
        let slow = self.totals.slow - self.totals.light.min(self.light_bytes());
        let slow_limit = self.limit - self.express_bytes();
        let is_slow_open = |size| slow == 0 || slow + size <= slow_limit;
        let is_light_open = |size| self.totals.light + size <= self.light_bytes();
        let firsts = [
            first(Lane::Express),
            first(Lane::Light).filter(|(.., size)| is_light_open(*size) || is_slow_open(*size)),
            first(Lane::Slow).filter(|(.., size)| is_slow_open(*size)),
        ];
        let (_, id, size) = firsts.into_iter().flatten().min()?;
        self.fits(size).then_some(id)
    }

    fn serve(&mut self, now: Instant) {
        while let Some(Waiter { size, lane, .. }) =
            self.next_to_grant().and_then(|id| self.grant(id, now))
        {
            self.trials.record_slow_grant(if lane == Lane::Express { 0 } else { size });
        }
    }

    fn grant(&mut self, id: u64, now: Instant) -> Option<Waiter> {
        let waiter = self.leave_lane(id)?;
        debug_assert!(self.fits(waiter.size));
        self.clock += waiter.size.div_ceil(1 + self.waiters()) as u128;
        let holding = self.holding;
        self.change(id, |account| {
            account.wish = Wish::Granted(waiter.size);
            // A frame's wait was not its peer's fault.
            if holding == Holding::Frames || account.held == 0 {
                account.pace.restart(account.held + waiter.size, now);
            }
        });
        self.granted.push(id);
        self.served_at = Some(now);
        Some(waiter)
    }

    /// Returns what a trial of this waiter would take of the trials' credit, if it may have one.
    fn cost_of_trial(&self, id: u64, now: Instant) -> Option<usize> {
        let Waiter { size, since, .. } = self.waiter(id).filter(|it| it.lane != Lane::Express)?;
        let Account { held, pace, .. } = &self.accounts[&id];
        let is_recent = |at: Instant| now.saturating_duration_since(at) < trial::WINDOW;
        let (may_try, cost) = if is_recent(since) {
            (matches!(pace.speed, Speed::Unknown | Speed::Prompt) && size <= self.free(), size)
        } else {
            let has_room = size + self.limit / LAST_FRACTION <= self.free();
            let is_blocked = !self.slow_return_at.is_some_and(is_recent);
            (is_blocked && has_room && *held <= self.limit / LIGHT_FRACTION, 0)
        };
        (may_try && self.trials.allows(cost)).then_some(cost)
    }

    fn try_trial(&mut self, id: u64, now: Instant) {
        if let Some(cost) = self.cost_of_trial(id, now) {
            self.grant(id, now);
            self.trials.begin(id, cost);
            self.serve(now);
        }
    }

    /// The next trial goes to the latest arrival, which is the least likely to be a part of the crowd.
    fn end_trial(&mut self, id: u64, lap: Lap, now: Instant) {
        if !self.trials.end(id, lap) {
            return;
        }
        if lap == Lap::Prompt && self.accounts[&id].pace.speed != Speed::Fast {
            self.change(id, |account| account.pace.speed = Speed::Prompt);
        }
        let waiting = self.lanes.iter().flatten().map(|(_, id)| *id);
        let latest = waiting
            .filter(|id| self.cost_of_trial(*id, now).is_some())
            .max_by_key(|id| self.waiter(*id).map(|waiter| waiter.since));
        latest.into_iter().for_each(|id| self.try_trial(id, now));
    }
}

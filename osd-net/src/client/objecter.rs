//! Decides where and when each request is sent. It does no I/O, and reads no clock.
//!
//! These hold at all times:
//!
//! - A request keeps its transaction id, so an OSD that has run it knows it again.
//! - A map, a reset or a backoff that makes one request due again does so for all requests of its object. Due
//!   requests leave in the order of their ids, and with one priority. So a write never passes an earlier one.
//! - Only the reply to a request's latest attempt completes it.
//! - A request is encoded when its connection has room, so one that is cancelled before that leaves nothing behind.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use foldhash::fast::FixedState;

use super::osd_session::{OsdSession, covers};
use super::target::{Route, Target, Targets, Wait};
use crate::rados::{Backoff, BackoffAction, Errno, OsdMap, OsdOp, OsdOpReply};
use crate::{Message, Priority};

/// An OSD knows which requests a backoff has dropped by their order around its acknowledgement, so no message may
/// pass another.
const PRIORITY: Priority = Priority::DEFAULT;

/// Something that the owner of an [`Objecter`] must do. `C` stands for a request's caller.
#[expect(clippy::large_enum_variant, reason = "a box would cost every reply an allocation")]
pub(super) enum Action<C> {
    /// Connect to this OSD unless that is done, and send it what [`Objecter::poll_transmit`] gives.
    Transmit(u32),
    /// End the connection to this OSD.
    Disconnect(u32),
    Complete(C, OsdOpReply),
    /// Ask the monitors for their newest epoch, and give it to [`Objecter::handle_newest_epoch`].
    AskForNewestEpoch,
}

pub(super) struct Objecter<C> {
    targets: Targets,
    requests: HashMap<u64, Pending<C>, FixedState>,
    sessions: BTreeMap<u32, OsdSession>,
    deadlines: BTreeSet<(Instant, u64)>,
    last_tid: u64,
    /// While the monitors are being asked for their epoch, this is the last request that their answer speaks for.
    asked_through: Option<u64>,
    actions: VecDeque<Action<C>>,
}

struct Pending<C> {
    op: OsdOp,
    caller: C,
    deadline: Option<Instant>,
    /// The request's target and hash, or what keeps it from having them.
    place: Result<(Arc<Target>, u32), Wait>,
    /// Whether the request must be sent, for the first time or again.
    is_due: bool,
    /// The OSD that the latest attempt went to, and that attempt's number.
    latest_attempt: Option<(u32, u16)>,
    /// A pool that the map of this epoch lacks did not exist when the request was submitted.
    pool_known_by: Option<u32>,
}

impl<C> Pending<C> {
    fn osd(&self) -> Option<u32> {
        self.place.as_ref().ok().map(|(target, _)| target.osd)
    }
}

impl<C> Objecter<C> {
    pub(super) fn new() -> Self {
        Self {
            targets: Targets::default(),
            requests: HashMap::default(),
            sessions: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            last_tid: 0,
            asked_through: None,
            actions: VecDeque::new(),
        }
    }

    pub(super) fn map(&self) -> &Arc<OsdMap> {
        &self.targets.map
    }

    pub(super) fn poll_action(&mut self) -> Option<Action<C>> {
        self.actions.pop_front()
    }

    /// Takes a new request, which has its transaction id.
    pub(super) fn submit(&mut self, op: OsdOp, deadline: Option<Instant>, caller: C) {
        let (tid, place) = (op.tid(), Err(Wait::Map(op.pool())));
        debug_assert!(tid > self.last_tid, "the ids give the order of submission");
        self.last_tid = tid;
        self.deadlines.extend(deadline.map(|at| (at, tid)));
        let (is_due, latest_attempt, pool_known_by) = (true, None, None);
        self.requests.insert(
            tid,
            Pending { op, caller, deadline, place, is_due, latest_attempt, pool_known_by },
        );
        self.place(tid);
    }

    /// Forgets a request. Returns its caller, and whether it has been sent.
    pub(super) fn cancel(&mut self, tid: u64) -> Option<(C, bool)> {
        self.remove(tid).map(|pending| (pending.caller, pending.latest_attempt.is_some()))
    }

    /// Ends a request with an error of the client's own.
    pub(super) fn fail(&mut self, tid: u64, errno: Errno) {
        if let Some(Pending { op, caller, .. }) = self.remove(tid) {
            self.actions.push_back(Action::Complete(caller, OsdOpReply::failing(&op, errno)));
        }
    }

    fn remove(&mut self, tid: u64) -> Option<Pending<C>> {
        let pending = self.requests.remove(&tid)?;
        if let Some(deadline) = pending.deadline {
            self.deadlines.remove(&(deadline, tid));
        }
        if pending.is_due
            && let Some(session) = pending.osd().and_then(|osd| self.sessions.get_mut(&osd))
        {
            session.unsent.remove(&tid);
        }
        Some(pending)
    }

    pub(super) fn waits_for(&self, tid: u64) -> Option<Wait> {
        let Pending { op, place, .. } = self.requests.get(&tid)?;
        let wait_at = |(target, hash): (Arc<Target>, u32)| match self.sessions.get(&target.osd) {
            Some(session) if session.holds_back(op, &target, hash) => {
                Wait::Backoff(target.osd, target.pg)
            }
            _ => Wait::Reply(target.osd),
        };
        Some(place.clone().map_or_else(|wait| wait, wait_at))
    }

    /// Returns the next message for an OSD. Call this only while its connection has room.
    pub(super) fn poll_transmit(&mut self, osd: u32) -> Option<Message> {
        let session = self.sessions.get_mut(&osd)?;
        if let Some(ack) = session.acks.pop_front() {
            return Some(ack.encode().with_priority(PRIORITY));
        }
        loop {
            let pending = self.requests.get_mut(&session.unsent.pop_first()?)?;
            debug_assert!(pending.is_due && pending.osd() == Some(osd));
            let (target, hash) = pending.place.as_ref().ok()?;
            if !session.holds_back(&pending.op, target, *hash) {
                let attempt =
                    pending.latest_attempt.map_or(0, |(_, last)| last.wrapping_add(1).max(1));
                (pending.is_due, pending.latest_attempt) = (false, Some((osd, attempt)));
                let op = pending.op.clone().placed(target.pg.seed, *hash, self.targets.map.epoch());
                return Some(
                    op.at_shard(target.pg, target.shard)
                        .with_attempt(attempt)
                        .with_priority(PRIORITY)
                        .encode(),
                );
            }
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(at, _)| *at)
    }

    pub(super) fn handle_time(&mut self, now: Instant) {
        while let Some(&(_, tid)) = self.deadlines.first().filter(|(at, _)| *at <= now) {
            self.fail(tid, Errno::TIMED_OUT);
        }
    }

    /// Takes in the newest map. If epochs were skipped, any request may have been dropped in one of them.
    pub(super) fn handle_map(&mut self, map: Arc<OsdMap>) {
        if map.epoch() <= self.map().epoch() {
            return;
        }
        let old = std::mem::replace(&mut self.targets, Targets::new(map.clone())).map;
        let process = |map: &OsdMap, osd| Some((map.client_addr(osd)?, map.osd(osd)?.up_from));
        let has_gone = |osd| process(&old, osd) != process(&map, osd);
        for osd in Vec::from_iter(self.sessions.keys().copied().filter(|osd| has_gone(*osd))) {
            self.sessions.remove(&osd);
            self.actions.push_back(Action::Disconnect(osd));
        }
        let has_skipped = map.epoch() - old.epoch() > 1;
        self.place_all(|pending| has_skipped || pending.osd().is_some_and(has_gone));
    }

    pub(super) fn handle_newest_epoch(&mut self, epoch: u32) {
        let asked_through = self.asked_through.take();
        for (_, pending) in self.requests.iter_mut().filter(|(tid, _)| Some(**tid) <= asked_through)
        {
            pending.pool_known_by.get_or_insert(epoch);
        }
        self.place_all(|_| false);
    }

    /// Begins a session with an OSD before any request needs it.
    pub(super) fn open_session(&mut self, osd: u32) {
        if self.map().client_addr(osd).is_some() {
            self.sessions.entry(osd).or_default();
            self.actions.push_back(Action::Transmit(osd));
        }
    }

    /// Takes in that the connection to an OSD has ended, and with it that OSD's backoffs.
    pub(super) fn handle_reset(&mut self, osd: u32) {
        self.sessions.remove(&osd);
        self.send_again(|pending| pending.osd() == Some(osd));
    }

    pub(super) fn handle_reply(&mut self, osd: u32, reply: OsdOpReply) {
        let tid = reply.tid();
        let is_latest =
            |(to, attempt)| to == osd && reply.attempt().is_none_or(|it| it == u32::from(attempt));
        let Some(pending) =
            self.requests.get_mut(&tid).filter(|it| it.latest_attempt.is_some_and(is_latest))
        else {
            return;
        };
        // A replica that cannot serve a read answers this. As in Ceph, only that request is sent again.
        if reply.result() == Err(Errno::TRY_AGAIN) {
            pending.is_due = true;
            self.place(tid);
        } else if let Some(Pending { caller, .. }) = self.remove(tid) {
            self.actions.push_back(Action::Complete(caller, reply));
        }
    }

    /// Returns `false` if the OSD has sent more backoffs than it may.
    pub(super) fn handle_backoff(&mut self, osd: u32, backoff: Backoff) -> bool {
        let Some(session) = self.sessions.get_mut(&osd) else { return true };
        match backoff.action {
            BackoffAction::Block => {
                self.actions.push_back(Action::Transmit(osd));
                return session.block(backoff);
            }
            BackoffAction::Unblock if session.unblock(&backoff) => {
                self.send_again(|Pending { op, place, .. }| {
                    place.as_ref().is_ok_and(|(target, hash)| {
                        target.osd == osd && covers(&backoff, op, target, *hash)
                    })
                })
            }
            BackoffAction::Unblock | BackoffAction::AckBlock => {}
        }
        true
    }

    /// Makes the requests for which `is_lost` holds due, and queues them.
    fn send_again(&mut self, is_lost: impl Fn(&Pending<C>) -> bool) {
        let lost = self.requests.iter_mut().filter(|(_, pending)| is_lost(pending));
        let mut tids = Vec::new();
        for (tid, pending) in lost {
            pending.is_due = true;
            tids.push(*tid);
        }
        tids.into_iter().for_each(|tid| self.place(tid));
    }

    /// Places every request anew. Those for which `is_lost` holds become due even where they were.
    fn place_all(&mut self, is_lost: impl Fn(&Pending<C>) -> bool) {
        self.sessions.values_mut().for_each(|session| session.unsent.clear());
        self.requests.values_mut().for_each(|pending| pending.is_due |= is_lost(pending));
        Vec::from_iter(self.requests.keys().copied()).into_iter().for_each(|tid| self.place(tid));
    }

    /// Finds a request's target, and queues the request there if it is due.
    fn place(&mut self, tid: u64) {
        let Some(pending) = self.requests.get_mut(&tid) else { return };
        match self.targets.route(&pending.op) {
            Route::Fail(errno) => self.fail(tid, errno),
            Route::Wait(Wait::Map(_))
                if pending.pool_known_by.is_some_and(|it| it <= self.targets.map.epoch()) =>
            {
                self.fail(tid, Errno::NO_ENTRY)
            }
            Route::Wait(wait) => {
                if matches!(wait, Wait::Map(_))
                    && pending.pool_known_by.is_none()
                    && self.asked_through.is_none()
                {
                    self.asked_through = Some(self.last_tid);
                    self.actions.push_back(Action::AskForNewestEpoch);
                }
                // An OSD drops a write to a full pool without a word, so the request is sent again afterwards.
                (pending.place, pending.is_due) = (Err(wait), true);
            }
            Route::To(target, hash) => {
                pending.is_due |= pending.place.as_ref().is_ok_and(|(old, _)| *old != target);
                if pending.is_due {
                    let unsent = &mut self.sessions.entry(target.osd).or_default().unsent;
                    if unsent.is_empty() {
                        self.actions.push_back(Action::Transmit(target.osd));
                    }
                    unsent.insert(tid);
                }
                pending.place = Ok((target, hash));
            }
        }
    }
}

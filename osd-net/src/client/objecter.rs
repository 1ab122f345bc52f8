//! Decides where and when each request is sent. It does no I/O.
//!
//! These hold at all times:
//!
//! - A request keeps its transaction id, so an OSD that has run it knows it again.
//! - Requests that are sent together go in the order of their ids, which is that of their submission.
//! - Only the reply to a request's latest attempt completes it.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use crate::rados::{
    Backoff, BackoffAction, Errno, ObjectId, OsdMap, OsdOp, OsdOpReply, PgId, Pool,
};
use crate::{EntityAddr, Message};

/// Something that the owner of an [`Objecter`] must do.
pub(super) enum Action {
    /// Send this to the OSD at this address, after all that was sent there before.
    Send(EntityAddr, Message),
    /// Give the reply to the caller whose request has its transaction id.
    Complete(OsdOpReply),
}

#[derive(Default)]
pub(super) struct Objecter {
    map: Arc<OsdMap>,
    last_tid: u64,
    requests: BTreeMap<u64, Pending>,
    /// The objects whose requests an OSD has asked us to hold, by its address and the backoff's id.
    backoffs: Vec<((EntityAddr, u64), Range<ObjectId>)>,
    actions: VecDeque<Action>,
}

struct Pending {
    op: OsdOp,
    attempts: u16,
    /// Where the latest attempt went. This is `None` while the request waits to be sent.
    sent_to: Option<Target>,
}

/// Where a request belongs. If any of this changes, an OSD may have dropped the request.
#[derive(PartialEq)]
struct Target {
    addr: EntityAddr,
    /// The epoch of the primary's boot.
    up_from: u32,
    pg: PgId,
    /// The objects of the PG, which change when it splits or merges.
    objects: Range<ObjectId>,
    acting: Vec<Option<u32>>,
    /// The pool's `size` and `min_size`, and its `last_force_op_resend`.
    pool: (u8, u8, u32),
}

impl Objecter {
    fn epoch(&self) -> u32 {
        self.map.epoch()
    }

    pub(super) fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Takes a new request, and returns its transaction id.
    pub(super) fn submit(&mut self, op: OsdOp) -> u64 {
        self.last_tid += 1;
        let pending = Pending { op: op.with_tid(self.last_tid), attempts: 0, sent_to: None };
        self.place(self.last_tid, pending);
        self.last_tid
    }

    /// Forgets a request. An OSD that has it may still run it.
    pub(super) fn cancel(&mut self, tid: u64) {
        self.requests.remove(&tid);
    }

    /// Fails a request that the messenger cannot send.
    pub(super) fn handle_too_large(&mut self, tid: u64) {
        if let Some(Pending { op, .. }) = self.requests.remove(&tid) {
            let refusal = OsdOpReply::failing(&op, Errno::MESSAGE_TOO_LONG);
            self.actions.push_back(Action::Complete(refusal));
        }
    }

    /// Takes in the newest map. If epochs were skipped, any request may have been dropped in one of them.
    pub(super) fn handle_map(&mut self, map: Arc<OsdMap>) {
        if map.epoch() > self.epoch() {
            let has_skipped = map.epoch() - self.epoch() > 1;
            self.map = map;
            self.place_all(|_| has_skipped);
        }
    }

    /// Takes in that the connection to an OSD has ended, and with it that OSD's backoffs.
    pub(super) fn handle_reset(&mut self, addr: EntityAddr) {
        self.backoffs.retain(|((osd, _), _)| *osd != addr);
        self.place_all(|pending| pending.was_sent_to(addr));
    }

    pub(super) fn handle_reply(&mut self, from: EntityAddr, reply: OsdOpReply) {
        let is_awaited = |pending: &&Pending| {
            let latest = pending.op.attempt();
            pending.was_sent_to(from) && reply.attempt().is_none_or(|attempt| attempt == latest)
        };
        if self.requests.get(&reply.tid()).filter(is_awaited).is_some()
            && let Some(pending) = self.requests.remove(&reply.tid())
        {
            match reply.result() {
                Err(Errno::TRY_AGAIN) => {
                    self.place(reply.tid(), Pending { sent_to: None, ..pending })
                }
                _ => self.actions.push_back(Action::Complete(reply)),
            }
        }
    }

    pub(super) fn handle_backoff(&mut self, from: EntityAddr, mut backoff: Backoff) {
        self.backoffs.retain(|(key, _)| *key != (from, backoff.id));
        match backoff.action {
            BackoffAction::Block => {
                self.backoffs.push(((from, backoff.id), backoff.objects.clone()));
                backoff.action = BackoffAction::AckBlock;
                self.actions.push_back(Action::Send(from, backoff.encode()));
            }
            BackoffAction::Unblock => self.place_all(|pending| {
                pending.was_sent_to(from) && backoff.objects.contains(&pending.op.object_id())
            }),
            BackoffAction::AckBlock => {}
        }
    }

    /// Sends each request that is not where it belongs, and each for which `is_lost` holds.
    fn place_all(&mut self, is_lost: impl Fn(&Pending) -> bool) {
        for (tid, mut pending) in std::mem::take(&mut self.requests) {
            if is_lost(&pending) {
                pending.sent_to = None;
            }
            self.place(tid, pending);
        }
    }

    /// Sends a request unless it must wait or has been sent to its target, and keeps it for its reply.
    fn place(&mut self, tid: u64, mut pending: Pending) {
        let (map, op) = (&self.map, &pending.op);
        let Some(pool) = map.pool(op.pool()) else {
            // No pool id is given twice, so only a higher one can be that of a pool which is new to us.
            if op.pool() <= map.pool_max {
                let missing = OsdOpReply::failing(op, Errno::NO_ENTRY);
                return self.actions.push_back(Action::Complete(missing));
            }
            self.requests.insert(tid, pending);
            return;
        };
        let key = if op.locator_key().is_empty() { op.object() } else { op.locator_key() };
        // A listing names no object, and its caller has chosen its PG.
        let hash = if op.is_listing() { op.hash() } else { pool.hash_of(op.namespace(), key) };
        let target = target_of(map, pool, hash).filter(|_| !must_wait(map, pool, op));
        if pending.sent_to != target {
            pending.sent_to = None;
            if let Some(target) = target {
                let op = pending.op.placed(target.pg.seed, hash, map.epoch());
                pending.op = op.with_attempt(pending.attempts);
                if !self.is_backed_off(target.addr, &pending.op) {
                    pending.attempts = pending.attempts.wrapping_add(1).max(1);
                    self.actions.push_back(Action::Send(target.addr, pending.op.clone().encode()));
                    pending.sent_to = Some(target);
                }
            }
        }
        self.requests.insert(tid, pending);
    }

    fn is_backed_off(&self, addr: EntityAddr, op: &OsdOp) -> bool {
        let mut of_osd = self.backoffs.iter().filter(|((osd, _), _)| *osd == addr);
        of_osd.any(|(_, objects)| objects.contains(&op.object_id()))
    }
}

impl Pending {
    fn was_sent_to(&self, addr: EntityAddr) -> bool {
        self.sent_to.as_ref().is_some_and(|target| target.addr == addr)
    }
}

/// Returns `None` while the object's PG has no primary.
fn target_of(map: &OsdMap, pool: &Pool, hash: u32) -> Option<Target> {
    let pg = pool.pg_of(hash);
    let mapping = map.pg_mapping(pg).ok()?;
    let primary = map.osd(mapping.acting_primary?).filter(|osd| osd.up)?;
    Some(Target {
        addr: primary.addrs?.public,
        up_from: primary.up_from,
        pg,
        objects: pool.objects_of(pg.seed),
        acting: mapping.acting,
        pool: (pool.size, pool.min_size, pool.resend_epoch),
    })
}

/// Returns whether a pause or a full pool holds the request back.
fn must_wait(map: &OsdMap, pool: &Pool, op: &OsdOp) -> bool {
    let is_write = op.is_write();
    map.pauses(is_write) || (is_write && pool.fullness().is_some() && op.waits_when_full())
}

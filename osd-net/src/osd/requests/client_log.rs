//! The results of one client's latest writes.
//!
//! A client sends a write again if it has not had the reply. Replies arrive in order, so those that a
//! fault loses are the latest ones, and no more of them than the client leaves unacknowledged. The log
//! therefore keeps twice that many, and the second half covers the new writes that can pass a resent one.
//!
//! A client also ignores a reply while its map has the PG elsewhere, and may go on writing to other PGs
//! for long. So the latest results are set aside whenever a PG ceases to be served here.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::Connection;
use crate::rados::{Admission, KeptReply, OsdOp};

/// A connected client keeps at least as many results as librados has requests in flight by default.
const MIN_RESULTS: usize = 1024;

/// Whatever a client claims to have in flight, it keeps at most twice the default of
/// `osd_client_message_cap`.
const MAX_RESULTS: usize = 1 << 17;

/// The memory that each client has for itself. It holds the minimum, and as many results set aside.
pub(super) const RESERVED_BYTES: usize = 2 * MIN_RESULTS * size_of::<Done>();

/// What tells one write of a client from another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WriteId {
    pub(super) tid: u64,
    /// A fingerprint of the object, and of the rest of the request's id.
    pub(super) object: u32,
    /// Outside a cluster, two processes may have one name. This fingerprint tells their writes apart.
    pub(super) origin: u32,
}

struct Done {
    id: WriteId,
    /// The highest tid that was done by then. A search can stop where this is below its own.
    highest_tid: u64,
    reply: KeptReply,
}

/// The latest attempt that has arrived while the first was running. Its client awaits only that one.
pub(super) type LaterAttempt = Option<Box<(Connection, OsdOp)>>;

/// A write that has been admitted, and has no result yet.
pub(super) struct Running {
    /// The mark of the attempt that the service has. A standalone OSD makes none.
    pub(super) admission: Option<Arc<Admission>>,
    pub(super) later: LaterAttempt,
}

/// What the log knows of a write.
pub(super) enum Found<'a> {
    Running(&'a mut Running),
    Done(&'a KeptReply),
}

#[derive(Default)]
pub(super) struct ClientLog {
    running: BTreeMap<WriteId, Running>,
    recent: Results,
    set_aside: Results,
    highest_tid: u64,
    /// The most results that the client may have lacked at one time.
    depth: usize,
    /// The [`OwnPgs::interruptions`](crate::osd::pgs::OwnPgs::interruptions) that have been dealt with.
    interruptions: u32,
    /// The connection's count of messages as it was last seen, and the writes that have finished since it changed.
    /// Their replies are not in that count yet.
    unsent: (u64, usize),
    /// The memory that the log has been granted beyond [`RESERVED_BYTES`].
    pub(super) granted_bytes: usize,
}

/// Results in the order in which they were sent.
#[derive(Default)]
struct Results {
    done: VecDeque<Done>,
    bytes: usize,
}

impl Results {
    fn push(&mut self, id: WriteId, reply: KeptReply) {
        // Doubling the capacity would double the memory of a log that has just passed its size.
        if self.done.len() == self.done.capacity() {
            self.done.reserve_exact(1 + self.done.len() / 8);
        }
        let highest_tid = self.done.back().map_or(0, |last| last.highest_tid).max(id.tid);
        self.bytes += size_of::<Done>() + reply.heap_bytes();
        self.done.push_back(Done { id, highest_tid, reply });
    }

    fn pop_oldest(&mut self) -> Option<Done> {
        let oldest = self.done.pop_front()?;
        self.bytes -= size_of::<Done>() + oldest.reply.heap_bytes();
        Some(oldest)
    }

    fn keep_latest(&mut self, count: usize) {
        while self.done.len() > count {
            self.pop_oldest();
        }
    }

    fn find(&self, tid: u64, matches: impl Fn(&WriteId) -> bool) -> Option<&KeptReply> {
        let mut candidates = self.done.iter().rev().take_while(|done| done.highest_tid >= tid);
        candidates.find(|done| matches(&done.id)).map(|done| &done.reply)
    }
}

impl ClientLog {
    /// Returns an earlier attempt of the write. If there is none, the write now counts as running.
    #[inline]
    pub(super) fn begin(
        &mut self,
        id: WriteId,
        is_resent: bool,
        admission: &Option<Arc<Admission>>,
    ) -> Option<Found<'_>> {
        let matches = |other: &WriteId| {
            (other.tid, other.object) == (id.tid, id.object)
                && (is_resent || other.origin == id.origin)
        };
        if id.tid <= self.highest_tid {
            let same_write = WriteId { origin: 0, ..id }..=WriteId { origin: u32::MAX, ..id };
            if let Some(running) = self.running.range(same_write).map(|(id, _)| *id).find(matches) {
                return self.running.get_mut(&running).map(Found::Running);
            }
            if let Some(reply) =
                self.recent.find(id.tid, matches).or_else(|| self.set_aside.find(id.tid, matches))
            {
                return Some(Found::Done(reply));
            }
        }
        self.highest_tid = self.highest_tid.max(id.tid);
        let earlier =
            self.running.insert(id, Running { admission: admission.clone(), later: None });
        debug_assert!(earlier.is_none(), "a write never runs twice at once");
        None
    }

    /// Ends a write's run, and returns the attempt that has waited for it.
    #[inline]
    pub(super) fn end(&mut self, id: WriteId) -> LaterAttempt {
        debug_assert!(self.running.contains_key(&id), "a write ends once");
        self.running.remove(&id)?.later
    }

    /// Takes in how many messages the client's connection has been given, and the most that it has left
    /// unacknowledged. Both lag by a turn, and stand still once the connection has ended.
    #[inline]
    pub(super) fn measure_depth(&mut self, messages: u64, max_in_flight: u64) {
        let (seen, unsent) = self.unsent;
        self.unsent = (messages, if messages == seen { unsent + 1 } else { 1 });
        let depth = (max_in_flight as usize).saturating_add(self.unsent.1 + self.running.len());
        self.depth = self.depth.max(depth).min(MAX_RESULTS / 2);
    }

    /// Takes in the count of interruptions at which a write was admitted. If it has risen, a PG has ceased to be
    /// served, and the latest results are set aside. Returns `false` if the write is from before the last rise.
    #[inline]
    pub(super) fn note_interruptions(&mut self, interruptions: u32) -> bool {
        if interruptions > self.interruptions {
            self.interruptions = interruptions;
            let first = self.recent.done.len().saturating_sub(2 * self.depth);
            for done in self.recent.done.range(first..) {
                // A result that is still there from the last time must not push another out.
                if self.set_aside.find(done.id.tid, |id| *id == done.id).is_none() {
                    self.set_aside.push(done.id, done.reply.clone());
                }
            }
        }
        interruptions == self.interruptions
    }

    /// Adds a result, and forgets those that the client cannot lack any more.
    #[inline]
    pub(super) fn record(&mut self, id: WriteId, reply: KeptReply, is_current: bool) {
        self.recent.keep_latest(MIN_RESULTS.max(2 * self.depth) - 1);
        // Each interruption lasts an epoch or two, so hardly ever do four overlap.
        self.set_aside.keep_latest(MIN_RESULTS.max(8 * self.depth) - 1);
        if is_current { &mut self.recent } else { &mut self.set_aside }.push(id, reply);
    }

    pub(super) fn bytes(&self) -> usize {
        self.recent.bytes + self.set_aside.bytes
    }

    /// Forgets the oldest results until the rest fit into the memory that the log has.
    pub(super) fn fit(&mut self) {
        while self.bytes() > RESERVED_BYTES + self.granted_bytes {
            let is_recent_larger = self.recent.bytes > self.set_aside.bytes;
            if is_recent_larger { &mut self.recent } else { &mut self.set_aside }.pop_oldest();
        }
    }

    /// Keeps only what a client that has lost its last connection can lack.
    pub(super) fn shrink(&mut self) {
        self.recent.keep_latest(2 * self.depth);
        self.recent.done.shrink_to_fit();
        self.set_aside.done.shrink_to_fit();
        if self.running.is_empty() {
            self.running = BTreeMap::new();
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::rados::{Operation, OsdOpReply};

    pub(in crate::osd::requests) fn id(tid: u64) -> WriteId {
        WriteId { tid, object: 1, origin: 1 }
    }

    /// Runs a write unless the log knows it, and returns whether it has run.
    pub(in crate::osd::requests) fn write(
        log: &mut ClientLog,
        id: WriteId,
        in_flight: u64,
    ) -> bool {
        let is_new = log.begin(id, false, &None).is_none();
        if is_new {
            log.end(id);
            log.measure_depth(id.tid, in_flight);
            let request = OsdOp::with_operations(1, "object", [Operation::Delete]);
            let reply = OsdOpReply::performing(&request, |_| Ok(Default::default()));
            log.record(id, reply.to_kept(), true);
        }
        is_new
    }

    #[test]
    fn every_write_that_can_be_in_flight_is_known_in_whatever_order_it_came() {
        let mut rng = fastrand::Rng::with_seed(1);
        for depth in [1, 700, 3000] {
            let mut log = ClientLog::default();
            let mut tids: Vec<_> = (1..=4 * depth + 2000).collect();
            tids.chunks_mut(50).for_each(|chunk| rng.shuffle(chunk));
            assert!(tids.iter().all(|tid| write(&mut log, id(*tid), depth)));
            assert!(log.recent.done.len() <= MIN_RESULTS.max(2 * depth as usize + 2));
            log.shrink();
            assert!(tids.iter().rev().take(2 * depth as usize).all(|tid| !write(
                &mut log,
                id(*tid),
                0
            )));
        }
    }

    #[test]
    fn a_result_outlasts_the_writes_to_other_pgs_while_its_own_is_away() {
        let mut log = ClientLog::default();
        assert!((1..=10).all(|tid| write(&mut log, id(tid), 4)));
        log.note_interruptions(1);
        assert!((11..50_000).all(|tid| write(&mut log, id(tid), 4)));
        assert!((7..=10).all(|tid| !write(&mut log, id(tid), 4)));
    }

    #[test]
    fn another_process_of_the_same_name_is_told_apart_unless_it_says_that_it_resends() {
        let mut log = ClientLog::default();
        assert!(write(&mut log, id(1), 1));
        assert!(log.begin(WriteId { origin: 2, ..id(1) }, true, &None).is_some());
        assert!(write(&mut log, WriteId { origin: 2, ..id(1) }, 1));
        assert!(log.begin(WriteId { object: 2, ..id(1) }, true, &None).is_none());
    }
}

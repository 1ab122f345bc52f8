//! Holds the records of an OSD's requests in flight.
//!
//! Each worker has a shard of its own, so a request costs a few locks that nobody else wants, and one read of the clock.

use std::borrow::Cow;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use osd_net_msgr::runtime::current_arrival;
use osd_net_msgr::{Arrival, Receipt, ReceiptHolder, clock};
use parking_lot::Mutex;
use slab::Slab;

use super::counters::Counters;
use super::history::{History, Limits};
use super::record::{Record, Stage};
use crate::process::config::LiveConfig;
use crate::process::perf::{Bucket, Section, SectionSource};
use crate::rados::OsdOp;
use crate::{EntityAddr, EntityName, Message};

/// With more workers than this, some share a shard.
const SHARDS: usize = 64;

/// A shard looks at the options, and drops what has expired, this often while it has requests.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// A shard that has become empty keeps room for this many records.
const KEPT_CAPACITY: usize = 256;

/// A shard with more records than this ends each with its reply. The throttle bounds the other records, but
/// a client can leave any number of small replies unread.
const MAX_FOLLOWED_REPLIES: usize = 4096;

pub(in crate::osd) struct OpTracker {
    osd: u32,
    pub(in crate::osd) config: Arc<LiveConfig>,
    shards: [OnceLock<Arc<Shard>>; SHARDS],
}

struct Shard(Mutex<ShardState>);

struct ShardState {
    records: Slab<Record>,
    history: History,
    counters: Counters,
    is_enabled: bool,
    next_upkeep: Instant,
}

/// A request's entry in the tracker. Dropping it without a [reply](Self::reply) ends the record.
pub(in crate::osd) struct TrackedOp {
    /// This is `None` once there is a reply.
    shard: Option<Arc<Shard>>,
    /// The record's key, unless `osd_enable_op_tracker` is off.
    key: Option<usize>,
    pub(in crate::osd) first_byte: Instant,
    started: Instant,
}

fn shard_index() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static INDEX: usize = THREADS.fetch_add(1, Ordering::Relaxed) % SHARDS);
    INDEX.with(|index| *index)
}

impl OpTracker {
    pub(in crate::osd) fn new(osd: u32, config: Arc<LiveConfig>) -> Arc<Self> {
        Arc::new(Self { osd, config, shards: [const { OnceLock::new() }; SHARDS] })
    }

    /// Begins to track the request for which this thread's handler has been called.
    #[inline]
    pub(in crate::osd) fn track(&self, client: (EntityName, EntityAddr), op: &OsdOp) -> TrackedOp {
        let arrival = current_arrival().unwrap_or_else(|| Arrival::at(clock::now()));
        let Arrival { first_byte, dispatched: now, .. } = arrival;
        let shard = self.shards[shard_index()].get_or_init(|| self.new_shard(now)).clone();
        let mut state = shard.0.lock();
        if now >= state.next_upkeep {
            state.keep_up(&self.config, now);
        }
        state.counters.in_progress += 1;
        let key = state.is_enabled.then(|| state.records.insert(Record::new(client, op, arrival)));
        drop(state);
        TrackedOp { shard: Some(shard), key, first_byte, started: now }
    }

    #[cold]
    fn new_shard(&self, now: Instant) -> Arc<Shard> {
        Arc::new(Shard(Mutex::new(ShardState {
            records: Slab::new(),
            history: History::new(Limits::of(&self.config.current())),
            counters: Counters::default(),
            is_enabled: true,
            next_upkeep: now,
        })))
    }

    fn fold<T>(&self, initial: T, mut step: impl FnMut(T, &ShardState) -> T) -> T {
        self.shards
            .iter()
            .filter_map(OnceLock::get)
            .fold(initial, |all, shard| step(all, &shard.0.lock()))
    }

    /// Returns a copy of each request in flight for which `is_wanted` holds. That runs under a worker's lock.
    pub(in crate::osd) fn in_flight(&self, is_wanted: impl Fn(&Record) -> bool) -> Vec<Record> {
        self.fold(Vec::new(), |mut all, shard| {
            all.extend(shard.records.iter().map(|(_, it)| it).filter(|it| is_wanted(it)).cloned());
            all
        })
    }

    /// Returns how many requests have had no answer for `osd_op_complaint_time`, and the oldest of them. A reply
    /// that waits for its client to read it does not count, since that is no fault of the OSD's.
    pub(in crate::osd) fn slow_ops(&self, now: Instant) -> (u32, Option<Record>) {
        let complaint_time = self.config.current().options.osd_op_complaint_time.0;
        let is_slow = |it: &&Record| {
            !matches!(it.stage, Stage::Replied(_)) && it.duration(now) >= complaint_time
        };
        self.fold((0, None), |(count, oldest): (u32, Option<Record>), shard| {
            let slow = || shard.records.iter().map(|(_, it)| it).filter(is_slow);
            (
                count + slow().count() as u32,
                slow().chain(&oldest).min_by_key(|it| it.first_byte()).cloned(),
            )
        })
    }

    /// Returns the slowest finished requests, slowest first, and the latest of those over the threshold.
    pub(in crate::osd) fn history(&self, now: Instant) -> (Vec<Record>, Vec<Record>) {
        let limits = Limits::of(&self.config.current());
        let mut history = self.fold(History::new(limits), |mut all, shard| {
            all.extend(&shard.history, now);
            all
        });
        history.update(limits, now);
        (history.slowest, history.slow_ops.into())
    }

    fn counters(&self) -> Counters {
        self.fold(Counters::default(), |all, shard| all.merge(&shard.counters))
    }

    /// Returns the number of writes so far, and the nanoseconds that the service has taken for them.
    pub(in crate::osd) fn write_time(&self) -> Bucket {
        self.counters().write_time()
    }
}

impl SectionSource for OpTracker {
    fn read_section(&self) -> Section {
        Section {
            name: "osd".into(),
            metric_prefix: "osd_net_osd",
            labels: vec![("osd", self.osd.to_string())],
            readings: self.counters().readings(),
        }
    }
}

impl ShardState {
    #[cold]
    fn keep_up(&mut self, config: &LiveConfig, now: Instant) {
        let config = config.current();
        self.history.update(Limits::of(&config), now);
        (self.is_enabled, self.next_upkeep) =
            (config.options.osd_enable_op_tracker, now + UPKEEP_INTERVAL);
    }

    #[inline]
    fn finish(&mut self, key: usize, now: Instant) {
        let record = &mut self.records[key];
        // A coarse time may be from just before the reply.
        record.done = Some(if let Stage::Replied(at) = record.stage { at.max(now) } else { now });
        if self.history.wants(record.duration(now)) {
            self.history.add(record.clone(), now);
        }
        self.records.remove(key);
        if self.records.capacity() > KEPT_CAPACITY && self.records.is_empty() {
            self.records = Slab::with_capacity(KEPT_CAPACITY);
        }
    }
}

impl ReceiptHolder for Shard {
    #[inline]
    fn message_has_left(&self, key: usize) {
        self.0.lock().finish(key, clock::coarse_now());
    }
}

impl TrackedOp {
    fn update(&self, change: impl FnOnce(&mut Record)) {
        if let (Some(shard), Some(key)) = (&self.shard, self.key) {
            change(&mut shard.0.lock().records[key]);
        }
    }

    pub(in crate::osd) fn wait_for_map(&self) {
        self.update(|record| record.stage = Stage::WaitingForMap);
    }

    /// Ends the wait for the map.
    pub(in crate::osd) fn start(&mut self) {
        self.started = clock::now();
        self.update(|record| (record.stage, record.started) = (Stage::Started, self.started));
    }

    pub(in crate::osd) fn mark_event(&self, name: Cow<'static, str>) {
        self.update(|record| record.add_event(name, clock::now()));
    }

    /// Counts the request as answered. Its record ends once `reply` has left the send queue.
    #[inline]
    pub(in crate::osd) fn reply(&mut self, request: &OsdOp, reply: &mut Message) {
        let Some(shard) = self.shard.take() else { return };
        let (now, is_write) = (clock::now(), request.is_write());
        let bytes = if is_write { request.data_len() } else { reply.data.len() };
        let mut state = shard.0.lock();
        state.counters.in_progress -= 1;
        state.counters.count(is_write, bytes, now - self.first_byte, now - self.started);
        if let Some(key) = self.key {
            state.records[key].stage = Stage::Replied(now);
            if state.records.len() > MAX_FOLLOWED_REPLIES {
                return state.finish(key, now);
            }
            drop(state);
            Receipt::new(shard, key).attach_to(reply);
        }
    }
}

impl Drop for TrackedOp {
    #[inline]
    fn drop(&mut self) {
        if let Some(shard) = &self.shard {
            let mut state = shard.0.lock();
            state.counters.in_progress -= 1;
            self.key.into_iter().for_each(|key| state.finish(key, clock::now()));
        }
    }
}

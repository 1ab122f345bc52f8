//! [`PgMeta`]: the books that an OSD keeps on its copy of a replicated PG.
//!
//! A primary keeps a model of each replica's books, and sends only what that model lacks. So the way in which a message
//! changes them is a part of the protocol, and no choice of the replica's.
//!
//! That holds for the statistics too. A primary that fetches a copy's log takes its statistics with it, and reports them to
//! the manager as its own.

use std::time::Duration;

use osd_net_msgr::clock;

use super::ids::EVersion;
use super::info::{HitSetHistory, PgHistory, PgInfo, PgLease, PgLeaseAck, PgNotify, QueryKind};
use super::interval::Interval;
use super::log::{LogEntry, LogOp, PgLog};
use super::messages::{
    Info, Lease, LeaseAck, Log, Notify, PgMessage, Query, RepOp, UpdateLogMissing,
};
use super::missing::Missing;
use super::past_intervals::PastIntervals;
use crate::encoded;
use crate::rados::maps::Pool;
use crate::rados::osd_op::ObjectId;
use crate::rados::pg_id::PgId;

/// The sender of a notify with this bit takes `MOSDPGPCT`. A primary sends that only if all its replicas do.
const PG_FEATURE_PCT: u64 = 1;

encoded! {
    /// What an OSD records about its copy of a replicated PG, apart from the objects. Ceph keeps it in the PG's `pgmeta`
    /// object. A durable store must write each change together with that of the objects, and before it answers.
    pub struct PgMeta [version 1, compat 1] {
        /// The summary.
        info: PgInfo,
        /// The latest writes.
        log: PgLog,
        /// The objects that the log has and the store lacks.
        missing: Missing,
        /// The intervals since the PG was last clean.
        past_intervals: PastIntervals,
    } + {
        /// Whether the primary of the present interval has activated this copy. It is not encoded.
        is_active: bool,
        /// The read leases, which are not encoded either.
        leases: Leases,
    }
}

/// For how long primaries may serve reads of a PG. The next primary must take no write until then.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leases {
    /// The latest bound that the present primary has asked for, on its own clock.
    acknowledged: Duration,
    /// The same bound on our clock.
    present: Duration,
    /// The bound for the primaries of earlier intervals, on our clock.
    prior: Duration,
}

/// A primary has sent entries that do not fit the copy's log. The copy is as it was, and must not be acknowledged.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the log of PG {pg} has the writes ({}, {}], which the primary's ({}, {}] do not continue", ours.0, ours.1, theirs.0, theirs.1)]
pub struct LogGap {
    pg: PgId,
    ours: (EVersion, EVersion),
    theirs: (EVersion, EVersion),
}

impl PgMeta {
    /// Returns the books of an OSD that has no copy of this PG. [`take_log`](Self::take_log) makes one.
    pub fn new(pg: PgId) -> Self {
        Self { info: PgInfo { pg, ..PgInfo::default() }, ..Self::default() }
    }

    /// Takes in that the PG must peer again.
    pub fn begin_interval(&mut self, interval: &Interval) {
        self.is_active = false;
        self.leases =
            Leases { prior: self.leases.prior.max(self.leases.present), ..Leases::default() };
        if self.info.exists() {
            interval.record(&mut self.info.history, &mut self.past_intervals);
            self.info.stats.set_mapping(&interval.mapping);
            if interval.last.as_ref().is_none_or(|(_, last)| *last != interval.mapping) {
                self.info.stats.mapping_epoch = interval.map.epoch();
            }
        }
    }

    /// Gives up the copy's claim to have any object, so that the next primary backfills it. The objects may stay.
    pub fn restart_backfill(&mut self) {
        self.info.last_backfill = ObjectId::MIN;
        self.missing.objects.clear();
        self.update_summary();
    }

    /// Returns the message that tells the primary about this copy. Send it for each new map, until the copy is active.
    pub fn notify(&self, epoch: u32) -> Notify {
        let notify = PgNotify {
            query_epoch: epoch,
            epoch_sent: epoch,
            info: self.current_info(),
            past_intervals: self.past_intervals.clone(),
            pg_features: PG_FEATURE_PCT,
            ..PgNotify::default()
        };
        Notify { pgid: self.info.pg.into(), notify }
    }

    /// Returns the answer to a primary's query, from an OSD whose map has this epoch.
    pub fn answer(&mut self, Query { query, .. }: &Query, epoch: u32) -> PgMessage {
        if self.info.exists() {
            self.merge_history(&query.history);
        }
        let log = match query.kind {
            QueryKind::Info => {
                let mut answer = self.notify(epoch);
                answer.notify.query_epoch = query.epoch_sent;
                return answer.into();
            }
            QueryKind::Log => self.log.after(query.since),
            QueryKind::FullLog => self.log.clone(),
        };
        let (info, missing) = (self.current_info(), self.missing.clone());
        Log {
            map_epoch: epoch,
            info,
            log,
            missing,
            query_epoch: query.epoch_sent,
            ..Log::default()
        }
        .into()
    }

    /// Takes the log with which a primary activates this copy. Returns the objects that the store must remove, because
    /// they have writes which the PG has given up.
    ///
    /// # Errors
    /// Fails if the two logs do not touch.
    pub fn take_log(&mut self, message: Log) -> Result<Vec<ObjectId>, LogGap> {
        let Log { info, log, past_intervals, lease, .. } = message;
        let (is_new, history) = (!self.info.exists(), info.history.clone());
        let mut divergent = Vec::new();
        if info.last_backfill == ObjectId::MIN && !self.is_active {
            (self.info, self.log) = (info, log);
            self.restart_backfill();
        } else {
            if log.tail > self.log.head || log.head < self.log.tail {
                return Err(self.gap(log.tail, log.head));
            }
            divergent = self.log.merge(log, &mut self.missing, &self.info.last_backfill);
            (self.info.last_user_version, self.info.purged_snaps) =
                (info.last_user_version, info.purged_snaps);
            self.info.hit_set = info.hit_set;
            if !self.info.is_incomplete() {
                self.info.stats = info.stats;
            }
            self.update_summary();
        }
        if is_new {
            self.leases.prior = clock::uptime() + history.prior_readable_until_ub;
            (self.info.history, self.past_intervals) = (history, past_intervals);
        }
        lease.inspect(|lease| self.extend_lease(lease));
        Ok(divergent)
    }

    /// Takes a primary's summary, which activates a copy that lacks no entry and brings news to an active one. Returns
    /// the objects that the store must remove, as [`take_log`](Self::take_log) does.
    ///
    /// # Errors
    /// Fails if the copy is not active and lacks entries.
    pub fn take_info(&mut self, Info { info, lease, .. }: Info) -> Result<Vec<ObjectId>, LogGap> {
        let mut divergent = Vec::new();
        if self.is_active {
            self.merge_history(&info.history);
            self.info.purged_snaps = info.purged_snaps;
            // Such news follows each scrub, so the errors that came with an earlier write may have been repaired.
            if !self.info.stats.stats_invalid {
                self.info.stats.stats.sum.scrub_errors().for_each(|count| *count = 0);
            }
        } else if !self.info.exists()
            || !(self.log.tail..=self.log.head).contains(&info.last_update)
        {
            return Err(self.gap(info.last_update, info.last_update));
        } else if info.last_update < self.log.head {
            let mut shorter = PgLog { tail: info.last_update, ..PgLog::default() };
            shorter.set_head(info.last_update);
            divergent = self.log.merge(shorter, &mut self.missing, &self.info.last_backfill);
            (self.info.stats, self.info.hit_set) = (info.stats, info.hit_set);
            self.update_summary();
        }
        lease.inspect(|lease| self.extend_lease(lease));
        Ok(divergent)
    }

    /// Makes the copy active, and returns the message that says so. It returns `None` if the copy is active already.
    ///
    /// `started` is the `last_epoch_started` of the primary's [`Log`] or [`Info`]. An OSD that is not `acting` gets the
    /// writes too, while it is backfilled or recovers.
    pub fn activate(&mut self, started: u32, is_acting: bool, epoch: u32) -> Option<Info> {
        if std::mem::replace(&mut self.is_active, true) {
            return None;
        }
        let since = self.info.history.same_interval_since;
        if is_acting && self.info.last_epoch_started < started {
            (self.info.last_epoch_started, self.info.last_interval_started) = (started, since);
        }
        let mut info = self.current_info();
        (info.history.last_epoch_started, info.history.last_interval_started) = (started, since);
        let lease_ack = Some(PgLeaseAck { readable_until_ub: self.leases.acknowledged });
        Some(Info {
            pgid: info.pg.into(),
            map_epoch: epoch,
            min_epoch: epoch,
            info,
            lease: None,
            lease_ack,
        })
    }

    /// Takes a lease, and returns its acknowledgement.
    pub fn take_lease(&mut self, Lease { pgid, lease, .. }: &Lease, epoch: u32) -> LeaseAck {
        self.extend_lease(lease);
        LeaseAck {
            map_epoch: epoch,
            pgid: *pgid,
            lease_ack: PgLeaseAck { readable_until_ub: self.leases.acknowledged },
        }
    }

    /// Logs a write. The store must apply its transaction.
    ///
    /// # Errors
    /// Fails if its entries are not newer than the log's.
    pub fn take_write(&mut self, write: &RepOp) -> Result<(), LogGap> {
        // A primary sends no transaction for an object that is missing here, and recovers its newest version later.
        let is_applied = !self.missing.objects.contains_key(&write.object);
        self.append(&write.entries.0, is_applied, write.pg_trim_to)?;
        let PgInfo { stats, hit_set, history, last_epoch_started, last_interval_started, .. } =
            &mut self.info;
        stats.clone_from(&write.pg_stats);
        write.updated_hit_set_history.iter().for_each(|updated| hit_set.clone_from(updated));
        // A write shows that all copies have become active, even if the primary's word of that is still to come.
        (history.last_epoch_started, history.last_interval_started) =
            (*last_epoch_started, *last_interval_started);
        Ok(())
    }

    /// Logs entries that come with no transaction. Their objects become missing, unless the write has failed.
    ///
    /// # Errors
    /// Fails if they are not newer than the log's.
    pub fn take_entries(&mut self, update: &UpdateLogMissing) -> Result<(), LogGap> {
        self.append(&update.entries, false, update.pg_trim_to)?;
        self.info.stats.stats_invalid |=
            update.entries.iter().any(|entry| entry.op != LogOp::Error);
        Ok(())
    }

    /// Drops the log's entries up to this version.
    pub fn trim(&mut self, to: EVersion) {
        self.log.trim(to);
        self.info.log_tail = self.log.tail;
    }

    /// Takes in that the store has got an object in this version, or has removed it as of this version.
    pub fn recovered(&mut self, object: &ObjectId, version: EVersion) {
        if self.missing.objects.get(object).is_some_and(|item| item.need <= version) {
            self.missing.objects.remove(object);
        }
        if self.missing.objects.is_empty() {
            self.update_summary();
        }
    }

    /// Returns the books of each PG that has split off this one at `epoch`. `pool` is the pool as it is after the split.
    ///
    /// All parts get even shares of the counts, as in Ceph, and mark them as invalid until the next scrub.
    pub fn split(&mut self, children: &[PgId], pool: &Pool, epoch: u32) -> Vec<Self> {
        if !self.info.exists() {
            return children.iter().copied().map(Self::new).collect();
        }
        let mut new =
            Vec::from_iter(children.iter().map(|child| self.split_off(*child, pool, epoch)));
        let shares = children.len() as i64 + 1;
        for (share, part) in (0..).zip(new.iter_mut().chain([self])) {
            part.info.stats.stats.sum.keep_share(share, shares);
        }
        new
    }

    /// Takes in the books of a PG that has merged into this one, and keeps only the results of both logs' writes.
    /// `pool` is the pool as it is after the merge.
    ///
    /// Returns `false` unless both copies are whole, and are as the primary had them. The two are then of no use, and
    /// the OSD must drop them with their objects.
    #[must_use]
    pub fn merge(&mut self, source: Self, pool: &Pool) -> bool {
        let is_whole = |it: &Self| {
            it.info.exists() && !it.info.is_incomplete() && it.missing.objects.is_empty()
        };
        let as_agreed = pool.last_merge.as_ref().is_none_or(|agreed| {
            (agreed.source, agreed.source_version, agreed.target_version)
                == (source.info.pg, source.log.head, self.log.head)
        });
        if !(is_whole(self) && is_whole(&source) && as_agreed) {
            return false;
        }
        self.log.unite(source.log);
        self.info.stats.add(&source.info.stats);
        self.info.last_user_version =
            self.info.last_user_version.max(source.info.last_user_version);
        self.leases.prior = self.leases.prior.max(source.leases.prior).max(source.leases.present);
        self.update_summary();
        true
    }

    fn split_off(&mut self, child: PgId, pool: &Pool, epoch: u32) -> Self {
        let (entries, missing) =
            (std::mem::take(&mut self.log.entries), std::mem::take(&mut self.missing.objects));
        self.info.stats.stats_invalid = true;
        self.info.history.last_epoch_split = epoch;
        let mut new = self.clone();
        (new.info.pg, new.info.history.epoch_created) = (child, epoch);
        new.info.stats.mapping_epoch = epoch;
        // The hit sets are objects of the parent. A stock primary aborts if it cannot find one that the history names.
        new.info.hit_set = HitSetHistory::default();
        let moves = |object: &ObjectId| pool.pg_of(object.hash) == child;
        (new.log.entries, self.log.entries) =
            entries.into_iter().partition(|entry| moves(&entry.object));
        (new.missing.objects, self.missing.objects) =
            missing.into_iter().partition(|(object, _)| moves(object));
        for part in [self, &mut new] {
            // Ceph begins an unfinished backfill anew in both parts.
            if part.info.is_incomplete() { part.restart_backfill() } else { part.update_summary() }
        }
        new
    }

    fn append(
        &mut self,
        entries: &[LogEntry],
        is_applied: bool,
        trim_to: EVersion,
    ) -> Result<(), LogGap> {
        let versions = [self.log.head].into_iter().chain(entries.iter().map(|entry| entry.version));
        if let Some((_, entry)) =
            versions.zip(entries).find(|(before, entry)| entry.version <= *before)
        {
            return Err(self.gap(entry.prior_version, entry.version));
        }
        for entry in entries {
            if !is_applied && entry.object <= self.info.last_backfill {
                self.missing.add(entry);
            }
            self.info.last_user_version = self.info.last_user_version.max(entry.user_version);
            self.log.set_head(entry.version);
            self.log.entries.push_back(entry.clone());
        }
        self.info.last_update = self.log.head;
        if self.missing.objects.is_empty() {
            self.info.last_complete = self.log.head;
        }
        self.trim(trim_to);
        Ok(())
    }

    /// Makes `info` agree with the log and the missing objects.
    fn update_summary(&mut self) {
        let oldest_need = self.missing.objects.values().map(|item| item.need).min();
        let complete =
            |need| self.log.entries.iter().map(|it| it.version).take_while(|it| *it < need).last();
        self.info.last_complete =
            oldest_need.map_or(self.log.head, |need| complete(need).unwrap_or_default());
        (self.info.last_update, self.info.log_tail) = (self.log.head, self.log.tail);
    }

    /// Returns `info` with the figures that change without a message.
    fn current_info(&self) -> PgInfo {
        let mut info = self.info.clone();
        info.history.prior_readable_until_ub = self.leases.prior.saturating_sub(clock::uptime());
        info.stats.stats.sum.num_objects_missing = self.missing.objects.len() as i64;
        info
    }

    fn merge_history(&mut self, other: &PgHistory) {
        let (history, now) = (&mut self.info.history, clock::uptime());
        history.prior_readable_until_ub = self.leases.prior.saturating_sub(now);
        history.merge(other);
        self.leases.prior = now + history.prior_readable_until_ub;
        if history.last_epoch_clean >= history.same_interval_since {
            self.past_intervals = PastIntervals::default();
        }
    }

    /// The lease was at most its whole length when it was sent, so that is a bound on any clock.
    fn extend_lease(&mut self, lease: &PgLease) {
        self.leases.acknowledged = self.leases.acknowledged.max(lease.readable_until_ub);
        self.leases.present = self.leases.present.max(clock::uptime() + lease.interval);
    }

    fn gap(&self, tail: EVersion, head: EVersion) -> LogGap {
        LogGap { pg: self.info.pg, ours: (self.log.tail, self.log.head), theirs: (tail, head) }
    }
}

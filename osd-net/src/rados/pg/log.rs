//! A PG's log, which lists its latest writes. Two copies are compared by their logs, and a write that a client sends again
//! is found there.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use super::ids::{EVersion, ShardSet};
use super::missing::CleanRegions;
use crate::encoded;
use crate::rados::codec::{SERVER_TENTACLE, UTime, codes};
use crate::rados::osd_op::{ObjectId, RequestId};

/// So many trimmed writes are remembered. This is the default of Ceph's `osd_pg_log_dups_tracked`.
const DUPS_TRACKED: usize = 3000;

encoded! {
    /// `pg_log_t`.
    pub struct PgLog [version 7, compat 3] {
        /// The newest write of the PG. After a split, its entry may be in another PG's log.
        head: EVersion,
        /// Every entry is after this version.
        tail: EVersion,
        /// The entries, oldest first.
        entries: VecDeque<LogEntry>,
        can_rollback_to: EVersion,
        rollback_info_trimmed_to: EVersion,
        /// The results of writes whose entries have been trimmed, oldest first.
        dups: VecDeque<LogDup>,
    }

    /// `pg_log_entry_t`: what one write has done to one object.
    pub struct LogEntry [version 14, compat 4, SERVER_TENTACLE => 15] {
        op: LogOp,
        object: ObjectId,
        version: EVersion,
        reverting_to: EVersion [if |it| it.op == LogOp::LostRevert],
        /// The object's version before the write. It is zero if the write has made the object.
        prior_version: EVersion [if |it| it.op != LogOp::LostRevert],
        reqid: RequestId,
        mtime: UTime,
        _: EVersion [if |it| it.op == LogOp::LostRevert] = |it| it.prior_version => |it, prior| it.prior_version = prior,
        /// For a clone, the encoded list of its snapshots.
        snaps: Bytes,
        user_version: u64,
        mod_desc: ModDesc,
        /// The requests that have come along with a copied object, each with its `user_version`.
        extra_reqids: Vec<(RequestId, u64)>,
        _: i32 [if |it| it.op == LogOp::Error] = |it| it.return_code => |it, code| it.return_code = code,
        extra_reqid_return_codes: BTreeMap<u32, i32> [if |it| !it.extra_reqids.is_empty()],
        clean_regions: CleanRegions,
        return_code: i32 [if |it| it.op != LogOp::Error],
        /// The result and the output of each operation, if the client has asked for them.
        op_returns: Vec<(i32, Bytes)>,
        written_shards: ShardSet [since 15],
        _: ShardSet [since 15] = |_| ShardSet(0),
    }

    /// `ObjectModDesc`: how to undo a write. Only erasure-coded pools can, so it keeps its bytes.
    pub struct ModDesc {
        version_and_compat: (u8, u8) = (1, 1),
        /// The default says that the write cannot be undone.
        body: Bytes = Bytes::from_static(&[0; 6]),
    }

    /// `pg_log_dup_t`: the result of a write, for a client that sends it again.
    pub struct LogDup [version 2, compat 1] {
        reqid: RequestId,
        version: EVersion,
        user_version: u64,
        return_code: i32,
        op_returns: Vec<(i32, Bytes)>,
    }
}

codes! {
    /// What a [`LogEntry`] has done.
    pub enum LogOp: i32 {
        /// It has made or changed the object.
        Modify = 1,
        /// It has kept the object's old state for a snapshot.
        Clone = 2,
        /// It has removed the object.
        Delete = 3,
        /// An operator has put an older version in place of a lost one.
        LostRevert = 5,
        /// An operator has given up a lost object.
        LostDelete = 6,
        /// An operator has marked the object as lost.
        LostMark = 7,
        /// A cache tier has fetched the object.
        Promote = 8,
        /// A cache tier has flushed the object.
        Clean = 9,
        /// The write has failed, and has changed nothing.
        Error = 10,
    }
}

impl LogEntry {
    /// Returns whether the object is gone after this entry.
    pub fn is_delete(&self) -> bool {
        matches!(self.op, LogOp::Delete | LogOp::LostDelete)
    }

    /// Returns whether the object did not exist before this entry.
    pub fn is_creation(&self) -> bool {
        self.prior_version == EVersion::ZERO || self.op == LogOp::Clone
    }

    fn into_dups(self) -> impl Iterator<Item = LogDup> {
        let Self { reqid, version, user_version, return_code, op_returns, .. } = self;
        let extras = (0..).zip(self.extra_reqids).map(move |(index, (reqid, user_version))| {
            let own_code = self.extra_reqid_return_codes.get(&index).filter(|_| return_code >= 0);
            let return_code = *own_code.unwrap_or(&return_code);
            LogDup { reqid, version, user_version, return_code, op_returns: Vec::new() }
        });
        [LogDup { reqid, version, user_version, return_code, op_returns }].into_iter().chain(extras)
    }
}

impl PgLog {
    /// Returns how many entries are not after this version.
    pub(super) fn count_up_to(&self, version: EVersion) -> usize {
        self.entries.partition_point(|entry| entry.version <= version)
    }

    /// Returns the version of the newest entry that is not after this one, or else the tail.
    pub(super) fn newest_up_to(&self, version: EVersion) -> EVersion {
        self.count_up_to(version)
            .checked_sub(1)
            .map_or(self.tail, |index| self.entries[index].version)
    }

    /// Moves the head, in a pool where no write can be undone.
    pub(super) fn set_head(&mut self, head: EVersion) {
        (self.head, self.can_rollback_to, self.rollback_info_trimmed_to) = (head, head, head);
    }

    /// Drops the entries up to this version, and keeps the results of the latest 3,000 in `dups`.
    pub fn trim(&mut self, to: EVersion) {
        let trimmed = self.entries.drain(..self.count_up_to(to));
        self.dups.extend(trimmed.flat_map(LogEntry::into_dups));
        self.dups.drain(..self.dups.len().saturating_sub(DUPS_TRACKED));
        self.tail = self.tail.max(to.min(self.head));
    }

    /// Takes in the log of a PG that has merged into this one. Their versions do not form one history, so only `dups` are kept.
    pub(super) fn unite(&mut self, other: Self) {
        let entries = self.entries.drain(..).chain(other.entries);
        self.dups.extend(entries.flat_map(LogEntry::into_dups).chain(other.dups));
        self.dups.make_contiguous().sort_by_key(|dup| dup.version);
        self.set_head(self.head.max(other.head));
        self.trim(self.head);
    }

    /// Returns the part of the log that an OSD needs which has the writes up to `since`.
    #[must_use]
    pub fn after(&self, since: EVersion) -> Self {
        let mut part = self.clone();
        part.trim(self.newest_up_to(since));
        part
    }

    /// Takes over what another log has from before our tail.
    pub(super) fn extend_tail(&mut self, other: &Self) {
        let older = other.entries.range(..other.count_up_to(self.tail));
        older.rev().for_each(|entry| self.entries.push_front(entry.clone()));
        self.tail = self.tail.min(other.tail);
        let ours = self
            .dups
            .front()
            .zip(self.dups.back())
            .map(|(first, last)| first.version..=last.version);
        let is_new = |dup: &&LogDup| ours.as_ref().is_none_or(|ours| !ours.contains(&dup.version));
        self.dups.extend(other.dups.iter().filter(is_new).cloned());
        self.dups.make_contiguous().sort_by_key(|dup| dup.version);
        self.dups.retain(|dup| dup.version <= self.tail);
    }
}

//! An object on its way to an OSD that lacks it, in recovery or backfill. A large one takes several pushes.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::ids::EVersion;
use super::object::{ObjectInfo, SnapSet};
use super::transaction::Change;
use crate::rados::interval_set::IntervalSet;
use crate::rados::osd_op::ObjectId;
use crate::{DecodeError, codec, encoded};

encoded! {
    /// `ObjectRecoveryInfo`: which version of an object is recovered, and where its bytes come from.
    pub struct RecoveryInfo [version 3, compat 1] {
        object: ObjectId,
        version: EVersion,
        /// A first pull has `u64::MAX` here, since its sender does not know the size.
        size: u64,
        info: ObjectInfo,
        snap_set: SnapSet,
        /// The bytes that are sent.
        copy_subset: IntervalSet,
        /// The bytes that the receiver takes from clones that it has.
        clone_subset: BTreeMap<ObjectId, IntervalSet>,
        /// Whether the receiver has an older version, of which it keeps the rest.
        object_exist: bool = true,
    }

    /// `ObjectRecoveryProgress`: how much of an object has been sent.
    pub struct RecoveryProgress [version 1, compat 1] {
        first: bool = true,
        data_complete: bool,
        data_recovered_to: u64,
        /// The first key that is still to come.
        omap_recovered_to: Bytes,
        omap_complete: bool,
    }

    /// `PushOp`: one part of an object. The default, with only `object` set, says that the sender cannot read it.
    pub struct PushOp [version 1, compat 1] {
        object: ObjectId,
        version: EVersion,
        /// The bytes of the ranges in `data_included`, one after another.
        data: Bytes,
        data_included: IntervalSet,
        omap_header: Bytes,
        omap_entries: BTreeMap<Bytes, Bytes>,
        attrs: BTreeMap<Bytes, Bytes>,
        recovery_info: RecoveryInfo,
        after_progress: RecoveryProgress,
        before_progress: RecoveryProgress,
    }

    /// `PullOp`: a primary's request for the next part of an object.
    pub struct PullOp [version 1, compat 1] {
        object: ObjectId,
        recovery_info: RecoveryInfo,
        recovery_progress: RecoveryProgress,
    }

    /// `PushReplyOp`: the word that a part has been stored.
    pub struct PushReplyOp [version 1, compat 1] {
        object: ObjectId,
    }
}

/// An object as a store has it, for the calls that push and scrub it.
#[derive(Clone, Copy, Debug)]
pub struct StoredObject<'a> {
    /// All its bytes.
    pub data: &'a [u8],
    /// Its attributes, with Ceph's own among them.
    pub attrs: &'a BTreeMap<Bytes, Bytes>,
    /// The header of its omap.
    pub omap_header: &'a Bytes,
    /// Its omap.
    pub omap: &'a BTreeMap<Bytes, Bytes>,
}

impl StoredObject<'_> {
    /// Decodes the object's [`ObjectInfo`].
    ///
    /// # Errors
    /// Fails if that attribute is missing or damaged.
    pub fn info(&self) -> Result<ObjectInfo, DecodeError> {
        let attr = self.attrs.get(ObjectInfo::ATTR);
        crate::codec::decode(attr.ok_or(DecodeError::Invalid("an object has no object_info_t"))?)
    }
}

impl PushOp {
    /// Returns whether this is the object's last part.
    pub fn is_last(&self) -> bool {
        self.after_progress.data_complete && self.after_progress.omap_complete
    }

    /// Returns what a store must do to take this part. An object of several parts is built under a
    /// [temporary](ObjectId::temporary) name, and the last part moves it into place.
    ///
    /// # Errors
    /// Fails if `data` is not as long as `data_included` says.
    pub fn changes(&self) -> Result<Vec<(ObjectId, Change)>, DecodeError> {
        let (info @ RecoveryInfo { object, .. }, before) =
            (&self.recovery_info, &self.before_progress);
        if self.data_included.ranges().map(|range| range.end - range.start).sum::<u64>()
            != self.data.len() as u64
        {
            return Err(DecodeError::Invalid("a push does not have the bytes that it lists"));
        }
        let is_whole = before.first && self.is_last();
        let target = if is_whole { object.clone() } else { object.temporary(info.version) };
        let (mut all, mut changes) = (Vec::new(), Vec::new());
        if before.first {
            if !info.object_exist {
                changes.extend([Change::Remove, Change::Touch]);
            } else if !is_whole {
                all.push((object.clone(), Change::Clone { to: target.clone() }));
            }
            changes.extend([Change::RemoveAttrs, Change::Truncate { len: info.size }]);
            // A copy from an object without an omap drops the old one, and Ceph does not call that a change of the omap.
            let pushed = self
                .attrs
                .get(ObjectInfo::ATTR)
                .and_then(|it| codec::decode::<ObjectInfo>(it).ok());
            let has_no_omap = pushed.is_some_and(|it| it.flags & ObjectInfo::OMAP == 0);
            // An object of several parts comes with its whole omap.
            let keeps_omap = before.omap_complete && is_whole && !has_no_omap;
            changes.extend((!keeps_omap).then_some(Change::OmapClear));
            changes.extend(
                (!self.omap_header.is_empty())
                    .then(|| Change::OmapSetHeader(self.omap_header.clone())),
            );
        }
        // What this part covers and does not include is a hole in the sender's copy.
        let covered =
            IntervalSet::from(before.data_recovered_to..self.after_progress.data_recovered_to);
        let mut holes = info.copy_subset.intersection(&covered);
        let mut data = self.data.clone();
        for range in self.data_included.ranges() {
            let part = data.split_to((range.end - range.start) as usize);
            changes.push(Change::Write { offset: range.start, data: part.into() });
            holes.remove(range);
        }
        changes.extend(
            holes.ranges().map(|it| Change::Zero { offset: it.start, len: it.end - it.start }),
        );
        let pairs = |table: &BTreeMap<Bytes, Bytes>| {
            (!table.is_empty()).then(|| Vec::from_iter(table.clone()))
        };
        changes.extend(pairs(&self.omap_entries).map(Change::OmapSet));
        changes.extend(pairs(&self.attrs).map(Change::SetAttrs));
        all.extend(changes.into_iter().map(|change| (target.clone(), change)));
        if self.is_last() && !is_whole {
            all.extend([
                (object.clone(), Change::Remove),
                (target, Change::Rename { to: object.clone() }),
            ]);
        }
        for (clone, ranges) in info.clone_subset.iter().filter(|_| self.is_last()) {
            all.extend(ranges.ranges().map(|it| {
                let (offset, len) = (it.start, it.end - it.start);
                (
                    clone.clone(),
                    Change::CloneRange { offset, len, to: object.clone(), to_offset: offset },
                )
            }));
        }
        Ok(all)
    }
}

impl PullOp {
    /// Returns the next part of the object, with about `max_bytes` of its omap and its data.
    ///
    /// If the store lacks the version that is asked for, or its data does not match its digest, the answer says that the
    /// object cannot be read here. The primary then asks another OSD.
    pub fn answer(&self, stored: Option<StoredObject<'_>>, max_bytes: u64) -> PushOp {
        let part = stored.and_then(|stored| self.next_part(stored, max_bytes.max(1)));
        part.unwrap_or_else(|| PushOp { object: self.object.clone(), ..PushOp::default() })
    }

    fn next_part(&self, stored: StoredObject<'_>, mut room: u64) -> Option<PushOp> {
        let (mut info, before) = (self.recovery_info.clone(), self.recovery_progress.clone());
        let (own, size) = (stored.info().ok()?, stored.data.len() as u64);
        let has_digest = before.first && own.flags & ObjectInfo::DATA_DIGEST != 0;
        // A repair does not say which version it needs.
        if ![own.version, EVersion::ZERO].contains(&info.version)
            || (has_digest && stored.data_digest() != own.data_digest)
        {
            return None;
        }
        info.size = if info.size == u64::MAX { size } else { info.size };
        info.copy_subset = info.copy_subset.intersection(&(0..size).into());
        let mut push =
            PushOp { object: self.object.clone(), version: own.version, ..PushOp::default() };
        if before.first {
            (push.attrs, push.omap_header) = (stored.attrs.clone(), stored.omap_header.clone());
        }
        let mut after = RecoveryProgress { first: false, omap_complete: true, ..before.clone() };
        let keys = stored
            .omap
            .range(before.omap_recovered_to.clone()..)
            .take_while(|_| !before.omap_complete);
        for (key, value) in keys {
            if room == 0 {
                (after.omap_recovered_to, after.omap_complete) = (key.clone(), false);
                break;
            }
            room = room.saturating_sub((key.len() + value.len()) as u64 + 8);
            push.omap_entries.insert(key.clone(), value.clone());
        }
        let (mut data, mut left) =
            (Vec::new(), info.copy_subset.intersection(&(before.data_recovered_to..size).into()));
        for range in left.clone().ranges() {
            let range = range.start..range.end.min(range.start.saturating_add(room));
            if range.is_empty() {
                break;
            }
            data.extend_from_slice(&stored.data[range.start as usize..range.end as usize]);
            (room, after.data_recovered_to) = (room - (range.end - range.start), range.end);
            push.data_included.insert(range.clone());
            left.remove(range);
        }
        after.data_complete = left.is_empty() && after.omap_complete;
        // A stock OSD builds an object of several parts anew, without the omap that it has.
        after.omap_complete &= after.data_complete || !(before.first && before.omap_complete);
        Some(PushOp {
            data: data.into(),
            recovery_info: info,
            before_progress: before,
            after_progress: after,
            ..push
        })
    }
}

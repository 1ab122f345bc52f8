//! How a copy's log takes over the authoritative one.
//!
//! The copy may have *divergent* entries: writes that an earlier primary has sent, and that the PG has given up because no
//! client was told of them. A replicated pool cannot undo a write, so their objects are removed, and recovered whole.

use std::collections::BTreeMap;

use super::log::{LogEntry, LogOp, PgLog};
use super::missing::{Missing, MissingItem};
use crate::rados::osd_op::ObjectId;

impl PgLog {
    /// Makes this log agree with the authoritative one, which it must touch, and adds what the store then lacks to
    /// `missing`. Objects after `last_backfill` are left to backfill. Returns those that the store must remove.
    pub fn merge(
        &mut self,
        mut other: Self,
        missing: &mut Missing,
        last_backfill: &ObjectId,
    ) -> Vec<ObjectId> {
        let own_tail = self.tail;
        self.extend_tail(&other);
        // An epoch has one primary, so the newest of its versions that we are not behind is one that we have.
        let shared = if other.head <= self.head {
            other.head
        } else {
            other.newest_up_to(self.head).max(own_tail)
        };
        let kept = self.entries.partition_point(|entry| entry.version.version <= shared.version);
        let (divergent, new) =
            (self.entries.split_off(kept), other.entries.split_off(other.count_up_to(shared)));

        let matters =
            |entry: &&LogEntry| entry.op != LogOp::Error && entry.object <= *last_backfill;
        let mut first_divergent = BTreeMap::new();
        for entry in divergent.iter().filter(matters) {
            first_divergent.entry(&entry.object).or_insert(entry);
        }
        let mut to_remove = Vec::new();
        for (object, first) in first_divergent {
            let known = missing.objects.remove(object);
            // The store has never got these writes, and still has the version before them.
            if !first.is_creation() && known.is_some_and(|item| item.have == first.prior_version) {
                continue;
            }
            to_remove.push(object.clone());
            if !first.is_creation() {
                missing.objects.insert(object.clone(), MissingItem::whole(first.prior_version));
            }
        }
        new.iter().filter(matters).for_each(|entry| missing.add(entry));
        self.entries.extend(new);
        self.set_head(other.head);
        to_remove
    }
}

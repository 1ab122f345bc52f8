//! The objects that a copy's log has and its store lacks.

use std::collections::BTreeMap;

use super::ids::EVersion;
use super::log::{LogEntry, LogOp};
use crate::encoded;
use crate::rados::interval_set::IntervalSet;
use crate::rados::osd_op::ObjectId;

/// An object has at most so many clean ranges. This is the default of Ceph's `osd_object_clean_region_max_num_intervals`.
const MAX_CLEAN_RANGES: usize = 10;

encoded! {
    /// `pg_missing_t`: the objects that recovery must bring.
    pub struct Missing [version 5, compat 2] {
        objects: BTreeMap<ObjectId, MissingItem>,
        may_include_deletes: bool = true,
    }

    /// `pg_missing_item`.
    pub struct MissingItem {
        /// These two versions mark the encoding of Ceph 15 and later.
        marker: (EVersion, EVersion) = (EVersion::ZERO, EVersion { version: u64::MAX, epoch: u32::MAX }),
        /// The version that the log has.
        need: EVersion,
        /// The version that the store has, or zero.
        have: EVersion,
        /// Whether the object must be removed.
        is_delete: bool,
        clean_regions: CleanRegions,
    }

    /// `ObjectCleanRegions`: what some writes have left of an object, and recovery need not send. The default is all of it.
    pub struct CleanRegions [version 1, compat 1] {
        clean_offsets: IntervalSet = IntervalSet::from(0..u64::MAX),
        clean_omap: bool = true,
        new_object: bool,
    }
}

impl CleanRegions {
    /// Returns the regions of an object that must be sent whole.
    pub fn none() -> Self {
        Self { clean_offsets: IntervalSet::default(), clean_omap: false, new_object: true }
    }

    /// Keeps only what `other` leaves clean too.
    pub fn merge(&mut self, other: &Self) {
        let mut ranges: Vec<_> =
            self.clean_offsets.intersection(&other.clean_offsets).ranges().collect();
        ranges.sort_by_key(|range| range.end - range.start);
        self.clean_offsets = ranges.into_iter().rev().take(MAX_CLEAN_RANGES).collect();
        self.clean_omap &= other.clean_omap;
    }
}

impl MissingItem {
    /// Describes an object of which the store has nothing that is of use.
    pub fn whole(need: EVersion) -> Self {
        Self { need, clean_regions: CleanRegions::none(), ..Self::default() }
    }
}

impl Missing {
    /// Takes in the log's next entry, whose write the store has not got.
    pub fn add(&mut self, entry: &LogEntry) {
        if entry.op == LogOp::Error {
            return;
        }
        let mut item = match self.objects.remove(&entry.object) {
            _ if entry.is_creation() => MissingItem::whole(entry.version),
            Some(mut item) => {
                item.clean_regions.merge(&entry.clean_regions);
                item
            }
            None => MissingItem {
                have: entry.prior_version,
                clean_regions: entry.clean_regions.clone(),
                ..MissingItem::default()
            },
        };
        if entry.op == LogOp::LostRevert {
            item.clean_regions = CleanRegions::none();
        }
        (item.need, item.is_delete) = (entry.version, entry.is_delete());
        self.objects.insert(entry.object.clone(), item);
    }
}

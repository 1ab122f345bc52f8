//! The placement groups that an OSD map gives to this OSD.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::waiters::Waiters;
use crate::messages::mgr::{PG_ACTIVE, PG_CLEAN, PG_INCOMPLETE, PG_UNDERSIZED};
use crate::messages::{PgId, PgMapping};

/// What this OSD is to a PG that it is a member of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PgRole {
    /// The pool calls for one copy, and no other OSD has one.
    Sole,
    /// No other OSD has a copy, but the pool calls for more than one.
    Undersized,
    /// This OSD is the primary, but that one is a member too, or may have objects from when it was.
    SharedWith(u32),
    /// Another OSD is the primary.
    Replica,
    /// The embedder peers, and so decides whether the PG is served.
    Peered,
}

impl PgRole {
    pub(crate) fn is_served(self) -> bool {
        matches!(self, Self::Sole | Self::Peered)
    }

    /// Returns the state to report to the manager. Only a PG's primary reports one.
    pub(crate) fn state(self) -> Option<u32> {
        match self {
            Self::Sole => Some(PG_ACTIVE | PG_CLEAN),
            Self::Undersized => Some(PG_UNDERSIZED | PG_INCOMPLETE),
            Self::SharedWith(_) => Some(PG_INCOMPLETE),
            Self::Replica | Self::Peered => None,
        }
    }
}

impl fmt::Display for PgRole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let advice = "give this OSD a CRUSH root and a pool of its own";
        match self {
            Self::Sole | Self::Peered => f.write_str("served"),
            Self::Undersized => {
                f.write_str("not served, since its pool calls for replicas: set its size to 1")
            }
            Self::SharedWith(osd) => {
                write!(f, "not served, since osd.{osd} may have its objects: {advice}")
            }
            Self::Replica => {
                write!(f, "not served, and its primary cannot peer with this OSD: {advice}")
            }
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct OwnPg {
    pub(crate) role: PgRole,
    pub(crate) mapping: PgMapping,
    /// The latest epoch in which the PG split or merged, or in which this OSD became its primary.
    pub(crate) resend_epoch: u32,
    /// Whether the store may have objects of this PG. The tracker shares the flag.
    pub(super) is_written: Arc<AtomicBool>,
}

impl OwnPg {
    /// Returns whether a client sends its requests of `epoch` again, once it has our map. The epoch 0
    /// is that of a client which keeps no map.
    pub(crate) fn has_changed_since(&self, epoch: u32) -> bool {
        (1..self.resend_epoch).contains(&epoch)
    }

    /// Records that a write to this PG has been admitted.
    pub(crate) fn mark_written(&self) {
        // The load keeps the workers from taking the cache line from each other.
        if !self.is_written.load(Ordering::Relaxed) {
            self.is_written.store(true, Ordering::SeqCst);
        }
    }
}

impl PartialEq for OwnPg {
    fn eq(&self, other: &Self) -> bool {
        (self.role, &self.mapping, self.resend_epoch)
            == (other.role, &other.mapping, other.resend_epoch)
            && Arc::ptr_eq(&self.is_written, &other.is_written)
    }
}

/// This is empty while the map does not show this process up. It is replaced only when it changes.
#[derive(Default)]
pub(crate) struct OwnPgs {
    pub(crate) by_id: BTreeMap<PgId, OwnPg>,
    /// The clients that wait for these PGs to change.
    pub(crate) waiters: Waiters,
}

impl OwnPgs {
    pub(super) fn new(by_id: BTreeMap<PgId, OwnPg>) -> Self {
        Self { by_id, waiters: Waiters::default() }
    }

    pub(crate) fn with_role(&self, role: PgRole) -> impl Iterator<Item = PgId> {
        self.by_id.iter().filter(move |(_, pg)| pg.role == role).map(|(id, _)| *id)
    }
}

//! The placement groups that an OSD map gives to this OSD.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::support::{Need, Support};
use super::waiters::Waiters;
use crate::osd::refusal::Refusals;
use crate::rados::pg::PgState;
use crate::rados::{PgId, PgMapping, Pool};

/// What this OSD is to a PG, which decides whether it serves the PG.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PgRole {
    /// This OSD is the primary of a pool with one copy, and no other OSD has objects of the PG.
    Sole,
    /// This OSD is a member, and its embedder peers. The embedder decides when the PG is active.
    Peered,
    /// This OSD is the primary, but the pool needs a feature that the service lacks.
    Declined(Need),
    /// This OSD is the primary, but the given OSD may hold objects of the PG. Serving it would need peering.
    SharedWith(u32),
    /// This OSD is the primary, but the only copy was in a store of the given OSD, and that store is gone.
    Lost(u32),
    /// This OSD has just become the primary. It serves the PG once no stock OSD turns out to hold it.
    Peering,
    /// Another OSD is the primary.
    Replica,
    /// This OSD is no member, but may have objects.
    Stray,
    /// The given OSD serves the PG, and would wait for ever to peer with this one. So this one stays down.
    Misplaced(u32),
}

impl PgRole {
    pub(crate) fn is_served(self) -> bool {
        matches!(self, Self::Sole | Self::Peered)
    }

    /// Returns what an operator should know of a PG of this pool, unless it is served in full.
    pub(crate) fn reason(self, pool: &Pool, support: Support) -> Option<String> {
        match self.is_served() {
            true => support.restriction_in(pool).map(String::from),
            false => Some(self.to_string()),
        }
    }

    /// Returns the state to report to the manager. Only a PG's primary reports one.
    pub(crate) fn state(self) -> Option<PgState> {
        match self {
            Self::Sole => Some(PgState::ACTIVE | PgState::CLEAN),
            Self::Declined(Need::Replicas) => Some(PgState::UNDERSIZED | PgState::INCOMPLETE),
            Self::Declined(_) | Self::SharedWith(_) | Self::Lost(_) => Some(PgState::INCOMPLETE),
            Self::Peering => Some(PgState::PEERING),
            Self::Peered | Self::Replica | Self::Stray | Self::Misplaced(_) => None,
        }
    }
}

impl fmt::Display for PgRole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let advice = "give this OSD a CRUSH root and a pool of its own";
        match self {
            Self::Sole | Self::Peered => f.write_str("served"),
            Self::Declined(need) => write!(f, "not served, since {need}"),
            Self::SharedWith(osd) => {
                write!(f, "not served, since osd.{osd} may have its objects: {advice}")
            }
            Self::Lost(osd) => write!(
                f,
                "not served, since its objects were lost with the store of osd.{osd}: give them up with `ceph osd force-create-pg`, or make a new pool"
            ),
            Self::Peering => f.write_str("not served until other OSDs have said what they hold"),
            Self::Replica => f.write_str("not served here, since another OSD is its primary"),
            Self::Stray => {
                f.write_str("placed on other OSDs, although this one may have its objects")
            }
            Self::Misplaced(osd) => {
                write!(f, "shared with osd.{osd}, which cannot peer with this OSD: {advice}")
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
    /// Returns whether the PG has split or moved since a request's epoch. The client then sends that request
    /// again once it has our map. A client that keeps no map has the epoch 0, and never does.
    pub(crate) fn has_changed_since(&self, epoch: u32) -> bool {
        (1..self.resend_epoch).contains(&epoch)
    }

    /// Records that a write to this PG has been admitted.
    pub(crate) fn mark_written(&self) {
        // Storing on every write would make the workers contend for this cache line.
        if !self.is_written.load(Ordering::SeqCst) {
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

/// This OSD's PGs. Views share one of these for as long as no PG changes. While the map does not show this
/// process up, it has only the PGs in which the OSD is misplaced.
#[derive(Default)]
pub(crate) struct OwnPgs {
    pub(crate) by_id: BTreeMap<PgId, OwnPg>,
    /// The clients that wait for these PGs to change.
    pub(crate) waiters: Waiters,
    /// How often a PG has ceased to be served here.
    pub(crate) interruptions: u32,
}

impl OwnPgs {
    /// Returns the PGs for the next view. If they differ from these, each client that waits for a PG loses its
    /// connection, so that it sends its requests again.
    pub(crate) fn change_to(
        self: &Arc<Self>,
        by_id: BTreeMap<PgId, OwnPg>,
        refusals: &Refusals,
    ) -> Arc<Self> {
        if by_id == self.by_id {
            return self.clone();
        }
        self.waiters.release(refusals);
        let goes_on = |id, old: &OwnPg| {
            by_id.get(id).is_some_and(|new: &OwnPg| {
                (new.role, new.mapping.acting_primary) == (old.role, old.mapping.acting_primary)
            })
        };
        let is_interrupted =
            self.by_id.iter().any(|(id, old)| old.role.is_served() && !goes_on(id, old));
        let interruptions = self.interruptions.wrapping_add(is_interrupted.into());
        Arc::new(Self { by_id, waiters: Waiters::default(), interruptions })
    }

    /// Returns the PGs of which this OSD is known to have all objects, without any peering.
    pub(crate) fn complete(&self) -> impl Iterator<Item = PgId> {
        let is_complete = |role| matches!(role, PgRole::Sole | PgRole::Declined(_));
        self.by_id.iter().filter(move |(_, pg)| is_complete(pg.role)).map(|(id, _)| *id)
    }

    /// Returns a PG in which the OSD is misplaced, so that it must stay down.
    pub(crate) fn misplaced(&self) -> Option<(PgId, PgRole)> {
        let mut roles = self.by_id.iter().map(|(id, pg)| (*id, pg.role));
        roles.find(|(_, role)| matches!(role, PgRole::Misplaced(_)))
    }
}

/// What the OSD's PGs need from the cluster at one epoch.
#[derive(Default)]
pub(crate) struct Duties {
    /// The `pg_temp` that some PGs should have: the OSD that has their objects, or none any more.
    pub(crate) pg_temps: BTreeMap<PgId, Option<u32>>,
    /// The OSDs to ask about their copies of PGs whose primary this OSD is.
    pub(crate) queries: Vec<(u32, PgId)>,
    /// The OSDs that share a PG with this one, and of which the monitors must be asked whether they peer.
    /// Each has its `up_from`.
    pub(crate) strangers: BTreeSet<(u32, u32)>,
    /// The PGs whose lost objects an operator has given up, each with the epoch of that.
    pub(crate) given_up: BTreeMap<PgId, u32>,
    /// Whether the OSD is misplaced, or may turn out to be. It must not raise its `up_thru` then. That would
    /// tell the PGs' next primaries that it may have taken writes, and they would wait for it.
    pub(crate) is_contested: bool,
}

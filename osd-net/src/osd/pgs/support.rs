//! What a service can do beyond plain objects, and what a pool needs of it.

use std::fmt;

use crate::rados::Pool;

/// The features of a [`Service`](crate::osd::Service) that Ceph's daemons take for granted. The default
/// has none of them.
///
/// Those daemons do not survive an `EOPNOTSUPP`: an MDS aborts on it. So the OSD declines a pool that needs
/// more than its service supports. Such a pool's PGs are `incomplete`, its requests wait, and the admin
/// command `pgs`, the log and the cluster's log say why.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Support {
    pub(crate) snapshots: bool,
    pub(crate) cephfs: bool,
    tiering: bool,
    pub(crate) growth_check: bool,
    /// There is no service at all, as with `Requests::none`.
    is_replica_only: bool,
}

impl Support {
    pub(crate) fn replica_only() -> Self {
        Self { is_replica_only: true, ..Self::default().with_cephfs() }
    }

    /// The service keeps an object's old state for each snapshot of a write's
    /// [`snap_context`](crate::osd::Request::snap_context), reads from snapshots, and
    /// [trims](crate::osd::Service::trim_snapshots) them.
    #[must_use]
    pub fn with_snapshots(self) -> Self {
        Self { snapshots: true, ..self }
    }

    /// The service performs every operation of CephFS, with its truncations and omaps. That includes
    /// snapshots, since any of a file system's users can make one. Without this, an MDS and the readers
    /// and writers of files get no answer. The pool's other clients are served.
    #[must_use]
    pub fn with_cephfs(self) -> Self {
        Self { cephfs: true, ..self.with_snapshots() }
    }

    /// The service promotes and flushes objects as a cache tier, and performs the copies that one asks of
    /// its base pool.
    #[must_use]
    pub fn with_tiering(self) -> Self {
        Self { tiering: true, ..self }
    }

    /// The service obeys [`Request::may_grow`](crate::osd::Request::may_grow). Without this, a full pool
    /// refuses every write of data, even one that replaces as much.
    #[must_use]
    pub fn with_growth_check(self) -> Self {
        Self { growth_check: true, ..self }
    }

    /// Returns a feature that the pool needs and the service lacks.
    pub(super) fn lacks_for(self, pool: &Pool) -> Option<Need> {
        let needs = [
            (self.is_replica_only, Need::Primary),
            (pool.is_tiered && !self.tiering, Need::Tiering),
            (!pool.snap_context.snapshots.is_empty() && !self.snapshots, Need::Snapshots),
        ];
        needs.into_iter().find_map(|(is_lacking, need)| is_lacking.then_some(need))
    }

    /// Returns what the clients of a pool that is served may still be refused.
    pub(super) fn restriction_in(self, pool: &Pool) -> Option<&'static str> {
        if pool.belongs_to_cephfs() && !self.cephfs {
            return Some(
                "not served to CephFS, which this OSD does not support: give the file system another pool",
            );
        }
        (pool.has_self_managed_snaps() && !self.snapshots).then_some(
            "served without snapshots, so a write to an rbd image that has one fails: remove that snapshot",
        )
    }
}

/// The reason why a pool is declined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    Primary,
    Replicas,
    Tiering,
    /// Only writes need this, so the heads of the objects can still be read.
    Snapshots,
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Primary => "this OSD can only be a replica: give it a primary affinity of 0",
            Self::Replicas => "its pool calls for replicas: use a replicated pool of size 1",
            Self::Tiering => {
                "its pool is a cache tier or has one, which this OSD does not support: undo that with `ceph osd tier`"
            }
            Self::Snapshots => {
                "its pool has a snapshot, which this OSD does not support: writes wait until `rados rmsnap`"
            }
        })
    }
}

//! [`PgEvent`].

use std::sync::Arc;

use crate::EntityName;
use crate::rados::pg::{Interval, PgMessage};
use crate::rados::{OsdMap, PgId};

/// What [`OsdBuilder::on_pg_event`](crate::OsdBuilder::on_pg_event) is told.
///
/// A PG is this OSD's from when the OSD is in its up set or its acting set. It stays so as a *stray* after it has
/// [left](Self::Left), until its primary sends a [`Remove`](crate::pg::Remove). For each epoch, the events come in the
/// order of the variants here, except that the PGs which split off begin their interval after their `Split`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum PgEvent {
    /// The PG's pool has been deleted.
    Deleted(PgId),
    /// Some PGs have become a part of another, and at least one of them all was this OSD's. The target now is.
    Merge {
        /// The PG that goes on.
        target: PgId,
        /// The PGs that have ceased to exist.
        sources: Vec<PgId>,
        /// The first map without them.
        map: Arc<OsdMap>,
    },
    /// A PG begins an interval, or becomes this OSD's.
    Interval(Interval),
    /// The OSD is no member of the PG in the interval that has just begun, and was one before.
    Left(PgId),
    /// A PG has given some of its objects to new ones, which are this OSD's too.
    Split {
        /// The PG that goes on.
        parent: PgId,
        /// The new PGs.
        children: Vec<PgId>,
        /// The first map with them.
        map: Arc<OsdMap>,
    },
    /// This is the newest map, it shows the OSD up, and all its events have been given. Now is the time to notify
    /// primaries and to ask the monitors for what the PGs need. An OSD that is behind skips this for the older maps.
    MapActive(Arc<OsdMap>),
    /// A message has come from an OSD, a monitor or the manager. Its map has been active, and it is not stale.
    Message {
        /// The sender, whose key has proved this name.
        from: EntityName,
        /// The message.
        message: PgMessage,
    },
}

//! Which PG a message is for, which map it needs, and when it is too old to be acted on.

use super::messages::PgMessage;
use crate::EntityType;
use crate::rados::maps::OsdMap;
use crate::rados::pg_id::PgId;

/// The rule by which a message is stale.
enum Rule {
    /// It belongs to the round of peering that had begun by this epoch. This is Ceph's `old_peering_msg`.
    Round(u32),
    /// It belongs to the round of its own epoch, and its sender must have stayed up. This is `can_discard_replica_op`.
    Op,
    /// It is of a monitor or the manager, or is for those.
    Never,
}

impl PgMessage {
    fn route(&self) -> (Option<PgId>, u32, Rule) {
        let round = |pg, epoch: u32, first: u32| (Some(pg), epoch, Rule::Round(first.min(epoch)));
        let op = |pg, epoch| (Some(pg), epoch, Rule::Op);
        match self {
            Self::Query(it) => round(it.pgid.pg, it.query.epoch_sent, it.query.epoch_sent),
            Self::Notify(it) => round(it.pgid.pg, it.notify.epoch_sent, it.notify.query_epoch),
            Self::Log(it) => round(it.info.pg, it.map_epoch, it.query_epoch),
            Self::Info(it) => round(it.pgid.pg, it.map_epoch, it.min_epoch),
            Self::Trim(it) => round(it.pg, it.map_epoch, it.map_epoch),
            Self::Remove(it) => (None, it.map_epoch, Rule::Round(it.map_epoch)),
            Self::Lease(it) => round(it.pgid.pg, it.map_epoch, it.map_epoch),
            Self::LeaseAck(it) => round(it.pgid.pg, it.map_epoch, it.map_epoch),
            Self::RecoveryReserve(it) => round(it.pg, it.query_epoch, it.query_epoch),
            Self::BackfillReserve(it) => round(it.pg, it.query_epoch, it.query_epoch),
            Self::Scan(it) => round(it.pg, it.map_epoch, it.query_epoch),
            Self::Backfill(it) => round(it.pg, it.map_epoch, it.query_epoch),
            Self::RepOp(it) => op(it.pgid.pg, it.map_epoch),
            Self::RepOpReply(it) => op(it.pgid.pg, it.map_epoch),
            Self::UpdateLogMissing(it) => op(it.pgid.pg, it.map_epoch),
            Self::UpdateLogMissingReply(it) => op(it.pgid.pg, it.map_epoch),
            Self::Pct(it) => op(it.pgid.pg, it.map_epoch),
            Self::Push(it) => op(it.pg, it.map_epoch),
            Self::PushReply(it) => op(it.pg, it.map_epoch),
            Self::Pull(it) => op(it.pg, it.map_epoch),
            Self::RecoveryDelete(it) => op(it.pgid.pg, it.map_epoch),
            Self::RecoveryDeleteReply(it) => op(it.pg, it.map_epoch),
            Self::BackfillRemove(it) => op(it.pgid.pg, it.map_epoch),
            Self::ScrubReserve(it) => op(it.pgid.pg, it.map_epoch),
            Self::RepScrub(it) => op(it.pg, it.map_epoch),
            Self::RepScrubMap(it) => op(it.pgid.pg, it.map_epoch),
            Self::ErasureCoded(it) => op(it.pgid.pg, it.map_epoch),
            Self::Create(it) => (None, it.map_epoch, Rule::Never),
            Self::Scrub(it) => (None, it.map_epoch, Rule::Never),
            Self::ForceRecovery(_) | Self::ReadyToMerge(_) | Self::GetPurgedSnaps(_) => {
                (None, 0, Rule::Never)
            }
            Self::PurgedSnaps(_) | Self::ClusterLog(_) => (None, 0, Rule::Never),
        }
    }

    /// Returns the PG that the message is about, if it is about exactly one and passes between OSDs.
    pub fn pg(&self) -> Option<PgId> {
        self.route().0
    }

    /// Returns the epoch of the map that the receiver must have first. It is 0 if there is none.
    pub fn map_epoch(&self) -> u32 {
        self.route().1
    }

    /// Returns whether the message can be the first about its PG in an interval.
    pub(crate) fn may_begin_peering(&self) -> bool {
        matches!(self, Self::Query(_) | Self::Notify(_))
    }

    /// Returns whether an OSD takes this message from a daemon of this type.
    pub(crate) fn may_come_from(&self, sender: EntityType) -> bool {
        match self {
            Self::Create(_) | Self::PurgedSnaps(_) => sender == EntityType::MON,
            Self::Scrub(_) | Self::ForceRecovery(_) => {
                [EntityType::MON, EntityType::MGR].contains(&sender)
            }
            _ => sender == EntityType::OSD && !matches!(self.route().2, Rule::Never),
        }
    }

    /// Returns whether the message of this OSD still holds, by a map that is at least as new as its own. `reset_of` gives
    /// the epoch in which a PG last began to peer here. A [`Remove`](super::Remove) loses the PGs for which it does not.
    pub(crate) fn keep_current(
        &mut self,
        sender: u32,
        map: &OsdMap,
        reset_of: impl Fn(PgId) -> u32,
    ) -> bool {
        let (pg, epoch, rule) = self.route();
        debug_assert!(epoch <= map.epoch(), "a message waits for its map first");
        let holds_since = |pg: PgId, first| {
            map.pool(pg.pool).is_some_and(|pool| pg.seed < pool.pg_num) && reset_of(pg) <= first
        };
        if let Self::Remove(remove) = self {
            remove.pgs.retain(|it| holds_since(it.pg, epoch));
            return !remove.pgs.is_empty();
        }
        match (pg, rule) {
            (Some(pg), Rule::Round(first)) => holds_since(pg, first),
            (Some(pg), _) => {
                holds_since(pg, epoch)
                    && map.osd(sender).is_some_and(|it| it.up && it.down_at < epoch)
            }
            (None, _) => true,
        }
    }
}

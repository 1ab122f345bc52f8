//! Decides what this OSD is to each PG, and what its PGs need from the cluster.
//!
//! An OSD that does not peer can neither send objects nor take them. Two rules follow from that:
//!
//! - A PG stays where its objects are, with a `pg_temp`, wherever CRUSH or the balancer places it.
//! - A stock primary waits for every member that is up. So if CRUSH makes this OSD a member of a PG that
//!   lives on an OSD which peers, this one is *misplaced*, and stays down until that is undone.

use std::collections::BTreeMap;

use super::history::History;
use super::own::{Duties, OwnPg, PgRole};
use super::support::Need;
use super::tracker::{PgTracker, Turns};
use crate::rados::osd_state::StoreKind;
use crate::rados::{OsdMap, PgId, PgMapping, Pool};

impl PgTracker {
    /// Returns this OSD's PGs in `map`, which must be the last one that was taken in.
    pub(crate) async fn assess(&self, map: &OsdMap) -> (BTreeMap<PgId, OwnPg>, Duties) {
        let mut assessment = Assessment { tracker: self, map, duties: Duties::default() };
        let pgs = if self.osd.is_up_in(map) {
            assessment.while_up().await
        } else if self.osd.has_own_peering {
            BTreeMap::new()
        } else {
            assessment.while_down().await
        };
        debug_assert!(pgs.iter().all(|(id, pg)| self.is_consistent(*id, pg, map)));
        (pgs, assessment.duties)
    }

    /// Checks the invariants of a PG's role. Above all, no PG is served that another OSD may have.
    fn is_consistent(&self, id: PgId, pg: &OwnPg, map: &OsdMap) -> bool {
        let (whoami, history) = (self.osd.id, &self.pools[&id.pool][&id]);
        let is_primary = self.osd.is_up_in(map) && pg.mapping.acting_primary == Some(whoami);
        let is_member = pg.mapping.has(whoami);
        let fits_role = match pg.role {
            PgRole::Sole | PgRole::Peering => {
                let is_whole = history.lost.is_none() || self.osd.store == StoreKind::Null;
                is_primary && is_whole && history.holders.is_empty()
            }
            PgRole::Declined(_) | PgRole::Lost(_) => is_primary,
            PgRole::SharedWith(other) => is_primary && other != whoami,
            PgRole::Peered => is_member && self.osd.has_own_peering,
            PgRole::Replica => is_member && !is_primary,
            PgRole::Stray => !is_member,
            PgRole::Misplaced(other) => is_member && other != whoami,
        };
        fits_role && pg.resend_epoch <= map.epoch()
    }

    fn pools<'a>(
        &'a self,
        map: &'a OsdMap,
    ) -> impl Iterator<Item = (&'a Pool, &'a BTreeMap<PgId, History>)> {
        self.pools.iter().filter_map(|(id, pgs)| Some((map.pool(*id)?, pgs)))
    }
}

struct Assessment<'a> {
    tracker: &'a PgTracker,
    map: &'a OsdMap,
    duties: Duties,
}

fn own_pg(role: PgRole, mapping: PgMapping, history: &History) -> OwnPg {
    let (resend_epoch, is_written) = (history.resend_epoch, history.is_written.clone());
    OwnPg { role, mapping, resend_epoch, is_written }
}

impl Assessment<'_> {
    /// Returns the PGs in which this OSD would be misplaced if it booted now.
    async fn while_down(&mut self) -> BTreeMap<PgId, OwnPg> {
        let (whoami, mut own, mut turns) = (self.tracker.osd.id, BTreeMap::new(), Turns::new());
        let booted = self.map.after_boot_of(whoami);
        for (pool, histories) in self.tracker.pools(&booted) {
            for (pg, mapping) in booted.pg_mappings(pool) {
                if let (Ok(mapping), Some(history)) = (mapping, histories.get(&pg))
                    && mapping.has(whoami)
                    && let Some(osd) = self.blocked_osd(&mapping, history)
                {
                    own.insert(pg, own_pg(PgRole::Misplaced(osd), mapping, history));
                }
                turns.yield_if_due().await;
            }
        }
        own
    }

    async fn while_up(&mut self) -> BTreeMap<PgId, OwnPg> {
        let (mut own, mut turns) = (BTreeMap::new(), Turns::new());
        for (pool, histories) in self.tracker.pools(self.map) {
            for (pg, history) in histories {
                self.duties.given_up.extend(history.given_up_at.map(|epoch| (*pg, epoch)));
                if let Some(mapping) = &history.mapping
                    && let Some(role) = self.role(*pg, pool, mapping, history)
                {
                    own.insert(*pg, own_pg(role, mapping.clone(), history));
                }
                turns.yield_if_due().await;
            }
        }
        if own.values().any(|pg| matches!(pg.role, PgRole::Misplaced(_))) {
            self.duties.is_contested = true;
            self.hand_back(&own);
        }
        if self.duties.is_contested {
            // A contested OSD does not raise its `up_thru`. A PG's next primary would then not know of writes
            // that were taken here, so no PG is served whose interval began after that `up_thru`.
            let up_thru = self.map.osd(self.tracker.osd.id).map_or(0, |info| info.up_thru);
            let is_new = |pg: &&mut OwnPg| pg.role == PgRole::Sole && pg.resend_epoch > up_thru;
            own.values_mut().filter(is_new).for_each(|pg| pg.role = PgRole::Peering);
        }
        own
    }

    /// Returns `None` if this OSD has nothing to do with the PG.
    fn role(
        &mut self,
        pg: PgId,
        pool: &Pool,
        mapping: &PgMapping,
        history: &History,
    ) -> Option<PgRole> {
        let PgTracker { osd, support, .. } = self.tracker;
        let is_member = mapping.has(osd.id);
        let is_primary = mapping.acting_primary == Some(osd.id);
        let lack = support.lacks_for(pool).filter(|_| is_primary);
        if osd.has_own_peering {
            return is_member.then(|| lack.map_or(PgRole::Peered, PgRole::Declined));
        }
        let keeps_objects = osd.store != StoreKind::Null;
        if keeps_objects {
            self.keep_with_its_objects(pg, pool, mapping, history);
        }
        if !is_member {
            return (keeps_objects && !history.is_empty_here()).then_some(PgRole::Stray);
        }
        if let Some(other) = self.blocked_osd(mapping, history) {
            return Some(PgRole::Misplaced(other));
        }
        if !is_primary {
            return Some(PgRole::Replica);
        }
        if let Some(other) = history.holders.keys().next() {
            self.ask_holders(pg, pool, history);
            return Some(PgRole::SharedWith(*other));
        }
        let has_replicas = pool.size > 1 || pool.is_erasure_coded;
        Some(match history.lost.filter(|_| keeps_objects) {
            Some((_, osd)) => PgRole::Lost(osd),
            None if has_replicas => PgRole::Declined(Need::Replicas),
            None => lack.map_or(PgRole::Sole, PgRole::Declined),
        })
    }

    /// Asks for a `pg_temp` that keeps a PG here, while its objects are here and CRUSH places it elsewhere.
    /// Asks to remove that once the PG is empty.
    fn keep_with_its_objects(
        &mut self,
        pg: PgId,
        pool: &Pool,
        mapping: &PgMapping,
        history: &History,
    ) {
        let whoami = Some(self.tracker.osd.id);
        let (is_here, has_pg_temp) = (mapping.acting == [whoami], self.map.has_pg_temp(pg));
        // Another OSD's `pg_temp` is left alone. If both had objects, they would replace each other's for ever.
        if history.is_ours() && !is_here && !has_pg_temp && !pool.is_erasure_coded {
            self.duties.pg_temps.insert(pg, whoami);
        } else if history.is_empty_here() && is_here && has_pg_temp {
            self.duties.pg_temps.insert(pg, None);
        }
    }

    /// Returns an OSD that serves the PG and peers, and that this OSD's membership would therefore block.
    fn blocked_osd(&mut self, mapping: &PgMapping, history: &History) -> Option<u32> {
        if history.is_ours() && self.tracker.osd.store != StoreKind::Null {
            return None;
        }
        let holders = history.holders.iter().filter(|(_, it)| it.has_objects).map(|(osd, _)| *osd);
        let mut blocked = None;
        for osd in mapping.acting_members().chain(holders) {
            match self.peers(osd) {
                Some(true) => blocked = blocked.or(Some(osd)),
                Some(false) => {}
                None => self.duties.is_contested = true,
            }
        }
        blocked
    }

    /// Asks the former members of a PG, whose primary this OSD is, whether they have objects.
    fn ask_holders(&mut self, pg: PgId, pool: &Pool, history: &History) {
        for (osd, holder) in &history.holders {
            if self.map.is_up(*osd)
                && !(holder.has_objects || history.is_acting(*osd) || pool.is_erasure_coded)
            {
                let may_ask = !pool.has_split_off_at(pg, self.map.epoch());
                self.duties.queries.extend(may_ask.then_some((*osd, pg)));
                self.duties.is_contested |= self.peers(*osd) != Some(false) && !history.is_ours();
            }
        }
    }

    /// Returns whether another OSD is up and peers. If its kind is unknown, this adds it to the strangers.
    fn peers(&mut self, osd: u32) -> Option<bool> {
        let other = self.map.osd(osd).filter(|info| info.up && osd != self.tracker.osd.id);
        let Some(info) = other else { return Some(false) };
        let known = self.tracker.peering_osds.get(&osd).filter(|it| it.0 == info.up_from);
        if known.is_none() {
            self.duties.strangers.insert((osd, info.up_from));
        }
        known.map(|(_, peers)| *peers)
    }

    /// Gives each PG that has just moved here a `pg_temp` of its former primary. It would have no OSD at all
    /// once this one is down.
    fn hand_back(&mut self, own: &BTreeMap<PgId, OwnPg>) {
        let whoami = Some(self.tracker.osd.id);
        for (id, pg) in own.iter().filter(|(_, pg)| pg.mapping.acting == [whoami]) {
            let history = &self.tracker.pools[&id.pool][id];
            let former = match pg.role {
                PgRole::Misplaced(osd) => Some(osd),
                _ => history.other_primary.filter(|osd| self.map.is_up(*osd)),
            };
            if former.is_some() && !history.is_ours() {
                self.duties.pg_temps.insert(*id, former);
            }
        }
    }
}

//! Computes which OSDs hold a placement group.
//!
//! 1. CRUSH chooses them, and the *upmap* entries change that choice.
//! 2. Those that are up make the *up set*. Primary affinity chooses its primary.
//! 3. The *acting set* is the same, unless `pg_temp` or `primary_temp` says otherwise. Those name
//!    the OSDs that serve the PG while its data moves to the up set.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::osd_info::{FULL_AFFINITY, OsdInfo};
use super::osd_map::OsdMap;
use super::pool::Pool;
use crate::DecodeError;
use crate::rados::crush::{CrushError, CrushMap, Input, hash2};
use crate::rados::error::{ClusterError, ClusterErrorKind};
use crate::rados::pg_id::PgId;

/// This marks a position without an OSD.
pub(crate) const CRUSH_ITEM_NONE: i32 = i32::MAX;

/// The OSDs of a placement group at one epoch.
///
/// In an erasure-coded pool each position is a shard, and is `None` if no OSD that is up has it. The
/// lists of a replicated pool have no such gaps.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PgMapping {
    /// The OSDs that should hold the PG.
    pub up: Vec<Option<u32>>,
    /// The primary among those.
    pub up_primary: Option<u32>,
    /// The OSDs that serve the PG now. They differ from `up` while its data moves.
    pub acting: Vec<Option<u32>>,
    /// The OSD to which clients send their requests.
    pub acting_primary: Option<u32>,
}

impl PgMapping {
    /// Returns whether an OSD is a member: in the up set, or in the acting set.
    pub fn has(&self, osd: u32) -> bool {
        self.members().any(|member| member == osd)
    }

    /// Returns the OSDs of the up set and of the acting set. One that is in both comes twice.
    pub(crate) fn members(&self) -> impl Iterator<Item = u32> {
        self.up.iter().flatten().copied().chain(self.acting_members())
    }

    /// Returns the OSDs that may take the PG's writes. The primary may come twice.
    pub(crate) fn acting_members(&self) -> impl Iterator<Item = u32> {
        self.acting.iter().chain([&self.acting_primary]).flatten().copied()
    }
}

/// The reason why a PG cannot be placed.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum PlacementError {
    #[error("the map has no such PG")]
    NoPg,
    #[error("there is no CRUSH map")]
    NoCrushMap,
    #[error("the CRUSH map cannot be read: {0}")]
    UnreadableCrushMap(DecodeError),
    #[error("CRUSH rule {0}: {1}")]
    Rule(u8, CrushError),
}

impl OsdMap {
    /// Computes the OSDs of a placement group, as `ceph pg map` does.
    ///
    /// # Errors
    /// Fails if the map has no such PG, or if its placement needs something that this release does
    /// not know. The result is never a guess.
    pub fn pg_mapping(&self, pg: PgId) -> Result<PgMapping, ClusterError> {
        self.place(pg).map_err(|why| self.cannot_place(pg, &why))
    }

    /// Places each PG of a pool. Once the rule has reached its limit on work, the later PGs fail
    /// without a run, since each could take as long.
    pub(crate) fn pg_mappings(
        &self,
        pool: &Pool,
    ) -> impl Iterator<Item = (PgId, Result<PgMapping, ClusterError>)> {
        let mut endless_rule = None;
        pool.pgs().map(move |pg| {
            let mapping = endless_rule.clone().map_or_else(|| self.place(pg), Err);
            if let Err(why @ PlacementError::Rule(_, CrushError::TooMuchWork)) = &mapping {
                endless_rule = Some(why.clone());
            }
            (pg, mapping.map_err(|why| self.cannot_place(pg, &why)))
        })
    }

    fn cannot_place(&self, pg: PgId, why: &PlacementError) -> ClusterError {
        let text = format!("PG {pg} cannot be placed at epoch {}: {why}", self.epoch);
        ClusterErrorKind::Placement.because(text)
    }

    /// Returns the OSDs that may get a PG of this pool, whatever their weights and states. This is
    /// far cheaper than to place every PG.
    pub(crate) fn candidates(&self, pool: &Pool) -> BTreeSet<u32> {
        let (pgs, overrides) =
            (PgId::new(pool.id, 0)..=PgId::new(pool.id, u32::MAX), &self.overrides);
        let lists =
            overrides.pg_upmap.range(pgs.clone()).chain(overrides.pg_temp.range(pgs.clone()));
        let replacements = overrides.pg_upmap_items.range(pgs.clone()).flat_map(|(_, pairs)| pairs);
        let primaries = overrides.primary_temp.range(pgs).map(|(_, osd)| osd);
        let named =
            lists.flat_map(|(_, osds)| osds).chain(replacements.map(|(_, to)| to)).chain(primaries);
        let by_rule =
            self.crush().map(|crush| crush.osds_of_rule(pool.crush_rule)).unwrap_or_default();
        named.map(|osd| *osd as u32).chain(by_rule).filter(|id| self.osd(*id).is_some()).collect()
    }

    /// Returns whether each PG of this pool is certain to have the same OSDs in `other`.
    pub(crate) fn places_like(&self, other: &Self, pool: &Pool) -> bool {
        let osd_key = |osd: &Arc<OsdInfo>| (osd.state(), osd.up_from, osd.primary_affinity);
        matches!((&self.crush, &other.crush), (Some(Ok(ours)), Some(Ok(theirs))) if Arc::ptr_eq(ours, theirs))
            && other
                .pool(pool.id)
                .is_some_and(|theirs| theirs.placement_key() == pool.placement_key())
            && self.osds.iter().map(osd_key).eq(other.osds.iter().map(osd_key))
            && (&self.reweights, &self.overrides) == (&other.reweights, &other.overrides)
    }

    /// Returns the CRUSH map, or the reason why nothing can be placed.
    pub(crate) fn crush(&self) -> Result<&CrushMap, PlacementError> {
        let crush = self.crush.as_ref().ok_or(PlacementError::NoCrushMap)?.as_deref();
        crush.map_err(|error| PlacementError::UnreadableCrushMap(error.clone()))
    }

    fn place(&self, pg: PgId) -> Result<PgMapping, PlacementError> {
        let pool = self.pool(pg.pool).filter(|pool| pg.seed < pool.pg_num);
        let pool = pool.ok_or(PlacementError::NoPg)?;
        let x = pool.crush_input(pg.seed);
        let mut chosen = self.run_crush(pool, x)?;
        self.apply_upmaps(pg, &mut chosen);

        let mut up = self.keep_up(pool, &chosen);
        let up_primary = self.choose_primary(pool, x, &mut up);

        let temp = self.overrides.pg_temp.get(&pg).map(|temp| self.keep_up(pool, temp));
        let (acting, first) = match temp.filter(|temp| !temp.is_empty()) {
            Some(temp) => (pool.in_shard_order(&temp), temp.into_iter().flatten().next()),
            None => (up.clone(), up_primary),
        };
        let primary_temp = self.overrides.primary_temp.get(&pg);
        let acting_primary = primary_temp.map_or(first, |osd| u32::try_from(*osd).ok());
        Ok(PgMapping { up, up_primary, acting, acting_primary })
    }

    /// Returns the OSDs that the pool's rule chooses, as far as they exist.
    fn run_crush(&self, pool: &Pool, x: u32) -> Result<Vec<i32>, PlacementError> {
        let chosen = Input::new(self.crush()?, x, pool.id, &self.reweights)
            .run_rule(pool.crush_rule, pool.size);
        let chosen = chosen.map_err(|error| PlacementError::Rule(pool.crush_rule, error))?;
        let existing =
            chosen.into_iter().map(|item| item.filter(|id| self.osd(*id as u32).is_some()));
        Ok(close_gaps(pool, existing).map(|osd| osd.unwrap_or(CRUSH_ITEM_NONE)).collect())
    }

    /// An entry that would move a PG to an OSD that is out has no effect.
    fn apply_upmaps(&self, pg: PgId, osds: &mut Vec<i32>) {
        let reweight = |osd: i32| self.reweights.get(osd as u32 as usize).copied();
        let is_out = |osd: &i32| reweight(*osd) == Some(0);
        if let Some(all) = self.overrides.pg_upmap.get(&pg) {
            // Ceph then skips the PG's other entries too.
            if all.iter().any(is_out) {
                return;
            }
            osds.clone_from(all);
        }
        for (from, to) in self.overrides.pg_upmap_items.get(&pg).into_iter().flatten() {
            if !is_out(to)
                && !osds.contains(to)
                && let Some(osd) = osds.iter_mut().find(|osd| *osd == from)
            {
                *osd = *to;
            }
        }
        if let Some(primary) = self.overrides.pg_upmap_primaries.get(&pg)
            && reweight(*primary).is_some_and(|reweight| reweight > 0)
            && let Some(position) = osds.iter().position(|osd| osd == primary)
        {
            osds.swap(0, position);
        }
    }

    fn keep_up(&self, pool: &Pool, osds: &[i32]) -> Vec<Option<u32>> {
        let up = osds.iter().map(|osd| Some(*osd as u32).filter(|id| self.is_up(*id)));
        close_gaps(pool, up).collect()
    }

    /// Returns the first OSD whose primary affinity accepts this PG, or else the very first. In a
    /// replicated pool, that OSD also moves to the front.
    fn choose_primary(&self, pool: &Pool, x: u32, up: &mut [Option<u32>]) -> Option<u32> {
        let accepts = |id: u32| {
            let affinity = self.osd(id).map_or(FULL_AFFINITY, |osd| osd.primary_affinity);
            hash2([x, id]) >> 16 < affinity
        };
        let willing = up.iter().position(|osd| osd.is_some_and(accepts));
        let position = willing.or_else(|| up.iter().position(Option::is_some))?;
        let primary = up[position];
        if !pool.is_erasure_coded {
            up[..=position].rotate_right(1);
        }
        primary
    }
}

/// Drops the positions without an OSD, unless each position stands for a shard.
fn close_gaps<T>(
    pool: &Pool,
    osds: impl Iterator<Item = Option<T>>,
) -> impl Iterator<Item = Option<T>> {
    osds.filter(|osd| osd.is_some() || pool.is_erasure_coded)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Encodes a CRUSH map whose only bucket contains itself.
    fn cyclic_crush_map() -> Vec<u8> {
        let magic_and_counts: &[i32] = &[0x1_0000, 1, 1, 1];
        let straw2_bucket = &[5, -1, 5 << 16 | 1, 0x1_0000, 1, -1, 0x1_0000];
        let take_choose_and_emit = &[1, 3, 1 << 8, 1, -1, 0, 2, 0, 0, 4, 0, 0];
        let words = [magic_and_counts, straw2_bucket, take_choose_and_emit].concat();
        let empty_names_tunables_and_classes = [0; 51];
        words
            .into_iter()
            .flat_map(i32::to_le_bytes)
            .chain(empty_names_tunables_and_classes)
            .collect()
    }

    /// A run for each of these PGs would take hours.
    #[test]
    fn a_rule_that_does_not_end_runs_once_for_a_whole_pool() {
        let mut map = OsdMap::default();
        map.pools.push(Pool::replicated(1, "pool", 1));
        map.pools[0].pg_num = 1 << 16;
        map.set_crush(&cyclic_crush_map().into());
        let errors: Vec<_> =
            map.pg_mappings(&map.pools[0]).map(|(_, it)| it.unwrap_err().to_string()).collect();
        assert_eq!(errors.len(), 1 << 16);
        assert!(errors.iter().all(|error| error.contains("look for a cycle")), "{}", errors[0]);
        assert!(errors[0xffff].starts_with("PG 1.ffff cannot be placed"), "{}", errors[0xffff]);
    }
}

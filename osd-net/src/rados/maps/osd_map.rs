//! [`OsdMap`], and the calls that read it.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use osd_net_msgr::wire::codec::Decoder;

use super::blocklist::Blocklist;
use super::osd_info::{AUTOOUT, EXISTS, NEW, NOUP, OsdInfo, UP};
use super::pool::Pool;
use super::recent::RecentIncrementals;
use crate::rados::Uuid;
use crate::rados::crush::CrushMap;
use crate::rados::interval_set::IntervalSet;
use crate::rados::pg_id::PgId;
use crate::{DecodeError, EntityAddr};

/// A map with more OSD ids is refused. Ceph's own default limit is 10,000.
const MAX_OSDS: usize = 1 << 18;

/// The reweight of an OSD that keeps all its PGs, `CEPH_OSD_IN`.
pub(crate) const FULL_REWEIGHT: u32 = 0x1_0000;

// These are Ceph's `CEPH_OSDMAP_*`.
pub(crate) const FLAG_PAUSE_READS: u32 = 1 << 2;
pub(crate) const FLAG_PAUSE_WRITES: u32 = 1 << 3;
pub(crate) const FLAG_NOUP: u32 = 1 << 5;
pub(crate) const FLAG_SORTBITWISE: u32 = 1 << 15;
pub(crate) const FLAG_RECOVERY_DELETES: u32 = 1 << 19;

/// The cluster's OSDs, pools and placement at one epoch: the part of Ceph's `OSDMap` that a network
/// needs. The default value is an empty map at epoch 0.
#[derive(Clone, Debug, Default)]
pub struct OsdMap {
    pub(super) fsid: Uuid,
    pub(super) epoch: u32,
    pub(super) flags: u32,
    /// The bits of an OSD's state that are set for a whole CRUSH bucket, and for a device class.
    pub(super) bucket_flags: BTreeMap<i32, u32>,
    pub(super) class_flags: BTreeMap<i32, u32>,
    /// The pools, in the order of their ids.
    pub(super) pools: Vec<Pool>,
    /// The highest id that a pool has had. No id is given twice.
    pub(crate) pool_max: i64,
    /// Each pool's snapshots that are removed, and that some PG has yet to purge.
    pub(super) removed_snaps: BTreeMap<i64, Arc<IntervalSet>>,
    /// This has an entry for each id, whether or not an OSD has it. Unused ids share one entry, so that
    /// a few bytes which raise `max_osd` cost little memory. Epochs share the entries that stay the same.
    pub(super) osds: Vec<Arc<OsdInfo>>,
    /// For each id, the share of its PGs that the OSD keeps. It is 0 for one that is out.
    pub(super) reweights: Vec<u32>,
    /// An error here only stops placement, since the OSDs' addresses are still of use.
    pub(super) crush: Option<Result<Arc<CrushMap>, DecodeError>>,
    pub(super) overrides: Overrides,
    /// The shares of its store at which an OSD is near full, full, and too full for backfill.
    pub(crate) full_ratios: [f32; 3],
    pub(super) blocklist: Blocklist,
    /// The oldest Ceph release, by its number, whose OSDs may join.
    pub(crate) require_osd_release: u8,
    pub(super) recent: RecentIncrementals,
}

/// The exceptions to CRUSH's placement, under Ceph's names. An OSD here may be -1 or
/// `CRUSH_ITEM_NONE`, which both stand for none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Overrides {
    pub(super) pg_upmap: BTreeMap<PgId, Vec<i32>>,
    /// In each pair, the second OSD replaces the first.
    pub(super) pg_upmap_items: BTreeMap<PgId, Vec<(i32, i32)>>,
    pub(super) pg_upmap_primaries: BTreeMap<PgId, i32>,
    pub(super) pg_temp: BTreeMap<PgId, Vec<i32>>,
    pub(super) primary_temp: BTreeMap<PgId, i32>,
}

impl OsdMap {
    /// Returns the cluster's UUID.
    pub fn fsid(&self) -> Uuid {
        self.fsid
    }

    /// Returns the ids of the OSDs that are up, in ascending order.
    pub fn up_osds(&self) -> impl Iterator<Item = u32> {
        (0..self.osds.len() as u32).filter(|id| self.is_up(*id))
    }

    /// Returns the map's epoch.
    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    /// Returns the pools, in the order of their ids.
    pub fn pools(&self) -> &[Pool] {
        &self.pools
    }

    /// Returns the OSD with this id, if the map has one.
    pub fn osd(&self, id: u32) -> Option<&OsdInfo> {
        self.osds.get(id as usize).map(Arc::as_ref).filter(|osd| osd.state() & EXISTS != 0)
    }

    /// Returns the cluster's flags, which are Ceph's `CEPH_OSDMAP_*`.
    pub fn flags(&self) -> u32 {
        self.flags
    }

    /// Returns the pool with this id, if the map has one.
    pub fn pool(&self, id: i64) -> Option<&Pool> {
        self.pools.get(self.pools.binary_search_by_key(&id, |pool| pool.id).ok()?)
    }

    /// Returns the pool with this name, if the map has one.
    pub fn pool_named(&self, name: &str) -> Option<&Pool> {
        self.pools.iter().find(|pool| pool.name == name)
    }

    /// Returns a pool's snapshots that are removed and that some PG has yet to purge, unless there are none. This is
    /// Ceph's `removed_snaps_queue`.
    pub fn removed_snaps(&self, pool: i64) -> Option<&Arc<IntervalSet>> {
        self.removed_snaps.get(&pool)
    }

    /// Returns whether `ceph osd pause` tells clients to hold back their writes, or their reads.
    pub fn pauses(&self, writes: bool) -> bool {
        self.flags & if writes { FLAG_PAUSE_WRITES } else { FLAG_PAUSE_READS } != 0
    }

    /// Returns the map as a boot of this OSD would leave it. A boot also marks an OSD in, unless an
    /// operator has marked it out.
    pub(crate) fn after_boot_of(&self, id: u32) -> Self {
        let (mut map, index) = (self.clone(), id as usize);
        if let Some((osd, reweight)) = map.osds.get_mut(index).zip(map.reweights.get_mut(index)) {
            let state = osd.state();
            Arc::make_mut(osd).set_state(state | UP);
            if *reweight == 0 && state & (AUTOOUT | NEW) != 0 {
                *reweight = FULL_REWEIGHT;
            }
        }
        map
    }

    /// Returns whether the PG has a `pg_temp`.
    pub(crate) fn has_pg_temp(&self, pg: PgId) -> bool {
        self.overrides.pg_temp.contains_key(&pg)
    }

    /// Returns whether the map has this OSD, and shows it up.
    pub fn is_up(&self, id: u32) -> bool {
        self.osd(id).is_some_and(|osd| osd.up)
    }

    /// Returns the address at which clients reach an OSD that is up.
    pub(crate) fn client_addr(&self, id: u32) -> Option<EntityAddr> {
        Some(self.osd(id).filter(|osd| osd.up)?.addrs?.public)
    }

    /// Returns the name of the CRUSH host that holds an OSD, if there is one.
    pub fn host_of(&self, osd: u32) -> Option<&str> {
        let crush = self.crush().ok()?;
        crush.bucket_names.get(&crush.host_of(osd)?).map(String::as_str)
    }

    /// Returns the CRUSH buckets above an OSD from its host upwards, each as its type and its name. This is what
    /// `ceph osd find` shows.
    pub fn location_of(&self, osd: u32) -> Vec<(&str, &str)> {
        self.crush().map(|crush| crush.location_of(osd)).unwrap_or_default()
    }

    /// Returns the id of the bucket of this type that has an OSD, among those that the pool's rule chooses from. A
    /// [stretched](Pool::stretch) pool tells its sites apart by that.
    pub fn ancestor_of(&self, osd: u32, bucket_type: i32, pool: &Pool) -> Option<i32> {
        self.crush().ok()?.ancestor_of(osd, bucket_type, pool.crush_rule)
    }

    /// Returns whether `noup` is set for the cluster, this OSD, a bucket above it, or its class.
    pub(crate) fn has_noup(&self, id: u32) -> bool {
        let is_in_group = |crush: &CrushMap| {
            let buckets = self.bucket_flags.iter().filter(|(_, flags)| *flags & NOUP != 0);
            let class_flags =
                crush.classes.get(&(id as i32)).and_then(|class| self.class_flags.get(class));
            class_flags.is_some_and(|flags| flags & NOUP != 0)
                || crush.osds_below(buckets.map(|(bucket, _)| *bucket)).contains(&id)
        };
        self.flags & FLAG_NOUP != 0
            || self.osd(id).is_some_and(|osd| osd.state() & NOUP != 0)
            || self.crush().is_ok_and(is_in_group)
    }

    /// Returns every OSD, in the order of their ids.
    pub fn osds(&self) -> impl Iterator<Item = (u32, &OsdInfo)> {
        (0..self.osds.len() as u32).filter_map(|id| Some((id, self.osd(id)?)))
    }

    /// Returns the other OSDs that are up at the same public IP address as this one.
    pub(crate) fn osds_beside(&self, id: u32) -> impl Iterator<Item = (u32, &OsdInfo)> {
        let ip_of = |info: &OsdInfo| Some(info.addrs.filter(|_| info.up)?.public.socket().ip());
        let ip = self.osd(id).and_then(ip_of);
        self.osds().filter(move |(other, info)| *other != id && ip.is_some() && ip_of(info) == ip)
    }

    /// Returns whether a client at this address is fenced, by itself, by its host or by a range.
    pub fn is_blocklisted(&self, client: EntityAddr) -> bool {
        self.blocklist.contains(client)
    }

    /// Returns the incremental maps after `epoch` that are at hand, if a peer with these features can
    /// decode them. They end with this map's, and may begin after a gap.
    pub(crate) fn incrementals_after(
        &self,
        epoch: u32,
        features: u64,
    ) -> Option<Vec<(u32, Bytes)>> {
        self.recent.after(epoch, features)
    }

    /// In an incremental map, a negative ratio stands for no change.
    pub(super) fn set_full_ratios(&mut self, input: &mut Decoder<'_>) -> Result<(), DecodeError> {
        for ratio in &mut self.full_ratios {
            *ratio = Some(f32::from_bits(input.get()?)).filter(|new| *new >= 0.0).unwrap_or(*ratio);
        }
        Ok(())
    }

    pub(super) fn set_max_osd(&mut self, max_osd: usize) -> Result<(), DecodeError> {
        if max_osd > MAX_OSDS {
            return Err(DecodeError::Invalid("the OSD map has more than 262,144 OSD ids"));
        }
        self.osds.resize(max_osd, Arc::new(OsdInfo::unused()));
        self.reweights.resize(max_osd, 0);
        Ok(())
    }

    pub(super) fn set_crush(&mut self, encoded: &Bytes) {
        self.crush = Some(Decoder::new(encoded).get().map(Arc::new));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unused_ids_share_one_entry_up_to_the_limit() {
        let mut map = OsdMap::default();
        map.set_max_osd(MAX_OSDS).unwrap();
        assert_eq!(Arc::strong_count(&map.osds[0]), MAX_OSDS);
        assert!(map.set_max_osd(MAX_OSDS + 1).is_err());
    }
}

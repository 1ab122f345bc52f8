//! Decodes a whole OSD map, as `ceph osd getmap` gives it.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use osd_net_msgr::wire::codec::{AddrVec, Decoder};

use super::osd_info::{ExtraInfo, OsdInfo};
use super::osd_map::OsdMap;
use super::pool::{UnnamedPool, pool_name};
use super::skip::{ANY_VERSION, Profiles, SnapshotChanges, enter_part};
use crate::DecodeError;
use crate::rados::Uuid;
use crate::rados::interval_set::IntervalSet;

/// An `osd_info_t`: its version and last clean interval, `up_from`, `up_thru`, `down_at` and `lost_at`.
type OsdEpochs = ([u8; 9], ((u32, u32), (u32, u32)));

impl OsdMap {
    /// Decodes a whole map: an [`EncodedMap::Full`](crate::cluster::EncodedMap::Full), or the output of `ceph osd getmap`.
    ///
    /// # Errors
    /// Fails if the bytes are no such map, or one from before Ceph 14.
    pub fn decode(bytes: &Bytes) -> Result<Self, DecodeError> {
        let (_, mut input) = Decoder::new(bytes).versioned("the OSD map", ANY_VERSION)?;
        let mut map = Self::default();
        let public = map.decode_client_part(&mut input)?;
        map.decode_osd_part(&mut input, &public)?;
        Ok(map)
    }

    /// Adds the splits that an older map remembers, of which a whole map tells only the latest.
    pub(crate) fn with_splits_of(mut self, older: &Self) -> Self {
        for (pool, old) in
            self.pools.iter_mut().filter_map(|it| older.pool(it.id).map(|old| (it, old)))
        {
            pool.add_older_splits(old);
        }
        self
    }

    fn osds_mut(&mut self) -> impl Iterator<Item = &mut OsdInfo> {
        self.osds.iter_mut().map(Arc::make_mut)
    }

    /// Decodes what clients need. Returns the OSDs' public addresses.
    fn decode_client_part(&mut self, input: &mut Decoder<'_>) -> Result<Vec<AddrVec>, DecodeError> {
        let (version, mut part) = enter_part(input, 9)?;
        (self.fsid, self.epoch) = part.get()?;
        let _created_and_modified: [u8; 16] = part.get()?;
        let (pools, names): (BTreeMap<i64, UnnamedPool>, BTreeMap<i64, Bytes>) = part.get()?;
        let name = |id| names.get(&id).map(pool_name).unwrap_or_default();
        self.pools = pools.into_iter().map(|(id, pool)| pool.named(id, name(id))).collect();
        let (pool_max, (flags, max_osd)): (i32, (_, u32)) = part.get()?;
        self.pool_max = pool_max.into();
        let states: Vec<u32> = part.get()?;
        if states.len() != max_osd as usize {
            return Err(DecodeError::Invalid("the OSD map does not have a state for each OSD id"));
        }
        (self.flags, self.reweights) = (flags, part.get()?);
        self.set_max_osd(max_osd as usize)?;
        self.osds_mut().zip(states).for_each(|(osd, state)| osd.set_state(state));
        let public = part.get()?;
        (self.overrides.pg_temp, self.overrides.primary_temp) = part.get()?;
        let affinities: Vec<u32> = part.get()?;
        self.osds_mut().zip(affinities).for_each(|(osd, it)| osd.primary_affinity = it);
        self.set_crush(&part.get()?);
        part.get::<Profiles>()?;
        (self.overrides.pg_upmap, self.overrides.pg_upmap_items) = part.get()?;
        let (_crush_version, (_snapshots, _last_up_and_in)): (u32, (SnapshotChanges, [u8; 16])) =
            part.get()?;
        if version >= 10 {
            self.overrides.pg_upmap_primaries = part.get()?;
        }
        Ok(public)
    }

    /// Decodes what only OSDs need.
    fn decode_osd_part(
        &mut self,
        input: &mut Decoder<'_>,
        public: &[AddrVec],
    ) -> Result<(), DecodeError> {
        let (version, mut part) = enter_part(input, 9)?;
        let (back, epochs): (Vec<AddrVec>, Vec<OsdEpochs>) = part.get()?;
        self.blocklist.addrs.add(&mut part)?;
        let cluster: Vec<AddrVec> = part.get()?;
        let (_cluster_snapshot, uuids): ((u32, Bytes), Vec<Uuid>) = part.get()?;
        let (extras, front): (Vec<ExtraInfo>, Vec<AddrVec>) = part.get()?;
        self.set_full_ratios(&mut part)?;
        let _client_release: u8 = part.get()?;
        self.require_osd_release = part.get()?;
        let removed_snaps: Vec<(i64, IntervalSet)> = part.get()?;
        self.removed_snaps = removed_snaps.into_iter().map(|(id, it)| (id, it.into())).collect();
        (self.bucket_flags, self.class_flags) = part.get()?;
        if version >= 11 {
            let _stretch_mode: [u8; 17] = part.get()?;
            self.blocklist.ranges.add(&mut part)?;
        }
        for (id, osd) in self.osds_mut().enumerate() {
            let lists = [public, &cluster, &front, &back];
            osd.set_addrs(lists.map(|by_osd| by_osd.get(id).cloned().unwrap_or_default()));
            extras.get(id).into_iter().for_each(|extra| osd.set_extra(extra));
            osd.uuid = uuids.get(id).copied().unwrap_or_default();
            ((osd.up_from, osd.up_thru), (osd.down_at, osd.lost_at)) =
                epochs.get(id).map(|(_, epochs)| *epochs).unwrap_or_default();
        }
        Ok(())
    }
}

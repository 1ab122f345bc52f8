//! Applies an incremental map, which has only what one epoch has changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use osd_net_msgr::wire::codec::{AddrVec, Decode, Decoder};

use super::osd_info::{AUTOOUT, EXISTS, ExtraInfo, NEW, OsdInfo, STOP, UP};
use super::osd_map::OsdMap;
use super::pool::{UnnamedPool, pool_name};
use super::skip::{ANY_VERSION, Profiles, SnapshotChanges, enter_part};
use crate::DecodeError;
use crate::rados::Uuid;
use crate::rados::pg_id::PgId;

const NO_SUCH_OSD: DecodeError =
    DecodeError::Invalid("an incremental map changes an OSD beyond max_osd");

/// A value for each OSD that the epoch changes.
type ByOsd<T> = BTreeMap<u32, T>;

impl OsdMap {
    /// Advances the map by one epoch. After an error it is half changed, and must be dropped.
    pub(crate) fn apply_incremental(&mut self, bytes: &Bytes) -> Result<(), DecodeError> {
        let (_, mut input) = Decoder::new(bytes).versioned("the OSD map", ANY_VERSION)?;
        let (version, mut part) = enter_part(&mut input, 8)?;
        let (fsid, epoch): (Uuid, u32) = part.get()?;
        // The cluster's first epoch is a change to the empty map.
        if self.epoch == 0 {
            self.fsid = fsid;
        }
        if fsid != self.fsid || Some(epoch) != self.epoch.checked_add(1) {
            return Err(DecodeError::Invalid("an incremental map does not follow the current map"));
        }
        self.epoch = epoch;
        let (_modified, (pool_max, flags)): ([u8; 8], (i64, i32)) = part.get()?;
        self.pool_max = self.pool_max.max(pool_max);
        let (full_map, crush): (Bytes, Bytes) = part.get()?;
        if !full_map.is_empty() {
            return Self::decode(&full_map).map(|map| *self = map.with_splits_of(self));
        }
        if !crush.is_empty() {
            self.set_crush(&crush);
        }
        // A negative number stands for no change.
        self.flags = flags.try_into().unwrap_or(self.flags);
        if let Ok(max_osd) = part.get::<i32>()?.try_into() {
            self.set_max_osd(max_osd)?;
        }
        self.apply_pools(&mut part)?;

        let (booted, states) = part.get()?;
        for (id, reweight) in part.get::<ByOsd<u32>>()? {
            *self.reweights.get_mut(id as usize).ok_or(NO_SUCH_OSD)? = reweight;
            // A new OSD comes to exist through its weight.
            if reweight > 0 {
                let osd = self.osd_mut(id)?;
                osd.set_state((osd.state() | EXISTS) & !(AUTOOUT | NEW));
            }
        }
        self.apply_temps(&mut part)?;
        for (id, affinity) in part.get::<ByOsd<u32>>()? {
            self.osd_mut(id)?.primary_affinity = affinity;
        }
        let (_new_profiles, _old_profiles): (Profiles, Vec<Bytes>) = part.get()?;
        add_and_remove(&mut self.overrides.pg_upmap, &mut part)?;
        add_and_remove(&mut self.overrides.pg_upmap_items, &mut part)?;
        let (snapshots, _last_up_and_in): (_, [u8; 16]) = part.get()?;
        self.apply_snapshots(snapshots);
        if version >= 9 {
            add_and_remove(&mut self.overrides.pg_upmap_primaries, &mut part)?;
        }
        // The states come after the affinities, because removing an OSD resets its affinity.
        self.apply_states(states)?;
        let features = self.apply_osd_part(&mut input, booted)?;
        self.recent.push(epoch, bytes, features);
        Ok(())
    }

    fn osd_mut(&mut self, id: u32) -> Result<&mut OsdInfo, DecodeError> {
        self.osds.get_mut(id as usize).map(Arc::make_mut).ok_or(NO_SUCH_OSD)
    }

    fn apply_pools(&mut self, part: &mut Decoder<'_>) -> Result<(), DecodeError> {
        let mut pools: BTreeMap<_, _> = self.pools.drain(..).map(|pool| (pool.id, pool)).collect();
        for (id, changed) in part.get::<Vec<(i64, UnnamedPool)>>()? {
            let old = pools.remove(&id);
            let (was_full, full_epoch) =
                old.as_ref().map_or((false, 0), |it| (it.fullness().is_some(), it.full_epoch));
            let mut pool =
                changed.named(id, old.as_ref().map(|it| it.name.clone()).unwrap_or_default());
            pool.continue_splits(old.as_ref(), self.epoch);
            pool.full_epoch =
                if !was_full && pool.fullness().is_some() { self.epoch } else { full_epoch };
            pools.insert(id, pool);
        }
        for (id, name) in part.get::<Vec<(i64, Bytes)>>()? {
            pools.entry(id).and_modify(|pool| pool.name = pool_name(&name));
        }
        part.get::<Vec<i64>>()?.iter().for_each(|id| _ = pools.remove(id));
        self.pools.extend(pools.into_values());
        Ok(())
    }

    fn apply_snapshots(&mut self, (removed, purged): SnapshotChanges) {
        for (pool, ids) in removed {
            let queue = Arc::make_mut(self.removed_snaps.entry(pool).or_default());
            ids.ranges().for_each(|range| queue.insert(range));
        }
        for (pool, ids) in purged {
            let queue = Arc::make_mut(self.removed_snaps.entry(pool).or_default());
            ids.ranges().for_each(|range| queue.remove(range));
        }
        self.removed_snaps.retain(|_, queue| !queue.is_empty());
    }

    /// An empty `pg_temp`, or a `primary_temp` of -1, removes that PG's entry.
    fn apply_temps(&mut self, part: &mut Decoder<'_>) -> Result<(), DecodeError> {
        let overrides = &mut self.overrides;
        overrides.pg_temp.extend(part.get::<Vec<(PgId, Vec<i32>)>>()?);
        overrides.pg_temp.retain(|_, osds| !osds.is_empty());
        overrides.primary_temp.extend(part.get::<Vec<(PgId, i32)>>()?);
        overrides.primary_temp.retain(|_, osd| *osd != -1);
        Ok(())
    }

    /// Each entry has the bits of the state that flip. One without any flips `UP`.
    fn apply_states(&mut self, states: ByOsd<u32>) -> Result<(), DecodeError> {
        for (id, flipped) in states {
            let (epoch, flipped) = (self.epoch, if flipped == 0 { UP } else { flipped });
            let osd = self.osd_mut(id)?;
            if osd.state() & flipped & UP != 0 {
                osd.down_at = epoch;
            }
            if osd.state() & flipped & EXISTS != 0 {
                *osd = OsdInfo::unused();
            } else {
                osd.set_state(osd.state() ^ flipped);
            }
        }
        Ok(())
    }

    /// Applies what only OSDs need. `booted` has the public addresses of those that have come up.
    /// Returns the features with which the map was encoded.
    fn apply_osd_part(
        &mut self,
        input: &mut Decoder<'_>,
        booted: ByOsd<AddrVec>,
    ) -> Result<u64, DecodeError> {
        let (version, mut part) = enter_part(input, 9)?;
        let mut back: ByOsd<AddrVec> = part.get()?;
        for (id, up_thru) in part.get::<ByOsd<u32>>()? {
            self.osd_mut(id)?.up_thru = up_thru;
        }
        let (_last_clean, lost): (ByOsd<u64>, ByOsd<u32>) = part.get()?;
        for (id, lost_at) in lost {
            self.osd_mut(id)?.lost_at = lost_at;
        }
        self.blocklist.addrs.change(&mut part)?;
        let mut cluster: ByOsd<AddrVec> = part.get()?;
        let (_cluster_snapshot, uuids): (Bytes, ByOsd<Uuid>) = part.get()?;
        let (extras, mut front): (ByOsd<ExtraInfo>, ByOsd<AddrVec>) = part.get()?;
        for (id, extra) in extras {
            self.osd_mut(id)?.set_extra(&extra);
        }
        let features = part.get()?;
        self.set_full_ratios(&mut part)?;
        let (_client_release, release): (i8, i8) = part.get()?;
        for flags in [&mut self.bucket_flags, &mut self.class_flags] {
            flags.extend(part.get::<Vec<(i32, u32)>>()?);
            flags.retain(|_, bits| *bits != 0);
        }
        self.require_osd_release = release.try_into().unwrap_or(self.require_osd_release);
        if version >= 11 {
            let _stretch_mode: [u8; 18] = part.get()?;
            self.blocklist.ranges.change(&mut part)?;
        }
        let epoch = self.epoch;
        for (id, public) in booted {
            let [cluster, front, back] =
                [&mut cluster, &mut front, &mut back].map(|it| it.remove(&id).unwrap_or_default());
            let osd = self.osd_mut(id)?;
            osd.set_state((osd.state() | EXISTS | UP) & !STOP);
            osd.set_addrs([public, cluster, front, back]);
            osd.up_from = epoch;
        }
        for (id, uuid) in uuids {
            self.osd_mut(id)?.uuid = uuid;
        }
        Ok(features)
    }
}

/// Reads the entries that an epoch adds to a table, and then the PGs that it removes.
fn add_and_remove<T: Decode>(
    table: &mut BTreeMap<PgId, T>,
    part: &mut Decoder<'_>,
) -> Result<(), DecodeError> {
    table.extend(part.get::<Vec<(PgId, T)>>()?);
    part.get::<Vec<PgId>>()?.iter().for_each(|pg| _ = table.remove(pg));
    Ok(())
}

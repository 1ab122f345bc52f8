//! Encodes the change between two drafts as an incremental OSD map, with the fields that `OsdMap` reads.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use bytes::Bytes;
use osd_net_msgr::clock;
use osd_net_msgr::wire::codec::{Encode, Encoder, UTime};

use super::host::Host;
use super::map_draft::{MapDraft, OsdDraft, PoolDraft, uuid_of};
use crate::EntityAddr;
use crate::rados::crush::map::MAGIC;
use crate::rados::crush::rule::{CHOOSE_FIRSTN, EMIT, TAKE};
use crate::rados::maps::osd_info::{ExtraInfo, UP};
use crate::rados::maps::osd_map::{FLAG_NOUP, FLAG_PAUSE_READS, FLAG_PAUSE_WRITES, FULL_REWEIGHT};
use crate::rados::maps::pool::{FLAG_FULL, FLAG_FULL_QUOTA, FLAG_HASHPSPOOL};
use crate::rados::osd_state::FULL;
use crate::rados::{LastMerge, PgId, Uuid};

/// The UUID of every simulated cluster.
pub(super) const FSID: Uuid = Uuid::from_u128(u128::MAX);

/// These are Ceph's defaults for near full, full, and too full for backfill.
const FULL_RATIOS: [f32; 3] = [0.85, 0.95, 0.9];

/// This is the encoding of any list, table or string without content.
const EMPTY: u32 = 0;

/// In a field for one number, this stands for no change.
const UNCHANGED: i8 = -1;

// These are Ceph's `TYPE_REPLICATED`, `CEPH_STR_HASH_RJENKINS` and `CRUSH_BUCKET_STRAW2`.
const REPLICATED: u8 = 1;
const RJENKINS: u8 = 2;
const STRAW2: u8 = 5;

pub(super) fn encode(epoch: u32, old: &MapDraft, new: &MapDraft) -> Bytes {
    let change = Change { old, new };
    let both_parts = |out: &mut Encoder| {
        out.versioned(8, 1, |out| change.encode_client_part(out.put(FSID).put(epoch)));
        out.versioned(9, 1, |out| change.encode_osd_part(out));
    };
    Encoder::default().versioned(8, 7, both_parts).finish()
}

struct Change<'a> {
    old: &'a MapDraft,
    new: &'a MapDraft,
}

impl Change<'_> {
    /// Returns a table with the value of each OSD for which `value` gives one. It gets the old and the new entry.
    fn by_osd<T>(&self, value: impl Fn(&OsdDraft, &OsdDraft) -> Option<T>) -> Vec<(u32, T)> {
        let absent = OsdDraft::default();
        let entry = |(id, new)| Some((id, value(self.old.osds.get(&id).unwrap_or(&absent), new)?));
        self.new.osds.iter().map(|(id, new)| (*id, new)).filter_map(entry).collect()
    }

    /// Returns one of the four address lists of each OSD that has booted.
    fn booted(&self, list: usize) -> impl Encode {
        self.by_osd(|old, new| {
            Some(new.addrs.as_ref().filter(|_| old.addrs != new.addrs)?[list].clone())
        })
    }

    fn new_osds(&self) -> impl Iterator<Item = u32> {
        self.new.osds.keys().copied().filter(|id| !self.old.osds.contains_key(id))
    }

    fn encode_client_part(&self, out: &mut Encoder) {
        let Self { old, new } = self;
        let flags = if new.is_paused { FLAG_PAUSE_READS | FLAG_PAUSE_WRITES } else { 0 }
            | if new.has_noup { FLAG_NOUP } else { 0 };
        out.put(UTime(clock::system_time())).put(new.pool_max).put(flags).put(EMPTY);
        let crush =
            Some(encode_crush(new)).filter(|it| old.osds.is_empty() || *it != encode_crush(old));
        out.put(crush.unwrap_or_default()).put(max_osd(new));

        out.put(new.pools.len() as u32);
        new.pools.iter().for_each(|(id, pool)| encode_pool(out.put(id), (*id, pool), new));
        out.put(Vec::from_iter(new.pools.iter().map(|(id, pool)| (id, &pool.name))));
        out.put(removed(&old.pools, &new.pools));

        let flipped_bits = self.by_osd(|old, new| {
            let down = if old.addrs.is_some() && new.addrs.is_none() { UP } else { 0 };
            Some(down | (old.fullness ^ new.fullness)).filter(|bits| *bits != 0)
        });
        out.put(self.booted(0)).put(flipped_bits);
        out.put(Vec::from_iter(self.new_osds().map(|id| (id, FULL_REWEIGHT))));

        let ended = removed(&old.pg_temp, &new.pg_temp).into_iter().map(|pg| (pg, Vec::new()));
        let pg_temps: Vec<(PgId, Vec<u32>)> =
            new.pg_temp.clone().into_iter().chain(ended).collect();
        // There is no `primary_temp`, no affinity, and no erasure code profile to add or to remove.
        out.put(pg_temps).put(EMPTY).put(EMPTY).put(EMPTY).put(EMPTY);
        out.put(Vec::from_iter(&new.pg_upmap)).put(removed(&old.pg_upmap, &new.pg_upmap));
        // Neither do `pg_upmap_items` come or go, nor are snapshots removed or purged.
        out.put(EMPTY).put(EMPTY).put(EMPTY).put(EMPTY).put([0; 16]);
    }

    fn encode_osd_part(&self, out: &mut Encoder) {
        let Self { old, new } = self;
        out.put(self.booted(3)).put(self.by_osd(|_, new| Some(new.up_thru))).put(EMPTY);
        out.put(self.by_osd(|_, new| Some(new.lost_at)));
        let whole = |host: &Host| EntityAddr::from(SocketAddr::new(host.ip(), 0));
        out.put(Vec::from_iter(new.blocklist.iter().map(|host| (whole(host), u64::MAX))));
        out.put(Vec::from_iter(old.blocklist.difference(&new.blocklist).map(whole)));
        out.put(self.booted(1)).put(EMPTY);
        out.put(Vec::from_iter(self.new_osds().map(|id| (id, uuid_of(id)))));
        out.put(
            self.by_osd(|_, new| {
                Some(ExtraInfo { features: new.features, ..ExtraInfo::default() })
            }),
        );
        // A peer needs no features to decode this.
        out.put(self.booted(2)).put(0u64);
        FULL_RATIOS.iter().for_each(|ratio| _ = out.put(ratio.to_bits()));
        out.put(UNCHANGED).put(UNCHANGED).put(EMPTY).put(EMPTY);
    }
}

fn removed<K: Ord + Copy, V>(old: &BTreeMap<K, V>, new: &BTreeMap<K, V>) -> Vec<K> {
    old.keys().copied().filter(|key| !new.contains_key(key)).collect()
}

fn max_osd(map: &MapDraft) -> u32 {
    map.osds.keys().last().map_or(0, |id| id + 1)
}

/// Encodes a `pg_pool_t`. The runs of zeros are fields that `Pool` skips.
fn encode_pool(out: &mut Encoder, (id, pool): (i64, &PoolDraft), map: &MapDraft) {
    let has_full_osd = pool.osds.iter().any(|osd| map.osds[osd].fullness & FULL != 0);
    let flags = FLAG_HASHPSPOOL
        | if pool.is_at_quota { FLAG_FULL | FLAG_FULL_QUOTA } else { 0 }
        | if has_full_osd { FLAG_FULL } else { 0 };
    let (rule, min_size, no_tier, resend_epoch) = ((id - 1) as u8, 1u8, -1i64, 0u32);
    out.versioned(29, 5, |out| {
        out.put([REPLICATED, pool.size, rule, RJENKINS])
            .put(pool.pg_num)
            .put(pool.pg_num)
            .put([0; 12]);
        out.put(pool.snapshots).put([0; 4]).put(pool.snapshots as u32);
        (1..=pool.snapshots).for_each(|id| _ = out.put(id).versioned(1, 1, |_| ()));
        out.put(EMPTY).put([0; 8]).put(flags).put([0; 4]).put(min_size);
        out.put([0; 16])
            .put(EMPTY)
            .put(no_tier)
            .put(0u8)
            .put(no_tier)
            .put(no_tier)
            .put(EMPTY)
            .versioned(1, 1, |_| ());
        out.put([0; 44]).put(EMPTY).put([0; 34]).versioned(2, 1, |out| _ = out.put(EMPTY));
        out.put([0; 4]).put(EMPTY).put([0; 16]).put(pool.pg_num).put([0; 8]).put(resend_epoch);
        out.put(0u8).put(LastMerge::default());
    });
}

/// Encodes a CRUSH map that has one bucket and one rule for each pool.
fn encode_crush(map: &MapDraft) -> Bytes {
    let (mut out, count) = (Encoder::default(), map.pool_max as u32);
    out.put(MAGIC).put(count).put(count).put(max_osd(map));
    let pools = || (1..=map.pool_max).map(|id| (-id as i32, map.pools.get(&id)));
    for (bucket, pool) in pools() {
        let osds = pool.map(|pool| pool.osds.clone()).unwrap_or_default();
        out.put(u32::from(STRAW2)).put(bucket).put(1u16).put([STRAW2, 0]);
        out.put(osds.len() as u32 * FULL_REWEIGHT).put(&osds);
        osds.iter().for_each(|_| _ = out.put(FULL_REWEIGHT));
    }
    for (bucket, _) in pools() {
        let steps = [(TAKE, bucket), (CHOOSE_FIRSTN, 0), (EMIT, 0)];
        out.put(1u32).put(steps.len() as u32).put([!bucket as u8, REPLICATED, 0, 0]);
        steps.iter().for_each(|step| _ = out.put(step).put(0i32));
    }
    // Nothing has a name, a class or choose args. The tunables are those of the profile `optimal`.
    out.put(EMPTY).put(EMPTY).put(EMPTY);
    out.put([0; 8]).put(50u32).put(1u32).put(1u8).put([0; 5]).put(true);
    out.put(EMPTY).put(EMPTY).put(EMPTY).put(EMPTY).finish()
}

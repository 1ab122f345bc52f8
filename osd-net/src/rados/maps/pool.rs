//! A pool of the OSD map, out of Ceph's `pg_pool_t`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::SystemTime;

use bytes::Bytes;
use osd_net_msgr::wire::codec::{Decode, Decoder, UTime};

use super::pool_settings::{LastMerge, PoolOption, Stretch, decode_options};
use super::skip::{ANY_VERSION, Skipped};
use crate::DecodeError;
use crate::rados::crush::{hash_name, hash2};
use crate::rados::interval_set::IntervalSet;
use crate::rados::osd_op::{Errno, ObjectId, SnapContext};
use crate::rados::pg::ShardSet;
use crate::rados::pg_id::PgId;

/// A pool with more PGs is refused. Ceph's own default limit is 65,536.
const MAX_PGS: u32 = 1 << 20;

/// So many splits of a pool are remembered. A message from before them all would be minutes old.
const KEPT_SPLITS: usize = 32;

const TYPE_ERASURE: u8 = 3;

/// In this version only a stretched pool is encoded. Later ones say whether a pool is.
const STRETCHED_VERSION: u8 = 30;

/// Ceph 20 has added `nonprimary_shards` in this version of a pool.
const NONPRIMARY_SHARDS_VERSION: u8 = 32;

/// Every pool that is not set to this old hash of Linux's uses `rjenkins`.
const STR_HASH_LINUX: u8 = 1;

// These are Ceph's `pg_pool_t::FLAG_*`.
pub(crate) const FLAG_HASHPSPOOL: u64 = 1;
pub(crate) const FLAG_FULL: u64 = 1 << 1;
pub(crate) const FLAG_FULL_QUOTA: u64 = 1 << 10;
const FLAG_EC_OVERWRITES: u64 = 1 << 2;
const FLAG_SELFMANAGED_SNAPS: u64 = 1 << 13;
const FLAG_CREATING: u64 = 1 << 15;
const FLAG_EIO: u64 = 1 << 16;
const FLAG_EC_OPTIMIZATIONS: u64 = 1 << 19;

/// A pool of the [`OsdMap`](crate::cluster::OsdMap).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pool {
    /// The pool's id.
    pub id: i64,
    /// The pool's name.
    pub name: String,
    /// How many OSDs hold each object.
    pub size: u8,
    /// How many placement groups the pool has.
    pub pg_num: u32,
    /// While the last PG prepares to merge, this is one less.
    pub pg_num_pending: u32,
    /// How many of them CRUSH tells apart. While a pool splits, a new PG lies where its parent does.
    pgp_num: u32,
    pub(super) crush_rule: u8,
    /// The function that hashes an object's name, as `CEPH_STR_HASH_*`.
    object_hash: u8,
    /// In an erasure-coded pool, an OSD's position in a PG says which shard it holds.
    pub is_erasure_coded: bool,
    /// Ceph's `pg_pool_t::FLAG_*`.
    pub flags: u64,
    /// With fewer OSDs than this, a PG must serve nothing.
    pub min_size: u8,
    /// The pool's quota in bytes, or 0 if it has none.
    pub quota_max_bytes: u64,
    /// The pool's quota in objects, or 0 if it has none.
    pub quota_max_objects: u64,
    /// The cache tier to which clients send this pool's reads.
    pub read_tier: Option<i64>,
    /// The cache tier to which clients send this pool's writes.
    pub write_tier: Option<i64>,
    /// The options that are set, by the names of `ceph osd pool set`.
    pub options: BTreeMap<&'static str, PoolOption>,
    /// How a stretched pool's PGs must be spread.
    pub stretch: Option<Stretch>,
    /// The pool's latest merge of two PGs.
    pub last_merge: Option<LastMerge>,
    /// A bit for each shard that cannot be the primary, in a pool with Ceph 20's optimised erasure coding.
    nonprimary_shards: u128,
    /// The snapshots of the whole pool. There are none if its clients manage their own.
    pub(crate) snap_context: SnapContext,
    /// The tags of each application that uses the pool, which capabilities can name.
    pub(crate) applications: BTreeMap<String, BTreeMap<String, String>>,
    pub(crate) created: SystemTime,
    /// Whether the pool is a cache tier of another, or has one.
    pub(crate) is_tiered: bool,
    /// Clients send their requests from before this epoch again. This is `last_force_op_resend`.
    pub(crate) resend_epoch: u32,
    /// The latest epoch at which the pool was seen to become full. Clients send their earlier writes again.
    pub(crate) full_epoch: u32,
    /// The latest epochs in which PGs may have split off, each with the seeds of those.
    pub(super) splits: Vec<(u32, Range<u32>)>,
}

/// A `pg_pool_t`. The map has its id and its name in other places.
pub(super) struct UnnamedPool(Pool);

impl UnnamedPool {
    pub(super) fn named(self, id: i64, name: String) -> Pool {
        Pool { id, name, ..self.0 }
    }
}

impl Decode for UnnamedPool {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let (version, mut pool) = input.versioned("a pool", ANY_VERSION)?;
        let ([kind, size, crush_rule, object_hash], (pg_num, pgp_num)): ([u8; 4], _) =
            pool.get()?;
        if pg_num > MAX_PGS {
            return Err(DecodeError::Invalid("a pool has more than 1,048,576 PGs"));
        }
        let ((_localized_pgs, last_change), (sequence, _epoch)): ((u64, _), (_, u32)) =
            pool.get()?;
        let (snapshots, _removed): (BTreeMap<u64, Skipped>, IntervalSet) = pool.get()?;
        let snap_context =
            SnapContext { sequence, snapshots: snapshots.into_keys().rev().collect() };
        let ((_owner, flags), (_replay_interval, min_size)): ((u64, _), (u32, _)) = pool.get()?;
        let ((quota_max_bytes, quota_max_objects), (tiers, tier_of)): (_, (Vec<u64>, i64)) =
            pool.get()?;
        let (_cache_mode, (read_tier, write_tier)): (u8, (i64, i64)) = pool.get()?;
        skip_cache_settings(&mut pool)?;
        let (options, _old_resend_epoch) = (decode_options(&mut pool)?, pool.get::<u32>()?);
        let (applications, (UTime(created), _pg_targets)): (_, (_, u64)) = pool.get()?;
        let ((pg_num_pending, _unused), resend_epoch): ((u32, u64), _) = pool.get()?;
        let (_autoscale_mode, last_merge): (u8, LastMerge) = pool.get()?;
        let stretch = match version {
            ..STRETCHED_VERSION => None,
            STRETCHED_VERSION => Some(pool.get()?),
            _ => pool.get()?,
        };
        let is_optimized =
            flags & FLAG_EC_OPTIMIZATIONS != 0 && version >= NONPRIMARY_SHARDS_VERSION;
        let ShardSet(nonprimary_shards) = if is_optimized { pool.get()? } else { ShardSet(0) };
        let (id, name, is_erasure_coded) = (0, String::new(), kind == TYPE_ERASURE);
        Ok(Self(Pool {
            id,
            name,
            size,
            pg_num,
            pgp_num,
            crush_rule,
            object_hash,
            is_erasure_coded,
            flags,
            min_size,
            quota_max_bytes,
            quota_max_objects,
            read_tier: (read_tier >= 0).then_some(read_tier),
            write_tier: (write_tier >= 0).then_some(write_tier),
            pg_num_pending: pg_num_pending.min(MAX_PGS),
            options,
            stretch: stretch.filter(|it: &Stretch| it.bucket_count > 0),
            last_merge: Some(last_merge).filter(|it| it.source != PgId::default()),
            nonprimary_shards,
            snap_context,
            applications,
            created,
            is_tiered: tier_of >= 0 || !tiers.is_empty(),
            resend_epoch,
            full_epoch: 0,
            // A whole map does not say what the pool's last change was.
            splits: vec![(last_change, 1..pg_num)],
        }))
    }
}

fn skip_cache_settings(pool: &mut Decoder<'_>) -> Result<(), DecodeError> {
    let _properties: Vec<(Bytes, Bytes)> = pool.get()?;
    let (_hit_set, _cache_limits): (Skipped, [u8; 44]) = pool.get()?;
    let (_erasure_code_profile, _recencies): (Bytes, [u8; 34]) = pool.get()?;
    Ok(())
}

pub(super) fn pool_name(encoded: &Bytes) -> String {
    String::from_utf8_lossy(encoded).into()
}

impl Pool {
    /// Returns the value that CRUSH places for the PG with this seed.
    pub(super) fn crush_input(&self, seed: u32) -> u32 {
        let (seed, id) = (stable_mod(seed, self.pgp_num), self.id as u32);
        if self.flags & FLAG_HASHPSPOOL != 0 { hash2([seed, id]) } else { seed.wrapping_add(id) }
    }

    /// Returns the hash that places an object. `key` is its locator key if it has one, and else its name.
    pub fn hash_of(&self, namespace: &[u8], key: &[u8]) -> u32 {
        let joined = (!namespace.is_empty()).then(|| [namespace, b"\x1f", key].concat());
        let bytes = joined.as_deref().unwrap_or(key);
        if self.object_hash != STR_HASH_LINUX {
            return hash_name(bytes);
        }
        let nibbles_swapped = bytes.iter().map(|byte| u32::from(*byte) << 4 | u32::from(byte >> 4));
        nibbles_swapped.fold(0, |hash: u32, term| hash.wrapping_add(term).wrapping_mul(11))
    }

    /// Returns the PG of an object with this hash. Given the seed of a PG that the pool does not have,
    /// it returns the one that this splits from or merges into.
    pub fn pg_of(&self, hash: u32) -> PgId {
        PgId::new(self.id, stable_mod(hash, self.pg_num))
    }

    /// Returns the seed of the PG that has this one's objects in a pool of so many PGs.
    pub(crate) fn seed_among(seed: u32, pg_num: u32) -> u32 {
        stable_mod(seed, pg_num)
    }

    /// Returns whether a PG may have split off in this very epoch. A stock OSD starts such a PG only with its next map, and
    /// aborts if a message about it comes before that.
    pub(crate) fn has_split_off_at(&self, pg: PgId, epoch: u32) -> bool {
        self.splits.iter().any(|(at, seeds)| *at == epoch && seeds.contains(&pg.seed))
    }

    /// Takes over the splits of the pool as it was before `epoch`, and adds that epoch's.
    pub(super) fn continue_splits(&mut self, old: Option<&Self>, epoch: u32) {
        self.splits = Vec::from_iter(
            old.map(|it| (epoch, it.pg_num..self.pg_num)).filter(|it| !it.1.is_empty()),
        );
        old.inspect(|old| self.add_older_splits(old));
    }

    pub(super) fn add_older_splits(&mut self, old: &Self) {
        self.splits.splice(..0, old.splits.iter().cloned());
        self.splits.drain(..self.splits.len().saturating_sub(KEPT_SPLITS));
    }

    pub(crate) fn has_ec_optimizations(&self) -> bool {
        self.flags & FLAG_EC_OPTIMIZATIONS != 0
    }

    /// Returns the objects that belong to the PG with this seed.
    pub fn objects_of(&self, seed: u32) -> Range<ObjectId> {
        self.range_of(self.id, seed)
    }

    /// Returns the temporary objects of the PG with this seed, in which copies and recoveries are built. No listing or
    /// scrub has them, and a store removes them when the PG begins an interval.
    pub fn temporary_objects_of(&self, seed: u32) -> Range<ObjectId> {
        self.range_of(ObjectId::temporary_pool(self.id), seed)
    }

    fn range_of(&self, pool: i64, seed: u32) -> Range<ObjectId> {
        // Of a pool whose count is no power of two, the PGs that have not split yet have one bit less.
        let bits = self.pg_num.next_power_of_two().trailing_zeros();
        let half = 1 << bits >> 1;
        let has_split = seed >= half || seed + half < self.pg_num;
        let last = seed.reverse_bits() | u32::MAX >> (bits - u32::from(!has_split));
        let end =
            last.checked_add(1).map(|end| ObjectId::first_at(pool, end.reverse_bits(), false));
        ObjectId::first_at(pool, seed, false)
            ..end.unwrap_or(ObjectId::first_at(pool.saturating_add(1), 0, false))
    }

    /// Returns whether the pool is full or has reached its quota, so that clients hold their writes back.
    pub fn is_full(&self) -> bool {
        self.flags & FLAG_FULL != 0
    }

    /// Returns whether a write may change a part of an object. An erasure-coded pool needs `allow_ec_overwrites`.
    pub fn allows_overwrites(&self) -> bool {
        !self.is_erasure_coded || self.flags & FLAG_EC_OVERWRITES != 0
    }

    /// If the pool is full, returns the error that says why.
    pub(crate) fn fullness(&self) -> Option<Errno> {
        let errno =
            if self.flags & FLAG_FULL_QUOTA != 0 { Errno::OVER_QUOTA } else { Errno::NO_SPACE };
        self.is_full().then_some(errno)
    }

    /// Returns whether a client, such as rbd, has ever made a snapshot of its own in the pool.
    pub(crate) fn has_self_managed_snaps(&self) -> bool {
        self.flags & FLAG_SELFMANAGED_SNAPS != 0
    }

    /// Returns whether the pool has the application tag that `ceph fs` gives a file system's pools.
    pub(crate) fn belongs_to_cephfs(&self) -> bool {
        self.applications.contains_key("cephfs")
    }

    /// Returns whether an operator has made all I/O fail.
    pub(crate) fn has_eio(&self) -> bool {
        self.flags & FLAG_EIO != 0
    }

    pub(crate) fn pgs(&self) -> impl Iterator<Item = PgId> {
        (0..self.pg_num).map(|seed| PgId::new(self.id, seed))
    }

    /// Returns whether the monitors still wait to hear that some of the pool's PGs exist.
    pub(crate) fn is_creating(&self) -> bool {
        self.flags & FLAG_CREATING != 0
    }

    /// Returns everything of the pool that placement depends on.
    pub(super) fn placement_key(&self) -> impl PartialEq {
        (self.size, self.pg_num, self.pgp_num, self.crush_rule, self.flags & !FLAG_CREATING)
    }

    /// Returns the first `count` shards, beginning with those that can be the primary.
    fn shards_primary_first(&self, count: usize) -> impl Iterator<Item = usize> {
        let is_nonprimary =
            |shard: &usize| self.nonprimary_shards.unbounded_shr(*shard as u32) & 1 != 0;
        (0..count)
            .filter(move |shard| !is_nonprimary(shard))
            .chain((0..count).filter(is_nonprimary))
    }

    /// Puts the OSDs of a `pg_temp` in the order of their shards. The map has those that can be the primary first.
    pub(super) fn in_shard_order(&self, pg_temp: &[Option<u32>]) -> Vec<Option<u32>> {
        let mut acting = pg_temp.to_vec();
        self.shards_primary_first(pg_temp.len())
            .zip(pg_temp)
            .for_each(|(shard, osd)| acting[shard] = *osd);
        acting
    }

    /// Returns the shard that a PG's primary holds, in an erasure-coded pool. One OSD may hold several.
    pub(crate) fn primary_shard(&self, acting: &[Option<u32>], primary: Option<u32>) -> Option<u8> {
        let shard = self.shards_primary_first(acting.len()).find(|shard| acting[*shard] == primary);
        shard.filter(|_| self.is_erasure_coded)?.try_into().ok()
    }

    /// Makes a replicated pool with one PG.
    #[cfg(test)]
    pub(crate) fn replicated(id: i64, name: &str, size: u8) -> Self {
        let name = name.into();
        Self {
            id,
            name,
            size,
            pg_num: 1,
            pgp_num: 1,
            crush_rule: 0,
            object_hash: 0,
            is_erasure_coded: false,
            flags: 0,
            min_size: 1,
            quota_max_bytes: 0,
            quota_max_objects: 0,
            read_tier: None,
            write_tier: None,
            pg_num_pending: 1,
            options: BTreeMap::new(),
            stretch: None,
            last_merge: None,
            nonprimary_shards: 0,
            snap_context: SnapContext::default(),
            applications: BTreeMap::new(),
            created: SystemTime::UNIX_EPOCH,
            is_tiered: false,
            resend_epoch: 0,
            full_epoch: 0,
            splits: Vec::new(),
        }
    }
}

/// Reduces `value` to below `count`, in such a way that one more `count` splits only one remainder.
fn stable_mod(value: u32, count: u32) -> u32 {
    let mask = count.checked_next_power_of_two().map_or(u32::MAX, |power| power - 1);
    if value & mask < count { value & mask } else { value & (mask >> 1) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pgs_range_has_exactly_its_objects() {
        let mut rng = fastrand::Rng::with_seed(1);
        for pg_num in 1..40 {
            let pool = Pool { pg_num, ..Pool::replicated(3, "pool", 1) };
            for hash in (0..100).map(|_| rng.u32(..)) {
                let object = ObjectId::new(3, hash, "name");
                let holders: Vec<_> =
                    pool.pgs().filter(|pg| pool.objects_of(pg.seed).contains(&object)).collect();
                assert_eq!(holders, [pool.pg_of(hash)], "{pg_num} {hash:x}");
            }
        }
    }
}

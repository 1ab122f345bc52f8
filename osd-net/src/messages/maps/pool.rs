//! A pool of the OSD map, out of Ceph's `pg_pool_t`.

use bytes::Bytes;
use osd_net_msgr::wire::codec::{Decode, Decoder};

use super::skip::{ANY_VERSION, Skipped, Snapshots};
use crate::DecodeError;
use crate::crush::hash2;
use crate::messages::pg_id::PgId;

/// A pool with more PGs is refused. Ceph's own default limit is 65,536.
const MAX_PGS: u32 = 1 << 20;

const TYPE_ERASURE: u8 = 3;

// These are Ceph's `pg_pool_t::FLAG_*`.
const FLAG_HASHPSPOOL: u64 = 1;
const FLAG_CREATING: u64 = 1 << 15;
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
    /// How many of them CRUSH tells apart. While a pool splits, a new PG lies where its parent does.
    pgp_num: u32,
    pub(super) crush_rule: u8,
    /// In an erasure-coded pool, an OSD's position in a PG says which shard it holds.
    pub(crate) is_erasure_coded: bool,
    flags: u64,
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
        let (_, mut pool) = input.versioned("a pool", ANY_VERSION)?;
        let ([kind, size, crush_rule, _object_hash], (pg_num, pgp_num)): ([u8; 4], _) =
            pool.get()?;
        if pg_num > MAX_PGS {
            return Err(DecodeError::Invalid("a pool has more than 1,048,576 PGs"));
        }
        let _localized_pgs_and_last_changes: [u8; 24] = pool.get()?;
        let (_snapshots, _removed): (Vec<(u64, Skipped)>, Snapshots) = pool.get()?;
        let (_owner, flags): (u64, _) = pool.get()?;
        let (id, name, is_erasure_coded) = (0, String::new(), kind == TYPE_ERASURE);
        Ok(Self(Pool { id, name, size, pg_num, pgp_num, crush_rule, is_erasure_coded, flags }))
    }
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

    /// Returns the PG of an object with this hash. Given the seed of a PG that the pool does not have,
    /// it returns the one that this splits from or merges into.
    pub(crate) fn pg_of(&self, hash: u32) -> PgId {
        PgId::new(self.id, stable_mod(hash, self.pg_num))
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

    /// Returns whether the pool has Ceph 20's optimised erasure coding.
    pub(super) fn has_ec_optimizations(&self) -> bool {
        self.flags & FLAG_EC_OPTIMIZATIONS != 0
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
            is_erasure_coded: false,
            flags: 0,
        }
    }
}

/// Reduces `value` to below `count`, in such a way that one more `count` splits only one remainder.
fn stable_mod(value: u32, count: u32) -> u32 {
    let mask = count.checked_next_power_of_two().map_or(u32::MAX, |power| power - 1);
    if value & mask < count { value & mask } else { value & (mask >> 1) }
}

//! The versions of a PG's writes, and the names of its copies.

use std::cmp::Ordering;
use std::fmt;

use crate::rados::codec::{Decode, Decoder, Encode, Encoder};
use crate::rados::pg_id::PgId;
use crate::{DecodeError, encoded};

/// The shard of each copy in a replicated pool.
pub const NO_SHARD: i8 = -1;

encoded! {
    /// `eversion_t`: a write's place in its PG's log. It is shown as Ceph shows it, such as `17'423`.
    #[derive(Copy, Eq, Hash)]
    pub struct EVersion {
        /// This counts the PG's writes.
        version: u64,
        /// The epoch of the primary's map. It tells apart the writes of two primaries that have the same count.
        epoch: u32,
    }

    /// `spg_t`: a PG, and in an erasure-coded pool one shard of it.
    #[derive(Copy, Eq, PartialOrd, Ord, Hash)]
    pub struct Spg [version 1, compat 1] {
        pg: PgId,
        shard: i8 = NO_SHARD,
    }

    /// `pg_shard_t`: an OSD as the holder of a copy.
    #[derive(Copy, Eq, PartialOrd, Ord, Hash)]
    pub struct PgShard [version 1, compat 1] {
        osd: i32 = -1,
        shard: i8 = NO_SHARD,
    }
}

impl EVersion {
    /// This comes before every write.
    pub const ZERO: Self = Self { version: 0, epoch: 0 };
}

impl Ord for EVersion {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.epoch, self.version).cmp(&(other.epoch, other.version))
    }
}

impl PartialOrd for EVersion {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for EVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}'{}", self.epoch, self.version)
    }
}

/// This names a PG of a replicated pool.
impl From<PgId> for Spg {
    fn from(pg: PgId) -> Self {
        Self { pg, shard: NO_SHARD }
    }
}

/// This names an OSD in a replicated pool.
impl From<u32> for PgShard {
    fn from(osd: u32) -> Self {
        Self { osd: osd as i32, shard: NO_SHARD }
    }
}

/// `shard_id_set`: a bit for each shard of an erasure-coded PG.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ShardSet(pub u128);

/// It is encoded as two words, each with 7 bits to a byte.
impl Encode for ShardSet {
    fn encode(&self, out: &mut Encoder) {
        for mut word in [self.0 as u64, (self.0 >> 64) as u64] {
            while word >= 0x80 {
                out.put(word as u8 | 0x80);
                word >>= 7;
            }
            out.put(word as u8);
        }
    }
}

impl Decode for ShardSet {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let mut shards = 0;
        for word in [0, 64] {
            for shift in (0..64).step_by(7) {
                let byte: u8 = input.get()?;
                shards |= u128::from(u64::from(byte & 0x7f) << shift) << word;
                if byte < 0x80 {
                    break;
                }
            }
        }
        Ok(Self(shards))
    }
}

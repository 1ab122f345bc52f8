//! Ceph's `pg_t`.

use std::fmt;

use osd_net_msgr::wire::codec::{Decode, Decoder, Encode, Encoder};

use crate::DecodeError;

/// The id of a placement group (PG). It is shown as Ceph shows it, such as `3.1f`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct PgId {
    /// The id of the PG's pool.
    pub pool: i64,
    /// The PG's number within its pool.
    pub seed: u32,
}

impl PgId {
    /// Makes the id of a pool's PG.
    pub const fn new(pool: i64, seed: u32) -> Self {
        Self { pool, seed }
    }
}

impl fmt::Display for PgId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:x}", self.pool, self.seed)
    }
}

impl Encode for PgId {
    #[inline]
    fn encode(&self, out: &mut Encoder) {
        // The last field once named a preferred OSD.
        out.put(1u8).put(self.pool).put(self.seed).put(-1i32);
    }
}

impl Decode for PgId {
    #[inline]
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let ((_version, pool), (seed, _preferred)): ((u8, _), (_, i32)) = input.get()?;
        Ok(Self { pool, seed })
    }
}

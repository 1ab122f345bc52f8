//! Ceph's `hobject_t`, which names an object and gives it a place in its pool's order.

use std::cmp::Ordering;
use std::ops::Range;

use bytes::Bytes;
use osd_net_msgr::wire::codec::{Decode, Decoder, Encode, Encoder};

use crate::DecodeError;

/// The snapshot id of an object's current state, its head.
pub(crate) const CEPH_NOSNAP: u64 = u64::MAX - 1;
/// The snapshot id that stands for an object with all its snapshots.
pub(super) const CEPH_SNAPDIR: u64 = u64::MAX;

/// The full name of an object. It suits a store as a key.
///
/// The order is Ceph's: by pool, and then by the reversed bits of the hash. The objects of one
/// placement group therefore lie together, also after a split, and in the order of a listing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ObjectId {
    /// The id of the object's pool.
    pub pool: i64,
    /// The hash that places the object.
    pub hash: u32,
    /// The namespace, which is empty by default.
    pub namespace: Bytes,
    /// The locator key, which is hashed in place of the name unless it is empty.
    pub key: Bytes,
    /// The name.
    pub name: Bytes,
    snapshot: u64,
    is_max: bool,
}

impl ObjectId {
    /// This comes after every object.
    pub const MAX: Self = Self::first_at(i64::MIN, 0, true);

    /// This comes before every object. It is also the default.
    pub const MIN: Self = Self::first_at(i64::MIN, 0, false);

    /// Names the head of an object in the default namespace.
    pub fn new(pool: i64, hash: u32, name: impl Into<Bytes>) -> Self {
        Self { name: name.into(), snapshot: CEPH_NOSNAP, ..Self::first_at(pool, hash, false) }
    }

    /// Names the clone that keeps the object's state for the snapshots up to this one.
    #[must_use]
    pub fn at_snapshot(self, snapshot: u64) -> Self {
        Self { snapshot, ..self }
    }

    /// Returns the newest snapshot that a clone is for. A head has `u64::MAX - 1`.
    pub fn snapshot(&self) -> u64 {
        self.snapshot
    }

    /// Returns whether this is an object's current state, and no clone.
    pub fn is_head(&self) -> bool {
        self.snapshot == CEPH_NOSNAP
    }

    /// Returns the name under which this version of the object is built while it is recovered.
    #[must_use]
    pub fn temporary(&self, version: impl std::fmt::Display) -> Self {
        let name = [format!("temp_recovering_{version}_").as_bytes(), &self.name].concat();
        Self { name: name.into(), pool: Self::temporary_pool(self.pool), ..self.clone() }
    }

    /// Returns the id of the pool that has a pool's temporary objects.
    pub(crate) fn temporary_pool(pool: i64) -> i64 {
        (-2i64).wrapping_sub(pool)
    }

    /// Returns the range that has all objects of a pool.
    pub fn all_in(pool: i64) -> Range<Self> {
        Self::first_at(pool, 0, false)..Self::first_at(pool.saturating_add(1), 0, false)
    }

    /// Returns what comes before every object with this hash.
    pub(crate) const fn first_at(pool: i64, hash: u32, is_max: bool) -> Self {
        Self {
            pool,
            hash,
            namespace: Bytes::new(),
            key: Bytes::new(),
            name: Bytes::new(),
            snapshot: 0,
            is_max,
        }
    }

    pub(super) fn is_max(&self) -> bool {
        self.is_max
    }

    fn place(&self) -> impl Ord {
        (self.is_max, self.pool, self.hash.reverse_bits())
    }

    fn names(&self) -> impl Ord + '_ {
        let locator = if self.key.is_empty() { &self.name } else { &self.key };
        (&self.namespace, locator, &self.name, self.snapshot, &self.key)
    }

    fn has_only_a_name(&self) -> bool {
        self.namespace.is_empty() && self.key.is_empty()
    }
}

impl Default for ObjectId {
    fn default() -> Self {
        Self::MIN
    }
}

impl Ord for ObjectId {
    fn cmp(&self, other: &Self) -> Ordering {
        self.place().cmp(&other.place()).then_with(|| {
            // Most objects need one comparison of bytes, instead of four.
            if self.has_only_a_name() && other.has_only_a_name() {
                return (&self.name, self.snapshot).cmp(&(&other.name, other.snapshot));
            }
            self.names().cmp(&other.names())
        })
    }
}

impl PartialOrd for ObjectId {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Encode for ObjectId {
    fn encode(&self, out: &mut Encoder) {
        out.versioned(4, 3, |out| {
            out.put(&self.key).put(&self.name).put(self.snapshot).put(self.hash).put(self.is_max);
            out.put(&self.namespace).put(self.pool);
        });
    }
}

impl Decode for ObjectId {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let (_, mut id) = input.versioned("an object's id", 4)?;
        let ((key, name), (snapshot, hash)) = id.get()?;
        let (is_max, (namespace, pool)) = id.get()?;
        Ok(if is_max {
            Self::MAX
        } else {
            Self { pool, hash, namespace, key, name, snapshot, is_max }
        })
    }
}

//! One object of a store, and how much of the store's capacity it takes.

use std::ops::Range;
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use bytes::Bytes;
use osd_net::Payload;
use osd_net::osd::{Errno, Truncation};
use rpds::RedBlackTreeMapSync;

/// This is the default of Ceph's `osd_max_object_size`.
pub(super) const MAX_OBJECT_SIZE: u64 = 128 << 20;

/// The bytes that an attribute or an omap entry is charged for its bookkeeping.
const ENTRY_OVERHEAD: u64 = 256;

/// The bytes of one object, which may be sparse. A clone keeps what it had, so that a request can be undone.
pub(super) trait Data: Clone + Default + Send + Sync + 'static {
    /// The bytes that each object is charged for its data, besides their length.
    const OVERHEAD: u64 = 0;

    fn len(&self) -> usize;

    /// Returns the part of `range` that lies within the object.
    fn read(&self, range: Range<usize>) -> Result<Payload, Errno>;

    /// Writes at `offset`, and extends the object if necessary. Earlier reads are not affected.
    fn write(&mut self, offset: usize, data: &Payload);

    /// Replaces the whole content.
    fn replace(&mut self, data: &Payload);

    /// Sets the size. What is added reads as zeros.
    fn resize(&mut self, len: usize);

    /// Returns at most how many bytes a write at this offset has to fill or to copy besides its own.
    fn work_at(&self, offset: u64) -> u64;

    /// Returns the same content, with its small parts in new allocations.
    fn reallocated(&self) -> Self;
}

#[derive(Clone, Default)]
pub(super) struct Object<D> {
    pub(super) data: D,
    /// Most objects have none. It is shared with the copy that undoes a request, until it changes.
    metadata: Option<Arc<Metadata>>,
    pub(super) modified: Option<SystemTime>,
    pub(super) version: u64,
    /// The number of the latest of CephFS's truncations that has been applied.
    pub(super) truncations: u32,
    /// Ceph's `FLAG_OMAP`: the omap has been written since it was last cleared.
    pub(super) has_omap: bool,
}

#[derive(Clone, Default)]
pub(super) struct Metadata {
    pub(super) xattrs: Table,
    pub(super) omap: Table,
    pub(super) omap_header: Bytes,
}

/// Keys with their values, and the bytes that they take.
#[derive(Clone, Default)]
pub(super) struct Table {
    /// A clone shares the entries, so undoing a request costs no copy of a large omap.
    pub(super) entries: RedBlackTreeMapSync<Bytes, Bytes>,
    cost: u64,
    /// No entry has ever cost more than this.
    largest: u64,
}

pub(super) static NO_METADATA: LazyLock<Metadata> = LazyLock::new(Metadata::default);

/// The bytes that the tables of an object take even if they are empty.
pub(super) const METADATA_OVERHEAD: u64 = 128;

impl<D: Data> Object<D> {
    pub(super) fn size(&self) -> u64 {
        self.data.len() as u64
    }

    /// Returns the size for a read that ends at `end`. A client may know of a truncation that has not
    /// reached this object yet.
    pub(super) fn size_for(&self, end: u64, truncation: Option<Truncation>) -> u64 {
        let pending = truncation.filter(|it| it.sequence > self.truncations && end > it.size);
        pending.map_or(self.size(), |it| it.size.min(self.size()))
    }

    /// Drops the data, the attributes and the omap.
    pub(super) fn clear(&mut self) {
        (self.data, self.metadata) = Default::default();
    }

    pub(super) fn metadata(&self) -> &Metadata {
        self.metadata.as_deref().unwrap_or(&NO_METADATA)
    }

    pub(super) fn metadata_mut(&mut self) -> &mut Metadata {
        Arc::make_mut(self.metadata.get_or_insert_default())
    }

    /// Returns the same object in new allocations.
    pub(super) fn reallocated(self) -> Self {
        let copy = |Metadata { xattrs, omap, omap_header }: &Metadata| Metadata {
            xattrs: xattrs.reallocated(),
            omap: omap.reallocated(),
            omap_header: Bytes::copy_from_slice(omap_header),
        };
        let metadata = self.metadata.as_deref().map(copy).map(Arc::new);
        Self { data: self.data.reallocated(), metadata, ..self }
    }

    /// Returns the bytes of the content. Holes count in full.
    pub(super) fn cost(&self) -> u64 {
        let of_metadata = |it: &Arc<Metadata>| {
            METADATA_OVERHEAD + it.xattrs.cost + it.omap.cost + it.omap_header.len() as u64
        };
        self.size() + self.metadata.as_ref().map_or(0, of_metadata)
    }
}

impl Table {
    pub(super) fn cost_of(key: &[u8], value: &[u8]) -> u64 {
        ENTRY_OVERHEAD + (key.len() + value.len()) as u64
    }

    /// Returns the bytes that this many entries take at most.
    pub(super) fn cost_of_any(&self, count: u64) -> u64 {
        self.cost.min(self.largest.saturating_mul(count))
    }

    /// A table is copied whole before the old one is freed, so one that is larger than any object stays where it is.
    fn reallocated(&self) -> Self {
        if self.cost > MAX_OBJECT_SIZE {
            return self.clone();
        }
        let mut copy = Self::default();
        self.entries.iter().for_each(|(key, value)| copy.insert(key, value));
        copy
    }

    /// Returns the bytes that the table would take if `key` had this value.
    pub(super) fn cost_with(&self, key: &[u8], value: &[u8]) -> u64 {
        self.cost_without(key) + Self::cost_of(key, value)
    }

    fn cost_without(&self, key: &[u8]) -> u64 {
        self.cost - self.entries.get(key).map_or(0, |value| Self::cost_of(key, value))
    }

    /// The bytes are copied, since they would otherwise keep their whole request in memory.
    pub(super) fn insert(&mut self, key: &[u8], value: &[u8]) {
        self.cost = self.cost_with(key, value);
        self.largest = self.largest.max(Self::cost_of(key, value));
        self.entries.insert_mut(Bytes::copy_from_slice(key), Bytes::copy_from_slice(value));
    }

    pub(super) fn remove(&mut self, key: &[u8]) {
        self.cost = self.cost_without(key);
        self.entries.remove_mut(key);
    }
}

/// Drops the value by which CephFS says that a file was never truncated.
pub(super) fn effective(truncation: Option<Truncation>) -> Option<Truncation> {
    truncation.filter(|it| (it.sequence, it.size) != (1, u64::MAX))
}

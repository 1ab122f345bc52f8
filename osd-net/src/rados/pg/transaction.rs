//! `ObjectStore::Transaction`: what a primary has its replicas' stores do for one write.

use bytes::Bytes;

use crate::Payload;
use crate::rados::osd_op::ObjectId;
use crate::rados::pg_id::PgId;

/// The changes of one write to the objects of a replicated PG. A store must apply them in order, and all or none.
///
/// It is empty if the receiver will get the object by backfill or recovery, and must only log the write.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Transaction {
    /// The PG, which an empty transaction does not have.
    pub pg: PgId,
    /// Each change, with its object.
    pub changes: Vec<(ObjectId, Change)>,
    /// The client's `CEPH_OSD_OP_FLAG_FADVISE_*` hints.
    pub fadvise_flags: u32,
}

/// One change of an object in a store. Only the first four make an object that is missing.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant's comment explains its fields")]
pub enum Change {
    /// Makes an object that is known not to exist.
    Create,
    /// Makes the object, unless it exists.
    Touch,
    /// Writes at an offset. Data of 32 KiB or more stays in the buffers that have received it. A transaction's longest
    /// write is [aligned](Payload::is_aligned) there, and has its [checksums](Payload::block_checksums). From a primary
    /// before Ceph 20, it is so only if it begins at a block.
    Write { offset: u64, data: Payload },
    /// Fills a range with zeros. The object grows to its end, unless the range is empty.
    Zero { offset: u64, len: u64 },
    /// Sets the length. It is no error if the object is missing.
    Truncate { len: u64 },
    /// Removes the object with its attributes and its omap. It is no error if the object is missing.
    Remove,
    /// Sets attributes, and leaves the others.
    SetAttrs(Vec<(Bytes, Bytes)>),
    /// Removes one attribute, if the object has it.
    RemoveAttr(Bytes),
    /// Removes every attribute.
    RemoveAttrs,
    /// Makes `to` a copy of the object, with its attributes and its omap.
    Clone { to: ObjectId },
    /// Copies a range of the data into `to`, which is made if it is missing.
    CloneRange { offset: u64, len: u64, to: ObjectId, to_offset: u64 },
    /// Gives the object another name.
    Rename { to: ObjectId },
    /// Removes the omap's keys and its header.
    OmapClear,
    /// Sets keys of the omap. If one comes twice, its last value holds.
    OmapSet(Vec<(Bytes, Bytes)>),
    /// Removes keys from the omap.
    OmapRemove(Vec<Bytes>),
    /// Removes the keys from `first` on that are before `end`.
    OmapRemoveRange { first: Bytes, end: Bytes },
    /// Sets the omap's header.
    OmapSetHeader(Bytes),
    /// Says how large the object and its writes are likely to be. A store may ignore it.
    SetAllocHint { object_size: u64, write_size: u64, flags: u32 },
}

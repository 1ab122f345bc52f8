//! [`OsdOp`], and the calls that build and read it.

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use osd_net_msgr::{Permit, clock};
use smallvec::{SmallVec, smallvec};

use super::admission::Admission;
use super::codes::{
    CHECKSUM, CMP_EXT, LIST_SNAPS, READ, SET_ALLOC_HINT, SPARSE_READ, TYPE_MASK, TYPE_PG,
};
use super::common::{
    FLAG_FULL_TRY, FLAG_ON_DISK, FLAG_PG_OP, FLAG_READ, FLAG_RETURN_VEC, FLAG_WRITE,
};
use super::encoded_operation::{EncodedOperation, OpHeader};
use super::object_id::{CEPH_NOSNAP, CEPH_SNAPDIR, ObjectId};
use super::operation::Operation;
use crate::rados::pg_id::PgId;
use crate::{EntityName, Priority};

/// Ceph's `MOSDOp`: a client's request for operations on one object, to be performed in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OsdOp {
    pub(super) tid: u64,
    pub(super) priority: Priority,
    pub(super) pgid: PgId,
    pub(super) epoch: u32,
    pub(super) flags: u32,
    pub(super) retry_attempt: i32,
    pub(super) incarnation: u32,
    pub(super) object: Bytes,
    pub(super) hash: u32,
    pub(super) namespace: Bytes,
    pub(super) snapshot: u64,
    pub(super) modified: SystemTime,
    pub(super) features: u64,
    pub(super) ops: SmallVec<[EncodedOperation; 1]>,
    /// This is `None` if each of those fields has its default, as in most requests.
    pub(super) rare: Option<Box<RareFields>>,
    /// Whether the request writes, once an OSD has asked its service about the methods that it calls.
    pub(crate) writes: Option<bool>,
    /// An OSD in a cluster sets this when it gives the request to its service.
    pub(crate) admission: Option<Arc<Admission>>,
    /// The received message's share of its policy's throttle.
    pub(super) permit: Permit,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct RareFields {
    pub(super) shard: i8,
    /// The id that a client has chosen, so that it outlasts the client's own restart.
    pub(super) id: Option<RequestId>,
    pub(super) trace: [u8; 24],
    /// The OpenTelemetry context of version 9, if the request is traced.
    pub(super) span: Option<Bytes>,
    pub(super) locator_key: Bytes,
    /// The hash that the client has chosen, or -1.
    pub(super) locator_hash: i64,
    pub(super) snap_context: SnapContext,
}

impl RareFields {
    /// This is faster than comparing with [`USUAL_FIELDS`], and every request needs it.
    pub(super) fn is_usual(&self) -> bool {
        let Self { shard, id, trace, span, locator_key, locator_hash, snap_context } = self;
        (*shard, *locator_hash, snap_context.sequence, *trace) == (-1, -1, 0, [0; 24])
            && id.is_none()
            && span.is_none()
            && locator_key.is_empty()
            && snap_context.snapshots.is_empty()
    }
}

static USUAL_FIELDS: RareFields = RareFields {
    shard: -1,
    id: None,
    trace: [0; 24],
    span: None,
    locator_key: Bytes::new(),
    locator_hash: -1,
    snap_context: SnapContext { sequence: 0, snapshots: Vec::new() },
};

crate::encoded! {
    /// Ceph's `osd_reqid_t`. A request that is sent again keeps it.
    #[derive(Copy, Eq, Hash)]
    pub struct RequestId [version 2, compat 2] {
        /// The client.
        client: EntityName,
        /// The client's transaction id.
        tid: u64,
        /// The client's incarnation.
        incarnation: u32,
    }
}

/// This is the form in Ceph's logs, such as `client.4123.0:17`.
impl std::fmt::Display for RequestId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}:{}", self.client, self.incarnation, self.tid)
    }
}

/// The snapshots that exist when a write is made. A write must keep the object's old state for
/// those that are newer than the object.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SnapContext {
    /// The newest snapshot id that has been given out.
    pub sequence: u64,
    /// The ids of the snapshots, newest first.
    pub snapshots: Vec<u64>,
}

impl OsdOp {
    /// The [`Message::kind`](crate::Message::kind) of a request, `CEPH_MSG_OSD_OP`.
    pub const KIND: u16 = 42;

    /// Makes a request with these operations. A [`Client`](crate::client::Client) can send it as it is.
    ///
    /// # Panics
    /// Panics if there are more than 65,535 operations, or if the name of a class or a method is over
    /// 255 bytes. The encoding cannot count more.
    #[inline]
    pub fn with_operations(
        pool: i64,
        object: impl Into<Bytes>,
        operations: impl IntoIterator<Item = Operation>,
    ) -> Self {
        let mut request = Self::without_operations(pool, object.into());
        operations.into_iter().for_each(|operation| request.push(operation));
        request
    }

    fn without_operations(pool: i64, object: Bytes) -> Self {
        Self {
            tid: 0,
            priority: Priority::DEFAULT,
            pgid: PgId { pool, seed: 0 },
            epoch: 0,
            flags: FLAG_ON_DISK,
            retry_attempt: 0,
            incarnation: 0,
            object,
            hash: 0,
            namespace: Bytes::new(),
            snapshot: CEPH_NOSNAP,
            modified: SystemTime::UNIX_EPOCH,
            features: 0,
            ops: smallvec![],
            rare: None,
            writes: None,
            admission: None,
            permit: Permit::default(),
        }
    }

    #[inline]
    fn push(&mut self, operation: Operation) {
        assert!(self.ops.len() < u16::MAX.into(), "too many operations in one request");
        if let Operation::List { cursor, .. } = &operation {
            self.hash = cursor.hash;
        }
        let encoded = operation.encode();
        if encoded.header.code == LIST_SNAPS {
            self.snapshot = CEPH_SNAPDIR;
        }
        if encoded.header.may_write() {
            (self.flags, self.modified) = (self.flags | FLAG_WRITE, clock::system_time());
        } else if encoded.header.code & TYPE_MASK == TYPE_PG {
            self.flags |= FLAG_READ | FLAG_PG_OP;
        } else {
            self.flags |= FLAG_READ;
        }
        self.ops.push(encoded);
    }

    /// Adds `CEPH_OSD_OP_FLAG_*` to the operation at `index`, if there is one. With `FAILOK`, which is 2,
    /// that operation may fail without failing the request.
    #[must_use]
    pub fn with_operation_flags(mut self, index: usize, flags: u32) -> Self {
        self.ops.get_mut(index).into_iter().for_each(|op| op.header.flags |= flags);
        self
    }

    /// Replaces the request's `CEPH_OSD_FLAG_*`. To add some, include its [`flags`](Self::flags).
    #[must_use]
    pub fn with_flags(self, flags: u32) -> Self {
        Self { flags, ..self }
    }

    /// Sets the modification time that a write gives the object. By default it is the present.
    #[must_use]
    pub fn with_modified(self, modified: SystemTime) -> Self {
        Self { modified, ..self }
    }

    /// Addresses the snapshot with this id, instead of the object's head.
    #[must_use]
    pub fn at_snapshot(self, snapshot: u64) -> Self {
        Self { snapshot, ..self }
    }

    /// Says how often the request has been sent before. Its reply repeats that.
    #[must_use]
    pub fn with_attempt(mut self, attempt: u16) -> Self {
        self.retry_attempt = attempt.into();
        self
    }

    /// Sets the transaction id, which the reply repeats. A Ceph OSD skips a write as a duplicate if
    /// it has already seen the same id from this client.
    #[must_use]
    pub fn with_tid(mut self, tid: u64) -> Self {
        self.tid = tid;
        self
    }

    /// Sets the priority, which the reply inherits.
    #[must_use]
    pub fn with_priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Sets the object's namespace.
    #[must_use]
    pub fn in_namespace(self, namespace: impl Into<Bytes>) -> Self {
        Self { namespace: namespace.into(), ..self }
    }

    /// Sets the locator key, which places the object instead of its name. Objects with one key share a PG.
    #[must_use]
    pub fn with_locator_key(mut self, key: impl Into<Bytes>) -> Self {
        self.rare_mut().locator_key = key.into();
        self
    }

    /// Makes a write go to its OSD even while its pool is full, where it would wait otherwise. It then fails if it
    /// needs room. This is `CEPH_OSD_FLAG_FULL_TRY`, with which a client can remove objects from a full pool.
    #[must_use]
    pub fn with_full_try(mut self) -> Self {
        self.flags |= FLAG_FULL_TRY;
        self
    }

    /// Addresses a PG, which may be of another pool, and in an erasure-coded pool its primary's shard.
    pub(crate) fn at_shard(mut self, pg: PgId, shard: Option<u8>) -> Self {
        self.pgid = pg;
        if shard.is_some() || self.rare.is_some() {
            self.rare_mut().shard = shard.map_or(-1, |it| it as i8);
        }
        self
    }

    /// Sets the object's placement by hand: the placement group's number in its pool, the
    /// [hash](crate::cluster::Pool::hash_of) of the object's name, and the epoch of the OSD map. A
    /// [`Client`](crate::client::Client) does this by itself.
    #[must_use]
    pub fn placed(mut self, group: u32, hash: u32, epoch: u32) -> Self {
        (self.pgid.seed, self.hash, self.epoch) = (group, hash, epoch);
        self
    }

    /// Returns the transaction id.
    pub fn tid(&self) -> u64 {
        self.tid
    }

    /// Returns the epoch of the client's OSD map.
    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    /// Returns the id of the object's pool.
    pub fn pool(&self) -> i64 {
        self.pgid.pool
    }

    /// Returns the object's namespace, which need not be UTF-8.
    pub fn namespace(&self) -> &[u8] {
        &self.namespace
    }

    /// Returns the object's name, which need not be UTF-8.
    pub fn object(&self) -> &[u8] {
        &self.object
    }

    /// Returns the id of the snapshot that the request addresses, or `None` for the object's head.
    /// [`Operation::ListSnapshots`] addresses the head.
    pub fn snapshot(&self) -> Option<u64> {
        (![CEPH_NOSNAP, CEPH_SNAPDIR].contains(&self.snapshot)).then_some(self.snapshot)
    }

    /// Returns the modification time as the client has sent it. A store wants
    /// [`new_modified`](Self::new_modified).
    pub fn modified(&self) -> SystemTime {
        self.modified
    }

    /// Returns the modification time that a write gives the object. A client sends 0 to keep the
    /// object's time, and this is then `None`.
    pub fn new_modified(&self) -> Option<SystemTime> {
        (self.modified != SystemTime::UNIX_EPOCH).then_some(self.modified)
    }

    /// Returns whether the request can fail after one of its writes has succeeded. If not, a store
    /// whose single operations are atomic may write in place. An allocation hint for an object that
    /// `exists` leaves nothing to undo.
    pub fn may_need_undo(&self, exists: bool) -> bool {
        let Some((last, earlier)) = self.ops.split_last() else { return false };
        // With `RETURNVEC`, any output that is too long fails the request after its last operation.
        let may_overflow = self.flags & FLAG_RETURN_VEC != 0 && last.header.may_write();
        let needs_undo = |it: &OpHeader| it.may_write() && !(exists && it.code == SET_ALLOC_HINT);
        may_overflow || earlier.iter().any(|op| needs_undo(&op.header))
    }

    /// Decodes the operations, to look at them. To run them, use
    /// [`OsdOpReply::performing`](super::OsdOpReply::performing). A request that is
    /// [void](crate::osd::Request::is_void) has none.
    pub fn operations(&self) -> impl Iterator<Item = Operation> {
        let ops = if self.is_void() { &[] } else { &self.ops[..] };
        ops.iter().map(Operation::decode)
    }

    /// Returns each range of the object's data that running the request may read, so that a store can load them
    /// first. A range may reach past the object's end.
    pub fn ranges_to_read(&self) -> impl Iterator<Item = Range<u64>> {
        // A malformed operation counts too, since the error that it gets may depend on the data.
        self.headers().filter_map(|header| match (header.code, header.extent()) {
            (READ, (offset, 0)) | (CHECKSUM, (offset @ 0, 0)) => Some(offset..u64::MAX),
            (READ | SPARSE_READ | CHECKSUM | CMP_EXT, (offset, len)) => {
                Some(offset..offset.saturating_add(len))
            }
            _ => None,
        })
    }

    #[inline]
    pub(crate) fn is_void(&self) -> bool {
        self.admission.as_ref().is_some_and(|admission| admission.is_void(self))
    }

    /// Returns each operation's `CEPH_OSD_OP_FLAG_*`, such as its advice for a cache.
    pub fn operation_flags(&self) -> impl Iterator<Item = u32> {
        self.headers().map(|header| header.flags)
    }

    /// Returns whether the request addresses a placement group, and names no object. That holds for
    /// [`Operation::List`], and for Ceph's other PG operations, such as a filtered listing. Those come
    /// as [`Operation::Other`]. Never answer one with `ENOENT`, which reads as an empty pool.
    pub fn is_listing(&self) -> bool {
        self.headers().any(|header| header.code & TYPE_MASK == TYPE_PG)
    }

    /// Returns the request's `CEPH_OSD_FLAG_*`.
    pub fn flags(&self) -> u32 {
        self.flags
    }

    /// Returns the id of the request, if `client` has sent it.
    pub fn id(&self, client: EntityName) -> RequestId {
        self.rare().id.unwrap_or(RequestId { client, incarnation: self.incarnation, tid: self.tid })
    }

    /// Returns how often the client has sent the request before.
    pub fn attempt(&self) -> u32 {
        self.retry_attempt.max(0) as u32
    }

    /// Returns the placement group that the client has addressed, and its shard in an erasure-coded
    /// pool.
    pub fn target(&self) -> (PgId, Option<u8>) {
        (self.pgid, self.rare().shard.try_into().ok())
    }

    /// Returns the hash that places the object.
    pub fn hash(&self) -> u32 {
        self.hash
    }

    /// Returns the locator key, which is empty unless the client has set one.
    pub fn locator_key(&self) -> &[u8] {
        &self.rare().locator_key
    }

    /// Returns the full name of the object's head. It is a copy, so keeping it holds no other memory.
    pub fn object_id(&self) -> ObjectId {
        let mut id = ObjectId::new(self.pool(), self.hash, Bytes::copy_from_slice(&self.object));
        if !self.namespace.is_empty() {
            id.namespace = Bytes::copy_from_slice(&self.namespace);
        }
        // Ceph drops a key that only repeats the name.
        if let Some(rare) = self.rare.as_ref().filter(|it| it.locator_key != self.object) {
            id.key = Bytes::copy_from_slice(&rare.locator_key);
        }
        id
    }

    /// Returns the snapshots that the client itself manages.
    /// [`Request::snap_context`](crate::osd::Request::snap_context) also has those of the pool.
    pub fn snap_context(&self) -> &SnapContext {
        &self.rare().snap_context
    }

    fn rare_mut(&mut self) -> &mut RareFields {
        self.rare.get_or_insert_with(|| Box::new(USUAL_FIELDS.clone()))
    }

    pub(super) fn rare(&self) -> &RareFields {
        self.rare.as_deref().unwrap_or(&USUAL_FIELDS)
    }

    /// Returns whether the request may change its object. A call of a method counts as a write,
    /// unless the OSD that has admitted the request knows that the method only reads.
    #[inline]
    pub fn is_write(&self) -> bool {
        self.writes.unwrap_or_else(|| self.headers().any(OpHeader::may_write))
    }

    /// Returns whether the request may run now. Only one that an OSD has admitted can have become void.
    #[inline]
    pub(crate) fn begin(&self) -> bool {
        self.admission.as_ref().is_none_or(|admission| admission.begin(self))
    }
}

//! [`OsdOp`], and the calls that build and read it.

use std::time::SystemTime;

use bytes::Bytes;
use osd_net_msgr::Permit;
use smallvec::{SmallVec, smallvec};

use super::codes::{CALL, FLAG_FAIL_OK, MODE_READ, TYPE_MASK, TYPE_PG, WATCH};
use super::common::{
    FLAG_BALANCE_READS, FLAG_FULL_FORCE, FLAG_FULL_TRY, FLAG_LOCALIZE_READS, FLAG_ON_DISK,
    FLAG_PG_OP, FLAG_READ, FLAG_RETURN_VEC, FLAG_WRITE,
};
use super::object_id::{CEPH_NOSNAP, CEPH_SNAPDIR, ObjectId};
use super::op::{Op, OpHeader};
use super::operation::{Operation, WatchAction};
use crate::messages::pg_id::PgId;
use crate::{EntityName, Payload, Priority};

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
    pub(super) ops: SmallVec<[Op; 1]>,
    /// Each operation's header as it came, since an [`Op`] leaves some arguments out.
    pub(super) headers: SmallVec<[OpHeader; 1]>,
    /// This is `None` if each of those fields has its default, as in most requests.
    pub(super) rare: Option<Box<RareFields>>,
    /// Whether the request is known to write, which for a call only its class can tell.
    pub(crate) is_admitted_as_write: bool,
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

/// Ceph's `osd_reqid_t`. A request that is sent again keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId {
    /// The client.
    pub client: EntityName,
    /// The client's incarnation.
    pub incarnation: u32,
    /// The client's transaction id.
    pub tid: u64,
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

    /// Makes a request with one operation. A Ceph OSD also needs [`placed`](Self::placed).
    pub fn new(pool: i64, object: impl Into<Bytes>, op: Op) -> Self {
        let mut request = Self::without_operations(pool, object.into());
        request.push(op.header(), op);
        request
    }

    /// Makes a request with these operations.
    ///
    /// # Panics
    /// Panics as [`and`](Self::and) does, or if the name of a class or a method is over 255 bytes.
    pub fn with_operations(
        pool: i64,
        object: impl Into<Bytes>,
        operations: impl IntoIterator<Item = Operation>,
    ) -> Self {
        operations.into_iter().fold(
            Self::without_operations(pool, object.into()),
            |mut request, operation| {
                if let Operation::Call { class, method, .. } = &operation {
                    assert!(
                        class.len().max(method.len()) <= u8::MAX.into(),
                        "the name of a class or a method is too long"
                    );
                }
                if operation == Operation::ListSnapshots {
                    request.snapshot = CEPH_SNAPDIR;
                }
                let (header, data) = operation.encode();
                let other = || Op::Other {
                    code: header.code,
                    arguments: header.arguments,
                    data: data.clone(),
                };
                let op = Op::decode(header, &mut data.clone()).unwrap_or_else(|_| other());
                request.push(header, op);
                request
            },
        )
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
            headers: smallvec![],
            rare: None,
            is_admitted_as_write: false,
            permit: Permit::default(),
        }
    }

    /// Adds an operation.
    ///
    /// # Panics
    /// Panics if the request already has 65,535 operations, the most that its encoding can count.
    #[must_use]
    pub fn and(mut self, op: Op) -> Self {
        self.push(op.header(), op);
        self
    }

    #[inline]
    fn push(&mut self, header: OpHeader, op: Op) {
        assert!(self.ops.len() < u16::MAX.into(), "too many operations in one request");
        if op.is_write() {
            (self.flags, self.modified) = (self.flags | FLAG_WRITE, SystemTime::now());
        } else {
            self.flags |=
                if header.code & TYPE_MASK == TYPE_PG { FLAG_READ | FLAG_PG_OP } else { FLAG_READ };
        }
        self.ops.push(op);
        self.headers.push(header);
    }

    /// Lets the last operation fail without failing the request. This is Ceph's `FAILOK`.
    #[must_use]
    pub fn may_fail(self) -> Self {
        let last = self.ops.len().saturating_sub(1);
        self.with_operation_flags(last, FLAG_FAIL_OK)
    }

    /// Adds `CEPH_OSD_OP_FLAG_*` to the operation at `index`, if there is one.
    #[must_use]
    pub fn with_operation_flags(mut self, index: usize, flags: u32) -> Self {
        self.headers.get_mut(index).into_iter().for_each(|header| header.flags |= flags);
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

    /// Sets the object's placement, which a Ceph OSD needs: the placement group's number in its
    /// pool, the hash of the object's name, and the epoch of the OSD map.
    /// [`Monitor::locate`](crate::cluster::Monitor::locate) and `ceph osd map` give them.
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
        let may_overflow = self.flags & FLAG_RETURN_VEC != 0 && last.is_write();
        may_overflow || earlier.iter().any(|op| op.is_write() && !(exists && op.is_hint()))
    }

    /// Returns the operations, in order.
    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    /// Returns the same operations, with their types.
    pub fn operations(&self) -> impl Iterator<Item = Operation> {
        let operations = self.headers.iter().zip(&self.ops);
        operations
            .map(|(header, op)| Operation::decode(header, op.data().unwrap_or(&Payload::new())))
    }

    /// Returns each operation's `CEPH_OSD_OP_FLAG_*`, such as its advice for a cache.
    pub fn operation_flags(&self) -> impl Iterator<Item = u32> {
        self.headers.iter().map(|header| header.flags)
    }

    /// Returns whether the request addresses a placement group, and names no object. That holds for
    /// [`Operation::List`], and for Ceph's other PG operations, such as a filtered listing. Those come
    /// as [`Operation::Other`]. Never answer one with `ENOENT`, which reads as an empty pool.
    pub fn is_listing(&self) -> bool {
        self.headers.iter().any(|header| header.code & TYPE_MASK == TYPE_PG)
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

    pub(super) fn rare(&self) -> &RareFields {
        self.rare.as_deref().unwrap_or(&USUAL_FIELDS)
    }

    /// Returns whether an operation reads and whether one writes, as capabilities count that. The
    /// calls of object classes are left out.
    pub(crate) fn reads_and_writes(&self) -> (bool, bool) {
        let is_ping = |header: &OpHeader| {
            header.code == WATCH && header.arguments[16] == WatchAction::Ping as u8
        };
        let others =
            || self.headers.iter().zip(&self.ops).filter(|(header, _)| header.code != CALL);
        // A watch depends on the watches before it, so it reads too.
        let reads =
            others().any(|(header, _)| header.code & MODE_READ != 0 || header.code == WATCH);
        (reads, others().any(|(header, op)| op.is_write() && !is_ping(header)))
    }

    /// Returns whether the client wants an error from a full pool, and whether it wants the write even so.
    /// A client that keeps no map would never learn that there is room again, so it gets the error.
    pub(crate) fn tries_and_forces_when_full(&self) -> (bool, bool) {
        (self.flags & FLAG_FULL_TRY != 0 || self.epoch == 0, self.flags & FLAG_FULL_FORCE != 0)
    }

    pub(crate) fn allows_replica(&self) -> bool {
        self.flags & (FLAG_BALANCE_READS | FLAG_LOCALIZE_READS) != 0
    }

    /// Returns the length of the operations' input.
    pub(crate) fn data_len(&self) -> usize {
        self.ops.iter().filter_map(Op::data).map(Payload::len).sum()
    }
}

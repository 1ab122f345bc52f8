//! Encodes and decodes `MOSDOp`.

use std::time::SystemTime;

use bytes::Bytes;
use osd_net_msgr::Permit;
use osd_net_msgr::wire::codec::{Decoder, Encoder, UTime};
use smallvec::{SmallVec, smallvec};

use super::common::{FLAG_ON_DISK, FLAG_READ, FLAG_WRITE, NO_TRACE, VERSION, check_header};
use super::op::Op;
use crate::messages::pg_id::PgId;
use crate::{DecodeError, Message, Payload, Priority};

/// The snapshot id of an object's current state, its head.
const CEPH_NOSNAP: u64 = u64::MAX - 1;
const NO_SHARD: i8 = -1;

/// The length of a front without the object's name, its namespace and the operations.
const FIXED_LEN: usize = 171;
/// The length that each operation adds to a front.
const OP_LEN: usize = 38;

/// Ceph's `MOSDOp`: a client's request for operations on one object, to be performed in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OsdOp {
    pub(super) tid: u64,
    pub(super) priority: Priority,
    pub(super) pgid: PgId,
    pub(super) epoch: u32,
    pub(super) flags: u32,
    pub(super) retry_attempt: i32,
    pub(super) object: Bytes,
    pub(crate) hash: u32,
    namespace: Bytes,
    snapshot: u64,
    modified: SystemTime,
    ops: SmallVec<[Op; 1]>,
    /// The received message's share of its policy's throttle.
    permit: Permit,
}

impl OsdOp {
    /// The [`Message::kind`] of a request, `CEPH_MSG_OSD_OP`.
    pub const KIND: u16 = 42;

    /// Makes a request with one operation. A Ceph OSD also needs [`placed`](Self::placed).
    pub fn new(pool: i64, object: impl Into<Bytes>, op: Op) -> Self {
        let empty = Self {
            tid: 0,
            priority: Priority::DEFAULT,
            pgid: PgId { pool, seed: 0 },
            epoch: 0,
            flags: FLAG_ON_DISK,
            retry_attempt: 0,
            object: object.into(),
            hash: 0,
            namespace: Bytes::new(),
            snapshot: CEPH_NOSNAP,
            modified: SystemTime::UNIX_EPOCH,
            ops: smallvec![],
            permit: Permit::default(),
        };
        empty.and(op)
    }

    /// Adds an operation.
    ///
    /// # Panics
    /// Panics if the request already has 65,535 operations, the most that its encoding can count.
    #[must_use]
    pub fn and(mut self, op: Op) -> Self {
        assert!(self.ops.len() < u16::MAX.into(), "too many operations in one request");
        if op.is_write() {
            (self.flags, self.modified) = (self.flags | FLAG_WRITE, SystemTime::now());
        } else {
            self.flags |= FLAG_READ;
        }
        self.ops.push(op);
        self
    }

    /// Sets the transaction id, which the reply repeats. A Ceph OSD skips a write as a duplicate if
    /// it has already seen the same id from this client.
    #[must_use]
    pub fn with_tid(self, tid: u64) -> Self {
        Self { tid, ..self }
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
    pub fn placed(self, group: u32, hash: u32, epoch: u32) -> Self {
        Self { pgid: PgId { seed: group, ..self.pgid }, hash, epoch, ..self }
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
    pub fn snapshot(&self) -> Option<u64> {
        (self.snapshot != CEPH_NOSNAP).then_some(self.snapshot)
    }

    /// Returns the modification time that a write gives the object.
    pub fn modified(&self) -> SystemTime {
        self.modified
    }

    /// Returns the operations, in order.
    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    /// Encodes this request as an `MOSDOp`. The data is not copied.
    pub fn encode(self) -> Message {
        let names = self.object.len() + self.namespace.len();
        let len = FIXED_LEN + names + OP_LEN * self.ops.len();
        let mut front = Encoder::with_capacity(len);
        front.versioned(1, 1, |out| _ = out.put(self.pgid).put(NO_SHARD));
        front.put(self.hash).put(self.epoch).put(self.flags);
        // A blank `osd_reqid_t` stands for the sender's name and the header's transaction id.
        front.versioned(2, 2, |out| _ = out.put([0; 21]));
        front.put(NO_TRACE).put(0u32).put(UTime(self.modified));
        // The `object_locator_t` has a pool and a namespace, but no preferred OSD, key or hash.
        front.versioned(6, 3, |out| {
            out.put(self.pgid.pool).put(-1i32).blob(b"").put(&self.namespace).put(-1i64);
        });
        front.put(&self.object).put(self.ops.len() as u16);
        let mut data = Payload::new();
        for op in self.ops {
            front.put(op.header());
            data.append(op.into_data());
        }
        // The snapshot context is empty, and there are no features beyond the connection's.
        front.put(self.snapshot).put(0u64).put(0u32).put(self.retry_attempt).put(0u64);
        let front = front.finish();
        debug_assert_eq!(front.len(), len, "any other length costs a second allocation");

        let mut message = Message::new(Self::KIND).with_tid(self.tid).with_priority(self.priority);
        (message.version, message.compat_version) = (VERSION, 3);
        message.with_front(front).with_data(data)
    }

    /// Decodes an `MOSDOp`. The request keeps the message's share of the throttle until it is
    /// dropped or encoded.
    ///
    /// # Errors
    /// Fails if the message has another type or an unsupported version, or is malformed.
    pub fn decode(mut message: Message) -> Result<Self, DecodeError> {
        check_header(&message, Self::KIND, "MOSDOp")?;
        let mut front = Decoder::new(&message.front);
        let pgid = front.versioned("a placement group", 1)?.1.get()?;
        let (hash, (epoch, flags)) = front.get()?;
        front.versioned("a request id", 2)?;
        let _trace: [u8; 24] = front.get()?;
        if message.version >= 9 {
            front.versioned("a tracing context", u8::MAX)?;
        }
        let (_incarnation, UTime(modified)): (u32, _) = front.get()?;
        let (_, mut locator) = front.versioned("an object locator", 6)?;
        let _pool_and_preferred: (i64, i32) = locator.get()?;
        locator.blob()?;
        let (namespace, object) = (locator.get()?, front.get()?);
        let mut ops = SmallVec::new();
        for _ in 0..front.get::<u16>()? {
            ops.push(Op::decode(front.get()?, &mut message.data)?);
        }
        let (snapshot, _context): (_, (u64, Vec<u64>)) = front.get()?;
        let (retry_attempt, _features): (_, u64) = front.get()?;
        let Message { tid, priority, .. } = message;
        Ok(Self {
            tid,
            priority,
            pgid,
            epoch,
            flags,
            retry_attempt,
            object,
            hash,
            namespace,
            snapshot,
            modified,
            ops,
            permit: Permit::take_from(&mut message),
        })
    }
}

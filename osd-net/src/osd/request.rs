use std::time::SystemTime;

use bytes::Bytes;
use osd_net_msgr::engine::Permit;
use osd_net_msgr::wire::codec::{Decoder, Encoder};
use smallvec::{SmallVec, smallvec};

use super::{
    FLAG_ON_DISK, FLAG_READ, FLAG_WRITE, Group, NO_TRACE, Op, Timestamp, VERSION, check_header,
};
use crate::{DecodeError, Message, Payload, Priority};

/// The snapshot id of an object's current state.
const HEAD: u64 = u64::MAX - 1;
const NO_SHARD: i8 = -1;

/// The length of a front, less its names and operations.
const FIXED_LEN: usize = 166;
const OP_LEN: usize = 38;

/// A client's request: operations on one object, to be done in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OsdOp {
    pub(super) tid: u64,
    pub(super) priority: Priority,
    pub(super) group: Group,
    pub(super) epoch: u32,
    pub(super) flags: u32,
    pub(super) attempt: i32,
    pub(super) object: Bytes,
    hash: u32,
    namespace: Bytes,
    snapshot: u64,
    modified: SystemTime,
    ops: SmallVec<[Op; 1]>,
    permit: Permit,
}

impl OsdOp {
    /// Its [`Message::kind`].
    pub const KIND: u16 = 42;

    /// A request with one operation.
    pub fn new(pool: i64, object: impl Into<Bytes>, op: Op) -> Self {
        let empty = Self {
            tid: 0,
            priority: Priority::DEFAULT,
            group: Group { pool, seed: 0 },
            epoch: 0,
            flags: FLAG_ON_DISK,
            attempt: 0,
            object: object.into(),
            hash: 0,
            namespace: Bytes::new(),
            snapshot: HEAD,
            modified: SystemTime::UNIX_EPOCH,
            ops: smallvec![],
            permit: Permit::default(),
        };
        empty.and(op)
    }

    /// Adds an operation.
    ///
    /// # Panics
    /// If the request has 65,535 already, which is all that its encoding can count.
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

    /// Sets the transaction id, which the reply repeats. A Ceph OSD takes a write with an id that
    /// it has seen from this client for a repeat, and does not do it.
    #[must_use]
    pub fn with_tid(self, tid: u64) -> Self {
        Self { tid, ..self }
    }

    /// Sets the priority, which the reply takes too.
    #[must_use]
    pub fn with_priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Sets the object's namespace.
    #[must_use]
    pub fn in_namespace(self, namespace: impl Into<Bytes>) -> Self {
        Self { namespace: namespace.into(), ..self }
    }

    /// Sets what a Ceph OSD needs to know of the object's place, as `ceph osd map` gives it: the
    /// placement group's number in its pool, the hash of the name, and the map's epoch.
    #[must_use]
    pub fn placed(self, group: u32, hash: u32, epoch: u32) -> Self {
        Self { group: Group { seed: group, ..self.group }, hash, epoch, ..self }
    }

    /// The transaction id.
    pub fn tid(&self) -> u64 {
        self.tid
    }

    /// The epoch of the client's OSD map.
    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    /// The object's pool.
    pub fn pool(&self) -> i64 {
        self.group.pool
    }

    /// The object's namespace. Like its name, it need not be text.
    pub fn namespace(&self) -> &[u8] {
        &self.namespace
    }

    /// The object's name.
    pub fn object(&self) -> &[u8] {
        &self.object
    }

    /// The snapshot that it addresses, unless that is the object's current state.
    pub fn snapshot(&self) -> Option<u64> {
        (self.snapshot != HEAD).then_some(self.snapshot)
    }

    /// The time that a write gives the object.
    pub fn modified(&self) -> SystemTime {
        self.modified
    }

    /// The operations.
    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    /// It as a message. The data is not copied.
    pub fn encode(self) -> Message {
        let names = self.object.len() + self.namespace.len();
        let mut front = Encoder::with_capacity(FIXED_LEN + names + OP_LEN * self.ops.len());
        front.versioned(1, 1, |out| _ = out.put(self.group).put(NO_SHARD));
        front.put(self.hash).put(self.epoch).put(self.flags);
        // A blank request id stands for the sender's name and the header's transaction id.
        front.versioned(2, 2, |out| _ = out.put([0; 21]));
        front.put(NO_TRACE).put(0u32).put(Timestamp(self.modified));
        // The locator: a pool, no preferred OSD, no key, a namespace, and no hash of its own.
        front.versioned(6, 3, |out| {
            out.put(self.group.pool).put(-1i32).blob(b"").put(&self.namespace).put(-1i64);
        });
        front.put(&self.object).put(self.ops.len() as u16);
        let mut data = Payload::new();
        for op in self.ops {
            front.put(op.head());
            data.append(op.into_data());
        }
        // No snapshot context, and no features other than the connection's.
        front.put(self.snapshot).put(0u64).put(0u32).put(self.attempt).put(0u64);

        let mut message = Message::new(Self::KIND).with_tid(self.tid).with_priority(self.priority);
        (message.version, message.compat_version) = (VERSION, 3);
        message.with_front(front.finish()).with_data(data)
    }

    /// Reads a message. The request keeps its share of the throttle until it is dropped or encoded.
    pub fn decode(mut message: Message) -> Result<Self, DecodeError> {
        check_header(&message, Self::KIND, "MOSDOp")?;
        let mut front = Decoder::new(&message.front);
        let group = front.versioned("a placement group", 1)?.1.get()?;
        let (hash, (epoch, flags)) = front.get()?;
        front.versioned("a request id", 2)?;
        // Version 9 has a second tracing context here, but only for peers that say they know it.
        let ((_trace, _incarnation), Timestamp(modified)): (([u8; 24], u32), _) = front.get()?;
        let (_, mut locator) = front.versioned("an object locator", 6)?;
        let _pool_and_preferred: (i64, i32) = locator.get()?;
        locator.blob()?;
        let (namespace, object) = (locator.get()?, front.get()?);
        let mut ops = SmallVec::new();
        for _ in 0..front.get::<u16>()? {
            ops.push(Op::assemble(front.get()?, &mut message.data)?);
        }
        let (snapshot, _context): (_, (u64, Vec<u64>)) = front.get()?;
        let (attempt, _features): (_, u64) = front.get()?;
        let Message { tid, priority, .. } = message;
        Ok(Self {
            tid,
            priority,
            group,
            epoch,
            flags,
            attempt,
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

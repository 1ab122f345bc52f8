//! Encodes and decodes `MOSDOpReply`.

use bytes::Bytes;
use osd_net_msgr::wire::codec::{Decoder, Encoder};
use smallvec::SmallVec;

use super::common::{FLAG_ACK, FLAG_ON_DISK, NO_TRACE, VERSION, check_header};
use super::errno::Errno;
use super::op::{Op, OpHeader, take_op_data};
use super::request::OsdOp;
use crate::messages::pg_id::PgId;
use crate::{DecodeError, Message, Payload, Priority};

/// An empty `eversion_t`. This crate keeps no PG log, so it has no object versions.
const NO_VERSION: [u8; 12] = [0; 12];

/// The length of a front without the object's name and the operations.
const FIXED_LEN: usize = 102;
/// The length that each operation adds to a front.
const OP_LEN: usize = 42;

/// Ceph's `MOSDOpReply`: the results of the operations of an [`OsdOp`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OsdOpReply {
    tid: u64,
    priority: Priority,
    object: Bytes,
    pgid: PgId,
    flags: u64,
    result: i32,
    epoch: u32,
    retry_attempt: i32,
    ops: SmallVec<[OpResult; 1]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct OpResult {
    header: OpHeader,
    result: i32,
    output: Payload,
}

impl OsdOpReply {
    /// The [`Message::kind`] of a reply, `CEPH_MSG_OSD_OPREPLY`.
    pub const KIND: u16 = 43;

    /// Builds the reply to `request` by calling `perform` for each operation, in order.
    ///
    /// The first error becomes the result of the whole request, and the operations after it are
    /// not performed. Those before it are not undone.
    pub fn answering(
        request: &OsdOp,
        mut perform: impl FnMut(&Op) -> Result<Payload, Errno>,
    ) -> Self {
        let mut overall = 0;
        let ops = request.ops().iter().map(|op| {
            let performed = if overall == 0 { perform(op) } else { Ok(Payload::new()) };
            let result = performed.as_ref().map_or_else(|errno| errno.to_result(), |_| 0);
            overall = overall.min(result);
            let output = performed.unwrap_or_default();
            OpResult { header: op.header().for_reply(&output), result, output }
        });
        Self {
            ops: ops.collect(),
            result: overall,
            tid: request.tid,
            priority: request.priority,
            object: request.object.clone(),
            pgid: request.pgid,
            flags: (request.flags | FLAG_ACK | FLAG_ON_DISK).into(),
            epoch: request.epoch,
            retry_attempt: request.retry_attempt,
        }
    }

    /// Returns the request's transaction id.
    pub fn tid(&self) -> u64 {
        self.tid
    }

    /// Returns the result of the request as a whole.
    ///
    /// # Errors
    /// Returns the error number that the OSD gave.
    pub fn result(&self) -> Result<(), Errno> {
        Errno::check(self.result)
    }

    /// Returns each operation's output or error. An operation that was skipped after an error has
    /// an empty output.
    pub fn outputs(&self) -> impl Iterator<Item = Result<&Payload, Errno>> {
        self.ops.iter().map(|op| Errno::check(op.result).map(|()| &op.output))
    }

    /// Returns the outputs of all operations, concatenated.
    ///
    /// # Errors
    /// Fails as [`result`](Self::result) does.
    pub fn into_data(self) -> Result<Payload, Errno> {
        self.result().map(|()| self.join_outputs())
    }

    fn join_outputs(self) -> Payload {
        let mut data = Payload::new();
        self.ops.into_iter().for_each(|op| data.append(op.output));
        data
    }

    /// Encodes this reply as an `MOSDOpReply`. The data is not copied.
    pub fn encode(self) -> Message {
        let len = FIXED_LEN + self.object.len() + OP_LEN * self.ops.len();
        let mut front = Encoder::with_capacity(len);
        front.put(&self.object).put(self.pgid).put(self.flags).put(self.result);
        front.put(NO_VERSION).put(self.epoch).put(self.ops.len() as u32);
        self.ops.iter().for_each(|op| _ = front.put(op.header));
        front.put(self.retry_attempt);
        self.ops.iter().for_each(|op| _ = front.put(op.result));
        // The replay version and the user version are empty, and there is no redirect.
        front.put(NO_VERSION).put(0u64).put(false).put(NO_TRACE);
        let front = front.finish();
        debug_assert_eq!(front.len(), len, "any other length costs a second allocation");

        let mut message = Message::new(Self::KIND).with_tid(self.tid).with_priority(self.priority);
        (message.version, message.compat_version) = (VERSION, 2);
        message.with_front(front).with_data(self.join_outputs())
    }

    /// Decodes an `MOSDOpReply`.
    ///
    /// # Errors
    /// Fails if the message has another type or an unsupported version, is malformed, or redirects
    /// the client to a cache tier.
    pub fn decode(mut message: Message) -> Result<Self, DecodeError> {
        check_header(&message, Self::KIND, "MOSDOpReply")?;
        let mut front = Decoder::new(&message.front);
        let ((object, pgid), (flags, result)) = front.get()?;
        let (_version, epoch): ([u8; 12], _) = front.get()?;
        let mut ops = SmallVec::<[OpResult; 1]>::new();
        for _ in 0..front.get::<u32>()? {
            let header: OpHeader = front.get()?;
            let output = take_op_data(&mut message.data, header.data_len.into())?;
            ops.push(OpResult { header, result: 0, output });
        }
        let retry_attempt = front.get()?;
        for op in &mut ops {
            op.result = front.get()?;
        }
        let (_versions, redirected): ([u8; 20], bool) = front.get()?;
        if redirected {
            return Err(DecodeError::Invalid(
                "the reply redirects to a cache tier, which is not supported",
            ));
        }
        let Message { tid, priority, .. } = message;
        Ok(Self { tid, priority, object, pgid, flags, result, epoch, retry_attempt, ops })
    }
}

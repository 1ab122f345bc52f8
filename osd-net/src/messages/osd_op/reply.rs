//! Encodes and decodes `MOSDOpReply`.

use bytes::Bytes;
use osd_net_msgr::wire::codec::{Decoder, Encoder};
use smallvec::SmallVec;

use super::codes::{FLAG_FAIL_OK, KEEPS_RESULT, OMAP_GET_KEYS, OMAP_GET_VALS};
use super::common::{
    FLAG_ACK, FLAG_FLUSH, FLAG_ON_DISK, FLAG_RETURN_VEC, FLAG_SKIP_RW_LOCKS, NO_TRACE, VERSION,
    check_header,
};
use super::errno::Errno;
use super::omap_page;
use super::op::{Op, OpHeader, take_op_data};
use super::operation::Operation;
use super::output::Output;
use super::request::OsdOp;
use super::transaction::{Performer, Transaction};
use super::validity::perform_if_valid;
use crate::messages::pg_id::PgId;
use crate::{DecodeError, Message, Payload, Priority};

/// The most bytes of one operation's output that are kept for a write that is sent again. This is the
/// default of Ceph's `osd_max_write_op_reply_len`.
const MAX_KEPT_OUTPUT: usize = 64;
/// The outputs of this many operations are kept, so that one request cannot displace all others.
const MAX_KEPT_OUTPUTS: usize = 16;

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
    pub(crate) epoch: u32,
    retry_attempt: i32,
    /// The position in the PG's log, as a version and an epoch.
    log_version: (u64, u32),
    object_version: u64,
    ops: SmallVec<[OpResult; 1]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct OpResult {
    header: OpHeader,
    output: Output,
}

/// What is kept of a write's reply, to give the same one if the write is sent again.
#[derive(Clone)]
pub(crate) struct KeptReply {
    result: i32,
    log_version: (u64, u32),
    object_version: u64,
    /// This is empty if no operation has a result or an output.
    outputs: Box<[Output]>,
}

impl KeptReply {
    /// Returns about how much memory the outputs take.
    pub(crate) fn heap_bytes(&self) -> usize {
        self.outputs.len() * (size_of::<Output>() + MAX_KEPT_OUTPUT)
    }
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
        let mut ops = request.ops().iter();
        Self::from_outputs(request, 0, || ops.next().map(|op| perform(op).map(Output::data)))
    }

    /// Builds the reply to `request` by calling `perform` once for each typed operation, in order and by
    /// Ceph's rules:
    ///
    /// - An error ends the request, unless the client has allowed that operation to fail.
    /// - The request's result is that of its last operation.
    /// - An operation that is malformed, or has arguments that Ceph refuses, fails with
    ///   [`Errno::INVALID`]. `perform` gets a valid one in its place, which tells whether another error
    ///   comes first.
    /// - A write that succeeds gives nothing back, unless the client has asked for that. It then fails
    ///   with [`Errno::OVERFLOW`] if an operation gives more than 64 bytes.
    ///
    /// If [`result`](Self::result) is an error, the store must undo the request's changes. That can be
    /// so although every operation has succeeded. [`OsdOp::may_need_undo`] says when.
    pub fn performing(
        request: &OsdOp,
        perform: impl FnMut(Operation) -> Result<Output, Errno>,
    ) -> Self {
        let writes = request.ops().iter().map(Op::is_write);
        Self::transacting(request, &mut Performer { perform, writes, has_changes: false })
    }

    /// Builds the reply by the rules of [`performing`](Self::performing), for a store that knows whether
    /// a write has changed anything. Commit the transaction if it has, unless the result is an error.
    #[inline]
    pub fn transacting(request: &OsdOp, transaction: &mut impl Transaction) -> Self {
        // This request claims to be a part of a cache tier's flush, and none is running.
        if request.flags & (FLAG_FLUSH | FLAG_SKIP_RW_LOCKS) == FLAG_FLUSH && !request.is_listing()
        {
            return Self::failing(request, Errno::INVALID);
        }
        let mut operations = request.headers.iter().zip(request.operations());
        let mut last_result = 0;
        let mut reply = Self::from_outputs(request, FLAG_FAIL_OK, || {
            let (header, operation) = operations.next()?;
            let mut outcome = perform_if_valid(header, operation, |it| transaction.perform(it));
            if let Ok(output @ Output { result: 0, .. }) = &mut outcome
                && last_result > 0
                && KEEPS_RESULT.contains(&header.code)
            {
                output.result = last_result;
            }
            last_result = outcome.as_ref().map_or(0, |output| output.result);
            Some(outcome)
        });
        if reply.result >= 0
            && transaction.has_changes()
            && (request.is_admitted_as_write || request.reads_and_writes().1)
        {
            reply.limit_outputs_of_write(request.flags & FLAG_RETURN_VEC != 0);
        }
        reply
    }

    /// Halves the longest page of an omap's listing, for a reply that is too large to send. Its client
    /// asks for the rest. Returns `None` if no page has more than one entry.
    pub(crate) fn with_shorter_page(mut self) -> Option<Self> {
        let halves = self.ops.iter_mut().filter_map(|op| {
            let fields =
                [OMAP_GET_KEYS, OMAP_GET_VALS].iter().position(|it| *it == op.header.code)?;
            Some((omap_page::first_half(&op.output.data, fields + 1)?, op))
        });
        let (half, op) = halves.max_by_key(|(_, op)| op.output.data.len())?;
        (op.header, op.output.data) = (op.header.for_reply(&half), half);
        Some(self)
    }

    /// A write that is sent again must get the same reply, so it may give only what can be kept.
    fn limit_outputs_of_write(&mut self, are_wanted: bool) {
        let limit = if are_wanted { MAX_KEPT_OUTPUT } else { 0 };
        for op in self.ops.iter_mut().filter(|op| op.output.data.len() > limit) {
            op.output.data = Payload::new();
            op.header = op.header.for_reply(&op.output.data);
            if are_wanted {
                self.result = Errno::OVERFLOW.to_result();
                op.output.result = self.result;
            }
        }
        if !are_wanted {
            self.result = 0;
        }
    }

    /// Builds the reply that fails the whole request, and performs none of it.
    pub fn failing(request: &OsdOp, errno: Errno) -> Self {
        Self { result: errno.to_result(), ..Self::from_outputs(request, 0, || None) }
    }

    /// Takes each operation's outcome from `next`. One that has the flag `tolerant` may fail.
    #[inline]
    fn from_outputs(
        request: &OsdOp,
        tolerant: u32,
        mut next: impl FnMut() -> Option<Result<Output, Errno>>,
    ) -> Self {
        let mut reply = Self {
            ops: SmallVec::new(),
            result: 0,
            tid: request.tid,
            priority: request.priority,
            object: request.object.clone(),
            pgid: request.pgid,
            flags: (request.flags | FLAG_ACK | FLAG_ON_DISK).into(),
            epoch: request.epoch,
            retry_attempt: request.retry_attempt,
            log_version: (0, 0),
            object_version: 0,
        };
        for header in &request.headers {
            let mut output = Output::default();
            if reply.result >= 0
                && let Some(outcome) = next()
            {
                output = outcome.unwrap_or_else(|errno| Output::default().with_error(errno));
                let is_tolerated =
                    header.flags & tolerant != 0 && output.result != Errno::TRY_AGAIN.to_result();
                reply.result = if is_tolerated { output.result.max(0) } else { output.result };
            }
            reply.ops.push(OpResult { header: header.for_reply(&output.data), output });
        }
        reply
    }

    /// Sets the object's version, which clients read and assert. Each write must raise it, also across
    /// a removal of the object.
    #[must_use]
    pub fn with_version(mut self, object_version: u64) -> Self {
        self.object_version = object_version;
        self
    }

    /// Sets a write's position in its placement group's log, for an OSD that keeps one.
    #[must_use]
    pub fn with_log_version(self, epoch: u32, version: u64) -> Self {
        Self { log_version: (version, epoch), ..self }
    }

    /// Sets the epoch of the OSD's map. By default it is the request's.
    /// [`Request::reply`](crate::osd::Request::reply) sets it by itself.
    #[must_use]
    pub fn with_epoch(self, epoch: u32) -> Self {
        Self { epoch, ..self }
    }

    /// Returns the object's version.
    pub fn version(&self) -> u64 {
        self.object_version
    }

    /// Returns the epoch of the OSD's map.
    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    /// Returns each operation's result and data, even where it has failed.
    pub fn results(&self) -> impl Iterator<Item = &Output> {
        self.ops.iter().map(|op| &op.output)
    }

    pub(crate) fn to_kept(&self) -> KeptReply {
        let copy = |output: &Output| {
            let data = if output.data.len() <= MAX_KEPT_OUTPUT {
                output.data.to_vec()
            } else {
                Vec::new()
            };
            Output { result: output.result, data: data.into() }
        };
        let is_plain = self.results().all(|output| output.result == 0 && output.data.is_empty());
        let outputs = if is_plain {
            Box::default()
        } else {
            self.results().take(MAX_KEPT_OUTPUTS).map(copy).collect()
        };
        KeptReply {
            result: self.result,
            log_version: self.log_version,
            object_version: self.object_version,
            outputs,
        }
    }

    /// Builds the reply to a later attempt of a write. A client ignores a reply to an earlier one.
    pub(crate) fn repeating(request: &OsdOp, kept: &KeptReply) -> Self {
        let KeptReply { result, log_version, object_version, .. } = *kept;
        let mut outputs = kept.outputs.iter().cloned();
        Self {
            result,
            log_version,
            object_version,
            ..Self::from_outputs(request, FLAG_FAIL_OK, || outputs.next().map(Ok))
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
        self.ops.iter().map(|op| op.output.result().map(|_| &op.output.data))
    }

    /// Returns the outputs of all operations, concatenated.
    ///
    /// # Errors
    /// Fails as [`result`](Self::result) does.
    pub fn into_data(mut self) -> Result<Payload, Errno> {
        self.result().map(|()| self.take_outputs())
    }

    #[inline]
    fn take_outputs(&mut self) -> Payload {
        let mut data = Payload::new();
        for op in self.ops.iter_mut().filter(|op| !op.output.data.is_empty()) {
            data.append(std::mem::take(&mut op.output.data));
        }
        data
    }

    /// Encodes this reply as an `MOSDOpReply`. The data is not copied.
    #[inline]
    pub fn encode(mut self) -> Message {
        let len = FIXED_LEN + self.object.len() + OP_LEN * self.ops.len();
        let mut front = Encoder::with_capacity(len);
        front.put(&self.object).put(self.pgid).put(self.flags).put(self.result);
        front.put(self.log_version).put(self.epoch).put(self.ops.len() as u32);
        self.ops.iter().for_each(|op| _ = front.put(op.header));
        front.put(self.retry_attempt);
        self.ops.iter().for_each(|op| _ = front.put(op.output.result));
        // There is no redirect.
        front.put(self.log_version).put(self.object_version).put(false).put(NO_TRACE);
        let front = front.finish();
        debug_assert_eq!(front.len(), len, "any other length costs a second allocation");

        let mut message = Message::new(Self::KIND).with_tid(self.tid).with_priority(self.priority);
        (message.version, message.compat_version) = (VERSION, 2);
        (message.front, message.data) = (front, self.take_outputs());
        message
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
            ops.push(OpResult { header, output: Output::data(output) });
        }
        let retry_attempt = front.get()?;
        for op in &mut ops {
            op.output.result = front.get()?;
        }
        let ((log_version, object_version), redirected): (_, bool) = front.get()?;
        if redirected {
            return Err(DecodeError::Invalid(
                "the reply redirects to a cache tier, which is not supported",
            ));
        }
        let Message { tid, priority, .. } = message;
        Ok(Self {
            tid,
            priority,
            object,
            pgid,
            flags,
            result,
            epoch,
            retry_attempt,
            log_version,
            object_version,
            ops,
        })
    }
}

//! Encodes and decodes `MOSDOpReply`.

use bytes::Bytes;
use osd_net_msgr::wire::codec::{Decoder, Encoder};
use smallvec::SmallVec;

use super::codes::{FLAG_FAIL_OK, KEEPS_RESULT, OMAP_GET_KEYS, OMAP_GET_VALS};
use super::common::{
    FLAG_ACK, FLAG_FLUSH, FLAG_ON_DISK, FLAG_RETURN_VEC, FLAG_SKIP_RW_LOCKS, NO_TRACE, VERSION,
    check_header,
};
use super::encoded_operation::{EncodedOperation, OpHeader};
use super::errno::Errno;
use super::omap_page;
use super::operation::Operation;
use super::output::Output;
use super::request::OsdOp;
use super::validity::perform_if_valid;
use crate::rados::pg_id::PgId;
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
    has_written: HasWritten,
}

/// Whether a request has written something. That does not travel, so it never makes two replies differ.
#[derive(Clone, Copy, Debug, Default, Eq)]
struct HasWritten(bool);

impl PartialEq for HasWritten {
    fn eq(&self, _: &Self) -> bool {
        true
    }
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

    /// Runs a request: calls `perform` once for each operation, in order, and builds the reply. Commit the
    /// changes only if the reply [`has_changes`](Self::has_changes), and undo them otherwise.
    ///
    /// Call this at the moment when the request runs, and before you pass it to a replica. If it is the
    /// [`op`](crate::osd::Request::op) of a request that has become [void](crate::osd::Request::is_void)
    /// in a queue, nothing is performed, and the reply is an error that
    /// [`Request::reply`](crate::osd::Request::reply) does not send.
    ///
    /// The reply follows Ceph's rules:
    ///
    /// - An error ends the request, unless the client has allowed that operation to fail.
    /// - The request's result is that of its last operation.
    /// - An operation that is malformed, or has arguments that Ceph refuses, fails with
    ///   [`Errno::INVALID`]. `perform` gets a valid one in its place, which tells whether another error
    ///   comes first.
    /// - A write that succeeds gives nothing back, unless the client has asked for that. It then fails
    ///   with [`Errno::OVERFLOW`] if an operation gives more than 64 bytes. So a request can fail although
    ///   every operation has succeeded, and [`OsdOp::may_need_undo`] says when.
    #[inline]
    pub fn performing(
        request: &OsdOp,
        mut perform: impl FnMut(Operation) -> Result<Output, Errno>,
    ) -> Self {
        if !request.begin() {
            return Self::failing(request, Errno::TRY_AGAIN);
        }
        if request.has_too_many_keys() {
            return Self::failing(request, Errno::MESSAGE_TOO_LONG);
        }
        // This request claims to be a part of a cache tier's flush, and none is running.
        if request.flags & (FLAG_FLUSH | FLAG_SKIP_RW_LOCKS) == FLAG_FLUSH && !request.is_listing()
        {
            return Self::failing(request, Errno::INVALID);
        }
        let (mut operations, mut last_result, mut has_changes) = (request.ops.iter(), 0, false);
        let mut reply = Self::from_outputs(request, || {
            let encoded @ EncodedOperation { header, .. } = operations.next()?;
            let mut outcome = perform_if_valid(header, Operation::decode(encoded), |operation| {
                let mut output = perform(operation)?;
                let has_written = header.may_write() && output.result >= 0;
                has_changes = output.has_changes.take().unwrap_or(has_changes || has_written);
                // An output that is only an error must count as one where another error could come first.
                if output.data.is_empty() { output.result().map(|_| output) } else { Ok(output) }
            });
            if let Ok(output @ Output { result: 0, .. }) = &mut outcome
                && last_result > 0
                && KEEPS_RESULT.contains(&header.code)
            {
                output.result = last_result;
            }
            last_result = outcome.as_ref().map_or(0, |output| output.result);
            Some(outcome)
        });
        let has_changes = has_changes && request.is_write();
        if has_changes && reply.result >= 0 {
            reply.limit_outputs_of_write(request.flags & FLAG_RETURN_VEC != 0);
        }
        Self { has_written: HasWritten(has_changes), ..reply }
    }

    /// Returns whether the store must commit what [`performing`](Self::performing) has done: the request
    /// has succeeded, and has written something.
    pub fn has_changes(&self) -> bool {
        self.has_written.0 && self.result >= 0
    }

    /// Halves each page of an omap's listing, for a reply that is too large to send. Its client
    /// asks for the rest. Returns `None` if no page has more than one entry.
    pub(crate) fn with_shorter_page(mut self) -> Option<Self> {
        let halves = self.ops.iter_mut().filter_map(|op| {
            let fields =
                [OMAP_GET_KEYS, OMAP_GET_VALS].iter().position(|it| *it == op.header.code)?;
            Some((omap_page::first_half(&op.output.data, fields + 1)?, op))
        });
        let mut is_shorter = false;
        for (half, op) in halves {
            (op.header, op.output.data, is_shorter) = (op.header.for_reply(&half), half, true);
        }
        is_shorter.then_some(self)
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
        Self { result: errno.to_result(), ..Self::from_outputs(request, || None) }
    }

    /// Takes each operation's outcome from `next`, until one fails that may not.
    #[inline]
    fn from_outputs(
        request: &OsdOp,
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
            has_written: HasWritten::default(),
        };
        for header in request.headers() {
            let mut output = Output::default();
            if reply.result >= 0
                && let Some(outcome) = next()
            {
                output = outcome.unwrap_or_else(|errno| Output::default().with_error(errno));
                let is_tolerated = header.flags & FLAG_FAIL_OK != 0
                    && output.result != Errno::TRY_AGAIN.to_result();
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
            Output { result: output.result, ..Output::data(data) }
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
            ..Self::from_outputs(request, || outputs.next().map(Ok))
        }
    }

    /// Returns the request's transaction id.
    pub fn tid(&self) -> u64 {
        self.tid
    }

    /// Returns which attempt of the request this answers, or `None` if the OSD does not say.
    pub(crate) fn attempt(&self) -> Option<u32> {
        self.retry_attempt.try_into().ok()
    }

    /// Returns the result of the request as a whole.
    ///
    /// # Errors
    /// Returns the error number that the OSD gave.
    pub fn result(&self) -> Result<(), Errno> {
        Errno::check(self.result)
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
            let output = header.take_data(&mut message.data)?;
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
            has_written: HasWritten::default(),
        })
    }
}

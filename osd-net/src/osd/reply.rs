use bytes::Bytes;
use osd_net_msgr::wire::codec::{Decoder, Encoder};
use smallvec::SmallVec;

use super::op::{Head, take_share};
use super::{Errno, FLAG_ACK, FLAG_ON_DISK, Group, NO_TRACE, Op, OsdOp, VERSION, check_header};
use crate::{DecodeError, Message, Payload, Priority};

/// An object's version in a placement group's log, which this module does not keep.
const NO_VERSION: [u8; 12] = [0; 12];

/// The length of a front, less its name and operations.
const FIXED_LEN: usize = 102;
const OP_LEN: usize = 42;

/// The answer to an [`OsdOp`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OsdOpReply {
    tid: u64,
    priority: Priority,
    object: Bytes,
    group: Group,
    flags: u64,
    result: i32,
    epoch: u32,
    attempt: i32,
    outcomes: SmallVec<[Outcome; 1]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Outcome {
    head: Head,
    result: i32,
    output: Payload,
}

impl OsdOpReply {
    /// Its [`Message::kind`].
    pub const KIND: u16 = 43;

    /// Runs the request's operations through `perform`, in order, until one fails.
    pub fn answering(
        request: &OsdOp,
        mut perform: impl FnMut(&Op) -> Result<Payload, Errno>,
    ) -> Self {
        let mut overall = 0;
        let outcomes = request.ops().iter().map(|op| {
            let done = if overall == 0 { perform(op) } else { Ok(Payload::new()) };
            let result = done.as_ref().map_or_else(|errno| errno.to_result(), |_| 0);
            overall = overall.min(result);
            let output = done.unwrap_or_default();
            Outcome { head: op.head().answered(&output), result, output }
        });
        Self {
            outcomes: outcomes.collect(),
            result: overall,
            tid: request.tid,
            priority: request.priority,
            object: request.object.clone(),
            group: request.group,
            flags: (request.flags | FLAG_ACK | FLAG_ON_DISK).into(),
            epoch: request.epoch,
            attempt: request.attempt,
        }
    }

    /// The request's transaction id.
    pub fn tid(&self) -> u64 {
        self.tid
    }

    /// Whether the request as a whole succeeded.
    pub fn result(&self) -> Result<(), Errno> {
        Errno::check(self.result)
    }

    /// Each operation's output. One that was not run, coming after an error, has an empty one.
    pub fn outputs(&self) -> impl Iterator<Item = Result<&Payload, Errno>> {
        self.outcomes.iter().map(|it| Errno::check(it.result).map(|()| &it.output))
    }

    /// All outputs joined, if the request succeeded.
    pub fn into_data(self) -> Result<Payload, Errno> {
        self.result().map(|()| self.join_outputs())
    }

    fn join_outputs(self) -> Payload {
        let mut data = Payload::new();
        self.outcomes.into_iter().for_each(|outcome| data.append(outcome.output));
        data
    }

    /// It as a message. The data is not copied.
    pub fn encode(self) -> Message {
        let len = FIXED_LEN + self.object.len() + OP_LEN * self.outcomes.len();
        let mut front = Encoder::with_capacity(len);
        front.put(&self.object).put(self.group).put(self.flags).put(self.result);
        front.put(NO_VERSION).put(self.epoch).put(self.outcomes.len() as u32);
        self.outcomes.iter().for_each(|outcome| _ = front.put(outcome.head));
        front.put(self.attempt);
        self.outcomes.iter().for_each(|outcome| _ = front.put(outcome.result));
        // No version for the user either, and no redirect.
        front.put(NO_VERSION).put(0u64).put(false).put(NO_TRACE);

        let mut message = Message::new(Self::KIND).with_tid(self.tid).with_priority(self.priority);
        (message.version, message.compat_version) = (VERSION, 2);
        message.with_front(front.finish()).with_data(self.join_outputs())
    }

    /// Reads a message.
    pub fn decode(mut message: Message) -> Result<Self, DecodeError> {
        check_header(&message, Self::KIND, "MOSDOpReply")?;
        let mut front = Decoder::new(&message.front);
        let ((object, group), (flags, result)) = front.get()?;
        let (_version, epoch): ([u8; 12], _) = front.get()?;
        let mut outcomes = SmallVec::<[Outcome; 1]>::new();
        for _ in 0..front.get::<u32>()? {
            let head: Head = front.get()?;
            let output = take_share(&mut message.data, head.data_len.into())?;
            outcomes.push(Outcome { head, result: 0, output });
        }
        let attempt = front.get()?;
        for outcome in &mut outcomes {
            outcome.result = front.get()?;
        }
        let (_versions, redirected): ([u8; 20], bool) = front.get()?;
        if redirected {
            return Err(DecodeError::Invalid(
                "the reply redirects to a cache tier, which is not supported",
            ));
        }
        let Message { tid, priority, .. } = message;
        Ok(Self { tid, priority, object, group, flags, result, epoch, attempt, outcomes })
    }
}

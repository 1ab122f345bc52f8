//! The messages that an OSD sends a client unasked: `MWatchNotify` and `MOSDBackoff`.

use std::ops::Range;

use bytes::Bytes;
use osd_net_msgr::wire::codec::{Decoder, Encoder};

use super::errno::Errno;
use super::object_id::ObjectId;
use crate::rados::header::message;
use crate::rados::pg_id::PgId;
use crate::{DecodeError, Message};

const CEPH_MSG_WATCH_NOTIFY: u16 = 44;

/// One watch: the global id of its client, and the cookie that the client gave it.
pub type Watcher = (u64, u64);

/// Ceph's `MWatchNotify`, which tells a client about a watch or a notification with this `cookie`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum WatchEvent {
    /// Passes a watcher the `payload` of the client with the global id `notifier`.
    Notify { cookie: u64, notify_id: u64, notifier: u64, payload: Bytes },
    /// Gives the notifier the watchers' `replies`, and names those that `missed` the timeout.
    Complete { cookie: u64, notify_id: u64, replies: Vec<(Watcher, Bytes)>, missed: Vec<Watcher> },
    /// Tells a watcher that its watch has ended, as when the object is removed.
    Disconnect { cookie: u64 },
}

impl WatchEvent {
    /// Encodes the event.
    pub fn encode(self) -> Message {
        let (mut result, mut data) = (0, Bytes::new());
        let (opcode, cookie, notify_id, notifier, payload) = match self {
            Self::Notify { cookie, notify_id, notifier, payload } => {
                (1u8, cookie, notify_id, notifier, payload)
            }
            Self::Complete { cookie, notify_id, replies, missed } => {
                result = if missed.is_empty() { 0 } else { Errno::TIMED_OUT.to_result() };
                data = Encoder::default().put(replies).put(missed).finish();
                (2, cookie, notify_id, 0, Bytes::new())
            }
            Self::Disconnect { cookie } => (3, cookie, 0, 0, Bytes::new()),
        };
        let mut out = Encoder::default();
        // Clients ignore the object's version, which follows the cookie.
        out.put(1u8)
            .put(opcode)
            .put(cookie)
            .put(0u64)
            .put(notify_id)
            .put(payload)
            .put(result)
            .put(notifier);
        message(CEPH_MSG_WATCH_NOTIFY, (3, 1), &mut out).with_data(data)
    }
}

/// Ceph's `MOSDBackoff`. With it an OSD makes a client hold its requests for some objects, and later
/// send them again. The OSD drops those that arrive between `Block` and `Unblock`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Backoff {
    /// The step of the exchange.
    pub action: BackoffAction,
    /// The number that all its steps share, which is unique within a connection.
    pub id: u64,
    /// The placement group.
    pub pg: PgId,
    /// The sender's shard of that, in an erasure-coded pool.
    pub shard: Option<u8>,
    /// The objects. A range that ends where it starts stands for that one object.
    pub objects: Range<ObjectId>,
    /// The epoch of the sender's map.
    pub epoch: u32,
}

/// A step of a [`Backoff`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackoffAction {
    /// The OSD asks the client to hold its requests.
    Block = 1,
    /// The client says that it does.
    AckBlock,
    /// The OSD asks for the requests again.
    Unblock,
}

impl Backoff {
    /// The [`Message::kind`] of a backoff, `CEPH_MSG_OSD_BACKOFF`.
    pub const KIND: u16 = 61;

    /// Makes the first step.
    pub fn block(id: u64, pg: PgId, objects: Range<ObjectId>, epoch: u32) -> Self {
        Self { action: BackoffAction::Block, id, pg, shard: None, objects, epoch }
    }

    /// Returns whether the backoff concerns this object.
    pub(crate) fn covers(&self, object: &ObjectId) -> bool {
        self.objects.start == *object || self.objects.contains(object)
    }

    /// Encodes the backoff.
    pub fn encode(&self) -> Message {
        let mut out = Encoder::default();
        out.versioned(1, 1, |out| _ = out.put(self.pg).put(self.shard.map_or(-1, |it| it as i8)));
        out.put(self.epoch)
            .put(self.action as u8)
            .put(self.id)
            .put(&self.objects.start)
            .put(&self.objects.end);
        message(Self::KIND, (1, 1), &mut out)
    }

    /// Decodes a backoff.
    ///
    /// # Errors
    /// Fails if the message has another type, or is malformed.
    pub fn decode(message: &Message) -> Result<Self, DecodeError> {
        let mut front = Decoder::new(&message.front);
        let (pg, shard): (_, i8) = front.versioned("a placement group", 1)?.1.get()?;
        let ((epoch, action), (id, (start, end))): ((_, u8), _) = front.get()?;
        let actions = [BackoffAction::Block, BackoffAction::AckBlock, BackoffAction::Unblock];
        let action =
            actions.into_iter().find(|it| *it as u8 == action && message.kind == Self::KIND);
        Ok(Self {
            action: action.ok_or(DecodeError::Invalid("the message is no backoff"))?,
            id,
            pg,
            shard: shard.try_into().ok(),
            objects: start..end,
            epoch,
        })
    }
}

//! A message, and its priority.

use bytes::Bytes;

use super::{Payload, Permit, Receipt};

/// The priority of a message. Order is kept only among messages of one priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Priority(pub u16);

impl Default for Priority {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl Priority {
    /// This is for background work, such as recovery.
    pub const LOW: Self = Self(64);
    /// This is for client operations.
    pub const DEFAULT: Self = Self(127);
    /// This is for heartbeats, and for replies that others wait for.
    pub const HIGH: Self = Self(196);
    /// This is the highest priority that Ceph uses.
    pub const HIGHEST: Self = Self(255);

    /// Returns the priority's band, from 0 to 7. Each band has 32 levels.
    #[inline]
    pub(crate) fn band(self) -> u8 {
        (self.0.min(255) / 32) as u8
    }
}

/// A Ceph message of any type: a header and three raw segments.
///
/// A received message counts against its policy's throttle until it is dropped or sent on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// The message type, such as 42 for `MOSDOp`.
    pub kind: u16,
    /// The version of the front's encoding.
    pub version: u16,
    /// The oldest version that can decode the front.
    pub compat_version: u16,
    /// The priority.
    pub priority: Priority,
    /// The transaction id, which pairs a reply with its request.
    pub tid: u64,
    /// The low bits of the data's offset in its object: the receiver [aligns](Payload::is_aligned) long data for it.
    pub data_offset: u16,
    /// The encoded fields.
    pub front: Bytes,
    /// A second segment, which few types use.
    pub middle: Bytes,
    /// The bulk data.
    pub data: Payload,
    pub(crate) discarded_len: u32,
    pub(crate) permit: Permit,
    pub(crate) receipt: Receipt,
}

impl Message {
    /// Creates an empty message of the given type, at version 1 and the default priority.
    pub fn new(kind: u16) -> Self {
        Self {
            kind,
            version: 1,
            compat_version: 1,
            priority: Priority::DEFAULT,
            tid: 0,
            data_offset: 0,
            front: Bytes::new(),
            middle: Bytes::new(),
            data: Payload::new(),
            discarded_len: 0,
            permit: Permit::default(),
            receipt: Receipt::default(),
        }
    }

    /// Sets the transaction id.
    #[must_use]
    pub fn with_tid(self, tid: u64) -> Self {
        Self { tid, ..self }
    }

    /// Sets the priority.
    #[must_use]
    pub fn with_priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Sets the front.
    #[must_use]
    pub fn with_front(self, front: impl Into<Bytes>) -> Self {
        Self { front: front.into(), ..self }
    }

    /// Sets the data.
    #[must_use]
    pub fn with_data(self, data: impl Into<Payload>) -> Self {
        Self { data: data.into(), ..self }
    }

    /// Returns the total length of the three segments.
    pub fn size(&self) -> usize {
        self.front.len() + self.middle.len() + self.data.len()
    }

    /// Returns the length of the data that this message has lost to
    /// [`Policy::discard_oversized_data`](crate::Policy::discard_oversized_data), or 0 if it is whole.
    pub fn discarded_len(&self) -> usize {
        self.discarded_len as usize
    }

    /// Returns the bytes that the message counts for when priorities share a link or an inbox.
    pub(crate) fn weight(&self) -> usize {
        self.size() + 256
    }

    /// Returns the memory that the message keeps alive in a queue. The constant covers the struct
    /// itself, in a queue that grows by doubling.
    pub(crate) fn cost(&self) -> usize {
        self.front.len() + self.middle.len() + self.data.footprint() + 512
    }
}

impl Permit {
    /// Takes a message's permit. A decoded form of the message that keeps its bytes alive must hold
    /// the permit in its place.
    pub fn take_from(message: &mut Message) -> Self {
        std::mem::take(&mut message.permit)
    }
}

impl Receipt {
    /// Makes the receipt go with a message that is about to be sent.
    #[inline]
    pub fn attach_to(self, message: &mut Message) {
        message.receipt = self;
    }
}

//! Policies, which are Ceph's `Messenger::Policy`.

use super::EntityType;

/// The guarantees that a messenger gives to one type of peer, under Ceph's names.
///
/// The side that accepts a connection decides whether its session is lossy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    /// The session ends at its first fault.
    pub(crate) lossy: bool,
    /// This side never reconnects, and leaves that to the peer.
    pub(crate) server: bool,
    /// This side reconnects at once only if it has something to send.
    pub(crate) standby: bool,
    pub(crate) throttle_bytes: usize,
    pub(crate) throttle_messages: usize,
    /// The type of message that is delivered without its data if it is too large.
    pub(crate) oversized_kind: Option<u16>,
}

impl Policy {
    const LOSSLESS: Self = Self {
        lossy: false,
        server: false,
        standby: false,
        throttle_bytes: 500 << 20,
        throttle_messages: 65_536,
        oversized_kind: None,
    };

    /// A fault closes the connection, and the embedder decides what to send again.
    pub const fn lossy_client() -> Self {
        Self { lossy: true, ..Self::LOSSLESS }
    }

    /// The messenger serves lossy clients, and forgets each when its connection ends.
    pub const fn stateless_server() -> Self {
        Self { lossy: true, server: true, ..Self::LOSSLESS }
    }

    /// The messenger keeps a client's session through faults, and waits for the client to return.
    pub const fn stateful_server() -> Self {
        Self { server: true, standby: true, ..Self::LOSSLESS }
    }

    /// The messenger reconnects after every fault, and replays what was not acknowledged.
    pub const fn lossless_client() -> Self {
        Self::LOSSLESS
    }

    /// Two equals share one lossless session, and either may connect or reconnect.
    pub const fn lossless_peer() -> Self {
        Self { standby: true, ..Self::LOSSLESS }
    }

    /// Limits the received messages that the embedder holds from all peers under this policy. At
    /// either limit their connections stop reading. The defaults are 500 MiB and 65,536.
    ///
    /// Each message counts as at least `bytes / messages`. One connection gets at most half of what the others leave,
    /// so holding its messages does not stop theirs. A message larger than `bytes` is admitted when no other is held.
    #[must_use]
    pub const fn throttle(self, bytes: usize, messages: usize) -> Self {
        Self { throttle_bytes: bytes, throttle_messages: messages, ..self }
    }

    /// Lets the handler answer a message of type `kind` whose data takes it over
    /// `ms_max_message_size`. A Ceph client whose connection is dropped instead sends the message
    /// again for ever.
    ///
    /// The data is verified and discarded as it arrives. The message is delivered without it, and
    /// [`Message::discarded_len`](crate::Message::discarded_len) tells it from the others. This holds
    /// only for peers that have connected with cephx, and every other limit stays as it is.
    #[must_use]
    pub const fn discard_oversized_data(self, kind: u16) -> Self {
        Self { oversized_kind: Some(kind), ..self }
    }
}

/// One value for each type of peer: a policy, or what a messenger builds from it.
#[derive(Clone, Debug)]
pub struct Policies<T = Policy> {
    default: T,
    by_type: Vec<(EntityType, T)>,
}

impl<T> Policies<T> {
    /// Creates a table with the same value for every type.
    pub fn new(default: T) -> Self {
        Self { default, by_type: Vec::new() }
    }

    /// Replaces the value for the types that have none of their own.
    pub fn set_default(&mut self, value: T) {
        self.default = value;
    }

    /// Gives one type its own value.
    pub fn set(&mut self, peer: EntityType, value: T) {
        self.by_type.retain(|(kind, _)| *kind != peer);
        self.by_type.push((peer, value));
    }

    pub(crate) fn get(&self, peer: EntityType) -> &T {
        self.by_type.iter().find(|(kind, _)| *kind == peer).map_or(&self.default, |(_, own)| own)
    }

    pub(crate) fn map<U>(&self, build: impl Fn(&T) -> U) -> Policies<U> {
        Policies {
            default: build(&self.default),
            by_type: self.by_type.iter().map(|(kind, value)| (*kind, build(value))).collect(),
        }
    }
}

//! The control frames of msgr2, which are all frames other than `MESSAGE`. Each variant is named
//! after its tag in the specification.

use bytes::Bytes;

use super::codec::{AddrVec, AnyAddr, Decoder, Encoder};
use super::upgrade::UpgradeFrame;
use crate::{Error, encoded_as_fields};

/// Declares each frame once: its tag, and its fields in wire order.
macro_rules! control_frames {
    ($($(#[$doc:meta])+ $tag:literal => $name:ident { $($field:ident: $type:ty),* $(,)? })+) => {
        /// A control frame.
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[allow(missing_docs, reason = "the fields have the names of Ceph's msgr2 document")]
        pub enum ControlFrame {
            $($(#[$doc])+ $name { $($field: $type),* },)+
        }

        impl ControlFrame {
            /// Returns the frame's tag and its one segment.
            pub fn encode(&self) -> (u8, Bytes) {
                match self {
                    $(Self::$name { $($field),* } => {
                        ($tag, Encoder::default()$(.put($field))*.finish())
                    })+
                }
            }

            /// Decodes a frame. Bytes after the last known field belong to later versions, and are
            /// ignored.
            pub fn decode(tag: u8, body: &Bytes) -> Result<Self, Error> {
                let mut input = Decoder::new(body);
                match tag {
                    $($tag => Ok(Self::$name { $($field: input.get()?),* }),)+
                    _ => Err(Error::protocol(format!("unknown frame tag {tag}"))),
                }
            }

            /// Returns the frame's name, for logs and errors.
            pub(crate) fn name(&self) -> &'static str {
                match self {
                    $(Self::$name { .. } => stringify!($name),)+
                }
            }

            /// Returns the error for a frame that the peer may not send in the current state.
            pub(crate) fn unexpected(&self) -> Error {
                Error::protocol(format!("unexpected {} frame", self.name()))
            }
        }
    };
}

control_frames! {
    /// Gives the sender's type, and the receiver's address as the sender sees it.
    1 => Hello { entity_type: u8, peer_addr: AnyAddr }
    /// The connecting side proposes an authentication method and connection modes.
    2 => AuthRequest { method: u32, modes: Vec<u32>, payload: Bytes }
    /// The accepting side refuses them, and lists what it allows.
    3 => AuthBadMethod { method: u32, result: i32, methods: Vec<u32>, modes: Vec<u32> }
    /// Carries the accepting side's next step of the method, such as a cephx challenge.
    4 => AuthReplyMore { payload: Bytes }
    /// Carries the connecting side's next step of the method.
    5 => AuthRequestMore { payload: Bytes }
    /// The accepting side ends the authentication, and chooses the mode.
    6 => AuthDone { global_id: u64, mode: u32, payload: Bytes }
    /// Signs all bytes that the sender has received. It is zeros if the method gives no key.
    7 => AuthSignature { signature: [u8; 32] }
    /// The connecting side asks for a new session.
    8 => ClientIdent { addrs: AddrVec, target: AnyAddr, ident: Ident }
    /// The accepting side begins the session.
    9 => ServerIdent { addrs: AddrVec, ident: Ident }
    /// The accepting side requires features that the connecting side lacks.
    10 => IdentMissingFeatures { features: u64 }
    /// The connecting side asks to resume a session.
    11 => SessionReconnect { addrs: AddrVec, reconnect: Reconnect }
    /// The accepting side has no such session. osd-net clears `full` only if it never got the
    /// session's `SERVER_IDENT`. Ceph clears it unless its policy has `resetcheck`.
    12 => SessionReset { full: bool }
    /// The connecting side must ask again with a higher `connect_seq`.
    13 => SessionRetry { connect_seq: u64 }
    /// The connecting side must ask again with a higher `global_seq`.
    14 => SessionRetryGlobal { global_seq: u64 }
    /// The session is resumed. The accepting side has every message up to `msg_seq`.
    15 => SessionReconnectOk { msg_seq: u64 }
    /// Both sides connected at once, and the accepting side's own link wins the race.
    16 => Wait {}
    /// Asks the peer for a `KEEPALIVE2_ACK`.
    18 => Keepalive2 { stamp: u64 }
    /// Answers a `KEEPALIVE2`, with its stamp.
    19 => Keepalive2Ack { stamp: u64 }
    /// The sender has every message up to `seq`.
    20 => Ack { seq: u64 }
    /// The connecting side lists the compression algorithms that it would use.
    21 => CompressionRequest { is_compress: bool, methods: Vec<u32> }
    /// The accepting side chooses one of them, or none.
    22 => CompressionDone { is_compress: bool, method: u32 }
    /// This is osd-net's extension. It is sent only if both banners offer it.
    0xe0 => Upgrade { frame: UpgradeFrame }
}

/// This flag of an [`Ident`] says that the session ends at its first fault.
pub const FLAG_LOSSY: u64 = 1;

/// The fields that `CLIENT_IDENT` and `SERVER_IDENT` have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ident {
    /// The number in the sender's entity name.
    pub gid: i64,
    /// A number that grows with each of the sender's attempts, so that Ceph can tell a stale one.
    pub global_seq: u64,
    /// The Ceph feature bits that the sender has.
    pub supported: u64,
    /// The Ceph feature bits that the receiver must have.
    pub required: u64,
    /// Either [`FLAG_LOSSY`] or 0.
    pub flags: u64,
    /// The sender's random cookie. The two cookies together identify the session.
    pub cookie: u64,
}

encoded_as_fields!(Ident { gid, global_seq, supported, required, flags, cookie });

/// The fields of `SESSION_RECONNECT`, which say which session is to be resumed, and from where.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reconnect {
    /// The cookie of the side that sent `CLIENT_IDENT`.
    pub client_cookie: u64,
    /// The cookie of the side that sent `SERVER_IDENT`.
    pub server_cookie: u64,
    /// The sender's count of its attempts to connect, as in [`Ident`].
    pub global_seq: u64,
    /// A number that grows with each attempt within the session.
    pub connect_seq: u64,
    /// The number of the last message that the sender has received.
    pub msg_seq: u64,
}

encoded_as_fields!(Reconnect { client_cookie, server_cookie, global_seq, connect_seq, msg_seq });

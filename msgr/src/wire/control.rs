//! Every frame other than a message.

use bytes::Bytes;

use super::codec::{AddrList, Decoder, Encoder};
use super::upgrade::Upgrade;
use crate::{EntityAddr, Error, encoded_as_fields};

/// Declares each frame once: its tag, and its fields in wire order.
macro_rules! control_frames {
    ($($(#[$doc:meta])+ $tag:literal => $name:ident { $($field:ident: $type:ty),* $(,)? })+) => {
        /// A control frame.
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[allow(missing_docs, reason = "the fields have the names of Ceph's msgr2 document")]
        pub enum Control {
            $($(#[$doc])+ $name { $($field: $type),* },)+
        }

        impl Control {
            /// The frame's tag and its one segment.
            pub fn encode(&self) -> (u8, Bytes) {
                match self {
                    $(Self::$name { $($field),* } => {
                        ($tag, Encoder::default()$(.put($field))*.finish())
                    })+
                }
            }

            /// Reads a frame. Bytes after its last known field are for later versions.
            pub fn decode(tag: u8, body: &Bytes) -> Result<Self, Error> {
                let mut input = Decoder::new(body);
                match tag {
                    $($tag => Ok(Self::$name { $($field: input.get()?),* }),)+
                    _ => Err(Error::protocol(format!("unknown frame tag {tag}"))),
                }
            }

            /// The error for a frame that the peer may not send at this point.
            pub(crate) fn unexpected(&self) -> Error {
                let name = match self {
                    $(Self::$name { .. } => stringify!($name),)+
                };
                Error::protocol(format!("unexpected {name} frame"))
            }
        }
    };
}

control_frames! {
    /// The sender's type, and the receiver's address as the sender sees it.
    1 => Hello { entity_type: u8, peer_addr: Option<EntityAddr> }
    /// The dialer proposes an authentication method and connection modes.
    2 => AuthRequest { method: u32, modes: Vec<u32>, payload: Bytes }
    /// The acceptor refuses them, and lists what it allows.
    3 => AuthBadMethod { method: u32, result: i32, methods: Vec<u32>, modes: Vec<u32> }
    /// The acceptor's next step of the method.
    4 => AuthReplyMore { payload: Bytes }
    /// The dialer's next step of the method.
    5 => AuthRequestMore { payload: Bytes }
    /// The acceptor is satisfied, and picks the mode.
    6 => AuthDone { global_id: u64, mode: u32, payload: Bytes }
    /// Signs all that was received so far. It is zeros when the method gives no key.
    7 => AuthSignature { signature: [u8; 32] }
    /// The dialer asks for a new session.
    8 => ClientIdent { addrs: AddrList, target: Option<EntityAddr>, ident: Ident }
    /// The acceptor grants it.
    9 => ServerIdent { addrs: AddrList, ident: Ident }
    /// The acceptor needs features that the dialer lacks.
    10 => MissingFeatures { features: u64 }
    /// The dialer asks to go on with a session.
    11 => Reconnect { addrs: AddrList, resume: Resume }
    /// The acceptor has no such session, or, unless `full`, never learnt that it began.
    12 => SessionReset { full: bool }
    /// The dialer must ask again with a higher `connect_seq`.
    13 => Retry { connect_seq: u64 }
    /// The dialer must ask again with a higher `global_seq`.
    14 => RetryGlobal { global_seq: u64 }
    /// The session goes on. The acceptor has every message up to `received`.
    15 => ReconnectOk { received: u64 }
    /// Both sides dialled, and the acceptor's own link wins.
    16 => Wait {}
    /// Asks for a sign of life.
    18 => Keepalive { stamp: u64 }
    /// Gives one.
    19 => KeepaliveAck { stamp: u64 }
    /// The sender has every message up to `received`.
    20 => Ack { received: u64 }
    /// The dialer lists the compression methods that it would use.
    21 => CompressionRequest { wanted: bool, methods: Vec<u32> }
    /// The acceptor picks one, or none.
    22 => CompressionDone { agreed: bool, method: u32 }
    /// osd-net's extension, sent only if both banners offer it.
    0xe0 => Upgrade { step: Upgrade }
}

/// The flag of an [`Ident`] whose session ends at its first fault.
pub const FLAG_LOSSY: u64 = 1;

/// What each side says of itself when a session begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ident {
    /// The number in its entity name.
    pub id: i64,
    /// Grows with each of the process's attempts, and so exposes one that was overtaken.
    pub global_seq: u64,
    /// Ceph's feature bits that it has.
    pub supported: u64,
    /// Those that its peer must have.
    pub required: u64,
    /// [`FLAG_LOSSY`] or 0.
    pub flags: u64,
    /// Its half of the session's identity.
    pub cookie: u64,
}

encoded_as_fields!(Ident { id, global_seq, supported, required, flags, cookie });

/// Which session a dialer wants to go on with, and from where.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resume {
    /// The cookie of the side that asked for the session.
    pub client_cookie: u64,
    /// The cookie of the side that granted it.
    pub server_cookie: u64,
    /// As in [`Ident`].
    pub global_seq: u64,
    /// Grows with each attempt within the session.
    pub connect_seq: u64,
    /// The last message that the dialer has.
    pub received: u64,
}

encoded_as_fields!(Resume { client_cookie, server_cookie, global_seq, connect_seq, received });

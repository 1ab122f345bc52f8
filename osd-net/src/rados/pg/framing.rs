//! How a declared message becomes a [`Message`], and is read from one.

use std::collections::BTreeMap;

use super::ids::EVersion;
use super::scrub::ScrubMap;
use super::transaction::Transaction;
use crate::rados::codec::{self, Encoder};
use crate::rados::osd_op::ObjectId;
use crate::{DecodeError, Message, Priority};

/// A field of a message that does not travel in its front. Its type says where it does.
pub(super) trait BesideFront: Sized {
    fn put_into(&self, message: &mut Message, features: u64);
    fn take_from(message: &mut Message) -> Result<Self, DecodeError>;
}

/// The header's transaction id.
impl BesideFront for u64 {
    fn put_into(&self, message: &mut Message, _: u64) {
        message.tid = *self;
    }

    fn take_from(message: &mut Message) -> Result<Self, DecodeError> {
        Ok(message.tid)
    }
}

impl BesideFront for Priority {
    fn put_into(&self, message: &mut Message, _: u64) {
        message.priority = *self;
    }

    fn take_from(message: &mut Message) -> Result<Self, DecodeError> {
        Ok(message.priority)
    }
}

impl BesideFront for Transaction {
    fn put_into(&self, message: &mut Message, features: u64) {
        self.encode_into(message, features);
    }

    fn take_from(message: &mut Message) -> Result<Self, DecodeError> {
        Self::decode_from(message)
    }
}

impl BesideFront for ScrubMap {
    fn put_into(&self, message: &mut Message, features: u64) {
        message.data = Encoder::for_features(features).put(self).finish().into();
    }

    fn take_from(message: &mut Message) -> Result<Self, DecodeError> {
        codec::decode(&std::mem::take(&mut message.data).into_bytes())
    }
}

/// The objects of a scan's answer. A request has no data at all.
impl BesideFront for Option<BTreeMap<ObjectId, EVersion>> {
    fn put_into(&self, message: &mut Message, _: u64) {
        message.data = self.as_ref().map(codec::encode).unwrap_or_default().into();
    }

    fn take_from(message: &mut Message) -> Result<Self, DecodeError> {
        let data = std::mem::take(&mut message.data).into_bytes();
        (!data.is_empty()).then(|| codec::decode(&data)).transpose()
    }
}

/// Declares each message once: its type, its priority, its versions, and its fields as [`encoded!`](crate::encoded) takes
/// them. The fields after a `+` are [`BesideFront`].
macro_rules! messages {
    ($(
        $(#[$doc:meta])+ $name:ident = $kind:literal $priority:ident [$($versions:tt)+] {$($fields:tt)+}
        $(+ {$($(#[$beside_doc:meta])* $beside:ident: $type:ty,)+})?
    )+) => {
        /// A message about PGs, between OSDs or between an OSD and the monitors or the manager.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum PgMessage {
            $(#[doc = concat!("A [`", stringify!($name), "`].")] $name(Box<$name>),)+
            /// A write or a read of one shard in an erasure-coded pool, or the answer to one.
            ErasureCoded(Box<ErasureCoded>),
        }

        impl PgMessage {
            /// The type and the name of each message that has fields here.
            pub const KINDS: &[(u16, &str)] = &[$(($kind, stringify!($name))),+];

            /// Returns whether [`decode`](Self::decode) knows this [`Message::kind`].
            pub fn is_kind(kind: u16) -> bool {
                matches!(kind, $($kind)|+) || ErasureCoded::KINDS.contains(&kind)
            }

            /// Decodes what Ceph 18 and 20 send. The result keeps the message's memory alive only where it has a
            /// buffer of 32 KiB or more.
            ///
            /// # Errors
            /// Fails if the message has another type or an unknown version, is malformed, or is over a limit.
            pub fn decode(mut message: Message) -> Result<Self, DecodeError> {
                match message.kind {
                    $($kind => {
                        let versions = encoded!(@versions $name $($versions)+);
                        let version = versions.check(message.version, message.compat_version)?;
                        #[allow(unused_mut, reason = "most messages have only a front")]
                        let mut it = $name::get_fields(&mut codec::decoder(&message.front), version)?;
                        $($(it.$beside = BesideFront::take_from(&mut message)?;)+)?
                        Ok(it.into())
                    })+
                    _ => ErasureCoded::decode(message).map(|it| Self::ErasureCoded(it.into())),
                }
            }

            /// Encodes the message as Ceph does whose OSDs have these feature bits.
            pub fn encode(&self, features: u64) -> Message {
                match self {
                    $(Self::$name(it) => {
                        let versions = encoded!(@versions $name $($versions)+);
                        let (version, mut front) = (versions.for_features(features), Encoder::for_features(features));
                        it.put_fields(&mut front, version);
                        let mut message = Message::new($kind).with_priority(Priority::$priority).with_front(front.finish());
                        (message.version, message.compat_version) = (version.into(), versions.compat.into());
                        $($(it.$beside.put_into(&mut message, features);)+)?
                        message
                    })+
                    Self::ErasureCoded(it) => it.message.clone(),
                }
            }
        }

        $(
            encoded!(@fields $(#[$doc])+ pub struct $name {$($fields)+} {$($($(#[$beside_doc])* $beside: $type,)+)?});

            impl $name {
                /// The [`Message::kind`].
                pub const KIND: u16 = $kind;
            }

            impl From<$name> for PgMessage {
                fn from(message: $name) -> Self {
                    Self::$name(message.into())
                }
            }
        )+
    };
}

pub(super) use messages;

/// An `MOSDECSubOpWrite` or an `MOSDECSubOpRead`, or the reply to one. Only its first two fields are decoded.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ErasureCoded {
    /// The PG, and the receiver's shard.
    pub pgid: super::ids::Spg,
    /// The epoch of the sender's map.
    pub map_epoch: u32,
    /// The whole message.
    pub message: Message,
}

impl ErasureCoded {
    pub(super) const KINDS: std::ops::RangeInclusive<u16> = 108..=111;

    pub(super) fn decode(message: Message) -> Result<Self, DecodeError> {
        if !Self::KINDS.contains(&message.kind) {
            return Err(DecodeError::Invalid("the message is of another type"));
        }
        let (pgid, map_epoch) = codec::decode(&message.front)?;
        Ok(Self { pgid, map_epoch, message })
    }
}

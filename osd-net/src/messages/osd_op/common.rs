//! The parts of the encoding that `MOSDOp` and `MOSDOpReply` share.

use osd_net_msgr::wire::codec::{Decode, Decoder, Encode, Encoder};

use crate::{DecodeError, Message};

/// The version that Ceph has used for both messages since release 12. Later versions only
/// append fields.
pub(super) const VERSION: u16 = 8;

// These are Ceph's `CEPH_OSD_FLAG_*`.
pub(super) const FLAG_ACK: u32 = 0x01;
pub(super) const FLAG_ON_DISK: u32 = 0x04;
pub(super) const FLAG_READ: u32 = 0x10;
pub(super) const FLAG_WRITE: u32 = 0x20;

/// A tracing context that says "not traced".
pub(super) const NO_TRACE: [u8; 24] = [0; 24];

/// Checks that a message has the type `kind`, and a version that can be read as [`VERSION`].
pub(super) fn check_header(
    message: &Message,
    kind: u16,
    what: &'static str,
) -> Result<(), DecodeError> {
    if message.kind != kind {
        Err(DecodeError::Invalid("the message is of another type"))
    } else if message.version < VERSION || message.compat_version > VERSION {
        Err(DecodeError::Version(what, message.version))
    } else {
        Ok(())
    }
}

/// Ceph's `pg_t`: a placement group. In a raw PG id, the seed is the whole hash of an object's
/// name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PgId {
    pub(super) pool: i64,
    pub(super) seed: u32,
}

impl Encode for PgId {
    fn encode(&self, out: &mut Encoder) {
        // The last field once named a preferred OSD.
        out.put(1u8).put(self.pool).put(self.seed).put(-1i32);
    }
}

impl Decode for PgId {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let ((_version, pool), (seed, _preferred)): ((u8, _), (_, i32)) = input.get()?;
        Ok(Self { pool, seed })
    }
}

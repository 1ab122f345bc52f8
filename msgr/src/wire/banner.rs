//! The banner that opens a connection, before any frame.

use bytes::Bytes;

use super::codec::{Decoder, Encoder};
use crate::Error;

const MAGIC: &[u8; 8] = b"ceph v2\n";
const MSGR1_MAGIC: &[u8; 8] = b"ceph v02";

/// The prefix is the magic string, and the length of the body that follows.
pub(crate) const PREFIX_LEN: usize = 10;

/// Frames are laid out as in msgr2.1.
pub const REVISION_1: u64 = 1;
/// The handshake has a step that may turn compression on.
pub(crate) const COMPRESSION: u64 = 2;
/// This is osd-net's extension: the link can be upgraded to RDMA.
pub const UPGRADE: u64 = 1 << 56;

/// The protocol features of one side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Banner {
    /// The features that the sender supports.
    pub supported: u64,
    /// The features that the receiver must support.
    pub required: u64,
}

impl Banner {
    /// Encodes the banner, with its prefix.
    pub fn to_bytes(self) -> Bytes {
        Encoder::default().put(MAGIC).put(16u16).put(self.supported).put(self.required).finish()
    }

    /// Returns the length of the body. It fails if the prefix is not that of msgr2.
    pub fn body_len(prefix: &[u8; PREFIX_LEN]) -> Result<usize, Error> {
        let [magic @ .., low, high] = prefix;
        match magic {
            MAGIC => Ok(u16::from_le_bytes([*low, *high]).into()),
            MSGR1_MAGIC => Err(Error::Incompatible(
                "the peer speaks msgr1: use its v2: address, which is port 3300 on a monitor, \
                 or turn on its ms_bind_msgr2"
                    .into(),
            )),
            _ => Err(Error::Incompatible(format!(
                "the peer does not speak msgr2, but began with \"{}\": check the address and port",
                prefix.escape_ascii()
            ))),
        }
    }

    /// Decodes a banner's body.
    pub fn from_body(body: &Bytes) -> Result<Self, Error> {
        let (supported, required) = Decoder::new(body).get()?;
        Ok(Self { supported, required })
    }
}

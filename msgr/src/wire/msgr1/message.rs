//! What surrounds a message in msgr1: its tag, header and footer.

use std::sync::Arc;

use crate::{EntityName, encoded_as_fields};

// These tags begin each item of an open session.
pub(super) const TAG_CLOSE: u8 = 6;
pub(super) const TAG_MESSAGE: u8 = 7;
pub(super) const TAG_ACK: u8 = 8;
pub(super) const TAG_KEEPALIVE: u8 = 9;
pub(super) const TAG_KEEPALIVE2: u8 = 14;
pub(super) const TAG_KEEPALIVE2_ACK: u8 = 15;

// These are the flags of a footer.
pub(super) const COMPLETE: u8 = 1;
pub(super) const NO_DATA_CRC: u8 = 2;
pub(super) const SIGNED: u8 = 4;

/// The length of a header, without the checksum that follows it.
pub(super) const HEADER_LEN: usize = 49;
pub(in crate::wire) const FOOTER_LEN: usize = 21;
/// The seed of every checksum.
pub(in crate::wire) const SEED: u32 = 0;

/// Computes a message's cephx signature from its [`Header::signed_block`].
pub(crate) type Signer = Arc<dyn Fn(&[u8; 32]) -> u64 + Send + Sync>;

/// Ceph's `ceph_msg_header`.
#[derive(Clone, Copy)]
pub(super) struct Header {
    pub seq: u64,
    pub tid: u64,
    pub kind: u16,
    pub priority: u16,
    pub version: u16,
    pub front_len: u32,
    pub middle_len: u32,
    pub data_len: u32,
    pub data_offset: u16,
    pub source: EntityName,
    pub compat_version: u16,
    pub reserved: u16,
}

encoded_as_fields!(Header {
    seq,
    tid,
    kind,
    priority,
    version,
    front_len,
    middle_len,
    data_len,
    data_offset,
    source,
    compat_version,
    reserved
});

/// Ceph's `ceph_msg_footer`.
pub(super) struct Footer {
    pub front_crc: u32,
    pub middle_crc: u32,
    pub data_crc: u32,
    pub signature: u64,
    pub flags: u8,
}

encoded_as_fields!(Footer { front_crc, middle_crc, data_crc, signature, flags });

impl Header {
    /// Returns the bytes that a signature covers.
    pub(super) fn signed_block(&self, header_crc: u32, footer: &Footer) -> [u8; 32] {
        let Footer { front_crc, middle_crc, data_crc, .. } = *footer;
        let words = [
            header_crc,
            front_crc,
            self.front_len,
            middle_crc,
            self.middle_len,
            data_crc,
            self.data_len,
            self.seq as u32,
        ];
        std::array::from_fn(|n| words[n / 4].to_le_bytes()[n % 4])
    }
}

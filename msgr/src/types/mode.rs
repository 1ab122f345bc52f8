//! The connection modes of msgr2.

use std::fmt;

/// The connection mode, which says how frames are protected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// CRC-32C checksums guard against accidents.
    #[default]
    Crc,
    /// AES-128-GCM guards against reading and forging.
    Secure,
}

impl Mode {
    /// Returns the mode's number on the wire, which is Ceph's `CEPH_CON_MODE_*`.
    pub(crate) fn code(self) -> u32 {
        self as u32 + 1
    }

    pub(crate) fn from_code(code: u32) -> Option<Self> {
        [Self::Crc, Self::Secure].into_iter().find(|mode| mode.code() == code)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Crc { "crc" } else { "secure" })
    }
}

//! The form in which a work request names memory.

/// A scatter/gather element: `ibv_sge` without the `lkey`, because a device has only one MR.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sge {
    /// The virtual address of the first byte.
    pub addr: u64,
    /// The length in bytes.
    pub length: u32,
}

impl Sge {
    /// Returns the address and length of `bytes`, which must be shorter than 4 GiB.
    pub fn from_slice(bytes: &[u8]) -> Self {
        Self { addr: bytes.as_ptr().expose_provenance() as u64, length: bytes.len() as u32 }
    }
}

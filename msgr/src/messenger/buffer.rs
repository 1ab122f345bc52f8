//! Memory for a payload that RDMA can send without a copy.

use std::fmt;
use std::ops::{Deref, DerefMut};

use bytes::Bytes;

use crate::Payload;
use crate::transport::PooledBuffer;

/// Writable memory for a payload, from [`Connection::buffer`](crate::Connection::buffer).
///
/// Fill it as a slice, then turn it into a [`Payload`] or [`Bytes`]. A registered buffer returns to
/// the device's pool only when the last clone of those is dropped.
pub struct Buffer(Memory);

enum Memory {
    Heap(Vec<u8>),
    Registered(Registered),
}

struct Registered(Box<dyn PooledBuffer>);

impl AsRef<[u8]> for Registered {
    fn as_ref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

impl Buffer {
    pub(super) fn new(pooled: Option<Box<dyn PooledBuffer>>, len: usize) -> Self {
        Self(
            pooled.map_or_else(
                || Memory::Heap(vec![0; len]),
                |it| Memory::Registered(Registered(it)),
            ),
        )
    }

    /// Returns whether the buffer lies in a memory region that is registered with an RDMA device.
    pub fn is_registered(&self) -> bool {
        matches!(self.0, Memory::Registered(_))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Memory::Heap(bytes) => bytes,
            Memory::Registered(pooled) => pooled.as_ref(),
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Memory::Heap(bytes) => bytes,
            Memory::Registered(Registered(pooled)) => (**pooled).as_mut(),
        }
    }
}

impl From<Buffer> for Bytes {
    fn from(buffer: Buffer) -> Self {
        match buffer.0 {
            Memory::Heap(bytes) => bytes.into(),
            Memory::Registered(pooled) => Bytes::from_owner(pooled),
        }
    }
}

impl From<Buffer> for Payload {
    fn from(buffer: Buffer) -> Self {
        Bytes::from(buffer).into()
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len())
    }
}
